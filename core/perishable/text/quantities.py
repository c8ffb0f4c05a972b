"""Parses numbers with their units, and compares them across notations, units and simple arithmetic."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from dateutil.parser import parserinfo
from price_parser.parser import CURRENCY_CODES, parse_number
from text_to_num import alpha2digit, text2num

from perishable.text.tokenization import STOP_WORDS, stem_word

MONTHS = [names[-1] for names in parserinfo.MONTHS]
CURRENCY_NAMES = {symbol: unicodedata.name(symbol).split()[-2].lower() for symbol in "$¢£¥฿₣₤₦₩₪₫€₱₴₸₹₺₽₿"}
_CURRENCY_STEMS = frozenset(map(stem_word, CURRENCY_NAMES.values()))
CURRENCY, PERCENT = "[currency]", "[percent]"

# "quarter" is 4, "third" is 3, and so on, from the names of Unicode's vulgar fractions.
DENOMINATORS = {unicodedata.name(mark).split()[-1].lower(): 1 / unicodedata.numeric(mark) for mark in "½⅓¼⅕⅒"}
_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "m": 10**6, "bn": 10**9}
_SMALL_CARDINAL = re.compile(
    r"\b(?:zero|one|two|three|(?:four|five|six|seven|eight|nine|ten)(?=-))\b", re.IGNORECASE | re.ASCII
)
_NOTATION = re.compile(
    r"(?=\d)(?<![\d.:])(?P<is_money>(?<=[$€£]))?"
    r"(?:(?P<year>\d{4})-(?P<month>0[1-9]|1[0-2])-(?P<day>\d\d)(?:[Tt]00:00:00\S*)?"
    r"|(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::\d\d)?(?: ?(?i:[ap]m)\b)?| ?(?i:[ap]m)\b)"
    r"|(?:(?P<grouped>[1-9]\d{0,2}(?:(?:,\d\d){0,4}(?:[, \xa0\u202f]\d{3}){1,5}"
    r"|(?:\.\d{3}){2,5}|\.\d{3}(?=,\d))(?:[.,]\d\d?)?)|(?P<plain>\d{1,18}(?:\.\d{1,18}|,\d\d?)?))(?!\.?\d)"
    r"(?:(?P<suffix>[kKM]|(?(is_money)m|bn)|bn|st|nd|rd|th)\b| (?P<scale>1(?:000){1,4})\b)?)"
)
_SYMBOLS = "".join(CURRENCY_NAMES)
_QUANTITY = re.compile(
    r"(?=\d)(?<![\w.:])(?P<number>\d{1,18}(?:\.\d{1,18})?)(?![.:]?\d)"
    r"(?: [a-z]+(?= (?:hour|day|week|month|year)s\b))?"  # "5 working days"
    rf"(?:[ *-]{{0,3}}(?P<unit>[%{_SYMBOLS}]|[^\W\d_]{{1,20}}))?"
)
_UNIT_BEFORE = re.compile(rf"(?:(?P<currency>[{_SYMBOLS}]|\b[A-Z]{{3}}) ?|(?P<key>[^\W\d_]+): )\Z")
_FRACTION = re.compile(
    rf"\b(?:(?:[Aa]|[Oo]ne)[ -](?!half)|(?<!a )(?<!st )(?<!nd )(?=half(?! an?\b| past)))"
    rf"({'|'.join(DENOMINATORS)})\b"
)
_MAX_ROUNDING_ERROR, _MAX_ARITHMETIC_ERROR = 0.05, 0.002


class Quantity(NamedTuple):
    """A number, the term that `extract_terms` yields for it, and the adjacent unit or noun, if any."""

    term: str
    value: float
    unit: str

    @property
    def significant_digits(self) -> int:
        return len(self.term.replace(".", "").strip("0"))

    @property
    def rounding_error(self) -> float:
        """Half of the last non-zero digit's place value, and at most 5%. A year is exact."""
        if self.value.is_integer() and 1900 < self.value < 2100 and self.significant_digits > 1:
            return 0.0
        last_digit = 10.0 ** (math.floor(math.log10(self.value or 1)) - self.significant_digits + 1)
        return min(last_digit / 2, self.value * _MAX_ROUNDING_ERROR)


def normalize_numbers(text: str) -> str:
    """Return `text` with plain decimal numbers, fractions as percentages, month names and `h:mm` times."""
    text = _FRACTION.sub(lambda match: f"{100 / DENOMINATORS[match[1]]:.3g}%", text)
    # The threshold keeps "first", "second" and "third", which are seldom numbers, as words.
    text = alpha2digit(text.encode(errors="replace").decode(), "en", 4)
    text = _SMALL_CARDINAL.sub(lambda match: str(text2num(match[0].lower(), "en")), text)
    return _NOTATION.sub(_format_notation, text)


def _format_notation(match: re.Match[str]) -> str:
    if match["year"]:
        return f"{int(match['day'])} {MONTHS[int(match['month']) - 1]} {match['year']} "
    if match["hour"]:
        return f"{int(match['hour']) % 12}:{match['minute'] or '00'} "
    if match["grouped"]:
        number = parse_number("".join(match["grouped"].split())) or Decimal()
    else:
        number = Decimal(match["plain"].replace(",", "."))
    return f"{(number * int(match['scale'] or _SCALES.get(match['suffix'], 1))).normalize():f}"


