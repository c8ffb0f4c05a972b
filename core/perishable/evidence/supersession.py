"""Supersession, confirmation and expiry of facts within the timelines of their concepts."""

from dataclasses import dataclass

import numpy as np

from perishable.facts.arrays import (
    Bools,
    Floats,
    Ints,
    find_key_indices,
    find_run_start_indices,
    mark_run_starts,
)
from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules, Timeline
from perishable.facts.values import TOMBSTONE_ID, combine_ids


@dataclass(frozen=True, slots=True)
class SupersessionState:
    """One entry per fact. `rows`, `latest` and `confirming` index the timeline.

    Attributes:
        latest: The last observation of the concept that is reliable enough to count.
        confirming: The last observation that confirms the fact, even if other values came in between.
        confirmed: The time from which the age counts, or NaN.
        span: The length of the year or month to which `confirmed` is known, or 0.
    """

    timeline: Timeline
    rows: Ints
    latest: Ints
    confirming: Ints
    confirmed: Floats
    span: Floats
    until: Floats
    multi_valued: Bools
    superseded: Bools


@dataclass(frozen=True, slots=True)
class ChangeLog:
    """States that the history has every change of `concepts` (None: of all its concepts) up to `until`."""

    until: float
    concepts: Ints | None


def compute_supersession(
    facts: FactTable, known: FactTable, rules: ChangeRules, at: Floats, cutoff: Floats, log: ChangeLog | None
) -> SupersessionState:
    """Merge `facts` into the `known` observations, ignoring for each fact those after its `cutoff`."""
    predicates = {"predicate": facts.scalars["predicate"]} if "predicate" in facts.scalars else {}
    table = FactTable(len(facts), facts.numbers, facts.ids, predicates)
    timeline = Timeline(table if facts is known else FactTable.join([known, table]), rules)
    timeline_rows = np.empty(len(timeline), np.int64)
    timeline_rows[timeline.order] = np.arange(len(timeline))
    rows, columns = timeline_rows[len(timeline) - len(facts) :], timeline.facts.numbers

    latest = timeline.find_last_at(rows, cutoff)
    if "reliability" in columns:
        latest = _skip_unreliable(timeline.get_numbers("reliability"), rows, latest)
    confirming = last_equal = timeline.find_last_equal(rows, latest)
    if timeline.facts.ids.keys() & {"exact_value", "exact_text"} and np.count_nonzero(last_equal - rows):
        last_identical = _find_last_identical(timeline, rows, np.arange(len(timeline)), latest)
        confirming = np.fmax(rows, last_identical).astype(np.int64)
    spans, multi_valued = timeline.get_numbers("span"), rules.is_multi_valued(facts.get_ids("predicate"))
    superseded = (timeline.time[latest] > timeline.time[last_equal] + spans[last_equal]) & ~multi_valued
    confirmed = observed = timeline.time[confirming]
    span = spans[confirming]
    if "span" in columns:
        # The age of a bare year or month counts from the middle of the part that has passed.
        confirmed = observed = confirmed + np.clip(at - confirmed, 0, span) / 2
    if (undated := np.isnan(confirmed) & ~multi_valued & (facts.get_ids("concept") != 0)).any():
        superseded[undated] = _mark_replaced_values(facts.take(undated), timeline, cutoff[undated])

    if "verified_at" in columns:
        verified = _find_last_identical(timeline, rows, timeline.get_numbers("verified_at"), cutoff)
        confirmed = np.fmax(confirmed, verified)
    if log is not None and len(known):
        logged = ~np.isnan(
            _find_last_identical(timeline, rows, np.where(timeline.order < len(known), 0, np.nan), np.inf)
        )
        if log.concepts is not None:
            logged &= find_key_indices(log.concepts, facts.get_ids("concept"))[1]
        confirmed = np.where(logged & ~superseded, np.fmax(confirmed, np.minimum(at, log.until)), confirmed)
    until = _compute_expiry(timeline, rows, confirming, cutoff)
    span = span * (confirmed == observed)
    return SupersessionState(
        timeline, rows, latest, confirming, confirmed, span, until, multi_valued, superseded
    )


def _find_last(keys: Ints, values: Floats | Ints, query_keys: Ints, limits: Floats | Ints | float) -> Floats:
    """Return, for each query key, the greatest of its `values` up to the limit, or NaN.

    Keys are in [0, 2 ** 53), because they are sorted as the real parts of complex numbers.
    """
    pairs, queries = np.empty(len(keys) + 1, complex), np.empty(len(query_keys), complex)
    pairs[0], pairs.real[1:], pairs.imag[1:] = -1, keys, values
    queries.real, queries.imag = query_keys, limits
    pairs.sort(kind="stable")  # NaN values come last
    found = pairs[pairs.searchsorted(queries, "right") - 1]
    return np.where(found.real == query_keys, found.imag, np.nan)


