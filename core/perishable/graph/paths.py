"""Beam search for paths from a question's entities, over the valid version of each edge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from perishable.embedders import Embedder
from perishable.errors import InputError, SetupError
from perishable.evidence.assessor import CLOCK_SKEW, Assessor
from perishable.evidence.candidates import Candidates
from perishable.evidence.record import Evidence
from perishable.facts.arrays import Bools, Floats, Ints, concatenate_ranges
from perishable.facts.schema import Schema
from perishable.facts.table import FactTable
from perishable.facts.values import normalize_name, to_name, to_scalar
from perishable.graph.events import Events
from perishable.graph.question import Question, QuestionParser
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.versions import Selection, VersionSelector

BEAM_WIDTH = 32
# Factors on a path's relevance for each hop. An inverse hop leads from a value to its subject.
_FORWARD_DISCOUNT, _INVERSE_DISCOUNT = 0.97, 0.92


class GraphIndex:
    """The events that pass `metadata_filter`, one per row.

    Attributes:
        facts: The rows, with the ids that `schema` assigns.
        triples: The indices of each row's subject, predicate and value in the whole graph.
    """

    def __init__(
        self, events: Events, schema: Schema, metadata_filter: Mapping[str, Any], embedder: Embedder | None
    ) -> None:
        events.require_non_empty()
        self.events, self._embedder = events, embedder
        rows = _match_filter(events.facts, schema, metadata_filter)
        self.facts, self.triples = _assign_ids(events.facts.take(rows), schema), events.triples[rows]
        self._concept_order = self.facts.get_ids("concept").argsort(kind="stable")
        self._concepts = self.facts.get_ids("concept")[self._concept_order]
        # An edge is twice its row, plus one if it is inverse (from the value to the subject).
        endpoints = self.triples[:, ::2].ravel()
        self._endpoint_order = endpoints.argsort(kind="stable")
        self._endpoints = endpoints[self._endpoint_order]

    @cached_property
    def question_parser(self) -> QuestionParser:
        return QuestionParser(self.events, self.facts, self.triples, self._embedder)

    def find_outgoing(self, entities: Ints) -> tuple[Ints, Ints, Ints]:
        """Return, for each edge from `entities`: its index in them, its row, and 1 if it is inverse."""
        starts = self._endpoints.searchsorted(entities)
        stops = self._endpoints.searchsorted(entities, "right")
        rows, is_inverse = np.divmod(self._endpoint_order[concatenate_ranges(starts, stops)], 2)
        return np.arange(len(entities)).repeat(stops - starts), rows, is_inverse

    def find_version_rows(self, concepts: Ints) -> Ints:
        """Return the rows of all versions of the distinct `concepts`."""
        starts, stops = self._concepts.searchsorted(concepts), self._concepts.searchsorted(concepts, "right")
        return self._concept_order[concatenate_ranges(starts, stops)]


def _match_filter(facts: FactTable, schema: Schema, metadata_filter: Mapping[str, Any]) -> Bools:
    """Return the mask of the facts that match `metadata_filter`, which must name every scope key."""
    keys = {normalize_name(key): key for key in facts.scalars}
    for key in schema.scope:
        if normalize_name(key) not in map(normalize_name, metadata_filter):
            raise SetupError(
                f"A path must stay within one {key}, since it is a scope key. Pass filter={{{key!r}: ...}}."
            )
    mask = np.ones(len(facts), bool)
    for key, value in metadata_filter.items():
        if normalize_name(key) not in keys:
            raise InputError(f"filter names {key!r}, but the events' keys are {', '.join(facts.scalars)}.")
        name = to_name(to_scalar(value))
        codes, cells = pd.factorize(facts.scalars[keys[normalize_name(key)]])
        mask &= np.array([to_name(cell) == name for cell in (*cells, None)])[codes]
    return mask


def _assign_ids(facts: FactTable, schema: Schema) -> FactTable:
    """Return `facts` with the ids of the schema's scope and levels, which the graph does not store."""
    if not len(facts):
        return facts
    keys = {normalize_name(key): key for key in facts.scalars} | {key: key for key in facts.scalars}
    fields = (*schema.identity, *schema.levels, "value")
    names = {name: keys.get(name) or keys.get(normalize_name(name)) for name in fields}
    columns = {name: facts.scalars[key] for name, key in names.items() if key}
    parsed = schema.parse(schema.to_rows(pd.DataFrame(columns, dtype=object)))
    return FactTable(len(facts), facts.numbers, parsed.ids, facts.scalars | parsed.scalars)


@dataclass(frozen=True)
class Hop:
    """One event, traversed from entity `start` to entity `end`."""

    row: int
    start: int
    predicate: int
    end: int
    is_inverse: bool
    candidates: Candidates
    selection: Selection
    validity: float

    @cached_property
    def evidence(self) -> Evidence:
        return self.candidates.get_evidence(self.selection.row, self.selection.replaced_rows)