def extract_quantities(text: str) -> list[Quantity]:
    """Return the quantities in `text`."""
    text, quantities = normalize_numbers(text).replace("°", " degrees "), []
    for match in _QUANTITY.finditer(text):
        before = _UNIT_BEFORE.search(text, max(0, match.start() - 12), match.start())
        currency, key = before.groups("") if before else ("", "")
        unit = currency if _is_currency(currency) else match["unit"] or key
        is_function_word = unit in STOP_WORDS and unit not in ("m", "s", "t", "d")
        quantities.append(Quantity(match["number"], float(match["number"]), "" if is_function_word else unit))
    return quantities


@lru_cache(maxsize=4_096)
def get_conversion_factor(source_unit: str, target_unit: str) -> float | None:
    """Return the factor that converts between two units, or None unless they measure the same dimension.

    All currencies count as one unit, since the exchange rate is unknown.
    """
    if stem_word(source_unit.lower()) == stem_word(target_unit.lower()):
        return 1.0
    (source, source_size), (target, target_size) = parse_unit(source_unit), parse_unit(target_unit)
    return source_size / target_size if source and source == target else None


@lru_cache(maxsize=4_096)
def parse_unit(unit: str) -> tuple[str, float]:
    """Return the dimension of `unit` and its size in base units. The dimension of a plain noun is empty."""
    if _is_currency(unit):
        return CURRENCY, 0.01 if stem_word(CURRENCY_NAMES.get(unit, unit).lower()) == "cent" else 1.0
    if unit.lower() in ("%", "percent", "pct"):
        return PERCENT, 1.0
    for spelling in (unit, unit.lower(), unit.upper()) if unit.isalpha() else ():
        if _load_unit_registry().parse_unit_name(spelling):
            size, base_unit = _load_unit_registry().get_root_units(spelling, check_nonmult=False)
            return str(base_unit), float(size)
    return "", 1.0


@lru_cache(maxsize=4_096)
def _is_currency(unit: str) -> bool:
    name = stem_word(unit.lower())
    return unit in CURRENCY_NAMES or unit.upper() in CURRENCY_CODES or name in _CURRENCY_STEMS


@cache
def _load_unit_registry() -> Any:
    import pint  # takes 0.5 s, and is needed only when two units differ

    return pint.UnitRegistry()


def is_restatement(stated: Quantity, source: Quantity) -> bool:
    """Return whether `stated` may be `source`, rounded or converted to another unit."""
    factor = get_conversion_factor(source.unit, stated.unit) if source.unit and stated.unit else 1.0
    if factor is not None:
        return abs(source.value * factor - stated.value) <= stated.rounding_error
    stated_dimension, source_dimension = parse_unit(stated.unit)[0], parse_unit(source.unit)[0]
    if stated_dimension and source_dimension:  # "30 miles" may begin "30 miles per hour"
        dimensions = {stated_dimension.partition(" /")[0], source_dimension.partition(" /")[0]}
        return stated.term == source.term and len(dimensions) == 1
    # An unknown unit may be a synonym or a translation, so the digits must rule out a coincidence.
    if stated.term == source.term:
        return stated.significant_digits > 2 or (len(stated.term) > 1 and not stated_dimension)
    is_count = not (stated_dimension or source_dimension)
    is_close = abs(source.value - stated.value) <= stated.rounding_error
    return is_close and (stated.significant_digits > 2 or (is_count and stated.value >= 1_000))


def is_derivable(result: Quantity, pairs: Iterable[tuple[Quantity, ...]], *, rounded: bool = False) -> bool:
    """Return whether one operation on one of the operand `pairs` gives `result`, if `rounded` within 5%."""
    error = result.value * _MAX_ARITHMETIC_ERROR
    if rounded or result.significant_digits > 1:
        error = max(error, result.rounding_error if rounded else min(result.rounding_error, 0.5))
    return any(
        abs(value - result.value) <= error
        for pair in pairs
        for left, right in (pair, pair[::-1])
        for value in _apply_operations(left, right, result.unit)
    )


def _apply_operations(left: Quantity, right: Quantity, result_unit: str) -> Iterator[float]:
    """Yield the sum, difference, product, ratio and percentages that can have the unit `result_unit`."""
    factor = get_conversion_factor(right.unit, left.unit)
    result_dimension = parse_unit(result_unit)[0]
    scale = get_conversion_factor(left.unit, result_unit) or (None if result_dimension else 1.0)
    if factor and right.value and not (scale and result_dimension not in ("", PERCENT)):
        ratio = left.value / (right.value * factor)
        yield from (100 * ratio, 100 * abs(ratio - 1)) if result_dimension == PERCENT else (ratio,)
    if scale is None:
        return
    value = left.value * scale
    if (
        factor
        or not (left.unit and right.unit)
        or not (parse_unit(left.unit)[0] or parse_unit(right.unit)[0])
    ):
        yield from (value + sign * right.value * (factor or 1) * scale for sign in (1, -1))
    if parse_unit(right.unit)[0] == PERCENT:
        yield from (
            value * percentage / 100 for percentage in (right.value, 100 - right.value, 100 + right.value)
        )
        yield 100 * value / (right.value or math.inf)
    elif right.value and not factor:
        yield from (value * right.value, value / right.value)
