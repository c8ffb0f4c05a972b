"""The hierarchical Weibull fit on episodes, which estimates each predicate's tau and kappa.

The survival function is S(t) = exp(-H(t)), with the cumulative hazard H(t) = (t / tau) ** kappa.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from perishable.facts.arrays import Bools, Floats, Ints, find_key_indices
from perishable.facts.values import combine_ids
from perishable.survival.parameters import ALL, FIRST_LEVEL, KIND, PREDICATE, SUBJECT, Lookup, Profiles
from perishable.survival.solver import Estimate, Level, Solution, Term, Tree, solve
from perishable.survival.tabulation import Cases, Episodes

PREDICATE_DEPTH = 2
SUBJECT_LOOKUPS = [Lookup(SUBJECT, ALL), Lookup(SUBJECT, KIND)]

MAX_LOG_HAZARD = 25.0
MAX_LOG_SHAPE = 3.0

LOG_LN2 = float(np.log(np.log(2)))
INITIAL_ROUNDS = (8, 10)
APPROXIMATION_SD = 0.03  # the error in log tau from imputed entry ages and the staged fit
DEFAULT_DAYS = 365.0
# The expected difference of a predicate's log tau and log kappa between two data sets.
TAU_TRANSFER_SD, KAPPA_TRANSFER_SD = 0.5, 0.15


class Hierarchy:
    """Builds trees over `cases`. `ids` and `kinds` cover every predicate, including those without cases.

    Attributes:
        indices: The index in `ids` of each case's predicate.
        predicate_lookups: The effects of a predicate within each context level, broadest first.
        context_lookups: The effects that all predicates, or those of one kind, share within a context.
    """

    def __init__(self, cases: Cases, ids: Ints, kinds: Ints) -> None:
        self.cases, self.ids, self.kinds = cases, ids, kinds
        self.indices: Ints = ids.searchsorted(cases.predicate)
        sources = range(FIRST_LEVEL, FIRST_LEVEL + cases.contexts.shape[1])
        self.predicate_lookups = [Lookup(source, PREDICATE) for source in sources]
        self.context_lookups = [Lookup(source, ALL) for source in sources]
        self.context_lookups += [Lookup(source, KIND) for source in sources[-1:]]

    @cached_property
    def concept_weights(self) -> Floats:
        """Case weights that sum to 1 per concept, so that concepts with many cases do not dominate a mean."""
        concepts = np.unique(self.cases.subject + self.indices, return_inverse=True)[1]
        return 1 / np.bincount(concepts)[concepts]

    def sum_by_predicate(self, values: Floats) -> Floats:
        return np.bincount(self.indices, values, len(self.ids)).astype(float)

    def average_by_predicate(self, values: Floats, weights: Floats) -> Floats:
        """Return each predicate's weighted mean of `values`; 0 if it has no cases."""
        return self.sum_by_predicate(values * weights) / np.maximum(self.sum_by_predicate(weights), 1e-9)

    def build_predicate_tree(self, root_sd: float, kind_sd: float, predicate_sd: float) -> Tree:
        """Return the tree of root, kinds and predicates with these prior sds."""
        root, kinds = np.zeros(1, np.int64), np.arange(self.kinds.max() + 1)
        upper_levels = Level(root, root, root_sd), Level(kinds, np.zeros_like(kinds), kind_sd)
        return Tree(self.indices, (*upper_levels, Level(self.ids, self.kinds, predicate_sd)))

    def build_tree(self, lookups: list[Lookup], parent: Tree | None = None) -> Tree:
        """Return `parent`, or an empty tree, with one more level per lookup."""
        tree = parent or Tree.create_root(len(self.cases))
        for lookup in lookups:
            tree = tree.add_level(self.compute_keys(lookup), 0.4 if lookup.partner == ALL else 0.15)
        return tree

    def compute_keys(self, lookup: Lookup, source_ids: Ints | None = None) -> Ints:
        """Return each case's effect key, as the predictor computes it."""
        if source_ids is None and lookup.source == SUBJECT:
            source_ids = self.cases.subject
        elif source_ids is None:
            source_ids = self.cases.contexts[:, lookup.source - FIRST_LEVEL]
        return combine_ids(source_ids, lookup.compute_salts(self.kinds, self.ids)[self.indices])


