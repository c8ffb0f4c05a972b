"""Database URLs, schema versions, and models saved with a database."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sqlalchemy import create_engine, make_url

from perishable import DatabaseError, Freshness, InputError, SetupError
from support.histories import (
    NEW,
    OLD,
    execute_sql,
    get_now,
    get_status,
    make_catalogue,
    make_freshness,
    make_price,
    read_records,
)


def test_relative_path_is_sqlite_and_survives_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "50% of #1?.db"
    freshness = make_freshness(name)
    monkeypatch.chdir("/")
    freshness.observe(NEW)
    assert get_status(make_freshness(tmp_path / name), OLD) == "superseded"


def test_engine_and_url_objects_are_accepted(database):
    make_freshness(create_engine(database)).observe(NEW)
    assert get_status(make_freshness(make_url(database)), OLD) == "superseded"


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+asyncpg", "postgresql+psycopg2"])
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_postgresql_url_schemes_are_accepted(database, scheme):
    if scheme.endswith("psycopg2"):
        pytest.importorskip("psycopg2")
    freshness = make_freshness(database.replace("postgresql+psycopg", scheme))
    freshness.observe(NEW)
    assert get_status(freshness, OLD) == "superseded"
    assert len(read_records(make_freshness(database))) == 1


@pytest.mark.parametrize("location", ["", ":memory:", "sqlite://", "sqlite://facts.db", "sqlite:facts.db", 7])
def test_location_without_a_file_is_rejected(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        make_freshness(location)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5", None])
def test_invalid_timeout_is_rejected(tmp_path, timeout):
    with pytest.raises(InputError, match="database_timeout"):
        make_freshness(tmp_path / "facts.db", database_timeout=timeout)


def test_non_database_file_is_not_modified(tmp_path):
    make_catalogue().to_csv(path := tmp_path / "history.csv")
    before = path.read_bytes()
    with pytest.raises(DatabaseError, match=r"history\.csv: file is not a database"):
        make_freshness(path)
    assert path.read_bytes() == before


def test_missing_directory_is_named_in_the_error(tmp_path):
    with pytest.raises(DatabaseError, match=r"nowhere.facts\.db"):
        make_freshness(tmp_path / "nowhere" / "facts.db")


def test_other_tables_may_share_the_database(database):
    execute_sql(database, "CREATE TABLE facts (id INTEGER)", "INSERT INTO facts VALUES (1)")
    make_freshness(database).observe(OLD)
    assert execute_sql(database, "SELECT * FROM facts") == [(1,)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE perishable_layout SET version = 3", "format 3, newer than 2"),
        ("DROP TABLE perishable_layout", "not part of a complete perishable history"),
        ("DROP TABLE perishable_facts", "not part of a complete perishable history"),
        ("ALTER TABLE perishable_layout RENAME COLUMN version TO colour", "not part of a complete"),
    ],
)
def test_newer_or_foreign_schema_is_rejected(database, statement, message):
    make_freshness(database)
    execute_sql(database, statement)
    with pytest.raises(InputError, match=message):
        make_freshness(database)


def test_different_identity_settings_are_rejected(database):
    make_freshness(database)
    for parameter in ("scope", "levels", "document"):
        with pytest.raises(InputError, match=f"was created with {parameter}="):
            make_freshness(database, **{parameter: "tenant"})


def test_query_uses_the_index_after_a_bulk_load(database):
    make_freshness(database).observe(make_catalogue(subject_count=1000, observation_count=10))
    explain = "EXPLAIN QUERY PLAN" if database.startswith("sqlite") else "EXPLAIN"
    concepts = ", ".join(map(str, range(20)))
    plan = execute_sql(
        database, f"{explain} SELECT record FROM perishable_facts WHERE concept IN ({concepts})"
    )
    assert "index" in str(plan).lower()


def test_workers_load_a_model_and_share_the_database(database, tmp_path):
    make_freshness(database).observe(make_catalogue())
    fitted, in_memory = Freshness.fit(database=database), Freshness.fit(make_catalogue(), clock=get_now)
    pd.testing.assert_frame_equal(fitted.summary(), in_memory.summary())

    fitted.save(path := tmp_path / "model.npz")
    for secret in ("item 1", make_url(database).database, make_url(database).password or "sqlite"):
        assert secret.encode() not in path.read_bytes()
    worker = Freshness.load(path, database=database, clock=get_now)
    np.testing.assert_allclose(worker.validity(make_catalogue()), in_memory.validity(make_catalogue()))
    fitted.observe(NEW)
    assert get_status(worker, OLD) == "superseded"


def test_model_without_its_database_is_rejected(database, tmp_path):
    make_freshness(tmp_path / "real.db").save(path := tmp_path / "model.npz")
    with pytest.raises(SetupError, match="database="):
        Freshness.load(path)
    with pytest.raises(InputError, match="There is no history"):
        Freshness.load(path, database=database)
    assert not (tmp_path / "facts.db").exists()


def test_saved_history_moves_into_an_empty_database_only(database, tmp_path):
    freshness = make_freshness()
    freshness.observe([OLD, NEW])
    freshness.save(path := tmp_path / "all.npz")
    assert Freshness.load(path, database=database).retract(NEW) == 1
    with pytest.raises(SetupError, match="and so does the database"):
        Freshness.load(path, database=database)
    assert get_status(make_freshness(database), OLD) == "current"


def test_oversized_fact_rejects_its_batch(database):
    freshness = make_freshness(database)
    for text in ("x" * 2**24, "é" * 2**19):
        with pytest.raises(InputError, match=r"'Vela' is longer than the 1,048,576 bytes"):
            freshness.observe([OLD, NEW | {"text": text}])
    assert freshness.history.is_empty()
    freshness.observe([make_price(value, "2026", text="x" * (2**20 - 100)) for value in range(10)])
    assert len(read_records(freshness)) == 10


def test_sqlalchemy_is_needed_only_for_a_database():
    program = "import sys; sys.modules['sqlalchemy'] = None; from perishable import Freshness as F; F(); "
    process = subprocess.run(
        [sys.executable, "-c", f"{program}F(database='x')"], capture_output=True, text=True
    )
    assert "pip install '.[database]'" in process.stderr
