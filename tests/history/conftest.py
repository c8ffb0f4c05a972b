import pytest

from support.postgres import create_database, postgres_url  # noqa: F401 (a fixture)


def create_location(request, tmp_path):
    if request.param == "postgresql":
        return create_database(request.getfixturevalue("postgres_url"))
    return f"sqlite:///{tmp_path}/facts.db" if request.param == "sqlite" else None


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """The URL of an empty database."""
    return create_location(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def optional_database(request, tmp_path):
    """The URL of an empty database, or None for an in-memory history."""
    return create_location(request, tmp_path)