def _refine_keys(keys: Ints, ids: Ints) -> Ints:
    """Return a small key for each distinct pair of a key and an id."""
    pairs = combine_ids(keys, ids)
    order = pairs.argsort()
    pairs[order] = mark_run_starts(pairs[order]).cumsum()
    return pairs


def _find_last_identical(
    timeline: Timeline, rows: Ints, values: Floats | Ints, limits: Floats | Ints | float
) -> Floats:
    """Apply `_find_last` to the observations that may confirm each of `rows`.

    Their value is equal before lossy normalization, and so is their text, unless either has none.
    """
    keys, ids = timeline.version, timeline.facts.ids
    if "exact_value" in ids:
        has_tolerance = timeline.rules.get_tolerances(timeline.get_ids("predicate")) > 0
        keys = _refine_keys(keys, timeline.get_ids("exact_value") * ~has_tolerance)
    if "exact_text" not in ids:
        return _find_last(keys, values, keys[rows], limits)
    texts = timeline.get_ids("exact_text")
    text_keys = _refine_keys(keys, texts)
    last = _find_last(text_keys, values, text_keys[rows], limits)
    if np.count_nonzero(texts) == len(texts):
        return last
    last = np.fmax(last, _find_last(keys[texts == 0], values[texts == 0], keys[rows], limits))
    return np.where(texts[rows] == 0, _find_last(keys, values, keys[rows], limits), last)


def _compute_expiry(timeline: Timeline, rows: Ints, confirming: Ints, cutoff: Floats) -> Floats:
    """Return the time from which each of `rows` is invalid, by `until` or by a deletion."""
    ends = timeline.get_numbers("until")
    until = ends[rows]
    if "until" in timeline.facts.numbers:
        # The history's copy of an observation may state an end that a hit's copy lacks.
        copy_keys = timeline.version * (len(timeline) + 1) + timeline.starts_observation.cumsum()
        copies = np.unique(copy_keys, return_inverse=True)[1]
        earliest = np.full(len(timeline), np.inf)
        np.minimum.at(earliest, copies, ends)
        stated = earliest[copies[confirming]]
        is_renewed = (timeline.time[confirming] > timeline.time[rows]) & (stated < np.inf)
        until = np.where(is_renewed, stated, np.minimum(until, stated))
    if "deleted" in timeline.facts.numbers:
        times, is_deleted = np.fmax(timeline.time, -np.inf), timeline.get_numbers("deleted") != 0
        deletions = np.where(is_deleted, times, np.nan)
        tombstones = np.where(timeline.facts.get_value_ids()[timeline.order] == TOMBSTONE_ID, times, np.nan)
        deleted_at = np.fmax(
            _find_last(timeline.version, deletions, timeline.version[rows], np.fmax(cutoff, times[rows])),
            _find_last(timeline.group, tombstones, timeline.group[rows], cutoff),
        )
        until = np.where(deleted_at >= times[confirming], np.minimum(until, deleted_at), until)
    return until


def _mark_replaced_values(undated: FactTable, timeline: Timeline, cutoff: Floats) -> Bools:
    """Return whether the value of each undated fact was observed and later replaced."""
    concept = timeline.get_ids("concept")
    dated = np.flatnonzero((concept != 0) & ~np.isnan(timeline.time))
    if not len(dated):
        return np.zeros(len(undated), bool)
    keys = combine_ids(concept, timeline.facts.get_value_ids()[timeline.order])
    keys, first = np.unique(keys[dated], return_index=True)
    indices, found = find_key_indices(keys, combine_ids(undated.get_ids("concept"), undated.get_value_ids()))
    rows = dated[first[indices]]
    latest = timeline.find_last_at(rows, cutoff)
    replaced: Bools = found & (timeline.time[latest] > timeline.time[timeline.find_last_equal(rows, latest)])
    return replaced


def _skip_unreliable(reliability: Floats, rows: Ints, latest: Ints) -> Ints:
    """Move `latest` back over observations that are less than half as reliable as the fact."""
    # The bounds are multiples of 0.05, so there are at most eleven passes.
    bounds = np.floor(reliability[rows] * 10 + 1e-9) / 20
    reliable = latest.copy()
    for bound in np.unique(bounds[reliability[latest] < bounds]):
        mask = bounds == bound
        reliable[mask] = find_run_start_indices(reliability >= bound)[latest[mask]]
    return reliable
