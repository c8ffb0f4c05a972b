"""Conversion of a timeline into the tables that are fitted: episodes, pairs of observations, and gaps.

Undeclared change logs are detected first. Read as panel data, their shelf lives would be far too short.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from perishable.facts.arrays import Bools, Floats, Ints, find_run_start_indices
from perishable.facts.columnar import ColumnTable
from perishable.facts.timeline import Timeline
from perishable.facts.timestamps import DAY
from perishable.facts.values import combine_ids
from perishable.survival.covariates import Runs
from perishable.survival.parameters import Provenance, compute_context_ids
from perishable.survival.sampling import compute_fair_limit, hash_to_uniform

LAGS = (1, 2, 4, 8, 16, 32)
MAX_PAIRS = 300_000
MAX_PAIRS_PER_CONCEPT = 48
MAX_EPISODES_PER_CONCEPT = 50

MAX_REPEAT_FRACTION = 0.05
MIN_CHANGES = 5
MIN_SHARED_FRACTION = 0.5  # of a predicate's observations that coincide with a panel visit of the subject
MIN_VISIT_FRACTION = 0.1  # of those visits at which the predicate has a row


@dataclass(frozen=True)
class Cases(ColumnTable):
    """The ids of each training case. `contexts` has one column per level; see `compute_context_ids`."""

    predicate: Ints
    subject: Ints
    contexts: Ints

    @property
    def broadest_context(self) -> Ints:
        return self.contexts[:, 0] if self.contexts.size else np.zeros(len(self), np.int64)

    def build_provenance(self, keys: Ints) -> Provenance:
        """Return the distinct pairs of a case's key and its subject."""
        distinct = pd.DataFrame({"key": keys, "subject": self.subject}).drop_duplicates()
        return Provenance(*distinct.to_numpy().T)


@dataclass(frozen=True)
class Episodes(Cases):
    """Runs of one value, each `lower` to `upper` days long. `upper` is infinite if it is right-censored.

    Attributes:
        entry_age: The imputed age at the first observation, from which the bounds count: half the last gap.
        step_count: The later observations that confirmed or ended the episode.
        is_recurrence: Whether the concept had the same value in an earlier episode.
        successor_count: The later episodes of the concept.
    """

    lower: Floats
    upper: Floats
    entry_age: Floats
    step_count: Ints
    is_recurrence: Bools
    successor_count: Ints

    @property
    def exposure_days(self) -> Floats:
        return np.where(np.isfinite(self.upper), self.upper, self.lower)

    def select_informative(self) -> Episodes:
        """Return each concept's latest episodes, except those without exposure time."""
        return self.take((self.exposure_days > 0) & (self.successor_count < MAX_EPISODES_PER_CONCEPT))


@dataclass(frozen=True)
class Pairs(Cases):
    """A concept at `time` and `days` later. `history` has one column per field of `HistoryCovariates`."""

    time: Floats
    value: Ints
    history: Floats
    days: Floats
    is_same: Floats
    weight: Floats


@dataclass(frozen=True)
class Gaps(Cases):
    """The days between successive observations of a concept."""

    days: Floats


