"""One query's requests to a LangChain vector store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore

from perishable.errors import InputError
from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.hits import ScoreKind
from perishable.retrieval.stores import SearchCache, SearchRequest, SearchResponse, Store, normalize_scores
from perishable_langchain.hits import to_hits
from perishable_langchain.internals.stores import CONNECTORS, Arguments
from perishable_langchain.temporal import TemporalEmbeddings

type SearchType = Literal["similarity", "similarity_score_threshold", "mmr"]

DEFAULT_MMR_POOL_SIZE = 20  # LangChain's default for fetch_k
_UNSCORED, _SCORED = "similarity_search", "similarity_search_with_score"
_THRESHOLD = "similarity_score_threshold"
_METHODS = {
    "similarity": _UNSCORED,
    _THRESHOLD: "similarity_search_with_relevance_scores",
    "mmr": "max_marginal_relevance_search",
}


@dataclass(eq=False)
class _CachedEmbeddings(Embeddings):
    """Lets a store be searched by text several times while each text is embedded once."""

    embedder: Embeddings
    search: Store[Document]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.embedder.embed_documents(texts)

    def embed_query(self, text: str) -> list[float]:
        vector = self.search.get_vector(text)
        return self.search.insert_vector(text, self.embedder.embed_query(text)) if vector is None else vector

    async def aembed_query(self, text: str) -> list[float]:
        vector = self.search.get_vector(text)
        return (
            self.search.insert_vector(text, await self.embedder.aembed_query(text))
            if vector is None
            else vector
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.embedder, name)


class StoreSearch(Store[Document]):
    """A `Store` over a vector store. The user's `arguments`, such as a filter, apply to every request."""

    def __init__(
        self,
        question: str,
        cache: SearchCache,
        store: VectorStore,
        search_type: SearchType,
        arguments: Arguments,
        kind: ScoreKind,
    ) -> None:
        super().__init__(question, cache)
        self._store, self._search_type, self._arguments = store, search_type, arguments
        self._score_kind = "similarity" if search_type == _THRESHOLD else kind
        self._connector, self.is_overridden = CONNECTORS.create_connector(store)
        self.backend, self._is_async = self._connector.backend, self._connector.is_async or self.is_overridden
        self._has_scores = self._connector.has_scores and _is_scored_search_equivalent(store.__class__)
        self._passes_threshold = self._create_threshold_check()
        self._embeddings: Embeddings | None = None
        if isinstance(embedder := store.embeddings, Embeddings):
            self._embeddings = _CachedEmbeddings(embedder, self)
            self._connector.replace_embeddings(embedder, self._embeddings)
            self.embed_documents = (
                None if isinstance(embedder, TemporalEmbeddings) else embedder.embed_documents
            )
        if search_type == "mmr":
            self.mmr_pool_size = arguments.get("fetch_k", DEFAULT_MMR_POOL_SIZE)

    def fetch(self, request: SearchRequest) -> Calls[SearchResponse[Document]]:
        if self._embeddings and not self._is_async and self.get_vector(request.text) is None:
            # The store would call the embedder's sync method, even in an async search.
            yield from call_io(self._embeddings.embed_query, self._embeddings.aembed_query, request.text)
        store, method, arguments = self._prepare_call(request)
        variants = getattr(store, method), getattr(store, f"a{method}") if self._is_async else None
        try:
            results = yield from call_io(*variants, request.text, **arguments)
        except Exception as error:
            if request.purpose == "original" and isinstance(self._store.embeddings, TemporalEmbeddings):
                self._store.embeddings.check(
                    self._store
                )  # raises a clearer error for an index of another size
            is_rejected = isinstance(error, ValueError) and request.purpose == "initial"
            if (
                method != _SCORED
                or self.metric
                or not (is_rejected or isinstance(error, NotImplementedError))
            ):
                raise
            self._has_scores = False  # some stores have only the unscored search
            return (yield from self.fetch(request))
        return self._to_response(request, results)

    def _create_threshold_check(self) -> Callable[[float], bool] | None:
        """Return the user's threshold, applied here because a hit below it may supersede one above it."""
        threshold, metric = self._arguments.get("score_threshold"), self.metric
        if self._search_type == _THRESHOLD:
            if threshold is None:
                raise InputError(
                    f"search_type={_THRESHOLD!r} needs search_kwargs={{'score_threshold': ...}}."
                )
            to_relevance: Callable[[float], float] = (
                self._store._select_relevance_score_fn() if metric else float
            )
            return lambda score: to_relevance(score) >= threshold
        if threshold is not None and self._search_type != "mmr" and metric and self._connector.has_threshold:
            return lambda score: score >= threshold if metric == "product" else score <= threshold
        return None

    def _is_unmodified(self, request: SearchRequest) -> bool:
        return request.purpose == "original" or (self._search_type == "mmr" and not request.is_lookup)

    def _prepare_call(self, request: SearchRequest) -> tuple[VectorStore, str, Arguments]:
        """Return the store to call for `request`, the name of its sync method, and the arguments."""
        arguments = self._arguments | {"k": request.count}
        if self._is_unmodified(request):
            return self._connector.store, _METHODS[self._search_type], arguments
        if self._passes_threshold or request.is_lookup:
            arguments.pop("score_threshold", None)
        for name in ("fetch_k", "lambda_mult") if self.mmr_pool_size else ():
            arguments.pop(name, None)
        store = self._connector.adapt_call(request, arguments)
        if self._search_type == _THRESHOLD and not self.metric:
            return store, _METHODS[_THRESHOLD], arguments
        return store, _SCORED if self._has_scores else _UNSCORED, arguments

    def _to_response(self, request: SearchRequest, results: Sequence[Any]) -> SearchResponse[Document]:
        has_scores = bool(results) and not isinstance(results[0], Document)
        documents = [document for document, _ in results] if has_scores else results
        scores: list[Any] = [score for _, score in results] if has_scores else [None] * len(results)
        if self._is_unmodified(request):
            return SearchResponse(
                to_hits(documents), Store.backend.get_remainder(request, len(results)), False
            )
        hits, is_normalized = to_hits(documents, []), self._connector.is_normalized or self.is_normalized
        hits.relevance, is_scored = normalize_scores(scores, self._score_kind, self.metric, is_normalized)
        if self._passes_threshold:
            hits = hits.mask_relevance(list(map(self._passes_threshold, scores)))
        return self.create_response(request, hits, is_scored)


@cache
def _is_scored_search_equivalent(store_class: type) -> bool:
    """Return False if a subclass overrides only the unscored search, for example to add a tenant filter."""
    for base in store_class.__mro__:
        names = vars(base)
        if overridden := [prefix for prefix in ("", "a") if prefix + _UNSCORED in names]:
            return _SCORED in names or f"{overridden[0]}{_SCORED}" in names
    return True
