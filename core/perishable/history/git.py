"""Reads file changes and contents from a git repository, through the `git` command."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

_DAY = 86_400
_BLOB_BATCH_SIZE = 200


class Change(NamedTuple):
    """A commit's change to the file at `source`. `blob` is the id of its content, or None for a deletion."""

    source: str
    time: float
    blob: bytes | None


def run_git(directory: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """Return the output of a git command in `directory`. Raise `CalledProcessError` if it fails."""
    # A repository's own configuration must not start a program, and a hook's GIT_DIR must not redirect us.
    settings = ("core.fsmonitor=false", "log.showSignature=false", "log.showRoot=true", "log.follow=false")
    command = [
        "git",
        "-C",
        str(directory),
        *(part for option in settings for part in ("-c", option)),
        *arguments,
    ]
    environment = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE")}
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, check=True).stdout


def list_changes(directory: Path) -> list[Change]:
    """Return the last change of each day to each regular file below `directory`, oldest first.

    Only the first-parent history is read, so a change is dated when it reached the checked-out branch.
    """
    options = "--first-parent -m --reverse --raw --no-abbrev --no-renames --relative -z --format=%ct"
    fields = iter(run_git(directory, "log", *options.split(), "--", ".").split(b"\0"))
    changes: dict[tuple[str, float], Change] = {}
    time = 0.0
    for field in map(bytes.strip, fields):
        if field.startswith(b":"):
            _, mode, _, blob, _ = field.split()
            source = os.fsdecode(next(fields))
            changes.pop((source, time // _DAY), None)
            changes[source, time // _DAY] = Change(source, time, blob if mode.startswith(b"100") else None)
        elif field:
            time = max(time, float(field))  # commit times may run backwards after a rebase
    return list(changes.values())


def read_blobs(directory: Path, blobs: Sequence[bytes | None], max_size: int) -> Iterator[bytes | None]:
    """Yield each blob's content: empty for None, and None if it is missing or larger than `max_size`."""
    for batch in batched(blobs, _BLOB_BATCH_SIZE, strict=False):
        headers = run_git(directory, "cat-file", "--batch-check", stdin=b"\n".join(filter(None, batch)))
        fields = (header.split() for header in headers.splitlines())
        sizes = {blob: int(size) for blob, *_, size in fields if size.isdigit() and int(size) <= max_size}
        output = run_git(directory, "cat-file", "--batch", stdin=b"\n".join(sizes))
        contents: dict[bytes | None, bytes] = {None: b""}
        end = -1
        for blob, size in sizes.items():
            start = output.index(b"\n", end + 1) + 1
            contents[blob], end = output[start : start + size], start + size
        yield from map(contents.get, batch)
