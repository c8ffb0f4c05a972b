"""The list of stale facts, and the formatting of tables."""

from datetime import UTC, datetime, timedelta

import pytest

from perishable import Freshness
from perishable.evidence.summaries import format_table

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
SETTINGS = {"half_lives": {"price": timedelta(10)}, "clock": lambda: TODAY}


def make_observations(subject, days_ago, **fields):
    fact = {"subject": subject, "predicate": "price", "value": 1, **fields}
    return [fact | {"time": TODAY - timedelta(days)} for days in days_ago]


def list_stale(facts, **settings):
    freshness = Freshness(**SETTINGS, **settings)
    freshness.observe(facts)
    return freshness.stale()


WEEKLY = [fact for shop in "abc" for fact in make_observations(shop, range(30, 300, 7))]
CLOSED = make_observations("closed", range(200, 300, 7))


def test_a_vanished_subject_is_marked_and_comes_last():
    table = list_stale(WEEKLY + CLOSED)
    assert table.subject.tolist()[-1] == "closed"
    assert table.vanished.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "facts",
    [
        WEEKLY + make_observations("seen twice", [200, 207]),
        WEEKLY + make_observations("yearly", [200, 565, 930, 1295]),
        WEEKLY + make_observations("one burst", [40, 40.01, 40.02, 40.03]),
        WEEKLY + CLOSED + make_observations("closed", [31], predicate="PRICE"),
        WEEKLY + make_observations("a", [0]) + make_observations("mistyped", [-9000]),
    ],
    ids=["few observations", "slow", "burst", "reappeared", "one refreshed"],
)
def test_ordinary_gaps_do_not_mark_a_subject_as_vanished(facts):
    assert not list_stale(facts).vanished.any()


def test_vanished_subjects_are_detected_per_scope():
    facts = [fact | {"tenant": 1} for fact in WEEKLY] + [fact | {"tenant": 2} for fact in CLOSED]
    assert not list_stale(facts, scope="tenant").vanished.any()


@pytest.mark.parametrize("complete_until", [None, TODAY - timedelta(30)])
def test_no_subject_of_a_change_log_is_vanished(complete_until):
    log = [fact | {"value": number} for number, fact in enumerate(WEEKLY + CLOSED)]
    assert Freshness.fit(log, complete_until, **SETTINGS).stale().vanished.tolist() == [False] * 4


def test_float_columns_are_rounded_but_user_values_are_not():
    cells = format_table(list_stale(make_observations(12345.0, [25], value=129.99)))
    assert cells.loc[0, ["subject", "value", "validity"]].tolist() == ["12345", "129.99", "0.177"]
