"""English words for counts, units and calendar names, and tense detection."""

import re
from enum import Enum, auto

from dateutil.parser import parserinfo

from perishable.focus.periods import UNITS


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` as case-insensitive and ASCII-only, so that `str.lower` of a match is a table key."""
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


def make_word_set(words: str) -> frozenset[str]:
    """Return the set of whitespace-separated `words`."""
    return frozenset(words.split())


MONTHS = {name.lower(): month for month, names in enumerate(parserinfo.MONTHS, 1) for name in names}
WEEKDAYS = {names[-1].lower(): day for day, names in enumerate(parserinfo.WEEKDAYS)}
SHIFTS = {"last": -1, "previous": -1, "this past": -1, "this coming": 1, "this": 0, "current": 0, "next": 1}
ORDINALS = {"first": 1, "second": 2, "third": 3, "fourth": 4, "1st": 1, "2nd": 2, "3rd": 3, "4th": 4}

_SMALL = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL += " seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: count for count, word in enumerate(_SMALL.split(), 1)}
_COUNTS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_PHRASED_COUNTS = {"a": 1, "an": 1, "a couple of": 2, "couple of": 2, "a dozen": 12, "a hundred": 100}

SHIFT = f"(?P<shift>{'|'.join(SHIFTS)})"
DAY_OF_MONTH = r"[0-3]?\d(?:st|nd|rd|th)?"
MONTH_NAME, WEEKDAY_NAME = (f"(?:{'|'.join(names)})" for names in (MONTHS, WEEKDAYS))
MONTH = rf"{MONTH_NAME}\b(?:\.(?= \d))?"
UNIT = rf"(?:{'|'.join(UNITS)})s?|centuries"
COUNT = (
    rf"(?<![\d.,])\d{{1,4}}|(?:{_TENS.replace(' ', '|')})(?:[ -](?:{'|'.join(_SMALL.split()[:9])}))?"
    rf"|{_SMALL.replace(' ', '|')}|(?<!half ){'|(?<!half )'.join(_PHRASED_COUNTS)}"
)
PAST_VERB = (
    r"(?:\w{2,}[^e\W]ed|agreed|used|was|were|had|began|bought|built|came|chose|gave|got|held|led|left|lost|made|met"
    r"|paid|ran|said|saw|sent|sold|spent|took|told|went|won|wrote)\b"
)

_DAY_NAMES = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
SPELLED_DAYS = {name: day for day, name in enumerate(_DAY_NAMES.split(), 1)}
SPELLED_DAYS |= {f"twenty-{name}": 20 + day for name, day in SPELLED_DAYS.items() if day < 10}
SPELLED_DAYS |= {"thirtieth": 30, "thirty-first": 31}
SPELLED_DECADES = {f"{word[:-1]}ies": count for word, count in _COUNTS.items() if count >= 20}


def parse_count(text: str) -> int:
    """Return the integer value of a match of `COUNT`."""
    if text.isdigit():
        return int(text)
    return _PHRASED_COUNTS.get(text.lower()) or sum(_COUNTS[word] for word in re.split("[ -]", text.lower()))


def parse_unit(text: str) -> str:
    """Return the key in `UNITS` for a match of `UNIT`."""
    return text.lower().replace("ies", "y").removesuffix("s")


class Tense(Enum):
    PAST = auto()
    PRESENT = auto()
    FUTURE = auto()


_FUTURE = compile_pattern(
    r"\b(?:will|going to|upcoming|(?:is|are) (?:\w+ ){0,3}(?:scheduled|planned|due))\b|'ll\b"
)
_PAST = compile_pattern(r"\b(?:was|were|did|had|has been|have been|since|as of)\b")
_PRESENT = compile_pattern(
    r"\b(?:is|are|am|do|does|can|could|should|would|may i|to (?:do|see|visit))\b|(?:what|who)'s\b"
)


def detect_question_tense(question: str) -> Tense:
    """Return the tense of the auxiliary verbs, or `PAST` if there is none, as in "sales in March"."""
    if _PAST.search(question):
        return Tense.PAST
    if _FUTURE.search(question):
        return Tense.FUTURE
    return Tense.PRESENT if _PRESENT.search(question) else Tense.PAST
