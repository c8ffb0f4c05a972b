"""Calendar arithmetic on half-open periods. Weeks start on Monday."""

from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from dateutil.relativedelta import MO, SA, relativedelta

UNITS = {
    "minute": relativedelta(minutes=1),
    "hour": relativedelta(hours=1),
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "fortnight": relativedelta(weeks=2),
    "month": relativedelta(months=1),
    "quarter": relativedelta(months=3),
    "year": relativedelta(years=1),
    "decade": relativedelta(years=10),
    "century": relativedelta(years=100),
}
_MONTH_COUNTS = {"month": 1, "quarter": 3, "year": 12, "decade": 120, "century": 1200}
_CLOCK_UNITS = ("minute", "hour")


class Period(NamedTuple):
    start: datetime
    end: datetime


@lru_cache(maxsize=256)  # multiplying a relativedelta is slow
def get_duration(unit: str, count: int) -> relativedelta:
    """Return the duration of `count` units."""
    return UNITS[unit] * count


def make_period(start: datetime, unit: str, count: int = 1) -> Period:
    """Return the period of `count` units that begins at `start`."""
    return Period(start, start + get_duration(unit, count))


def get_calendar_period(time: datetime, unit: str, shift: int = 0) -> Period:
    """Return the calendar week, month or other unit that contains `time`, moved by `shift` units."""
    if unit == "weekend":
        saturday = get_calendar_period(time, "week", shift).start + relativedelta(weekday=SA)
        return make_period(saturday, "day", 2)
    time += get_duration(unit, shift)
    if unit in _CLOCK_UNITS:
        minute = time.minute if unit == "minute" else 0
        return make_period(time.replace(minute=minute, second=0, microsecond=0), unit)
    if unit in _MONTH_COUNTS:
        months = 12 * time.year + time.month - 1
        year, month = divmod(months - months % _MONTH_COUNTS[unit], 12)
        return make_period(datetime(year, month + 1, 1, tzinfo=time.tzinfo), unit)
    midnight = time.replace(hour=0, minute=0, second=0, microsecond=0)
    if unit == "day":
        return make_period(midnight, "day")
    return make_period(midnight + relativedelta(weekday=MO(-1)), "week")


def get_rolling_period(now: datetime, unit: str, count: int) -> Period:
    """Return `count` units that start with today or, for a negative `count`, end with it."""
    duration = get_duration(unit, abs(count))
    start, end = (now, now) if unit in _CLOCK_UNITS else get_calendar_period(now, "day")
    return Period(start, start + duration) if count > 0 else Period(end - duration, end)


def get_period_part(period: Period, index: int, part_count: int) -> Period:
    """Return part `index` of `part_count` equal parts: in whole months if they divide, else in whole days."""
    duration = relativedelta(period.end, period.start)
    month_count, remainder = divmod(12 * duration.years + duration.months, part_count)
    if month_count and not remainder:
        return make_period(period.start + relativedelta(months=index * month_count), "month", month_count)
    day_count = (period.end - period.start).days
    if day_count < part_count:
        return period
    offsets = (round(bound * day_count / part_count) for bound in (index, index + 1))
    return Period(*(period.start + relativedelta(days=offset) for offset in offsets))


def get_period_edge(period: Period, unit: str, count: int, is_first: bool) -> Period:
    """Return the first or the last `count` units of `period`."""
    duration = get_duration(unit, count)
    if is_first:
        return Period(period.start, min(period.end, period.start + duration))
    return Period(max(period.start, period.end - duration), period.end)
