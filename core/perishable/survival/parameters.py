"""The fitted parameters: one row per predicate, and one table of the effects that are added to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perishable.curves import Schedule
from perishable.embedders import Embedder
from perishable.facts.arrays import Array, Bools, Floats, Ints, find_key_indices
from perishable.facts.columnar import ColumnTable
from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules
from perishable.facts.timestamps import DAY
from perishable.facts.values import combine_ids, hash_name
from perishable.survival.covariates import COVARIATES, PRIOR_SLOPES

SUBJECT, VALUE, FIRST_LEVEL = range(3)
ALL, KIND, PREDICATE = range(3)
# The parameters that an effect shifts: two intercepts, two maturity slopes, and two columns of `Rates`.
SHIFTS = ("eta", "rho", "eta_maturity", "rho_maturity", "variance", "floor_days")

# The prior sd of log scales, and its weight in predicates.
SD_ACROSS_KINDS, SD_WITHIN_KIND, PRIOR_WEIGHT = 2.5, 0.7, 2
MIN_SD = 1.0  # so that a pooled rate is always `uncertain`
Z_QUARTILE = 0.674


@dataclass(frozen=True)
class Rates(ColumnTable):
    """The forecast parameters of each predicate.

    Attributes:
        log_typical_days: The log age at which `eta` is the log cumulative hazard; the covariates' time unit.
        weights: For `eta` and the recurrence logit `rho`: one slope per covariate, then the intercept.
        max_recurrence: The upper bound of the recurrence probability; 0 if no value has recurred.
        variance: The variance of `eta` for a concept with an unknown context and subject.
        schedule: The periodic bulk events, with the columns that `align_schedules` documents.
    """

    log_typical_days: Floats
    log_shape: Floats
    weights: Floats
    max_recurrence: Floats
    variance: Floats
    floor_days: Floats
    schedule: Floats


@dataclass(frozen=True)
class Profiles(ColumnTable):
    """The summary statistics of each predicate, sorted by `id`.

    Attributes:
        exposure_days: The exposure time of all concepts; 0 if the history has no evidence of the rate.
        max_scale_days: The largest Weibull scale that this evidence supports.
        event_size: The fraction of the concepts that change together in a typical bulk event, or 0.
    """

    id: Ints
    name: Array
    kind: Ints
    log_tau: Floats
    log_tau_sd: Floats
    log_kappa: Floats
    log_kappa_sd: Floats
    log_half_life_sd: Floats
    velocity: Floats
    volatility: Floats
    rows: Ints
    subjects: Ints
    changes: Ints
    floor_days: Floats
    ou_beta: Floats
    exposure_days: Floats
    max_scale_days: Floats
    event_size: Floats

    @property
    def known(self) -> Bools:
        return self.exposure_days > 0

    def get_labels(self) -> list[str]:
        """Return the predicate names. Document revisions have no predicate and get "(document)"."""
        return [name or "(document)" for name in self.name.tolist()]


@dataclass(frozen=True)
class Effects(ColumnTable):
    """Context, subject and value effects, sorted by `key`. `shifts` has one column per name in `SHIFTS`."""

    key: Ints
    shifts: Floats

    @staticmethod
    def from_shifts(keys: Ints, **shifts: Floats) -> Effects:
        return Effects(keys, np.column_stack([shifts.get(name, np.zeros(len(keys))) for name in SHIFTS]))


@dataclass(frozen=True)
class Provenance(ColumnTable):
    """The subjects that each effect or predicate was estimated from, which erasure needs."""

    key: Ints
    subject: Ints


@dataclass(frozen=True)
class Lifetimes(ColumnTable):
    """A sample of the fitted episodes, with their censoring intervals in days."""

    predicate: Ints
    subject: Ints
    lower: Floats
    upper: Floats


class Lookup(NamedTuple):
    """A family of effects: one per `source` id (subject, value or context level) within each `partner`.

    The repr of this tuple is hashed into the saved effect keys, so it is part of the file format.
    """

    source: int
    partner: int

    def compute_salts(self, kinds: Ints, predicates: Ints) -> Ints:
        """Return, for each predicate, the id that is combined with a source id to form an effect key."""
        partner = (np.zeros_like(kinds), kinds, predicates)[self.partner]
        return combine_ids(partner + hash_name(repr(tuple(self))), np.zeros_like(kinds))


@dataclass(frozen=True, eq=False, repr=False)
class ModelParameters:
    """Everything that a fit estimates.

    Attributes:
        profiles, rates, name_vectors: One row per predicate, sorted by id.
        rules: The learned change rules, overridden by the user's.
        log_end: The end time of the history, if all of it was read as a change log.
        embedder: Assigns a new predicate to a kind by its name. It is not saved.
    """

    profiles: Profiles
    rates: Rates
    effects: Effects
    provenance: Provenance
    lifetimes: Lifetimes
    lookups: tuple[Lookup, ...]
    covariate_range: Floats
    name_vectors: Array
    rules: ChangeRules
    levels: tuple[str, ...]
    log_end: float | None
    embedder: Embedder | None = None

    def is_known(self, predicate_ids: Ints) -> Bools:
        """Return whether the history had evidence of each predicate's rate."""
        return find_key_indices(self._known_ids, predicate_ids)[1]

    @property
    def has_known_predicates(self) -> bool:
        """Whether any predicate is known, so that unknown ones can take a pooled rate."""
        return len(self._known_ids) > 0

    @cached_property
    def _known_ids(self) -> Ints:
        return self.profiles.id[self.profiles.known]


