"""Validity and status."""

import copy
import math
import pickle
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from perishable import (
    Evidence,
    Exponential,
    Freshness,
    InputError,
    Linear,
    PerishableWarning,
    PowerLaw,
    TimeToLive,
    Weibull,
)

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
TEN_DAYS = timedelta(days=10)


def make_freshness(**settings):
    return Freshness(**{"default_half_life": TEN_DAYS, "clock": lambda: TODAY} | settings)


def make_fact(value, days_ago, **fields):
    return {
        "subject": "Vela",
        "predicate": "price",
        "value": value,
        "time": TODAY - timedelta(days_ago),
        **fields,
    }


def get_statuses(facts, at=None, **settings):
    return [item.status for item in make_freshness(**settings).assess(facts, at)]


def compute_reference_validity(fact, known, at):
    """Return the validity by a direct evaluation of the rules, without arrays."""
    if fact["time"] > at:
        return 0
    observations = [item for item in known if item["subject"] == fact["subject"] and item["time"] <= at]
    confirmed = max(item["time"] for item in observations if item["value"] == fact["value"])
    return (
        0 if any(item["time"] > confirmed for item in observations) else 0.5 ** ((at - confirmed) / TEN_DAYS)
    )


@pytest.mark.parametrize("seed", range(40))
def test_validity_matches_the_reference_for_any_order_and_input_type(seed):
    rng = random.Random(seed)
    history, queried = (
        [make_fact(rng.randrange(3), rng.randrange(2, 20), subject=rng.choice("abc")) for _ in range(12)]
        for _ in range(2)
    )
    times = [TODAY - timedelta(rng.randrange(1, 20)) for _ in queried]
    freshness = make_freshness()
    for item in rng.sample(history * 2, 24):
        freshness.observe(item)
    expected = [
        compute_reference_validity(fact, history + queried, at)
        for fact, at in zip(queried, times, strict=True)
    ]
    assert freshness.validity(queried, times) == pytest.approx(expected)
    assert freshness.validity(pd.DataFrame(queried), pd.Series(times)) == pytest.approx(expected)
    assert [item.validity for item in freshness.assess(queried, times)] == pytest.approx(expected)
    assert len(freshness.history.read_all()) == len({tuple(item.values()) for item in history})


def test_clock_skew_applies_only_to_the_present():
    (evidence,) = make_freshness().assess([make_fact(1, -0.5)])
    assert (evidence.status, evidence.age, evidence.validity) == ("current", timedelta(0), 1)
    assert get_statuses([make_fact(1, -2)]) == ["future"]
    assert get_statuses([make_fact(1, 4.5)], at=TODAY - timedelta(5)) == ["future"]


@pytest.mark.parametrize("days", range(1, 60, 7))
def test_a_fact_exactly_one_half_life_old_passes(days):
    assert get_statuses([make_fact(1, days)], default_half_life=timedelta(days)) == ["current"]


def test_until_expires_a_fact_if_only_the_history_states_it():
    assert get_statuses([make_fact(1, 2, until="2026-08-31")]) == ["expired"]
    assert get_statuses([make_fact(1, 2, until="2026")]) == ["current"]
    freshness = make_freshness()
    freshness.observe(make_fact(1, 2, until="2026-08-31"))
    assert freshness.assess([make_fact(1, 2)])[0].status == "expired"


def test_a_bare_year_and_a_date_within_it_are_unordered():
    year = make_fact("a", 0) | {"time": "2026"}
    assert "superseded" not in get_statuses([year, make_fact("b", 3)])
    assert get_statuses([year, make_fact("b", 400)])[1] == "superseded"


def test_drift_counts_against_the_tolerance():
    series = [make_fact(value, 4 - index) for index, value in enumerate([120, 121, 122, 123])]
    assert get_statuses(series[:3], tolerances={"price": 2})[0] == "current"
    assert get_statuses(series, tolerances={"price": 2}) == ["superseded"] * 3 + ["current"]


def test_a_much_less_reliable_source_neither_supersedes_nor_confirms():
    assert make_freshness().validity([make_fact(1, 10), make_fact(2, 0, reliability=0.3)]) == pytest.approx(
        [0.5, 0.3]
    )
    assert make_freshness().validity([make_fact(1, 10), make_fact(1, 0, reliability=0.3)]) == pytest.approx(
        [0.5, 0.3]
    )
    assert get_statuses([make_fact(1, 10), make_fact(2, 0, reliability=0.8)])[0] == "superseded"


def test_a_chunk_without_a_value_is_confirmed_by_the_value_observed_at_its_time():
    freshness = make_freshness()
    freshness.observe([make_fact(12, 30), make_fact(12, 1)])
    assert freshness.assess([make_fact(None, 30, text="Vela costs 12 euros.")])[0].age == timedelta(1)


