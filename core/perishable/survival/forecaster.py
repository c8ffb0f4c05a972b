"""The fit on pairs of observations, which predicts whether a value is the same after an interval.

It starts from the Weibull fit on episodes and adds effects of context, subject, value and history.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from perishable.facts.arrays import Bools, Floats, Ints
from perishable.survival.covariates import COVARIATES, PRIOR_SLOPES, HistoryCovariates
from perishable.survival.lifetimes import (
    MAX_LOG_SHAPE,
    PREDICATE_DEPTH,
    SUBJECT_LOOKUPS,
    Hierarchy,
    LifetimeFit,
)
from perishable.survival.parameters import FIRST_LEVEL, PREDICATE, VALUE, Effects, Lookup, Provenance, Rates
from perishable.survival.solver import Estimate, Term, Tree, solve
from perishable.survival.tabulation import Gaps, Pairs

PREDICATE_WEIGHT = 10.0  # the weight, in pairs, of a predicate's mean in the mean of one of its contexts
_EPSILON = 1e-12

ETA, SHAPE, RHO = range(3)
RECURRENCE_COVARIATES = ("occurrences", "other occurrences", "recurrences", "volatility", "maturity")
VALUE_LOOKUP = Lookup(VALUE, PREDICATE)
MIN_SUBJECTS_PER_VALUE = 3
MIN_EARLY_FRACTION = 0.2  # of a value's pairs that must lie in the earlier half of its predicate's


@dataclass(frozen=True)
class PairLikelihood:
    """P(same) = S + (1 - S) * pi, with log H = eta + kappa * log_age and pi = max_recurrence * sigmoid(rho).

    The predictors are eta, log kappa and rho. The loss is the cross-entropy with `is_same`, in [0, 1].
    """

    log_age: Floats
    max_recurrence: Floats
    is_same: Floats
    weight: Floats

    def compute_losses(self, probability: Floats) -> Floats:
        """Return each pair's weighted loss, given the `probability` of a different value."""
        log_same, log_different = np.log(1 + _EPSILON - probability), np.log(probability + _EPSILON)
        return np.asarray(-self.weight * (log_different + self.is_same * (log_same - log_different)))

    def __call__(self, predictors: Floats) -> tuple[float, Floats, Callable[[], Floats]]:
        probability, jacobian = self.predict_difference(predictors)
        precision = self.weight / ((probability + _EPSILON) * (1 + _EPSILON - probability))
        gradient = jacobian * ((self.is_same + probability - 1) * precision)
        return float(self.compute_losses(probability).sum()), gradient, lambda: jacobian**2 * precision

    def predict_difference(self, predictors: Floats) -> tuple[Floats, Floats]:
        """Return the probability of a different value, and its derivative by each predictor."""
        eta, log_kappa, rho = predictors
        age_term = np.exp(np.minimum(log_kappa, MAX_LOG_SHAPE)) * self.log_age
        hazard = np.exp(np.minimum(eta + age_term, 6.0))
        change_probability, sigmoid = -np.expm1(-hazard), 1 / (1 + np.exp(np.minimum(-rho, 50)))
        recurrence = self.max_recurrence * sigmoid
        jacobian = np.empty_like(predictors)
        jacobian[0] = (1 - change_probability) * hazard * (1 - recurrence)
        jacobian[1] = jacobian[0] * age_term
        jacobian[2] = change_probability * recurrence * (sigmoid - 1)
        return change_probability * (1 - recurrence), jacobian


