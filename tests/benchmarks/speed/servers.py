"""PostgreSQL for the groups that can use it."""

import os
from contextlib import ExitStack, contextmanager

from support.postgres import PostgresMissingError, run_postgres


@contextmanager
def open_postgres_url():
    """Yield the URL of a temporary server, or print a note and yield None if PostgreSQL is missing."""
    with ExitStack() as stack:
        try:
            url = stack.enter_context(run_postgres()).url
        except PostgresMissingError as error:
            if os.environ.get("PERISHABLE_REQUIRE_POSTGRES"):
                raise
            print(f"\nPostgreSQL is left out of the next table: {error}.")
            url = None
        yield url
