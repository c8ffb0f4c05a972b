"""Backtesting: fit on the history before a split, and score the forecasts against what followed."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from perishable.embedders import Embedder
from perishable.errors import InputError, PerishableWarning
from perishable.evidence.revisions import assign_revision_concepts, find_document_rows, read_revisions
from perishable.evidence.settings import parse_saved_options
from perishable.facts.arrays import Bools, Floats
from perishable.facts.schema import FactsLike
from perishable.facts.table import FactTable
from perishable.facts.timeline import Timeline
from perishable.freshness import Freshness
from perishable.history.files import is_document_directory
from perishable.inference.documents import backtest_passages
from perishable.inference.probes import Probes, build_probes, forecast_baselines
from perishable.inference.training import parse_log_end

TRAINING_FRACTION = 0.7
THRESHOLDS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
# 0 is no candidate, because it would pass superseded facts.
CANDIDATE_THRESHOLDS = [*(percent / 100 for percent in range(1, 100)), 0.995, 0.999]

type Result = tuple[Probes, dict[str, Floats], Floats]
"""Probes, the forecasts of each method, and the model's validities."""


@dataclass(frozen=True, repr=False)
class Backtest:
    """The performance after `split` of a model that was fitted on the history up to it.

    Attributes:
        probes: The number of questions "is this value still the same?" that were scored.
        scores: For each method, the Brier score, the calibration error, and the stale fraction among the
            half of the probes with the highest forecasts. Lower is better.
        calibration: For ten bins of equal size, the mean forecast and the observed fraction of equal values.
        thresholds: For each validity threshold, the fraction of probes that is abstained from, and the
            stale fraction of the rest.
    """

    split: datetime
    probes: int
    scores: pd.DataFrame
    calibration: pd.DataFrame
    thresholds: pd.DataFrame
    _probes: Probes
    _validity: Floats

    def select_threshold(self, max_stale_rate: float = 0.05, confidence: float = 0.9) -> float:
        """Return the lowest validity threshold whose stale-answer rate is within `max_stale_rate`.

        The rate is the fraction of stale values among the probes that pass. Its one-sided upper confidence
        bound must meet the target. The bound counts the probes of one subject as one cluster, and so the
        changes of one day in a change log. It assumes that later data resembles the backtest period.

        Args:
            max_stale_rate: The target, in (0, 1).
            confidence: The confidence level of the bound, in (0, 1).

        Raises:
            InputError: No threshold meets the target. The message gives the lowest attainable target.
        """
        for name, value in {"max_stale_rate": max_stale_rate, "confidence": confidence}.items():
            if not (isinstance(value, Real) and 0 < value < 1):
                raise InputError(f"{name} must be a number in (0, 1), got {value!r:.80}.", name)
        probes, (subjects, subject_ids) = self._probes, pd.factorize(self._probes.subject)
        table = pd.DataFrame({"subject": subjects, "stale": ~probes.is_same, "day": probes.change_day})
        bounds = []
        for threshold in CANDIDATE_THRESHOLDS:
            bounds.append(_compute_upper_bound(table[self._validity >= threshold], confidence))
            if bounds[-1] <= max_stale_rate:
                return threshold
        raise InputError(
            f"No threshold meets max_stale_rate={max_stale_rate:g} with {confidence:.0%} confidence. The "
            f"lowest attainable target is {np.ceil(min(bounds) * 1000) / 1000:g}, from {len(probes):,} "
            f"probes of {len(subject_ids):,} subjects. Raise the target, or add subjects or history.",
            "max_stale_rate",
        )

    def __repr__(self) -> str:
        heading = f"Fitted up to {self.split:%Y-%m-%d}, and scored on {self.probes:,} later probes."
        return "\n\n".join([heading, self.scores.round(4).to_string(), self.thresholds.round(3).to_string()])


