"""Behaviour that the in-memory and database histories share."""

import copy
import pickle
import random

import numpy as np
import pandas as pd
import pytest

from perishable import EventGraph, Freshness, InputError, PerishableWarning, SetupError
from support.histories import (
    NEW,
    OLD,
    get_now,
    get_status,
    make_catalogue,
    make_freshness,
    make_price,
    read_records,
)


def test_later_value_supersedes_in_either_order(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe(NEW)
    freshness.observe(OLD)
    assert (get_status(freshness, OLD), get_status(freshness, NEW)) == ("superseded", "current")


def test_duplicate_observation_is_ignored(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe([OLD, NEW, OLD])
    before = read_records(freshness)
    freshness.observe([NEW | {"source": "a copy"}, make_price("10.0", "2026-06-01T02:00+02:00")])
    assert len(before) == 2
    assert read_records(freshness) == before


def test_query_reads_only_its_concepts(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe(make_catalogue())
    concepts = np.unique(freshness.history.read_all().get_ids("concept"))[:3]
    observations = freshness.history.get_observations(concepts)
    assert (len(observations), set(observations.get_ids("concept"))) == (36, set(concepts))


@pytest.mark.parametrize(
    "text",
    [
        "a\0b",
        "lone \ud800",
        "\ud83d\ude00",
        "'); DROP TABLE perishable_facts; --",
        '%s :ids ? {"x",\\x00} ]\n[',
        "東京 😀",
    ],
    ids=ascii,
)
def test_special_characters_round_trip(optional_database, text):
    freshness = make_freshness(optional_database, scope="o'key")
    fact = dict.fromkeys(["subject", "predicate", "value", "text", "source", "context", "o'key"], text)
    fact["time"] = "2026-06-01T00:00:00+00:00"
    freshness.observe(fact)
    assert read_records(freshness) == [fact]
    assert freshness.erase(text, **{"o'key": text}) == 1


def test_database_matches_memory_history(database):
    choose = random.Random(0).choice
    options = {"scope": "tenant", "document": "page", "levels": ["region", "context"]}
    memory, stored = make_freshness(**options), make_freshness(database, **options)
    choices = {
        "subject": ["Vela", "vela", 2**70],
        "predicate": ["price", "Price", "city", None],
        "value": [1, 2.5, "Tarn", None],
        "time": ["2024", "2025-03", "1950-01-01", "2026-08-25T10:00:00.123456", "2026-08-26"],
        "until": [None, None, "2026-07"],
        "reliability": [None, 0.2, 0.9],
        "text": ["one wording", "another"],
        "tenant": ["a", None],
        "page": ["home", "faq"],
        "region": [None, "north"],
        "verified_at": [None, None, "2026-08-30"],
        "deleted": [None, None, None, False, True],
    }
    observed, removed_count = [], 0
    for step in range(24):
        facts = [{key: choose(values) for key, values in choices.items()} for _ in range(choose([1, 3, 30]))]
        observed += facts
        retraction, subject, counts = choose(observed), choose([*choices["subject"], "faq"]), set()
        for freshness in (memory, stored):
            freshness.observe(facts)
            counts.add(
                (freshness.retract(retraction), freshness.erase(subject, tenant="a") if step % 9 else 0)
            )
        assert len(counts) == 1
        removed_count += sum(counts.pop())
        np.testing.assert_array_equal(stored.validity(facts), memory.validity(facts))
    assert removed_count > 24
    assert read_records(stored) == read_records(memory)
    pd.testing.assert_frame_equal(stored.stale(), memory.stale())


def test_retraction_restores_the_superseded_fact(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe(OLD)
    before = freshness.validity(OLD)
    freshness.observe([NEW | {"reliability": 0.9, "source": "feed"}, make_price(12, "2026-08-25", "Orvik")])
    assert get_status(freshness, OLD) == "superseded"
    assert freshness.retract(NEW) == 1
    assert freshness.validity(OLD) == before
    assert freshness.retract(NEW) == 0
    assert len(read_records(freshness)) == 2


def test_retraction_deletes_only_matching_rows(optional_database):
    freshness = make_freshness(optional_database)
    expiring = OLD | {"until": "2026-07-01"}
    freshness.observe([OLD, expiring])
    assert (
        freshness.retract(
            [make_price(11, "2026-06-01"), make_price(10, "2026-06-02"), make_price(10, "2026-06")]
        )
        == 0
    )
    assert freshness.retract([]) == 0
    assert get_status(freshness, OLD) == "expired"
    assert freshness.retract(expiring) == 1
    assert len(read_records(freshness)) == 1
    assert get_status(freshness, OLD) == "current"


def test_retraction_deletes_duplicates_in_all_runs(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe([*make_catalogue().to_dict("records"), OLD, NEW])
    freshness.observe(NEW)
    assert freshness.retract([NEW, NEW]) == 1
    assert get_status(freshness, OLD) == "current"


def test_retraction_requires_a_value():
    with pytest.raises(InputError, match="subject, predicate, time, and value"):
        make_freshness().retract({"subject": "Vela", "predicate": "price", "time": "2026-06-01"})


@pytest.mark.parametrize(
    ("old_reliability", "new_reliability", "expected"),
    [(1, 0.3, "current"), (1, 0.49, "current"), (1, 0.5, "superseded"), (0.6, 0.3, "superseded")],
)
def test_much_less_reliable_source_does_not_supersede(
    optional_database, old_reliability, new_reliability, expected
):
    freshness = make_freshness(optional_database)
    freshness.observe([OLD | {"reliability": old_reliability}, NEW | {"reliability": new_reliability}])
    assert get_status(freshness, OLD | {"reliability": old_reliability}) == expected


def test_much_less_reliable_source_neither_confirms_nor_hides_a_change():
    freshness = make_freshness()
    before = freshness.validity(OLD)
    freshness.observe([OLD, make_price(10, "2026-08-30", reliability=0.2)])
    assert freshness.validity(OLD) == before
    freshness.observe(NEW)
    assert get_status(freshness, OLD) == "superseded"


@pytest.mark.parametrize("event", [{"verified_at": "2026-08-30T00:00:00+00:00"}, {"deleted": True}])
def test_verification_and_deletion_are_stored_as_distinct_observations(optional_database, event, tmp_path):
    freshness, fact = make_freshness(optional_database), make_price(10, "2026-06-01T00:00:00+00:00")
    freshness.observe([fact, fact | event, fact | event])
    freshness.save(tmp_path / "model.npz")
    loaded = Freshness.load(tmp_path / "model.npz", database=optional_database)
    assert read_records(loaded) == [fact, fact | event]
    assert loaded.retract(fact | event) == 1
    assert read_records(loaded) == [fact]


def test_deletion_without_a_value_supersedes_until_it_is_retracted(optional_database):
    freshness, deletion = make_freshness(optional_database), make_price(None, "2026-08-01", deleted="yes")
    freshness.observe(deletion)
    assert freshness.validity(OLD) == 0
    assert freshness.retract(deletion) == 1
    assert get_status(freshness, OLD) == "current"


@pytest.mark.parametrize("event", [{"verified_at": "2026-08-30"}, {"deleted": True}])
def test_document_event_has_one_concept_with_or_without_the_document_option(event):
    histories = [make_freshness(document=document) for document in (None, "source")]
    for freshness in histories:
        freshness.observe({"source": "Terms.md", "time": "2026-08-01"} | event)
    [[first], [second]] = (freshness.history.get_concept_ids() for freshness in histories)
    assert first == second
    assert [freshness.erase("Terms.md") for freshness in histories] == [1, 1]


@pytest.mark.parametrize("row", [make_price(None, "2026"), make_price(1, "2026", None), {"time": "2026"}])
def test_skipped_rows_are_counted_and_located(row):
    freshness = make_freshness()
    with pytest.warns(PerishableWarning, match="Skipped 2 of 3 rows .* the first is fact 3"):
        freshness.observe([{}, OLD, row, row])
    assert len(read_records(freshness)) == 1


@pytest.mark.parametrize("key", ["tenant", "tenant_id", "userId", "org_id"])
def test_two_tenants_without_a_scope_are_rejected(optional_database, key):
    freshness = make_freshness(optional_database)
    first, second = OLD | {key: "a"}, NEW | {key: "b"}
    with pytest.raises(InputError, match=rf"scope=\['{key}'\]") as raised:
        freshness.assess([first, second])
    assert raised.value.parameter == "scope"
    freshness.observe(first)
    for method in (freshness.observe, freshness.assess):
        with pytest.raises(InputError, match="scope is not set"):
            method(second)
    assert len(read_records(freshness)) == 1


def test_tenant_key_that_does_not_conflict_needs_no_scope(optional_database):
    freshness = make_freshness(optional_database)
    freshness.observe([NEW, make_price(1, "2026", "Orvik", tenant="b")])
    assert get_status(freshness, OLD | {"tenant": "a"}) == "superseded"


@pytest.mark.parametrize(("scope", "expected"), [((), "superseded"), ("user_id", "current")])
def test_explicit_scope_resolves_a_tenant_conflict_and_is_saved(scope, expected, tmp_path):
    make_freshness(scope=scope).save(tmp_path / "model.npz")
    freshness = Freshness.load(tmp_path / "model.npz", clock=get_now)
    assert get_status(freshness, [OLD | {"user_id": 1}, NEW | {"user_id": 2}]) == expected


@pytest.mark.parametrize("copy_object", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy])
def test_in_memory_objects_are_copied_after_use(copy_object):
    catalogue = make_catalogue()
    freshness, graph = Freshness.fit(catalogue, clock=get_now), EventGraph([OLD])
    validity = freshness.validity(catalogue)
    freshness_copy, graph_copy = copy_object((freshness, graph))
    np.testing.assert_array_equal(freshness_copy.validity(catalogue), validity)
    freshness_copy.observe(NEW)
    graph_copy.add(NEW | {"subject": "VELA"})
    assert get_status(freshness_copy, OLD) == "superseded" != get_status(freshness, OLD)
    assert (graph.entities, graph_copy.entities) == (["Vela", "10"], ["Vela", "10", "12"])


def test_database_is_shared_by_a_deep_copy_and_cannot_be_pickled(database):
    freshness = make_freshness(database)
    copy.deepcopy(freshness).observe(NEW)
    assert get_status(freshness, OLD) == "superseded"
    with pytest.raises(SetupError, match="Load it in each process"):
        pickle.dumps(freshness)
