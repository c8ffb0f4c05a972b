"""The stages of a fit, and the search for fast subjects, which repeats its lifetime stage."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from perishable.curves import Z_90
from perishable.embedders import Embedder, embed_normalized
from perishable.errors import InputError, PerishableWarning
from perishable.facts.arrays import Bools, Floats, Ints, find_key_indices
from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules, Timeline
from perishable.survival.bulk_events import smooth_pairs, summarize_events
from perishable.survival.change_rules import compute_change_sizes, estimate_ou_betas, infer_change_rules
from perishable.survival.clustering import cluster_predicates, cluster_subjects
from perishable.survival.covariates import Runs
from perishable.survival.forecaster import ForecastFitter
from perishable.survival.lifetimes import Hierarchy, LifetimeFit, build_lifetime_terms, fit_lifetimes
from perishable.survival.model import MIN_TRUSTED_CHANGES, ShelfLifeModel
from perishable.survival.parameters import Lifetimes, ModelParameters, Profiles, Provenance, Rates
from perishable.survival.sampling import PredicateCounts, hash_to_uniform
from perishable.survival.tabulation import Episodes, Tabulator

MIN_CHANGES = 10
MIN_CONFIRMATIONS = 3  # for a predicate without changes to be known
MAX_EXTRAPOLATION = 10.0  # the largest scale of a predicate with few changes, in units of its exposure time
MIN_SHAPE_EVENTS = 2.5  # with fewer, equal durations are no evidence of wear-out, so kappa is fixed at 1
MAX_SAVED_EPISODES = 2000  # per predicate

MIN_RATE_RATIO, MIN_Z_SCORE = 1.5, 3.0  # of a fast subject, relative to its context


def fit_sample(
    counts: PredicateCounts,
    sample: FactTable,
    *,
    rules: ChangeRules,
    levels: tuple[str, ...],
    complete_until: float | None = None,
    prior: ShelfLifeModel | None = None,
    embedder: Embedder | None = None,
    progress: Callable[[str], None] | None = None,
    lifetime_method: Callable[..., LifetimeFit] = fit_lifetimes,
) -> ShelfLifeModel:
    """Fit a model to the result of `counts.draw_sample`, sorted by concept and time."""
    if not len(sample):
        raise InputError("Nothing to learn from: no row has a time, a subject, a predicate and a value.")
    report_progress, ids = progress or (lambda _: None), counts.id

    report_progress("Learning what counts as a change")
    prior_rules = prior.rules if prior else ChangeRules()
    inferred_rules = prior_rules.merge(infer_change_rules(sample, counts))
    has_inferred_tolerance = np.isin(ids, [*inferred_rules.tolerances.keys() - rules.tolerances.keys()])
    rules = inferred_rules.merge(rules)
    runs = Runs(Timeline(sample, rules))
    tabulator = Tabulator(runs, levels, complete_until)
    all_episodes = tabulator.build_episodes()
    episodes = all_episodes.select_informative()

    report_progress("Finding kinds of predicate")
    statistics = _aggregate_episodes(all_episodes, ids, tabulator)
    statistics["volatility"] *= compute_change_sizes(runs.timeline, ids, embedder)
    events, schedules = summarize_events(tabulator, ids)
    statistics, event_variance = statistics.join(events), events.event_variance.to_numpy()
    kinds = cluster_predicates(statistics)
    if prior is None and statistics.changes.sum() < MIN_CHANGES:
        warnings.warn(
            f"The history has fewer than {MIN_CHANGES} changes, so its shelf lives are rough estimates. "
            "Add history, or set half_lives.",
            PerishableWarning,
            stacklevel=5,  # the caller of Freshness.fit
        )

    report_progress("Fitting shelf lives")
    is_exponential = event_variance > 1 / MIN_SHAPE_EVENTS
    hierarchy = Hierarchy(episodes, ids, kinds)
    terms = build_lifetime_terms(episodes, hierarchy, prior.profiles if prior else None, is_exponential)
    lifetimes = lifetime_method(episodes, hierarchy, terms).add_rate_variance(event_variance)

    report_progress("Fitting the forecast")
    pairs = smooth_pairs(tabulator.build_pairs(), statistics, schedules)
    contexts = cluster_subjects(lifetimes.subjects[:0] if tabulator.levels else lifetimes.subjects)
    hierarchy = Hierarchy(pairs, ids, kinds)
    fitter = ForecastFitter(pairs, hierarchy, lifetimes, _compute_max_recurrence(statistics))
    pair_contexts = np.asarray(contexts.reindex(pairs.subject, fill_value=0), np.int64)
    forecast = fitter.fit(tabulator.build_gaps(), pair_contexts, rules.is_multi_valued(ids), schedules)

    exposure_days, max_scale_days = _compute_scale_limits(statistics, has_inferred_tolerance, prior)
    profiles = Profiles(
        id=ids,
        name=counts.name,
        kind=kinds,
        log_tau=lifetimes.log_tau,
        log_tau_sd=lifetimes.log_tau_sd,
        log_kappa=lifetimes.log_kappa,
        log_kappa_sd=lifetimes.log_kappa_sd,
        log_half_life_sd=lifetimes.log_half_life_sd,
        velocity=statistics.velocity.to_numpy(),
        volatility=statistics.volatility.to_numpy(),
        rows=counts.rows,
        subjects=counts.subjects,
        changes=statistics.changes.to_numpy(np.int64),
        floor_days=forecast.floor_days,
        ou_beta=estimate_ou_betas(sample, ids),
        exposure_days=exposure_days,
        max_scale_days=max_scale_days,
        event_size=event_variance * (statistics.changes / statistics.concepts.clip(lower=1)).to_numpy(),
    )
    profiles, rates = _merge_prior(profiles, forecast.rates, prior) if prior else (profiles, forecast.rates)
    labels, provenance = profiles.get_labels(), all_episodes.build_provenance(all_episodes.predicate)
    return ShelfLifeModel(
        profiles=profiles,
        rates=rates,
        effects=forecast.effects,
        provenance=Provenance.join([forecast.provenance, provenance]),
        lifetimes=_sample_lifetimes(episodes),
        lookups=forecast.lookups,
        covariate_range=forecast.covariate_range,
        name_vectors=embed_normalized(embedder, labels) if embedder else np.zeros((len(labels), 0)),
        rules=rules,
        levels=tabulator.levels,
        log_end=tabulator.log_end if tabulator.is_log else None,
        embedder=embedder,
    )


def _aggregate_episodes(episodes: Episodes, ids: Ints, tabulator: Tabulator) -> pd.DataFrame:
    """Return the totals, velocity and fraction of changing steps (`volatility`) of each predicate."""
    columns = {
        "changes": np.isfinite(episodes.upper),
        "steps": episodes.step_count,
        "recurrences": episodes.is_recurrence,
        "days": episodes.exposure_days,
        "episodes": 1,
        "concepts": episodes.successor_count == 0,
    }
    totals = pd.DataFrame(columns, episodes.predicate).groupby(level=0).sum().reindex(ids, fill_value=0)
    sample_size = totals.episodes.where(np.isin(ids, tabulator.logged_ids), totals.steps)
    return totals.assign(
        velocity=(totals.steps / totals.days.where(totals.days > 0)).fillna(0),
        volatility=totals.changes / totals.steps.clip(lower=1),
        sample_size=sample_size,
        is_known=(totals.changes > 0) | (sample_size >= MIN_CONFIRMATIONS) | tabulator.is_declared,
    )


def _compute_scale_limits(
    statistics: pd.DataFrame, has_inferred_tolerance: Bools, prior: ShelfLifeModel | None
) -> tuple[Floats, Floats]:
    """Return `(exposure_days, max_scale_days)`, which bound the scale of a rarely observed predicate."""
    exposure = (statistics.days * statistics.is_known).to_numpy(float)
    max_scale = np.where(statistics.changes < MIN_TRUSTED_CHANGES, MAX_EXTRAPOLATION * exposure, np.inf)
    # An inferred tolerance may hide changes, so it supports no scale above one concept's mean exposure.
    max_scale = np.where(has_inferred_tolerance, exposure / statistics.concepts.clip(lower=1), max_scale)
    if prior is None or not len(prior.profiles):
        return exposure, max_scale
    indices, is_shared = find_key_indices(prior.profiles.id, statistics.index.to_numpy())
    shared = prior.profiles.take(indices)
    max_scale += np.where(is_shared, shared.max_scale_days, 0)
    return exposure + is_shared * shared.exposure_days, max_scale


def _compute_max_recurrence(statistics: pd.DataFrame) -> Floats:
    """Return a bound near 0 without recurrences, so that "never changes" is not fitted as "always recurs"."""
    return (statistics.recurrences / (statistics.recurrences + 1 + 0.03 * statistics.changes)).to_numpy(float)


def _merge_prior(profiles: Profiles, rates: Rates, prior: ShelfLifeModel) -> tuple[Profiles, Rates]:
    """Add the predicates that only `prior` has, each to the kind of the predicate with the nearest tau."""
    is_missing = ~find_key_indices(profiles.id, prior.profiles.id)[1]
    missing, zeros = prior.profiles.take(is_missing), np.zeros(is_missing.sum(), np.int64)
    kinds = profiles.kind[np.abs(missing.log_tau[:, None] - profiles.log_tau).argmin(axis=1)]
    missing = replace(missing, kind=kinds, rows=zeros, subjects=zeros, changes=zeros)
    merged = Profiles.join([profiles, missing])
    order = merged.id.argsort()
    return merged.take(order), Rates.join([rates, prior.rates.take(is_missing)]).take(order)


def _sample_lifetimes(episodes: Episodes) -> Lifetimes:
    _, codes, counts = np.unique(episodes.predicate, return_inverse=True, return_counts=True)
    is_selected = hash_to_uniform(np.arange(len(episodes))) < (MAX_SAVED_EPISODES / counts)[codes]
    return Lifetimes(episodes.predicate, episodes.subject, episodes.lower, episodes.upper).take(is_selected)


def find_fast_subjects(model: ModelParameters, facts: FactTable) -> pd.DataFrame:
    """Return the outliers in `facts`, fastest first. Subject effects are refitted to include new rows."""
    facts = facts.take(model.is_known(facts.get_ids("predicate")))
    if not len(facts):
        columns = ["context", "times_faster", "times_faster_low", "changes"]
        return pd.DataFrame(columns=columns, index=pd.Index([], name="subject"))
    tabulator = Tabulator(Runs(Timeline(facts, model.rules)), model.levels, model.log_end)
    tabulator.is_declared = False  # the model does not record it, so allow for dropout
    episodes = tabulator.build_episodes()
    informative = episodes.select_informative()
    hierarchy = Hierarchy(informative, model.profiles.id, model.profiles.kind)
    terms = build_lifetime_terms(informative, hierarchy, None, np.zeros(len(model.profiles), bool))
    subjects = fit_lifetimes(informative, hierarchy, terms).subjects
    ids, first_rows = np.unique(facts.get_ids("subject"), return_index=True)
    rows, log_ratio = first_rows[ids.searchsorted(subjects.index)], -subjects["shift"]
    if model.levels:
        contexts = facts.get_scalars(model.levels[-1])[rows]
    else:
        clusters = cluster_subjects(subjects)
        contexts = np.array([f"group {cluster}" if cluster else None for cluster in clusters], object)
        log_ratio -= log_ratio.groupby(clusters).transform("median")
    table = pd.DataFrame({"subject": facts.get_scalars("subject")[rows], "context": contexts}, subjects.index)
    table["times_faster"] = np.exp(log_ratio)
    table["times_faster_low"] = np.exp(log_ratio - Z_90 * subjects.sd)
    table["changes"] = pd.Series(np.isfinite(episodes.upper)).groupby(episodes.subject).sum()
    is_fast = (table.times_faster >= MIN_RATE_RATIO) & (log_ratio > MIN_Z_SCORE * subjects.sd)
    return table[is_fast].set_index("subject").sort_values("times_faster", ascending=False)