def test_complete_until_confirms_only_logged_values():
    log = [make_fact(number, 400 - 30 * number, subject=subject) for subject in "abc" for number in range(6)]
    freshness = Freshness.fit(log, complete_until=TODAY - timedelta(3), clock=lambda: TODAY)
    logged, unknown = freshness.assess([log[-1], make_fact(1, 50, subject="new")])
    assert (logged.age.days, unknown.age.days, logged.basis) == (3, 50, "learned")


def test_thresholds_may_differ_by_predicate():
    facts = [make_fact(1, 5), make_fact(1, 5, predicate="dose")]
    assert get_statuses(facts, threshold={"Dose": 0.9}) == ["current", "stale"]
    assert get_statuses(facts, threshold={"dose": 0.1, "*": 0.9}) == ["stale", "current"]


@pytest.mark.parametrize(
    ("curve", "at_five_days", "half_life"),
    [
        (Exponential(TEN_DAYS), math.exp(-0.5), 10 * math.log(2)),
        (Weibull(TEN_DAYS, 2), math.exp(-0.25), 10 * math.log(2) ** 0.5),
        (Linear(20), 0.75, 10),
        (PowerLaw(TEN_DAYS, 2), 1 / 2.25, 10 * (2**0.5 - 1)),
        (TimeToLive(TEN_DAYS), 1, 10),
        (TimeToLive(4), 0, 4),
    ],
)
def test_hand_set_curves(curve, at_five_days, half_life):
    evidence, other = make_freshness(half_lives={"price": curve}).assess(
        [make_fact(1, 5), make_fact(1, 10, predicate="other")]
    )
    assert (evidence.validity, other.validity) == pytest.approx((at_five_days, 0.5))
    assert evidence.half_life / timedelta(1) == pytest.approx(half_life)


def test_evidence_is_immutable_and_round_trips_through_json_and_deepcopy():
    fact = make_fact(1, 5, text="Vela costs 1.", tenant="a") | {"time": "2026-08-27"}
    (evidence,) = make_freshness(scope="tenant").assess([fact])
    assert evidence.fact == fact
    assert Evidence.from_json(evidence.to_json(), fact["text"]) == evidence == copy.deepcopy(evidence)
    with pytest.raises(TypeError):
        evidence.fact["value"] = 2
    with pytest.raises(AttributeError):
        evidence.validity = 1


def test_live_evidence_ages_by_its_own_curve():
    (evidence,) = Freshness(default_half_life=TEN_DAYS).assess([{"time": datetime.now(UTC)}])
    later = evidence.aged_to(evidence.at + 2 * TEN_DAYS)
    assert (later.status, later.validity) == ("stale", pytest.approx(0.25))


@pytest.mark.parametrize("at", ["soon", [TODAY], [TODAY, None]])
def test_invalid_at_raises(at):
    with pytest.raises(InputError, match=r"^at"):
        make_freshness().validity([make_fact(1, 1), make_fact(1, 2)], at)


def test_stale_lists_each_unsuperseded_value_once_in_ascending_validity():
    freshness = make_freshness()
    freshness.observe(
        [
            make_fact(1, 90),
            make_fact(2, 40),
            make_fact(2, 30),
            make_fact(5, 60, subject="b"),
            make_fact(7, 1, subject="c"),
        ]
    )
    assert freshness.stale()[["subject", "value"]].to_numpy().tolist() == [["b", 5], ["Vela", 2]]
    assert freshness.stale(by="2026-10-01").subject.tolist() == ["b", "Vela", "c"]
    assert freshness.stale(by="2026-01-01").empty


def test_inferred_multi_valued_flag_can_be_overridden():
    rows = [
        make_fact(value, age, subject=subject)
        for subject in "abcd"
        for value, age in zip("xyz", (9, 9, 1), strict=True)
    ]
    for multi_valued, status in (((), "current"), ({"price": False}, "superseded")):
        with pytest.warns(PerishableWarning):
            fitted = Freshness.fit(rows, multi_valued=multi_valued, default_half_life=TEN_DAYS, threshold=0)
        assert fitted.assess(rows[0], TODAY)[0].status == status


def test_a_log_that_also_records_changes_of_spelling_is_a_log():
    values = ["a", "b", "B", "c", "d"]
    log = [
        make_fact(value, 500 - 90 * index, subject=subject)
        for subject in "abcde"
        for index, value in enumerate(values)
    ]
    assert Freshness.fit(log).model.log_end is not None
    assert Freshness.fit([item | {"value": item["value"].lower()} for item in log]).model.log_end is None


