"""Saving of an assessor's state to a file, and loading of that state."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from perishable.errors import InputError, SetupError
from perishable.evidence.assessor import DATABASE_TIMEOUT, MIN_EAGER_ROWS, Assessor
from perishable.evidence.settings import parse_saved_options
from perishable.facts.table import FactTable
from perishable.history.archive import Archive, get_field_map, read_archive, write_archive
from perishable.history.memory import History, MemoryHistory
from perishable.persistence.migration import migrate_header, migrate_subject_ids
from perishable.survival import ShelfLifeModel
from perishable.survival.methods import Inference
from perishable.survival.passages import PassageModel
from perishable.text import TextModel
from perishable.text.note_rates import NoteRates


def save_state(assessor: Assessor, path: str | os.PathLike[str]) -> None:
    """Write the settings, the model and an in-memory history of `assessor` to `path`."""
    is_in_memory = isinstance(assessor.history, MemoryHistory)
    header = {
        "options": assessor.settings.to_json(),
        "complete_until": assessor.complete_until,
        "text": assessor.text and ("custom" if assessor.text.is_custom else "default"),
        "needs_database": not is_in_memory,
        "note_rates": asdict(assessor.note_rates),
        "inference": asdict(assessor.inference),
        "passages": assessor.passage_model.to_json(),
    }
    history = assessor.history.read_all() if is_in_memory else FactTable(0)
    model = assessor.model.to_arrays() if assessor.model else {}
    write_archive(path, "Freshness", Archive(header, history, model, assessor.logged))


def load_state[A: Assessor](cls: type[A], path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> A:
    """Return a `cls` with the state in `path`. `overrides` holds constructor options and an `embedder`."""
    archive = migrate_header(read_archive(path, "Freshness"))
    header = archive.header
    if header["text"] == "custom" and "text" not in overrides:
        raise SetupError(f"{path} was saved with a custom text model. Load it with text=TextModel(...).")
    options = {**parse_saved_options(header["options"]), "text": header["text"] and TextModel(), **overrides}
    database, timeout = options.pop("database", None), options.pop("database_timeout", DATABASE_TIMEOUT)
    embedder = options.pop("embedder", None)
    assessor = cls(**options)
    schema, saved_fields = assessor.schema, get_field_map(header)
    for name in ("scope", "levels", "document"):
        if getattr(schema, name) != getattr(saved_fields, name):
            message = f"{path} was saved with {name}={header['options'][name]!r}. To change that, fit again."
            raise InputError(message, name)

    history: History = MemoryHistory()
    if database is not None:
        from perishable.history.sql import DatabaseHistory

        history = DatabaseHistory(database, schema, timeout, create=not header["needs_database"])
    elif header["needs_database"]:
        raise SetupError(
            f"{path} holds no history: it is in a database. Load it with database=...", "database"
        )
    if len(archive.history) and not history.is_empty():
        # Merging at each start would restore facts that have since been retracted or erased.
        raise SetupError(
            f"{path} holds a history, and so does the database. Load a file that was saved with "
            "database=..., such as that of Freshness.fit(database=...).save(path)."
        )
    if header.get("needs_id_migration"):
        facts = history.read_all() if header["needs_database"] else archive.history
        archive = migrate_subject_ids(archive, facts)
    model = ShelfLifeModel.from_arrays(archive.model, embedder) if archive.model else None
    history.add(archive.history)
    assessor.history = history
    assessor.complete_until, assessor.logged = header["complete_until"], archive.logged
    assessor.note_rates = NoteRates(**header["note_rates"])
    assessor.inference = Inference(**header["inference"])
    assessor.passage_model = PassageModel.from_json(header.get("passages", {}))
    assessor.set_model(model)
    assessor.update_index(MIN_EAGER_ROWS)
    return assessor
