"""The state of a fact within its concept, and the one formula that evaluates it at a time."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from perishable.curves import compute_survival, to_operational_age
from perishable.facts.arrays import Array
from perishable.facts.timestamps import DAY
from perishable.text.passages import Basis

type Status = Literal["future", "superseded", "expired", "unrated", "undated", "current", "stale"]
type Precision = Literal["month", "year"]

STATUSES: tuple[Status, ...] = get_args(Status.__value__)
FUTURE, SUPERSEDED, EXPIRED, NOT_RATED, UNDATED, CURRENT, STALE = range(len(STATUSES))
BASES: tuple[Basis | None, ...] = (None, *get_args(Basis.__value__))
UNRATED, HAND_SET, LEARNED, TEXT, PRIOR = range(len(BASES))
PRECISIONS: tuple[Precision | None, ...] = (None, "month", "year")
_BLOCK_SIZE = 4096  # rows that stay in the CPU cache while each of their fields is written


class FactState(NamedTuple):
    """What the history and the other facts say about a fact. Each field is a scalar or an array.

    Attributes:
        concept: The concept id, or 0.
        group: Equal for facts that compete for one position in a ranking.
        version: Equal for facts of one concept with the same value. `latest_version` is the concept's last.
        status: Indexes `STATUSES`. `evaluate_state` applies expiry and the threshold to it.
        precision: Indexes `PRECISIONS`: whether `confirmed` is known only to a month or year.
        basis, family: Index `BASES` and `curves.FAMILIES`.
        at: The time that the state was built for.
        time: The time from which the fact is valid, or minus infinity if it is undated.
        confirmed: The time from which its age counts; `undated_age` before `at` unless `is_confirmed`.
        recurrence: The probability that a value which has changed is the same again when next observed.
        spread: The standard deviation of log `scale_days`.
        event_days, frequency, phase: The curve's `Schedule`, or zeros.
    """

    concept: Any = 0
    group: Any = 0
    version: Any = 0
    latest_version: Any = 0
    status: Any = 0
    precision: Any = 0
    basis: Any = 0
    family: Any = 0
    is_confirmed: Any = 0
    at: Any = 0
    time: Any = 0
    confirmed: Any = 0
    until: Any = 0
    reliability: Any = 0
    threshold: Any = 0
    scale_days: Any = 0
    shape: Any = 0
    recurrence: Any = 0
    spread: Any = 0
    replacement_probability: Any = 0
    event_days: Any = 0
    frequency: Any = 0
    phase: Any = 0


STATE_DTYPE = np.dtype({"names": FactState._fields, "formats": ["i8"] * 4 + ["i1"] * 5 + ["f8"] * 14})


def pack_states(state: FactState, out: Array | None = None) -> Array:
    """Convert columns to a structured array, from which single rows are cheap to read."""
    states = np.empty(len(state.at), STATE_DTYPE) if out is None else out
    for start in range(0, len(states), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = states[rows]
        for name, column in zip(FactState._fields, state, strict=True):
            block[name] = column[rows]
    return states


def compute_status(is_future: Any, is_superseded: Any, basis: Any, is_confirmed: Any) -> Any:
    """Return the first status that applies, before expiry and the threshold are taken into account."""
    status = np.where(basis == UNRATED, NOT_RATED, UNDATED + is_confirmed)
    return np.where(is_future, FUTURE, np.where(is_superseded, SUPERSEDED, status))


def evaluate_state(state: FactState, at: Any) -> tuple[Any, Any, Any, Any]:
    """Return `(age_days, validity, forecast, status)` at time `at`.

    With S the survival probability at the fact's age, times 1 - `replacement_probability`, validity is
    S * reliability and the forecast is S + (1 - S) * recurrence. Both are 0 for a status up to `EXPIRED`.
    Conditions are written as multiplications, so that the code runs on floats and on arrays.
    """
    status, threshold = state.status, state.threshold
    age_days = abs(at - state.confirmed) * (at > state.confirmed) / DAY
    operational_days = to_operational_age(age_days, state.event_days, state.frequency, state.phase)
    survival = compute_survival(state.family, operational_days / state.scale_days, state.shape)
    survival *= 1 - state.replacement_probability
    status = status + (EXPIRED - status) * ((state.until <= at) & (status > EXPIRED))
    validity = survival * state.reliability * (status > EXPIRED)
    forecast = (survival + (1 - survival) * state.recurrence) * (status > EXPIRED)
    # A fact that is exactly one half-life old must not pass or fail by a rounding error.
    validity += (threshold - validity) * (abs(threshold - validity) < 1e-12 * threshold)
    return age_days, validity, forecast, status + ((status == CURRENT) & (validity < threshold))
