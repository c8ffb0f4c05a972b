"""The top hits for a question. Only the candidates for the top are parsed, and only the top is evaluated."""

import math
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from perishable.errors import InputError
from perishable.evidence.assessor import Assessor
from perishable.evidence.candidates import Candidates
from perishable.evidence.record import Evidence
from perishable.facts.rows import MappingRows
from perishable.facts.table import Fact
from perishable.facts.values import to_scalar
from perishable.retrieval.candidates import select_candidates
from perishable.retrieval.hits import Hits
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.scoring import Scoring
from perishable.retrieval.versions import REORDER_PROBABILITY, Selection, VersionSelector
from perishable.text.passages import PassageQuery
from perishable.text.tokenization import stem_word, tokenize

_MAX_VERSIONS = 50
_get_sort_key = itemgetter(0, 1)


@dataclass(slots=True)
class RankedHit[T]:
    item: T | Fact
    score: float
    evidence: Evidence


@dataclass(slots=True)
class Ranking[T]:
    """The hits to return, best first.

    Attributes:
        withheld: The most relevant hit, if `min_validity` removed it. The guard counts it as used.
        floor: The lowest score of the top `k`, or minus infinity if there are fewer hits.
        concept_ids: The concepts of the returned hits.
    """

    hits: Sequence[RankedHit[T]] = ()
    withheld: tuple[Evidence, ...] = ()
    floor: float = -math.inf
    concept_ids: Sequence[int] = ()


type _Entry = tuple[float, float, int, Evidence]
"""The negated score and validity, by which entries sort, then the row and its evidence."""