def backtest(
    history: FactsLike | Freshness,
    complete_until: Any = None,
    *,
    split: Any = None,
    prior: Freshness | None = None,
    embedder: Embedder | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Backtest:
    """Fit on the history up to `split`, and score the later forecasts beside two exponential baselines.

    Args:
        history: As for `Freshness.fit`, or a `Freshness`, whose history and settings are used.
        complete_until: As for `Freshness.fit`. Later rows are ignored.
        split: The end of the training period. By default, 70% of the rows precede it.
        prior: A model fitted on other data, to start from.
        embedder: As for `Freshness.fit`.
        progress: Called with the name of each stage.
        options: The options of the `Freshness` constructor.

    Raises:
        InputError: There is nothing to fit before `split`, or nothing to score after it.
    """
    source = _load_source(history, options)
    facts, time_parser = source.history.read_all(), source.schema.time_parser
    log_end = source.complete_until if complete_until is None else parse_log_end(source, complete_until)
    is_declared = log_end is not None
    if log_end is not None:
        # Outside the log's coverage, the absence of a row is no evidence that a value persisted.
        is_covered = facts.get_numbers("time") <= log_end
        if complete_until is None and source.logged is not None:
            is_covered &= np.isin(facts.get_ids("concept"), source.logged)
        facts = facts.take(is_covered)
    if not len(facts):
        raise InputError("The history has no rows to test on.")
    times = facts.get_numbers("time")
    cutoff = float(np.quantile(times, TRAINING_FRACTION))
    if cutoff == times.max():  # the last import or commit holds too many of the rows
        cutoff = float(np.quantile(np.unique(times), TRAINING_FRACTION))
    if split is not None:
        cutoff = time_parser.parse_instant(split, "split")
    split, end = time_parser.to_local(cutoff), times.max() if log_end is None else log_end
    if not times.min() <= cutoff < end:
        raise InputError(f"The history has no rows on one side of {split:%Y-%m-%d}. Choose another split.")

    is_keyed, results = facts.get_ids("predicate") != 0, []
    if is_keyed[times <= cutoff].any():
        embedder = embedder or (source.model.embedder if source.model else None)
        fit_options = {"prior": prior, "embedder": embedder, "progress": progress}
        results.append(_backtest_facts(source, facts.take(is_keyed), cutoff, end, is_declared, fit_options))
    if len(document_rows := find_document_rows(facts)):
        revisions = read_revisions(facts.take(document_rows), source.schema.document)
        try:
            test, forecasts = backtest_passages(revisions, cutoff, end, is_log=is_declared, prior=prior)
            results.append((test, forecasts, forecasts["perishable"]))
        except InputError as error:
            if not results:
                raise
            warnings.warn(f"Only the keyed facts are scored. {error}", PerishableWarning, stacklevel=2)
    if not any(len(test) for test, *_ in results):
        raise InputError(f"No fact is observed again after {split:%Y-%m-%d}. Choose an earlier split.")
    return _score_results(split, results)


def _backtest_facts(
    source: Freshness, facts: FactTable, cutoff: float, end: float, is_declared: bool, options: dict[str, Any]
) -> Result:
    """Fit the keyed `facts` up to `cutoff` with the `options` of `refit`, and forecast the later ones."""
    times, fitted = facts.get_numbers("time"), Freshness(**parse_saved_options(source.settings.to_json()))
    fitted.complete_until = cutoff if is_declared else None
    fitted.history.add(facts.take(times <= cutoff))
    fitted.refit(**options)
    model = fitted.get_fitted_model()
    if is_log := model.log_end is not None:
        fitted.complete_until = cutoff
    # Later rows update the covariates, as in service; `known_until` hides each probe's own future.
    fitted.history.add(facts.take(times > cutoff))
    timeline = Timeline(facts, model.rules)
    rows, test = build_probes(timeline, cutoff, end, is_log)
    _, training = build_probes(timeline, (times.min() + cutoff) / 2 if is_log else -math.inf, cutoff, is_log)
    probed_facts, baselines = facts.take(timeline.order[rows]), forecast_baselines(training, test)
    assessment = fitted.assess_table(probed_facts, test.end, math.nan, known_until=test.start)
    return test, {"perishable": assessment.forecast, **baselines}, assessment.validity


def _load_source(history: FactsLike | Freshness, options: dict[str, Any]) -> Freshness:
    if is_document_directory(history):
        return Freshness.fit(history, **options)
    if not isinstance(history, Freshness):
        source = Freshness(**options)
        rows = source.schema.to_rows(history)
        source.insert_observations(assign_revision_concepts(source.schema.parse_history(rows)), rows)
        return source
    if options:
        raise InputError(f"A Freshness has its own settings. Set {min(options)} there, or pass rows.")
    if history.inference.method == "ranking":
        raise InputError("After method='ranking', validities are not forecasts. Test a fit by method='map'.")
    return history


def _score_results(split: datetime, results: list[Result]) -> Backtest:
    """Score the probes of all `results` together, under the method names of the first."""
    tests, forecasts, validities = zip(*results, strict=True)
    probes, validity = Probes.join(tests), np.concatenate(validities)
    is_same, scores, calibrations = probes.is_same, {}, {}
    by_method = np.hstack([list(part.values()) for part in forecasts])
    for method, forecast in zip(forecasts[0], by_method, strict=True):
        order = np.lexsort((np.random.default_rng(0).random(len(forecast)), -forecast))
        calibrations[method] = bins = _compute_calibration(forecast[order[::-1]], is_same[order[::-1]])
        scores[method] = {
            "brier": np.mean((forecast - is_same) ** 2),
            "calibration_error": np.average((bins.forecast - bins.observed).abs(), weights=bins.probes),
            "stale_in_best_half": 1 - is_same[order[: max(len(order) // 2, 1)]].mean(),
        }
    answers = [pd.Series(is_same[validity >= threshold]) for threshold in THRESHOLDS]
    rates = [(1 - len(answered) / len(probes), 1 - answered.mean()) for answered in answers]
    thresholds = pd.DataFrame(rates, pd.Index(THRESHOLDS, name="threshold"), ["abstained", "stale_answers"])
    score_table = pd.DataFrame(scores).T.rename_axis("method")
    return Backtest(split, len(probes), score_table, calibrations["perishable"], thresholds, probes, validity)


def _compute_calibration(sorted_forecast: Floats, is_same: Bools) -> pd.DataFrame:
    bins = np.array_split(np.column_stack([sorted_forecast, is_same]), min(10, len(is_same)))
    means = [(*rows.mean(axis=0), len(rows)) for rows in bins]
    return pd.DataFrame(means, columns=["forecast", "observed", "probes"])


def _compute_upper_bound(answers: pd.DataFrame, confidence: float) -> float:
    """Return a one-sided bound on the stale rate, with the variance clustered by subject and by change day.

    One entirely stale pseudo-subject of mean size is added, so that n subjects without a stale answer
    give about the exact binomial bound, 2.3 / n at 90% confidence.
    """
    sizes, stale_counts = np.bincount(answers.subject), np.bincount(answers.subject, answers.stale)
    if np.count_nonzero(sizes) < 2:
        return 1.0
    mean_size, effective_count = sizes.sum() / np.count_nonzero(sizes), sizes.sum() ** 2 / (sizes @ sizes)
    sizes, stale_counts = np.append(sizes, mean_size), np.append(stale_counts, mean_size)
    rate = stale_counts.sum() / sizes.sum()
    cells = answers[answers.day.notna()].groupby(["day", "subject"]).size()
    day_covariance = (cells.groupby("day").sum() ** 2).sum() - (cells**2).sum()
    variance = ((stale_counts - rate * sizes) ** 2).sum() * (1 + 1 / effective_count) + day_covariance
    margin = special.stdtrit(effective_count, confidence) * np.sqrt(variance) / sizes.sum()
    return float(min(rate + margin, 1))
