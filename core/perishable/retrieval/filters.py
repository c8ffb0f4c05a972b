"""The metadata filters that a search adds to the user's: by concept, and by time."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from string import capwords
from typing import Any

from perishable.facts.schema import Schema
from perishable.facts.timestamps import DAY, to_datetime
from perishable.facts.values import normalize_subject, parse_number, to_name, to_scalar
from perishable.retrieval.candidates import ConceptKey, Metadata, get_concept_keys
from perishable.retrieval.revisions import parse_times

type Clause = dict[str, list[Any]]
"""Matches a record that has one of the listed values under every key. Each list has one element type."""

MAX_EXACT_FLOAT = 2**53
_QUERY_SYNTAX = re.compile(r"""['"`\\\x00-\x1f]""")


@dataclass(frozen=True)
class ConceptFilter:
    """Matches every version of `concepts`.

    Attributes:
        examples: The metadata of hits of these concepts, which shows the store's keys and spellings.
        converts_types: Whether 12 also matches 12.0 and "12". A store with typed indexes rejects that.
        revision_time: If set, a store may return only each document's latest revision at that time.
    """

    schema: Schema
    concepts: Collection[ConceptKey]
    examples: Metadata
    converts_types: bool = True
    revision_time: float | None = None

    def select_indices(self, metadata: Metadata) -> list[int]:
        concepts = get_concept_keys(self.schema, metadata)
        return [index for index, concept in enumerate(concepts) if concept in self.concepts]

    def build_clauses(self) -> list[Clause]:
        """Return a disjunction of clauses for a store that compares exactly. It may match extra records."""
        clauses: dict[tuple[tuple[str, type], ...], dict[str, set[Any]]] = {}
        for fields in self._list_key_fields():
            spellings = {
                key: _group_spellings(name, value, self.converts_types) for name, key, value in fields
            }
            for types in product(*spellings.values()):
                typed_keys = tuple(zip(spellings, types, strict=True))
                clause = clauses.setdefault(typed_keys, defaultdict(set))
                for key, value_type in typed_keys:
                    clause[key] |= spellings[key][value_type]
        return [{key: sorted(values) for key, values in clause.items()} for clause in clauses.values()]

    def build_portable_clause(self, *, include_variants: bool = True) -> tuple[str, list[Any]]:
        """Return the subject or document key and its values, for a store of unknown syntax.

        Args:
            include_variants: Whether to add case variants to the spellings in `examples`.

        Raises:
            NotImplementedError: The examples use several keys, or contain quotes. Some connectors
                interpolate filter values into a query without escaping them.
        """
        pairs = dict.fromkeys(
            (key, spelling)
            for (name, key, value), *_ in self._list_key_fields()
            for spelling in (
                _group_spellings(name, value, False)[type(value)] if include_variants else [value]
            )
        )
        keys, values = zip(*pairs, strict=True)
        if len(set(keys)) > 1 or _QUERY_SYNTAX.search("".join(map(str, values))):
            raise NotImplementedError
        return keys[0], list(values)

    def _list_key_fields(self) -> list[tuple[tuple[str, str, Any], ...]]:
        """Return the distinct `(field name, store key, value)` tuples that identify the examples."""
        rows = []
        for record, concept in zip(self.examples, get_concept_keys(self.schema, self.examples), strict=True):
            names = ("subject", "predicate") if len(concept or ()) == 2 else (str(self.schema.document),)
            keys = [self.schema.find_key(record, name) for name in names]
            rows.append(tuple(zip(names, keys, (_to_literal(record[key]) for key in keys), strict=True)))
        return list(dict.fromkeys(rows))


def _to_literal(value: Any) -> Any:
    return value if type(value) in (str, int, float) else to_name(to_scalar(value))


def _group_spellings(name: str, value: Any, converts_types: bool) -> dict[type, set[Any]]:
    """Return the spellings of `value` by type: its own type, and with `converts_types` the others too."""
    text = to_name(to_scalar(value))
    texts = {text, value} if isinstance(value, str) else {text}
    if name in ("subject", "predicate"):
        texts |= _list_variants(text)
    spellings: dict[type, set[Any]] = {type(value): {value}, str: texts}
    number = parse_number(text)
    if number is not None and abs(number) < MAX_EXACT_FLOAT and str(int(number)) == text:
        spellings |= {int: {int(number)}, float: {float(number)}}
    return spellings if converts_types else {type(value): spellings[type(value)]}


def _list_variants(text: str) -> set[str]:
    """Return `text` with other quotes, dashes and Unicode forms, each in the usual cases, and padded."""
    plain = text.replace("\u2019", "'").replace("\u2013", "-")
    forms = {text, plain, plain.replace("'", "\u2019"), plain.replace("-", "\u2013")}
    forms |= {normalize_subject(text), unicodedata.normalize("NFD", text)}
    cases = (str, str.lower, str.upper, str.title, str.capitalize, capwords)
    return {change_case(form) for form in forms for change_case in cases} | {f" {text}", f"{text} "}


@dataclass(frozen=True)
class TimeFilter:
    """Excludes records that are certainly dated after `horizon`, and keeps ambiguous and undated ones.

    Attributes:
        examples: The metadata of some hits, which shows the store's time key and its types.
    """

    schema: Schema
    horizon: float
    examples: Metadata

    def select_indices(self, metadata: Metadata) -> list[int]:
        indices: list[int] = (~(parse_times(self.schema, metadata) > self.horizon)).nonzero()[0].tolist()
        return indices

    @property
    def key(self) -> str:
        return self.schema.find_key(self.examples[0] if self.examples else {}, "time")

    @property
    def value_types(self) -> set[type]:
        return set(map(type, self.schema.get_column(self.examples, "time")))

    @property
    def excluded_ranges(self) -> list[tuple[float, float]]:
        """The open intervals in which a number can only be a later epoch time, in seconds or milliseconds."""
        seconds = max(self.horizon, 1e8)
        return [(seconds, 1e11), (seconds * 1e3, 1e13)]

    @property
    def last_date(self) -> str:
        """The ISO date after which every date is later than `horizon`, in any time zone."""
        return to_datetime(self.horizon + DAY).date().isoformat()