def compute_context_ids(facts: FactTable, indices: Ints, levels: tuple[str, ...]) -> list[Ints]:
    """Return one id array per level. Each id includes the broader levels, such as a ward's hospital."""
    context_ids: list[Ints] = []
    for level in levels:
        level_ids = facts.get_ids(level)[indices]
        context_ids.append(combine_ids(context_ids[-1], level_ids) if context_ids else level_ids)
    return context_ids


def compute_pooled_rates(profiles: Profiles, rates: Rates, prior_sd: float) -> Rates:
    """Return one row: an exponential curve at the lower quartile of these predicates' predictive scale."""
    shape = np.exp(rates.log_shape)
    log_half_lives = rates.log_typical_days + (np.log(np.log(2)) - rates.weights[:, 0, -1]) / shape
    log_scales = np.minimum(log_half_lives - np.log(np.log(2)), np.log(profiles.max_scale_days))
    # A predicate without changes supports no scale above the mean exposure of its subjects.
    subject_counts = np.maximum(profiles.subjects, 1)
    log_exposure = np.log(profiles.exposure_days / subject_counts)
    log_scales = np.where(profiles.changes > 0, log_scales, np.minimum(log_scales, log_exposure))
    count = len(rates)
    variance = (count * log_scales.var() + PRIOR_WEIGHT * prior_sd**2) / (count - 1 + PRIOR_WEIGHT)
    sd = np.sqrt(variance * (1 + 1 / count))

    def average_rows(column: Floats) -> Floats:
        return np.asarray(np.average(column, axis=0, weights=np.sqrt(subject_counts), keepdims=True))

    weights = average_rows(rates.weights)
    weights[0, 0] = [*(PRIOR_SLOPES.get(name, 0.0) for name in COVARIATES), 0.0]
    return Rates(
        log_typical_days=average_rows(log_scales) - Z_QUARTILE * sd,
        log_shape=np.zeros(1),
        weights=weights,
        max_recurrence=average_rows(rates.max_recurrence),
        variance=average_rows(rates.variance) + max(sd, MIN_SD) ** 2,
        floor_days=np.zeros(1),
        schedule=np.zeros_like(rates.schedule[:1]),
    )


def align_schedules(schedules: Floats, confirmed: Floats) -> Schedule:
    """Return the schedule of each fact, whose age counts from its time in `confirmed`.

    A row of `schedules` holds `event_days`, `frequency`, the time of the last observed event, and the jitter:
    the fraction of a period by which an event may be early or late. Events are expected at their earliest.
    """
    event_days, frequency, last_event, jitter = schedules.T
    if not np.count_nonzero(event_days):
        return Schedule(*np.zeros((3, len(schedules))))
    cycles = np.nan_to_num((confirmed - last_event) / DAY * frequency + jitter)
    # A confirmation near an expected event may precede or follow it, so it gets no schedule.
    is_aligned = (cycles % 1 > 2 * jitter) | ((confirmed >= last_event) & (cycles < 1))
    return Schedule(event_days * is_aligned, frequency, cycles % 1)
