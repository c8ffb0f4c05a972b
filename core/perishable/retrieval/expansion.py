"""Candidate expansion: fetches until no unseen hit or version can change the top k."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse, product, starmap, takewhile
from typing import cast

from perishable.errors import PerishableError
from perishable.evidence.assessor import CLOCK_SKEW
from perishable.facts.table import Fact
from perishable.retrieval.candidates import ConceptKey, get_concept_keys
from perishable.retrieval.coroutines import Calls
from perishable.retrieval.filters import TimeFilter
from perishable.retrieval.hits import Hits
from perishable.retrieval.lookups import VersionLookup, warn_of_rejection
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.ranking import Ranker, Ranking
from perishable.retrieval.revisions import collapse_revisions
from perishable.retrieval.stores import Remainder, SearchRequest, SearchResponse, Store, get_rank_relevance
from perishable.text.duplicates import is_near_duplicate
from perishable.text.shingles import shingle_text
from perishable.text.sources import is_document_source

GROWTH_FACTOR = 6
HITS_PER_CONCEPT = 5  # for a first request that is smaller than `fetch_k`
VARIANTS_PER_HIT = 3  # the typical number of distinct texts among a passage's revisions
NEIGHBOR_ANCHOR_COUNT, NEIGHBOR_COUNT, MAX_CHUNK_ANCHORS = 2, 6, 4


class CandidateExpansion[T]:
    """The state of one search of a store.

    An unseen concept is no more relevant than the last hit, which bounds its score. An unseen version has no
    such bound, since it shares its concept's best relevance, so `VersionLookup` fetches it.

    Attributes:
        hits: The store's last response to the question.
        candidates: The hits and versions that were ranked last.
        start_time: The performance counter when the first response arrived.
        is_exact: Whether the ranking is known to equal that of the whole store.
    """

    hits: Hits[T]
    _lookup: VersionLookup[T]
    _remainder: Remainder
    _count: int
    _neighbors: Hits[T] | None = None

    def __init__(
        self,
        store: Store[T],
        ranker: Ranker,
        query_time: QueryTime,
        rank: Callable[[Hits[T]], Ranking[T]],
        fetch_k: int,
        max_fetch: int,
    ) -> None:
        self._store, self._ranker, self._query_time, self._rank = store, ranker, query_time, rank
        self._schema, self._k, self._max_fetch = ranker.freshness.schema, ranker.k or fetch_k, max_fetch
        # MMR's results depend on the requested count, so its first request uses the user's own.
        self._fetch_k = self._k if store.mmr_pool_size else max(min(fetch_k, max_fetch), self._k)
        self._reduced_count = min(HITS_PER_CONCEPT * self._k, self._fetch_k)
        self._needs_one_revision = not (query_time.period or query_time.all_versions or query_time.order)
        self.is_exact = True

    def find_ranking(self) -> Calls[Ranking[T]]:
        """Return the top k. Keyed hits whose newer versions could not be ruled out get `Evidence.capped`."""
        yield from self._start_search()
        if self._ranker.freshness.text is None:
            return (yield from self._expand_candidates())
        # An update resembles the old text, and not the question.
        concepts = self._lookup.concepts[:NEIGHBOR_ANCHOR_COUNT]
        anchors = {self.hits.get_text(index): None for index, concept in enumerate(concepts) if not concept}
        self._neighbors = yield from self._fetch_neighbors(anchors)
        ranking = yield from self._expand_candidates()
        # The reranker may have promoted an old chunk whose successor is not a candidate.
        facts = (hit.evidence.fact for hit in ranking.hits[:MAX_CHUNK_ANCHORS])
        passages = (fact for fact in facts if fact.get("predicate") is None)
        chunks = [str(fact["text"]) for fact in passages if is_document_source(str(fact.get("source")))]
        neighbors = yield from self._fetch_neighbors(filterfalse(anchors.__contains__, chunks))
        neighbors = neighbors.exclude(self.candidates)
        texts = map(shingle_text, map(neighbors.get_text, range(len(neighbors))))
        if not any(starmap(is_near_duplicate, product(texts, map(shingle_text, chunks)))):
            return ranking
        self._neighbors = self._neighbors.concatenate(neighbors)
        return (yield from self._expand_candidates())

    def _expand_candidates(self) -> Calls[Ranking[T]]:
        lookup = self._lookup
        while True:
            can_expand = self._remainder == "more" and self._count < self._max_fetch
            if can_expand and self._is_crowded():
                yield from self._expand_search()
                continue
            if self._remainder == "nothing":
                self.is_exact = True
                return self._rank_candidates()
            yield from lookup.fetch_versions(self._predict_top_concepts())
            ranking = self._rank_candidates()
            is_bounded = self._is_bounded(ranking, len(self.hits))
            if is_bounded or not can_expand or ranking.floor > -math.inf:
                concepts = self._list_unresolved_concepts(ranking, is_bounded)
                if concepts and (yield from lookup.fetch_versions(concepts)):
                    continue
                is_complete = is_bounded and lookup.resolved.issuperset(concepts)
                if is_complete or not can_expand:
                    self.is_exact &= is_complete and not lookup.failed
                    return ranking if self.is_exact else (yield from self._finish_capped_search(ranking))
            yield from self._expand_search()

    def _start_search(self) -> Calls[None]:
        """Send the first request, for fewer than `fetch_k` hits if those sufficed for the last query."""
        store = self._store
        count = self._reduced_count if store.cache.needs_few_hits else self._fetch_k
        request, store.cache.needs_few_hits = SearchRequest(store.question, count), False
        try:
            response = yield from store.fetch(request)
        except PerishableError:
            raise
        except Exception as error:
            response = yield from store.fetch(request := SearchRequest(store.question, self._k, "original"))
            warn_of_rejection(f"a search for {count} hits with scores", error)
            self._max_fetch, self._fetch_k, self.is_exact = self._k, self._k, False
        self.start_time, self.hits = time.perf_counter(), response.hits
        revision_time = self._query_time.at if self._needs_one_revision else None
        self._lookup = VersionLookup(store, self._schema, response.hits, revision_time, self._max_fetch)
        self._set_response(request, response)
        if self._count < self._fetch_k and self._remainder == "more" and not self._is_keyed(self._count):
            yield from self._expand_search()  # passages are compared with `fetch_k` others

    def _expand_search(self) -> Calls[None]:
        store = self._store
        count = min(self._count * GROWTH_FACTOR, store.mmr_pool_size or self._max_fetch, self._max_fetch)
        request = SearchRequest(store.question, count, "expanded")
        if self._count < self._fetch_k:
            request = SearchRequest(store.question, self._fetch_k)
        elif store.backend.is_known and self._lookup.is_available and self._is_past():
            with suppress(Exception):  # the time filter is an optimization, and needs an index on some stores
                response = yield from store.fetch(replace(request, filter=self._create_time_filter()))
                return self._set_response(request, response)
        try:
            return self._set_response(request, (yield from store.fetch(request)))
        except Exception as error:
            warn_of_rejection(f"a search for {request.count} hits", error)
            self._max_fetch = self._count

    def _set_response(self, request: SearchRequest, response: SearchResponse[T]) -> None:
        if pool_size := self._store.mmr_pool_size:
            # Earlier MMR results stay first: some stores sort theirs by similarity, or use a larger pool.
            hits = self.hits.concatenate(response.hits.exclude(self.hits))
            has_more = request.count <= len(response.hits) < pool_size
            hits = replace(hits, relevance=get_rank_relevance(len(hits)))
            response = SearchResponse(hits, "more" if has_more else "irrelevant", is_scored=False)
        self.hits, self._remainder, self._is_scored = response.hits, response.remainder, response.is_scored
        self._count = request.count
        if self._lookup.hits is not self.hits:
            self._lookup.set_hits(self.hits)

    def _fetch_neighbors(self, texts: Iterable[str]) -> Calls[Hits[T]]:
        """Fetch the hits that are nearest to each of `texts`."""
        neighbors = self.hits.take([])
        for text in filter(str.strip, texts):
            try:
                response = yield from self._store.fetch(SearchRequest(text, NEIGHBOR_COUNT, "neighbors"))
                neighbors = neighbors.concatenate(response.hits)
            except Exception as error:
                warn_of_rejection("a search for a passage's neighbors", error)
                self.is_exact = False
        return neighbors

    def _rank_candidates(self) -> Ranking[T]:
        """Rank the hits, their versions and their neighbors, and record whether fewer hits suffice."""
        hits, versions = self.hits, self._lookup.versions
        if len(versions):
            hits = hits.concatenate(versions if self._is_scored else versions.mask_relevance(False))
        self._relevance: list[float] = self._ranker.scoring.normalize_relevance(hits.relevance).tolist()
        if self._needs_one_revision and not self._is_keyed(len(self.hits)):
            concepts = self._lookup.concepts + get_concept_keys(self._schema, versions.metadata)
            hits = collapse_revisions(self._schema, hits, concepts, self._query_time.at)
        self.candidates = hits
        ranking = self._rank(hits.add_companions(self._neighbors) if self._neighbors else hits)
        count = self._reduced_count
        self._store.cache.needs_few_hits = bool(
            self._store.metric
            and count <= len(self.hits)
            and self._is_keyed(count)
            and self._is_bounded(ranking, count)
        )
        return ranking

    def _finish_capped_search(self, ranking: Ranking[T]) -> Calls[Ranking[T]]:
        """Search by name for the top concepts that no filter resolved, and mark those that stay in doubt."""
        lookup = self._lookup
        # A short response from a store of unknown type most likely holds all its items.
        is_exhausted = self._remainder == "unreachable" and not self._store.backend.is_known
        if not is_exhausted and (concepts := self._list_unresolved_concepts(ranking, is_bounded=False)):
            for concept in concepts:
                if concept not in lookup.failed and concept in lookup.concepts:
                    yield from lookup.search_versions(concept, self._fetch_k)
            ranking = self._rank_candidates()
        hits = [hit for hit in ranking.hits if not isinstance(hit.item, Fact)]
        keys = get_concept_keys(self._schema, [hit.evidence.fact for hit in hits])
        for hit, key in zip(hits, keys, strict=True):
            if key in lookup.failed or (key and key not in lookup.resolved and not is_exhausted):
                hit.evidence = replace(hit.evidence, capped=True)
        return ranking

    def _is_keyed(self, count: int) -> bool:
        """Return whether each of the first `count` hits has a subject and a predicate."""
        return all(concept and len(concept) == 2 for concept in set(self._lookup.concepts[:count]))

    def _is_crowded(self) -> bool:
        """Return whether the hits are copies of so few texts that ranking them would not fill the top k."""
        if self._count < self._fetch_k:
            return len(set(self._lookup.concepts)) <= self._k
        text_count = len(set(map(self.hits.get_item_text, cast("Sequence[T]", self.hits.items))))
        return text_count < min(len(self.hits) / VARIANTS_PER_HIT, VARIANTS_PER_HIT * self._k)

    def _is_bounded(self, ranking: Ranking[T], count: int) -> bool:
        """Return whether no concept outside the first `count` hits can enter the top k."""
        relevance = self._relevance[:count]
        if self._remainder == "irrelevant" or relevance[-1:] == [-math.inf]:
            return True
        if not self._is_scored:
            return self._ranker.is_top_k_final(ranking, get_rank_relevance(count + 1)[-1])
        return count > 0 and self._ranker.is_top_k_final(ranking, min(filter(math.isfinite, relevance)))

    def _predict_top_concepts(self) -> list[ConceptKey]:
        """Return the first `k` concepts. With their versions fetched first, most searches rank only once."""
        indices = self._drop_future_hits((self.hits.relevance > -math.inf).nonzero()[0].tolist())
        distinct = list(dict.fromkeys(self._lookup.concepts[index] or index for index in indices))
        return [concept for concept in distinct[: self._k] if isinstance(concept, tuple)]

    def _list_unresolved_concepts(self, ranking: Ranking[T], is_bounded: bool) -> list[ConceptKey]:
        """Return the concepts, best first, that an unseen version could change in or add to the top k."""
        lookup, relevance = self._lookup, self._relevance
        facts = [hit.evidence.fact for hit in ranking.hits if not isinstance(hit.item, Fact)]
        concepts = get_concept_keys(self._schema, facts)
        if is_bounded:
            indices = [
                index
                for index, concept in enumerate(lookup.concepts)
                if concept and concept not in lookup.resolved and relevance[index] > -math.inf
            ]
            indices.sort(key=relevance.__getitem__, reverse=True)
            contenders = takewhile(
                lambda index: not self._ranker.is_top_k_final(ranking, relevance[index]), indices
            )
            concepts += [lookup.concepts[index] for index in self._drop_future_hits(list(contenders))]
        return [concept for concept in dict.fromkeys(concepts) if concept and concept not in lookup.resolved]

    def _drop_future_hits(self, indices: list[int]) -> list[int]:
        """Return the `indices` of hits that are not future. For the present, that would save no lookup."""
        if not self._is_past():
            return indices
        metadata = self.hits.take(indices).metadata
        return [indices[index] for index in self._create_time_filter().select_indices(metadata)]

    def _is_past(self) -> bool:
        return self._query_time.at < self._query_time.now

    def _create_time_filter(self) -> TimeFilter:
        return TimeFilter(self._schema, self._query_time.at + CLOCK_SKEW, self.hits.metadata)
