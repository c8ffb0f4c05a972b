"""Timestamp formats, time zones and the end of an `as_of` date."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from perishable import InputError
from perishable.facts.timestamps import TimeParser
from support.histories import make_freshness, make_price


def parse_utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("Aug 31, 2026 2:05 PM", "2026-08-31T14:05"),
        ("2026/08/03", "2026-08-03"),
        ("Mon, 31 Aug 2026 10:00:00 +0200", "2026-08-31T08:00"),
        ("Mon, 31 Aug 2026 09:15:00 PDT", "2026-08-31T16:15"),
        ("Mon, 31 Aug 2026 09:15:00 -0700 (PDT)", "2026-08-31T16:15"),
        ("31 Aug 2026 09:15 CEST", "2026-08-31T07:15"),
        ("Mon Aug 31 2026 10:00:00 GMT+0200 (Central European Summer Time)", "2026-08-31T08:00"),
        ("D:20260815103000+02'00'", "2026-08-15T08:30"),
        ("D:20260815103000-05'30", "2026-08-15T16:00"),
        ("D:20260815103000Z00'00'", "2026-08-15T10:30"),
        ("D:20260815103000", "2026-08-15T10:30"),
        ("D:202608151030", "2026-08-15T10:30"),
        ("2026-08-31T14:05:00+02:00[Europe/Paris]", "2026-08-31T12:05"),
        ("D:20260815", "2026-08-15"),
        ("2026年8月31日", "2026-08-31"),
        ("2026년 8월 3일", "2026-08-03"),
        ("3. März 2026", "2026-03-03"),
        ("31 août 2026 14:05", "2026-08-31T14:05"),
        ("3 de agosto de 2026", "2026-08-03"),
        ("juin 2026", "2026-06-16"),
        ("1 Aug 70", "1970-08-01"),
        ("1 Aug 26", "2026-08-01"),
        ("25.04.2026", "2026-04-25"),
        ("4/25/2026", "2026-04-25"),
        ("1701011200000", "2023-11-26T15:06:40"),  # fromisoformat would read the year 1701
        (1_788_134_400_000_000_000, "2026-08-31"),
        (46265, "2026-08-31"),
        (20260831140500, "2026-08-31T14:05"),
        (np.int64(20260831), "2026-08-31"),
        ("2026-06", "2026-06-16"),
        ("June 2026", "2026-06-16"),
    ],
)
def test_timestamp_is_parsed(raw, expected):
    [evidence] = make_freshness().assess({"time": raw})
    assert abs(evidence.confirmed - parse_utc(expected)) < timedelta(seconds=1)


@pytest.mark.parametrize(
    "raw",
    ["soon", "31 Aug", "31 août", "gestern", "14:05", 0, 12, True, "2026-13-45", "1 May 2026 10:00 XYZ", [1]],
)
def test_invalid_timestamp_is_rejected_in_a_history(raw):
    with pytest.raises(InputError, match="fact 1: cannot read time="):
        make_freshness().observe(make_price(1, raw))


def test_ambiguous_date_names_the_day_first_parameter():
    with pytest.raises(InputError, match="ambiguous") as raised:
        make_freshness().observe(make_price(1, "03/04/2026"))
    assert raised.value.parameter == "day_first"


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda rows: pd.DataFrame(rows).astype("M8[ns]")])
def test_naive_timestamp_is_in_the_configured_zone(convert):
    [evidence] = make_freshness(zone="Europe/Paris").assess(convert([{"time": "2026-07-01 12:00"}]))
    assert evidence.confirmed == parse_utc("2026-07-01T10:00")


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Pacific/Auckland", "America/Lima", "UTC"])
def test_evidence_keeps_the_local_date(zone):
    [evidence] = make_freshness(zone=zone).assess(
        {"text": "Rain.", "time": "2025-01-25", "until": "2026-12-01"}
    )
    assert (evidence.label, str(evidence.until.date())) == ("stale, as of 2025-01-25", "2026-12-01")
    assert evidence.at - evidence.confirmed == evidence.age


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        *(
            (raw, "2026-03-29T21:59:59.999")
            for raw in ["2026-03-29", date(2026, 3, 29), 20260329, "29 Mar 2026"]
        ),
        (np.datetime64("2026-03-29"), "2026-03-29T21:59:59.999"),
        ("29/03/2026", "2026-03-29T21:59:59.999"),
        ("2026-02", "2026-02-28T22:59:59.999"),
        *((raw, "2026-03-28T23:00") for raw in ["2026-03-29T00:00", datetime(2026, 3, 29), 1_774_738_800]),
        ("29 Mar 2026 3 PM", "2026-03-29T13:00"),
    ],
)
def test_as_of_date_means_the_end_of_the_local_day(raw, expected):
    """29 March 2026 has 23 hours in Paris."""
    seconds = TimeParser(ZoneInfo("Europe/Paris")).parse_as_of(raw)
    assert seconds == pytest.approx(parse_utc(expected).timestamp(), abs=1e-4, rel=0)
