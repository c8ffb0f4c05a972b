"""The time that a search is about: the present, an explicit `as_of`, or a period that the question names."""

import math
from typing import Any, NamedTuple

import numpy as np

from perishable.evidence.assessor import Assessor
from perishable.evidence.state import FactState
from perishable.facts.arrays import Floats
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY, to_datetime
from perishable.focus.parser import Order, parse_focus

_MAX_PENALTY = 0.25  # the fraction of its relevance that a hit far from the period loses
_TIME_RESOLUTION = 0.001
_SPANS = (0, 31 * DAY, 366 * DAY)  # by `FactState.precision`


class QueryTime(NamedTuple):
    """Times are POSIX timestamps. Only `at` excludes hits; a `period` selects versions and reorders."""

    now: float
    at: float
    question: str | None = None
    period: tuple[float, float] | None = None
    all_versions: bool = False
    order: Order | None = None

    @classmethod
    def parse(
        cls, freshness: Assessor, question: str | None, as_of: Any = None, focus: bool = True
    ) -> QueryTime:
        """Read the clock, `as_of`, and with `focus` the time that `question` names."""
        now, time_parser = freshness.get_now(), freshness.schema.time_parser
        at = now if as_of is None else time_parser.parse_as_of(as_of)
        if not (focus and question):
            return cls(now, at, question)
        named = parse_focus(question, to_datetime(at).astimezone(time_parser.zone))
        start = named.start.timestamp() if named.start else -math.inf
        end = named.end.timestamp() - _TIME_RESOLUTION if named.end else math.inf
        period = (start, end) if named.start or named.end else None
        return cls(now, at, question, period, named.mode == "all versions", named.order)

    def get_assessment_times(self, facts: FactTable) -> Floats | float:
        """Return the time to assess each fact for: the end of a past period, unless the fact is later."""
        if self.period is None or self.period[1] >= self.at:
            return self.at
        return np.where(facts.get_numbers("time") <= self.period[1], self.period[1], self.at)

    def compute_penalty(self, state: FactState) -> float:
        """Return the fraction of its relevance that a fact loses for its distance from `period`."""
        assert self.period
        if state.time == -math.inf:
            return _MAX_PENALTY / 2
        start, end = self.period
        distance = max(start - state.time - _SPANS[state.precision], state.time - end, 0)
        return _MAX_PENALTY * (1 - math.exp(-distance / min(max(end - start, DAY), 365 * DAY)))
