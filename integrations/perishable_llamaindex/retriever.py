"""The retriever that returns the currently valid version of each fact."""

from dataclasses import replace
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.base import BaseIndex
from llama_index.core.indices.vector_store import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle

from perishable import Freshness, InputError
from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.options import RankingOptions
from perishable.retrieval.search import FETCH_K, MAX_FETCH, Result, Search
from perishable.retrieval.stores import SearchCache, normalize_scores
from perishable_llamaindex.context import AsOfRetriever, current_run
from perishable_llamaindex.hits import annotate_hit, to_hits
from perishable_llamaindex.internals.search import StoreSearch

DEFAULT_K = 4


class FreshRetriever(AsOfRetriever):
    """Ranks the hits of a vector index or retriever by relevance, each in its currently valid version.

    Pass the source as the first argument, `index=` or `retriever=`. It is never written to. `retrieve`
    accepts `as_of` and `k`.

    Args:
        k: The number of hits to return. Defaults to that of the wrapped search, or 4.
        search_kwargs: Passed to the index's `as_retriever`, such as `filters`.
        fetch_k: The maximum number of hits that the initial search requests.
        max_fetch: The maximum number of hits that an expanded search or a version lookup requests.
        options: Those of `RankingOptions`, such as `as_of`.
    """

    def __init__(
        self,
        index: BaseIndex[Any] | BaseRetriever | None = None,
        *,
        retriever: BaseRetriever | None = None,
        freshness: Freshness,
        k: int | None = None,
        search_kwargs: dict[str, Any] | None = None,
        fetch_k: int = FETCH_K,
        max_fetch: int = MAX_FETCH,
        **options: Any,
    ) -> None:
        source = retriever if index is None else index
        if not isinstance(source, BaseIndex | BaseRetriever) or None not in (index, retriever):
            raise InputError(
                "Pass exactly one index or retriever. For a store, use VectorStoreIndex.from_vector_store."
            )
        if isinstance(source, BaseIndex):
            source = source.as_retriever(**{"similarity_top_k": DEFAULT_K} | (search_kwargs or {}))
        elif search_kwargs:
            raise InputError("search_kwargs apply only to an index. Set them on the retriever instead.")
        if min(1 if k is None else k, fetch_k, max_fetch) < 1:
            raise InputError(
                f"k, fetch_k and max_fetch must be at least 1, got {k}, {fetch_k} and {max_fetch}."
            )
        super().__init__(callback_manager=source.callback_manager)
        self.retriever, self.k, self.fetch_k, self.max_fetch = source, k, fetch_k, max_fetch
        self.options = RankingOptions(freshness=freshness, **options)
        self._follows_index, self._cache = isinstance(index, BaseIndex), SearchCache()

    @property
    def is_filtered(self) -> bool:
        """Whether the search may hide items of the store. An opaque retriever is assumed to."""
        store = self._create_store_search(QueryBundle(""))
        return store is None or store.is_filtered

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        search, calls = self._prepare_search(query_bundle)
        return search.run_calls(calls).convert(annotate_hit)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        search, calls = self._prepare_search(query_bundle)
        return (await search.arun_calls(calls)).convert(annotate_hit)

    def _create_store_search(self, question: QueryBundle) -> StoreSearch | None:
        # Each hit that refers to an object runs a retriever or an engine, so such searches are not expanded.
        if not isinstance(self.retriever, VectorIndexRetriever) or self.retriever.object_map:
            return None
        return StoreSearch(question, self._cache, self.retriever, self._follows_index, self.options.scores)

    def _prepare_search(self, question: QueryBundle) -> tuple[Search, Calls[Result[NodeWithScore]]]:
        store = self._create_store_search(question)
        k = self.k or (store.default_k if store else None)
        search = self.options.create_search(question.query_str, k, current_run.get(), self._as_of)
        if store is None:
            return search, self._rerank_hits(search, question)
        return search, search.search_store(store, self.fetch_k, self.max_fetch)

    def _rerank_hits(self, search: Search, question: QueryBundle) -> Calls[Result[NodeWithScore]]:
        nodes = yield from call_io(self.retriever.retrieve, self.retriever.aretrieve, question)
        relevance, _ = normalize_scores([node.score for node in nodes], self.options.scores)
        return search.rank_hits(replace(to_hits(nodes), relevance=relevance))
