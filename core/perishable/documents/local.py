"""Re-acquisition of documents from the local file system."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perishable.errors import InputError
from perishable.evidence.record import LABEL_KEY, METADATA_KEY
from perishable.facts.fields import TENANT_KEYS
from perishable.facts.timestamps import get_utc_now, to_datetime
from perishable.guard.requests import Request
from perishable.history.files import DOCUMENT_SUFFIXES, read_file, split_chunks
from perishable.text.duplicates import RUN_GAP, Revision
from perishable.text.sources import is_document_source, strip_root

_LOCATION_KEYS = ("_id", "_collection_name", "page", "page_label", "start_index")
_CHUNK_KEYS = (METADATA_KEY, LABEL_KEY, "text", "verified_at", *_LOCATION_KEYS)


@dataclass(frozen=True)
class DocumentUpdate:
    """The new content of a changed or deleted document.

    Attributes:
        document: Its path, or the value of its `document` key.
        keys: The metadata that its stored chunks have, and that no other document's or tenant's do.
        texts: Its new chunks. Empty if it was deleted.
        metadata: That of the failing hit with new dates, for each new chunk.
    """

    document: str
    keys: dict[str, Any]
    texts: list[str]
    metadata: dict[str, Any]


class LocalFiles:
    """A `reacquire` function that reads a failing chunk's file again.

    Args:
        root: The only directory that is read. A source outside it, also through a link, is not answered.
        load: Returns the chunks of a file as strings, documents or nodes. By default Markdown, HTML and plain
            text are split into chunks of 800 characters, and other formats are not answered.
        update: Is given each changed or deleted document, such as an `IndexUpdater` of either integration.
            Without it nothing is written.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        load: Callable[[Path], Iterable[Any]] | None = None,
        update: Callable[[DocumentUpdate], None] | None = None,
    ) -> None:
        self.root, self._load, self._update = Path(root).resolve(), load, update
        if not self.root.is_dir():
            raise InputError(f"root must be a directory, got {os.fspath(root)!r}.", "root")

    def __call__(self, requests: Sequence[Request]) -> str | list[dict[str, Any]] | None:
        """Return the state of the requested document, or None if it is not a readable file below `root`."""
        request = requests[0]
        if request.document_key is None or (path := self._resolve_path(request)) is None:
            return None
        texts = self._load_texts(path) if path.exists() else []
        if texts is None:
            return None
        modified = path.stat().st_mtime if texts else math.inf
        is_untouched = request.last_confirmed and modified <= request.last_confirmed.timestamp() + RUN_GAP
        if is_untouched and all(map(Revision("", 0, texts).contains, request.passages)):
            return "unchanged"
        now = get_utc_now()
        update = _build_update(request, texts, to_datetime(min(modified, now.timestamp())).isoformat())
        if self._update:
            self._update(replace(update, metadata=update.metadata | {"verified_at": now.isoformat()}))
        return [update.metadata | {"text": text} for text in texts] or "deleted"

    def _resolve_path(self, request: Request) -> Path | None:
        """Return the path of the document below `root`. One that does not exist was certainly deleted."""
        source = str(request.source or request.document)
        if source.startswith("file:///"):
            source = str(Path.from_uri(source))
        if "://" in source or "\0" in source or not is_document_source(source):
            return None
        names = [source] if Path(source).is_absolute() else [source, strip_root(source, self.root.name)]
        paths = [path.resolve() for path in (*(self.root / name for name in names), Path(source))]
        inside = [path for path in paths if path.is_relative_to(self.root)]
        if existing := next(filter(Path.is_file, inside), None):
            return existing
        # A file of that name elsewhere, or no file at all, suggests a wrong root and not a deletion.
        file_names = {_get_name(parent / name) for parent, _, names in self.root.walk() for name in names}
        is_deleted = inside and file_names and _get_name(inside[0]) not in file_names
        return inside[0] if is_deleted and not any(map(Path.exists, paths)) else None

    def _load_texts(self, path: Path) -> list[str] | None:
        if self._load is not None:
            return [_get_text(chunk) for chunk in self._load(path)] or None
        if path.name.lower().endswith(DOCUMENT_SUFFIXES):
            return split_chunks(read_file(path.parent, path.name).content) or None
        return None


def _build_update(request: Request, texts: list[str], modified: str) -> DocumentUpdate:
    fact = request.facts[0]
    # A hit has our field names beside the user's keys, with the same values.
    time_keys = {"time", *(key for key, value in fact.items() if value and value == fact.get("time"))}
    document_key = next((key for key in fact if fact[key] == request.document and key != "source"), "source")
    keys = {key: fact[key] for key in (document_key, *request.scope, *TENANT_KEYS) if key in fact}
    metadata = {key: value for key, value in fact.items() if key in keys or key not in _CHUNK_KEYS}
    return DocumentUpdate(str(request.document), keys, texts, metadata | dict.fromkeys(time_keys, modified))


def _get_name(path: Path) -> tuple[str, ...]:
    """Return the file name, after its directory's name if every directory may have such a file."""
    return path.parts[-2:] if path.stem.lower() in ("index", "_index", "readme") else (path.name,)


def _get_text(chunk: Any) -> str:
    return chunk if isinstance(chunk, str) else getattr(chunk, "page_content", None) or chunk.text
