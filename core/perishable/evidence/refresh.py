"""Refresh planning: the concepts whose fetch prevents the most stale answers.

The gain of a fetch is the Whittle index of the freshness problem (Cho and Garcia-Molina):

    gain = demand * (1 - recurrence) * lifetime * (1 - exp(-H) * (1 + H))

H is the cumulative hazard since the last confirmation. The gain is bounded by the lifetime, so a value
that changes again at once gets little of the budget.
"""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from perishable.curves import compute_survival, to_operational_age
from perishable.errors import InputError, PerishableWarning
from perishable.evidence.assessor import Assessor
from perishable.evidence.revisions import drop_old_revisions
from perishable.evidence.state import LEARNED, FactState, pack_states
from perishable.evidence.summaries import find_vanished_subjects
from perishable.facts.arrays import Floats, Ints, find_key_indices, mark_run_starts
from perishable.facts.parsing import compute_document_concepts
from perishable.facts.schema import FactsLike
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY
from perishable.facts.values import combine_ids
from perishable.survival.event_detection import MAX_INTERVALS, Intervals, compute_hazard_factors

MAX_HAZARD = 50.0
MAX_EXPIRED_LIFETIME_DAYS = 365.0
VANISHED_WEIGHT = 0.01  # not 0, so that a subject which still exists is fetched eventually


def plan_refresh(assessor: Assessor, budget: int, at: Any, demand: FactsLike | None) -> pd.DataFrame:
    """See `Freshness.plan_refresh`."""
    if not isinstance(budget, Integral) or isinstance(budget, bool) or budget < 0:
        raise InputError(f"budget must be a non-negative integer, got {budget!r:.80}.", "budget")
    schema, now, history = assessor.schema, assessor.get_now(), assessor.history.read_all()
    at = now if at is None else schema.time_parser.parse_instant(at, "at")
    facts = _select_latest_observations(drop_old_revisions(history, at), at)
    if not len(facts):
        raise InputError("The history has no observation up to `at`. Add facts with fit or observe.")
    state = _load_states(assessor, facts, at, now)
    stale_probability, gain = _compute_gains(assessor, history, facts, state, at)

    # A document or a multi-valued concept has several rows, and takes their mean.
    starts = np.flatnonzero(mark_run_starts(state.concept))
    row_counts, ids = np.diff(starts, append=len(facts)), state.concept[starts]
    weights = _estimate_demand(assessor, ids) if demand is None else _read_demand(assessor, ids, demand)
    gains = np.add.reduceat(gain, starts) / row_counts * weights
    order = pd.Series(gains).nlargest(min(budget, np.count_nonzero(gains))).index.to_numpy()
    selected = facts.take(starts[order])
    names = [name for name in (*schema.identity, "source") if name in selected.scalars]
    plan = pd.DataFrame({name: selected.scalars[name] for name in names})
    confirmed = pd.to_datetime(state.confirmed[starts[order]].astype("datetime64[s]"), utc=True)
    return plan.assign(
        confirmed=confirmed.tz_convert(schema.time_parser.zone),
        stale_probability=(np.add.reduceat(stale_probability, starts) / row_counts)[order],
        demand=weights[order],
        gain=gains[order],
    )


def _select_latest_observations(history: FactTable, at: float) -> FactTable:
    """Return the rows of each concept's last observation up to `at`, sorted by concept."""
    rows = np.flatnonzero((history.get_numbers("time") <= at) & (history.get_value_ids() != 0))
    times, is_first = history.get_numbers("time")[rows], mark_run_starts(history.get_ids("concept")[rows])
    last_times = times[np.roll(is_first, -1)][is_first.cumsum() - 1]
    return history.take(rows[times == last_times])


def _load_states(assessor: Assessor, facts: FactTable, at: float, now: float) -> FactState:
    """Return the states of `facts`, precomputed where the last observation is one indexed row."""
    if (index := assessor.update_index()) is None:
        return assessor.assess_table(facts, at, now).state
    states = index.find_last_states(concepts := facts.get_ids("concept"))
    is_single = (is_first := mark_run_starts(concepts)) & np.roll(is_first, -1)
    is_missing = ~is_single | (states["concept"] != concepts) | (states["at"] > at)
    if is_missing.any():
        states[is_missing] = pack_states(assessor.assess_table(facts.take(is_missing), at, now).state)
    return FactState(*(states[name] for name in FactState._fields))


def _compute_gains(
    assessor: Assessor, history: FactTable, facts: FactTable, state: FactState, at: float
) -> tuple[Floats, Floats]:
    """Return, for each of `facts`, the probability of a different value and the gain per unit of demand."""
    age_days = np.maximum(at - state.confirmed, 0) / DAY
    hazard = compute_hazard(state, state.confirmed, at)
    # The mean lifetime at the hazard rate so far. An exponential curve gives its scale at any age.
    lifetime = np.where(hazard < 1, age_days / np.maximum(hazard, 1e-300), state.scale_days)
    hazard *= _detect_bulk_events(assessor, history, facts, state, at)
    is_expired = state.until <= at
    lifetime[is_expired] = np.minimum(state.scale_days[is_expired], MAX_EXPIRED_LIFETIME_DAYS)
    hazard[is_expired] = MAX_HAZARD
    change_probability, persistence = -np.expm1(-hazard), 1 - state.recurrence * ~is_expired
    gain = persistence * lifetime * (change_probability - hazard * np.exp(-hazard))
    # There is nothing to fetch after a deletion, or once a fetch has confirmed an expiry.
    gain[state.until <= state.confirmed] = 0
    gain[np.isin(facts.get_ids("subject"), find_vanished_subjects(assessor, history, at))] *= VANISHED_WEIGHT
    return persistence * change_probability, np.maximum(gain, 0)


