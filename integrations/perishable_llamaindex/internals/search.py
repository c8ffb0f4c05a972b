"""One query's requests to a LlamaIndex vector index, through private names that a contract test pins."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, cast

from llama_index.core.indices.vector_store import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import VectorStoreQuery, VectorStoreQueryMode

from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.hits import Hits, ScoreKind
from perishable.retrieval.stores import SearchCache, SearchRequest, SearchResponse, Store, normalize_scores
from perishable_llamaindex.internals.stores import CONNECTORS, Connector, LazyNode
from perishable_llamaindex.temporal import TemporalEmbeddings

MMR_POOL_SIZE = 50  # MMR makes one pass over the candidates per hit
_MMR_ARGUMENTS = {"mmr_threshold", "mmr_prefetch_factor", "mmr_prefetch_k"}


@dataclass
class _AdaptedStore:
    """Replaces a retriever's store, and so adapts each query after whatever a retriever subclass adds."""

    _connector: Connector
    _request: SearchRequest

    def query(self, query: VectorStoreQuery, **arguments: Any) -> Any:
        return self._connector.adapt_call(self._request, query, arguments).query(query, **arguments)

    async def aquery(self, query: VectorStoreQuery, **arguments: Any) -> Any:
        return await self._connector.adapt_call(self._request, query, arguments).aquery(query, **arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector.store, name)


class StoreSearch(Store[Any]):
    """A `Store` that runs a copy of the user's retriever, with its filters and without retrieval events.

    Args:
        follows_index: Whether to include the nodes that were inserted after `retriever` was created.
    """

    def __init__(
        self,
        question: QueryBundle,
        cache: SearchCache,
        retriever: VectorIndexRetriever,
        follows_index: bool,
        kind: ScoreKind,
    ) -> None:
        super().__init__(question.query_str, cache)
        self._question, self.question_vector, self._score_kind = question, question.embedding, kind
        self._retriever, self._arguments, self._index = copy(retriever), retriever._kwargs, retriever._index
        self._embedder, self._mode = retriever._embed_model, retriever._vector_store_query_mode
        self._connector, self.is_overridden = CONNECTORS.create_connector(
            retriever._vector_store, self._index
        )
        self.is_overridden |= type(retriever) is not VectorIndexRetriever
        self.backend, self._is_lazy = self._connector.backend, not self.is_overridden
        self.default_k = retriever.similarity_top_k
        if follows_index and self._connector.uses_node_ids:
            self._retriever._node_ids = list(self._index.index_struct.nodes_dict.values())
        if self._mode == VectorStoreQueryMode.MMR:
            self.mmr_pool_size = MMR_POOL_SIZE
        if self._embedder and not isinstance(self._embedder, TemporalEmbeddings):
            self.embed_documents = self._embedder.get_text_embedding_batch

    @property
    def is_filtered(self) -> bool:
        """Whether the retriever may hide nodes of the index."""
        retriever, all_ids = self._retriever, set(self._index.index_struct.nodes_dict.values())
        is_subset = self._connector.uses_node_ids and not all_ids <= set(retriever._node_ids or all_ids)
        has_arguments = bool(self._arguments.keys() - _MMR_ARGUMENTS)
        return bool(
            self.is_overridden or retriever._filters or retriever._doc_ids or has_arguments or is_subset
        )

    def fetch(self, request: SearchRequest) -> Calls[SearchResponse[Any]]:
        is_dense = self._mode == VectorStoreQueryMode.DEFAULT
        # The user's MMR and hybrid searches bypass the connector.
        is_adapted = request.is_lookup or (request.purpose != "original" and is_dense)
        self._configure_retriever(request, is_adapted)
        query = yield from self._embed_query(request.text)
        is_async = self._connector.is_async or self.is_overridden
        retrieve: Any = self._retrieve_lazily if is_adapted and self._is_lazy else self._retriever._retrieve
        try:
            nodes = yield from call_io(retrieve, self._retriever._aretrieve if is_async else None, query)
        except Exception:
            if request.purpose == "original" and isinstance(self._embedder, TemporalEmbeddings):
                self._embedder.check(self._index)  # raises a clearer error for an index of another size
            raise
        scores, metric = [node.score for node in nodes], None
        if is_adapted and not self.is_overridden:
            yield from self._connector.read_metric(self.cache)
            scores, metric = self._connector.read_scores(nodes), self.metric
        relevance, is_scored = normalize_scores(scores, self._score_kind, metric, self.is_normalized)
        hits = Hits(nodes, [node.metadata for node in nodes], relevance, _get_text)
        if is_adapted:
            return self.create_response(request, hits, is_scored and is_dense)
        return SearchResponse(hits, Store.backend.get_remainder(request, len(hits)), is_scored)

    def _configure_retriever(self, request: SearchRequest, is_adapted: bool) -> None:
        is_dense_lookup = request.is_lookup and (self.backend.is_known or self.mmr_pool_size)
        mode = VectorStoreQueryMode.DEFAULT if is_dense_lookup else self._mode
        retriever, excluded = self._retriever, () if mode == self._mode else _MMR_ARGUMENTS
        retriever._kwargs = {name: value for name, value in self._arguments.items() if name not in excluded}
        retriever._similarity_top_k, retriever._vector_store_query_mode = request.count, mode
        adapted_store = cast("Any", _AdaptedStore(self._connector, request))
        retriever._vector_store, self._request = (
            adapted_store if is_adapted else self._connector.store,
            request,
        )

    def _embed_query(self, text: str) -> Calls[QueryBundle]:
        query = copy(self._question) if text == self.question else QueryBundle(text)
        query.embedding = self.get_vector(text)
        if query.embedding is None and query.embedding_strs and self._retriever._needs_embedding():
            embedder = self._embedder
            variants = embedder.get_agg_embedding_from_queries, embedder.aget_agg_embedding_from_queries
            query.embedding = self.insert_vector(text, (yield from call_io(*variants, query.embedding_strs)))
        return query

    def _retrieve_lazily(self, question: QueryBundle) -> Sequence[LazyNode | NodeWithScore]:
        query, arguments = self._retriever._build_vector_store_query(question), dict(self._retriever._kwargs)
        nodes = self._connector.query_lazily(self._request, query, arguments)
        self._is_lazy = nodes is not None
        return self._retriever._retrieve(question) if nodes is None else nodes


def _get_text(node: LazyNode | NodeWithScore) -> str:
    return node.text if isinstance(node, LazyNode) else node.node.get_content()
