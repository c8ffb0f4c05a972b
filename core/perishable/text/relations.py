"""Whether one of two similar documents with different names replaces the other, by their names and titles."""

import re
from enum import IntEnum
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple
from urllib.parse import unquote

from perishable.text.duplicates import Revision
from perishable.text.shingles import shingle_text, strip_markup
from perishable.text.sources import STANDING_DOCUMENT
from perishable.text.tokenization import split_sentences, tokenize

COPY_GAP = 3600.0
"""The least difference, in seconds, between the dates of two copies that tells their order."""

# An inner extension must be a file type, since "leave.uk.md" names a locale.
_EXTENSIONS = re.compile(
    r"(?:\.(?:docx?|html?|md|pdf|pptx?|rst|tar|txt|xlsx?)){0,2}\.[a-z]{2,8}$|\btmp\w{6,10}\b"
)
_SECTION_NUMBER = re.compile(
    r"(?:annex|appendix|article|chapter|clause|lesson|module|part|section)[-_ ][\d.]+"
)
_INACTIVE_WORD = re.compile(
    r"alt|ancien|antiguo|archiv(?:e[ds]?|o)?|backups?|bak|deprecated|drafts?|entwurf|legacy|obsolete|old"
    r"|outdated|previous|superseded"
)
_LATER_WORD = re.compile(r"current|final|latest|neu|new|nouveau|nuevo|revised|updated|(?:v|rev)(?![01]$)\d+")
_VERSION_WORD = re.compile(
    rf"(?:{_INACTIVE_WORD.pattern}|{_LATER_WORD.pattern}|copi[ae]|copy|kopie|of|rev|v|ver|version|q|fy)\d*"
    r"|(?:19|20)\d\d(?:\d\d){0,5}|\d\d?"
)
_GENERATED_ID = re.compile(r"[\da-f]{8,}|[\da-f]{4}|(?=.*\d.*\d)\w{8,}|\d+")
_UPLOAD_WORD = re.compile(r"(?<![a-z])(?:upload(?:s|ed)?|te?mp|cache|blobs?|attachments?)(?![a-z])")
_GENERIC_WORD = re.compile(
    rf"{STANDING_DOCUMENT}|{_UPLOAD_WORD.pattern}|data|doc(?:ument)?s?|export|files|wiki"
)
# "v2.1", "api-2.1", "docs/2.1/", or the "(2)" that a file manager appends to a copy.
_VERSION = re.compile(
    r"(?:(?<![a-z\d])(?:v|ver|version|rev)[ _.-]?|\((?=\d+\))|(?<=[-_ ])(?=\d+\.\d)"
    r"|(?<=/)(?=\d+(?:\.\d+){1,2}(?:/|$)))(\d{1,6}(?:\.\d{1,6})*)"
)
_DATE = re.compile(
    r"(?<!\d)(?:\d\d?[-_.]){0,2}(?:19|20)\d\d(?:[-_./]?(?:0[1-9]|1[0-2])(?:[-_./t]?[0-5]\d){0,4})?(?!\d)"
)
_PERIOD = re.compile(
    rf"{_DATE.pattern}|(?<![a-z])(?:q|h|k?w|week|fy|sprint)[ _-]?\d\d?(?!\d)"
    r"|\b(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t?[eo]m?ber)?\b"
)
_KIND = re.compile(
    rf"(?P<standing>{STANDING_DOCUMENT})|(?P<release>release|change.?log|what.{{0,3}}new|upgrad|migrat)"
    r"|(?P<series>report(?!ing)|minutes|meeting|agenda|stand.?up|retro|news|blog|journal|invoice|statement"
    r"|results|earnings|budget|incident|post.?mortem|weekly|monthly|quarterly|bericht|protokoll|rapport"
    r"|compte.rendu|\binforme|\bacta|relatório|отчёт|отчет|протокол|报告|報告|纪要|議事録|보고서|회의록)"
)
_MAX_RECORD_ID_DIGITS = 8  # a longer number in a file name is more likely a timestamp or a checksum
_MAX_TITLE_WORDS, _MAX_HEADING_WORDS, _MAX_OPENING_WORDS, _MAX_HEADING_LENGTH = 3, 9, 30, 60


