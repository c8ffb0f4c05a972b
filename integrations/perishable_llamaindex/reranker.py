"""A node postprocessor, for pipelines that already retrieve or rerank."""

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle
from pydantic import Field

from perishable.retrieval.options import RankingOptions
from perishable_llamaindex.context import current_run
from perishable_llamaindex.hits import annotate_hit, to_hits


class FreshnessPostprocessor(BaseNodePostprocessor, RankingOptions):
    """Selects the valid version of each fact among the given nodes, and annotates it with its evidence.

    It cannot search the store, so raise `similarity_top_k`, or use `FreshRetriever`.
    The other options are those of `RankingOptions`.

    Attributes:
        top_n: The number of nodes to return, by default all.
    """

    top_n: int | None = Field(default=None, ge=1)

    @classmethod
    def class_name(cls) -> str:
        return "FreshnessPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        search = self.create_search(
            query_bundle.query_str if query_bundle else "", self.top_n, current_run.get()
        )
        return search.rank_hits(to_hits(nodes, self.scores)).convert(annotate_hit)