def test_a_complete_log_does_not_confirm_concepts_observed_later(tmp_path):
    log = [make_fact(number, 400 - 30 * number, subject=subject) for subject in "abc" for number in range(6)]
    Freshness.fit(log, complete_until=TODAY, database=tmp_path / "db").save(tmp_path / "model")
    freshness = Freshness.load(tmp_path / "model", database=tmp_path / "db", clock=lambda: TODAY)
    freshness.observe(late := make_fact(1, 2000, subject="new"))
    assert [item.age.days for item in freshness.assess([log[0] | {"value": 5}, late])] == [0, 2000]
    Freshness.erase_saved(tmp_path / "model", "a")
    assert len(Freshness.load(tmp_path / "model", database=tmp_path / "db").logged) == 2


def test_an_undated_fact_is_superseded_only_if_its_value_was_replaced():
    freshness = make_freshness(half_lives={"price": None})
    freshness.observe([make_fact(10, 900), make_fact(12, 5)])
    undated = [make_fact(value, 0) | {"time": None} for value in (10, 12, 13)]
    evidence = freshness.assess([*undated, make_fact(12, 5)])
    assert [item.status for item in evidence] == ["superseded", "undated", "undated", "current"]
    assert freshness.assess([*undated, make_fact(12, 5)], TODAY - timedelta(10))[0].status == "undated"


def test_a_chunk_between_two_equal_observations_takes_their_value():
    for last, status in ((12, "current"), (13, "superseded")):
        freshness = make_freshness()
        freshness.observe([make_fact(12, 7), make_fact(last, 2)])
        assert freshness.assess([make_fact(None, 6, text="Vela costs 12.")])[0].status == status


def test_a_later_observation_renews_an_expiry_only_if_it_states_one():
    expired = make_fact(1, 9, until="2026-08-30")
    assert get_statuses([expired, make_fact(1, 3, until="2027-01-01")])[0] == "current"
    assert get_statuses([expired, make_fact(1, 3)])[0] == "expired"


def test_a_value_dated_ahead_supersedes_nothing_until_its_time():
    facts = [make_fact(10, 2), make_fact(12, -0.5)]
    assert get_statuses(facts) == ["current", "current"]
    assert get_statuses(facts, at=TODAY + timedelta(0.5)) == ["superseded", "current"]
    freshness = make_freshness()
    freshness.observe(facts)
    assert freshness.assess(facts[0])[0].status == "current"


@pytest.mark.parametrize("is_in_history", [False, True])
@pytest.mark.parametrize(
    ("old_fields", "new_fields", "expected_days"),
    [
        ({"value": "3.1"}, {"value": "3.10"}, 30),
        ({"value": "100 Mb"}, {"value": "100 MB"}, 30),
        ({"text": "Vela is 10 euros."}, {"text": "Vela is 12 euros."}, 30),
        ({"value": None, "text": "Code aB3"}, {"value": None, "text": "Code Ab3"}, 30),
        ({"value": 12}, {"value": "12"}, 1),
        ({"text": "Vela is 10 euros."}, {"text": "Vela is  10 euros."}, 1),
        ({"text": "Vela is 10 euros."}, {}, 1),
        ({}, {"text": "Vela is 10 euros."}, 1),
    ],
)
def test_only_an_identical_value_and_text_confirm(old_fields, new_fields, expected_days, is_in_history):
    old, new, freshness = make_fact(1, 30) | old_fields, make_fact(1, 1) | new_fields, make_freshness()
    if is_in_history:
        freshness.observe([old, new])
    evidence = freshness.assess([old] if is_in_history else [old, new])[0]
    assert (evidence.age.days, evidence.status) == (
        expected_days,
        "stale" if expected_days == 30 else "current",
    )


def test_an_identical_observation_confirms_even_if_a_changed_text_follows():
    facts = [make_fact(1, 30, text="a"), make_fact(1, 20, text="a"), make_fact(1, 1, text="b")]
    assert [item.age.days for item in make_freshness().assess(facts)] == [20, 20, 1]


def test_a_change_log_does_not_confirm_a_text_that_it_lacks():
    log = [
        make_fact(step, 400 - 30 * step, subject=subject, text="a") for subject in "abc" for step in range(6)
    ]
    freshness = Freshness.fit(log, complete_until=TODAY, clock=lambda: TODAY)
    assert [item.age.days for item in freshness.assess([log[-1], log[-1] | {"text": "b"}])] == [0, 250]


