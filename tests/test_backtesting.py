"""The backtest and the report."""

import re

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness, InputError, PerishableWarning, SetupError, backtest, report
from perishable.reporting.families import estimate_lifetimes
from perishable.survival.methods import Inference

START = pd.Timestamp("2020-01-01", tz="UTC")


def simulate_panel(durations, seed=0):
    """Return observations about ten days apart, given each predicate's mean duration in days."""
    rng, frames = np.random.default_rng(seed), []
    for predicate, duration in durations.items():
        for subject in range(30):
            gaps = rng.exponential(10, 80)
            values = np.char.add("v", (rng.exponential(duration, 80) < gaps).cumsum().astype(str))
            times = START + pd.to_timedelta(gaps.cumsum(), "D")
            frames.append(
                pd.DataFrame(
                    {"subject": f"s{subject}", "predicate": predicate, "value": values, "time": times}
                )
            )
    return pd.concat(frames, ignore_index=True)


HISTORY = simulate_panel({"fast": 15, "<b>slow</b>": 600})


def test_model_is_calibrated_and_beats_one_rate():
    result = backtest(HISTORY)
    brier = result.scores.brier
    assert brier["perishable"] < 1.05 * brier["one rate per predicate"] < 0.7 * brier["one rate"]
    assert result.scores.calibration_error["perishable"] < 0.04
    assert result.thresholds.abstained.is_monotonic_increasing
    assert result.thresholds.stale_answers[0.9] < 0.1 < result.thresholds.stale_answers[0.0]


def test_forecast_does_not_use_the_probed_observation():
    coin = np.random.default_rng(1).choice(["heads", "tails"], len(HISTORY))
    assert backtest(HISTORY.assign(value=coin)).scores.brier["perishable"] > 0.24


@pytest.mark.parametrize("complete_until", [None, "2022-01-01"])
def test_log_probes_include_unchanged_values(complete_until):
    log = HISTORY[HISTORY.time < "2022-01-01"].drop_duplicates(["subject", "predicate", "value"])
    result = backtest(log, complete_until)
    assert result.probes == 60 * 5
    assert 0.3 < result.thresholds.stale_answers[0.0] < 0.7
    assert result.scores.brier["perishable"] < 0.7 * result.scores.brier["one rate"]


def test_rows_after_the_log_end_are_ignored():
    log = HISTORY.drop_duplicates(["subject", "predicate", "value"])
    full, truncated = (backtest(rows, "2020-12-01") for rows in (log, log[log.time < "2020-12-01"]))
    pd.testing.assert_frame_equal(full.scores, truncated.scores)


def test_concepts_outside_the_log_are_not_probed():
    log = HISTORY[HISTORY.time < "2022-01-01"].drop_duplicates(["subject", "predicate", "value"])
    freshness = Freshness.fit(log, "2022-01-01")
    freshness.observe({"subject": "new", "predicate": "fast", "value": "v0", "time": "2020-06-01"})
    assert backtest(freshness).probes == 60 * 5


def test_unsupported_options_are_rejected():
    freshness = Freshness.fit(HISTORY)
    with pytest.raises(InputError, match="Set multi_valued there"):
        backtest(freshness, multi_valued="fast")
    freshness.inference = Inference("ranking")
    with pytest.raises(InputError, match="not forecasts"):
        backtest(freshness)


@pytest.mark.parametrize("split", ["2019-01-01", "2040-01-01"])
def test_split_outside_the_history_is_rejected(split):
    with pytest.raises(InputError, match="another split"):
        backtest(HISTORY, split=split)


def test_report_is_self_contained_and_escapes_text(tmp_path):
    page = report(Freshness.fit(HISTORY), tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == page
    assert [source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/png;"] * 3
    assert "&lt;b&gt;slow" in page
    assert "<b>" not in page


@pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
def test_single_row_gives_a_report():
    assert "No backtest is possible" in report(Freshness.fit(HISTORY.head(1)))
    with pytest.raises(SetupError, match=r"Freshness\.fit"):
        report(Freshness())


def test_turnbull_estimate_matches_known_durations():
    durations = np.random.default_rng(0).exponential(10, 400)
    episodes = pd.DataFrame(
        {"kind": 0, "predicate": "p", "lower": np.floor(durations), "upper": np.floor(durations) + 1}
    )
    (kind,) = estimate_lifetimes(episodes)
    assert kind.estimator == "Turnbull"
    assert kind.observed == pytest.approx(np.exp(-kind.days / 10), abs=0.1)
    assert min(kind.aic, key=kind.aic.get) != "log-normal"


def make_revisions(days):
    """Return revisions of five documents, each of which is rewritten on each of `days`."""
    return [
        {
            "source": f"docs/{index}.md",
            "text": f"Page {index} says {day}.",
            "time": START + pd.Timedelta(days=day),
        }
        for index in range(5)
        for day in days
    ]


def test_documents_and_keyed_facts_are_scored_together():
    facts, revisions = simulate_panel({"state": 60}).to_dict("records"), make_revisions(range(0, 900, 100))
    split = START + pd.Timedelta(days=500)
    counts = [backtest(rows, split=split).probes for rows in (facts, revisions, facts + revisions)]
    assert counts[2] == counts[0] + counts[1]


def test_documents_that_begin_after_the_split_give_a_warning():
    rows = simulate_panel({"state": 60}).to_dict("records") + make_revisions([600, 700])
    with pytest.warns(PerishableWarning, match="Only the keyed facts"):
        assert backtest(rows, split=START + pd.Timedelta(days=500)).probes


def test_default_split_precedes_a_last_revision_with_most_rows():
    added = [row | {"source": f"new/{index}.md"} for index, row in enumerate(make_revisions([400] * 6))]
    assert backtest(make_revisions(range(0, 500, 100)) + added).split < START + pd.Timedelta(days=400)
