"""Parsing of the `database` argument, and formatting of its URL without credentials."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL, Engine, make_url
from sqlalchemy.exc import ArgumentError

from perishable.errors import InputError

type Location = str | os.PathLike[str] | URL | Engine

_HINT = "Give a path such as 'facts.db', or a URL such as 'postgresql://user:password@host/name'."
# Read as a path, a malformed URL would create an empty SQLite file with a password in its name.
_SERVER_ADDRESS = re.compile(r"^\w[\w+]+:|:.*@|\b(host|dbname|password)\s*=", re.IGNORECASE)
_AT_SIGN_IN_PASSWORD = re.compile(r"://[^:/]*:[^@]*@.*@", re.DOTALL)


def to_url(location: Location) -> URL:
    """Return the SQLite or PostgreSQL URL for `location`. Error messages never include `location`."""
    url = _parse_location(location)
    backend, _, driver = url.drivername.partition("+")
    if backend in ("postgres", "postgresql"):
        return url.set(drivername=f"postgresql+{'psycopg2' if driver == 'psycopg2' else 'psycopg'}")
    if backend != "sqlite":
        raise InputError(f"database must be SQLite or PostgreSQL. {_HINT}", "database")
    if url.database in (None, "", ":memory:"):
        raise InputError(
            f"database names no file. Omit it to keep the history in memory. {_HINT}", "database"
        )
    if url.query or url.host or url.username or url.password:
        raise InputError(
            "An SQLite URL takes only a path: sqlite:///relative or sqlite:////absolute.", "database"
        )
    return URL.create("sqlite", database=str(Path(url.database or "").expanduser().absolute()))


def format_url(url: URL) -> str:
    """Return the path or address of a database without credentials."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    return str(URL.create("postgresql", host=url.host, port=url.port, database=url.database))


def redact_passwords(message: str, url: URL) -> str:
    options = [text for key, texts in url.normalized_query.items() if "password" in key for text in texts]
    for password in filter(None, [url.password, *options]):
        message = message.replace(str(password), "***")
    return message


def _parse_location(location: Location) -> URL:
    if isinstance(location, Engine | URL):
        return location.url if isinstance(location, Engine) else location
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"database is a {type(location).__name__}. {_HINT}", "database")
    text = os.fspath(location).strip()
    if "://" not in text and not _SERVER_ADDRESS.search(text):
        return URL.create("sqlite", database=text)
    if not _AT_SIGN_IN_PASSWORD.search(text):
        with suppress(ArgumentError, ValueError):
            return make_url(text)
    raise InputError(f"database cannot be read as a URL. {_HINT} In a password, write @ as %40.", "database")