class Relation(IntEnum):
    """How a document relates to a newer one with similar text, in ascending evidence of a replacement."""

    NONE = 0
    """It is not the older one, or they apply one template to different subjects, such as two offices."""
    SERIES = 1
    """They are issues for different periods, such as annual reports. Each stays true of its own period."""
    UNCERTAIN = 2
    """The newer one may replace it."""
    REVISION = 3
    """The newer one replaces it."""


class ParsedName(NamedTuple):
    """What the path or title of a document says about it.

    Attributes:
        text: The name in lower case, without file extensions and temporary file names.
        inactive_count: The number of words that mark a copy which is not in force, such as "archive".
        version, date: The numbers of its last version and its last date, such as (2, 1) for "api_v2.1.md".
        rank: 1 if a word marks a later copy ("final"), -1 if one marks any other copy, and otherwise 0.
        record_ids: The ids that may identify a subject, as in "contracts/10231.pdf". Dates, versions, hashes
            in a file name and the ids of uploads identify only a copy.
    """

    text: str
    words: frozenset[str]
    inactive_count: int
    version: tuple[int, ...]
    date: tuple[int, ...]
    rank: int
    record_ids: frozenset[str]


@lru_cache(maxsize=4096)
def parse_name(source: str) -> ParsedName:
    """Return the features of the path, URL or title `source`."""
    text = _EXTENSIONS.sub("", (path := unquote(source[:1000]).lower().replace("\\", "/")))
    text = _SECTION_NUMBER.sub(lambda match: match[0].replace(".", "-"), text)  # which is no version
    words = frozenset(tokenize(text))
    undated = _DATE.sub(" ", text)
    version, date = "".join(_VERSION.findall(undated)[-1:]), "".join(_DATE.findall(text)[-1:])
    directory, _, name = _VERSION.sub(" ", undated).rpartition("/")
    directory_ids, ids = (list(filter(_GENERATED_ID.fullmatch, tokenize(part))) for part in (directory, name))
    is_hash = not all(word.isdigit() and len(word) <= _MAX_RECORD_ID_DIGITS for word in ids)
    return ParsedName(
        text,
        words,
        inactive_count=sum(1 for word in tokenize(path) if _INACTIVE_WORD.fullmatch(word)),
        version=tuple(map(int, tokenize(version))),
        date=tuple(map(int, re.findall(r"\d\d?", date))) if re.match(r"\d{4}", date) else (),
        rank=1 if any(map(_LATER_WORD.fullmatch, words)) else -any(map(_VERSION_WORD.fullmatch, words)),
        record_ids=frozenset(() if _UPLOAD_WORD.search(text) else directory_ids + ids * (not is_hash)),
    )


def classify_order(older: Revision, newer: Revision) -> Relation:
    """Return how certain it is that `newer` follows `older`, which has another source.

    Copying a file or cloning a repository resets its date, so names take precedence: an archived copy or a
    draft precedes an unmarked file, and a lower version number or date precedes a higher one.
    """
    old, new, gap = parse_name(older.source), parse_name(newer.source), newer.time - older.time
    if old.inactive_count != new.inactive_count:
        return Relation.REVISION if old.inactive_count > new.inactive_count else Relation.NONE
    for old_numbers, new_numbers in ((old.version, new.version), (old.date, new.date)):
        if () < new_numbers < old_numbers:
            return Relation.NONE
        if () < old_numbers < new_numbers:  # one that was edited later may be a maintained branch
            return Relation.REVISION if gap > -COPY_GAP else Relation.UNCERTAIN
    if abs(gap) < COPY_GAP:
        return Relation.UNCERTAIN if old.rank < new.rank else Relation.NONE
    return Relation.REVISION if gap > 0 else Relation.NONE


def classify_relation(older: Revision, newer: Revision, older_text: str, newer_text: str) -> Relation:
    """Return the relation between two documents of which `older_text` and `newer_text` are near-duplicates.

    A document's subject shows in the words of its path that its own text uses and the other's does not
    ("oslo" in oslo/travel.md), or in a word that is substituted in an otherwise equal opening or title.
    """
    older_words, newer_words = _find_path_subject(older, newer), _find_path_subject(newer, older)
    if any(map(older.count_word, older_words)):
        return Relation.NONE
    old, new = parse_name(older.source), parse_name(newer.source)
    old_ids, new_ids = old.record_ids, new.record_ids
    is_renamed = any(map(newer.count_word, newer_words)) or (older_words and newer_words)
    is_variant = _is_qualified(old, new, older_words) or _is_qualified(new, old, newer_words)
    titles = older.title_chunk, newer.title_chunk
    old_title, new_title = titles if all(titles) else (older_text, newer_text)
    return min(
        _compare_openings(older_text, newer_text),
        max(_compare_openings(old_title, new_title), Relation.UNCERTAIN),  # it may have been retitled
        Relation.SERIES if _is_series(older, newer, old_title, new_title) else Relation.REVISION,
        Relation.UNCERTAIN if is_renamed or is_variant else Relation.REVISION,
        Relation.UNCERTAIN if old_ids - new_ids and new_ids - old_ids else Relation.REVISION,
    )


