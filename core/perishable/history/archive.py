"""The file format: a zip of NumPy arrays and one JSON header, written atomically and without pickle."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from perishable.errors import InputError
from perishable.facts.arrays import Array, Ints
from perishable.facts.fields import FieldMap
from perishable.facts.parsing import recompute_ids
from perishable.facts.table import FactTable

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Archive:
    """The contents of a file. `logged` holds the concept ids that a change log covers."""

    header: dict[str, Any] = field(default_factory=dict)
    history: FactTable = field(default_factory=lambda: FactTable(0))
    model: dict[str, Array] = field(default_factory=dict)
    logged: Ints | None = None
    version: int = FORMAT_VERSION


def write_archive(path: str | os.PathLike[str], class_name: str, archive: Archive) -> None:
    """Write `archive` to `path`. Only `read_archive` with the same `class_name` accepts the file."""
    history, vocabularies = archive.history, {}
    arrays: dict[str, Any] = {f"model/{name}": array for name, array in archive.model.items()}
    arrays |= {f"measures/{name}": column for name, column in history.numbers.items()}
    arrays |= {f"ids/{name}": column for name, column in history.ids.items()}
    if archive.logged is not None:
        arrays["logged"] = archive.logged
    for index, (name, column) in enumerate(history.scalars.items()):  # a key may be no valid member name
        codes: dict[Any, int] = {}
        arrays[f"cells/{index}"] = np.array([codes.setdefault(cell, len(codes)) for cell in column], np.int32)
        vocabularies[name] = list(codes)
    header = {"format": f"perishable {class_name}", "version": FORMAT_VERSION, "size": len(history)}
    header |= {"cells": vocabularies, "own": archive.header}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with open_atomic(Path(path)) as file:
        np.savez(file, **arrays)


def read_archive(path: str | os.PathLike[str], class_name: str) -> Archive:
    """Read the file at `path`. The history has current ids; the rest is as `Archive.version` wrote it."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as members:
            header = json.loads(members["header"].tobytes())
            if header["format"] != f"perishable {class_name}":
                raise ValueError(header["format"])
            version = header["version"]
            arrays = dict(members) if version <= FORMAT_VERSION else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is truncated, corrupt, or not a file that {class_name}.save wrote. Save it again."
        ) from error
    if arrays is None:
        raise InputError(f"{path} has format {version}, newer than {FORMAT_VERSION}. Upgrade perishable.")

    def get_group(prefix: str) -> dict[str, Array]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    scalars = {
        name: np.array(vocabulary, object)[arrays[f"cells/{index}"]]
        for index, (name, vocabulary) in enumerate(header["cells"].items())
    }
    history = FactTable(header["size"], get_group("measures/"), get_group("ids/"), scalars)
    if version == 1 and len(history):
        history = recompute_ids(get_field_map(header["own"]), history)
    return Archive(header["own"], history, get_group("model/"), arrays.get("logged"), version)


def get_field_map(header: dict[str, Any]) -> FieldMap:
    """Return the settings in an `Archive.header` that the ids depend on."""
    options = header["options"]
    return FieldMap({}, tuple(options["scope"] or ()), tuple(options["levels"]), options["document"])


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once the block has succeeded."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
