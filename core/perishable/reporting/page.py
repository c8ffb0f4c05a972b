"""Assembles the HTML report."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from perishable.backtesting import backtest
from perishable.documents import Audit
from perishable.errors import InputError
from perishable.evidence.summaries import format_table
from perishable.freshness import Freshness
from perishable.history.archive import open_atomic
from perishable.reporting import figures
from perishable.reporting.families import FAMILIES, estimate_lifetimes
from perishable.survival import ShelfLifeModel

_MAX_ROW_COUNT, _MAX_STALE_COUNT, _EXAMPLE_COUNT = 200, 25, 4
_SUMMARY_COLUMNS = "^(kind|half_life.*|too_wide|kappa|rows|changes)$"


def report(
    freshness: Freshness | None,
    path: str | os.PathLike[str] | None = None,
    *,
    audit: Audit | None = None,
    progress: Callable[[str], None] | None = None,
) -> str:
    """Return a self-contained HTML page on a fitted model, an audit of documents, or both.

    Args:
        freshness: A fitted `Freshness`, or None for a page with only the audit.
        path: If given, the page is also written there, atomically.
        audit: The result of `audit`.
        progress: Called with the name of each stage.

    Raises:
        SetupError: If `freshness` is not fitted, and there is no audit.
    """
    progress = progress or (lambda _: None)
    variables: dict[str, Any] = {"audit": audit, "max_row_count": _MAX_ROW_COUNT}
    if audit:
        outdated = audit.to_frame().query("status != 'current'")
        variables |= {"outdated": format_table(outdated.head(_MAX_ROW_COUNT))}
    if freshness and (freshness.model or not (audit or freshness.passage_model.effects)):
        progress("Comparing families of curves")
        variables |= _describe_model(freshness.get_fitted_model())
    if freshness:
        progress("Backtesting")
        variables |= _describe_backtest(freshness) | _describe_history(freshness)
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
    page = template.render(variables)
    if path is not None:
        with open_atomic(Path(path)) as file:
            file.write(page.encode(errors="replace"))
    return page


def _describe_model(model: ShelfLifeModel) -> dict[str, Any]:
    summary, lifetimes = model.summary(), estimate_lifetimes(model.spells())
    index = pd.Index([item.kind for item in lifetimes], name="kind")
    aic = pd.DataFrame([item.aic for item in lifetimes], index, list(FAMILIES))
    by_kind = summary.sort_values("rows", ascending=False).reset_index().groupby("kind")
    kinds = by_kind.agg(
        predicates=("predicate", "size"),
        half_life_days=("half_life_days", "median"),
        kappa=("kappa", "median"),
        examples=("predicate", lambda names: ", ".join(names.iloc[:_EXAMPLE_COUNT])),
    )
    return {
        "row_count": int(summary.rows.sum()),
        "is_log": model.log_end is not None,
        "kinds": format_table(kinds.sort_values("half_life_days").reset_index()),
        "plane": figures.plot_velocity_volatility(model, summary),
        "survival": figures.plot_survival(lifetimes, summary),
        "aic": format_table(aic.sub(aic.min(axis=1), axis=0).astype(float).round(1).reset_index()),
    }


def _describe_backtest(freshness: Freshness) -> dict[str, Any]:
    try:
        result = backtest(freshness)
    except InputError as error:
        return {"backtest_error": str(error)}
    scores = format_table(result.scores.reset_index())
    return {"backtest": result, "scores": scores, "calibration": figures.plot_calibration(result)}


def _describe_history(freshness: Freshness) -> dict[str, Any]:
    stale, summary = freshness.stale(), freshness.summary()
    if "rows" in summary:
        summary = summary.sort_values("rows", ascending=False, na_position="first")
    largest = summary.head(_MAX_ROW_COUNT).sort_values("half_life_days").filter(regex=_SUMMARY_COLUMNS)
    return {
        "today": freshness.schema.time_parser.to_local(freshness.get_now()).date(),
        "stale_count": len(stale),
        "stale": format_table(stale.head(_MAX_STALE_COUNT).dropna(axis=1, how="all")),
        "predicate_count": len(summary),
        "predicates": format_table(largest.reset_index()),
    }
