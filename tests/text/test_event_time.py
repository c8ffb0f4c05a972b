"""The intervals that model-labelled sentences state. They are recorded on Wednesday 2026-03-11."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perishable.text.event_time import find_periods, parse_event_time

RECORDED_AT = datetime(2026, 3, 11, 9, tzinfo=UTC)


def format_time(time):
    return time and f"{time:%Y-%m-%d %H}".removesuffix(" 00")


@pytest.mark.parametrize(
    ("sentence", "expected_end"),
    [
        ("The voucher is valid until 30 June.", "2026-07-01"),
        ("The voucher is valid until 15 January.", "2027-01-16"),
        ("Half price through June 30th, 2027", "2027-07-01"),
        ("The pass expires on 2026-04-03.", "2026-04-04"),
        ("The pass expires 2026-04-03T10:00:00Z", "2026-04-04"),
        ("The pass expires 03/04/2026.", "2026-04-04"),
        ("The pass expires 25.04.2026.", "2026-04-26"),
        ("The permit was valid until 1 March 2025.", "2025-03-02"),
        ("Ada is on leave until May.", "2026-06-01"),
        ("Ada is on leave from March until 4 May.", "2026-05-05"),
        ("Ada is on leave until the end of April.", "2026-05-01"),
        ("The lease runs until 2028.", "2029-01-01"),
        ("Jon is on call until Friday.", "2026-03-14"),
        ("Jon is on call until next Friday.", "2026-03-21"),
        ("Jon is on call until 9 am on Monday.", "2026-03-17"),
        ("Jon is away until Monday, 23 March.", "2026-03-24"),
        ("The sale ends tomorrow!", "2026-03-13"),
        ("Parking is free until the end of the month.", "2026-04-01"),
        ("The lift is off for the next two weeks.", "2026-03-25 09"),
        ("The road is shut for the next thirty days.", "2026-04-10 09"),
        ("Offer valid until 30 June.", "2026-07-01"),
        ("The permit expires in 10 days.", "2026-03-21 09"),
        ("Il buono è valido fino al 30 giugno.", "2026-07-01"),
        ("Der Gutschein gilt bis zum 03.04.2026.", "2026-04-04"),
        ("Gold runs until 1 April, silver until 1 May.", "2026-05-02"),
    ],
)
def test_stated_end_is_resolved_against_the_recording_time(sentence, expected_end):
    event = parse_event_time(sentence, RECORDED_AT)
    assert (event.kind in ("ends", "period"), format_time(event.end)) == (True, expected_end)


@pytest.mark.parametrize(
    ("sentence", "kind", "start", "end"),
    [
        ("From 1 May the rent is 900 euros.", "starts", "2026-05-01", None),
        ("From 1 March the rent is 900 euros.", "starts", "2026-03-01", None),
        ("The new rota is effective 6 April 2026.", "starts", "2026-04-06", None),
        ("Starting next week, stand-up is at ten.", "starts", "2026-03-16", None),
        ("Ada has led the team since October.", "starts", "2025-10-01", None),
        ("Ab dem 1. Juli 2026 gilt der neue Tarif.", "starts", "2026-07-01", None),
        ("Ada travaille ici depuis mars 2021.", "starts", "2021-03-01", None),
        ("从2026年7月1日起会费是八十元。", "starts", "2026-07-01", None),
        ("The pool is shut from 2 April to 9 April.", "period", "2026-04-02", "2026-04-10"),
        ("Jon's viva is on 20 March.", "planned", "2026-03-20", "2026-03-21"),
        ("Jon has a viva tomorrow.", "planned", "2026-03-12", "2026-03-13"),
        ("I'm flying to Oslo on Friday.", "planned", "2026-03-13", "2026-03-14"),
        ("Jon will retire in September.", "planned", "2026-09-01", "2026-10-01"),
        ("We will ship in three days.", "planned", "2026-03-14", "2026-03-15"),
        ("Jon hat morgen eine Prüfung.", "planned", "2026-03-12", "2026-03-13"),
        ("I'm planning a hike in July or August.", "planned", "2026-07-01", "2026-09-01"),
        ("The gym is closed from 1 May.", "starts", "2026-05-01", None),
        ("The chair is from the 1950s.", "past", "1950-01-01", "1960-01-01"),
        ("I'm riding again after I repaired the bike on 2 March.", "past", "2026-03-02", "2026-03-03"),
        ("Jon retired in September.", "past", "2025-09-01", "2025-10-01"),
        ("I went to the dentist yesterday.", "past", "2026-03-10", "2026-03-11"),
        ("We sold the boat this year.", "past", "2026-01-01", "2027-01-01"),
        ("In 2017 Ada lived in Leeds.", "past", "2017-01-01", "2018-01-01"),
        ("Ada taught in Leeds from 2011 to 2019.", "past", "2011-01-01", "2020-01-01"),
        ("Ada taught in Leeds until 2019.", "past", None, "2020-01-01"),
    ],
)
def test_kind_follows_the_preposition_and_the_tense(sentence, kind, start, end):
    event = parse_event_time(sentence, RECORDED_AT)
    assert (event.kind, format_time(event.start), format_time(event.end)) == (kind, start, end)


@pytest.mark.parametrize(
    "sentence",
    [
        "",
        "The shop is open Monday through Friday.",
        "The shop is open until 6 pm.",
        "The pool is open until October every year.",
        "The team meets on Monday.",
        "Ada's birthday is on 20 March.",
        "The fiscal year opens on 1 October.",
        "It is cold in January.",
        "Parcels arrive in two days.",
        "The rate is 4% today.",
        "Keep stirring until 2000 turns are done.",
        "Book through Marchetti Travel.",
        "Orders go through May's team.",
        "Orders go through April Jones.",
        "We got a letter from May.",
        "The pass is valid until 31 February.",
        "Der Kredit reicht bis 2000 Euro.",
        pytest.param("One clause is valid until 30 June, " * 30_000, id="megabyte"),
    ],
)
def test_habits_amounts_and_names_state_no_time(sentence):
    assert parse_event_time(sentence, RECORDED_AT) is None


@pytest.mark.parametrize(("day_first", "expected_end"), [(True, "2026-04-04"), (False, "2026-03-05")])
def test_end_follows_the_zone_and_the_date_order(day_first, expected_end):
    recorded_at = datetime(2026, 1, 20, tzinfo=ZoneInfo("Pacific/Auckland"))
    event = parse_event_time("The code is valid until 03/04/2026.", recorded_at, day_first)
    assert event.end.isoformat() == f"{expected_end}T00:00:00+13:00"


def test_passage_yields_each_of_its_periods():
    passage = (
        "She was mayor (1974-1978), owned 2000 shares, and in Jul 1981 joined for the 1995\u201396 season."
    )
    years = [(start.year, end.year) for start, end in find_periods(passage, RECORDED_AT)]
    assert years == [(1974, 1979), (1981, 1981), (1995, 1997)]


WORDS = """until expires ends from since will was the end of next Friday May 29 February 2026 0 9999
week years today for another days , . bis ab März gestern 年 \u017fept fr\u0131day \u0663"""


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=8).map(" ".join))
def test_any_sentence_gives_an_ordered_interval(sentence):
    event = parse_event_time(sentence, RECORDED_AT)
    bounds = [bound for bound in event[:2] if bound] if event else []
    assert bounds == sorted(set(bounds))
    assert bool(bounds) == bool(event)
