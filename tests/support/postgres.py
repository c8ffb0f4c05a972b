"""PostgreSQL with pgvector for tests and benchmarks, on loopback in a temporary directory.

Install it with `micromamba create -y -p DIRECTORY -c conda-forge postgresql pgvector`, and put DIRECTORY/bin
on PATH or in PERISHABLE_POSTGRES_BIN. Without it the tests that need it are skipped, unless
PERISHABLE_REQUIRE_POSTGRES is set.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest


class PostgresMissingError(Exception):
    pass


class Server:
    def __init__(self, directory):
        self.directory, self.binaries = directory, _find_binaries()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.password = uuid.uuid4().hex
        self.url = f"postgresql+psycopg://perishable:{self.password}@127.0.0.1:{self.port}/postgres"

    def create(self):
        (self.directory / "password").write_text(self.password)
        if _get_user():
            shutil.chown(self.directory, _get_user())
            shutil.chown(self.directory / "password", _get_user())
        options = "-U perishable --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        self._run_program("initdb", "-D", "data", *options.split())

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
        self._run_program("pg_ctl", "start", "-D", "data", "-l", "log", "-w", "-o", options)

    def stop(self):
        if (self.directory / "data" / "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate", "-w")

    def _run_program(self, program, *arguments):
        command = [self.binaries / program, *arguments]
        process = subprocess.run(
            command, cwd=self.directory, user=_get_user(), capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(f"{program} failed:\n{process.stdout}{process.stderr}")


@contextmanager
def run_postgres():
    """Yield a new `Server` with the `vector` extension. Its `url` is for SQLAlchemy."""
    if not (find_spec("psycopg") and find_spec("sqlalchemy")):
        raise PostgresMissingError("psycopg or SQLAlchemy is not installed")
    with tempfile.TemporaryDirectory(prefix="perishable-postgres-") as directory:
        server = Server(Path(directory))
        server.create()
        try:
            server.start()
            if not execute(server.url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
                raise PostgresMissingError(f"the PostgreSQL in {server.binaries} has no pgvector")
            execute(server.url, "CREATE EXTENSION vector")
            yield server
        finally:
            server.stop()


def create_database(url):
    """Create an empty database on the server at `url`, and return its URL."""
    name = f"test_{uuid.uuid4().hex}"
    execute(url, f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"


def execute(url, statement):
    import psycopg

    with psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def postgres_url():
    try:
        with run_postgres() as server:
            yield server.url
    except PostgresMissingError as missing:
        abort = pytest.fail if os.environ.get("PERISHABLE_REQUIRE_POSTGRES") else pytest.skip
        abort(f"Needs PostgreSQL with pgvector: {missing}. See tests/support/postgres.py.")


def _find_binaries():
    directory = os.environ.get("PERISHABLE_POSTGRES_BIN")
    initdb = shutil.which("initdb", path=directory or None)
    if initdb is None:
        raise PostgresMissingError(
            f"there is no initdb in {directory or 'PERISHABLE_POSTGRES_BIN or on PATH'}"
        )
    return Path(initdb).resolve().parent


def _get_user():
    """Return the user to run as. PostgreSQL does not run as root."""
    return "nobody" if os.name == "posix" and os.geteuid() == 0 else None
