"""Changes to many subjects on one day count as one event."""

import numpy as np
import pandas as pd
import pytest

from perishable import Evidence, Freshness, Weibull
from perishable.curves import Schedule
from perishable.planted import planted_history

START = pd.Timestamp("2020-01-01", tz="UTC")
END = START + pd.Timedelta(days=1000)


def make_log(change_days):
    """Return a log with one subject per row of `change_days`."""
    rows = [
        (subject, "address", f"{subject} {day}", START + pd.Timedelta(days=day))
        for subject, days in enumerate(change_days)
        for day in (0, *sorted(days))
    ]
    return pd.DataFrame(rows, columns=["subject", "predicate", "value", "time"])


def test_bulk_events_widen_the_interval():
    def get_interval_ratio(change_days):
        row = Freshness.fit(make_log(change_days), END).summary().iloc[0]
        return row.half_life_high / row.half_life_low

    assert get_interval_ratio(np.random.default_rng(0).uniform(0, 1000, (200, 3))) < 1.4
    assert get_interval_ratio([[40, 700, 800]] * 200) > 2.5


def test_one_event_does_not_separate_the_subjects_it_hit_from_the_rest():
    log = make_log([[500]] * 100 + [[]] * 100)
    latest = log.groupby("subject").tail(1)
    forecast = Freshness.fit(log, END).forecast(latest, at=END + pd.Timedelta(days=500))
    assert np.ptp(forecast) < 0.1
    assert forecast.mean() == pytest.approx(
        0.875, abs=0.03
    )  # half of them, times 1/2 for time and repetition


def test_one_event_is_no_evidence_of_wear_out():
    log = make_log([[950]] * 100)
    birthdays = make_log([[]] * 100).assign(predicate="birthday")
    freshness = Freshness.fit(pd.concat([log, birthdays]), END)
    assert freshness.summary().kappa["address"] == pytest.approx(1, abs=0.05)
    assert freshness.forecast(birthdays, at=END + pd.Timedelta(days=5000)).min() > 0.9


def test_event_size_is_the_fraction_of_concepts_that_change_together():
    model = Freshness.fit(make_log([[100, 600]] * 50 + [[300, 900]] * 50), END).model
    assert model.profiles.event_size.item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("is_log", [False, True])
def test_independent_changes_form_no_events(is_log):
    history, _, end = planted_history(subjects=60, log=is_log)
    assert Freshness.fit(history, end if is_log else None).model.profiles.event_size.max() < 0.01


YEARLY_DAYS = [100, 465, 831, 1196, 1561]
YEARLY_END = START + pd.Timedelta(days=1600)


@pytest.fixture(scope="module")
def yearly_log():
    """Each of five yearly events changes about 80% of the subjects, and few change in between."""
    rng = np.random.default_rng(0)
    return make_log(
        [
            [*(day for day in YEARLY_DAYS if rng.random() < 0.8), *rng.uniform(0, 1600, rng.poisson(0.2))]
            for _ in range(100)
        ]
    )


@pytest.fixture(scope="module")
def yearly(yearly_log):
    return Freshness.fit(yearly_log, YEARLY_END)


def assess_new_fact(freshness, confirmed_day, day):
    fact = {"subject": "new", "predicate": "address", "value": "v"}
    return freshness.assess(
        fact | {"time": START + pd.Timedelta(days=confirmed_day)}, START + pd.Timedelta(days=day)
    )[0]


def test_validity_falls_at_the_next_scheduled_event(yearly, yearly_log):
    latest = yearly_log.groupby("subject").tail(1)
    before, after = (yearly.validity(latest, START + pd.Timedelta(days=day)).mean() for day in (1915, 1930))
    assert before > 0.65
    assert after < 0.4
    assert yearly.summary().period_days.item() == pytest.approx(365.25)


def test_interval_does_not_reach_across_a_scheduled_event(yearly):
    assert assess_new_fact(yearly, 1600, 1915).interval[0] > 0.5


def test_a_young_fact_is_stale_after_a_scheduled_event(yearly):
    assert assess_new_fact(yearly, 1910, 1930).status == "stale"
    assert assess_new_fact(yearly, 1940, 2140).status == "current"


def test_a_confirmation_on_the_day_of_an_expected_event_has_no_schedule(yearly):
    assert assess_new_fact(yearly, 1926, 1940).curve.schedule is None


def test_scheduled_curve_agrees_with_validity_and_survives_saving(yearly, tmp_path):
    evidence = assess_new_fact(yearly, 1700, 2000)
    assert evidence.curve.survival(300) == pytest.approx(evidence.validity)
    assert evidence.interval[0] < evidence.validity < evidence.interval[1]
    assert evidence.half_life.days == pytest.approx(1926 - 1700, abs=3)
    assert Evidence.from_json(evidence.to_json(), "").curve == evidence.curve
    yearly.save(tmp_path / "model")
    assert assess_new_fact(Freshness.load(tmp_path / "model"), 1700, 2000) == evidence


def test_refresh_plan_follows_the_schedule(yearly):
    before, after = (yearly.plan_refresh(100, START + pd.Timedelta(days=day)) for day in (1915, 1930))
    assert after.stale_probability.mean() > 2 * before.stale_probability.mean()


def test_irregular_events_form_no_schedule():
    freshness = Freshness.fit(make_log([[70, 290, 333, 810, 1400]] * 100), YEARLY_END)
    assert assess_new_fact(freshness, 1700, 1800).curve.schedule is None


@pytest.mark.parametrize("seed", range(20))
def test_days_until_inverts_a_scheduled_curve(seed):
    fraction, phase, shape, probability = np.random.default_rng(seed).uniform(0.05, 0.95, 4).tolist()
    curve = Weibull(400, 2 * shape, Schedule(365 * fraction, 1 / 365, phase))
    days = curve.days_until(probability)
    assert curve.survival(days * 1.000001) < probability < curve.survival(days * 0.999999)
