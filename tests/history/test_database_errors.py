"""Unreachable, unresponsive, locked, full and deleted databases, and redaction of passwords."""

import logging
import os
import signal
import socket
import sqlite3
import time
import traceback
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import NullPool, create_engine, event, make_url

from perishable import DatabaseError, InputError, PerishableError
from perishable.history.sql import tables
from support.histories import (
    NEW,
    OLD,
    execute_sql,
    get_status,
    make_catalogue,
    make_freshness,
    make_price,
    read_records,
)
from support.postgres import run_postgres

SECRET = "s3cr3t"
only_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


@contextmanager
def raises_before_default_timeout(message):
    start = time.monotonic()
    with pytest.raises(DatabaseError, match=message):
        yield
    assert time.monotonic() - start < 10  # the default timeout is 15 s


@contextmanager
def reserve_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved


def test_locked_sqlite_file_still_serves_reads(tmp_path):
    freshness = make_freshness(tmp_path / "facts.db", database_timeout=0.3)
    freshness.observe(NEW)
    with closing(sqlite3.connect(tmp_path / "facts.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        with raises_before_default_timeout(r"Cannot write to the history in .*facts\.db: database is locked"):
            freshness.observe(OLD)
        assert get_status(make_freshness(tmp_path / "facts.db"), OLD) == "superseded"
    freshness.observe(OLD)
    assert len(read_records(freshness)) == 2


@pytest.mark.parametrize("is_replaced", [False, True])
def test_deleted_sqlite_file_raises_on_read_and_write(tmp_path, is_replaced):
    freshness = make_freshness(tmp_path / "facts.db")
    freshness.observe(OLD)
    for path in tmp_path.iterdir():
        path.unlink()
    if is_replaced:
        make_freshness(tmp_path / "facts.db")
    for method in (freshness.observe, freshness.assess, freshness.retract):
        with pytest.raises(DatabaseError, match="deleted or replaced"):
            method(NEW)
    assert (tmp_path / "facts.db").exists() == is_replaced


def test_full_sqlite_file_rolls_back_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 50)
    freshness = make_freshness(tmp_path / "facts.db")
    freshness.observe(OLD)

    @event.listens_for(freshness.history._backend.engine, "checkout")
    def limit_page_count(connection, *_):
        connection.execute("PRAGMA max_page_count = 12")

    with raises_before_default_timeout("database or disk is full"):
        freshness.observe(make_catalogue())
    freshness.observe(NEW)
    assert len(read_records(freshness)) == 2


@only_postgresql
@pytest.mark.parametrize("as_engine", [False, True])
def test_full_postgresql_rolls_back_the_batch(database, monkeypatch, as_engine):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 50)
    freshness = make_freshness(
        create_engine(database, isolation_level="AUTOCOMMIT") if as_engine else database
    )
    freshness.observe(OLD)
    execute_sql(
        database,
        """CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF (SELECT count(*) FROM perishable_facts) > 200 THEN
            RAISE disk_full USING MESSAGE = 'No space left on device';
        END IF; RETURN NULL; END $$""",
        "CREATE TRIGGER fill AFTER INSERT ON perishable_facts EXECUTE FUNCTION fill()",
    )
    with raises_before_default_timeout("No space left on device"):
        freshness.observe(make_catalogue())
    freshness.observe(NEW)
    assert len(read_records(freshness)) == 2


