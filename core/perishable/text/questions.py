"""The properties of an English question that decide which version of a fact answers it."""

import re
from functools import lru_cache
from typing import NamedTuple

from perishable.text.tokenization import extract_stems

MAX_QUESTION_LENGTH = 400
ORDER_STEMS = frozenset(extract_stems("first original initial previous former upcoming"))

_AUXILIARY = re.compile(
    r"\b(?:(?P<past>did|was|were|had)"
    r"|(?P<perfect>ha(?:s|ve) (?:[\w']+ ){0,3}?(?:\w{2,}e[dn]|\w+ght|done|made|read|met|won))"
    r"|is|are|am|do|does|can|should|will)\b|\b(?:what|who|where|how)'s\b",
    re.IGNORECASE,
)
_PAST_SUBJECT_QUESTION = re.compile(
    r"^(?:who|what|which \w+|how many \w+) (?:\w+ed|wrote|won|built|gave|made)\b", re.I
)
_PRESENT_ADVERB = re.compile(r"\b(?:now|current(?:ly)?|today|still|yet|at the moment)\b", re.IGNORECASE)
_FUTURE = re.compile(
    r"\b(?:when|will|going to|plan\w*|upcoming|coming|next|future|soon|chang\w+)\b", re.IGNORECASE
)
_QUANTITY = re.compile(
    r"\b(?:how (?:many|much|long|often|old|far)|what (?:time|percentage|year)|when)\b", re.I
)
_AGGREGATE = re.compile(
    r"\b(?:total|combined|all|different|both|between"
    r"|(?:what|which)(?: \w+)? \w+[^s\W]s (?:do|did|has|have|are))",
    re.I,
)
_ORDERED_NOUN_PHRASE = re.compile(
    r"\b(?:latest|last|most recent|newest|first|earliest|next|upcoming) (?=\w)(.*)", re.I
)
_GENERIC_STEMS = frozenset(
    extract_stems(
        "talk discuss say said tell told mention speak spoke chat conversation happen thing time "
        "recent recently latest last newest first earliest initially originally next upcoming coming"
    )
)


class Question(NamedTuple):
    """A parsed question.

    Attributes:
        topic_stems: The stems of what "latest", "first" or "next" applies to.
        is_retrospective: Whether it asks what happened, which stays true however old the record is.
        is_past_tense: Whether it is retrospective and not in the present perfect, which includes today.
        is_prospective: Whether a statement that has not taken effect yet can answer it.
        is_aggregate: Whether it asks for a list or a sum, to which several passages contribute.
    """

    text: str
    stems: frozenset[str]
    topic_stems: frozenset[str]
    is_retrospective: bool
    is_past_tense: bool
    is_prospective: bool
    asks_quantity: bool
    is_aggregate: bool


@lru_cache(maxsize=1024)
def parse_question(text: str) -> Question:
    """Return the properties of the last `MAX_QUESTION_LENGTH` characters of `text`."""
    text = " ".join(text[-MAX_QUESTION_LENGTH:].split())
    auxiliary, ordered = _AUXILIARY.search(text), _ORDERED_NOUN_PHRASE.search(text)
    is_past = auxiliary.lastgroup if auxiliary else _PAST_SUBJECT_QUESTION.match(text)
    # "Has the parcel arrived?" asks about the present; "Which parcels have arrived?" about the past.
    is_status_check = text.lower().startswith(("has ", "have ")) or _PRESENT_ADVERB.search(text)
    return Question(
        text,
        stems=frozenset(extract_stems(text)),
        topic_stems=frozenset(extract_stems(ordered[1] if ordered else text)) - _GENERIC_STEMS,
        is_retrospective=bool(is_past and not is_status_check),
        is_past_tense=bool(is_past and not is_status_check and is_past != "perfect"),
        is_prospective=bool(_FUTURE.search(text)),
        asks_quantity=bool(_QUANTITY.search(text)),
        is_aggregate=bool(_AGGREGATE.search(text)),
    )
