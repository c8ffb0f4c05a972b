"""The SQLite backend, in write-ahead mode: readers never block, and writers are serialized."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, URL, ColumnElement, Connection, bindparam, create_engine, event, func, select
from sqlalchemy.dialects.sqlite import insert

from perishable.history.sql.backend import Backend
from perishable.history.sql.tables import FACTS, Chunk

# SQLite's backoff starves the writer that has waited longest, so time out early and retry.
_BUSY_TIMEOUT = 0.02


class SQLite(Backend):
    def __init__(self, url: URL, timeout: float) -> None:
        engine = create_engine(
            url,
            connect_args={"timeout": _BUSY_TIMEOUT},
            isolation_level="AUTOCOMMIT",
            pool_timeout=timeout,
            hide_parameters=True,
        )
        event.listen(engine, "connect", _configure_connection)
        super().__init__(engine, timeout)
        self._insert = str(insert(FACTS).on_conflict_do_nothing().compile(engine))
        self._path, self._inode = Path(self.name), 0

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        self._require_same_file()
        with self.engine.connect() as connection:
            self._inode = self._inode or self._path.stat().st_ino
            yield connection

    def is_transient(self, error: Exception, attempt_count: int) -> bool:
        code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
        return isinstance(error, TimeoutError) or code & 0xFF == sqlite3.SQLITE_BUSY

    @contextmanager
    def begin_write(self, connection: Connection, *, is_slow: bool = False) -> Iterator[None]:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield
        connection.commit()
        self._require_same_file()

    @contextmanager
    def begin_schema_change(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
        with self.begin_write(connection):
            yield

    def insert_rows(self, connection: Connection, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            rows = zip(*(column.tolist() for column in chunk), strict=True)
            connection.exec_driver_sql(self._insert, list(rows))

    def match_ids(self, column: ColumnElement[int]) -> ColumnElement[bool]:
        return column.in_(select(func.json_each(bindparam("ids", type_=JSON)).table_valued("value")))

    def purge_deleted(self) -> None:
        # secure_delete misses the copies of rows that page rebalancing leaves behind.
        self.run_operation(
            "finish erasing from", lambda connection: connection.exec_driver_sql("VACUUM").close()
        )
        self.run_operation("finish erasing from", _truncate_wal)

    def _require_same_file(self) -> None:
        """Raise if the file was unlinked, since open connections would keep using it without an error."""
        if self._inode and not (self._path.exists() and self._path.stat().st_ino == self._inode):
            raise FileNotFoundError(
                "the file was deleted or replaced. Create a new Freshness to open it again"
            )


def _configure_connection(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA cache_size = -65536")  # KiB
    connection.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")


def _truncate_wal(connection: Connection) -> None:
    if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar_one():
        raise TimeoutError("another connection is still reading the old rows. Erase again when it is done")