@dataclass(frozen=True)
class Path:
    """A sequence of hops and the entities on it. Relevance and validity are in [0, 1]."""

    entities: tuple[int, ...]
    hops: tuple[Hop, ...] = ()
    relevance: float = 0.0
    validity: float = 1.0

    @property
    def predicates(self) -> list[int]:
        return [hop.predicate for hop in self.hops]

    def append_hop(self, hop: Hop, relevance: float) -> Path:
        return Path((*self.entities, hop.end), (*self.hops, hop), relevance, min(self.validity, hop.validity))


@dataclass(frozen=True)
class BeamSearch:
    """Relevance selects the concepts to traverse, and time selects their versions."""

    index: GraphIndex
    freshness: Assessor
    question: Question
    query_time: QueryTime
    beam_width: int = BEAM_WIDTH

    def find_paths(self, max_hops: int) -> Iterator[Path]:
        """Yield the best paths of each length up to `max_hops`."""
        paths = [Path((entity,)) for entity in self.question.entities.tolist()]
        for _ in range(max_hops):
            paths = self._extend_paths(paths) if paths else []
            yield from paths

    def _extend_paths(self, paths: list[Path]) -> list[Path]:
        facts, triples = self.index.facts, self.index.triples
        visited = np.array([path.entities for path in paths])
        path, row, is_inverse = self.index.find_outgoing(visited[:, -1])
        end, time = triples[row, 2 - 2 * is_inverse], facts.get_numbers("time")[row]
        horizon = self.query_time.at + CLOCK_SKEW * (self.query_time.at == self.query_time.now)
        candidates = np.flatnonzero((visited[path] != end[:, None]).all(axis=1) & ~(time > horizon))
        if not len(candidates):
            return []
        relevance = self._score_edges(paths, path, triples[row, 1], end, is_inverse)
        best_first = candidates[np.lexsort((-time[candidates], -relevance[candidates]))]

        concepts = pd.unique(facts.get_ids("concept")[row[best_first]])[: 2 * self.beam_width]
        versions, validity, selections = self._select_versions(concepts)
        edges = best_first[np.isin(row[best_first], list(selections))]
        edge_validity = validity[[selections[at].row for at in row[edges].tolist()]]
        prefix_validity = np.array([prefix.validity for prefix in paths])[path[edges]]
        order = np.lexsort((-np.minimum(edge_validity, prefix_validity), -relevance[edges]))
        extended_paths = []
        for edge in edges[order[: self.beam_width]].tolist():
            prefix, at = paths[path[edge]], int(row[edge])
            step = prefix.entities[-1], int(triples[at, 1]), int(end[edge]), bool(is_inverse[edge])
            hop = Hop(at, *step, versions, selections[at], validity.item(selections[at].row))
            extended_paths.append(prefix.append_hop(hop, relevance[edge]))
        return extended_paths

    def _score_edges(
        self, paths: list[Path], path: Ints, predicate: Ints, end: Ints, is_inverse: Ints
    ) -> Floats:
        """Return the fraction of the question that each edge and its path match, discounted by hop."""
        question = self.question
        scores = np.array([question.score_extensions(prefix.predicates) for prefix in paths])[path, predicate]
        named_counts = np.isin([prefix.entities[1:] for prefix in paths], question.entities).sum(axis=1)
        scores += named_counts[path] + np.isin(end, question.entities)
        inverse_counts = np.array([sum(hop.is_inverse for hop in prefix.hops) for prefix in paths])
        inverse_counts = inverse_counts[path] + is_inverse
        forward_discount = _FORWARD_DISCOUNT ** (len(paths[0].entities) - inverse_counts)
        discount = forward_discount * _INVERSE_DISCOUNT**inverse_counts
        return np.asarray((1 + scores) / (1 + question.max_score) * discount)

    def _select_versions(self, concepts: Ints) -> tuple[Candidates, Floats, dict[int, Selection]]:
        """Return all versions of `concepts`, their validity, and the selected versions by row."""
        rows, query_time = self.index.find_version_rows(concepts), self.query_time
        facts = self.index.facts.take(rows)
        times = query_time.get_assessment_times(facts)
        assessment = self.freshness.assess_table(facts, times, query_time.now)
        candidates = self.freshness.to_candidates(assessment, _LazyRecords(facts), query_time.now)
        selections = VersionSelector(candidates, [0.0] * len(rows)).select_versions()
        by_row = {int(rows[selection.row]): selection for selection in selections}
        return candidates, assessment.validity, by_row


class _LazyRecords(Sequence[dict[str, Any]]):
    """The rows of a table as mappings, built on access, since few assessed versions are returned."""

    def __init__(self, facts: FactTable) -> None:
        self._facts = facts

    def __len__(self) -> int:
        return len(self._facts)

    def __getitem__(self, row: Any) -> Any:
        return self._facts.take(np.array([row])).to_records()[0]