class Centering:
    """Holds the `centered` covariates (one per row, maturity last) and converts fitted slopes back.

    A concept without a history must get its context's rate, not that of a concept that never changed.
    The mean of its predicate and context is therefore subtracted in proportion to its maturity.
    """

    def __init__(self, covariates: Floats, weight: Floats, hierarchy: Hierarchy) -> None:
        indices, maturity = hierarchy.indices, covariates[-1]

        def sum_by_group(groups: Ints, count: int) -> Floats:
            return np.array([np.bincount(groups, row * weight, count) for row in covariates], float)

        sums = sum_by_group(indices, len(hierarchy.ids))
        self._means = sums[:-1] / np.maximum(sums[-1], 1e-9)
        self._mean_maturity = hierarchy.average_by_predicate(maturity, weight)
        means = self._means[:, indices]
        if lookups := hierarchy.predicate_lookups:
            self._keys, first_cases, groups = np.unique(hierarchy.compute_keys(lookups[-1]), True, True)
            self._indices, sums = indices[first_cases], sum_by_group(groups, len(first_cases))
            residuals = sums[:-1] - self._means[:, self._indices] * sums[-1]
            self._deviations = residuals / (sums[-1] + PREDICATE_WEIGHT)
            means += self._deviations[:, groups]
        centered_maturity = maturity - self._mean_maturity[indices]
        self.centered = np.vstack([covariates[:-1] - means * maturity, centered_maturity])

    def compute_weights(self, slopes: Floats, intercepts: Floats) -> Floats:
        """Return `Rates.weights`, which apply to uncentered covariates."""
        weights = np.dstack([slopes, intercepts - slopes[:, :, -1] * self._mean_maturity[:, None]])
        weights[:, :, -2] -= np.einsum("npc,cn->np", slopes[:, :, :-1], self._means)
        return weights

    def compute_effects(self, slopes: Floats) -> Effects:
        """Return the shifts of the maturity slopes in each context of the narrowest level."""
        eta, rho = -np.einsum("npc,cn->pn", slopes[self._indices, :, :-1], self._deviations)
        return Effects.from_shifts(self._keys, eta_maturity=eta, rho_maturity=rho)


class ForecastFit(NamedTuple):
    rates: Rates
    effects: Effects
    provenance: Provenance
    lookups: tuple[Lookup, ...]
    covariate_range: Floats
    floor_days: Floats


