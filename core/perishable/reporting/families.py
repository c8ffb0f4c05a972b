"""The lifetimes of each kind by lifelines: a nonparametric estimate, and the AIC of three families."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from lifelines import ExponentialFitter, KaplanMeierFitter, LogNormalFitter, WeibullFitter
from lifelines.exceptions import ConvergenceError

from perishable.facts.arrays import Floats

FAMILIES = {"Weibull": WeibullFitter, "exponential": ExponentialFitter, "log-normal": LogNormalFitter}

_MIN_CHANGE_COUNT = 10  # with fewer, lifelines returns invalid estimates without an error
_MAX_EPISODE_COUNT = 2_000
_MAX_TURNBULL_EPISODES, _TURNBULL_STEPS = 400, 24
_MAX_KIND_COUNT = 12
_MINUTE = 1 / 1440


@dataclass(frozen=True)
class KindLifetimes:
    """`observed` is the survival estimate at `days`, and `predicates` the fraction of episodes of each."""

    kind: int
    predicates: pd.Series[float]
    estimator: str
    days: Floats
    observed: Floats
    aic: dict[str, float]


def estimate_lifetimes(episodes: pd.DataFrame) -> list[KindLifetimes]:
    """Return the estimates for the kinds with the most changes in `episodes`."""
    changes = episodes[np.isfinite(episodes.upper)].kind.value_counts()
    kinds = sorted(changes[changes >= _MIN_CHANGE_COUNT].index[:_MAX_KIND_COUNT])
    with warnings.catch_warnings(action="ignore"):
        return [_estimate_kind(kind, episodes[episodes.kind == kind]) for kind in kinds]


def _estimate_kind(kind: int, episodes: pd.DataFrame) -> KindLifetimes:
    episodes = episodes.sample(min(len(episodes), _MAX_EPISODE_COUNT), random_state=0)
    lower, upper = episodes.lower.to_numpy(), episodes.upper.to_numpy().clip(_MINUTE)
    is_uncensored = np.isfinite(upper)
    longest = np.where(is_uncensored, upper, lower).max()
    days = np.geomspace(min(np.quantile(upper[is_uncensored], 0.03), longest / 10), longest, _TURNBULL_STEPS)
    is_exact = bool((episodes.lower == episodes.upper)[is_uncensored].all())
    if is_exact:
        curve = KaplanMeierFitter().fit(lower, is_uncensored).survival_function_at_times(days).to_numpy()
    else:
        curve = _estimate_turnbull(lower[:_MAX_TURNBULL_EPISODES], upper[:_MAX_TURNBULL_EPISODES], days)
    aic = {name: _compute_aic(family(), lower, upper, is_exact) for name, family in FAMILIES.items()}
    fractions = episodes.predicate.value_counts(normalize=True)
    return KindLifetimes(kind, fractions, "Kaplan-Meier" if is_exact else "Turnbull", days, curve, aic)


def _estimate_turnbull(lower: Floats, upper: Floats, days: Floats) -> Floats:
    """Return Turnbull's estimate. Bounds are widened to a grid, since it is cubic in their number."""
    grid = np.r_[0, days, np.inf]
    # lifelines includes both bounds, so the lower one is moved off the previous interval's end.
    grid_lower = grid[grid.searchsorted(lower, "right") - 1] * (1 + 1e-9)
    grid_upper = grid[grid.searchsorted(np.maximum(upper, grid_lower))]
    estimate = KaplanMeierFitter().fit_interval_censoring(grid_lower, grid_upper, tol=1e-3).survival_function_
    curve: Floats = estimate.min(axis=1).reindex(days * (1 + 1e-10), method="ffill").fillna(1.0).to_numpy()
    return curve


def _compute_aic(fitter: WeibullFitter, lower: Floats, upper: Floats, is_exact: bool) -> float:
    try:
        if is_exact:
            return float(fitter.fit(lower.clip(_MINUTE), np.isfinite(upper)).AIC_)
        return float(fitter.fit_interval_censoring(lower.clip(_MINUTE / 2), upper).AIC_)
    except ConvergenceError:
        return np.nan
