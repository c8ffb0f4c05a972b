"""Parsed events, with an index for each entity and predicate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perishable.errors import InputError
from perishable.facts.arrays import Array, Ints
from perishable.facts.fields import FIELD_NAMES
from perishable.facts.rows import Rows
from perishable.facts.schema import FactsLike, Schema
from perishable.facts.table import FactTable
from perishable.facts.values import Scalar, normalize_name, normalize_subject, to_name
from perishable.graph.edges import Edges

TRIPLE = ("subject", "predicate", "value")


@dataclass(frozen=True, eq=False)
class Events:
    """An immutable set of events, so that readers need no lock.

    Attributes:
        triples: The indices of each event's subject, predicate and value.
        entities, predicates: The index of each normalized name.
        entity_names: The first spelling of each entity.
    """

    facts: FactTable = field(default_factory=lambda: FactTable(0))
    triples: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    entities: dict[str, int] = field(default_factory=dict)
    predicates: dict[str, int] = field(default_factory=dict)
    entity_names: tuple[str, ...] = ()

    def extend(self, facts: FactTable) -> Events:
        """Return these events followed by `facts`."""
        entities, predicates = dict(self.entities), dict(self.predicates)
        names = np.c_[facts.get_scalars("subject"), facts.get_scalars("value")].ravel()
        endpoints = _encode_names(names, normalize_subject, entities)
        indices, first_rows = np.unique(endpoints, return_index=True)
        entity_names = (*self.entity_names, *map(to_name, names[first_rows[indices >= len(self.entities)]]))
        predicate_indices = _encode_names(facts.get_scalars("predicate"), normalize_name, predicates)
        triples = np.r_[self.triples, np.c_[endpoints[::2], predicate_indices, endpoints[1::2]]]
        return Events(FactTable.join([self.facts, facts]), triples, entities, predicates, entity_names)

    def require_non_empty(self) -> None:
        if not len(self.facts):
            raise InputError(
                "The graph is empty. Add events, such as "
                "{'subject': 'Mira', 'predicate': 'employer', 'value': 'Pell', 'time': '2026-05-01'}."
            )

    @cached_property
    def edges(self) -> Edges:
        self.require_non_empty()
        time, reliability = self.facts.get_numbers("time"), self.facts.get_numbers("reliability")
        return Edges.from_triples(self.triples, time, reliability, len(self.entities), len(self.predicates))


def read_events(schema: Schema, events: FactsLike, *, all_dated: bool = True) -> FactTable:
    """Parse `events`, keeping their other keys as columns that a retriever can filter on and return."""
    rows = schema.to_rows(events)
    facts = schema.parse_history(rows) if all_dated else schema.parse(rows)
    if not len(facts):
        return facts
    if np.isnan(facts.get_numbers("time")).all():
        raise schema.make_undated_error(rows)
    complete_rows = _find_complete_rows(rows, schema)
    time_keys = {normalize_name(key) for name in ("time", "until") for key in (name, *schema.get_keys(name))}
    for key in sorted({*rows.get_keys()} - {*FIELD_NAMES, *facts.scalars}):
        if normalize_name(key) not in time_keys:
            facts.scalars[key] = get_scalar_column(rows, key)[complete_rows]
    return facts


def get_scalar_column(rows: Rows, name: str) -> Array:
    """Return column `name` as scalars, all None if `rows` lacks it."""
    if not rows.has_column(name):
        return np.full(len(rows), None)
    cells, codes = rows.factorize(name)
    column: Array = np.array(cells, object)[codes]
    return column


def _find_complete_rows(rows: Rows, schema: Schema) -> Ints:
    """Return the indices of the non-blank rows. Raise `InputError` if one lacks part of its triple."""
    for name in TRIPLE:
        if not rows.has_column(name):
            raise InputError(
                f"An event needs a {name}, but the keys are {', '.join(rows.get_keys())}. "
                f"Map yours with keys={{{name!r}: 'your key'}}."
            )
    is_present = np.array([get_scalar_column(rows, name) != None for name in (*TRIPLE, "time")])  # noqa: E711
    is_complete = is_present[: len(TRIPLE)].all(axis=0)
    for row in np.flatnonzero(is_present.any(axis=0) & ~is_complete)[:1].tolist():
        name = TRIPLE[is_present[:, row].argmin()]
        raise InputError(
            f"{rows.format_location(row)}: {schema.get_key(name)} is empty. "
            "An event needs a subject, a predicate and a value; fill it in or remove the row."
        )
    return np.flatnonzero(is_complete)


def _encode_names(cells: Array, normalize: Callable[[Scalar], str], indices: dict[str, int]) -> Ints:
    """Return the index of each normalized name, inserting new names into `indices`."""
    scalars = cells.tolist()
    codes = {cell: indices.setdefault(normalize(cell), len(indices)) for cell in dict.fromkeys(scalars)}
    return np.array([codes[cell] for cell in scalars], np.int64)