def compute_hazard(state: FactState, start: Floats, end: Floats | float) -> Floats:
    """Return each fact's cumulative hazard at `end` if it was confirmed at `start`, up to `MAX_HAZARD`."""
    schedule = state.event_days, state.frequency, state.phase
    first, last = (to_operational_age((time - state.confirmed) / DAY, *schedule) for time in (start, end))
    survival = compute_survival(state.family, np.maximum(last - first, 0) / state.scale_days, state.shape)
    return np.asarray(-np.log(np.maximum(survival, np.exp(-MAX_HAZARD))))


def _detect_bulk_events(
    assessor: Assessor, history: FactTable, facts: FactTable, state: FactState, at: float
) -> Floats | float:
    """Return a factor on the hazard of each of `facts`, from the observations since the end of the log."""
    if assessor.model is None or assessor.model.log_end is None:
        return 1.0
    profiles, concepts = assessor.model.profiles, history.get_ids("concept")
    indices, is_fitted = find_key_indices(profiles.id, facts.get_ids("predicate"))
    is_adjustable = is_fitted & (state.basis == LEARNED) & (state.group == state.concept)
    times = np.fmax(history.get_numbers("time"), history.get_numbers("verified_at"))
    starts = np.maximum(np.roll(times, 1), assessor.model.log_end)
    rows = np.flatnonzero(~mark_run_starts(concepts) & (starts < times) & (times <= at))
    rows = rows[:: 1 + len(rows) // MAX_INTERVALS]
    fact_rows, is_planned = find_key_indices(state.concept, concepts[rows])
    rows, fact_rows = (array[is_planned & is_adjustable[fact_rows]] for array in (rows, fact_rows))
    hazard = compute_hazard(FactState._make(column[fact_rows] for column in state), starts[rows], times[rows])
    has_changed = mark_run_starts(history.get_value_ids())[rows]
    intervals = Intervals(indices[fact_rows], starts[rows], times[rows], hazard, has_changed)
    factors = compute_hazard_factors(intervals, profiles.event_size, state.confirmed, indices, at)
    return np.where(is_adjustable, factors, 1)


def _estimate_demand(assessor: Assessor, concept_ids: Ints) -> Floats:
    """Return the retrieval counts, with the Good-Turing estimate for concepts that were never retrieved."""
    counted_ids, counts = assessor.demand.get_counts()
    indices, is_found = find_key_indices(concept_ids, counted_ids)
    demand = np.bincount(indices[is_found], counts[is_found], len(concept_ids))
    if not demand.any():
        return np.ones(len(concept_ids))
    unseen_demand = (int((demand == 1).sum()) + 1) / max(int((demand == 0).sum()), 1)
    return np.maximum(demand, min(unseen_demand, 0.5))


def _read_demand(assessor: Assessor, concept_ids: Ints, table: FactsLike) -> Floats:
    """Return the total demand of each of the sorted `concept_ids` in `table`; 0 for those it omits."""
    rows = assessor.schema.to_rows(table)
    if not len(rows):
        raise InputError("demand has no rows. Pass demand=None to use the counted retrievals.", "demand")
    if not rows.has_column("demand"):
        raise InputError(f"demand must have a column 'demand', got {rows.get_keys()!r:.200}.", "demand")
    demand = np.asarray(pd.to_numeric(pd.Series(rows.get_column("demand")), errors="coerce"), float)
    for row in np.flatnonzero(~np.isfinite(demand) | (demand < 0))[:1].tolist():
        location, cell = rows.format_location(row), rows.get_cell("demand", row)
        raise InputError(f"{location}: demand must be a non-negative number, got {cell!r:.80}.", "demand")
    assessor.schema.require_scope(rows)
    keys = assessor.schema.parse(rows)
    table_ids = combine_ids(keys.get_ids("subject"), keys.get_ids("predicate"))
    unkeyed = np.flatnonzero(table_ids == 0)  # without `document`, a document is filed under its source
    sources = keys.get_scalars("source")[unkeyed]
    table_ids[unkeyed] = compute_document_concepts(keys.get_ids("scope")[unkeyed], sources)
    order = table_ids.argsort()  # sorted searches are cache-friendly
    indices, is_found = find_key_indices(concept_ids, table_ids[order])
    if not is_found.all():
        message = (
            f"{np.count_nonzero(~is_found):,} of {len(rows):,} rows of demand match nothing in the history; "
            f"the first is {rows.format_location(int(order[~is_found].min()))}. Check its key columns."
        )
        if not is_found.any():
            raise InputError(message, "demand")
        warnings.warn(message, PerishableWarning, stacklevel=4)
    return np.asarray(np.bincount(indices, demand[order] * is_found, len(concept_ids)), float)
