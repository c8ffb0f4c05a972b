"""The temporal focus of a question: the interval, the versions and the order that it asks for."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, cast

from perishable.focus.disambiguation import COMPARISON_WITH_NOW, is_background, is_temporal
from perishable.focus.expressions import Context
from perishable.focus.intervals import Interval, find_mentions, normalize_punctuation
from perishable.focus.rules import TRIGGERS
from perishable.focus.translation import translate_expressions
from perishable.focus.vocabulary import (
    COUNT,
    MONTH,
    UNIT,
    WEEKDAY_NAME,
    compile_pattern,
    detect_question_tense,
    make_word_set,
)

MAX_QUESTION_LENGTH = 2_000

type Order = Literal["latest", "earliest", "previous", "upcoming"]


@dataclass(frozen=True, slots=True)
class Focus:
    """The time that a question is about.

    Attributes:
        start: The inclusive start of the interval, or None if it is open.
        end: The exclusive end of the interval, or None if it is open.
        mode: "present" if the question names no time, "period" if it names one point or range, and
            "all versions" if it compares times or asks how something changed.
        order: The position in time that the question asks for, as in "most recently" or "initially".
    """

    start: datetime | None = None
    end: datetime | None = None
    mode: Literal["present", "period", "all versions"] = "present"
    order: Order | None = None


_PRESENT = Focus()
_QUOTE_CHARACTER = re.compile("[\"`'/]")  # a tenth of the cost of searching for the pairs
_QUOTED = re.compile(r""""[^"]*"|`[^`]*`|(?<!\w)'(?!\d\ds)[^']*'(?!\w)|\w+://\S+""")
_HISTORY_TRIGGERS = make_word_set(
    "change changed evolve evolved evolution varied vary history timeline trend trended over versions "
    "previous past former ever"
)
_HISTORY = compile_pattern(
    r"\bhow (?:\w+ )?(?:has|have|had|did)\b.{1,100}?"
    r"\b(?<!the )(?<!\ba )(?:changed?|evolved?|var(?:y|ied)|trended)"
    r"(?=\W*$| (?:over|since|between|from|in|during|across|through\w*|after|before|last|this)\b)"
    r"|\b(?:over|through) (?:time|the years)\b(?! zone)"
    r"|\b(?:the|full|complete) (?:history|timeline|evolution|trend) (?:of|in)\b"
    r"|\b(?:price|version|change|revision|employment|job|address|salary|rate|status|ownership) history\b"
    r"|\b(?:all|every|list) (?:of )?(?:the |its |his |her |their |my |our )?"
    r"(?:previous|past|former|versions)\b"
    r"|\bever changed\b"
)
_NOT_HISTORY = compile_pattern(r"\b(?:will|would|how (?:do|can|should) (?:i|we|you)|how to)\b")
_ORDER_TRIGGERS = make_word_set(
    "latest newest recent recently lately last earliest first initial initially original originally "
    "previous previously former formerly use used upcoming coming next before"
)
_DETERMINER = r"(?:\b(?:the|my|our|your|his|her|their|its)|'s)"
_NOT_TIME_OR_NAME = rf"\b(?! (?:{COUNT}|few|half|names?|night|weekend|{UNIT}|{MONTH}|{WEEKDAY_NAME})\b)"
_ORDER = compile_pattern(
    r"(?P<latest>(?<!at the )\blatest\b|\b(?:newest|most recent|recently|lately|last time)\b)"
    r"|(?P<earliest>\b(?:initially|originally(?! from)|at first|(?<!at the )earliest)\b)"
    r"|(?P<previous>\b(?:previously|formerly|(?:i|we|he|she|they) used? to"
    r"|before (?:\w+ ){1,2}(?:changed|switched|moved|upgraded|updated))\b)"
    rf"|(?P<upcoming>\b(?:upcoming|coming up)\b|{_DETERMINER} next{_NOT_TIME_OR_NAME}(?! steps?\b))"
)
# In the present tense, "the first step" and "the last page" are positions in a list, not in time.
_PAST_ORDER = compile_pattern(
    rf"(?:{_DETERMINER}|\b(?:i|we|you|he|she|they)) (?:(?P<latest>last)"
    rf"|(?P<earliest>first|initial|original)|(?P<previous>previous|former)){_NOT_TIME_OR_NAME}"
)


def parse_focus(question: str, now: datetime | None = None) -> Focus:
    """Return the time that a question is about. An ambiguous question is about the present.

    Args:
        question: The question. Above 2,000 characters its dates are taken to belong to pasted material.
        now: The reference time, by default the clock's. Days follow its zone, which is UTC if it has none.
    """
    if len(question) > MAX_QUESTION_LENGTH:
        return _PRESENT
    question, tokens, _ = translate_expressions(question)
    has_time_trigger = not TRIGGERS.isdisjoint(tokens)
    has_history_trigger = not _HISTORY_TRIGGERS.isdisjoint(tokens)
    has_order_trigger = not _ORDER_TRIGGERS.isdisjoint(tokens)
    if not (has_time_trigger or has_history_trigger or has_order_trigger):
        return _PRESENT

    question = normalize_punctuation(question)
    if _QUOTE_CHARACTER.search(question):
        question = _QUOTED.sub("it", question)
    context = Context(question, tokens, _to_aware(now), detect_question_tense(question))
    is_history = has_history_trigger and _HISTORY.search(question) and not _NOT_HISTORY.search(question)
    order = _detect_order(context) if has_order_trigger and not is_history else None
    intervals = _find_intervals(context) if has_time_trigger else set()
    if not intervals:
        return Focus(mode="all versions" if is_history else "present", order=order)
    starts, ends = zip(*intervals, strict=True)
    return Focus(
        None if None in starts else min(starts),
        None if None in ends else max(ends),
        "all versions" if is_history or len(intervals) > 1 else "period",
        order,
    )


def _find_intervals(context: Context) -> set[Interval]:
    """Return the intervals that the question asks about. "After 2015 but before 2019" is one interval."""
    intervals = {
        interval
        for mention in find_mentions(context)
        if is_temporal(mention.expression, context) and not is_background(mention.expression, context)
        for interval in mention.intervals
    }
    starts = [start for start, end in intervals if start and not end]
    ends = [end for start, end in intervals if end and not start]
    if len(intervals) == 2 and starts and ends and starts[0] < ends[0]:
        intervals = {Interval(starts[0], ends[0])}
    if intervals and COMPARISON_WITH_NOW.search(context.text):
        intervals.add(Interval(context.now, None))
    return intervals


def _detect_order(context: Context) -> Order | None:
    match = _ORDER.search(context.text)
    if match is None and not context.tokens.isdisjoint(("did", "was", "were", "had")):
        match = _PAST_ORDER.search(context.text)
    return cast("Order", match.lastgroup) if match else None


def _to_aware(now: datetime | None) -> datetime:
    if now is None:
        return datetime.now(UTC)
    # Rebuilt, so that a pandas timestamp with nanoseconds gives plain datetimes.
    return datetime.combine(now.date(), now.time(), now.tzinfo or UTC)
