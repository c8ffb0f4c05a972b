"""Joins expressions into ranges, and applies their modifiers: "early", "since", "or later"."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from perishable.focus.expressions import Context, Expression, Interpretation, find_expressions
from perishable.focus.periods import Period, get_period_edge, get_period_part
from perishable.focus.rules import DIGIT_SHAPES, RULES
from perishable.focus.vocabulary import COUNT, compile_pattern, parse_count, parse_unit

_SEPARATORS = bytes(byte if chr(byte).isalnum() and byte < 128 else 32 for byte in range(256))
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_THE = r"(?:the )?(?:year |month of |period |')?"
_PART = (
    r"\b(?:(?P<third>early|mid|late|middle of)[ -]|(?P<edge>start|beginning|end|close) of "
    r"|(?P<half>first|1st|second|2nd|latter|last) half of "
    rf"|(?P<side>first|last|final) (?:(?P<count>{COUNT}) )?"
    rf"(?P<unit>(?:day|week|month|quarter|year)s?) of ){_THE}"
)
_PART_PREFIX = compile_pattern(rf"{_PART}\Z")
_LINK = r" ?- ?|,? (?:to|until|till|through|thru|up to|(?P<listed>and|or|versus|vs\.?)) "
_CONNECTOR = compile_pattern(rf"(?:{_LINK}){_THE}(?:{_PART})?")
_BETWEEN = compile_pattern(rf"\bbetween {_THE}(?:{_PART})?\Z")
_BOUND_PREFIX = compile_pattern(
    r"\b(?:(?P<since>since|(?:starting|beginning)(?: in| from| on)?|on or after|not before|no earlier than)"
    r"|(?P<until>until|till|up to(?: and including)?|by|through|thru|on or before|no later than|not after)"
    r"|(?P<before>before|prior to|pre|earlier than|older than|more than)"
    rf"|(?P<after>after|post|later than|newer than))[ -]{_THE}\Z"
)
_BOUND_SUFFIX = compile_pattern(
    r"(?P<since> onwards?| forward| on(?=\W*$|,)| (?:or|and) (?:later|after|beyond)(?=\W*$|,)"
    r"| (?:to|until|till|through|and) (?:now|today|date|(?:the )?present))\b"
    r"|(?P<until> (?:or|and) (?:earlier|before)(?=\W*$|,))"
)
_THIRDS = {"early": 0, "mid": 1, "middle of": 1, "late": 2}
_MAX_PREFIX_LENGTH = 40


class Interval(NamedTuple):
    """A half-open interval. None is an open end."""

    start: datetime | None
    end: datetime | None


class Mention(NamedTuple):
    """An expression or a range of two, with its modifiers applied.

    Attributes:
        offset: Where the mention starts, including a modifier such as "early" but not a preposition.
        intervals: Two for a list ("2019 and 2021"), otherwise one.
    """

    expression: Expression
    offset: int
    intervals: tuple[Interval, ...]
    is_range: bool = False


def extract_tokens(text: str) -> set[str]:
    """Return the lowercase ASCII words of `text`, and the names of the digit shapes in it."""
    tokens = set(text.lower().encode(errors="replace").translate(_SEPARATORS).decode().split())
    if not "".join(tokens).isalpha():
        tokens.update(shape for shape, pattern in DIGIT_SHAPES.items() if pattern.search(text))
    return tokens


def normalize_punctuation(text: str) -> str:
    """Return `text` with single spaces, and with ASCII quotation marks and dashes."""
    text = " ".join(text.split())
    return text if text.isascii() else text.translate(_PUNCTUATION)


def find_mentions(context: Context) -> Iterator[Mention]:
    """Yield the mentions in text order, including those that may be amounts or names."""
    text, expressions = context.text, find_expressions(context, RULES)
    while expressions:
        first = expressions.pop(0)
        offset, period = _apply_part(first, text)
        connector = _CONNECTOR.fullmatch(text, first.end, expressions[0].start) if expressions else None
        if connector is None:
            yield Mention(first, offset, (_apply_bound(period, text, offset, first.end),))
            continue
        last = expressions.pop(0)
        first = _align_year(first, last, is_first=True)
        last = _align_year(last, first, is_first=False)
        periods = [_apply_part(expression, text)[1] for expression in (first, last)]
        starts, ends = zip(*periods, strict=True)
        is_list = connector["listed"] and not match_prefix(_BETWEEN, text, first.start)
        intervals = map(Interval._make, periods if is_list else [(min(starts), max(ends))])
        yield Mention(_merge_range(first, last), offset, tuple(intervals), is_range=True)


def match_prefix(pattern: re.Pattern[str], text: str, offset: int) -> re.Match[str] | None:
    """Search for `pattern` in the few words of `text` that end at `offset`."""
    return pattern.search(text, max(0, offset - _MAX_PREFIX_LENGTH), offset)


def _align_year(expression: Expression, other: Expression, *, is_first: bool) -> Expression:
    """Give a range end without a year the year that keeps the order, as in "November to February 2021"."""
    resolve_in_year, anchor = expression.interpretation.resolve_in_year, other.interpretation.period.start
    if resolve_in_year is None:
        return expression
    with suppress(ValueError):  # 29 February
        period = resolve_in_year(anchor.year)
        if period.start > anchor if is_first else period.start < anchor:
            period = resolve_in_year(anchor.year + (-1 if is_first else 1))
        return expression._replace(interpretation=expression.interpretation._replace(period=period))
    return expression


def _merge_range(first: Expression, last: Expression) -> Expression:
    """Return one expression for both ends of a range, with the kind of the less ambiguous end."""
    earlier, later = sorted([first.interpretation.period, last.interpretation.period])
    kind = min(first.interpretation.kind, last.interpretation.kind)
    return Expression(first.start, last.end, Interpretation(Period(earlier.start, later.end), kind))


def _apply_bound(period: Period, text: str, start_offset: int, end_offset: int) -> Interval:
    """Return `period`, or the open interval that a word such as "since" or "onwards" makes of it."""
    start, end = period
    bound = _BOUND_SUFFIX.match(text, end_offset) or match_prefix(_BOUND_PREFIX, text, start_offset)
    if bound and bound.lastgroup == "before" and text[start_offset:].lower().startswith("end of"):
        return Interval(None, end)
    intervals = {"since": (start, None), "until": (None, end), "before": (None, start), "after": (end, None)}
    return Interval(*intervals[bound.lastgroup]) if bound and bound.lastgroup else Interval(start, end)


def _apply_part(expression: Expression, text: str) -> tuple[int, Period]:
    """Return the offset of a modifier such as "early" or "first half of", and the subperiod it selects."""
    period = expression.interpretation.period
    part = match_prefix(_PART_PREFIX, text, expression.start)
    if part is None:
        return expression.start, period
    if part["third"]:
        period = get_period_part(period, _THIRDS[part["third"].lower()], 3)
    elif part["half"]:
        period = get_period_part(period, int(part["half"].lower() not in ("first", "1st")), 2)
    elif part["side"]:
        count = max(parse_count(part["count"] or "1"), 1)
        period = get_period_edge(period, parse_unit(part["unit"]), count, part["side"].lower() == "first")
    else:
        days = (period.end - period.start).days
        unit = "year" if days > 1000 else "month" if days > 80 else "week" if days > 20 else "day"
        period = get_period_edge(period, unit, 1, part["edge"].lower() in ("start", "beginning"))
    return part.start(), period
