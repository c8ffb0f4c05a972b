"""Parsing and formatting of timestamps, which are represented as seconds since the Unix epoch."""

import calendar
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from perishable.errors import InputError
from perishable.facts.arrays import Floats
from perishable.facts.values import to_scalar

DAY = 86_400.0
MISSING = (math.nan, 0.0)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIN_SECONDS, _MAX_SECONDS = -62_135_510_400.0, 253_402_214_400.0  # a day inside datetime's range
_END_OF_DAY = time(23, 59, 59, 999_000)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_COMPACT_FORMATS = {8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)([/.-]) ?(\d\d?)\2 ?\d\d")
_TIME_OF_DAY = re.compile(r"\d[:hT時时시]|\d ?[ap]\.?m\b|\d{9}", re.IGNORECASE)
# dateutil reverses the sign of GMT+0200, as POSIX does, and rejects a trailing comment or [zone]. A PDF date
# is a compact ISO timestamp with a prefix and apostrophes in its offset: D:20260815103000+02'00'.
_DECORATION = re.compile(
    r"(?:GMT|UTC)(?=[+-]\d)|(?<=\d{4}) \([^()]*\)$|(?<=[\dZ])\[[\w/+-]+\]$|^D:|(?<=Z)00'00'?$|(?<=\d\d)'"
)
_MAX_TEXT_LENGTH = 100
_MAX_YEARS_AHEAD = 20  # of a two-digit year
_ISO_HINT = "write it like 2026-08-31 or 2026-08-31T14:05:00Z"


class AmbiguousDateError(ValueError):
    """The order of day and month in a date such as 03/04/2026 is unknown."""


