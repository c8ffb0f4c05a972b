"""The PostgreSQL backend, on psycopg or on an engine that the user has configured."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from sqlalchemy import URL, ColumnElement, Connection, Engine, Executable, Row, create_engine, event, text
from sqlalchemy.exc import DBAPIError

from perishable.errors import require_extra
from perishable.facts.values import hash_name
from perishable.history.sql.backend import Backend
from perishable.history.sql.tables import FACTS, Chunk
from perishable.history.sql.watchdog import WATCHDOG, SocketTimer

_TABLE_SCAN_SECONDS = 600
_GRACE_SECONDS = 1  # lets the server's lock timeout error arrive before the socket is shut down
_MIN_ROWS_TO_ANALYZE = 1_000

# The drivers convert an array element by element in Python, so each column is sent as one string.
_INSERT = f"""
    INSERT INTO {FACTS.name}
    SELECT concept, fingerprint, subject, named_subject,
        substr(%(records)s, (position::int - 1) * %(record_size)s + 1, %(record_size)s),
        substr(%(cells)s, cells_end - cells_size + 1, cells_size)
    FROM unnest(
        string_to_array(%(concepts)s, ',')::bigint[], string_to_array(%(fingerprints)s, ',')::bigint[],
        string_to_array(%(subjects)s, ',')::bigint[], string_to_array(%(named_subjects)s, ',')::bigint[],
        string_to_array(%(cells_ends)s, ',')::int[], string_to_array(%(cells_sizes)s, ',')::int[]
    ) WITH ORDINALITY AS rows (concept, fingerprint, subject, named_subject, cells_end, cells_size, position)
    ON CONFLICT DO NOTHING
"""
_INTEGER_PARAMETERS = ("concepts", "fingerprints", "subjects", "named_subjects", "cells_ends", "cells_sizes")
# Local to the transaction. A stricter synchronous_commit, such as remote_apply, is kept.
_WRITE_SETTINGS = text(
    "SELECT set_config('lock_timeout', :lock_timeout, true), "
    "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"
)
_ARE_STATISTICS_STALE = text(
    f"SELECT pg_relation_size(oid) > 2 * 8192.0 * relpages FROM pg_class WHERE oid = '{FACTS.name}'::regclass"
)

_timer: ContextVar[SocketTimer] = ContextVar("timer")


class PostgreSQL(Backend):
    def __init__(self, location: URL | Engine, timeout: float) -> None:
        self._lock_timeout, self._response_timeout = str(math.ceil(timeout * 1000)), timeout + _GRACE_SECONDS
        if isinstance(location, URL):
            url = location.set(query={"connect_timeout": str(math.ceil(timeout)), **location.query})
            with require_extra("database"):
                location = create_engine(url, pool_timeout=timeout, hide_parameters=True)
            event.listen(location, "connect", partial(_configure_session, self._lock_timeout))
        super().__init__(location, timeout)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        with self.engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            with WATCHDOG.watch_socket(driver.fileno(), self._response_timeout) as timer, _timer.set(timer):
                try:
                    yield connection.execution_options(isolation_level="AUTOCOMMIT")
                except DBAPIError:
                    if timer.timed_out:
                        raise TimeoutError(f"the server gave no answer in {self.timeout:g} s") from None
                    raise

    def is_transient(self, error: Exception, attempt_count: int) -> bool:
        """Retry once if a pooled connection was closed since its last use, by a restart or a proxy."""
        return attempt_count == 1 and isinstance(error, DBAPIError) and error.connection_invalidated

    @contextmanager
    def begin_write(self, connection: Connection, *, is_slow: bool = False) -> Iterator[None]:
        with connection.execution_options(isolation_level="READ COMMITTED").begin():
            connection.execute(_WRITE_SETTINGS, {"lock_timeout": self._lock_timeout})
            self._restart_timer(is_slow)
            yield
            self._restart_timer()

    @contextmanager
    def begin_schema_change(self, connection: Connection) -> Iterator[None]:
        with self.begin_write(connection, is_slow=True):
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": hash_name(FACTS.name)})
            yield

    def create_tables(self, connection: Connection) -> None:
        super().create_tables(connection)
        # The planner's statistics hold sample values, which would outlive an erased subject.
        for column in ("subject", "named_subject", "record", "cells"):
            connection.execute(text(f"ALTER TABLE {FACTS.name} ALTER {column} SET STATISTICS 0"))

    def insert_rows(self, connection: Connection, chunks: list[Chunk]) -> None:
        for *ids, records, cells in chunks:
            sizes = np.fromiter(map(len, cells), np.int64, len(cells))
            lists = (str(column.tolist())[1:-1] for column in (*ids, sizes.cumsum(), sizes))
            blobs = {"records": records.tobytes(), "record_size": records.itemsize, "cells": b"".join(cells)}
            self._restart_timer()
            connection.exec_driver_sql(_INSERT, dict(zip(_INTEGER_PARAMETERS, lists, strict=True)) | blobs)
        # Until autovacuum runs, the planner would choose a sequential scan for each query.
        row_count = sum(len(chunk[0]) for chunk in chunks)
        if row_count >= _MIN_ROWS_TO_ANALYZE and connection.scalar(_ARE_STATISTICS_STALE):
            self._restart_timer(is_slow=True)
            connection.execute(text(f"ANALYZE (SKIP_LOCKED) {FACTS.name} (concept)"))

    def stream_rows(self, connection: Connection, query: Executable) -> Iterator[Sequence[Row[Any]]]:
        with connection.execution_options(isolation_level="READ COMMITTED").begin():
            for rows in super().stream_rows(connection, query):
                yield rows
                self._restart_timer()

    def match_ids(self, column: ColumnElement[int]) -> ColumnElement[bool]:
        return column.bool_op("=")(text("ANY(CAST(:ids AS bigint[]))"))

    def purge_deleted(self) -> None:
        """Do nothing: a client cannot reach the server's files, write-ahead log or backups."""

    def _restart_timer(self, is_slow: bool = False) -> None:
        _timer.get().restart(self._response_timeout + _TABLE_SCAN_SECONDS * is_slow)


def _configure_session(lock_timeout: str, driver: Any, _: Any) -> None:
    """Set session state only on a direct connection. A pooler shares sessions, and reports a fake pid."""
    with driver.cursor() as cursor:
        statement = "SELECT set_config('lock_timeout', %s, false) WHERE pg_backend_pid() = %s"
        cursor.execute(statement, (lock_timeout, driver.info.backend_pid))
        if cursor.fetchone() is None and hasattr(driver, "prepare_threshold"):
            driver.prepare_threshold = None
    driver.commit()
