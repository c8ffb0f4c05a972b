"""The retriever that returns the currently valid version of each fact."""

from abc import abstractmethod
from typing import Any, Self, cast

from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable
from langchain_core.vectorstores import VectorStore, VectorStoreRetriever
from pydantic import Field, PrivateAttr, model_validator

from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.options import RankingOptions
from perishable.retrieval.search import FETCH_K, MAX_FETCH, Result, Search
from perishable.retrieval.stores import SearchCache
from perishable_langchain.context import get_as_of, get_run
from perishable_langchain.hits import annotate_hit, to_hits
from perishable_langchain.internals.search import SearchType, StoreSearch
from perishable_langchain.internals.stores import CONNECTORS, Arguments

type PreparedSearch = tuple[Search, Calls[Result[Document]]]

DEFAULT_K = 4  # LangChain's default
_NON_FILTER_ARGUMENTS = {"k", "fetch_k", "lambda_mult", "score_threshold"}


class SearchRetriever(BaseRetriever, RankingOptions):
    """The base of the retrievers that search a store. `FreshRetriever` documents the attributes."""

    fetch_k: int = Field(default=FETCH_K, ge=1)
    max_fetch: int = Field(default=MAX_FETCH, ge=1)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        search, calls = self._prepare_search(query, run_manager, kwargs)
        return search.run_calls(calls).convert(annotate_hit)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        search, calls = self._prepare_search(query, run_manager, kwargs)
        return (await search.arun_calls(calls)).convert(annotate_hit)

    @abstractmethod
    def _prepare_search(self, query: str, run_manager: Any, kwargs: Arguments) -> PreparedSearch: ...


class FreshRetriever(SearchRetriever):
    """Ranks the hits of a vector store or retriever by relevance, each in its currently valid version.

    Pass the source as the first argument, `vectorstore=` or `retriever=`. It is never written to. `invoke`
    accepts `as_of`, `k` and the store's own arguments, such as `filter`. See `RankingOptions` for the rest.

    Attributes:
        k: The number of hits to return. Defaults to that of the wrapped search, or 4.
        search_type: As in the store's `as_retriever`.
        search_kwargs: Passed to every search of the store.
        fetch_k: The maximum number of hits that the initial search requests.
        max_fetch: The maximum number of hits that an expanded search or a version lookup requests.
    """

    vectorstore: VectorStore | None = None
    retriever: Runnable[str, list[Document]] | None = None
    k: int | None = Field(default=None, ge=1)
    search_type: SearchType = "similarity"
    search_kwargs: dict[str, Any] = Field(default_factory=dict)
    _cache: SearchCache = PrivateAttr(default_factory=SearchCache)

    def __init__(
        self, source: VectorStore | Runnable[str, list[Document]] | None = None, /, **options: Any
    ) -> None:
        name = "vectorstore" if isinstance(source, VectorStore) else "retriever"
        sources: dict[str, Any] = {} if source is None else {name: source}
        super().__init__(**sources, **options)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.vectorstore is None) == (self.retriever is None):
            raise ValueError("Pass exactly one of vectorstore and retriever.")
        if self.retriever is not None and self.search_type != "similarity":
            raise ValueError("search_type applies only to vectorstore=. Set it on the retriever instead.")
        return self

    @property
    def is_filtered(self) -> bool:
        """Whether the search may hide items of the store. An opaque retriever is assumed to."""
        store, _, arguments = self._resolve_source({})
        has_arguments = bool(arguments.keys() - _NON_FILTER_ARGUMENTS)
        return store is None or has_arguments or CONNECTORS.create_connector(store)[1]

    def _resolve_source(self, kwargs: Arguments) -> tuple[VectorStore | None, SearchType, Arguments]:
        """Return the store, if it can be searched directly, with its search type and arguments."""
        arguments = self.search_kwargs | kwargs
        if type(inner := self.retriever) is VectorStoreRetriever:
            return inner.vectorstore, cast("SearchType", inner.search_type), inner.search_kwargs | arguments
        return self.vectorstore, self.search_type, arguments

    def _prepare_search(self, query: str, run_manager: Any, kwargs: Arguments) -> PreparedSearch:
        kwargs.pop("verbose", None)
        as_of, k = kwargs.pop("as_of", None) or get_as_of(run_manager), kwargs.pop("k", None) or self.k
        store, search_type, arguments = self._resolve_source(kwargs)
        if store is None:
            search = self.create_search(query, k, get_run(run_manager), as_of)
            return search, self._rerank_hits(search, run_manager, arguments)
        search = self.create_search(query, k or arguments.get("k", DEFAULT_K), get_run(run_manager), as_of)
        store_search = StoreSearch(query, self._cache, store, search_type, arguments, self.scores)
        return search, search.search_store(store_search, self.fetch_k, self.max_fetch)

    def _rerank_hits(self, search: Search, run_manager: Any, arguments: Arguments) -> Calls[Result[Document]]:
        assert self.retriever is not None
        variants, config = (
            (self.retriever.invoke, self.retriever.ainvoke),
            {"callbacks": run_manager.get_child()},
        )
        documents = yield from call_io(*variants, search.question, config, **arguments)
        return search.rank_hits(to_hits(documents, kind=self.scores))
