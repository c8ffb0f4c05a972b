"""Bulk events: changes to many subjects on one day, which are one piece of evidence and not many.

With n_d changes of a predicate on day d and N in total, the compound Poisson variance of its log rate is
sum(n_d ** 2) / N ** 2. The likelihoods assume independent changes, which account for only 1 / N of it.
Events that recur with a calendar period form a schedule, and the forecast is fitted on its operational age.
"""

from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np
import pandas as pd
from scipy import special

from perishable.curves import to_operational_age
from perishable.facts.arrays import Bools, Floats, Ints
from perishable.facts.timestamps import DAY
from perishable.survival.change_rules import find_change_rows
from perishable.survival.covariates import HistoryCovariates
from perishable.survival.parameters import align_schedules
from perishable.survival.tabulation import Pairs, Tabulator

# Shorter periods are left out, because a weekly or monthly pattern is usually that of the import job.
PERIOD_DAYS = 365.25 * np.array([1 / 4, 1 / 2, 1, 2, 3, 4])
MAX_JITTER = 0.02  # of a period
MAX_ANCHORS = 5
MIN_EVENT_SIZE, MIN_EVENT_RATIO = 5, 10  # in changes, and relative to the predicate's mean day
SCHEDULED_VARIANCE = 0.25  # the fraction of an event's variance that remains if its day is known
REPEAT_PROBABILITY = 0.5  # of an event whose size has been seen only once, such as a migration
HALF_WEIGHT_EVENTS = 7.0  # the number of equal events at which a pair's own outcome has weight 1/2
PRIOR_CHANGES = 2.0


def summarize_events(tabulator: Tabulator, ids: Ints) -> tuple[pd.DataFrame, Floats]:
    """Return the statistics of each predicate's events, and `Rates.schedule`. Panel data has no events.

    The statistics are `event_variance`, the excess variance of the log rate, which is 1 / m for m equal
    events; `residual_variance`, its part that the schedule does not explain; and `unique_fraction`, the
    fraction of all changes by which the largest unscheduled event exceeds the next.
    """
    timeline = tabulator.timeline
    predicates, days = timeline.get_ids("predicate"), timeline.time // DAY
    rows = find_change_rows(timeline)
    rows = rows[np.isin(predicates[rows], tabulator.logged_ids)]
    changes = pd.DataFrame({"predicate": predicates, "day": days, "concept": timeline.group}).take(rows)
    sizes = changes.drop_duplicates().groupby(["predicate", "day"]).size()
    first_days, last_day = pd.Series(days).groupby(predicates).min(), tabulator.log_end // DAY
    statistics, schedules = np.zeros((len(ids), 3)), np.zeros((len(ids), 4))
    for predicate, group in sizes[sizes.groupby("predicate").transform("max") > 1].groupby("predicate"):
        index, counts = ids.searchsorted(cast("int", predicate)), np.asarray(group, np.int64)
        event_days = group.index.get_level_values("day").to_numpy()
        schedules[index], is_scheduled = _fit_schedule(event_days, counts, first_days[predicate], last_day)
        coincidence = counts * (counts - 1) / counts.sum() ** 2
        variances = coincidence.sum(), coincidence @ np.where(is_scheduled, SCHEDULED_VARIANCE, 1)
        second, largest = np.sort([1, 1, *counts[~is_scheduled]])[-2:]
        statistics[index] = *variances, (largest - second) / counts.sum()
    # Independent changes also share a day, with probability 1 / (days in the log).
    statistics[:, :2] = np.maximum(statistics[:, :2] - 1 / (np.ptp(days) + 1), 0)
    return pd.DataFrame(
        statistics, ids, ["event_variance", "residual_variance", "unique_fraction"]
    ), schedules


def _fit_schedule(days: Floats, counts: Ints, first_day: float, last_day: float) -> tuple[Floats, Bools]:
    """Return the schedule that random events would least often match, and the mask of its `days`.

    Its events get the fraction of the changes that they had, times Laplace's estimate that they go on.
    """
    last_day = max(last_day, first_day)  # a predicate may begin after `complete_until`
    span = last_day - first_day + 1
    is_event = counts >= max(MIN_EVENT_SIZE, MIN_EVENT_RATIO * counts.sum() / span)
    anchors = days[is_event][np.argsort(-counts[is_event], kind="stable")[:MAX_ANCHORS]]
    candidates = list(product(PERIOD_DAYS[span > PERIOD_DAYS], anchors))
    best_p_value, best = 1.0, (np.zeros(4), np.zeros_like(is_event))
    for period, anchor in candidates:
        cycles = (days - anchor) / period
        is_hit = is_event & (abs(cycles - cycles.round()) <= MAX_JITTER)
        hit_count = len(np.unique(cycles[is_hit].round()))
        cycle_count = max(int((last_day - anchor) // period + (anchor - first_day) // period) + 1, hit_count)
        hit_probability = -np.expm1(-is_event.sum() * 2 * MAX_JITTER * period / span)
        # A binomial test of the cycles other than the anchor's, with Bonferroni's correction.
        p_value = special.bdtrc(hit_count - 2, cycle_count - 1, hit_probability) * len(candidates)
        if p_value < best_p_value:
            fraction = counts[is_hit].sum() / counts.sum() * hit_count / (cycle_count + 1) * (1 - p_value)
            last_event, jitter = days[is_hit][-1], np.ptp((cycles - cycles.round())[is_hit]) + 1 / period
            schedule = np.array([fraction * period, 1 / period, last_event * DAY, jitter])
            best_p_value, best = p_value, (schedule, is_hit)
    return best


def smooth_pairs(pairs: Pairs, statistics: pd.DataFrame, schedules: Floats) -> Pairs:
    """Return `pairs` on the operational clock, with each outcome shrunk towards the predicate's mean rate.

    The outcomes of a predicate with few events reflect when those happened to occur. Fitted as they
    are, they would give subjects, values and covariates effects that do not carry over to the next event.
    """
    indices = statistics.index.get_indexer(pd.Index(pairs.predicate))
    days = to_operational_age(pairs.days, *align_schedules(schedules[indices], pairs.time))
    history, rate = HistoryCovariates(*pairs.history.T), (statistics.changes / statistics.days).to_numpy()
    repeating_rate = rate * (1 - (1 - REPEAT_PROBABILITY) * statistics.unique_fraction.to_numpy())
    # A gamma-Poisson factor retains the difference between fast and slow concepts.
    factor = (history.changes + PRIOR_CHANGES) / (rate[indices] * history.exposure_days + PRIOR_CHANGES)
    hazard = repeating_rate[indices] * factor * days
    variance = np.maximum(statistics.residual_variance.to_numpy()[indices], 1e-12)
    survival = np.exp(-np.log1p(hazard * variance) / variance)  # averaged over a gamma-distributed rate
    weight = 1 / (1 + (HALF_WEIGHT_EVENTS * variance) ** 2)
    return replace(pairs, days=days, is_same=weight * pairs.is_same + (1 - weight) * survival)
