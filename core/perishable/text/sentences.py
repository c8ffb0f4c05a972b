"""A passage as sentences without markup, each marked as an assertion or not."""

import html
import math
import re
from datetime import datetime
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from perishable.errors import require_extra
from perishable.facts.timestamps import TimeParser
from perishable.text.event_time import EventTime, parse_event_time
from perishable.text.tokenization import extract_stems, split_sentences, tokenize

MAX_TEXT_LENGTH = 100_000  # characters that are read of a passage
MAX_SENTENCE_LENGTH = 500
_MIN_CLAIM_TOKENS = 3
_MAX_CACHED_CHARACTERS = 5_000_000

_MARKUP = re.compile(r"[*_`<\[&]|^ *[-#>]", re.MULTILINE)
# Only known tags are removed: the "<String>" of a "List<String>" is content.
_INLINE_TAG = re.compile(r"</?(?:a|b|code|em|i|img|mark|span|strong|u)(?:\s[^<>]*)?/?>")
_BLOCK_TAG = re.compile(r"</?(?:blockquote|br|div|h\d|li|ol|p|pre|table|td|th|tr|ul)(?:\s[^<>]*)?/?>")
_QUOTE_OR_CODE = re.compile(r"(<blockquote>.*?</blockquote>|<pre>.*?</pre>)", re.DOTALL)
_NON_ASSERTION = re.compile(
    r"""[?\uff1f\u061f]\W*$|^["\u201c][^"\u201d]*["\u201d]$|[;{}]$|^(?:def|import|return) |\w == """
    r"|^(?:if|what if|suppose|supposing|imagine|maybe|perhaps|hypothetically|(?:i|we) (?:wonder|wish))\b"
    r"|(?-i:\b(?:might|would be|would have|may (?:be|move|change))\b)",
    re.IGNORECASE,
)
_ANAPHORA = re.compile(r"(?:it|this|that|(?:the )?(?:offer|code|deal)|valid|expires|ends)\b", re.IGNORECASE)
_ABSOLUTE_EXPIRY = re.compile(r"\b(?:valid|expir\w+)\b.*\b20\d\d\b", re.IGNORECASE)


class Sentence(NamedTuple):
    """`is_assertion` is False for a question, a hypothetical, a quotation and code."""

    text: str
    stems: frozenset[str]
    is_assertion: bool


class ParsedText(NamedTuple):
    """`claims` are the `sentences` that state a fact: assertions, except fragments such as "Big news."."""

    sentences: tuple[Sentence, ...]
    claims: tuple[Sentence, ...]
    stems: frozenset[str]
    length: int


@cached(LRUCache(_MAX_CACHED_CHARACTERS, lambda parsed: parsed.length), lock=Lock())
def parse_text(text: str) -> ParsedText:
    """Return the sentences of `text` that have a letter or a digit. Markdown and HTML are removed."""
    sentences = []
    for index, block in enumerate(_split_blocks(text[:MAX_TEXT_LENGTH])):
        for sentence in split_sentences(block):
            sentence = " ".join((sentence.capitalize() if sentence.isupper() else sentence).split())
            # A longer sentence is a list or a table, whose parts are compared separately.
            for start in range(0, len(sentence), MAX_SENTENCE_LENGTH):
                part = sentence[start : start + MAX_SENTENCE_LENGTH]
                if any(map(str.isalnum, part)):
                    is_assertion = (
                        index % 2 == 0 and any(map(str.isalpha, part)) and not _NON_ASSERTION.search(part)
                    )
                    sentences.append(Sentence(part, frozenset(extract_stems(part)), is_assertion))
    stems = frozenset[str]().union(*(sentence.stems for sentence in sentences))
    assertions = tuple(sentence for sentence in sentences if sentence.is_assertion)
    claims = tuple(sentence for sentence in assertions if len(tokenize(sentence.text)) >= _MIN_CLAIM_TOKENS)
    return ParsedText(
        tuple(sentences), claims or assertions, stems, min(len(text) + 1, _MAX_CACHED_CHARACTERS)
    )


def find_stated_time(
    parsed: ParsedText, time: float, time_parser: TimeParser, sentence: Sentence | None = None
) -> EventTime | None:
    """Return the event time of `sentence`, or of the whole text if it has one claim, recorded at `time`.

    A following sentence that refers back, as in "It expires on Friday.", is part of the claim.
    """
    claims = parsed.claims
    if len(claims) == 2 and _ANAPHORA.match(claims[1].text):
        candidates: tuple[Sentence, ...] = claims[::-1]
    elif sentence is not None:
        candidates = (sentence,) * sentence.is_assertion
    else:
        candidates = claims if len(claims) == 1 else ()
    for claim in candidates:
        if not math.isnan(time):
            event = parse_event_time(claim.text, time_parser.to_local(time), time_parser.day_first)
        else:  # only an absolute date can be resolved without the recording time
            reference = datetime(2000, 1, 1, tzinfo=time_parser.zone)
            event = _ABSOLUTE_EXPIRY.search(claim.text) and parse_event_time(
                claim.text, reference, time_parser.day_first
            )
        if event:
            return event
    return None


def _split_blocks(text: str) -> list[str]:
    """Return the plain text of `text` in blocks: those at odd indices are block quotes or code blocks."""
    if not _MARKUP.search(text):
        return [text]
    with require_extra("local"):
        from markdown_it import MarkdownIt

    blocks = _QUOTE_OR_CODE.split(MarkdownIt().render(text))
    return [html.unescape(_BLOCK_TAG.sub("\n\n", _INLINE_TAG.sub("", block))) for block in blocks]