class ForecastFitter:
    """Fits the terms that all concepts share, then subject and value effects on the residuals.

    In a joint fit those effects would absorb the history covariates, and leave slopes and intercepts
    that are biased for a new subject or value. `max_recurrence` has one entry per predicate.
    """

    def __init__(
        self, pairs: Pairs, hierarchy: Hierarchy, lifetimes: LifetimeFit, max_recurrence: Floats
    ) -> None:
        self.pairs, self.hierarchy, self.lifetimes = pairs, hierarchy, lifetimes
        self.max_recurrence, self.has_pairs = max_recurrence, hierarchy.sum_by_predicate(pairs.weight) > 0
        mean_log_days = hierarchy.average_by_predicate(np.log(pairs.days), pairs.weight)
        self.log_typical_days = np.where(self.has_pairs, mean_log_days, lifetimes.log_tau)
        typical_days = np.exp(self.log_typical_days)[hierarchy.indices]
        self.likelihood = PairLikelihood(
            np.log(pairs.days / typical_days), max_recurrence[hierarchy.indices], pairs.is_same, pairs.weight
        )
        self.covariates = HistoryCovariates(*pairs.history.T).build_matrix(typical_days)
        self.centering = Centering(self.covariates, pairs.weight, hierarchy)
        self.lookups = {
            "eta": hierarchy.predicate_lookups,
            "context": hierarchy.context_lookups,
            "subject": SUBJECT_LOOKUPS,
            "value": [VALUE_LOOKUP],
        }

    def fit(
        self, gaps: Gaps, inferred_contexts: Ints, is_multi_valued: Bools, schedules: Floats
    ) -> ForecastFit:
        """Fit both stages. `inferred_contexts` is indexed by pair, and `is_multi_valued` by predicate."""
        hierarchy, lifetimes = self.hierarchy, self.lifetimes
        kappa = np.exp(lifetimes.log_kappa)
        initial_eta = np.clip(kappa * (self.log_typical_days - lifetimes.log_tau), -12, 1.5)
        offsets = np.array([initial_eta, lifetimes.log_kappa, np.zeros_like(kappa)])
        shared_terms, residual_terms = self._build_terms(inferred_contexts)
        shared = solve(shared_terms, self.likelihood, offsets[:, hierarchy.indices])
        residual = solve(residual_terms, self.likelihood, shared.predictors)

        def get_effects(name: str) -> Floats:
            return shared.terms[name][PREDICATE_DEPTH].effects if name in shared.terms else 0 * kappa

        eta, log_shape, rho = offsets + np.array([*map(get_effects, ("eta", "shape", "rho"))])
        slopes = np.array([[get_effects(f"{term} {name}") for name in COVARIATES] for term in ("eta", "rho")])
        slopes = slopes.transpose(2, 0, 1)
        # Fitted slopes are relative to a predicate's mean history, which is undefined without pairs.
        slopes[~self.has_pairs, 0] = [PRIOR_SLOPES.get(name, 0.0) for name in COVARIATES]
        slopes[is_multi_valued] = 0
        tables, provenance, extra_variance = self._extract_effects(
            shared_terms | residual_terms, shared.terms | residual.terms
        )
        floors, floor_days = self._select_floors(gaps, residual.predictors), np.zeros(len(kappa))
        np.maximum.at(floor_days, hierarchy.indices, floors)
        if has_contexts := bool(hierarchy.predicate_lookups):
            keys, first = np.unique(hierarchy.compute_keys(Lookup(FIRST_LEVEL, PREDICATE)), return_index=True)
            tables.append(self.centering.compute_effects(slopes))
            tables.append(Effects.from_shifts(keys, floor_days=floors[first]))
        effects = Effects.join(tables)
        totals = pd.DataFrame(effects.shifts).groupby(effects.key).sum().drop(0, errors="ignore")
        eta_variance = shared.terms["eta"][PREDICATE_DEPTH].variances
        rates = Rates(
            log_typical_days=self.log_typical_days,
            log_shape=np.clip(log_shape, -MAX_LOG_SHAPE, MAX_LOG_SHAPE),
            weights=self.centering.compute_weights(slopes, np.column_stack([eta, rho])),
            max_recurrence=self.max_recurrence,
            variance=np.maximum((lifetimes.log_half_life_sd * kappa) ** 2, eta_variance) + extra_variance,
            floor_days=floor_days * (not has_contexts),
            schedule=schedules,
        )
        # Prediction extrapolates at most 1 beyond the fitted range of each covariate.
        bounds = [self.covariates.min(axis=1, initial=-1) - 1, self.covariates.max(axis=1, initial=2) + 1]
        effects = Effects(totals.index.to_numpy(np.int64), totals.to_numpy())
        lookups = tuple(sorted(set().union(*self.lookups.values())))
        return ForecastFit(rates, effects, provenance, lookups, np.array(bounds), floor_days)

    def _build_terms(self, inferred_contexts: Ints) -> tuple[dict[str, Term], dict[str, Term]]:
        """Return the terms of the first and of the second stage."""
        hierarchy, build_tree = self.hierarchy, self.hierarchy.build_predicate_tree
        value_tree, has_value_effect = self._build_value_tree()
        terms = {
            "eta": Term(hierarchy.build_tree(hierarchy.predicate_lookups, build_tree(0.5, 0.3, 0.2))),
            "shape": Term(build_tree(0.3, 0.2, 0.15), SHAPE),
            "rho": Term(build_tree(1.0, 0.7, 0.4), RHO, mean=-1.0),
            "rho value": Term(value_tree, RHO, has_value_effect),
        }
        if hierarchy.context_lookups:
            terms["context"] = Term(hierarchy.build_tree(hierarchy.context_lookups))
        slope_tree = build_tree(0.4, 0.15, 0.08)
        for name, column in zip(COVARIATES, self.centering.centered, strict=True):
            terms[f"eta {name}"] = Term(slope_tree, ETA, column, PRIOR_SLOPES.get(name, 0.0))
            if name in RECURRENCE_COVARIATES:
                terms[f"rho {name}"] = Term(slope_tree, RHO, column)
        if not self.max_recurrence.any():
            terms = {name: term for name, term in terms.items() if term.predictor != RHO}
        root = Tree.create_root(len(self.pairs))
        parent = root.add_level(inferred_contexts, 0.3) if inferred_contexts.any() else root
        subject_term = Term(hierarchy.build_tree(SUBJECT_LOOKUPS, parent))
        return terms, {"subject": subject_term, "value": Term(value_tree, ETA, has_value_effect)}

    def _build_value_tree(self) -> tuple[Tree, Floats]:
        """Return the tree of the values that are both common and old, and a 0/1 column of their pairs.

        A recent value, such as this year's deadline, appears durable only until all its subjects change.
        """
        keys = self.hierarchy.compute_keys(VALUE_LOOKUP, self.pairs.value)
        subject_counts = pd.Series(self.pairs.subject).groupby(keys).transform("nunique")
        time = pd.Series(self.pairs.time)
        is_early = time <= time.groupby(self.hierarchy.indices).transform("median")
        is_old = is_early.groupby(keys).transform("mean") >= MIN_EARLY_FRACTION
        has_effect = ((subject_counts >= MIN_SUBJECTS_PER_VALUE) & is_old).to_numpy(bool)
        return Tree.create_root(len(keys)).add_level(keys * has_effect, 0.4), has_effect.astype(float)

    def _select_floors(self, gaps: Gaps, predictors: Floats) -> Floats:
        """Return each pair's scale floor: the median gap of its kind and context, or 0 if that fits worse."""
        kinds, indices, contexts = self.hierarchy.kinds, self.hierarchy.indices, self.pairs.broadest_context
        gap_groups = kinds[self.hierarchy.ids.searchsorted(gaps.predicate)] + gaps.broadest_context
        median_gaps = pd.Series(gaps.days).groupby(gap_groups).median()
        floors = median_gaps.reindex(kinds[indices] + contexts).fillna(1e-9).to_numpy()
        max_eta = np.exp(predictors[SHAPE]) * (self.log_typical_days[indices] - np.log(floors))
        floored = np.vstack([np.minimum(predictors[ETA], max_eta), predictors[SHAPE:]])
        probabilities = np.array([self.likelihood.predict_difference(x)[0] for x in (predictors, floored)])
        gains = np.subtract(*self.likelihood.compute_losses(probabilities))
        groups = pd.factorize(indices + contexts)[0]
        return np.asarray(floors * (np.bincount(groups, gains) > 0)[groups])

    def _extract_effects(
        self, terms: dict[str, Term], estimates: dict[str, list[Estimate]]
    ) -> tuple[list[Effects], Provenance, float]:
        """Return each node's effect relative to its parent, its subjects, and the variance without nodes."""
        tables, provenance, extra_variance = [], [], 0.0
        if "rho value" in terms:
            value_keys = terms["rho value"].tree.levels[0].keys
            tables.append(Effects.from_shifts(value_keys, rho=estimates["rho value"][0].effects))
        for name in (name for name in self.lookups if name in terms):
            levels, fitted, nodes = terms[name].tree.levels, estimates[name], terms[name].tree.leaf
            first_depth = len(levels) - len(self.lookups[name])
            for depth in reversed(range(first_depth, len(levels))):
                (keys, parents, _), (effects, variances, sd, _) = levels[depth], fitted[depth]
                # Most values have no effect, so a missing one adds no variance.
                level_variance = 0.0 if name == "value" else sd**2
                if depth > first_depth or name == "eta":
                    effects = effects - fitted[depth - 1].effects[parents]
                    variances = variances - fitted[depth - 1].variances[parents]
                elif depth:  # the effect of an inferred context is included in those of its subjects
                    level_variance += fitted[depth - 1].sd ** 2
                extra_variance += level_variance
                tables.append(Effects.from_shifts(keys, eta=effects, variance=variances - level_variance))
                provenance.append(self.pairs.build_provenance(keys[nodes]))
                nodes = parents[nodes]
        sources = Provenance.join(provenance)
        return tables, sources.take(sources.key != 0), extra_variance
