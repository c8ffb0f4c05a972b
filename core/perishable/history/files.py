"""The documents in a directory: their revisions, from its git history if it has one, and their chunks."""

import os
import re
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import NamedTuple, TypeGuard

import frontmatter
from charset_normalizer import from_bytes
from semantic_text_splitter import MarkdownSplitter
from yaml import YAMLError

from perishable.errors import InputError, PerishableWarning
from perishable.facts.timestamps import TimeParser, get_utc_now
from perishable.history.git import list_changes, read_blobs, run_git

DOCUMENT_SUFFIXES = (".adoc", ".htm", ".html", ".markdown", ".md", ".md.erb", ".mdx", ".rst", ".txt")
MAX_FILE_SIZE = 5_000_000
CHUNK_LENGTH = 800

_UNREAD_SUFFIXES = (".doc", ".docx", ".odt", ".pdf", ".pptx", ".rtf")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SPLITTER = MarkdownSplitter(CHUNK_LENGTH)
# The splitter takes quadratic time on a long text without separators, so it is given bounded blocks.
_BLOCK = re.compile(r".{1,20000}(?:\n\n|\Z)|.{1,20000}\s|.{1,4000}", re.DOTALL)
_DATE_FIELDS = ("updated", "modified", "lastmod", "last_modified", "date", "time", "created")


class FileRevision(NamedTuple):
    """A version of the file at the relative POSIX path `source`. `content` is empty for a deletion."""

    source: str
    time: float
    content: str


@dataclass
class DocumentDirectory:
    """A directory of text documents. Hidden files, `node_modules` and symbolic links are ignored.

    Attributes:
        skipped: The reason for each document that could not be read, by relative path.
        complete_until: The time of the checkout's latest commit, or None without a git history.
    """

    path: Path
    progress: Callable[[str], None] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    complete_until: float | None = None

    def read_revisions(self) -> Iterator[FileRevision]:
        """Yield the committed revisions, oldest first, and then the files that differ from the last one."""
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a directory.")
        committed: dict[str, FileRevision] = {}
        for revision in self._read_commits():
            committed[revision.source] = revision
            yield revision
        sources = list(list_documents(self.path))
        if self.complete_until is not None:  # git ignores files such as a generated site
            output = run_git(self.path, "ls-files", "--cached", "--others", "--exclude-standard", "-z")
            sources = sorted(set(os.fsdecode(output).split("\0")).intersection(sources))
        for index, source in enumerate(sources):
            self._report_progress(index, f"of {len(sources):,} files")
            try:
                revision = read_file(self.path, source)
            except InputError as error:
                self.skipped[source] = str(error)
                continue
            last = committed.get(source, FileRevision(source, 0, ""))
            if not revision.content:
                self.skipped[source] = f"{source} is empty."
            if revision.content != last.content:
                yield revision._replace(time=max(revision.time, last.time + 1))
        for source in sorted(committed.keys() - sources):
            if committed[source].content:
                yield FileRevision(source, max(get_utc_now().timestamp(), committed[source].time + 1), "")

    def _read_commits(self) -> Iterator[FileRevision]:
        try:
            head_time = float(run_git(self.path, "log", "-1", "--format=%ct"))
        except subprocess.CalledProcessError, FileNotFoundError:
            return
        changes = [change for change in list_changes(self.path) if _is_document(change.source)]
        self.complete_until = head_time if changes else None
        if changes and run_git(self.path, "rev-parse", "--is-shallow-repository").strip() == b"true":
            message = f"{self.path} is a shallow clone, which lacks old revisions. Run: git fetch --unshallow"
            warnings.warn(message, PerishableWarning, stacklevel=2)
        blobs = read_blobs(self.path, [change.blob for change in changes], MAX_FILE_SIZE)
        for index, (change, blob) in enumerate(zip(changes, blobs, strict=True)):
            self._report_progress(index, f"of {len(changes):,} revisions")
            if blob is not None:
                with suppress(InputError):  # the working copy reports the cause
                    yield FileRevision(change.source, change.time, _decode_text(change.source, blob))

    def _report_progress(self, count: int, unit: str) -> None:
        if self.progress and count and count % 500 == 0:
            self.progress(f"Read {count:,} {unit}")


def is_document_directory(location: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `location` is a directory that is not a Parquet data set."""
    if not isinstance(location, str | os.PathLike) or not (path := Path(location)).is_dir():
        return False
    return any(list_documents(path)) or not any(path.rglob("*.p*q*"))


def list_documents(directory: Path) -> Iterator[str]:
    """Yield the relative POSIX path of each document below `directory`, in a fixed order."""
    for parent, directories, names in directory.walk():
        directories[:] = sorted(name for name in directories if not _is_ignored(name))
        for path in (parent / name for name in sorted(names) if not _is_ignored(name)):
            is_document = path.name.lower().endswith(DOCUMENT_SUFFIXES + _UNREAD_SUFFIXES)
            if is_document and path.is_file(follow_symlinks=False):
                yield path.relative_to(directory).as_posix()


def read_file(directory: Path, source: str) -> FileRevision:
    """Return a file's text, dated by its front matter or else its mtime, or raise `InputError`."""
    if source.lower().endswith(_UNREAD_SUFFIXES):
        raise InputError(f"{source} is not a text file. Read it with a document loader.")
    try:
        with (directory / source).open("rb") as file:
            data, time = file.read(MAX_FILE_SIZE + 1), os.fstat(file.fileno()).st_mtime
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    if len(data) > MAX_FILE_SIZE:
        raise InputError(f"{source} is larger than {MAX_FILE_SIZE:,} bytes. Split it.")
    content = _decode_text(source, data)
    if stated_date := split_front_matter(content)[0]:
        with suppress(ValueError):
            time = TimeParser().parse(stated_date)[0]
    return FileRevision(source, time, content)


def split_front_matter(content: str) -> tuple[str | None, str]:
    """Return the date in the front matter of `content`, or None, and the text after the front matter."""
    try:
        fields, body = frontmatter.parse(content)
    except YAMLError, ValueError, RecursionError:  # ValueError: a date such as 2026-02-31
        return None, content
    dates = {
        str(name).lower(): value for name, value in fields.items() if isinstance(value, str | int | date)
    }
    return next((str(dates[name]) for name in _DATE_FIELDS if dates.get(name)), None), body


def split_chunks(content: str) -> list[str]:
    """Return chunks of at most `CHUNK_LENGTH` characters, cut at headings and paragraphs where possible."""
    return [chunk for block in _BLOCK.findall(content) for chunk in _SPLITTER.chunks(block)]


def _decode_text(source: str, data: bytes) -> str:
    """Return the text in `data`, as Markdown if `source` is an HTML file, or raise `InputError`."""
    if _SURROGATE.search(source):
        raise InputError(f"The file name {source!a} is not UTF-8. Rename it.")
    if (match := from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()) is None:
        raise InputError(f"{source} is binary, or not in UTF-8, UTF-16 or Windows-1252.")
    text = "\n".join(str(match).splitlines())
    if source.lower().endswith((".htm", ".html")):
        from markdownify import markdownify

        text = re.sub(r"(?i)(?<=[</])ol\b(?=[\s>])", "ul", text)  # loaders do not number list items either
        try:
            text = markdownify(text, heading_style="atx", strip=["img"], escape_underscores=False)
        except RecursionError as error:
            raise InputError(f"The elements of {source} are nested too deeply.") from error
    return text.strip()


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name == "node_modules"


def _is_document(source: str) -> bool:
    return source.lower().endswith(DOCUMENT_SUFFIXES) and not any(map(_is_ignored, source.split("/")))
