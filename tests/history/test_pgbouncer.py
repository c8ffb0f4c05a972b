"""A history behind PgBouncer in transaction mode, where clients share one server session."""

import os
import shutil
import socket
import subprocess
import time

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from support.histories import NEW, OLD, execute_sql, get_status, make_freshness

CONFIGURATION = """[databases]
* = host=127.0.0.1 port={url.port} user={url.username} password={url.password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
"""


@pytest.fixture
def pooled_url(database, tmp_path):
    executable = shutil.which("pgbouncer") or pytest.skip("needs pgbouncer on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path, url = tmp_path / "pgbouncer.ini", make_url(database)
    path.write_text(CONFIGURATION.format(url=url, port=port))
    user_options = ["--user", "nobody"] if os.geteuid() == 0 else []  # it does not run as root
    with subprocess.Popen([executable, "--quiet", *user_options, path]) as process:
        try:
            wait_until_connectable(url.set(port=port))
            yield url.set(port=port)
        finally:
            process.kill()


def wait_until_connectable(url, timeout=20):
    deadline = time.monotonic() + timeout
    while True:
        try:
            return execute_sql(url, "SELECT 1")
        except OperationalError:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_workers_leave_no_state_in_the_shared_session(pooled_url):
    workers = [make_freshness(pooled_url) for _ in range(2)]
    for worker in workers * 8:  # psycopg prepares a statement after five executions
        worker.observe(NEW)
        assert get_status(worker, OLD) == "superseded"
    state = "SELECT current_setting('lock_timeout'), count(*) FROM pg_prepared_statements"
    assert execute_sql(pooled_url, state) == [("0", 0)]
