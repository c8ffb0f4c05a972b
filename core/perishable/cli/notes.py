"""Dated Markdown and text files as notes: one for each paragraph or list item."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from perishable.errors import InputError, PerishableWarning, require_extra
from perishable.evidence.assessor import CLOCK_SKEW
from perishable.facts.timestamps import TimeParser, get_utc_now
from perishable.focus.vocabulary import DAY_OF_MONTH, MONTH_NAME, WEEKDAY_NAME
from perishable.history.files import FileRevision, list_documents, read_file, split_front_matter

with require_extra("local"):
    from markdown_it import MarkdownIt

_MARKDOWN_SUFFIXES = (".md", ".markdown")
_NOTE_SUFFIXES = (*_MARKDOWN_SUFFIXES, ".txt")
_YEAR, _MONTH = r"(?:19|20)\d\d", f"{MONTH_NAME}[.]?"
_DATE_IN_PATH = re.compile(rf"(?<!\d)({_YEAR})[-_./]?(0[1-9]|1[0-2])[-_./]?(0[1-9]|[12]\d|3[01])(?!\d)")
_DATE = (
    rf"(?:{WEEKDAY_NAME},? )?(?P<date>{_YEAR}[-./]\d\d[-./]\d\d|^{_YEAR}[01]\d[0-3]\d"
    rf"|\d\d?[./]\d\d?[./]{_YEAR}|{DAY_OF_MONTH} {_MONTH},? {_YEAR}|{_MONTH} (?:{DAY_OF_MONTH},? )?{_YEAR})"
)
_DATE_IN_HEADING = re.compile(rf"\b{_DATE}\b", re.IGNORECASE)
_DATE_AS_LABEL = re.compile(rf"[\[(*]*{_DATE}(?:[\])*:]+| [-\u2013\u2014])\s", re.IGNORECASE)
_DATE_DELIMITERS = " ,:-\u2013\u2014()[]*"
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable("inline")


def read_notes(source: Path) -> list[dict[str, Any]]:
    """Return the notes of a Markdown file or a journal directory, and none for any other `source`.

    A directory is a journal if at least half of its notes are dated, by a label, a heading, the front matter
    or the path. A copy resets a file's mtime, so that dates a single file's notes only if none is dated.
    """
    if source.is_dir():
        names = (name for name in list_documents(source) if name.lower().endswith(_NOTE_SUFFIXES))
        notes: list[dict[str, Any]] = []
        for name in names:
            try:
                notes += _parse_notes(read_file(source, name))
            except InputError as error:
                warnings.warn(str(error), PerishableWarning, stacklevel=2)
        return notes if 2 * sum(bool(note["time"]) for note in notes) >= len(notes) else []
    if source.suffix.lower() not in _MARKDOWN_SUFFIXES:  # a .txt file on its own may be a table
        return []
    revision = read_file(source.parent, source.name)
    notes = list(_parse_notes(revision))
    is_dated = any(note["time"] for note in notes)
    return notes if is_dated else [note | {"time": revision.time} for note in notes]


def _parse_notes(revision: FileRevision) -> Iterator[dict[str, Any]]:
    file_date, body = split_front_matter(revision.content.replace("\xa0", " "))
    if not file_date and (match := _DATE_IN_PATH.search(revision.source)):
        file_date = "-".join(match.groups())
    for headings, paragraph in _split_paragraphs(body):
        parts = [_extract_date(heading, _DATE_IN_HEADING.search(heading)) for heading in headings]
        # A heading is not a note, but often names the subject of the paragraphs below it.
        topic = [words for _, words in parts if words][-1:]
        label_date, words = _extract_date(paragraph, _DATE_AS_LABEL.match(paragraph))
        time = next(filter(None, [label_date, *(date for date, _ in reversed(parts)), file_date]), None)
        yield {"text": ": ".join([*topic, words]), "time": time, "source": revision.source}


def _extract_date(text: str, match: re.Match[str] | None) -> tuple[str | None, str]:
    """Return the matched date and the rest of `text`. A future date is an event's, so it is kept."""
    if match is None:
        return None, text
    with suppress(ValueError):  # the other notes may still resolve 03/04/2026
        if TimeParser().parse(match["date"])[0] > get_utc_now().timestamp() + CLOCK_SKEW:
            return None, text
    sides = text[: match.start()].rstrip(_DATE_DELIMITERS), text[match.end() :].lstrip(_DATE_DELIMITERS)
    return match["date"], " ".join(filter(None, sides))


def _split_paragraphs(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield each paragraph with the headings above it, outermost first."""
    headings: dict[str, str] = {}
    tokens = iter(_MARKDOWN.parse(text))
    for token in tokens:
        if token.type == "heading_open":
            headings = {level: heading for level, heading in headings.items() if level < token.tag}
            headings[token.tag] = next(tokens).content
        elif token.content.strip():
            lines = token.content.strip().splitlines()
            is_sentence_per_line = all(line.rstrip().endswith((".", "!", "?")) for line in lines)
            for paragraph in lines if is_sentence_per_line else [token.content]:
                yield list(headings.values()), " ".join(paragraph.split())
