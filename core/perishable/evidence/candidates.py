"""Assessed facts by row: the one form in which rankers read them, and from which evidence is made."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

from perishable.curves import FAMILIES, Schedule
from perishable.evidence.record import METADATA_KEY, NO_SCOPE, Evidence
from perishable.evidence.stages import PassageLinks
from perishable.evidence.state import (
    BASES,
    EXPIRED,
    PRECISIONS,
    STATUSES,
    SUPERSEDED,
    FactState,
    evaluate_state,
)
from perishable.facts.arrays import Array
from perishable.facts.schema import Schema
from perishable.facts.table import Fact
from perishable.facts.values import Scalar, to_scalar

MAX_CONFLICTS = 10

type Records = Sequence[Mapping[str, Any]]
type TextGetter = Callable[[int], str]


class Candidates:
    """Facts with their states. A row is evaluated only when its validity or evidence is read.

    Args:
        states: A structured array of `FactState`.
        records: The facts under the standard field names.
        now: The clock's time, and `is_live`, whether that is the system clock.
        get_text: Returns a row's text, if the records are the metadata of hits.
        links: What the passage stages found, if they ran.
    """

    def __init__(
        self,
        schema: Schema,
        states: Array,
        records: Records,
        now: float,
        is_live: bool,
        get_text: TextGetter | None = None,
        links: PassageLinks | None = None,
    ) -> None:
        self.states, self.records, self.links = states, records, links
        self._schema, self._now, self._is_live, self._get_text = schema, now, is_live, get_text
        self._local_now = None if math.isnan(now) else schema.time_parser.to_local(now)
        self.groups: list[int] = states["group"].tolist()
        self.versions: list[int] = states["version"].tolist()
        self.statuses: list[int] = states["status"].tolist()
        self._valid_rows: dict[int, dict[int, int]] | None = None

    def get_state(self, row: int) -> FactState:
        if self.links:
            self.links.load_curve(row, self.states)
        return tuple.__new__(FactState, self.states.item(row))

    def get_text(self, row: int) -> str:
        return self._get_text(row) if self._get_text else str(self.records[row].get("text") or "")

    def get_value(self, row: int) -> Scalar:
        """Return the row's value, or its text if it has none."""
        value = to_scalar(self.records[row].get("value"))
        return self.get_text(row) or None if value is None else value

    def get_evidence(self, row: int, replaced_rows: Sequence[int] = ()) -> Evidence:
        """Return the evidence of `row`, which names the values of `replaced_rows` as replaced."""
        return Evidence.from_fields(self._get_fields(row, replaced_rows))

    def list_evidence(self) -> list[Evidence]:
        """Return the evidence of every row. Each is evaluated when it is first read."""
        return Evidence.create_lazy(self._get_fields, len(self.groups))

    def _get_fields(self, row: int, replaced_rows: Sequence[int] = ()) -> dict[str, Any]:
        state, schema = self.get_state(row), self._schema
        age_days, validity, forecast, status = evaluate_state(state, state.at)
        is_present, to_local = state.at == self._now, schema.time_parser.to_local
        schedule = Schedule(state.event_days, state.frequency, state.phase) if state.event_days else None
        if self._get_text is None:
            fact = Fact(self.records[row])
        else:
            fact = Fact(self.records[row], text=self._get_text(row))
            dict.pop(fact, METADATA_KEY, None)
        return {
            "fact": fact,
            "validity": validity,
            "status": STATUSES[status],
            "forecast": forecast,
            "reliability": state.reliability,
            "age": timedelta(age_days),
            "confirmed": to_local(state.confirmed) if state.is_confirmed else None,
            "at": self._local_now if is_present else to_local(state.at),
            "present": is_present,
            "curve": FAMILIES[state.family](state.scale_days, state.shape, schedule) if state.basis else None,
            "basis": BASES[state.basis],
            "threshold": state.threshold,
            "live": is_present and self._is_live,
            "precision": PRECISIONS[state.precision],
            "until": to_local(state.until) if state.until < math.inf else None,
            "spread": state.spread,
            "scope": Fact({key: to_scalar(fact.get(key)) for key in schema.scope})
            if schema.scope
            else NO_SCOPE,
            "replaced": tuple([self.get_value(replaced_row) for replaced_row in replaced_rows]),
            "replaced_by": self._find_successor(row, state) if self.links or status == SUPERSEDED else None,
            "replacement_probability": state.replacement_probability,
            "conflicts": self._find_conflicts(state) if status > EXPIRED else (),
            "capped": False,
            "premises": (),
            "known_keys": schema.known_keys,
        }

    def _get_valid_rows(self, group: int) -> dict[int, int]:
        """Return a row for each version in `group` that is neither future nor superseded."""
        if self._valid_rows is None:
            rows: dict[int, dict[int, int]] = {}
            for row, status in enumerate(self.statuses):
                if status > SUPERSEDED:
                    rows.setdefault(self.groups[row], {})[self.versions[row]] = row
            self._valid_rows = rows
        return self._valid_rows.get(group, {})

    def _find_successor(self, row: int, state: FactState) -> Scalar:
        if self.links and row in self.links.successors:
            return self.links.passages[row].replacing_sentence or self.get_text(self.links.successors[row])
        successor = self._get_valid_rows(state.group).get(state.latest_version)
        return None if successor is None or state.status != SUPERSEDED else self.get_value(successor)

    def _find_conflicts(self, state: FactState) -> tuple[Scalar, ...]:
        """Return the other valid explicit values, from sources that are at least half as reliable."""
        rows = self._get_valid_rows(state.group)
        if len(rows) == 1 or self.records[rows[state.version]].get("value") is None:
            return ()
        values = (
            to_scalar(self.records[row].get("value"))
            for row in islice(rows.values(), MAX_CONFLICTS + 1)
            if (other := self.get_state(row)).version != state.version
            and other.at == state.at  # the versions in a history are each assessed for their own time
            and -math.inf < other.time <= state.at == other.at < other.until
            and 2 * other.reliability >= state.reliability
        )
        return tuple(value for value in values if value is not None)
