"""Prediction of survival curves, with the parameters laid out so that it takes few array operations."""

from typing import NamedTuple

import numpy as np

from perishable.embedders import embed_normalized
from perishable.facts.arrays import Floats, Ints, find_key_indices
from perishable.facts.table import FactTable
from perishable.facts.timeline import Timeline
from perishable.facts.values import combine_ids, to_name
from perishable.survival.covariates import HistoryCovariates, Runs
from perishable.survival.parameters import (
    SD_ACROSS_KINDS,
    SD_WITHIN_KIND,
    SHIFTS,
    ModelParameters,
    Rates,
    align_schedules,
    compute_context_ids,
    compute_pooled_rates,
)

BLOCK_SIZE = 8192  # rows whose intermediate arrays fit in the CPU cache
MAX_LOG_DAYS = 30.0
NAME_TEMPERATURE = 0.05
MIN_NAME_SIMILARITY = 0.3
_MAX_CACHED_NAMES = 4096


class Prediction(NamedTuple):
    """The Weibull curve exp(-(age / scale_days) ** shape) of each fact. See `FactState`."""

    scale_days: Floats
    shape: Floats
    recurrence: Floats
    spread: Floats
    event_days: Floats
    frequency: Floats
    phase: Floats


class Predictor:
    """Holds a row of rates for each known predicate, then a pooled row for each kind, then a global one."""

    def __init__(self, parameters: ModelParameters) -> None:
        is_known = parameters.profiles.known
        profiles, known_rates = parameters.profiles.take(is_known), parameters.rates.take(is_known)
        self._parameters = parameters
        self._ids = profiles.id
        self._name_vectors = parameters.name_vectors[is_known]
        kinds, self._kind_indices = np.unique(profiles.kind, return_inverse=True)
        masks = (profiles.kind == kind for kind in kinds)
        pooled = [
            compute_pooled_rates(profiles.take(mask), known_rates.take(mask), SD_WITHIN_KIND)
            for mask in masks
        ]
        pooled.append(compute_pooled_rates(profiles, known_rates, SD_ACROSS_KINDS))
        rates = Rates.join([known_rates, *pooled])
        max_scale_days = np.append(profiles.max_scale_days, np.full(len(pooled), np.inf))
        shape, typical_days = np.exp(rates.log_shape), np.exp(rates.log_typical_days)
        constants = (rates.log_typical_days, typical_days, shape, rates.max_recurrence, max_scale_days)
        shifted = (*rates.weights[:, :, -1].T, *np.zeros((2, len(rates))), rates.variance, rates.floor_days)
        self._scalars = np.column_stack([*constants, *shifted])  # the last columns are those of `SHIFTS`
        self._schedules = rates.schedule
        self._slopes = np.ascontiguousarray(rates.weights[:, :, :-1])
        self._min_covariates, self._max_covariates = parameters.covariate_range[:, :, None]

        kinds = np.concatenate([profiles.kind, kinds, [-1]])
        ids = np.append(profiles.id, np.full(len(pooled), -1))
        salts = [lookup.compute_salts(kinds, ids) for lookup in parameters.lookups]
        self._salts = np.array(salts, np.int64).reshape(-1, len(ids))
        self._sources = np.array([lookup.source for lookup in parameters.lookups], np.int64)
        self._keys = np.append(parameters.effects.key, np.iinfo(np.int64).max)
        self._shifts = np.vstack([parameters.effects.shifts, np.zeros(len(SHIFTS))])
        # Keys are hashes, so their top bits select a bucket, and few lookups need a binary search.
        self._bucket_shift = 62 - len(self._keys).bit_length()
        # The upper half of the bounds overflows to negative, where negative keys index from the end.
        bounds = np.arange(2 ** (64 - self._bucket_shift), dtype=np.int64) << self._bucket_shift
        self._buckets = self._keys.searchsorted(bounds).astype(np.int32)
        self._rate_rows_by_name: dict[str, int] = {}

    def predict(self, timeline: Timeline, rows: Ints, confirmed: Floats) -> Prediction:
        """Return the curves of facts that the timeline `rows` last confirmed, at the times `confirmed`."""
        if len(rows) <= BLOCK_SIZE or not np.array_equal(confirmed, timeline.time[rows], equal_nan=True):
            return self._predict_rows(timeline, rows, confirmed)
        # Facts that one row confirms share its curve, and sorted rows stay in the CPU cache.
        is_used = np.bincount(rows) > 0
        distinct_rows, inverse = is_used.nonzero()[0], is_used.cumsum()[rows] - 1
        prediction = self._predict_rows(timeline, distinct_rows, timeline.time[distinct_rows])
        return Prediction._make(column[inverse] for column in prediction)

    def _predict_rows(self, timeline: Timeline, rows: Ints, confirmed: Floats) -> Prediction:
        facts, fact_indices = timeline.facts, timeline.order[rows]
        rate_rows = self._find_rate_rows(facts, fact_indices)
        history = Runs(timeline).compute_covariates(rows, confirmed)
        contexts = compute_context_ids(facts, fact_indices, self._parameters.levels)
        sources = np.array(
            [facts.get_ids("subject")[fact_indices], facts.get_value_ids()[fact_indices], *contexts]
        )
        if len(rows) <= BLOCK_SIZE:
            return self._predict_block(rate_rows, history, sources, confirmed)
        blocks = (slice(start, start + BLOCK_SIZE) for start in range(0, len(rows), BLOCK_SIZE))
        predictions = [
            self._predict_block(
                rate_rows[block],
                HistoryCovariates._make(column[block] for column in history),
                sources[:, block],
                confirmed[block],
            )
            for block in blocks
        ]
        return Prediction(*map(np.concatenate, zip(*predictions, strict=True)))

    def _predict_block(
        self, rate_rows: Ints, history: HistoryCovariates, sources: Ints, confirmed: Floats
    ) -> Prediction:
        scalars = self._scalars.take(rate_rows, axis=0)
        scalars[:, 5:] += self._sum_effects(rate_rows, sources)
        log_typical_days, typical_days, shape, max_recurrence, max_scale_days, *_, variance, floor_days = (
            scalars.T
        )
        covariates = np.minimum(
            np.maximum(history.build_matrix(typical_days), self._min_covariates), self._max_covariates
        )
        slopes = self._slopes.take(rate_rows, axis=0)
        slopes[:, :, -1] += scalars[:, 7:9]
        eta, rho = np.einsum("npc,cn->pn", slopes, covariates) + scalars.T[5:7]
        log_scale = np.minimum(np.maximum(log_typical_days - eta / shape, -MAX_LOG_DAYS), MAX_LOG_DAYS)
        max_scale_days = np.minimum(history.compute_max_scale_days(), max_scale_days + history.exposure_days)
        return Prediction(
            scale_days=np.maximum(np.minimum(np.exp(log_scale), max_scale_days), floor_days),
            shape=shape,
            recurrence=max_recurrence / (1 + np.exp(-rho)),
            spread=np.sqrt(np.maximum(variance, 1e-4)) / shape,
            **align_schedules(self._schedules.take(rate_rows, axis=0), confirmed)._asdict(),
        )

    def _sum_effects(self, rate_rows: Ints, sources: Ints) -> Floats:
        """Return for each fact the sum of its subject, value and context effects, by `SHIFTS` column."""
        keys = combine_ids(sources.take(self._sources, axis=0), self._salts.take(rate_rows, axis=1))
        indices = self._buckets.take(keys >> self._bucket_shift)
        is_collision = self._keys.take(indices) < keys
        indices[is_collision] = self._keys.searchsorted(keys[is_collision])
        indices[self._keys.take(indices) != keys] = -1
        return np.asarray(self._shifts.take(indices, axis=0).sum(axis=0))

    def _find_rate_rows(self, facts: FactTable, fact_indices: Ints) -> Ints:
        predicates = facts.get_ids("predicate")
        rate_rows, is_known = find_key_indices(self._ids, predicates[fact_indices])
        if is_known.all():
            return rate_rows
        rate_rows[~is_known] = -1
        if self._parameters.embedder and self._name_vectors.size and "predicate" in facts.scalars:
            names = facts.scalars["predicate"]
            named = np.flatnonzero(
                np.isin(predicates, predicates[fact_indices[~is_known]]) & names.astype(bool)
            )
            new_ids, first = np.unique(predicates[named], return_index=True)
            pooled_rows = np.array(
                [*(self._find_pooled_row(to_name(name)) for name in names[named[first]]), -1]
            )
            indices, is_named = find_key_indices(new_ids, predicates[fact_indices])
            rate_rows[is_named] = pooled_rows[indices[is_named]]
        return rate_rows

    def _find_pooled_row(self, name: str) -> int:
        """Return the row of the kind with the predicate names most similar to `name`, or the global row."""
        if (row := self._rate_rows_by_name.get(name)) is None:
            assert self._parameters.embedder is not None
            similarity = self._name_vectors @ embed_normalized(self._parameters.embedder, [name])[0]
            votes = np.bincount(
                self._kind_indices, np.exp((similarity - similarity.max()) / NAME_TEMPERATURE)
            )
            row = -1 if similarity.max() < MIN_NAME_SIMILARITY else len(similarity) + int(votes.argmax())
            if len(self._rate_rows_by_name) < _MAX_CACHED_NAMES:
                self._rate_rows_by_name[name] = row
        return row
