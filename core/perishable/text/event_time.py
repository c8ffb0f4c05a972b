"""Event time: the interval that a sentence states for itself, resolved against its recording time."""

import re
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from perishable.focus.disambiguation import is_temporal
from perishable.focus.expressions import Context, Kind
from perishable.focus.intervals import Interval, Mention, find_mentions, match_prefix, normalize_punctuation
from perishable.focus.periods import get_calendar_period, get_duration
from perishable.focus.rules import TRIGGERS
from perishable.focus.translation import translate_expressions
from perishable.focus.vocabulary import (
    COUNT,
    MONTH_NAME,
    PAST_VERB,
    UNIT,
    WEEKDAY_NAME,
    Tense,
    compile_pattern,
    parse_count,
    parse_unit,
)

MAX_SENTENCE_LENGTH, MAX_PASSAGE_LENGTH = 1_000, 10_000
# Without a year or a future tense, a date that is further ahead is more likely annual than a plan.
_MAX_PLAN_LEAD = timedelta(days=92)

_FILLER = rf"(?: (?:on|at|in|the|\d\d?(?::\d\d)? ?[ap]m|\d\d?:\d\d|noon|midnight|{WEEKDAY_NAME},?))* \Z"
_EXPIRY = r"(?:valid|good) (?:until|till|through|thru|to)|expires|expiry(?: date)?|will expire"
_END_PREFIX = compile_pattern(
    rf"\b(?:(?P<expiry>{_EXPIRY})|until|till|through|thru|ends|will end|lapses|runs out):?{_FILLER}"
)
_START_PREFIX = compile_pattern(
    r"\b(?:(?P<since>since)|effective(?: from)?|effect (?:from|on)|as (?:of|from)|starting|beginning|starts"
    rf"|begins|^from|(?P<from>from)):?{_FILLER}"
)
_NEXT_WEEKDAY = compile_pattern(f"next {WEEKDAY_NAME}")
_DURATION = compile_pattern(
    rf"\b(?:for (?:the next|another)|(?:expires?|ends?|lapses?|runs? out) in|valid for another) "
    rf"(?P<count>{COUNT}) (?P<unit>{UNIT})\b"
)
_RECURRENCE = compile_pattern(
    rf"\b(?:(?:{WEEKDAY_NAME}|{MONTH_NAME}) (?:until|till|through|thru)(?! \d)|every|each|annual(?:ly)?"
    r"|yearly|monthly|weekly|daily|always|usually|birthday|anniversary)\b"
)
_FINITE_VERB = compile_pattern(
    r"(?P<future>\b(?:will|going to|plans? (?:to|on)|upcoming|scheduled|due)\b|'ll\b"
    r"|(?:\b(?:is|are|am)|'m|'re) (?:\w+ )?\w+ing\b)"
    r"|(?P<present>\b(?:is|are|am)\b(?: (?:\w+ )?(?!scheduled)\w+ed\b)?"
    r"|\bha(?:s|ve) (?:an?|the|to|my)\b|'(?:m|re)\b)"
    rf"|\b(?:{PAST_VERB}|been\b|did\b)"
)


class EventTime(NamedTuple):
    """A half-open interval that a sentence states. None is an open end.

    Attributes:
        kind: "starts" if the statement holds from `start`, "ends" if it holds until `end`, and "period" if
            it holds between the two. "planned" is an event after the recording time, and "past" an event
            or a state before it; a statement about the past stays true.
    """

    start: datetime | None
    end: datetime | None
    kind: Literal["starts", "ends", "period", "planned", "past"]


def parse_event_time(sentence: str, recorded_at: datetime, day_first: bool | None = None) -> EventTime | None:
    """Return the interval that `sentence` states for itself, or None if it states none or a recurring one.

    Args:
        sentence: One sentence, in any language that `parse_focus` reads.
        recorded_at: The aware time at which it was written, against which relative dates are resolved.
        day_first: The order of day and month in 03/04/2026. If None, the interval covers both orders.
    """
    if len(sentence) > MAX_SENTENCE_LENGTH:
        return None
    times = _find_event_times(sentence, recorded_at, recorded_at.utcoffset(), day_first)
    starts, ends = ([time for time in times if time.kind == kind] for kind in ("starts", "ends"))
    if len(times) == 2 and starts and ends:
        return EventTime(starts[0].start, ends[0].end, "period")
    # Of several times, the one that ends last expires nothing early.
    return max(times, key=lambda time: (time.end is None, time.end or time.start), default=None)


def find_periods(text: str, recorded_at: datetime) -> tuple[Interval, ...]:
    """Return every date and range in the first 10,000 characters of `text`, resolved towards the past."""
    return _find_periods(text[:MAX_PASSAGE_LENGTH], recorded_at, recorded_at.utcoffset())


# Equal instants in different zones have different calendar days, so both caches are keyed by the offset too.
@lru_cache(maxsize=2048)
def _find_periods(text: str, now: datetime, _utc_offset: timedelta | None) -> tuple[Interval, ...]:
    text, tokens, _ = translate_expressions(text)
    context = Context(normalize_punctuation(text), tokens, now, Tense.PAST)
    mentions = (mention for mention in find_mentions(context) if _is_date(mention, context))
    return tuple(interval for mention in mentions for interval in mention.intervals)


