"""Erasure of subjects from histories, models and files."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from perishable import DatabaseError, Freshness, InputError
from perishable.facts.values import hash_name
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

NAME, WORDS = "Mira Kessandru", ["rare diagnosis", "ward nine", "stage seven"]
SUBJECT_FACTS = [
    {
        "subject": NAME,
        "predicate": predicate,
        "context": WORDS[1],
        "value": value,
        "time": f"2026-0{month}-01",
    }
    for predicate in (WORDS[0], "price")
    for month, value in enumerate([WORDS[2], WORDS[2], 1, WORDS[2], 2, 2, 3], 1)
]


def find_residue(*paths):
    """Return the erased strings that `paths` contain as UTF-8, as UTF-32 or as ids."""
    content = b"".join(path.read_bytes() for path in paths)
    return {
        word
        for word in (NAME, *WORDS)
        for form in (word.encode(), word.encode("utf-32-le"), np.int64(hash_name(word.lower())).tobytes())
        if form in content
    }


def fit_freshness(database=None):
    return Freshness.fit(
        [*make_catalogue().to_dict("records"), *SUBJECT_FACTS], database=database, clock=get_now
    )


def test_file_saved_after_erasure_has_no_residue(optional_database, tmp_path):
    freshness, path = fit_freshness(optional_database), tmp_path / "model.npz"
    freshness.save(path)
    assert NAME in find_residue(path)
    assert freshness.erase(NAME) == len(SUBJECT_FACTS)
    freshness.save(path)
    assert not find_residue(path)
    assert len(read_records(Freshness.load(path, database=optional_database))) == len(make_catalogue())


def test_erase_saved_leaves_no_residue(optional_database, tmp_path):
    freshness, path = fit_freshness(optional_database), tmp_path / "model.npz"
    freshness.save(path)
    assert Freshness.erase_saved(path, NAME) == (0 if optional_database else len(SUBJECT_FACTS))
    assert not find_residue(path)
    loaded, other_facts = Freshness.load(path, database=optional_database, clock=get_now), make_catalogue()
    np.testing.assert_allclose(loaded.validity(other_facts), freshness.validity(other_facts))


@pytest.mark.parametrize("retracted_first", [False, True])
def test_sqlite_files_have_no_residue(tmp_path, retracted_first):
    freshness, other_worker = make_freshness(tmp_path / "facts.db"), make_freshness(tmp_path / "facts.db")
    for day, fact in enumerate(SUBJECT_FACTS, 1):
        freshness.observe([fact | {"text": NAME * 50 * day}, make_price(day, f"2026-01-{day:02}")])
    assert len(read_records(other_worker)) == 2 * len(SUBJECT_FACTS)
    if retracted_first:
        freshness.retract(SUBJECT_FACTS)
    assert find_residue(*tmp_path.iterdir()) == {NAME, *WORDS}
    freshness.erase(NAME)
    assert not find_residue(*tmp_path.iterdir())
    assert len(read_records(other_worker)) == len(SUBJECT_FACTS)


def test_erasure_blocked_by_a_reader_raises_and_can_be_retried(tmp_path):
    freshness = make_freshness(tmp_path / "facts.db", database_timeout=0.5)
    freshness.observe([OLD, *SUBJECT_FACTS])
    with closing(sqlite3.connect(tmp_path / "facts.db")) as reader:
        rows = reader.execute("SELECT * FROM perishable_facts")
        with pytest.raises(DatabaseError, match="Erase again"):
            freshness.erase(NAME)
        rows.close()
    freshness.erase(NAME)
    assert not find_residue(*tmp_path.iterdir())


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_postgresql_statistics_sample_no_subject_data(database):
    make_freshness(database).observe(SUBJECT_FACTS)
    sampled = execute_sql(
        database, "ANALYZE", "SELECT attname FROM pg_stats WHERE tablename = 'perishable_facts'"
    )
    assert {name for (name,) in sampled} == {"concept", "fingerprint"}


def test_erasure_is_limited_to_its_scope(optional_database):
    freshness = make_freshness(optional_database, scope="tenant", keys={"subject": "product"})
    freshness.observe([fact | {"tenant": tenant} for fact in (OLD, NEW) for tenant in (1, 2)])
    assert freshness.erase(" Vela ", tenant="1") == 2
    assert [get_status(freshness, OLD | {"tenant": tenant}) for tenant in (1, 2)] == ["current", "superseded"]
    for scope in ({}, {"tenant": 2, "region": "north"}):
        with pytest.raises(InputError, match=r"erase\(subject, tenant=...\)"):
            freshness.erase("Vela", **scope)


def test_erase_accepts_a_list_of_subjects(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe([make_price(1, "2026", subject) for subject in ("a", "B", 7, "c")])
    assert freshness.erase(["a", "7", "nobody"]) == 2
    assert freshness.erase([]) == 0
    assert {fact["subject"] for fact in read_records(freshness)} == {"B", "c"}


def test_revision_is_erased_by_its_document_or_its_subject(optional_database):
    freshness = make_freshness(optional_database, document="page")
    freshness.observe(
        [{"page": page, "subject": page.upper(), "text": "x", "time": "2026"} for page in "abc"]
    )
    assert (freshness.erase("a"), freshness.erase("B")) == (1, 1)
    assert [fact["page"] for fact in read_records(freshness)] == ["c"]


def test_erasure_covers_every_spelling_of_the_subject(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe([OLD | {"subject": "O'Neil"}, NEW | {"subject": "o\u2019neil"}, NEW])
    assert freshness.erase("O'NEIL") == 2


@pytest.mark.parametrize("subject", [None, " ", ["Vela", ""]])
def test_empty_subject_is_rejected(subject):
    with pytest.raises(InputError, match="empty"):
        make_freshness().erase(subject)
