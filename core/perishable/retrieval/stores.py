"""The protocol between a search and a vector store, which each integration implements."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from cachetools import LRUCache

from perishable.caches import register_cache
from perishable.embedders.vectors import normalize_vectors
from perishable.facts.arrays import Floats
from perishable.retrieval.coroutines import Calls
from perishable.retrieval.filters import ConceptFilter, TimeFilter
from perishable.retrieval.hits import Hits, ScoreKind, to_relevance

type Vector = list[float]
type Metric = Literal["product", "one minus product", "negative product", "l2", "squared l2", "l1"]
"""What a known store's scores measure. A cosine is the inner product of normalized vectors."""
type Remainder = Literal["nothing", "irrelevant", "more", "unreachable"]
"""What a store holds beyond a response: nothing, only items that the user's search excludes, items that a
larger `count` may return, or items that its index or its limits do not return."""

LOOKUP_BATCH_SIZE = 200
MAX_CACHED_EMBEDDINGS = 256

_cache_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class SearchRequest:
    """A request for the `count` hits nearest to `text`. The user's own filter always applies.

    Attributes:
        purpose: "original" is the user's search, unmodified. "initial" and "expanded" are that search with
            a larger `count`. "versions" and "neighbors" are auxiliary lookups.
        filter: An additional filter. It is set only if the backend's `lookup_batch_size` is positive.
        needs_scores: If False, the response may have any order and any scores.
    """

    text: str
    count: int
    purpose: Literal["original", "initial", "expanded", "versions", "neighbors"] = "initial"
    filter: ConceptFilter | TimeFilter | None = None
    needs_scores: bool = True

    @property
    def is_lookup(self) -> bool:
        return self.purpose in ("versions", "neighbors")

    @property
    def needs_scan(self) -> bool:
        """Whether the request should bypass an approximate index, if the store allows that."""
        return self.purpose in ("expanded", "versions")


@dataclass(frozen=True, slots=True)
class SearchResponse[T]:
    """`is_scored`: the relevance is comparable with that of other responses for the same text."""

    hits: Hits[T]
    remainder: Remainder
    is_scored: bool = True


@dataclass(eq=False)
class Backend:
    """The capabilities of a store's engine. `backends` has the subclasses for known engines.

    Attributes:
        lookup_batch_size: The maximum number of concepts in one `ConceptFilter`, or 0 for no filters.
        is_known: Whether filters are known to work, and a short response proves that there are no more hits.
        is_in_process: Whether a version lookup returns every match, regardless of the requested count.
        lookup_count: The `count` of a first version lookup. The default is below hosted stores' limits.
        has_unscored_lookups: Whether a version lookup is cheaper without `needs_scores`.
    """

    metric: Metric | None = None
    lookup_batch_size: int = LOOKUP_BATCH_SIZE
    is_known: bool = True
    is_in_process: bool = False
    lookup_count: float = 250
    has_unscored_lookups: bool = False

    def get_remainder(self, request: SearchRequest, hit_count: int) -> Remainder:
        """Return what the store holds beyond the `hit_count` hits that it returned for `request`."""
        if hit_count >= request.count and not (self.is_in_process and request.purpose == "versions"):
            return "more"
        return "nothing" if self.is_known or request.is_lookup else "unreachable"

    def count_matches(self, concept_filter: ConceptFilter) -> int | None:
        """Return an upper bound on the number of matching items, or None if that would take a request."""
        return None


class ProxyBackend(Backend):
    """A backend that replaces `client` in a copy of the store, and so applies a request to its calls."""

    client: Any
    request: SearchRequest

    def bind_request(self, request: SearchRequest) -> Self:
        self.request = request
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)


class SearchCache:
    """What a retriever keeps between its queries, which may run in several threads.

    Attributes:
        embeddings: Those of lookup texts. A question's is not kept, since it may depend on the query's time.
        needs_few_hits: Whether the first few hits of the last query were keyed and determined its top k.
        metric: The store's metric, if it takes a request to read it.
    """

    def __init__(self) -> None:
        self.embeddings: LRUCache[str, Vector] = LRUCache(MAX_CACHED_EMBEDDINGS)
        self.needs_few_hits = False
        self.metric: Metric | None = None

    def cache_clear(self) -> None:
        with _cache_lock:
            self.embeddings.clear()