class Tabulator:
    """Builds the tables of a timeline. `complete_until` declares that the timeline is a change log.

    Attributes:
        levels: The context levels that occur in the facts.
        logged_ids: The predicates whose rows are a change log, declared or not. The rest are panel data.
        is_log: Whether every predicate is logged.
    """

    def __init__(self, runs: Runs, levels: tuple[str, ...], complete_until: float | None) -> None:
        self.runs, self.timeline = runs, (timeline := runs.timeline)
        self.levels = tuple(level for level in levels if timeline.facts.get_ids(level).any())
        self._predicate = timeline.get_ids("predicate")
        ids = np.unique(self._predicate[timeline.starts_group])
        self.is_declared = complete_until is not None
        self.logged_ids = ids if self.is_declared else find_logged_predicates(runs, ids)
        self.is_log = len(self.logged_ids) == len(ids)
        self._is_logged = np.isin(self._predicate, self.logged_ids)
        logged_times = timeline.time[self._is_logged]
        self.log_end = infer_log_end(logged_times) if complete_until is None else complete_until
        self._is_multi_valued = timeline.rules.is_multi_valued(self._predicate)
        self._observation_rows = timeline.starts_observation.nonzero()[0]
        self._first_rows = timeline.starts_group.nonzero()[0]
        self._last_rows = np.append(self._first_rows[1:], len(timeline)) - 1
        self._remaining_observations = runs.observation[self._last_rows][timeline.group] - runs.observation

    def build_gaps(self) -> Gaps:
        rows = self._observation_rows[self._remaining_observations[self._observation_rows] > 0]
        return Gaps(*self._get_case_ids(rows), (self._get_time(rows, lag=1) - self.timeline.time[rows]) / DAY)

    def build_episodes(self) -> Episodes:
        runs, time, group = self.runs, self.timeline.time, self.timeline.group
        # Omission does not end a value of a multi-valued predicate, so all its rows form one episode.
        is_start = np.where(self._is_multi_valued[runs.version_order], runs.starts_value, runs.starts_run)
        starts = is_start.nonzero()[0]
        first, last = runs.version_order[starts], runs.version_order[np.append(starts[1:], len(time)) - 1]
        has_ended = (self._remaining_observations[last] > 0) & ~self._is_multi_valued[last]
        upper = np.where(has_ended, self._get_time(last, lag=1), np.inf)
        lower, is_logged = time[last], self._is_logged[last]
        has_predecessor = runs.observation[first] > runs.observation[self._first_rows[group[first]]]
        entry_age = (has_predecessor & ~is_logged) * (time[first] - self._get_time(first, lag=-1)) / 2
        if is_logged.any():
            censored = np.minimum(self._compute_log_ends()[group], self.timeline.get_numbers("until"))[last]
            lower = np.where(is_logged, np.where(has_ended, upper, np.maximum(censored, lower)), lower)
        episode_counts = np.bincount(first, minlength=len(time)).cumsum()
        return Episodes(
            *self._get_case_ids(first),
            lower=(lower - time[first]) / DAY,
            upper=(upper - time[first]) / DAY,
            entry_age=entry_age / DAY,
            step_count=runs.observation[last] - runs.observation[first] + has_ended,
            is_recurrence=~runs.starts_value[starts],
            successor_count=episode_counts[self._last_rows[group[first]]] - episode_counts[first],
        )

    def build_pairs(self) -> Pairs:
        pair_counts = np.maximum((self._last_rows - self._first_rows + 1)[:, None] - LAGS, 0).sum(axis=1)
        pair_counts[self._is_logged[self._first_rows]] = MAX_PAIRS_PER_CONCEPT
        limit = min(MAX_PAIRS_PER_CONCEPT, compute_fair_limit(pair_counts, MAX_PAIRS))
        parts = [] if self.is_log else [self._draw_panel_pairs(limit / np.maximum(pair_counts, limit))]
        parts += [self._draw_log_pairs(max(int(limit), 1))] if len(self.logged_ids) else []
        rows, time, later_rows, days, weight = map(np.concatenate, zip(*parts, strict=True))
        pairs = Pairs(
            *self._get_case_ids(rows),
            time=time,
            value=self.timeline.facts.get_value_ids()[self.timeline.order[rows]],
            history=np.column_stack(self.runs.compute_covariates(rows, time)),
            days=days,
            is_same=self.runs.observation[self.timeline.find_last_equal(rows, later_rows)]
            == self.runs.observation[later_rows],
            weight=weight,
        )
        return pairs.take(~self._is_multi_valued[rows] & (days > 0))

    def _draw_panel_pairs(self, concept_probability: Floats) -> tuple[Ints, Floats, Ints, Floats, Floats]:
        """Sample pairs of observations `LAGS` apart. Pairs from one row overlap, so they share its weight."""
        timeline, remaining = self.timeline, self._remaining_observations
        probability = concept_probability[timeline.group] * ~self._is_logged
        positions = np.arange(len(timeline)) - find_run_start_indices(timeline.starts_group)
        draws = hash_to_uniform(timeline.get_ids("concept") + positions)
        selections = [
            np.flatnonzero((remaining >= lag) & ((draws + index / len(LAGS)) % 1 < probability))
            for index, lag in enumerate(LAGS)
        ]
        rows, lags = np.concatenate(selections), np.repeat(LAGS, list(map(len, selections)))
        later_rows = (
            np.append(self._observation_rows[1:], len(timeline))[self.runs.observation[rows] + lags] - 1
        )
        overlap = np.searchsorted(LAGS, remaining[rows], "right") * probability[rows]
        days = (timeline.time[later_rows] - timeline.time[rows]) / DAY
        return rows, timeline.time[rows], later_rows, days, 1 / np.maximum(overlap, 1)

    def _draw_log_pairs(self, draw_count: int) -> tuple[Ints, Floats, Ints, Floats, Floats]:
        """Sample `draw_count` pairs of times per concept. A change log gives the value at any time."""
        timeline, time = self.timeline, self.timeline.time
        group = self._is_logged[self._first_rows].nonzero()[0].repeat(draw_count)
        first, end = self._first_rows[group], self._compute_log_ends()[group]
        seeds = combine_ids(timeline.get_ids("concept")[first], np.arange(len(group)) % draw_count)
        start = time[first] + hash_to_uniform(seeds) * (end - time[first])
        rows = timeline.find_last_at(first, start)
        # Some pairs start at a row, because facts are also assessed without any later confirmation.
        is_at_row, row_counts = hash_to_uniform(seeds, 1) < 0.25, self._last_rows[group] - first + 1
        rows[is_at_row] = (first + hash_to_uniform(seeds, 2) * row_counts).astype(np.int64)[is_at_row]
        start[is_at_row] = time[rows[is_at_row]]
        # Horizons range from a fraction of one episode to all the remaining time.
        horizon = (end - start) * (8.0 * row_counts) ** -(hash_to_uniform(seeds, 3) ** 2)
        weight = np.minimum(np.where(is_at_row, 2.0 * row_counts, 4) / draw_count, 1)
        return rows, start, timeline.find_last_at(rows, start + horizon), horizon / DAY, weight

    def _compute_log_ends(self) -> Floats:
        """Return the time up to which the log covers each concept."""
        time, ends = self.timeline.time, np.full(len(self._first_rows), self.log_end)
        if not self.is_declared:
            # A frequently changing concept without recent rows has probably dropped out of the log.
            gaps = np.diff(time, prepend=0) * ~self.timeline.starts_group
            dropout_times = time[self._last_rows] + 3 * np.maximum.reduceat(gaps, self._first_rows)
            np.minimum(
                ends, dropout_times, out=ends, where=self._remaining_observations[self._first_rows] > 2
            )
        return np.asarray(np.maximum(ends, time[self._last_rows]))

    def _get_time(self, rows: Ints, lag: int) -> Floats:
        """Return the time of the observation `lag` after each row's. It may belong to another concept."""
        return self.timeline.time[self._observation_rows.take(self.runs.observation[rows] + lag, mode="clip")]

    def _get_case_ids(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        facts, indices = self.timeline.facts, self.timeline.order[rows]
        contexts = np.array(compute_context_ids(facts, indices, self.levels), np.int64)
        contexts = contexts.reshape(len(self.levels), len(rows)).T
        return self._predicate[rows], facts.get_ids("subject")[indices], contexts


def find_logged_predicates(runs: Runs, ids: Ints) -> Ints:
    """Return all `ids` if almost no row repeats its predecessor, or else the ids for which that holds."""
    timeline = runs.timeline
    predicates = timeline.get_ids("predicate")

    def count_rows(rows: Ints) -> Ints:
        return np.bincount(ids.searchsorted(predicates[rows]), minlength=len(ids))

    has_predecessor = runs.observation > runs.observation[find_run_start_indices(timeline.starts_group)]
    is_single_valued = ~timeline.rules.is_multi_valued(predicates)
    is_counted = (has_predecessor & is_single_valued)[runs.version_order] & runs.is_occurrence
    repeat_rows = runs.version_order[is_counted & ~runs.starts_run]
    changes, repeats = count_rows(runs.version_order[is_counted & runs.starts_run]), count_rows(repeat_rows)
    # Comparing spellings is slow, so it is limited to the predicates for which it can decide the result.
    may_be_log = (changes >= repeats) | (changes.sum() >= repeats.sum())
    compared_rows = repeat_rows[may_be_log[ids.searchsorted(predicates[repeat_rows])]]
    exact_repeats = repeats - count_rows(compared_rows[_is_respelled(timeline, compared_rows)])
    if _is_log(*(counts.sum(keepdims=True) for counts in (changes, repeats, exact_repeats))).all():
        return ids
    candidates = ids[_is_log(changes, repeats, exact_repeats)]
    if not len(candidates):
        return candidates
    return np.setdiff1d(candidates, _find_panel_predicates(timeline, candidates, repeat_rows))


def infer_log_end(times: Floats) -> float:
    """Return the last of `times`, except for outliers: a mistyped year would add centuries of exposure."""
    if not len(times):
        return np.nan
    times = np.unique(times)
    quartile = float(np.quantile(times, 0.75, method="lower"))
    limit = quartile + 3 * (quartile - times[0]) if quartile > times[0] else np.inf
    return float(times[times <= limit][-1])


def _is_log(changes: Ints, repeats: Ints, exact_repeats: Ints) -> Bools:
    has_few_repeats = exact_repeats <= MAX_REPEAT_FRACTION * (changes + repeats)
    return has_few_repeats & (changes >= np.maximum(MIN_CHANGES, repeats))


def _is_respelled(timeline: Timeline, rows: Ints) -> Bools:
    """Return whether each row differs from its predecessor only in case or spacing, as a log may record."""
    if not len(rows):
        return np.zeros(0, bool)
    spellings, values = timeline.facts.get_scalars("value"), timeline.facts.get_value_ids()
    current, previous = timeline.order[rows], timeline.order[rows - 1]
    differs = [str(new) != str(old) for new, old in zip(spellings[current], spellings[previous], strict=True)]
    return np.asarray(timeline.starts_observation[rows] & (values[current] == values[previous]) & differs)


def _find_panel_predicates(timeline: Timeline, candidates: Ints, repeat_rows: Ints) -> Ints:
    """Return the candidates that are sampled at the subject's panel visits, but change between all of them.

    A visit is a subject and time at which some predicate repeats. A rare logged change may coincide
    with a daily visit, so a candidate must also be present at a minimum fraction of the visits.
    """
    predicates = timeline.get_ids("predicate")
    keys = timeline.get_ids("subject") + 1j * timeline.time  # complex numbers sort by subject, then time
    visits = np.unique(keys[repeat_rows])
    rows = np.flatnonzero(
        np.isin(predicates, candidates) & timeline.starts_observation & ~timeline.starts_group
    )
    visit_ends = visits.searchsorted(keys[rows], "right")
    counts = {
        "observations": 1,
        "shared": visit_ends - visits.searchsorted(keys[rows]),
        "visits": visit_ends - visits.searchsorted(keys[rows - 1], "right"),
    }
    totals = pd.DataFrame(counts, predicates[rows]).groupby(level=0).sum()
    min_shared = np.maximum(MIN_SHARED_FRACTION * totals.observations, MIN_VISIT_FRACTION * totals.visits)
    return np.asarray(totals.index[totals.shared >= min_shared], np.int64)
