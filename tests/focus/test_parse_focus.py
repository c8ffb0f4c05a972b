import dataclasses
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perishable.focus import Focus, parse_focus

NOW = datetime(2026, 9, 16, 12, tzinfo=UTC)


def read_labelled_questions():
    for line in Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            question, *label = line.split(" | ")
            ends = [
                None if end == "-" else datetime.fromisoformat(end).replace(tzinfo=UTC) for end in label[:2]
            ]
            yield pytest.param(
                question, Focus(*ends, *label[2:] or ["period"]) if label else Focus(), id=question
            )


@pytest.mark.parametrize(("question", "focus"), list(read_labelled_questions()))
def test_labelled_questions(question, focus):
    assert dataclasses.replace(parse_focus(question, NOW), order=None) == focus


@pytest.mark.parametrize(
    ("question", "expected_order"),
    [
        ("What was decided in the latest review?", "latest"),
        ("Which book did I finish most recently?", "latest"),
        ("When did we last service the boiler?", "latest"),
        ("What was the budget initially?", "earliest"),
        ("What was my first car?", "earliest"),
        ("What was her previous address?", "previous"),
        ("Where did I use to live?", "previous"),
        ("Which bank did I use before I switched?", "previous"),
        ("Which trips are coming up?", "upcoming"),
        ("When is my next appointment?", "upcoming"),
        ("What is the first step of the setup?", None),
        ("What was her last name?", None),
        ("What broke in the last week?", None),
        ("What is due in the next two weeks?", None),
        ("What is the wrench used to fix?", None),
        ("When must I file at the latest?", None),
        ("Where is Ada originally from?", None),
    ],
)
def test_order_is_read_from_the_question(question, expected_order):
    assert parse_focus(question, NOW).order == expected_order


def test_days_follow_the_zone_of_now():
    zone = ZoneInfo("Pacific/Auckland")
    focus = parse_focus("Who called yesterday?", datetime(2026, 9, 28, 1, tzinfo=zone))
    assert focus.start == datetime(2026, 9, 27, tzinfo=zone)
    assert focus.end.astimezone(UTC) - focus.start.astimezone(UTC) == timedelta(
        hours=23
    )  # The clocks changed.


@pytest.mark.parametrize("now", [NOW.replace(tzinfo=None), pd.Timestamp(NOW) + pd.Timedelta(1, "ns")])
def test_now_without_a_zone_or_from_pandas(now):
    assert parse_focus("Who called last week?", now) == parse_focus("Who called last week?", NOW)


def test_now_defaults_to_the_clock():
    before = datetime.now(UTC)
    focus = parse_focus("Who called in the past 2 days?")
    assert focus.start < before < focus.end


def test_a_leap_day_without_a_year():
    assert parse_focus("Who called on 29 February?", NOW).start == datetime(2024, 2, 29, tzinfo=UTC)


@pytest.mark.parametrize(
    "question", ["", "in 2019 " * 200_000, "\ud800 İ ²⁰¹⁹ in ٢٠١٩"], ids=["empty", "huge", "odd"]
)
def test_invalid_input_resolves_to_the_present(question):
    assert parse_focus(question, NOW) == Focus()


def test_a_focus_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse_focus("Who?").mode = "period"


def test_import_loads_neither_numpy_nor_pandas():
    script = "import sys, perishable.focus; sys.exit(bool({'numpy', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


FRAGMENTS = """
    in since before after from to between and - the last next this past early end of first half 0 3 29 31 9999
    2019 2100 1000 2020-02-29 90s
    '00 '98 sixties May Feb. winter Q4 Monday week years days hours centuries ago today will
"""


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from(FRAGMENTS.split()), max_size=8).map(" ".join),
    st.datetimes(datetime(1990, 1, 1), datetime(2090, 1, 1)),
)
def test_any_question_gives_an_ordered_aware_interval(question, now):
    focus = parse_focus(question, now)
    ends = [end for end in (focus.start, focus.end) if end]
    assert all(end.tzinfo for end in ends)
    assert ends == sorted(set(ends))
    assert (focus.mode == "present") == (not ends)


@settings(derandomize=True, deadline=None)
@given(
    st.dates(datetime(1900, 1, 1).date(), datetime(2099, 1, 1).date()),
    st.sampled_from(["%Y-%m-%d", "%d %B %Y", "%b %d, %Y"]),
)
def test_formatted_date_resolves_to_that_day(day, date_format):
    focus = parse_focus(f"Who was on call on {day.strftime(date_format)}?", NOW)
    assert (focus.start.date(), focus.end - focus.start) == (day, timedelta(days=1))
