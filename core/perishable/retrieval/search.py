"""One query's search, implemented once for every framework, sync and async."""

import logging
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from perishable.retrieval.coroutines import Calls, arun_calls, run_calls
from perishable.retrieval.expansion import CandidateExpansion
from perishable.retrieval.hits import Hits
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.ranking import RankedHit, Ranker, Ranking
from perishable.retrieval.run import Run, merge_refreshed
from perishable.retrieval.stores import SearchRequest, Store
from perishable.shadow import Shadow, format_hits
from perishable.telemetry import format_source, record_retrieval

logger = logging.getLogger(__name__)

FETCH_K = 50
MAX_FETCH = 2_000

active_search: ContextVar[Search | None] = ContextVar("perishable_search", default=None)
"""The running search. A store passes only the question to its embedder, which reads `as_of` from here."""


@dataclass(frozen=True)
class Result[T]:
    """The outcome of a search.

    Attributes:
        capped: The search ended before it could rule out a better hit or a newer version in the store.
        original_hits: In shadow mode, the hits of the user's own search, which are returned unchanged.
    """

    hits: Sequence[RankedHit[T]] = ()
    capped: bool = False
    original_hits: Sequence[T] | None = None

    @cached_property
    def annotations(self) -> list[dict[str, Any]]:
        """Each hit's `metadata["freshness"]`. The guard recognizes a hit by the identity of this dict."""
        annotations = [hit.evidence.to_json() for hit in self.hits]
        for annotation in annotations:
            annotation["capped"] = self.capped
        return annotations

    def convert(self, annotate: Callable[[RankedHit[T], dict[str, Any]], T]) -> list[T]:
        """Return the framework's hits. `annotate` copies a hit, given its `metadata["freshness"]`."""
        if self.original_hits is not None:
            return list(self.original_hits)
        return list(map(annotate, self.hits, self.annotations, strict=True))


@dataclass(frozen=True)
class Search:
    """The search for one question. `focus`: whether to parse a time from the question."""

    ranker: Ranker
    question: str
    as_of: Any = None
    run: Run | None = None
    focus: bool = True
    shadow: Shadow | None = None

    def run_calls[R](self, calls: Calls[R]) -> R:
        """Return the result of `calls`, during which this is the `active_search`."""
        with active_search.set(self):
            return run_calls(calls)

    async def arun_calls[R](self, calls: Calls[R]) -> R:
        with active_search.set(self):
            return await arun_calls(calls)

    def rank_hits[T](self, hits: Hits[T]) -> Result[T]:
        """Rank hits that were already retrieved."""
        start_time = time.perf_counter()
        if self.shadow is None:
            return self._record_result(hits, self._rank(hits), start_time, capped=False)
        with self.shadow.suppress_errors():
            self._record_comparison(self.shadow, hits, self._rank(hits), start_time)
        return Result(original_hits=cast("Sequence[T]", hits.items[: self.ranker.k]))

    def search_store[T](self, store: Store[T], fetch_k: int, max_fetch: int) -> Calls[Result[T]]:
        """Fetch up to `fetch_k` hits, then expand until the top k is exact or there are `max_fetch`."""
        if self.shadow is None:
            expansion = self._create_expansion(store, fetch_k, max_fetch)
            ranking = yield from expansion.find_ranking()
            return self._record_result(expansion.hits, ranking, expansion.start_time, not expansion.is_exact)
        # An approximate or hybrid store's top k need not be a prefix of its top `fetch_k`.
        hits = (
            yield from store.fetch(SearchRequest(self.question, self.ranker.k or fetch_k, "original"))
        ).hits
        start_time = time.perf_counter()
        with self.shadow.suppress_errors():
            expansion = self._create_expansion(store, fetch_k, max_fetch)
            ranking = yield from expansion.find_ranking()
            self._record_comparison(
                self.shadow, hits, ranking, start_time, expansion.candidates.exclude(hits)
            )
        return Result(original_hits=cast("Sequence[T]", hits.items))

    def _create_expansion[T](self, store: Store[T], fetch_k: int, max_fetch: int) -> CandidateExpansion[T]:
        rank = partial(self._rank, store=store)
        return CandidateExpansion(store, self.ranker, self._query_time, rank, fetch_k, max_fetch)

    @cached_property
    def _query_time(self) -> QueryTime:
        return QueryTime.parse(self.ranker.freshness, self.question, self.as_of, self.focus)

    def _rank[T](self, hits: Hits[T], store: Store[T] | None = None) -> Ranking[T]:
        if self.run and self.run.refreshed:
            score_texts = (
                store.score_texts if store and store.embed_documents and store.question_vector else None
            )
            texts, schema = list(map(hits.get_text, range(len(hits)))), self.ranker.freshness.schema
            facts, relevance, indices = merge_refreshed(
                texts,
                hits.metadata,
                hits.relevance.tolist(),
                self.run.refreshed,
                schema,
                self.question,
                score_texts,
            )
            hits = Hits(facts, facts, np.array(relevance, float), hits.get_item_text).concatenate(
                hits.take(indices)
            )
        return self.ranker.rank(hits, self._query_time)

    def _record_result[T](
        self, hits: Hits[T], ranking: Ranking[T], start_time: float, capped: bool
    ) -> Result[T]:
        self.ranker.freshness.demand.record(ranking.concept_ids)
        result = Result(ranking.hits, capped)
        if self.run:
            evidence = [hit.evidence for hit in ranking.hits]
            self.run.record_search(self.ranker.freshness, evidence, ranking.withheld, result.annotations)
        top_hit = ranking.hits[0] if ranking.hits and len(hits) else None
        is_changed = top_hit is not None and top_hit.item is not hits.items[0]
        if top_hit and is_changed and logger.isEnabledFor(logging.INFO):
            source = self.ranker.freshness.schema.rename_keys(hits.metadata[0]).get("source")
            logger.info(
                "The top hit changed from [%s] to [%s].",
                format_source(source),
                format_hits([top_hit.evidence]),
            )
        record_retrieval(time.perf_counter() - start_time, is_top_hit_changed=is_changed, is_shadow=False)
        return result

    def _record_comparison[T](
        self,
        shadow: Shadow,
        hits: Hits[T],
        ranking: Ranking[T],
        start_time: float,
        other_hits: Hits[T] | None = None,
    ) -> None:
        """Compare `ranking` with the user's `hits`, which are assessed together with `other_hits`."""
        candidates = hits if other_hits is None else hits.concatenate(other_hits)
        evidence = self.ranker.assess_unranked(candidates, self._query_time)[: len(hits)]
        live_evidence = [hit.evidence for hit in ranking.hits]
        is_changed = shadow.record_hits(evidence, live_evidence)
        record_retrieval(time.perf_counter() - start_time, is_top_hit_changed=is_changed, is_shadow=True)
        if self.run:
            self.run.live_evidence += live_evidence
            self.run.record_search(self.ranker.freshness, evidence, annotations=hits.metadata)
