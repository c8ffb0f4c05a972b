"""Learning from the items of a store, which unlike a history file also holds items without a concept."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from perishable.errors import InputError, PerishableWarning
from perishable.facts.rows import parse_time_column
from perishable.facts.schema import Schema
from perishable.facts.values import to_scalar
from perishable.freshness import Freshness
from perishable.retrieval.candidates import get_concept_keys
from perishable.text.sources import is_document_source

type Item = tuple[str, Mapping[str, Any]]
"""The text and metadata of a document or node."""

_SCHEMA_OPTIONS = ("keys", "document", "zone", "day_first")


def fit_items(items: Iterable[Item], options: Mapping[str, Any]) -> Freshness:
    """Return `Freshness.fit`, with `options`, of the dated `items` that have a concept or a document."""
    schema = Freshness(**{name: options[name] for name in _SCHEMA_OPTIONS if name in options}).schema
    items = list(items)
    if facts := _select_facts(items, schema, includes_files=True):
        return Freshness.fit(facts, **options)
    keys = sorted({str(key) for _, metadata in items for key in metadata})
    raise InputError(
        f"None of the {len(items)} items has a subject, a predicate and a date, or a file and a date, so "
        f"there is nothing to learn from. The keys found are {', '.join(map(repr, keys[:30])) or 'none'}. "
        "Name yours, as in keys={'time': 'published'}, or set shelf lives with Freshness(half_lives=...)."
    )


def observe_items(items: Iterable[Item], freshness: Freshness) -> None:
    """Add the dated `items` that have a concept to the history of `freshness`."""
    if facts := _select_facts(list(items), freshness.schema, includes_files=False):
        # Whether a fact is observed must not depend on the scope keys of the others in its batch.
        unscoped = dict.fromkeys(freshness.schema.scope)
        freshness.observe([{**unscoped, **freshness.schema.rename_keys(fact)} for fact in facts])


def _select_facts(items: list[Item], schema: Schema, *, includes_files: bool) -> list[dict[str, Any]]:
    """Return the items that have a date, content, and a concept or (optionally) a file or URL as source."""
    metadata = [record for _, record in items]
    starts, _, errors = parse_time_column(times := schema.get_column(metadata, "time"), schema.time_parser)
    sources, values = (schema.get_column(metadata, name) for name in ("source", "value"))
    has_identity = [
        bool(concept) or (includes_files and isinstance(source, str) and is_document_source(source))
        for concept, source in zip(get_concept_keys(schema, metadata), sources, strict=True)
    ]
    if bad_rows := [row for row in errors if has_identity[row]]:
        warnings.warn(
            f"Cannot read {schema.get_key('time')}={times[bad_rows[0]]!r:.80}: {errors[bad_rows[0]]}. "
            f"Nothing is learned from the {len(bad_rows)} items with such dates.",
            PerishableWarning,
            stacklevel=4,
        )
    is_selected = np.logical_and(has_identity, ~np.isnan(starts))
    return [
        {**record, schema.get_key("text"): text}
        for (text, record), value, selected in zip(items, values, is_selected, strict=True)
        if selected and (text.strip() or to_scalar(value) is not None)
    ]