def _is_qualified(name: ParsedName, other: ParsedName, subject_words: list[str]) -> bool:
    """Return whether `name` is `other` with a subject added, as "contractors/leave.md" is to "leave.md"."""
    has_subject = not all(map(_GENERIC_WORD.fullmatch, subject_words))
    return has_subject and all(map(_VERSION_WORD.fullmatch, other.words - name.words))


def _find_path_subject(revision: Revision, other: Revision) -> list[str]:
    """Return the words of the path of `revision` that could name a subject which `other` does not have."""
    return [
        word
        for word in parse_name(revision.source).words - parse_name(other.source).words
        if not _VERSION_WORD.fullmatch(word)
        and (not _GENERATED_ID.fullmatch(word) or revision.count_word(word))
        and 2 * other.count_word(word) < max(revision.count_word(word), 1)
    ]


def _is_series(older: Revision, newer: Revision, older_text: str, newer_text: str) -> bool:
    """Return whether two documents are issues for different periods, and not editions of one document.

    Their names or headings must differ in a period. The last word of the name that tells the kind of document
    decides, as "report" and "policy" do. Without one, the period must be the whole file name, or in the text.
    """
    old, new = parse_name(older.source), parse_name(newer.source)
    old_label, new_label = f"{_get_heading(older_text)} {old.text}", f"{_get_heading(newer_text)} {new.text}"
    kinds = [match.lastgroup for match in _KIND.finditer(old_label)][-1:]
    if kinds == ["release"] and _VERSION.findall(old_label) != _VERSION.findall(new_label):
        return True
    old_periods, new_periods = (set(_PERIOD.findall(label)) for label in (old_label, new_label))
    if not (old_periods - new_periods and new_periods - old_periods):
        return old == new and kinds == ["series"]  # pages with one title, such as "Meeting notes"
    if kinds:
        return kinds != ["standing"]
    is_period_only = not tokenize(_PERIOD.sub("", old.text).rpartition("/")[2])
    return is_period_only or any(map(older.count_word, (old_periods - new_periods) & old.words))


def _get_heading(text: str) -> str:
    """Return the first line or sentence of `text` in lower case, or "" if it is too long for a heading."""
    heading = re.split(r"\n|\. ", text[:200].strip().lower())[0]
    return heading if len(heading) <= _MAX_HEADING_LENGTH else ""


def _compare_openings(*texts: str) -> Relation:
    """Return the relation that a word which is substituted in the first line or sentence suggests."""
    first, second = map(shingle_text, texts)
    if first.words[:_MAX_OPENING_WORDS] == second.words[:_MAX_OPENING_WORDS]:
        return Relation.REVISION
    contexts, is_title = [], True
    for own, other in ((first, second), (second, first)):
        opening = next(
            iter(split_sentences(strip_markup(own.text[:2000]).strip()[:200].partition("\n")[0])), ""
        )
        words = tokenize(opening, casefold=False)
        if len(words) > (_MAX_TITLE_WORDS if opening.endswith(".") else _MAX_HEADING_WORDS):
            # In a sentence, which may be hard-wrapped, only a name counts. Its last word is likely a value.
            is_title, words = False, list(filterfalse(str.islower, words[:-1]))
        names = set(map(str.casefold, words)) - other.vocabulary
        if all(name.isnumeric() or _VERSION_WORD.fullmatch(name) for name in names):
            return Relation.REVISION
        contexts.append([word for word in own.words[:_MAX_OPENING_WORDS] if word not in names][:5])
    if contexts[0] != contexts[1]:
        return Relation.REVISION
    return Relation.NONE if is_title else Relation.UNCERTAIN
