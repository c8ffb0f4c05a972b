"""Which predicates have evidence of a rate, and the pooled rate of the others."""

from datetime import UTC, datetime, timedelta

import pytest

from perishable import Freshness

pytestmark = pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
NOW = datetime(2026, 9, 1, tzinfo=UTC)


def make_fact(subject, predicate, value, days_ago):
    return {"subject": subject, "predicate": predicate, "value": value, "time": NOW - timedelta(days_ago)}


BIRTHDAYS = [make_fact(s, "birthday", f"day {s}", 2000 - 365 * i) for s in range(10) for i in range(5)]
OFFICES = [make_fact(s, "office", f"R{(i + s) // 4}", 3000 - 365 * i) for s in range(10) for i in range(8)]
CEOS = [make_fact(s, "ceo", f"c{i}", 5000 - 1800 * i - 30 * s) for s in range(8) for i in range(3)]


@pytest.mark.parametrize("others", [BIRTHDAYS, OFFICES, CEOS], ids=["unchanged", "samples", "log"])
@pytest.mark.parametrize("row_count", [0, 1, 2])
def test_rare_predicate_takes_the_default_or_an_uncertain_pooled_rate(others, row_count):
    history = others + [make_fact("Vela", "price", 3, 500 + day) for day in range(row_count)]
    price = make_fact("Vela", "price", 3, 500)
    (by_default,) = Freshness.fit(history, default_half_life=timedelta(7)).assess(price, NOW)
    assert (by_default.basis, round(by_default.half_life / timedelta(1))) == ("hand-set", 7)
    freshness = Freshness.fit(history)
    for subject in ("Vela", 1):
        (pooled,) = freshness.assess(price | {"subject": subject}, NOW)
        assert (pooled.basis, pooled.status, pooled.uncertain) == ("learned", "stale", True)
    assert freshness.summary().query("not known").half_life_days.between(30, 300).sum() == min(row_count, 1)


def test_short_exposure_bounds_the_half_life():
    prices = [make_fact("Vela", "price", 3, 500 + day) for day in range(5)]
    freshness = Freshness.fit(BIRTHDAYS + prices)
    assert freshness.assess(prices[0], NOW)[0].half_life.days <= 40
    assert freshness.summary().half_life_days["price"] <= 40


def test_single_snapshot_leaves_facts_unrated():
    snapshot = [make_fact(s, predicate, s, 900) for s in range(30) for predicate in ("price", "birthday")]
    freshness = Freshness.fit(snapshot)
    assert {
        evidence.status for evidence in freshness.assess([*snapshot, make_fact(1, "new", 1, 9)], NOW)
    } == {"unrated"}
    assert not freshness.summary().known.any()
    assert freshness.summary().half_life_high.isna().all()


def test_prior_makes_a_rare_predicate_known():
    freshness = Freshness.fit(OFFICES[:1], prior=Freshness.fit(OFFICES), default_half_life=timedelta(7))
    assert freshness.assess(OFFICES[0], NOW)[0].half_life.days > 500


def make_prices(days, count, run_length):
    return [
        make_fact(s, "price", 10 + i // run_length, days * (count - i))
        for s in range(8)
        for i in range(count)
    ]


@pytest.mark.parametrize(
    ("log", "samples", "days"),
    [
        (CEOS, make_prices(14, 28, 3), 1800),
        (CEOS, make_prices(10, 500, 3), 1800),
        (make_prices(30, 23, 1), BIRTHDAYS, 30),
    ],
    ids=["beside samples", "on the days of frequent samples", "beside repeats"],
)
def test_logged_predicate_is_detected_in_panel_data(log, samples, days):
    freshness = Freshness.fit(log + samples)
    assert freshness.summary().half_life_days[log[0]["predicate"]] == pytest.approx(days, rel=0.15)
    (evidence,) = freshness.assess(log[0] | {"subject": "new"}, NOW)
    assert evidence.half_life.days == pytest.approx(days, rel=0.4)
    assert freshness.summary().kappa.max() < 100  # however regular the changes
    assert freshness.model.log_end is None
    assert Freshness.fit(log).model.log_end is not None


def test_panel_predicate_without_repeats_is_shorter_lived_than_the_gap():
    pulses = [make_fact(s, "mood", f"m{i}", 2000 - 365 * i) for s in range(10) for i in range(5)]
    assert Freshness.fit(BIRTHDAYS + pulses).summary().half_life_days["mood"] < 365 / 2
