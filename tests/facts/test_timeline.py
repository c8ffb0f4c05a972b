"""The timeline's searches and sorts, compared with naive implementations."""

import numpy as np
import pytest

from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules, Timeline, argsort_by_concept_and_time


@pytest.mark.parametrize("count", [0, 5, 3000])
def test_sort_order_is_stable(count):
    random = np.random.default_rng(count)
    concept, time = (
        random.integers(-(2**63), 2**63, 40)[random.integers(40, size=count)],
        random.integers(9, size=count),
    )
    time = np.where(time, time, np.nan)
    order = np.lexsort((time, concept))
    assert argsort_by_concept_and_time(concept, time).tolist() == order.tolist()
    assert argsort_by_concept_and_time(concept[order], time[order]).tolist() == list(range(count))


@pytest.mark.parametrize("seed", range(5))
def test_searches_match_a_linear_scan(seed):
    random = np.random.default_rng(seed)
    ids = {"concept": random.integers(5, size=80), "value": random.integers(1, 4, 80)}
    time = np.where(random.random(80) < 0.1, np.nan, random.integers(12, size=80))
    timeline = Timeline(FactTable(80, {"time": time}, ids), ChangeRules())
    rows, times = random.permutation(80), random.integers(14, size=80) * 1.0
    latest = timeline.find_last_at(rows, times)
    for row, time_limit, last, last_equal in zip(
        rows, times, latest, timeline.find_last_equal(rows, latest), strict=True
    ):
        earlier_rows = [
            r
            for r in range(80)
            if timeline.group[r] == timeline.group[row] and timeline.time[r] <= time_limit
        ]
        assert last == max([row, *earlier_rows])
        assert last_equal == max(
            r for r in range(row, last + 1) if timeline.canonical_value[r] == timeline.canonical_value[row]
        )
