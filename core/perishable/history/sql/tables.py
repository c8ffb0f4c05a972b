"""The table definitions, and the encoding of facts as rows."""

import json
import math
from collections.abc import Iterable, Sequence

import numpy as np
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, MetaData, Table, Text

from perishable.errors import InputError
from perishable.facts.arrays import Array
from perishable.facts.fields import FieldMap
from perishable.facts.table import NUMERIC_DEFAULTS, FactTable
from perishable.history.archive import FORMAT_VERSION
from perishable.history.memory import compute_fingerprints, get_named_subject_ids

type Chunk = tuple[Array, ...]  # the columns of `FACTS` for one INSERT statement

MAX_FACT_BYTES = 2**20
CHUNK_ROWS = 20_000
_CHUNK_BYTES = 8 * 2**20

METADATA = MetaData()
LAYOUT = Table(
    "perishable_layout",
    METADATA,
    Column("version", Integer, nullable=False),
    Column("keys", Text, nullable=False),  # JSON: the settings that the ids depend on
)
FACTS = Table(
    "perishable_facts",
    METADATA,
    Column("concept", BigInteger, primary_key=True, autoincrement=False),
    Column("fingerprint", BigInteger, primary_key=True, autoincrement=False),
    Column("subject", BigInteger, nullable=False),
    Column("named_subject", BigInteger, nullable=False),
    # All numbers and ids are packed, because a driver's cost is per value rather than per byte.
    Column("record", LargeBinary, nullable=False),
    # A JSON array, as bytes because PostgreSQL's text type rejects NUL and lone surrogates.
    Column("cells", LargeBinary, nullable=False),
)

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class Codec:
    """Converts between facts and rows of `FACTS`, laid out by `fields` and the format `version`."""

    def __init__(self, fields: FieldMap, version: int = FORMAT_VERSION) -> None:
        self.keys = {"scope": list(fields.scope), "levels": list(fields.levels), "document": fields.document}
        labels = (*fields.identity, *fields.levels, "value", "text")
        self._scalars = tuple(dict.fromkeys((*labels, "source")))
        self._ids = tuple(dict.fromkeys(("concept", "scope", *labels)))
        self._numbers: tuple[str, ...] = ("time", "span", "until", "reliability", "number")
        if version > 1:
            self._ids += ("exact_value", "exact_text", "unscoped_tenant")
            self._numbers += ("verified_at", "deleted")
        self.dtype = np.dtype([("numbers", "<f8", len(self._numbers)), ("ids", "<i8", len(self._ids))])

    def encode(self, facts: FactTable) -> list[Chunk]:
        """Return the rows in primary key order, so that concurrent writers cannot deadlock."""
        cells = self._encode_scalars(facts)
        sizes = np.fromiter(map(len, cells), np.int64, len(cells))
        for subject in facts.get_scalars("subject")[sizes > MAX_FACT_BYTES][:1]:
            raise InputError(
                f"A fact about {subject!r:.80} is longer than the {MAX_FACT_BYTES:,} bytes that a database "
                "stores per fact, so none of the batch was stored. Split its text, or give a short value."
            )
        records = np.empty(len(facts), self.dtype)
        records["numbers"] = np.column_stack([facts.get_numbers(name) for name in self._numbers])
        records["ids"] = np.column_stack([facts.get_ids(name) for name in self._ids])

        concepts, fingerprints = facts.get_ids("concept"), compute_fingerprints(facts)
        order = np.lexsort((fingerprints, concepts))
        ids = (concepts, fingerprints, facts.get_ids("subject"), get_named_subject_ids(facts))
        columns: Chunk = (*ids, records.view(f"V{records.itemsize}"), np.array(cells, object))
        chunk_indices = np.maximum(sizes[order], _CHUNK_BYTES / CHUNK_ROWS).cumsum() // _CHUNK_BYTES
        boundaries = np.flatnonzero(np.diff(chunk_indices)) + 1
        return [tuple(column[rows] for column in columns) for rows in np.split(order, boundaries)]

    def decode(self, packed_records: Iterable[bytes], cells: Sequence[bytes] = ()) -> FactTable:
        """Return the facts of the `record` and optional `cells` columns, without all-default columns."""
        records = np.frombuffer(b"".join(packed_records), self.dtype)
        facts = FactTable(len(records))
        for name, column in zip(self._numbers, records["numbers"].T.copy(), strict=True):
            default = NUMERIC_DEFAULTS[name]
            if not (np.isnan(column) if math.isnan(default) else column == default).all():
                facts.numbers[name] = column
        for name, column in zip(self._ids, records["ids"].T.copy(), strict=True):
            if column.any():
                facts.ids[name] = column
        if cells:
            rows = json.loads((b"[%b]" % b",".join(cells)).decode(errors="surrogatepass"))
            for name, scalars in zip(self._scalars, zip(*rows, strict=True), strict=True):
                interned = {scalar: scalar for scalar in scalars}
                if interned.keys() != {None}:
                    facts.scalars[name] = np.array([interned[scalar] for scalar in scalars], object)
        return facts

    def _encode_scalars(self, facts: FactTable) -> list[bytes]:
        columns = []
        for name in self._scalars:
            scalars = facts.get_scalars(name).tolist()
            # Truncation bounds the memory for text that `encode` then rejects as too long.
            encoded = {
                scalar: _encode_json(scalar).encode(errors="surrogatepass")[:MAX_FACT_BYTES]
                for scalar in dict.fromkeys(scalars)
            }
            columns.append(map(encoded.__getitem__, scalars))
        return [b"[%b]" % b",".join(row) for row in zip(*columns, strict=True)]
