"""The probes of a backtest, and the exponential baselines that forecast them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from perishable.facts.arrays import Bools, Floats, Ints
from perishable.facts.columnar import ColumnTable
from perishable.facts.timeline import Timeline
from perishable.facts.timestamps import DAY
from perishable.survival.tabulation import LAGS

MAX_PROBES = 200_000
HORIZON_FRACTIONS = np.array([1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])
BASELINE_RATES = np.geomspace(1e-7, 1e3, 100)  # per day


@dataclass(frozen=True)
class Probes(ColumnTable):
    """Questions with known answers: was a value that held at `start` the same at `end`?

    `change_day` is the day on which the value next changed, or NaN if that is unknown, as in panel data.
    """

    predicate: Ints
    subject: Ints
    start: Floats
    end: Floats
    is_same: Bools
    change_day: Floats


def build_probes(timeline: Timeline, start: float, end: float, is_log: bool) -> tuple[Ints, Probes]:
    """Return the timeline rows and probes of single-valued predicates that end in `(start, end]`."""
    rows, starts, ends = (_list_log_intervals if is_log else _list_panel_intervals)(timeline, start, end)
    predicates, time = timeline.get_ids("predicate"), timeline.time
    selected = np.flatnonzero(~timeline.rules.is_multi_valued(predicates[rows]))
    if len(selected) > MAX_PROBES:
        selected = np.sort(np.random.default_rng(0).choice(selected, MAX_PROBES, replace=False))
    rows, starts, ends = rows[selected], starts[selected], ends[selected]
    latest = timeline.find_last_at(rows, ends)
    last_equal = timeline.find_last_equal(rows, latest)
    is_same = time[last_equal] == time[latest]
    days = np.where(is_log & ~is_same, time[np.minimum(last_equal + 1, latest)] // DAY, np.nan)
    return rows, Probes(predicates[rows], timeline.get_ids("subject")[rows], starts, ends, is_same, days)


def forecast_baselines(training: Probes, test: Probes) -> dict[str, Floats]:
    """Return forecasts of `test` by the maximum-likelihood exponential rates of `training`."""
    codes, predicates = pd.factorize(training.predicate)
    log_likelihoods = np.zeros((len(BASELINE_RATES), len(predicates)))
    for index, rate in enumerate(BASELINE_RATES):
        hazard = rate * (training.end - training.start) / DAY
        terms = np.where(training.is_same, -hazard, np.log(-np.expm1(-hazard) + 1e-300))
        log_likelihoods[index] = np.bincount(codes, terms, len(predicates))
    pooled_rate, days = BASELINE_RATES[log_likelihoods.sum(axis=1).argmax()], (test.end - test.start) / DAY
    predicate_rates = pd.Series(BASELINE_RATES[log_likelihoods.argmax(axis=0)], predicates)
    rates = predicate_rates.reindex(test.predicate, fill_value=pooled_rate).to_numpy()
    return {"one rate per predicate": np.exp(-rates * days), "one rate": np.exp(-pooled_rate * days)}


def _list_log_intervals(timeline: Timeline, start: float, end: float) -> tuple[Ints, Floats, Floats]:
    """Probe every value that holds at `start` at several horizons. A log gives the value at any time."""
    time = timeline.time
    latest = timeline.find_last_at(np.arange(len(time)), np.full(len(time), start))
    rows = np.flatnonzero((time <= start) & (time[latest] == time))
    ends = np.repeat(start + (end - start) * HORIZON_FRACTIONS, len(rows))
    return np.tile(rows, len(HORIZON_FRACTIONS)), np.full(len(ends), start), ends


def _list_panel_intervals(timeline: Timeline, start: float, end: float) -> tuple[Ints, Floats, Floats]:
    """Pair each observation, from a concept's last one before `start`, with those `LAGS` later."""
    first_rows = timeline.starts_observation.nonzero()[0]
    observation = timeline.starts_observation.cumsum() - 1

    def find_later_times(rows: Ints, lag: int) -> tuple[Ints, Floats]:
        rows = rows[observation[rows] + lag < len(first_rows)]
        later_rows = first_rows[observation[rows] + lag]
        times = timeline.time[later_rows]
        is_valid = (timeline.group[later_rows] == timeline.group[rows]) & (times > start) & (times <= end)
        return rows[is_valid], times[is_valid]

    origins, _ = find_later_times(np.arange(len(timeline)), 1)
    rows, ends = map(np.concatenate, zip(*(find_later_times(origins, lag) for lag in LAGS), strict=True))
    return rows, timeline.time[rows], ends
