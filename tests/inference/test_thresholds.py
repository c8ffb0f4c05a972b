"""Selection of a threshold from a target stale-answer rate."""

import numpy as np
import pytest

from perishable import InputError, backtest
from perishable.backtesting import Backtest
from perishable.inference.probes import Probes
from perishable.planted import planted_history


def make_probes(subjects, is_same, change_day=np.nan):
    zeros = np.zeros(len(subjects))
    return Probes(zeros, subjects, zeros, zeros, is_same, np.where(is_same, np.nan, change_day))


def select_threshold(probes, validity, *arguments):
    return Backtest(None, len(probes), None, None, None, probes, validity).select_threshold(*arguments)


def is_target_met(probes, max_stale_rate):
    try:
        return select_threshold(probes, np.ones(len(probes)), max_stale_rate, 0.9) > 0
    except InputError:
        return False


def test_target_holds_in_nine_of_ten_samples_with_duplicated_probes():
    rng, true_rates = np.random.default_rng(0), []
    for _ in range(40):
        validity = rng.random(1500)
        probes = make_probes(np.arange(1500).repeat(4), (rng.random(1500) < validity).repeat(4))
        true_rates.append((1 - select_threshold(probes, validity.repeat(4), 0.2, 0.9)) / 2)
    assert np.mean(np.array(true_rates) <= 0.2) >= 0.85
    assert np.mean(true_rates) > 0.16


@pytest.mark.parametrize(("subject_count", "expected"), [(1, False), (40, False), (50, True)])
def test_subjects_without_stale_answers_give_the_binomial_bound(subject_count, expected):
    """The exact bound, 1 - 0.1 ** (1 / n), falls below 0.05 at n = 45."""
    subjects = np.arange(subject_count).repeat(100)
    assert is_target_met(make_probes(subjects, np.ones(len(subjects), bool)), 0.05) == expected


def test_changes_on_one_day_count_as_one_event():
    subjects = np.arange(2000)
    assert is_target_met(make_probes(subjects, subjects >= 60, change_day=subjects), 0.05)
    assert not is_target_met(make_probes(subjects, subjects >= 60, change_day=7), 0.05)


@pytest.fixture(scope="module")
def result():
    return backtest(planted_history(subjects=60, days=500).history)


def test_stricter_targets_select_higher_thresholds(result):
    thresholds = [result.select_threshold(max_stale_rate=rate) for rate in (0.9, 0.2, 0.1)]
    assert 0 < thresholds[0] < thresholds[1] < thresholds[2] <= result.select_threshold(0.1, confidence=0.99)
    assert result.thresholds.stale_answers[thresholds[2] :].max() < 0.1


def test_unattainable_target_reports_the_lowest_attainable_one(result):
    with pytest.raises(InputError, match=r"No threshold meets.* 60 subjects") as caught:
        result.select_threshold(0.001)
    assert result.select_threshold(float(str(caught.value).split("target is ")[1].split(",")[0])) > 0.5


@pytest.mark.parametrize("rate", [0, 5, -0.1, np.nan, "5%", None])
def test_invalid_target_is_rejected(result, rate):
    with pytest.raises(InputError, match=r"max_stale_rate must be a number in \(0, 1\)"):
        result.select_threshold(rate)
