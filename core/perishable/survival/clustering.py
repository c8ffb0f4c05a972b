"""Clustering of predicates into kinds, and of subjects into contexts where the history has none."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from perishable.facts.arrays import Bools, Floats, Ints

MAX_KINDS = 12
MAX_CONTEXTS = 4
MIN_SAMPLE_SIZE = 10  # for a predicate to influence the centroids
MIN_SUBJECTS_PER_CONTEXT = 5
RESOLUTION = 0.5  # features are natural logs, so a difference within a factor of 1.6 forms no new kind


def cluster_predicates(statistics: pd.DataFrame) -> Ints:
    """Return each predicate's kind, from its mean duration, velocity, change fraction and volatility."""
    has_exposure = (statistics.days > 0).to_numpy()
    if not has_exposure.any():
        return np.zeros(len(statistics), np.int64)
    exposed = statistics[has_exposure]
    days, changes, steps = exposed.days, exposed.changes, exposed.steps
    ratios = np.column_stack([days / (changes + 0.5), (steps + 0.5) / days, (changes + 0.5) / (steps + 1)])
    features = np.column_stack([np.log(ratios), exposed.volatility])
    # The duration and the change fraction share the error of the change count, so each gets half weight.
    variances = np.array([2, 1, 2, 1]) / (np.column_stack([changes, steps, changes, steps]) + 1)
    labels = cluster_features(features, variances, (exposed.sample_size >= MIN_SAMPLE_SIZE).to_numpy())
    # Predicates without exposure form a kind without data, which takes the root's estimate.
    kinds = np.full(len(statistics), labels.max() + 1)
    kinds[has_exposure] = labels
    return kinds


def cluster_features(features: Floats, variances: Floats, is_reliable: Bools) -> Ints:
    """Return a cluster label per row, numbered by the first feature. Unreliable rows join the nearest.

    HDBSCAN suits separated clusters and a Dirichlet-process mixture suits a continuum, so both propose
    centroids. The Bayesian information criterion selects among the proposals and their merges.
    """
    is_used = is_reliable if is_reliable.any() else ~is_reliable
    points, variances = features[is_used], variances[is_used] + RESOLUTION**2
    proposals = [np.zeros(len(points), np.int64)]
    if len(points) <= MAX_KINDS:
        proposals.append(np.arange(len(points)))
    if (distinct_count := len(np.unique(points, axis=0))) >= 3:
        mixture = BayesianGaussianMixture(
            n_components=min(MAX_KINDS, distinct_count),
            covariance_type="spherical",
            covariance_prior=RESOLUTION**2,
            mean_precision_prior=0.01,
            max_iter=50,
            random_state=0,
        )
        proposals.append(HDBSCAN(min_cluster_size=max(2, len(points) // 40), copy=True).fit_predict(points))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            proposals.append(mixture.fit_predict(points))
    candidates = (
        centroids
        for labels in proposals
        if labels.max() >= 0
        for centroids in _iterate_merges(points, variances, labels)
        if len(centroids) <= MAX_KINDS
    )
    best = min(candidates, key=lambda centroids: _compute_bic(points, variances, centroids))
    labels = _compute_distances(features, best[best[:, 0].argsort()]).argmin(axis=1)
    return np.asarray(np.unique(labels, return_inverse=True)[1])


def cluster_subjects(subjects: pd.DataFrame) -> pd.Series[int]:
    """Return the context of each of `LifetimeFit.subjects`, from 1 (the fastest); 0 if none is distinct."""
    contexts, is_measured = pd.Series(0, subjects.index), subjects.is_measured.to_numpy(bool)
    points = subjects["shift"].to_numpy()[is_measured, None]
    max_count = min(MAX_CONTEXTS, len(np.unique(points)) // MIN_SUBJECTS_PER_CONTEXT)
    if max_count < 2:
        return contexts
    sample = points[:: 1 + len(points) // 2000]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixtures = [
            GaussianMixture(count, covariance_type="tied", reg_covar=1e-3, random_state=0).fit(sample)
            for count in range(1, max_count + 1)
        ]
    # A small component is a set of outliers, and overlapping components are one skewed distribution.
    separated = [
        mixture
        for mixture in mixtures
        if mixture.weights_.min() * len(sample) >= max(MIN_SUBJECTS_PER_CONTEXT, 0.1 * len(sample))
        and (np.diff(np.sort(mixture.means_.ravel())) ** 2 > 9 * mixture.covariances_.item()).all()
    ]
    best = min(separated, key=lambda mixture: mixture.bic(sample))
    if best.n_components > 1:
        contexts[is_measured] = 1 + best.means_.ravel().argsort().argsort()[best.predict(points)]
    return contexts


def _compute_distances(points: Floats, centroids: Floats, variances: Floats | float = 1.0) -> Floats:
    return np.asarray(((points[:, None] - centroids) ** 2 / variances).sum(axis=2))


def _compute_bic(points: Floats, variances: Floats, centroids: Floats) -> float:
    """Return the Bayesian information criterion of spherical clusters, including the cost of the labels."""
    distances = _compute_distances(points, centroids, variances[:, None])
    labels = distances.argmin(axis=1)
    label_cost = -2 * np.log(np.bincount(labels)[labels] / len(points)).sum()
    return float(distances.min(axis=1).sum() + label_cost + centroids.size * np.log(len(points) + 1))


def _iterate_merges(points: Floats, variances: Floats, labels: Ints) -> Iterator[Floats]:
    """Yield the centroids of `labels`, and again after removing the one whose points lose least by it."""
    centroids = pd.DataFrame(points[labels >= 0]).groupby(labels[labels >= 0]).mean().to_numpy()
    while len(centroids) > 1:
        yield centroids
        distances = _compute_distances(points, centroids, variances[:, None])
        nearest, second = np.sort(distances, axis=1)[:, :2].T
        distances[:, np.bincount(distances.argmin(axis=1), second - nearest, len(centroids)).argmin()] = (
            np.inf
        )
        centroids = pd.DataFrame(points).groupby(distances.argmin(axis=1)).mean().to_numpy()
    yield centroids