class Store[T]:
    """One query's access to a vector store. Each text is embedded at most once.

    Attributes:
        is_overridden: Whether a subclass of a known store changes its search, and so its scores or hits.
        mmr_pool_size: The number of candidates of the user's MMR search, or None for a similarity search.
        embed_documents: The store's embedder, if it can embed a text without its metadata.
    """

    backend = Backend(lookup_batch_size=0, is_known=False)
    is_overridden = False
    mmr_pool_size: int | None = None
    embed_documents: Callable[[list[str]], list[Vector]] | None = None
    question_vector: Vector | None = None

    def __init__(self, question: str, cache: SearchCache) -> None:
        self.question, self.cache = question, cache
        self._cosines: dict[str, float] = {}

    @property
    def metric(self) -> Metric | None:
        return None if self.is_overridden else self.backend.metric

    @property
    def is_normalized(self) -> bool:
        """Whether the question's vector has unit length, and so presumably the documents' vectors too."""
        return self.question_vector is not None and abs(math.hypot(*self.question_vector) - 1) < 0.01

    def fetch(self, request: SearchRequest) -> Calls[SearchResponse[T]]:
        """Run `request`. Raise `NotImplementedError` if the store cannot express `request.filter`."""
        raise NotImplementedError

    def create_response(self, request: SearchRequest, hits: Hits[T], is_scored: bool) -> SearchResponse[T]:
        if request.is_lookup:
            is_scored &= self.metric is not None and request.needs_scores
        elif self.is_overridden:  # an override may drop hits from a full response
            return SearchResponse(hits, "more", is_scored)
        return SearchResponse(hits, self.backend.get_remainder(request, len(hits)), is_scored)

    def get_vector(self, text: str) -> Vector | None:
        """Return the cached embedding of `text`, or None."""
        with _cache_lock:
            return self.question_vector if text == self.question else self.cache.embeddings.get(text)

    def insert_vector(self, text: str, vector: Vector) -> Vector:
        """Cache and return `vector`, the embedding of `text`."""
        with _cache_lock:
            if text == self.question:
                self.question_vector = vector
            else:
                self.cache.embeddings[text] = vector
                register_cache(self.cache)
        return vector

    def score_texts(self, texts: Sequence[str]) -> list[float]:
        """Return each text's cosine with the question. Requires `embed_documents` and `question_vector`."""
        assert self.embed_documents and self.question_vector
        if new_texts := [text for text in texts if text not in self._cosines]:
            vectors = normalize_vectors([self.question_vector, *self.embed_documents(new_texts)])
            self._cosines.update(zip(new_texts, (vectors[1:] @ vectors[0]).tolist(), strict=True))
        return [self._cosines[text] for text in texts]


def normalize_scores(
    scores: Sequence[float | None] | Floats,
    kind: ScoreKind,
    metric: Metric | None = None,
    is_normalized: bool = False,
) -> tuple[Floats, bool]:
    """Return the relevance of hits that a store listed best first, and whether it derives from `scores`.

    With a `metric`, the relevance is the cosine of normalized vectors. For other vectors it is the inner
    product, or `1 / (1 + distance)`. Without a `metric` or an explicit `kind`, scores that are not monotonic
    contradict the store's order (a reranker or an approximate index produced it), so the rank is used.
    """
    values = np.array(scores, float)
    if metric is None:
        steps = np.diff(values)
        if np.isfinite(values).all() and (kind != "auto" or (steps <= 0).all() or (steps >= 0).all()):
            return to_relevance(values, kind), True
        return get_rank_relevance(len(values)), False
    if metric in ("l2", "squared l2") and is_normalized:
        values = 1 - (values**2 if metric == "l2" else values) / 2
    elif metric in ("l2", "squared l2", "l1"):
        values = 1 / (1 + (np.sqrt(np.maximum(values, 0)) if metric == "squared l2" else values))
    elif metric != "product":
        values = (metric == "one minus product") - values
    if not math.isfinite(values.sum()):  # a zero vector has no cosine
        values[~np.isfinite(values)] = values[np.isfinite(values)].min(initial=0)
    return values, True


def get_rank_relevance(hit_count: int) -> Floats:
    """Return a relevance for each rank of an unscored list."""
    return to_relevance([None] * hit_count)


def copy_with[T](original: T, **attributes: Any) -> T:
    """Return a shallow copy of `original` with `attributes` replaced. Users' objects are never modified."""
    duplicate = copy(original)
    vars(duplicate).update(attributes)
    return duplicate


class ConnectorRegistry[C]:
    """Selects a framework's connector by the class name of a store, so that no store's package is imported.

    Args:
        default: The connector for a store of unknown type.
        connectors: The connector for each known "package.Class" and its subclasses.
        search_name: A subclass overrides the search if it defines an attribute with this in its name.
    """

    def __init__(
        self, default: Callable[..., C], connectors: Mapping[str, Callable[..., C]], search_name: str
    ) -> None:
        self._default, self._connectors, self._search_name = default, connectors, search_name
        self._get_connector_class = cache(self._find_connector_class)

    def create_connector(self, store: Any, *args: Any) -> tuple[C, bool]:
        """Return the connector for `store` and `args`, and whether `store` overrides a known search."""
        connector_class, is_overridden = self._get_connector_class(store.__class__)
        try:
            return connector_class(store, *args), is_overridden
        except AttributeError:  # another release of the store's package
            return self._default(store, *args), is_overridden

    def _find_connector_class(self, store_class: type) -> tuple[Callable[..., C], bool]:
        is_overridden = False
        # A class with a finalizer counts as unknown, because a copy of it would close the shared client.
        for base in () if hasattr(store_class, "__del__") else store_class.__mro__:
            if connector_class := self._connectors.get(
                f"{base.__module__.partition('.')[0]}.{base.__name__}"
            ):
                return connector_class, is_overridden
            is_overridden |= any(self._search_name in attribute for attribute in vars(base))
        return self._default, False
