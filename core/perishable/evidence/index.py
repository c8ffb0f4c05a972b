"""Precomputed states of the facts in an in-memory history, looked up by the raw fields of a hit.

A hit that repeats an observation adds nothing to its concept's timeline. If that holds for all the hits
of a query, their states are read from here, and nothing is normalized, sorted or predicted.
"""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from perishable.evidence.candidates import Records, TextGetter
from perishable.evidence.state import STATE_DTYPE, UNRATED, FactState, pack_states
from perishable.facts.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    find_key_indices,
    get_distinct_ids,
    mark_run_starts,
)
from perishable.facts.schema import Schema
from perishable.facts.table import NUMERIC_DEFAULTS, FactTable
from perishable.facts.values import to_scalar
from perishable.history.memory import MemoryHistory

MAX_INDEXED_ROWS = 2_000_000  # at about 160 bytes a row
_UNINDEXED_NUMBERS = ("span", "until", "reliability", "verified_at", "deleted")

type StateBuilder = Callable[[FactTable, Floats], FactState]
"""Takes whole concepts of the history and a time for each row, and returns their states."""


class _Segment(NamedTuple):
    """The `states` of the concepts in one `run` of the history, followed by a sentinel.

    `rows` locates in `states` each of the sorted `fingerprints`, and `last_rows` the last observation of each
    of the sorted `concepts`.
    """

    run: FactTable
    states: Array
    subjects: set[Any]
    fingerprints: Ints
    rows: Ints
    concepts: Ints
    last_rows: Ints

    def find_states(self, fingerprints: Ints) -> tuple[Array, Bools]:
        indices = self.fingerprints.searchsorted(fingerprints)
        return self.states.take(self.rows.take(indices)), self.fingerprints.take(indices) == fingerprints


class StateIndex:
    """An immutable index with a segment for each run of the history. Later segments take precedence.

    Args:
        runs: `MemoryHistory.runs`.
        previous: An index for the same model, whose segments are reused as far as the runs are the same.
    """

    def __init__(
        self, schema: Schema, runs: tuple[FactTable, ...], build: StateBuilder, previous: StateIndex | None
    ) -> None:
        self.runs, self._schema = runs, schema
        self._fields = sorted({name for run in runs for name in run.scalars} - {"source"})
        self._unindexed_fields = set(schema.field_names) - {"time", "text", "source", *self._fields}
        self._segments: list[_Segment] = []
        if not 0 < sum(map(len, runs)) <= MAX_INDEXED_ROWS:
            return
        reusable = previous._segments if previous and previous._fields == self._fields else []
        for index, run in enumerate(runs):
            if index < len(reusable) and reusable[index].run is run:
                self._segments.append(reusable[index])
            else:
                reusable = []
                self._segments.append(self._build_segment(runs[: index + 1], build))

    def find_states(
        self, records: Records, get_text: TextGetter | None, at: float
    ) -> tuple[Array, Records] | None:
        """Return the states at `at` and `records` under the standard field names, if all are indexed."""
        schema = self._schema
        subject = to_scalar(schema.rename_keys(records[0]).get("subject"))
        if not any(subject in segment.subjects for segment in self._segments):  # much cheaper than a lookup
            return None
        layouts = set(map(tuple, records))
        keys = set[Any]().union(*layouts, *map(schema.resolve_aliases, layouts))
        if not keys.isdisjoint(self._unindexed_fields) or not keys.issuperset(schema.scope):
            return None
        if not set(schema.find_tenant_keys(keys)).issubset(self._fields):
            return None
        if any(map(schema.resolve_aliases, layouts)):
            records = list(map(schema.rename_keys, records))
        columns = (
            map(get_text, range(len(records)))
            if name == "text" and get_text
            else schema.get_column(records, name)
            for name in self._fields
        )
        times, spans, _ = schema.time_parser.parse_column(schema.get_column(records, "time"))
        fingerprints = _compute_fingerprints(columns, times + spans / 3)
        states, is_indexed = self._segments[0].find_states(fingerprints)
        for segment in self._segments[1:]:
            newer_states, is_found = segment.find_states(fingerprints)
            states[is_found], is_indexed = newer_states[is_found], is_indexed | is_found
        if np.count_nonzero(is_indexed & (states["at"] <= at)) < len(records):
            return None
        states["at"] = at
        return states, records

    def find_last_states(self, concepts: Ints) -> Array:
        """Return the state of each concept's last row. Its `concept` differs where that is not indexed."""
        states = np.zeros(len(concepts), STATE_DTYPE)
        for index, segment in enumerate(self._segments):
            indices, is_found = find_key_indices(segment.concepts, concepts)
            if index:
                states[is_found] = segment.states.take(segment.last_rows[indices[is_found]])
            elif len(segment.concepts):
                states = segment.states.take(segment.last_rows[indices])
        return states

    def _build_segment(self, runs: tuple[FactTable, ...], build: StateBuilder) -> _Segment:
        facts = runs[0]
        if len(runs) > 1:
            concepts = get_distinct_ids(runs[-1].get_ids("concept"))
            facts = MemoryHistory(*runs).get_observations(concepts, scalars=True)
        if not (has_predicate := facts.get_ids("predicate") != 0).all():  # passages need the other candidates
            facts = facts.take(has_predicate)
        states = np.zeros(len(facts) + 1, STATE_DTYPE)
        if len(facts):
            state, offset = build(facts, _compute_last_event_times(facts)), len(runs) << 32
            # The offset keeps the version numbers of different segments apart.
            state = state._replace(
                version=state.version + offset, latest_version=state.latest_version + offset
            )
            pack_states(state, out=states[:-1])
        is_plain = states["basis"][:-1] != UNRATED  # an unrated fact needs its warning, or its text rated
        for name in facts.numbers.keys() & _UNINDEXED_NUMBERS:
            is_plain &= np.isclose(facts.numbers[name], NUMERIC_DEFAULTS[name], 0, 0, equal_nan=True)
        columns = (
            facts.scalars[name].tolist() if name in facts.scalars else repeat(None) for name in self._fields
        )
        fingerprints = _compute_fingerprints(columns, facts.get_numbers("time"))
        rows = np.flatnonzero(is_plain)
        rows = rows[fingerprints[rows].argsort()]
        last_rows = np.flatnonzero(np.roll(mark_run_starts(facts.get_ids("concept")), -1))
        return _Segment(
            run=runs[-1],
            states=states,
            subjects=set(facts.get_scalars("subject").tolist()),
            fingerprints=np.append(fingerprints[rows], np.iinfo(np.int64).max),
            rows=np.append(rows, -1),
            concepts=facts.get_ids("concept")[last_rows],
            last_rows=np.where(is_plain[last_rows], last_rows, -1),
        )


def _compute_fingerprints(columns: Iterable[Iterable[Any]], times: Floats) -> Ints:
    """Hash each row's fields as text, since 1 == True and hash(-1) == hash(-2). Valid in one process."""
    rows = zip(*[map(str, column) for column in columns], strict=False)
    fingerprints: Ints = np.fromiter(map(hash, rows), np.int64, len(times)) ^ times.view(np.int64)
    return fingerprints


def _compute_last_event_times(facts: FactTable) -> Floats:
    """Return for each row the time after which its concept's state is constant. `facts` are sorted."""
    times = np.fmax(facts.get_numbers("time") + facts.get_numbers("span"), facts.get_numbers("verified_at"))
    is_first = mark_run_starts(facts.get_ids("concept"))
    last_times: Floats = np.maximum.reduceat(times, np.flatnonzero(is_first))[is_first.cumsum() - 1]
    return last_times
