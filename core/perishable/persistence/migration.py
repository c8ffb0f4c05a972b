"""Migration of saved models from format 1, in which subject ids kept case and typography."""

from dataclasses import replace

import numpy as np

from perishable.facts.arrays import Ints, find_key_indices
from perishable.facts.parsing import hash_names
from perishable.facts.table import FactTable
from perishable.facts.values import combine_ids, to_name
from perishable.history.archive import Archive
from perishable.survival.parameters import SUBJECT, Lookup


def migrate_header(archive: Archive) -> Archive:
    """Return `archive` with a current header, whose `needs_id_migration` calls for `migrate_subject_ids`."""
    if archive.version > 1:
        return archive
    options = archive.header["options"] | {"scope": archive.header["options"]["scope"] or None}
    return replace(archive, header=archive.header | {"options": options, "needs_id_migration": True})


def migrate_subject_ids(archive: Archive, history: FactTable) -> Archive:
    """Return `archive` with current ids in its model and log. `history` supplies the subjects' spellings."""
    subjects, predicates = history.get_scalars("subject"), history.get_ids("predicate")
    rows = np.flatnonzero((predicates != 0) & np.not_equal(subjects, np.array(None)))  # not documents
    old_ids = combine_ids(history.get_ids("scope")[rows], hash_names(map(to_name, subjects[rows])))
    new_ids, model, logged = history.get_ids("subject")[rows], dict(archive.model), archive.logged
    if logged is not None:
        old_concepts = combine_ids(old_ids, predicates[rows])
        logged = np.unique(_replace_ids(logged, old_concepts, history.get_ids("concept")[rows]))
    if model:
        # The key of a subject's effect is combine_ids(subject, salt), and `owners` pairs the two.
        old_keys, old_owners = model["owners.key"], model["owners.subject"]
        salts = old_keys - combine_ids(old_owners, np.zeros_like(old_owners))
        lookups = [Lookup(*lookup) for lookup in model["lookups"].tolist() if lookup[0] == SUBJECT]
        subject_salts = [
            lookup.compute_salts(model["profiles.kind"], model["profiles.id"]) for lookup in lookups
        ]
        for name in ("owners.subject", "lifetimes.subject"):
            model[name] = _replace_ids(model[name], old_ids, new_ids)
        new_keys = combine_ids(model["owners.subject"], salts)
        model["owners.key"] = np.where(np.isin(salts, subject_salts), new_keys, old_keys)
        effect_keys = _replace_ids(model["effects.key"], old_keys, model["owners.key"])
        # Where two spellings merge into one subject, one of their effects is kept.
        model["effects.key"], indices = np.unique(effect_keys, return_index=True)
        model["effects.shifts"] = model["effects.shifts"][indices]
    return replace(archive, header=archive.header | {"needs_id_migration": False}, model=model, logged=logged)


def _replace_ids(ids: Ints, old_ids: Ints, new_ids: Ints) -> Ints:
    order = old_ids.argsort()
    indices, found = find_key_indices(old_ids[order], ids)
    replaced = ids.copy()
    replaced[found] = new_ids[order[indices[found]]]
    return replaced
