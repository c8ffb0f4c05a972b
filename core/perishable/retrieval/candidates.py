"""Selection of the hits that need parsing: those of the most relevant concepts, with all their versions.

Keys are compared loosely here. That can only add candidates, which parsing then tells apart.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from perishable.facts.schema import Schema
from perishable.facts.values import normalize_subject, to_scalar

type Metadata = Sequence[Mapping[str, Any]]
type ConceptKey = tuple[str, ...]

PASSAGE_COUNT = 50  # the passage stages compare at least this many hits
_MAX_CACHED_KEYS = 65_536
_MAX_CACHED_KEY_LENGTH = 200


def get_concept_keys(schema: Schema, metadata: Metadata) -> list[ConceptKey | None]:
    """Return each record's `(subject, predicate)`, else `(document,)`, else None."""
    subjects, predicates = (_read_keys(schema, metadata, name) for name in ("subject", "predicate"))
    documents = _read_keys(schema, metadata, schema.document) if schema.document else [""] * len(metadata)
    return [
        (subject, predicate) if subject and predicate else (document,) if document else None
        for subject, predicate, document in zip(subjects, predicates, documents, strict=True)
    ]


def select_candidates(
    schema: Schema, metadata: Metadata, order: list[int], concept_count: int, companion_count: int = 0
) -> tuple[list[int], int | None]:
    """Return the hits of the first `concept_count` concepts in `order`, and the first hit that is left out.

    An unkeyed hit is a concept of its own, and brings in the hits that may be other versions of it.
    """
    # Subjects alone rule out most hits, so that the other keys of a long list are never read.
    subjects, selected_subjects = _read_keys(schema, metadata, "subject"), set[str]()
    for index in order:
        selected_subjects.add(subjects[index])
        if len(selected_subjects) > concept_count or not subjects[index]:
            break
    if "" not in selected_subjects:
        pool = [index for index in order if subjects[index] in selected_subjects]
        predicates = _read_keys(schema, [metadata[index] for index in pool], "predicate")
        if all(predicates):
            pairs = list(zip(map(subjects.__getitem__, pool), predicates, strict=True))
            return _select_first(pool, pairs, concept_count)

    keys = get_concept_keys(schema, metadata)
    selected, runner_up = _select_first(order, [keys[index] or index for index in order], concept_count)
    if all(len(keys[index] or ()) == 2 for index in selected):
        return selected, runner_up
    passages = [index for index in order if len(keys[index] or ()) != 2]
    companions = [index for index in passages if index >= len(order) - companion_count]
    chosen = {*selected, *passages[:PASSAGE_COUNT], *companions}
    runner_up = next((index for index in order if index not in chosen), None)
    return [index for index in order if index in chosen], runner_up


def _select_first(indices: list[int], keys: Sequence[Any], count: int) -> tuple[list[int], int | None]:
    distinct = list(dict.fromkeys(keys))
    if len(distinct) <= count:
        return indices, None
    is_selected = map(set(distinct[:count]).__contains__, keys)
    return list(compress(indices, is_selected)), indices[keys.index(distinct[count])]


class _KeyCache(dict[Any, str]):
    """Maps a cell to its loose key. As a dict, it serves a whole column without a Python call."""

    cache_clear = dict.clear

    def __missing__(self, cell: Any) -> str:
        if type(cell) is str and cell.isascii() and cell.isalnum():
            key = cell.lower()
        else:
            key = normalize_subject(to_scalar(cell)).casefold().removesuffix(".0")
        if len(self) >= _MAX_CACHED_KEYS:
            self.clear()
        if cell is None or (type(cell) is str and len(cell) <= _MAX_CACHED_KEY_LENGTH):  # 1 == True
            self[cell] = key
        return key


_LOOSE_KEYS = _KeyCache()


def _read_keys(schema: Schema, metadata: Metadata, name: str) -> list[str]:
    if metadata and schema.get_key(name) not in metadata[0]:
        all_keys = tuple(set[Any]().union(*metadata))
        if name not in all_keys and name not in schema.resolve_aliases(all_keys):
            return [""] * len(metadata)
    cells = schema.get_column(metadata, name)
    try:
        return list(map(_LOOSE_KEYS.__getitem__, cells))
    except TypeError:  # an unhashable cell
        return list(map(_LOOSE_KEYS.__getitem__, map(to_scalar, cells)))
