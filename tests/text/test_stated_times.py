"""The ends that notes state for themselves, through `assess`."""

import pytest

from perishable import Freshness
from perishable.text import TextModel


@pytest.mark.parametrize(
    ("day_first", "end"), [(True, "2026-04-04T00:00:00+13:00"), (False, "2026-03-05T00:00:00+13:00")]
)
def test_a_stated_end_follows_the_zone_and_the_order_of_dates(day_first, end):
    freshness = Freshness(text=TextModel(), zone="Pacific/Auckland", day_first=day_first)
    [evidence] = freshness.assess({"text": "The code is valid until 03/04/2026.", "time": "2026-01-20"})
    assert evidence.until.isoformat() == end


@pytest.mark.parametrize(
    "text", ["The road is closed until February 15.", "The coupon is valid until 15 Feb 2026."]
)
def test_a_note_holds_until_the_end_that_it_states(text):
    note = {"text": text, "time": "2025-12-01"}
    before, after = (
        Freshness(text=TextModel()).assess(note, at=at)[0] for at in ("2026-02-15", "2026-02-17")
    )
    assert (before.status, after.status) == ("current", "expired")


@pytest.mark.parametrize(
    ("text", "time", "expected_status"),
    [
        ("Shipping is free. The offer ends on 15 January.", "2026-01-02", "expired"),
        ("Mira was born in Tarn. The sale ends on 15 January.", "2026-01-02", "current"),
        ("The coupon is valid until 15 January 2026.", None, "expired"),
        ("From 1 June 2026, a licence costs 15 euros.", "2026-01-20", "future"),
    ],
)
def test_a_stated_time_applies_only_to_its_own_claim(text, time, expected_status):
    notes = [{"text": text, "time": time}, {"text": "Jon likes jazz.", "time": "2026-01-01"}]
    assert Freshness(text=TextModel()).assess(notes, at="2026-01-25")[0].status == expected_status