@dataclass(frozen=True)
class TimeParser:
    """Parses timestamps, with a default `zone` and an optional order of day and month."""

    zone: tzinfo = UTC
    day_first: bool | None = None

    def parse(self, raw: Any) -> tuple[float, float]:
        """Return `(start, span)` in seconds, or `MISSING`. Only a bare year or month has a nonzero span.

        Raises:
            ValueError: `raw` is not a timestamp. The message is a hint.
        """
        if isinstance(raw, str):
            return self._parse_text(raw)
        if isinstance(raw, np.datetime64):
            return self._parse_text("" if np.isnat(raw) else str(raw))
        if isinstance(raw, datetime):
            return self._to_instant(raw) if raw == raw else MISSING  # NaT is a datetime too
        if to_scalar(raw) is None:
            return MISSING
        return self._parse_text(raw.isoformat() if isinstance(raw, date) else str(raw))

    def parse_instant(self, raw: Any, parameter: str) -> float:
        """Parse the argument `raw` of `parameter`. A year or month gives its last instant."""
        try:
            start, span = (self.infer_day_order([raw]) if isinstance(raw, str) else self).parse(raw)
            if math.isnan(start):
                raise ValueError(_ISO_HINT)
        except ValueError as error:
            raise InputError(f"{parameter}={raw!r} is not a time: {error}.", parameter) from None
        return start + span

    def parse_as_of(self, raw: Any) -> float:
        """Parse an `as_of` argument. A year, month or date gives its last instant in `zone`."""
        seconds = self.parse_instant(raw, "as_of")
        if not is_date_only(raw):
            return seconds
        return datetime.combine(self.to_local(seconds), _END_OF_DAY, self.zone).timestamp()

    def parse_column(self, column: Sequence[Any]) -> tuple[Floats, Floats, dict[int, str]]:
        """Return `(starts, spans, errors)`. `errors` maps each invalid row, whose start is NaN, to a hint."""
        with suppress(TypeError, ValueError, OverflowError):
            return self._parse_iso_column(column), np.zeros(len(column)), {}
        starts, spans, errors = [np.nan] * len(column), [0.0] * len(column), {}
        inferred_parser = None
        for row, raw in enumerate(column):
            try:
                try:
                    starts[row], spans[row] = self.parse(raw)
                except AmbiguousDateError:
                    inferred_parser = inferred_parser or self.infer_day_order(column)
                    starts[row], spans[row] = inferred_parser.parse(raw)
            except (ValueError, OverflowError) as error:
                errors[row] = str(error)
        return np.array(starts), np.array(spans), errors

    def infer_day_order(self, column: Iterable[Any]) -> TimeParser:
        """Return a parser with `day_first` set, if dates such as 25/04/2026 in `column` agree on it."""
        if self.day_first is not None:
            return self
        matches = (_DAY_AND_MONTH.match(raw) for raw in column if isinstance(raw, str))
        pairs = [(int(match[1]), int(match[3])) for match in matches if match]
        orders = {first > second for first, second in pairs if max(first, second) > 12}
        return replace(self, day_first=orders.pop()) if len(orders) == 1 else self

    def to_local(self, seconds: float) -> datetime:
        """Return the datetime in `zone`, with a fixed offset so that subtraction is correct across DST."""
        if self.zone is UTC:
            return to_datetime(seconds)
        moment = to_datetime(seconds).astimezone(self.zone)
        return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta()), fold=0)

    def _parse_iso_column(self, column: Sequence[str]) -> Floats:
        moments = list(map(datetime.fromisoformat, column))
        if not all(map(attrgetter("tzinfo"), moments)):
            if set(map(itemgetter(4), column)) != {"-"}:
                raise ValueError("fromisoformat misreads epoch times, such as 1701011200000")
            moments = list(map(self._add_zone, moments))
        return np.fromiter(map(datetime.timestamp, moments), float, len(moments))

    def _add_zone(self, moment: datetime) -> datetime:
        return moment if moment.tzinfo else datetime.combine(moment, moment.time(), self.zone)

    def _to_instant(self, moment: datetime) -> tuple[float, float]:
        return self._add_zone(moment).timestamp(), 0.0

    def _to_range(self, year: int, month: int | None = None) -> tuple[float, float]:
        last_day = date(year, month or 12, calendar.monthrange(year, month or 12)[1])
        start = datetime(year, month or 1, 1, tzinfo=self.zone).timestamp()
        return start, datetime.combine(last_day, _END_OF_DAY, self.zone).timestamp() - start

    def _parse_text(self, text: str) -> tuple[float, float]:
        if text[4:5] == "-":
            try:
                return self._to_instant(datetime.fromisoformat(text))
            except ValueError:
                pass
        text = text.strip()
        if not text:
            return MISSING
        if _NUMBER.fullmatch(text):
            return self._parse_number(float(text))
        return self._parse_words(_DECORATION.sub("", text[:_MAX_TEXT_LENGTH]))

    def _parse_number(self, number: float) -> tuple[float, float]:
        digits = f"{number:.0f}" if number.is_integer() and number > 0 else ""
        if len(digits) == 4:
            return self._to_range(int(digits))
        if len(digits) in _COMPACT_FORMATS:
            try:
                return self._to_instant(datetime.strptime(digits, _COMPACT_FORMATS[len(digits)]))
            except ValueError:
                raise ValueError(_ISO_HINT) from None
        if 20_000 <= number < 80_000:  # a spreadsheet serial date from 1954 to 2119
            return self._to_instant(_SPREADSHEET_EPOCH + timedelta(days=number))
        for units_per_second in (1, 1e3, 1e6, 1e9):
            if 1e8 <= abs(number) / units_per_second < 1e11:
                return number / units_per_second, 0.0
        raise ValueError(_ISO_HINT)

    def _parse_words(self, text: str) -> tuple[float, float]:
        from dateutil import parser

        day_first = self._is_day_first(text)
        try:
            # A component that the text omits differs between the two results.
            moment, alternative = (
                parser.parse(text, default=default, dayfirst=day_first, tzinfos=_get_named_zone)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            )
        except ValueError, OverflowError:
            return self._parse_localized(text, day_first)
        if moment.year != alternative.year:
            raise ValueError(f"it has no year; {_ISO_HINT}")
        if moment.year > get_utc_now().year + _MAX_YEARS_AHEAD and str(moment.year) not in text:
            moment = moment.replace(year=moment.year - 100)  # 70 is 1970
        if moment.day == alternative.day:
            return self._to_instant(moment)
        return self._to_range(moment.year, moment.month if moment.month == alternative.month else None)

    def _parse_localized(self, text: str, day_first: bool) -> tuple[float, float]:
        """Parse other languages and zone abbreviations with dateparser, which is far slower than dateutil."""
        years = re.findall(r"(?<!\d)\d{4}(?!\d)", text)
        if not years:
            raise ValueError(_ISO_HINT)
        from dateparser.date import DateDataParser

        order = {"DATE_ORDER": "DMY" if day_first else "MDY"} if _DAY_AND_MONTH.match(text) else {}
        result = DateDataParser(settings={"PARSERS": ["absolute-time"], **order}).get_date_data(text)
        moment = result.date_obj
        if moment is None or moment.year not in map(int, years) or result.period == "quarter":
            raise ValueError(_ISO_HINT)
        if result.period == "day":
            return self._to_instant(moment)
        return self._to_range(moment.year, moment.month if result.period == "month" else None)

    def _is_day_first(self, text: str) -> bool:
        match = _DAY_AND_MONTH.match(text)
        if match is None or int(match[1]) == int(match[3]):
            return False
        if self.day_first is None:
            raise AmbiguousDateError(
                "it is ambiguous whether the day or the month comes first; set day_first=True or False"
            )
        if int(match[3 if self.day_first else 1]) > 12:
            raise ValueError(f"it does not fit day_first={self.day_first}; {_ISO_HINT}")
        return self.day_first


def _get_named_zone(name: str | None, offset: int | None) -> tzinfo | int | None:
    if offset is not None or name is None:
        return offset
    from dateutil import tz

    zone = tz.gettz(name)
    if zone is None:
        raise ValueError(name)
    return zone


def is_date_only(raw: Any) -> bool:
    """Return whether the valid timestamp `raw` has no time of day."""
    text = str(raw).strip()
    if _NUMBER.fullmatch(text):
        return float(text).is_integer() and 0 < float(text) < 1e8
    return not _TIME_OF_DAY.search(text)


def to_datetime(seconds: float) -> datetime:
    """Return the UTC datetime for `seconds`, clamped to the representable range."""
    if 0 <= seconds < 3e10:  # the range that every platform supports
        return datetime.fromtimestamp(seconds, UTC)
    return _EPOCH + timedelta(0, min(max(seconds, _MIN_SECONDS), _MAX_SECONDS))


def format_timestamp(seconds: float, span: float = 0.0) -> str | None:
    """Return ISO text that parses to the same instant or range, or None if `seconds` is not finite."""
    if not math.isfinite(seconds):
        return None
    if span:
        return to_datetime(seconds + span / 2).strftime("%Y" if span > 32 * DAY else "%Y-%m")
    return to_datetime(seconds).isoformat()


def to_timedelta(days: float) -> timedelta | None:
    """Return `days` as a timedelta, or None if it is too large to represent."""
    return timedelta(days=days) if days < timedelta.max.days else None


def get_utc_now() -> datetime:
    return datetime.now(UTC)
