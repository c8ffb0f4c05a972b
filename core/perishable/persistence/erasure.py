"""Erasure of subjects from a history, a model and a saved file."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from perishable.errors import InputError
from perishable.facts.arrays import Ints
from perishable.facts.fields import FieldMap
from perishable.facts.parsing import hash_names, parse_facts
from perishable.facts.rows import MappingRows
from perishable.facts.table import FactTable
from perishable.facts.values import combine_ids, to_name
from perishable.history.archive import Archive, get_field_map, read_archive, write_archive
from perishable.history.memory import MemoryHistory
from perishable.persistence.migration import migrate_header, migrate_subject_ids
from perishable.survival import ShelfLifeModel
from perishable.survival.passages import PassageModel


def compute_subject_ids(fields: FieldMap, subject: Any, scope: Mapping[str, Any]) -> Ints:
    """Return the ids within `scope` of `subject`, or of each in a list, as a subject and as a document."""
    if scope.keys() != set(fields.scope):
        arguments = "".join(f", {key}=..." for key in fields.scope)
        raise InputError(
            f"The scope keys are {list(fields.scope)}, not {list(scope)}. Call erase(subject{arguments}).",
            "scope",
        )
    names = subject if np.iterable(subject) and not isinstance(subject, str | bytes) else [subject]
    records = [{**scope, "subject": name} for name in names]
    facts = parse_facts(fields, MappingRows(records, range(len(records)), "subject"))[0]
    if not facts.get_ids("subject").all():
        raise InputError("A subject to erase is empty. Give its name as it appears in the facts.", "subject")
    document_ids = combine_ids(facts.get_ids("scope"), hash_names(map(to_name, facts.get_scalars("subject"))))
    return np.union1d(facts.get_ids("subject"), document_ids)


def erase_from_model(
    subjects: Ints, erased: FactTable, model: ShelfLifeModel | None, logged: Ints | None
) -> tuple[ShelfLifeModel | None, Ints | None]:
    """Return `model` and the `logged` concept ids without `subjects` and the subjects of `erased`."""
    if logged is not None:
        # `erased` lacks facts that are in a database or were retracted, so try every predicate.
        predicates = model.profiles.id if model else np.zeros(1, np.int64)
        concepts = np.append(combine_ids(subjects[:, None], predicates), erased.get_ids("concept"))
        logged = np.setdiff1d(logged, concepts)
    return model and model.drop_subjects(np.union1d(subjects, erased.get_ids("subject"))), logged


def erase_from_file(path: str | os.PathLike[str], subject: Any, scope: Mapping[str, Any]) -> int:
    """Rewrite the saved file at `path` without `subject`, and return the number of facts erased."""
    archive = migrate_header(read_archive(path, "Freshness"))
    if archive.header.get("needs_id_migration") and not archive.header["needs_database"]:
        archive = migrate_subject_ids(archive, archive.history)
    subjects, history = compute_subject_ids(get_field_map(archive.header), subject, scope), MemoryHistory()
    history.add(archive.history)
    erased = history.erase(subjects)
    model = ShelfLifeModel.from_arrays(archive.model) if archive.model else None
    model, logged = erase_from_model(subjects, erased, model, archive.logged)
    arrays = model.to_arrays() if model else {}
    passage_model = PassageModel.from_json(archive.header.get("passages", {}))
    archive.header["passages"] = passage_model.drop_documents(subjects).to_json()
    write_archive(path, "Freshness", Archive(archive.header, history.read_all(), arrays, logged))
    return len(erased)