@dataclass(slots=True)
class Ranker:
    """Returns the best `k` hits, or all of them if `k` is None."""

    freshness: Assessor
    k: int | None
    scoring: Scoring = field(default_factory=Scoring)

    def __post_init__(self) -> None:
        if self.k is not None and self.k < 1:
            raise InputError(f"k must be 1 or more, got {self.k}.", "k")

    def rank[T](self, hits: Hits[T], query_time: QueryTime) -> Ranking[T]:
        if not len(hits):
            return Ranking()
        relevance = self.scoring.normalize_relevance(hits.relevance)
        order, concept_count = (-relevance).argsort(kind="stable").tolist(), self.k or len(hits)
        while True:
            indices, runner_up = select_candidates(
                self.freshness.schema, hits.metadata, order, concept_count, hits.companion_count
            )
            ranking = self._rank_candidates(hits, indices, list(map(relevance.item, indices)), query_time)
            best_unseen = -math.inf if runner_up is None else relevance.item(runner_up)
            if best_unseen == -math.inf or self.is_top_k_final(ranking, best_unseen):
                return ranking
            concept_count = 4 * max(concept_count, len(indices) // 2)

    def is_top_k_final(self, ranking: Ranking[Any], best_unseen: float) -> bool:
        """Return whether no other concept with a relevance up to `best_unseen` could enter the top."""
        return ranking.floor > self.scoring.compute_score(best_unseen, 1.0, keyed=True)

    def assess_unranked[T](self, hits: Hits[T], query_time: QueryTime) -> list[Evidence]:
        """Return the evidence of the first `k` hits in the store's order, assessed with all the others."""
        if not len(hits):
            return []
        candidates = self._assess_hits(hits, range(len(hits)), hits.relevance.tolist(), query_time)
        return [candidates.get_evidence(row) for row in range(min(self.k or len(hits), len(hits)))]

    def _rank_candidates[T](
        self, hits: Hits[T], indices: list[int], relevance: list[float], query_time: QueryTime
    ) -> Ranking[T]:
        k, candidates = self.k or len(hits), self._assess_hits(hits, indices, relevance, query_time)
        selector = VersionSelector(candidates, relevance)
        selections = selector.select_versions()
        entries, withheld = self._score_selections(candidates, selections, k, query_time)
        if candidates.links:
            _promote_successors(entries, candidates)
        floor = -entries[k - 1][0] if len(entries) >= k else -math.inf
        if entries and query_time.all_versions:
            rows = selector.list_earlier_versions(entries[0][2], query_time.period)[1 - _MAX_VERSIONS :]
            if rows:
                past = self._assess_hits(hits, indices, relevance, query_time, at_own_time=True)
                entries[:0] = [(entries[0][0], 0.0, row, past.get_evidence(row)) for row in rows]
                k = max(k, len(rows) + 1)
        elif query_time.question and not self.scoring.min_validity:
            _insert_named_values(entries, selections, candidates, query_time.question, k)
        del entries[k:]
        ranked_hits = [
            RankedHit(hits.items[indices[row]], -score, evidence) for score, _, row, evidence in entries
        ]
        concepts = candidates.states["concept"].tolist()
        for row, passage in candidates.links.passages.items() if candidates.links else ():
            concepts[row] = passage.history_id or concepts[row]
        return Ranking(ranked_hits, withheld, floor, [concepts[entry[2]] for entry in entries])

    def _score_selections(
        self, candidates: Candidates, selections: list[Selection], k: int, query_time: QueryTime
    ) -> tuple[list[_Entry], tuple[Evidence, ...]]:
        """Return at least the best `k` entries in order, and the best match if it was withheld."""
        entries: list[_Entry] = []
        withheld: list[Evidence] = []
        score, passages = self.scoring.compute_score, candidates.links.passages if candidates.links else {}
        concepts = candidates.states["concept"].tolist()
        for row, relevance, replaced_rows in sorted(selections, key=itemgetter(1), reverse=True):
            if len(entries) >= k and -entries[k - 1][0] > score(relevance, 1.0, keyed=True):
                break
            evidence = candidates.get_evidence(row, replaced_rows)
            if evidence.validity < self.scoring.min_validity:
                withheld += [] if entries or withheld else [evidence]
                continue
            is_final = passages[row].is_ranked if row in passages else bool(concepts[row])
            if query_time.period and not is_final:
                relevance -= abs(relevance) * query_time.compute_penalty(candidates.get_state(row))
            entry = (-score(relevance, evidence.validity, keyed=is_final), -evidence.validity, row, evidence)
            insort(entries, entry, key=_get_sort_key)
        return entries, tuple(withheld)

    def _assess_hits[T](
        self,
        hits: Hits[T],
        indices: Sequence[int],
        relevance: list[float],
        query_time: QueryTime,
        at_own_time: bool = False,
    ) -> Candidates:
        freshness, schema = self.freshness, self.freshness.schema
        metadata = list(map(hits.metadata.__getitem__, indices))

        def get_text(row: int) -> str:
            return hits.get_text(indices[row])

        is_one_time = not at_own_time and (query_time.period is None or query_time.period[1] >= query_time.at)
        if is_one_time and (
            found := freshness.find_candidates(metadata, query_time.at, query_time.now, get_text)
        ):
            return found
        records, texts = list(map(schema.rename_keys, metadata)), list(map(hits.get_text, indices))
        # Normalizing and hashing long texts is slow, and plain chunks need no ids.
        if schema.document or any("subject" in record for record in records):
            records = [dict(record, text=text) for record, text in zip(records, texts, strict=True)]
        facts = schema.parse(MappingRows(records, indices, "hit"))
        facts.scalars["text"] = np.array(list(map(to_scalar, texts)), object)
        times = facts.get_numbers("time")
        # Another hit may have the date or the scope key that all the candidates lack.
        if np.isnan(times).all() and (
            len(indices) == len(hits)
            or all(to_scalar(time) is None for time in schema.get_column(hits.metadata, "time"))
        ):
            raise schema.make_undated_error(schema.to_rows(hits.metadata))
        if not facts.scalars.keys() >= set(schema.scope) and facts.get_ids("concept").any():
            schema.require_scope(schema.to_rows(hits.metadata))
        at = np.fmin(times, query_time.at) if at_own_time else query_time.get_assessment_times(facts)
        now, _, question, period, all_versions, order = query_time
        is_exhaustive = bool(self.scoring.is_product or self.scoring.min_validity or period or all_versions)
        query = PassageQuery(
            facts,
            question,
            now,
            schema.time_parser,
            period,
            self.k or len(hits),
            order,
            all_versions,
            is_exhaustive,
        )
        assessment = freshness.assess_table(facts, at, now, query=query, records=records, relevance=relevance)
        return freshness.to_candidates(assessment, records, now, texts.__getitem__)


def _promote_successors(entries: list[_Entry], candidates: Candidates) -> None:
    """Move each probable successor directly before the passage that it replaces."""
    assert candidates.links
    for row, successor in candidates.links.successors.items():
        if candidates.links.passages[row].replacement_probability >= REORDER_PROBABILITY:
            rows = [entry[2] for entry in entries]
            if row in rows and successor in rows[(position := rows.index(row)) :]:
                entries.insert(position, (entries[position][0], *entries.pop(rows.index(successor))[1:]))


def _insert_named_values(
    entries: list[_Entry], selections: list[Selection], candidates: Candidates, question: str, k: int
) -> None:
    """Insert each superseded value that `question` names after its successor, or before it if `k` is 1.

    Such a value may be a member of an undeclared list. A number is an old measurement, and is not inserted.
    """
    question = question.casefold()
    replaced_rows = {selection.row: selection.replaced_rows for selection in selections}
    for position in reversed(range(min(k, len(entries)))):
        score, _, row, evidence = entries[position]
        for replaced_row, value in zip(replaced_rows[row], evidence.replaced, strict=True):
            if (
                isinstance(value, str)
                and _is_named(value, question)
                and candidates.records[replaced_row].get("value") is not None
            ):
                entry = score, 0.0, replaced_row, candidates.get_evidence(replaced_row)
                entries.insert(position + (k > 1), entry)


def _is_named(value: str, question: str) -> bool:
    """Return whether every word of `value` occurs in the case-folded `question`, in any inflection."""
    if value[:4].casefold() not in question or len(value) > 2 * len(question):
        return False
    stems = set(map(stem_word, tokenize(value)))
    return bool(stems) and stems.issubset(map(stem_word, tokenize(question)))