class EpisodeLikelihood:
    """An interval-censored duration with entry age a: (S(a + lower) - S(a + upper)) / S(a).

    The predictors are log tau and log kappa. `upper` is infinite for a right-censored episode.
    """

    def __init__(self, lower: Floats, upper: Floats, entry_age: Floats) -> None:
        self.has_ended = np.isfinite(upper)
        # An exact duration becomes a narrow interval, whose probability is proportional to the density.
        bounds = np.minimum(lower, upper * 0.9999), np.where(self.has_ended, upper, lower)
        ages = entry_age + np.array([np.zeros_like(lower), *bounds])
        self.is_positive, self.log_ages = ages > 0, np.log(np.where(ages > 0, ages, 1))

    def __call__(self, predictors: Floats) -> tuple[float, Floats, Callable[[], Floats]]:
        log_tau, kappa = predictors[0], np.exp(np.clip(predictors[1], -MAX_LOG_SHAPE, MAX_LOG_SHAPE))
        # In place, because these three-row arrays are the largest of a fit.
        log_hazards = self.log_ages - log_tau
        log_hazards *= kappa
        hazards = np.exp(np.minimum(log_hazards, MAX_LOG_HAZARD, out=log_hazards))
        hazards *= self.is_positive
        survived, interval = np.diff(hazards, axis=0)
        survived_slope, interval_slope = np.diff(np.multiply(log_hazards, hazards, out=log_hazards), axis=0)
        end_probability = np.where(self.has_ended, 1e-100 - np.expm1(-interval), 1)
        odds = (1 - end_probability) / end_probability
        gradient = np.array([kappa * (interval * odds - survived), survived_slope - odds * interval_slope])

        def compute_curvature() -> Floats:
            interval_curvature = np.maximum(interval * odds * (interval * odds + interval - 1), 0)
            return np.array([kappa**2 * (survived + interval_curvature), gradient[1] ** 2])

        return survived.sum() - np.log(end_probability).sum(), gradient, compute_curvature


@dataclass(frozen=True)
class LifetimeFit:
    """The curve of each predicate's typical concept, with standard deviations on the log scale.

    Attributes:
        subjects: By subject id, the `shift` of log tau, its `sd`, and whether it `is_measured` by data.
    """

    log_tau: Floats
    log_tau_sd: Floats
    log_kappa: Floats
    log_kappa_sd: Floats
    log_half_life_sd: Floats
    subjects: pd.DataFrame

    def add_rate_variance(self, variance: Floats) -> LifetimeFit:
        """Return the fit with this `variance` of the log rate added to that of tau and the half-life."""
        sds = np.hypot([self.log_tau_sd, self.log_half_life_sd], np.sqrt(variance) / np.exp(self.log_kappa))
        return replace(self, log_tau_sd=sds[0], log_half_life_sd=sds[1])


def fit_lifetimes(episodes: Episodes, hierarchy: Hierarchy, terms: dict[str, Term]) -> LifetimeFit:
    """Return each predicate's MAP curve. `episodes` come from `Episodes.select_informative`."""
    likelihood = EpisodeLikelihood(episodes.lower, episodes.upper, episodes.entry_age)
    estimates, predictors = _solve_with_subjects(terms, likelihood, hierarchy)

    indices, weights = hierarchy.indices, hierarchy.concept_weights
    log_tau = estimates["tau"][PREDICATE_DEPTH].effects
    log_tau = log_tau + hierarchy.average_by_predicate(predictors[0] - log_tau[indices], weights)
    log_kappa, kappa_variance, *_ = estimates["kappa"][PREDICATE_DEPTH]
    log_kappa = np.clip(log_kappa, -MAX_LOG_SHAPE, MAX_LOG_SHAPE)

    # The curve is best determined at the observed ages; an error in kappa rotates it about that pivot.
    information = likelihood(predictors)[2]()[0]
    pivot = hierarchy.average_by_predicate(likelihood.log_ages[-1] - predictors[0], information)
    concept_counts = np.maximum(hierarchy.sum_by_predicate(weights), 1)
    fractions = weights / concept_counts[indices]
    variance = _compute_variance(terms["tau"].tree, estimates["tau"], fractions, hierarchy)
    variance += sum(level.sd**2 for level in estimates["subject"]) / concept_counts + APPROXIMATION_SD**2
    shifts, shift_variances, subject_sd, _ = estimates["subject"][0]
    is_measured = shift_variances < subject_sd**2 / 2
    subjects = {"shift": shifts, "sd": np.sqrt(shift_variances), "is_measured": is_measured}
    return LifetimeFit(
        log_tau,
        np.sqrt(variance + kappa_variance * pivot**2),
        log_kappa,
        np.sqrt(kappa_variance),
        np.sqrt(variance + kappa_variance * (LOG_LN2 / np.exp(log_kappa) - pivot) ** 2),
        pd.DataFrame(subjects, pd.unique(episodes.subject)),  # nodes are in order of first appearance
    )


