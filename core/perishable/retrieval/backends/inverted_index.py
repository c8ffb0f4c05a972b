"""An inverted index from concept to rows, for in-process stores that have no index on metadata."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import batched, compress
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from perishable.caches import register_cache
from perishable.facts.schema import Schema
from perishable.retrieval.candidates import ConceptKey, get_concept_keys
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.revisions import mask_latest_revision, parse_times

BATCH_SIZE = 50_000


class StoredRecords(NamedTuple):
    """Access to the records of a store's rows.

    Attributes:
        version: A value that is cheap to compare, and differs after any write through the store.
        read: Returns the row numbers and each row's record. An updated record is a new object.
    """

    version: tuple[Any, ...]
    read: Callable[[], tuple[Sequence[int], list[Any]]]
    get_metadata: Callable[[Any], Mapping[str, Any]]


class _InvertedIndex:
    """The positions of each concept's records. Appended records are added; other writes cause a rebuild."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.cache_clear()
        register_cache(self)

    def cache_clear(self) -> None:
        with self._lock:
            self._version: tuple[Any, ...] | None = None
            self._records: list[Any] = []
            self._positions: dict[ConceptKey | None, list[int]] = defaultdict(list)
            self._times = np.zeros(0)  # parsed only if the schema has a document key

    def find_rows(self, concept_filter: ConceptFilter, records: StoredRecords) -> list[int]:
        with self._lock:
            if records.version != self._version:
                self._update_index(concept_filter.schema, records)
            self._version, at = records.version, concept_filter.revision_time
            matches: list[int] = []
            for concept in concept_filter.concepts:
                positions = self._positions.get(concept, [])
                if at is not None and len(concept) == 1:
                    matches += compress(positions, mask_latest_revision(self._times[positions], at).tolist())
                else:
                    matches += positions
            return [self._rows[position] for position in sorted(matches)]

    def _update_index(self, schema: Schema, stored: StoredRecords) -> None:
        self._rows, records = stored.read()
        if len(records) < len(self._records) or not all(map(is_, self._records, records, strict=False)):
            self.cache_clear()
        start, self._records = len(self._records), records
        for batch in batched(range(start, len(records)), BATCH_SIZE, strict=False):
            metadata = [stored.get_metadata(records[position]) for position in batch]
            for position, concept in zip(batch, get_concept_keys(schema, metadata), strict=True):
                self._positions[concept].append(position)
            if schema.document:
                self._times = np.append(self._times, parse_times(schema, metadata))


_indexes: WeakKeyDictionary[Any, dict[tuple[Any, ...], _InvertedIndex]] = WeakKeyDictionary()


def find_rows(owner: Any, concept_filter: ConceptFilter, records: StoredRecords) -> list[int]:
    """Return the rows that match `concept_filter`. The first call for an `owner` reads all its metadata."""
    schema = concept_filter.schema
    keys = (*map(schema.get_keys, ("subject", "predicate", "time")), schema.document, schema.time_parser)
    indexes = _indexes.setdefault(owner, {})
    index = indexes.get(keys) or indexes.setdefault(keys, _InvertedIndex())
    return index.find_rows(concept_filter, records)
