"""The `History` protocol on an SQL database, with the creation and migration of its tables."""

import json
import weakref
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from sqlalchemy import Connection, Engine, Select, bindparam, inspect, or_, select, text

from perishable.errors import InputError, SetupError
from perishable.facts.arrays import Ints
from perishable.facts.fields import FieldMap
from perishable.facts.parsing import recompute_ids
from perishable.facts.table import FactTable
from perishable.history.archive import FORMAT_VERSION
from perishable.history.memory import compute_fingerprints, mark_retracted, sort_and_deduplicate
from perishable.history.sql.backend import Backend
from perishable.history.sql.location import Location, to_url
from perishable.history.sql.postgresql import PostgreSQL
from perishable.history.sql.sqlite import SQLite
from perishable.history.sql.tables import FACTS, LAYOUT, METADATA, Codec

MAX_TIMEOUT = 86_400
_DELETE_ROW = FACTS.delete().filter_by(concept=bindparam("id"), fingerprint=bindparam("hash"))


class DatabaseHistory:
    """A history that processes share. It has no cache, so each query sees every acknowledged write.

    Args:
        timeout: The maximum wait for a connection, a lock or a response, in seconds.
        create: Whether to create the tables if they are missing, rather than raise `InputError`.
    """

    def __init__(self, location: Location, fields: FieldMap, timeout: float, create: bool) -> None:
        if not (isinstance(timeout, Real) and 0 < timeout <= MAX_TIMEOUT):
            message = f"database_timeout must be seconds in (0, {MAX_TIMEOUT}], got {timeout!r}."
            raise InputError(message, "database_timeout")
        url = to_url(location)
        self._fields: FieldMap = fields
        self._codec: Codec = Codec(fields)
        is_sqlite, server = (
            url.get_backend_name() == "sqlite",
            location if isinstance(location, Engine) else url,
        )
        self._backend: Backend = SQLite(url, timeout) if is_sqlite else PostgreSQL(server, timeout)
        if self._backend.engine is not location:
            weakref.finalize(self, self._backend.engine.dispose)
        is_match = self._backend.match_ids(FACTS.c.concept)
        self._select_records: Select[Any] = select(FACTS.c.record).where(is_match)
        is_missing = is_sqlite and not Path(self._backend.name).exists()
        version = None if is_missing else self._backend.run_operation("open", self._read_version)
        if version is None and not create:
            raise InputError(
                f"There is no history in {self._backend.name}. Check the address, "
                "or start one with Freshness(database=...).observe(facts).",
                "database",
            )
        if version != FORMAT_VERSION:
            self._backend.run_operation("migrate" if version else "create", self._prepare_tables)

    def __repr__(self) -> str:
        return f"DatabaseHistory({self._backend.name!r})"

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise SetupError("A Freshness with a database cannot be pickled. Load it in each process instead.")

    def add(self, facts: FactTable) -> None:
        if not len(facts):
            return
        chunks = self._codec.encode(facts)

        def insert_chunks(connection: Connection) -> None:
            with self._backend.begin_write(connection):
                self._backend.insert_rows(connection, chunks)

        self._backend.run_operation("write to", insert_chunks)

    def get_observations(self, concepts: Ints, *, scalars: bool = False) -> FactTable:
        if not len(concepts):
            return FactTable(0)
        read_concepts = partial(self._read_concepts, concepts=concepts, scalars=scalars)
        return sort_and_deduplicate(self._backend.run_operation("read", read_concepts))

    def read_all(self) -> FactTable:
        def read_facts(connection: Connection) -> FactTable:
            chunks = self._backend.stream_rows(connection, select(FACTS.c.record, FACTS.c.cells))
            return FactTable.join([self._codec.decode(*zip(*rows, strict=True)) for rows in chunks])

        return sort_and_deduplicate(self._backend.run_operation("read", read_facts))

    def get_concept_ids(self) -> Ints:
        def read_ids(connection: Connection) -> Ints:
            chunks = self._backend.stream_rows(connection, select(FACTS.c.concept).distinct())
            return np.sort(np.fromiter((concept for rows in chunks for (concept,) in rows), np.int64))

        return self._backend.run_operation("read", read_ids)

    def is_empty(self) -> bool:
        query = select(FACTS.c.concept).limit(1)
        return self._backend.run_operation("read", lambda connection: connection.scalar(query)) is None

    def retract(self, facts: FactTable) -> int:
        def delete_matches(connection: Connection) -> int:
            with self._backend.begin_write(connection, is_slow=True):
                stored = self._read_concepts(connection, facts.get_ids("concept"))
                matches = stored.take(mark_retracted(stored, facts))
                keys = sorted(np.c_[matches.get_ids("concept"), compute_fingerprints(matches)].tolist())
                if keys:
                    connection.execute(_DELETE_ROW, [{"id": key[0], "hash": key[1]} for key in keys])
            return len(keys)

        return self._backend.run_operation("retract from", delete_matches)

    def erase(self, subjects: Ints) -> FactTable:
        def delete_subjects(connection: Connection) -> FactTable:
            condition = or_(*map(self._backend.match_ids, (FACTS.c.subject, FACTS.c.named_subject)))
            with self._backend.begin_write(connection, is_slow=True):
                statement = FACTS.delete().where(condition).returning(FACTS.c.record)
                return self._codec.decode(connection.scalars(statement, {"ids": subjects.tolist()}).all())

        erased = self._backend.run_operation("erase from", delete_subjects)
        # Purge even if no row matched: retractions and interrupted erasures leave bytes too.
        self._backend.purge_deleted()
        return erased

    def _read_concepts(self, connection: Connection, concepts: Ints, scalars: bool = False) -> FactTable:
        parameters = {"ids": concepts.tolist()}
        if not scalars:
            return self._codec.decode(connection.scalars(self._select_records, parameters).all())
        rows = connection.execute(self._select_records.add_columns(FACTS.c.cells), parameters).all()
        return self._codec.decode([row.record for row in rows], [row.cells for row in rows])

    def _prepare_tables(self, connection: Connection) -> None:
        with self._backend.begin_schema_change(connection):
            version = self._read_version(connection)  # another process may have been first
            if version is None:
                self._backend.create_tables(connection)
                keys = json.dumps(self._codec.keys)
                connection.execute(LAYOUT.insert().values(version=FORMAT_VERSION, keys=keys))
            elif version == 1:
                self._migrate_format1(connection)

    def _migrate_format1(self, connection: Connection) -> None:
        """Rewrite each row with current ids. The table is altered in place, which keeps its grants."""
        # After the rename and the constraint, a process that still runs format 1 fails instead of writing.
        connection.execute(text(f"ALTER TABLE {FACTS.name} RENAME COLUMN numbers TO record"))
        connection.execute(text(f"CREATE TEMPORARY TABLE format1 AS SELECT record, cells FROM {FACTS.name}"))
        connection.execute(FACTS.delete())
        if isinstance(self._backend, PostgreSQL):
            size = self._codec.dtype.itemsize
            connection.execute(text(f"ALTER TABLE {FACTS.name} ADD CHECK (length(record) = {size})"))
        old_codec = Codec(self._fields, version=1)
        # The base method, since an override would begin a transaction of its own.
        for rows in Backend.stream_rows(self._backend, connection, text("SELECT record, cells FROM format1")):
            facts = recompute_ids(self._fields, old_codec.decode(*zip(*rows, strict=True)))
            self._backend.insert_rows(connection, self._codec.encode(facts))
        connection.execute(text("DROP TABLE format1"))
        connection.execute(LAYOUT.update().values(version=FORMAT_VERSION))

    def _read_version(self, connection: Connection) -> int | None:
        """Return the format version, or None if there are no tables. Raise if they are incompatible."""
        tables, name = METADATA.tables.keys() & inspect(connection).get_table_names(), self._backend.name
        if not tables:
            return None
        query = select("*").select_from(LAYOUT)
        layout: Any = (LAYOUT.name in tables and connection.execute(query).mappings().first()) or {}
        version = layout.get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{name} has format {version}, newer than {FORMAT_VERSION}. Upgrade perishable.")
        if not (version in (1, FORMAT_VERSION) and "keys" in layout and FACTS.name in tables):
            raise InputError(
                f"{name} has a table {min(tables)} that is not part of a complete perishable history. "
                "Restore it from a backup, or use another database."
            )
        for parameter, stored in json.loads(layout["keys"]).items():
            if stored != self._codec.keys[parameter]:
                raise InputError(
                    f"The history in {name} was created with {parameter}={stored!r}, not "
                    f"{self._codec.keys[parameter]!r}. Pass the same, or start a new database.",
                    parameter,
                )
        return int(version)
