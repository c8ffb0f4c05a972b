"""A document compressor, for pipelines that already rerank."""

from collections.abc import Sequence

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import Field

from perishable.retrieval.options import RankingOptions
from perishable_langchain.context import get_as_of, get_run
from perishable_langchain.hits import annotate_hit, to_hits


class FreshnessCompressor(BaseDocumentCompressor, RankingOptions):
    """Selects the valid version of each fact among the given documents, and annotates it with its evidence.

    It cannot search the store, so let the retriever before it return many documents, or use `FreshRetriever`.
    The other options are those of `RankingOptions`.

    Attributes:
        top_n: The number of documents to return, by default all.
    """

    top_n: int | None = Field(default=None, ge=1)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> Sequence[Document]:
        search = self.create_search(query, self.top_n, get_run(callbacks), get_as_of(callbacks))
        return search.rank_hits(to_hits(documents, kind=self.scores)).convert(annotate_hit)
