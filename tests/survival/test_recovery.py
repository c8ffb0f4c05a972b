"""Fits against planted truth and against lifelines."""

import numpy as np
import pandas as pd
import pytest
from lifelines import WeibullFitter
from scipy.optimize import approx_fprime
from sklearn.metrics import adjusted_rand_score

from perishable import Freshness
from perishable.planted import Kind, planted_history
from perishable.survival.clustering import cluster_features
from perishable.survival.forecaster import PairLikelihood
from perishable.survival.lifetimes import EpisodeLikelihood

HOMOGENEOUS = {"predicates": 1, "contexts": {}, "subject_sd": 0}


@pytest.mark.parametrize("log", [False, True])
def test_planted_half_lives_and_kinds_are_recovered(log):
    history, truth, end = planted_history(subjects=90, days=1500, log=log, seed=1)
    fitted = Freshness.fit(history, end if log else None).summary().loc[truth.index]
    ratios = np.log(fitted[["half_life_days", "kappa"]] / truth[["half_life_days", "kappa"]])
    assert (ratios.groupby(truth.kind).mean().abs() < 0.2).all(axis=None)
    assert adjusted_rand_score(truth.kind, fitted.kind) == 1


@pytest.mark.parametrize("kappa", [0.6, 1.0, 2.0])
def test_log_fit_matches_lifelines(kappa):
    history, _, end = planted_history({"a": Kind(150, kappa, 0)}, subjects=150, log=True, **HOMOGENEOUS)
    following = history.groupby("subject").time.shift(-1)
    days = (following.fillna(end) - history.time) / pd.Timedelta(days=1)
    oracle = WeibullFitter().fit(days[days > 0], following.notna()[days > 0])
    fitted = Freshness.fit(history, end).summary().iloc[0]
    assert fitted.tau_days == pytest.approx(oracle.lambda_, rel=0.04)
    assert fitted.kappa == pytest.approx(oracle.rho_, rel=0.03)


def test_interval_censored_fit_matches_lifelines():
    rng = np.random.default_rng(0)
    durations, observation_days = 80 * rng.weibull(1.4, 600), np.arange(0, 151, 30)
    lower = np.minimum(durations // 30 * 30, 150)
    upper = np.where(durations < 150, lower + 30, np.inf)
    rows = [
        {"subject": s, "predicate": "p", "value": f"{s} {day > duration}", "time": 1.6e9 + day * 86_400}
        for s, duration in enumerate(durations)
        for day in observation_days[observation_days <= upper[s]]
    ]
    oracle = WeibullFitter().fit_interval_censoring(lower + 1e-9, upper)
    fitted = Freshness.fit(rows).summary().iloc[0]
    assert fitted.tau_days == pytest.approx(oracle.lambda_, rel=0.03)
    assert fitted.kappa == pytest.approx(oracle.rho_, rel=0.05)


def test_interval_coverage_is_90_percent():
    covered = []
    for seed in range(20):
        history, truth, _ = planted_history(predicates=4, subjects=18, predicate_sd=0.3, days=700, seed=seed)
        fitted = Freshness.fit(history).summary().loc[truth.index]
        covered += list(truth.half_life_days.between(fitted.half_life_low, fitted.half_life_high))
    assert 0.85 <= np.mean(covered) <= 0.95


def test_forecasts_are_calibrated_on_later_observations():
    history = planted_history(subjects=60, days=1400).history
    is_past = history.time < "2022-09-01"
    last = history[is_past].groupby(["subject", "predicate"]).tail(1)
    later = history[~is_past].groupby(["subject", "predicate"]).sample(4, replace=True, random_state=0)
    probes = last.merge(later, on=["subject", "predicate", "context"], suffixes=("", "_later"))
    forecast = Freshness.fit(history[is_past]).forecast(probes, at=probes.time_later)
    errors = (
        pd.Series(forecast - (probes.value == probes.value_later))
        .groupby(pd.qcut(forecast, 4, labels=False))
        .mean()
    )
    assert errors.abs().max() < 0.06


@pytest.mark.parametrize(("count", "cluster_count"), [(3, 3), (3, 1), (40, 4), (3000, 6)])
def test_clustering_recovers_planted_clusters(count, cluster_count):
    truth = np.arange(count) % cluster_count
    features = truth[:, None] * 2.0 + np.random.default_rng(0).normal(0, 0.15, (count, 4))
    assert cluster_features(features, 0 * features, np.ones(count, bool)).tolist() == truth.tolist()


def test_likelihood_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    lower, upper = np.array([0, 1, 2, 3.0]), np.array([2, np.inf, 2, 5])
    episodes = EpisodeLikelihood(lower, upper, np.array([0.5, 0, 0, 1]))
    pairs = PairLikelihood(rng.normal(size=4), rng.random(4), np.arange(4) % 2 == 0, rng.random(4))
    for likelihood, count in ((episodes, 2), (pairs, 3)):
        at = rng.normal(0, 0.5, (count, 4))
        numeric = approx_fprime(at.ravel(), lambda x, f=likelihood: f(x.reshape(-1, 4))[0], 1e-6)
        assert likelihood(at)[1].ravel() == pytest.approx(numeric, abs=1e-3)


def test_predicates_without_a_change_form_no_kind_of_their_own():
    history, truth, _ = planted_history(predicates=100, subjects=12, days=300, contexts={})
    truth = truth[truth.kind == "lasting"]
    fitted = Freshness.fit(history).summary().loc[truth.index]
    assert (fitted.changes == 0).sum() > 20
    assert fitted.half_life_days[fitted.changes == 0].median() < 1.5 * truth.half_life_days.median()
    assert truth.half_life_days.between(fitted.half_life_low, fitted.half_life_high).mean() > 0.85
