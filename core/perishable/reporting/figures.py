"""The report's figures, as data URIs. Users' names appear only in the tables, where they are escaped."""

import base64
import io
import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from perishable.backtesting import Backtest
from perishable.reporting.families import KindLifetimes
from perishable.survival import ShelfLifeModel

_AXES, _VELOCITY = ("velocity", "volatility"), "velocity (observations per day)"
_MAX_LEGEND_ENTRIES = 20


def plot_velocity_volatility(model: ShelfLifeModel, summary: pd.DataFrame) -> str | None:
    """Plot the predicates by velocity and volatility, beside the fitted surface of tau."""
    observed = summary[(summary.velocity > 0) & summary.tau_days.notna()]
    if observed.empty:
        return None
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    for kind, members in observed.groupby("kind"):
        left.scatter(*_AXES, data=members, s=22, alpha=0.75, color=_get_color(kind), label=f"kind {kind}")
    if observed.kind.nunique() <= _MAX_LEGEND_ENTRIES:
        left.legend(fontsize="x-small", ncols=2)
    velocity = np.geomspace(observed.velocity.min() / 1.5, observed.velocity.max() * 1.5, 80)
    volatility = np.linspace(-0.02, max(observed.volatility.max() * 1.05, 0.1), 80)
    scale = LogNorm(observed.tau_days.min() / 1.5, observed.tau_days.max() * 1.5)
    surface = right.pcolormesh(velocity, volatility, model.surface(velocity, volatility), norm=scale)
    right.scatter(*_AXES, data=observed, c="tau_days", norm=scale, s=22, edgecolors="white", linewidths=0.5)
    figure.colorbar(surface, label="τ (days)")
    left.set(xscale="log", xlabel=_VELOCITY, ylabel="volatility", title="Predicates by kind")
    left.xaxis.set_minor_formatter("")  # on a narrow range, their labels would overlap
    right.set(xlabel=_VELOCITY, title="The surface, and each predicate's own τ")
    return _to_data_uri(figure)


def plot_survival(kinds: list[KindLifetimes], summary: pd.DataFrame) -> str | None:
    """Plot each kind's mean fitted curve against its nonparametric estimate."""
    if not kinds:
        return None
    columns = min(len(kinds), 3)
    rows = math.ceil(len(kinds) / columns)
    figure = Figure((3.3 * columns, 2.7 * rows), layout="constrained")
    for position, lifetimes in enumerate(kinds, 1):
        members, days, kind = summary.loc[lifetimes.predicates.index], lifetimes.days, lifetimes.kind
        curves = np.exp(-((days[:, None] / members.tau_days.to_numpy()) ** members.kappa.to_numpy()))
        axes = figure.add_subplot(rows, columns, position)
        axes.plot(days, lifetimes.observed, ".", color="black", label=lifetimes.estimator)
        axes.plot(days, curves @ lifetimes.predicates.to_numpy(), color=_get_color(kind), label="model")
        axes.set(xscale="log", ylim=(-0.03, 1.03), xlabel="days", ylabel="unchanged", title=f"kind {kind}")
        axes.legend(fontsize="small", loc="lower left")
    return _to_data_uri(figure)


def plot_calibration(result: Backtest) -> str:
    """Plot the reliability diagram, and stale answers against abstentions."""
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([0, 1], [0, 1], color="grey", linestyle=":")
    left.plot(result.calibration.forecast, result.calibration.observed, marker="o")
    left.set(xlabel="forecast", ylabel="fraction unchanged", title="Calibration")
    points = result.thresholds.dropna().drop_duplicates()
    right.plot(points.abstained, points.stale_answers, marker="o")
    for threshold, *point in points.itertuples():
        right.annotate(str(threshold), tuple(point), (4, 4), textcoords="offset points")
    right.set(xlabel="fraction abstained", ylabel="stale fraction of answers", title="Thresholds")
    right.set_ylim(bottom=0)
    return _to_data_uri(figure)


def _get_color(kind: Any) -> Any:
    """Return the color of `kind`: the ten saturated colors first, then their light variants."""
    return colormaps["tab20"](2 * kind % 20 + kind // 10 % 2)


def _to_data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