@pytest.mark.parametrize(
    ("time", "expected"), [("2026", "2026"), ("2026-08", "2026-08"), ("2026-08-31T10:00", "2026-08-31")]
)
def test_label_keeps_the_precision_of_the_time(time, expected):
    [evidence] = make_freshness().assess(make_fact(1, 0) | {"time": time})
    assert evidence.label.endswith(f"as of {expected}")
    assert Evidence.from_json(evidence.to_json(), "").label == evidence.label


def test_label_has_the_date_of_a_later_exact_confirmation():
    [evidence] = make_freshness().assess(make_fact(1, 0, verified_at="2026-08-30") | {"time": "2025"})
    assert evidence.label == "current, as of 2026-08-30"


def test_conflicts_are_different_values_of_one_time():
    def get_conflicts(*facts, **settings):
        return [item.conflicts for item in make_freshness(**settings).assess(facts)]

    assert get_conflicts(make_fact(10, 1), make_fact(12, 1), make_fact(9, 5)) == [(12,), (10,), ()]
    assert get_conflicts(make_fact(10, 1), make_fact(12, 1), multi_valued="price") == [(), ()]
    assert get_conflicts(make_fact(10, 1), make_fact(12, 1, reliability=0.3)) == [(), (10,)]
    assert get_conflicts(make_fact(10, 2), make_fact(12, 2, until="2026-08-31")) == [(), ()]
    assert get_conflicts(make_fact(None, 1, text="a"), make_fact(None, 1, text="b")) == [(), ()]
    assert get_conflicts(make_fact(10, 1, shop="a"), make_fact(12, 1, shop="b"), scope="shop") == [(), ()]


def test_values_that_are_assessed_for_different_times_do_not_conflict():
    facts = [make_fact(10, 20), make_fact(12, 5)]
    evidence = make_freshness().assess(facts, [fact["time"] for fact in facts])
    assert [(item.status, item.conflicts) for item in evidence] == [("current", ())] * 2


def test_verification_resets_the_age_from_its_time_on():
    verified, freshness = make_fact(1, 90, verified_at=TODAY - timedelta(2)), make_freshness()
    assert freshness.assess(verified)[0].age.days == 2
    assert freshness.assess(verified, at=TODAY - timedelta(10))[0].age.days == 80
    freshness.observe(verified)
    assert freshness.assess(make_fact(1, 90))[0].age.days == 2


def test_verification_does_not_restore_a_superseded_value():
    assert get_statuses([make_fact(1, 90, verified_at=TODAY), make_fact(2, 5)]) == ["superseded", "current"]


@pytest.mark.parametrize("multi_valued", [(), "price"])
@pytest.mark.parametrize("deleted_value", [None, 1])
def test_deletion_gives_validity_zero_until_the_value_is_observed_again(deleted_value, multi_valued):
    fact, freshness = make_fact(1, 8), make_freshness(multi_valued=multi_valued)
    freshness.observe([fact, make_fact(deleted_value, 5, deleted=True), make_fact(1, 2)])
    validity = freshness.validity([fact] * 3, [TODAY - timedelta(days) for days in (6, 4, 1)])
    assert validity == pytest.approx([0.5**0.2, 0, 0.5**0.1])


def test_deleting_one_value_keeps_the_others_of_a_multi_valued_predicate():
    facts = [make_fact(1, 8), make_fact(2, 8), make_fact(1, 5, deleted=True)]
    assert get_statuses(facts, multi_valued="price") == ["expired", "current", "expired"]


def test_evidence_is_unaffected_by_later_changes_to_the_input():
    fact = make_fact(1, 5)
    [evidence] = make_freshness().assess([fact])
    fact["value"] = 2
    assert pickle.loads(pickle.dumps(evidence)).fact["value"] == 1


def test_unknown_curve_family_is_named_in_the_error():
    class Custom(TimeToLive):
        pass

    with pytest.raises(InputError, match="is a Custom; expected one of Weibull"):
        Freshness({"price": Custom(3)})


def test_aged_evidence_keeps_the_probability_of_a_recurrence():
    (evidence,) = Freshness(default_half_life=TEN_DAYS).assess([{"time": datetime.now(UTC) - TEN_DAYS}])
    later = replace(evidence, forecast=0.5 + 0.5 * 0.4).aged_to(evidence.at + TEN_DAYS)
    assert later.forecast == pytest.approx(0.25 + 0.75 * 0.4)


def test_aged_evidence_expires():
    fact = {"time": datetime.now(UTC), "until": datetime.now(UTC) + TEN_DAYS}
    (evidence,) = Freshness(default_half_life=TEN_DAYS).assess([fact])
    later = evidence.aged_to(evidence.at + 2 * TEN_DAYS)
    assert (later.status, later.validity, later.forecast) == ("expired", 0, 0)
