"""The `source` of a passage: whether it names a document, and the parts of its path."""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from perishable.facts.values import to_name, to_scalar

MIN_CHUNK_LENGTH = 160
"""The length from which a passage shows that its source, if that is a title or a page id, is a document."""
STANDING_DOCUMENT = (
    r"polic(?:y|ies)|handbook|manu[ae]l|guide|guía|procedure|terms|template|faq|richtlinie|handbuch"
    r"|politique|política"
)
"""A pattern for the kinds of document that are revised, and not issued for a period."""

# Message logs (.json, .jsonl, .eml, .log) are left out: their entries share a path but are not revisions.
_DOCUMENT_SOURCE = re.compile(
    r"^[a-z][\w+.-]*://|^www\.|\.(?:adoc|asciidoc|aspx?|csv|doc[mx]?|epub|erb|ipynb|markdown|mdx?|od[pst]|org"
    r"|pages|pdf|php|pptx?|qmd|rmd|rst|rtf|tex|te?xt|toml|tsv|wiki|x?html?|xlsx?|xml|ya?ml)(?:[#?]|$)"
    r"|^(?:/|[a-z]:\\)[^.]+$",
    re.IGNORECASE,
)
_DOCUMENT_SYSTEM = re.compile(
    rf"confluence|notion|sharepoint|wiki|drive|intranet|help.?cent|knowledge|\b(?:docs?|kb)\b"
    rf"|{STANDING_DOCUMENT}"
)
_MESSAGE_SYSTEM = re.compile(
    r"^(?:chat|slack|discord|whatsapp|teams|sms|[eg]?-?mail|message|conversation|session|thread|memory|user"
    r"|human|assistant)s?(?![a-z]| \w)|@|\.(?:jsonl?|eml|log)$"
)
_MESSAGE_KEYS = frozenset(("speaker", "sender", "role", "session_id", "conversation_id", "thread_id"))
_TITLE_OR_PAGE_ID = re.compile(r"\d+|[^a-z\d]\D*|.*[ /].*")  # and not the name of a system, or a session id
_FIRST_PERSON = re.compile(r"\b(?:I|[Mm]y)[ '’](?![^.!\n]{0,200}\?)")  # noqa: RUF001 (outside a question)


class Origin(NamedTuple):
    """The document that a chunk is from.

    Attributes:
        source: The name under which a history knows it.
        label: `source`, followed by the page id or the title if `source` is not a path.
        is_unique: Whether `label` identifies one document, as a path does and "confluence" does not.
    """

    source: str
    label: str
    is_unique: bool


def read_origin(metadata: Mapping[str, Any], text: str, chunked_sources: Container[str]) -> Origin | None:
    """Return the origin of the passage `text`, or None if it may be a note or a message.

    Args:
        chunked_sources: The sources that have a passage of at least `MIN_CHUNK_LENGTH` characters.
    """
    if isinstance(source := metadata.get("source"), str) and is_document_source(source):
        return Origin(source, source, is_unique=True)
    source, page_id, title = (to_name(to_scalar(metadata.get(key))) for key in ("source", "page_id", "title"))
    if page_id:
        return Origin(source, f"{source}/{page_id}/", is_unique=True)
    if _MESSAGE_SYSTEM.search(name := source[:200].lower()) or not _MESSAGE_KEYS.isdisjoint(metadata):
        return None
    is_page = source in chunked_sources and _TITLE_OR_PAGE_ID.fullmatch(source[:200])
    if _DOCUMENT_SYSTEM.search(name) or ((title or is_page) and not _FIRST_PERSON.search(text)):
        return Origin(source, f"{source}/{title}" if title else source, is_unique=False)
    return None


@lru_cache(maxsize=4096)
def is_document_source(source: str) -> bool:
    """Return whether `source` is a URL or the path of a document file."""
    return bool(_DOCUMENT_SOURCE.search(source))


def _split_path(source: str) -> list[str]:
    """Return the components of a POSIX path, Windows path or URL."""
    return [part for part in source.replace("\\", "/").split("/") if part not in ("", ".")]


def get_directory(source: str) -> str:
    """Return the directory of `source` with a trailing slash, or "./" if it has none."""
    return "/".join(_split_path(source)[:-1] or ".") + "/"


def strip_root(source: str, root_name: str) -> str:
    """Return the part of `source` below the last directory called `root_name`, or else all of it."""
    parts = _split_path(source)
    return "/".join(parts[len(parts) - parts[::-1].index(root_name) :]) if root_name in parts[:-1] else source


def redact_source(source: str) -> str:
    """Return `source` without a URL's credentials and query, or the directories of an absolute path."""
    if "://" in source and not source.startswith("file:"):
        url = urlsplit(source.replace("[", "").replace("]", ""))
        return url.netloc.rpartition("@")[2] + url.path
    path = PureWindowsPath(source.removeprefix("file:"))
    return (path.anchor and path.name) or source
