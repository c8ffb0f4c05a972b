"""The interface of a database backend, with the retries, errors and fork safety that all backends share."""

import os
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

from sqlalchemy import ColumnElement, Connection, Engine, Executable, Row
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from perishable.errors import DatabaseError
from perishable.history.sql.location import format_url, redact_passwords
from perishable.history.sql.tables import CHUNK_ROWS, METADATA, Chunk


class _ForkLock:
    """A shared lock for database calls. A fork takes it exclusively and disposes of the `engines`.

    Two processes that share a PostgreSQL socket read each other's responses. In SQLite, a child assumes that
    it holds its parent's file locks, even on a new connection, and its commits can be lost.
    """

    def __init__(self) -> None:
        self.engines: WeakSet[Engine] = WeakSet()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._prepare_fork, after_in_parent=self._finish_fork, after_in_child=self._reset
            )

    def __enter__(self) -> None:
        with self._fork_mutex, self._condition:
            self._holder_count += 1

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._holder_count -= 1
            self._condition.notify()

    def _prepare_fork(self) -> None:
        self._fork_mutex.acquire()
        with self._condition:
            self._condition.wait_for(lambda: not self._holder_count)
        for engine in list(self.engines):
            engine.dispose()

    def _finish_fork(self) -> None:
        self._fork_mutex.release()

    def _reset(self) -> None:
        self._fork_mutex, self._condition, self._holder_count = threading.Lock(), threading.Condition(), 0


_FORK_LOCK = _ForkLock()


class Backend(ABC):
    """The dialect-specific operations of `DatabaseHistory`. `timeout` is in seconds."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self.engine, self.timeout, self.name = engine, timeout, format_url(engine.url)
        _FORK_LOCK.engines.add(engine)

    def run_operation[Result](self, action: str, operation: Callable[[Connection], Result]) -> Result:
        """Run an idempotent `operation` in autocommit mode, with retries. `action` names it in errors."""
        deadline, attempt_count = time.monotonic() + self.timeout, 0
        while True:
            try:
                with _FORK_LOCK, self.connect() as connection:
                    return operation(connection)
            except (SQLAlchemyError, sqlite3.Error, OSError) as error:
                attempt_count += 1
                if time.monotonic() >= deadline or not self.is_transient(error, attempt_count):
                    cause = str(error.orig if isinstance(error, DBAPIError) else error)
                    break
        # Raised outside the handler, so that the driver's error, which holds credentials, is not chained.
        cause = redact_passwords(cause, self.engine.url).partition("\n")[0].rstrip(".")
        raise DatabaseError(f"Cannot {action} the history in {self.name}: {cause}.")

    def stream_rows(self, connection: Connection, query: Executable) -> Iterator[Sequence[Row[Any]]]:
        """Yield the rows of one snapshot in chunks."""
        with connection.execute(query, execution_options={"stream_results": True}) as result:
            yield from result.partitions(CHUNK_ROWS)

    def create_tables(self, connection: Connection) -> None:
        METADATA.create_all(connection)

    @abstractmethod
    def connect(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def is_transient(self, error: Exception, attempt_count: int) -> bool: ...

    @abstractmethod
    def begin_write(self, connection: Connection, *, is_slow: bool = False) -> AbstractContextManager[object]:
        """Begin a durable transaction. If `is_slow`, it is given time to scan the whole table."""

    @abstractmethod
    def begin_schema_change(self, connection: Connection) -> AbstractContextManager[object]:
        """Begin a transaction during which no other process creates or migrates the tables."""

    @abstractmethod
    def insert_rows(self, connection: Connection, chunks: list[Chunk]) -> None:
        """Insert the rows whose key is not in the table."""

    @abstractmethod
    def match_ids(self, column: ColumnElement[int]) -> ColumnElement[bool]:
        """Return the condition that `column` is in the list bound to the parameter `ids`."""

    @abstractmethod
    def purge_deleted(self) -> None:
        """Remove the bytes of deleted rows from the database files, as far as a client can."""