@only_postgresql
@pytest.mark.parametrize("as_engine", [False, True])
def test_locked_table_times_out(database, as_engine):
    freshness = make_freshness(create_engine(database) if as_engine else database, database_timeout=0.3)
    with create_engine(database, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("LOCK perishable_facts")
        with raises_before_default_timeout(
            "Cannot read .* no answer" if as_engine else "Cannot read .* lock timeout"
        ):
            freshness.assess(OLD)
        with raises_before_default_timeout(r"Cannot write to .* lock timeout"):
            freshness.observe(NEW)
        with raises_before_default_timeout(r"Cannot erase from .* lock timeout"):
            freshness.erase("Vela")
    assert get_status(freshness, OLD) == "current"


@only_postgresql
def test_unresponsive_server_times_out(database):
    freshness = make_freshness(database, database_timeout=0.3)
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    [(process,)] = execute_sql(database, f"{query} AND backend_type = 'client backend'")
    os.kill(process, signal.SIGSTOP)
    try:
        with raises_before_default_timeout(r"gave no answer in 0\.3 s"):
            freshness.assess(OLD)
    finally:
        os.kill(process, signal.SIGCONT)
    assert get_status(freshness, OLD) == "current"


def test_missing_handshake_times_out():
    with reserve_port() as reserved_socket, raises_before_default_timeout("timeout"):
        reserved_socket.listen()
        make_freshness(
            f"postgresql://me@127.0.0.1:{reserved_socket.getsockname()[1]}/facts", database_timeout=1
        )


def test_server_crash_loses_no_acknowledged_write(postgres_url):
    with run_postgres() as server:
        execute_sql(server.url, "ALTER DATABASE postgres SET synchronous_commit = off")
        freshness, idle = make_freshness(server.url), make_freshness(server.url)
        freshness.observe(NEW)
        server.stop()
        with raises_before_default_timeout(
            f"Cannot read the history in postgresql://127.0.0.1:{server.port}/postgres"
        ):
            freshness.assess(OLD)
        server.start()
        assert get_status(freshness, OLD) == get_status(idle, OLD) == "superseded"


def assert_secret_is_absent(error, caplog):
    assert error.__cause__ is None and error.__context__ is None
    assert SECRET not in "".join([*traceback.format_exception(error), repr(error), caplog.text])


@pytest.fixture
def debug_log(caplog):
    for name in ("", "psycopg", "sqlalchemy", "sqlalchemy.engine", "sqlalchemy.pool"):
        caplog.set_level(logging.DEBUG, name)
    return caplog


@pytest.mark.parametrize(
    "url_template",
    [
        "postgresql://me:{secret}@127.0.0.1:{port}/facts",
        "postgresql://me@127.0.0.1:{port}/facts?password={secret}",
        "postgresql://me:{secret}@127.0.0.1:{port}/facts?no_such_option=1",
        "postgresql://me:a%40{secret}@127.0.0.1:{port}/facts",
        "postgresql://me:a@{secret}@127.0.0.1:{port}/facts",
        "postgresql://me:a@b/{secret}@127.0.0.1:{port}/facts",
        "postgresql://me:{secret}/facts",
        "postgresql:/me:{secret}@127.0.0.1:{port}/facts",
        "jdbc:postgresql://127.0.0.1:{port}/facts?password={secret}",
        "mysql://me:{secret}@127.0.0.1:{port}/facts",
        "sqlite://me:{secret}@/facts.db",
        "host=127.0.0.1 port={port} password={secret}",
    ],
)
def test_invalid_url_error_omits_the_password(url_template, debug_log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with reserve_port() as reserved_socket, pytest.raises((InputError, DatabaseError)) as caught:
        make_freshness(url_template.format(secret=SECRET, port=reserved_socket.getsockname()[1]))
    assert_secret_is_absent(caught.value, debug_log)
    assert not list(tmp_path.iterdir())


@only_postgresql
def test_authentication_error_omits_the_password(database, debug_log):
    with pytest.raises(PerishableError, match="password authentication failed") as caught:
        make_freshness(make_url(database).set(password=SECRET))
    assert_secret_is_absent(caught.value, debug_log)


@only_postgresql
def test_reprs_and_logs_omit_the_password(database, debug_log):
    freshness = make_freshness(database)
    freshness.observe(make_price(1, "2026"))
    outputs = [repr(freshness), repr(vars(freshness)), repr(vars(freshness.history)), debug_log.text]
    assert "INSERT" in debug_log.text
    assert make_url(database).password not in "".join(outputs)
