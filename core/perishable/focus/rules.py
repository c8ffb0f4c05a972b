"""The English date grammar: a pattern and an interpreter for each form of temporal expression.

Absolute expressions name a calendar position: "5 March", "Q3 2021", "the 1990s". Relative ones count from the
reference time: "last week", "three days ago", "the past 7 days".
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from dateutil import parser
from dateutil.relativedelta import relativedelta, weekday

from perishable.focus.expressions import Context, Interpretation, Kind, Rule
from perishable.focus.periods import (
    UNITS,
    Period,
    get_calendar_period,
    get_duration,
    get_rolling_period,
    make_period,
)
from perishable.focus.vocabulary import (
    COUNT,
    DAY_OF_MONTH,
    MONTH,
    MONTHS,
    ORDINALS,
    SHIFT,
    SHIFTS,
    SPELLED_DAYS,
    SPELLED_DECADES,
    UNIT,
    WEEKDAY_NAME,
    WEEKDAYS,
    Tense,
    compile_pattern,
    parse_count,
    parse_unit,
)

FOUR_DIGITS, JOINED_DIGITS, DECADE_DIGITS, SHORT_YEAR = "0000", "0-0", "00s", "'00"
DIGIT_SHAPES = {
    FOUR_DIGITS: re.compile(r"[12]\d{3}(?![\da-zA-Z])"),
    JOINED_DIGITS: re.compile(r"\d(?:\d{3} ?[-/.\u2013\u2014] ?\d|[-/.]\d{4})"),
    SHORT_YEAR: re.compile(r"['\u2018\u2019]\d\d\b"),
    DECADE_DIGITS: re.compile(r"\d0['\u2019]?[sS]\b"),
}
"""Trigger tokens, each with the pattern of the digits that it stands for."""

_YEAR = r"(?:1\d{3}|20\d\d|2100)(?![.,:]\d)"
_OF_YEAR = rf"(?:,?[ -](?:of |in )?(?P<year>{_YEAR}|'\d\d|(?:last|this|next) year))?"
_DAYS = (
    rf"(?P<day>{DAY_OF_MONTH})(?:(?: ?- ?| (?:to|and|through|until) (?:the )?)(?P<last_day>{DAY_OF_MONTH}))?"
)
# The first month and the number of months. Seasons are those of the northern hemisphere.
_YEAR_PARTS = (
    {"spring": (3, 3), "summer": (6, 3), "autumn": (9, 3), "fall": (9, 3), "winter": (12, 3)}
    | {"q1": (1, 3), "q2": (4, 3), "q3": (7, 3), "q4": (10, 3), "h1": (1, 6), "h2": (7, 6)}
    | {f"{name} quarter": (3 * ordinal - 2, 3) for name, ordinal in ORDINALS.items()}
)
_HOLIDAYS = {
    "christmas eve": (12, 24),
    "christmas day": (12, 25),
    "christmas": (12, 25),
    "halloween": (10, 31),
    "new year's eve": (12, 31),
    "new year's day": (1, 1),
}
_CALENDAR_UNITS = ("weekend", "week", "month", "quarter", "year", "decade", "century")
_CALENDAR_UNIT = f"(?P<unit>{'|'.join(_CALENDAR_UNITS)})"
_UNIT_SHIFTS = SHIFTS | {"before last": -2, "after next": 2}
_DAY_OFFSETS = {
    "day before yesterday": -2,
    "yesterday": -1,
    "last night": -1,
    "earlier today": 0,
    "this morning": 0,
    "this afternoon": 0,
    "today": 0,
    "tonight": 0,
    "tomorrow": 1,
    "day after tomorrow": 2,
}
_PAST_QUESTION = compile_pattern(r"\W*(?:\w+ ){0,3}?(?:was|were|did|happened) [^,;]*$")
_AUXILIARY = compile_pattern(r"\b(?:do|does|did|will|would|can|could|should|may|might|to|that|they|which)\b")


def _make_date(context: Context, year: int, month: int = 1, day: int = 1) -> datetime:
    return datetime(year, month, day, tzinfo=context.now.tzinfo)


def _interpret_annual(
    match: re.Match[str], context: Context, month: int, day: int, unit: str, count: int = 1
) -> Interpretation | None:
    """Resolve an annual period in the stated year, or else in the year that the shift or tense selects."""

    def resolve_in_year(year: int) -> Period:
        return make_period(_make_date(context, year, month, day), unit, count)

    now = context.now
    if year := match["year"]:
        stated_year = _expand_year(year, now) if year[-1].isdigit() else now.year + SHIFTS[year[:4].lower()]
        return Interpretation(resolve_in_year(stated_year), Kind.DATE)
    shift = SHIFTS.get((match.groupdict().get("shift") or "").lower())
    if shift == 0:
        previous = resolve_in_year(now.year - 1)  # In January, "this winter" began last year.
        return Interpretation(previous if previous.end > now else resolve_in_year(now.year), Kind.RELATIVE)
    return _find_occurrence(resolve_in_year, context, shift)


def _find_occurrence(
    resolve_in_year: Callable[[int], Period], context: Context, shift: int | None
) -> Interpretation | None:
    """Return the nearest occurrence in the direction of `shift`, or without one in that of the tense."""
    now, direction = context.now, shift or (1 if context.tense is Tense.FUTURE else -1)
    for distance in range(-1, 9):
        with suppress(ValueError):  # 29 February
            period = resolve_in_year(now.year + direction * distance)
            if shift and (period.start > now if shift > 0 else period.end <= now):
                return Interpretation(period, Kind.RELATIVE)
            if not shift and (period.end > now if direction > 0 else period.start <= now):
                return Interpretation(period, Kind.RECURRING, resolve_in_year)
    return None


def _interpret_numeric_date(match: re.Match[str], context: Context) -> Interpretation:
    orders = [False, True] if context.day_first is None else [context.day_first]
    dates = {parser.parse(match[0], dayfirst=order and not match[0][:4].isdigit()).date() for order in orders}
    first, last = (_make_date(context, date.year, date.month, date.day) for date in (min(dates), max(dates)))
    period = Period(first, make_period(last, "day").end)
    return Interpretation(period, Kind.DATE if first == last else Kind.UNORDERED)


def _interpret_year_pair(match: re.Match[str], context: Context) -> Interpretation | None:
    """Resolve 2019-20 to two years, and 2019-03 to a month."""
    first, second = int(match["first"]), int(match["last"])
    last = second if second > 99 else first // 100 * 100 + second
    if second <= 12 and last != first + 1:
        return Interpretation(make_period(_make_date(context, first, second), "month"), Kind.NUMBER)
    if last <= first:
        return None
    return Interpretation(make_period(_make_date(context, first), "year", last + 1 - first), Kind.NUMBER)


def _interpret_numeric_month(match: re.Match[str], context: Context) -> Interpretation:
    start = _make_date(context, int(match["year"]), int(match["month"]))
    return Interpretation(make_period(start, "month"), Kind.NUMBER)


def _interpret_days(match: re.Match[str], context: Context) -> Interpretation | None:
    days = (match["day"], match.groupdict().get("last_day") or match["day"])
    first, last = (SPELLED_DAYS.get(day.lower()) or int(day.lower().rstrip("stndrh")) for day in days)
    month = MONTHS[match["month"].lower().rstrip(".")]
    return _interpret_annual(match, context, month, first, "day", last + 1 - first) if last >= first else None


def _interpret_year_part(match: re.Match[str], context: Context) -> Interpretation | None:
    name = match["name"].lower().rstrip(".")
    if name in _HOLIDAYS:
        return _interpret_annual(match, context, *_HOLIDAYS[name], "day")
    month, month_count = _YEAR_PARTS.get(name) or (MONTHS[name], 1)
    return _interpret_annual(match, context, month, 1, "month", month_count)


def _expand_year(text: str, now: datetime) -> int:
    """Return the year of `text`; for two digits, the latest such year up to `now`."""
    year = int(text.lstrip("'"))
    return year if year > 99 else now.year - (now.year - year) % 100


def _interpret_decade(match: re.Match[str], context: Context) -> Interpretation:
    decade = SPELLED_DECADES.get(match["decade"].lower()) or int(match["decade"])
    year = _expand_year(f"{match.groupdict().get('century') or ''}{decade:02}", context.now)
    # "The 1800s" is a century, but "the 2000s" is a decade.
    unit = "century" if not decade and year < 2000 else "decade"
    return Interpretation(make_period(_make_date(context, year), unit), Kind.NUMBER)


def _interpret_century(match: re.Match[str], context: Context) -> Interpretation:
    start = _make_date(context, 100 * (int(match["ordinal"]) - 1))
    return Interpretation(make_period(start, "century"), Kind.DATE)


def _interpret_year(match: re.Match[str], context: Context) -> Interpretation:
    year = _expand_year(match[0], context.now)
    return Interpretation(Period(_make_date(context, year), _make_date(context, year + 1)), Kind.NUMBER)


def _interpret_weekday(match: re.Match[str], context: Context) -> Interpretation:
    day, shift = WEEKDAYS[match["name"].lower()], SHIFTS.get((match["shift"] or match["week"] or "").lower())
    today = get_calendar_period(context.now, "day").start
    if shift is None:
        # A future "on Monday", said on a Monday, is a week ahead.
        is_future = context.tense is Tense.FUTURE
        start = today + relativedelta(days=int(is_future), weekday=weekday(day, 1 if is_future else -1))
        return Interpretation(make_period(start, "day"), Kind.RECURRING)
    if match["week"] or not shift:
        start = get_calendar_period(today, "week", shift).start + relativedelta(days=day)
    else:
        start = today + relativedelta(days=shift, weekday=weekday(day, shift))
    return Interpretation(make_period(start, "day"), Kind.RELATIVE)


def _interpret_offset(match: re.Match[str], context: Context) -> Interpretation:
    direction = -1 if match[0].lower().endswith(("ago", "back")) else 1
    unit, shift = parse_unit(match["unit"]), direction * parse_count(match["count"])
    if unit in ("decade", "century"):
        period = get_calendar_period(context.now + get_duration(unit, shift), "year")
        return Interpretation(period, Kind.RELATIVE)
    return Interpretation(get_calendar_period(context.now, unit, shift), Kind.RELATIVE)


def _interpret_future_offset(match: re.Match[str], context: Context) -> Interpretation | None:
    """Resolve "in two days" in the future tense. In any other tense it is a duration."""
    return _interpret_offset(match, context) if context.tense is Tense.FUTURE else None


def _interpret_rolling(match: re.Match[str], context: Context) -> Interpretation | None:
    side, count = match["side"].lower(), match.groupdict().get("count")
    prefix = match.string[: match.start()].lower()
    is_verb = side == "last" and not prefix.endswith(("the ", "in ", "these ")) and _AUXILIARY.search(prefix)
    unit_count = parse_count(count or "1") * (1 if side in ("next", "coming") else -1)
    if is_verb or not unit_count:
        return None
    period = get_rolling_period(context.now, parse_unit(match["unit"]), unit_count)
    return Interpretation(period, Kind.RELATIVE)


def _interpret_to_date(match: re.Match[str], context: Context) -> Interpretation:
    start = get_calendar_period(context.now, (match["unit"] or "year").lower()).start
    return Interpretation(Period(start, get_calendar_period(context.now, "day").end), Kind.DATE)


def _interpret_calendar_unit(match: re.Match[str], context: Context) -> Interpretation:
    """Resolve "next month", "the year before last", and the unshifted "end of the week"."""
    shift = match.groupdict().get("shift", "").lower()
    period = get_calendar_period(context.now, match["unit"].lower(), _UNIT_SHIFTS.get(shift, 0))
    return Interpretation(period, Kind.RELATIVE if shift else Kind.RECURRING)


def _interpret_day_offset(match: re.Match[str], context: Context) -> Interpretation | None:
    """Resolve a named day. "The price today" means the present, but "what happened today" means the day."""
    name = match[0].lower()
    if name == "today" and context.tense is not Tense.FUTURE and not _PAST_QUESTION.match(match.string):
        return None
    return Interpretation(get_calendar_period(context.now, "day", _DAY_OFFSETS[name]), Kind.RELATIVE)


_NUMERIC_DATE = r"\d{4}-\d\d-\d\d(?:T[\d:]+Z?)?|\d{4}([/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}"
_PART_TRIGGERS = [name.split()[-1] for name in _YEAR_PARTS]
_HOLIDAY_TRIGGERS = ["christmas", "halloween", "eve", "new"]
_COUNTED = rf"(?P<count>{COUNT}) (?P<unit>{UNIT})"
_NOT_OF = r"\b(?! (?:of|before|after)\b)"  # "The last week of the war" is not relative to now.
_WITHIN_THE = r"(?<=in the )|(?<=over the )|(?<=during the )|(?<=for the )"
_NOT_POSSESSED = r"(?<!\bhis )(?<!\bher )(?<!\bmy )(?<!\bits )(?<!\btheir )(?<!was the )"
_SIDES = ("past", "last", "previous", "next", "coming")

RULES = [
    Rule([JOINED_DIGITS], _NUMERIC_DATE, _interpret_numeric_date),
    Rule(MONTHS, rf"{_DAYS}[ -](?:of )?(?P<month>{MONTH}){_OF_YEAR}", _interpret_days),
    Rule(MONTHS, rf"(?P<day>{'|'.join(SPELLED_DAYS)}) of (?P<month>{MONTH}){_OF_YEAR}", _interpret_days),
    Rule(MONTHS, rf"(?P<month>{MONTH}) (?:the )?{_DAYS}(?![.,:]\d){_OF_YEAR}", _interpret_days),
    Rule(_HOLIDAY_TRIGGERS, rf"(?:{SHIFT} )?(?P<name>{'|'.join(_HOLIDAYS)}){_OF_YEAR}", _interpret_year_part),
    Rule(_PART_TRIGGERS, rf"(?P<year>{_YEAR})[ -](?P<name>q[1-4]|h[12])\b(?! \d)", _interpret_year_part),
    Rule(_PART_TRIGGERS, rf"(?:{SHIFT} )?(?P<name>{'|'.join(_YEAR_PARTS)}){_OF_YEAR}", _interpret_year_part),
    Rule(MONTHS, rf"(?:{SHIFT} )?(?P<name>{MONTH}){_OF_YEAR}", _interpret_year_part),
    Rule([JOINED_DIGITS], rf"(?P<first>{_YEAR})(?: ?- ?|/)(?P<last>{_YEAR}|\d\d)", _interpret_year_pair),
    Rule([JOINED_DIGITS], rf"(?P<month>0?[1-9]|1[0-2])/(?P<year>{_YEAR})", _interpret_numeric_month),
    Rule([DECADE_DIGITS], r"(?P<century>1\d|20)?(?P<decade>\d0)'?s", _interpret_decade),
    Rule(SPELLED_DECADES, f"(?P<decade>{'|'.join(SPELLED_DECADES)})", _interpret_decade),
    Rule(["century"], r"(?P<ordinal>1\d|2[01])(?:st|th)[ -]century(?! fox| bc)", _interpret_century),
    Rule([FOUR_DIGITS], _YEAR, _interpret_year),
    Rule([SHORT_YEAR], r"(?<= ')\d\d", _interpret_year),
    Rule(
        WEEKDAYS,
        rf"(?:{SHIFT} )?(?P<name>{WEEKDAY_NAME})(?:,? (?:of )?(?P<week>last|this|next) week)?"
        rf"(?!,? (?:the )?(?:{DAY_OF_MONTH} (?:of )?)?(?:{MONTH}|\d{{4}}-))",
        _interpret_weekday,
    ),
    Rule(["ago", "back", "now"], rf"{_COUNTED} (?:ago|back(?=\W*$|,)|from now)", _interpret_offset),
    Rule([*UNITS, *(f"{unit}s" for unit in UNITS)], rf"in {_COUNTED}", _interpret_future_offset),
    Rule(
        ["last", "next"],
        rf"{_CALENDAR_UNIT} (?P<shift>before last|after next)(?! (?:{UNIT}))",
        _interpret_calendar_unit,
    ),
    Rule(_SIDES, rf"{_NOT_POSSESSED}(?P<side>{'|'.join(_SIDES)}) {_COUNTED}{_NOT_OF}", _interpret_rolling),
    Rule(
        _SIDES,
        rf"(?:{_WITHIN_THE}|(?=past))(?P<side>past|last|next|coming) (?!(?<=last )quarter|(?<=next )quarter)"
        rf"(?P<unit>{'|'.join(UNITS)}){_NOT_OF}",
        _interpret_rolling,
    ),
    Rule(["date", "ytd"], r"(?P<unit>month|quarter|year)[ -]to[ -]date|ytd", _interpret_to_date),
    Rule(
        _CALENDAR_UNITS,
        rf"{_NOT_POSSESSED}{SHIFT} (?:calendar )?{_CALENDAR_UNIT}\b(?! of\b)",
        _interpret_calendar_unit,
    ),
    Rule(
        _CALENDAR_UNITS,
        rf"(?:(?<=start of )|(?<=beginning of )|(?<=end of ))the {_CALENDAR_UNIT}\b(?! of\b| \d)",
        _interpret_calendar_unit,
    ),
    Rule([name.split()[-1] for name in _DAY_OFFSETS], "|".join(_DAY_OFFSETS), _interpret_day_offset),
]
TRIGGERS = frozenset(token for rule in RULES for token in rule.triggers)