def build_lifetime_terms(
    episodes: Episodes, hierarchy: Hierarchy, prior: Profiles | None, is_exponential: Bools
) -> dict[str, Term]:
    """Return the terms of log tau and log kappa, without subjects. `is_exponential` fixes kappa at 1."""
    mean_days = episodes.exposure_days.sum() / (np.isfinite(episodes.upper).sum() + 0.5)
    mean_log_tau, tau_priors = np.log(mean_days or DEFAULT_DAYS), {}
    kappa_mean, kappa_precision = np.zeros((2, len(hierarchy.ids)))
    if prior is not None and len(prior):
        indices, is_shared = find_key_indices(prior.id, hierarchy.ids)
        mean_log_tau, shared = prior.log_tau.mean(), prior.take(indices)
        tau_precision = is_shared / (shared.log_tau_sd**2 + TAU_TRANSFER_SD**2)
        kappa_precision = is_shared / (shared.log_kappa_sd**2 + KAPPA_TRANSFER_SD**2)
        tau_priors[PREDICATE_DEPTH] = shared.log_tau, tau_precision
        kappa_mean = shared.log_kappa * ~is_exponential
    kappa_priors = {PREDICATE_DEPTH: (kappa_mean, kappa_precision + is_exponential * 100 * len(episodes))}
    tree = hierarchy.build_tree(hierarchy.predicate_lookups, hierarchy.build_predicate_tree(1.5, 2.0, 0.7))
    terms = {
        "tau": Term(tree, mean=mean_log_tau, priors=tau_priors),
        "kappa": Term(hierarchy.build_predicate_tree(0.3, 0.5, 0.1), predictor=1, priors=kappa_priors),
    }
    if hierarchy.context_lookups:
        terms["context"] = Term(hierarchy.build_tree(hierarchy.context_lookups))
    return terms


def _solve_with_subjects(
    terms: dict[str, Term], likelihood: EpisodeLikelihood, hierarchy: Hierarchy
) -> Solution:
    """Fit without subjects, fit subjects to the residuals, then refit with their shrunken effects fixed.

    Omitting subject effects biases kappa downwards. Fitting them jointly overfits, which biases it upwards.
    """
    offsets = np.zeros((2, len(hierarchy.cases)))
    initial = solve(terms, likelihood, offsets, INITIAL_ROUNDS)
    tree = hierarchy.build_tree(SUBJECT_LOOKUPS)
    levels = solve({"subject": Term(tree)}, likelihood, initial.predictors).terms["subject"]
    reliability = 1 - levels[-1].variances / sum(level.sd**2 for level in levels)
    offsets[0] = (levels[-1].effects * reliability)[tree.leaf]
    final = solve(terms, likelihood, offsets)
    return Solution(final.terms | {"subject": levels}, final.predictors)


def _compute_variance(tree: Tree, levels: list[Estimate], weights: Floats, hierarchy: Hierarchy) -> Floats:
    """Return the variance of each predicate's mean effect over its cases, whose `weights` sum to 1."""
    variance, nodes = np.zeros(len(hierarchy.ids)), tree.leaf
    for depth in range(len(levels) - 1, PREDICATE_DEPTH, -1):
        pooling, node_weights = levels[depth].pooling[nodes], np.bincount(nodes, weights)[nodes]
        variance += hierarchy.sum_by_predicate(weights * node_weights * pooling) * levels[depth].sd ** 2
        weights, nodes = weights * pooling, tree.levels[depth].parents[nodes]
    totals = hierarchy.sum_by_predicate(weights)
    return np.asarray(variance + levels[PREDICATE_DEPTH].variances * np.where(totals > 0, totals**2, 1))