@lru_cache(maxsize=8192)
def _find_event_times(
    sentence: str, now: datetime, _utc_offset: timedelta | None, day_first: bool | None
) -> tuple[EventTime, ...]:
    sentence, tokens, is_translated = translate_expressions(sentence)
    if TRIGGERS.isdisjoint(tokens):
        return ()
    text = normalize_punctuation(sentence)
    if duration := _DURATION.search(text):
        try:
            end = now + get_duration(parse_unit(duration["unit"]), parse_count(duration["count"]))
        except ValueError, OverflowError:
            return ()
        return () if _RECURRENCE.search(text) else (EventTime(None, end, "ends"),)
    # A date without a year has a past and a future occurrence; its preposition and the tense select one.
    past, future = (
        {
            mention.offset: mention
            for mention in find_mentions(Context(text, tokens, now, direction, day_first))
        }
        for direction in (Tense.PAST, Tense.FUTURE)
    )
    verbs = [] if is_translated else list(_FINITE_VERB.finditer(text))
    times = []
    for offset, mention in future.items():
        context = Context(text, tokens, now, _get_tense(verbs, offset), day_first)
        times.append(_classify_mention(past.get(offset), mention, context))
    return tuple(filter(None, times))


def _get_tense(verbs: list[re.Match[str]], offset: int) -> Tense:
    """Return the tense of the last verb before `offset`, or else of the first after it."""
    candidates = [verb for verb in verbs if verb.start() < offset][-1:] or verbs[:1]
    return Tense[(candidates[0].lastgroup or "past").upper()] if candidates else Tense.PRESENT


def _classify_mention(past: Mention | None, future: Mention, context: Context) -> EventTime | None:
    """Return the event time of one mention, given its resolutions towards the past and the future."""
    text, now = context.text, context.now
    expression = future.expression
    kind = expression.interpretation.kind
    if kind is not Kind.UNORDERED and not _is_date(future, context):
        return None
    if kind in (Kind.RECURRING, Kind.RELATIVE) and _RECURRENCE.search(text):
        return None
    is_past_tense = context.tense is Tense.PAST
    end_prefix, start_prefix = (
        match_prefix(prefix, text, future.offset) for prefix in (_END_PREFIX, _START_PREFIX)
    )
    if start_prefix and past and not future.is_range and not _is_provenance(start_prefix, future, context):
        earlier, later = (mention.intervals[0].start or now for mention in (past, future))
        is_nearer = context.tense is Tense.PRESENT and now - earlier < later - now
        return EventTime(
            earlier if is_past_tense or start_prefix["since"] or is_nearer else later, None, "starts"
        )
    mention = past if is_past_tense else future
    if mention is None:  # "in two days" in the past tense is a duration
        return None
    start, end = mention.intervals[0].start, mention.intervals[-1].end
    if end_prefix and end and not future.is_range:
        # On a Wednesday, "next Friday" is in two days or in nine. The later one expires nothing early.
        if _NEXT_WEEKDAY.match(text, future.offset) and end <= get_calendar_period(now, "week").end:
            end += timedelta(weeks=1)
        return EventTime(None, end, "ends" if end > now or end_prefix["expiry"] else "past")
    if end is None:
        return EventTime(start, None, "starts")
    if end <= now or (is_past_tense and (start is None or start <= now)):
        return EventTime(start, end, "past")
    if future.is_range and len(future.intervals) == 1:
        return EventTime(start, end, "period")
    if context.tense is Tense.PRESENT and not _is_plan(future, past, context):
        return None
    return EventTime(start, end, "planned")


def _is_provenance(prefix: re.Match[str], mention: Mention, context: Context) -> bool:
    """True for "a chair from 1950" and "I was away from May 3 to 9"; False for "it is free from 1 May"."""
    has_ended = mention.expression.interpretation.period.end <= context.now
    return bool(prefix["from"]) and (has_ended or context.tense is Tense.PAST)


def _is_date(mention: Mention, context: Context) -> bool:
    """Return whether `mention` is a date. A statement, unlike a question, dates events in any tense."""
    expression = mention.expression
    if is_temporal(expression, context._replace(tense=Tense.PAST)):
        return True
    has_day = any(map(str.isdigit, context.text[expression.start : expression.end]))
    return expression.interpretation.kind is Kind.RECURRING and has_day


def _is_plan(future: Mention, past: Mention | None, context: Context) -> bool:
    """Return whether a date in a present-tense sentence is one event, not a habit or the present itself."""
    start, end, (period, kind, _) = future.expression
    if past is None:  # "It ships in two days" is a duration.
        return False
    if kind is Kind.RECURRING:
        has_day = any(map(str.isdigit, context.text[start:end]))
        return has_day and period.start - context.now <= _MAX_PLAN_LEAD
    return kind is not Kind.NUMBER or period.start > context.now
