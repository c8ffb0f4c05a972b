"""Files and databases in format 1 open with the contents and results that their writer recorded."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import IntegrityError

from perishable import EventGraph, Freshness
from perishable.temporal import Projection
from support.histories import execute_sql
from support.postgres import create_database, postgres_url  # noqa: F401 (a fixture)

DIRECTORY = Path(__file__).parent / "format1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
HISTORY = EXPECTED["model"]["history"]
POSTGRESQL_TABLES = {
    "perishable_layout": "version integer NOT NULL, keys text NOT NULL",
    "perishable_facts": "concept bigint, fingerprint bigint, subject bigint NOT NULL, "
    "named_subject bigint NOT NULL, numbers bytea NOT NULL, cells bytea NOT NULL, "
    "PRIMARY KEY (concept, fingerprint)",
}


def get_now():
    return datetime(2026, 9, 1, 9, tzinfo=UTC)


def copy_to_postgresql(sqlite_path, url):
    """Format 1 stores the same rows in both databases."""
    engine = create_engine(url, poolclass=NullPool)
    with closing(sqlite3.connect(sqlite_path)) as source, engine.begin() as target:
        source.row_factory = sqlite3.Row
        for table, columns in POSTGRESQL_TABLES.items():
            rows = list(map(dict, source.execute(f"SELECT * FROM {table}")))
            target.execute(text(f"CREATE TABLE {table} ({columns})"))
            target.execute(text(f"INSERT INTO {table} VALUES (:{', :'.join(rows[0])})"), rows)
    return url


@pytest.fixture(params=["file", "sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "file":
        return None
    path = shutil.copyfile(DIRECTORY / "facts.db", tmp_path / "facts.db")
    if request.param == "sqlite":
        return path
    return copy_to_postgresql(path, create_database(request.getfixturevalue("postgres_url")))


def load_fixture(database):
    name = "database_model.npz" if database else "model.npz"
    return Freshness.load(DIRECTORY / name, database=database, clock=get_now)


def assert_results_are_unchanged(freshness):
    expected, evidence = EXPECTED["model"], freshness.assess(HISTORY)
    assert [item.status for item in evidence] == expected["statuses"]
    assert [item.validity for item in evidence] == pytest.approx(expected["validities"])
    assert [item.forecast for item in evidence] == pytest.approx(expected["forecasts"])
    assert freshness.summary().half_life_days["price"] == pytest.approx(expected["half_life_days"])


def sort_records(records):
    return sorted(json.dumps(record, sort_keys=True) for record in records)


def test_every_observation_is_kept(database):
    records = load_fixture(database).history.read_all().to_records()
    assert sort_records(records) == sort_records(EXPECTED["model"]["records"])


def test_results_are_unchanged_on_first_and_later_loads(database, tmp_path):
    assert_results_are_unchanged(load_fixture(database))
    freshness = load_fixture(database)
    assert_results_are_unchanged(freshness)
    freshness.save(tmp_path / "saved.npz")
    assert_results_are_unchanged(Freshness.load(tmp_path / "saved.npz", database=database, clock=get_now))


def test_stored_observations_are_deduplicated_retracted_and_erased(database):
    freshness = load_fixture(database)
    freshness.observe(HISTORY)
    assert len(freshness.history.read_all()) == len(HISTORY)
    assert freshness.retract(HISTORY[0]) == 1
    subjects = ["O\u2019Neil", "Terms.md", "Mira"]
    assert [freshness.erase(subject, tenant="acme") for subject in subjects] == [16, 2, 1]


def test_stored_subjects_match_their_typographic_variants(database):
    freshness, fact = load_fixture(database), HISTORY[31]
    assert fact["subject"] == "O\u2019Neil"
    assert freshness.validity(fact | {"subject": "o'neil"}) == pytest.approx(
        EXPECTED["model"]["validities"][31]
    )


def test_erase_saved_keeps_the_other_subjects_results(database, tmp_path):
    path = shutil.copyfile(
        DIRECTORY / ("database_model.npz" if database else "model.npz"), tmp_path / "model.npz"
    )
    Freshness.erase_saved(path, "Vela", tenant="acme")
    validities = Freshness.load(path, database=database, clock=get_now).validity(HISTORY[15:128])
    assert validities[0] != pytest.approx(EXPECTED["model"]["validities"][15])
    assert validities[1:] == pytest.approx(EXPECTED["model"]["validities"][16:128])


@pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
def test_interrupted_migration_leaves_format_1_intact(database, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("perishable.history.sql.history.recompute_ids", Mock(side_effect=MemoryError))
        load_fixture(database)
    assert_results_are_unchanged(load_fixture(database))


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_migrated_table_rejects_a_format_1_writer(database):
    load_fixture(database)
    with pytest.raises(IntegrityError):
        execute_sql(database, "INSERT INTO perishable_facts VALUES (1, 1, 1, 1, 'record', '[]')")


def test_rates_learned_from_text_still_apply():
    pytest.importorskip("huggingface_hub")
    [evidence] = Freshness.load(DIRECTORY / "text_model.npz", clock=get_now).assess(EXPECTED["text"]["note"])
    assert evidence.basis == "learned"
    assert evidence.validity == pytest.approx(EXPECTED["text"]["validity"], abs=0.05)


def test_graph_scores_are_unchanged():
    graph, expected = EventGraph.load(DIRECTORY / "graph.npz"), EXPECTED["graph"]
    assert (graph.entities, len(graph.rules())) == (expected["entities"], expected["rule_count"])
    np.testing.assert_allclose(graph.scores(expected["queries"]), expected["scores"], rtol=1e-4)


def test_projection_is_unchanged():
    projected = Projection.load(DIRECTORY / "projection.npz")(np.full(4, 0.5 + 0.5j))
    np.testing.assert_allclose(projected.view(float), EXPECTED["projection"]["projected"])
