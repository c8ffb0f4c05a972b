"""Fitting from a store, from documents or nodes, and observing during indexing."""

import asyncio
import pickle

import pytest
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.ingestion import IngestionCache, IngestionPipeline

from perishable import Freshness, InputError, PerishableWarning, SetupError
from support.stores import (
    FRAMEWORKS,
    NOW,
    STORES,
    Item,
    format_past_time,
    make_distractors,
    make_fact,
    make_freshness,
)

OBSERVATIONS = [
    make_fact(f"s{subject}", f"v{step // 2}", 300 - 30 * step - subject, 0.5)
    for subject in range(4)
    for step in range(8)
]
UNDATED = Item("undated", 0.5, {"subject": "s0", "predicate": "price", "value": "v9"})
MIXED = [*OBSERVATIONS, *make_distractors(3), UNDATED, Item("bare", 0.5, {"page": 1})]


def list_observations(fitted):
    return sorted(
        (item["subject"], item["value"], item["time"]) for item in fitted.history.read_all().to_records()
    )


def to_observations(items):
    return sorted(tuple(item.metadata[key] for key in ("subject", "value", "time")) for item in items)


@pytest.fixture(scope="module")
def expected_half_life():
    return Freshness.fit([item.metadata for item in OBSERVATIONS]).summary().half_life_days["price"]


@pytest.mark.parametrize("name", STORES)
def test_fit_on_a_store_equals_fit_on_its_dated_facts(make_app, monkeypatch, expected_half_life, name):
    app = make_app(name, MIXED)
    if app.engine in ("qdrant", "chroma"):
        monkeypatch.setattr(f"perishable.retrieval.backends.{app.engine}.PAGE_SIZE", 10)
    if name != "llamaindex faiss":  # which cannot delete
        app.delete_items(app.add_items([make_fact("deleted", "v0", 5, 0.5)]))
    fitted = app.package.fit_freshness(app.source, clock=lambda: NOW)
    assert list_observations(fitted) == to_observations(OBSERVATIONS)
    assert fitted.summary().half_life_days["price"] == pytest.approx(expected_half_life)


@pytest.mark.parametrize("framework", FRAMEWORKS.values())
def test_fits_from_documents_under_the_users_keys(framework):
    items = [
        Item(item.text, 0, {**item.metadata, "seen": item.metadata["time"], "time": "x"})
        for item in OBSERVATIONS
    ]
    fit = framework.package.fit_freshness
    assert list_observations(
        fit(iter(framework.convert_items(items)), keys={"time": "seen"})
    ) == to_observations(OBSERVATIONS)
    with pytest.raises(InputError, match=r"None of the 3 items.*'predicate', 'time'"):
        fit(framework.convert_items(make_distractors(3)))
    with pytest.raises(InputError, match=r"Freshness\.fit"):
        fit("history.csv")


def test_store_without_text_raises_with_a_hint(make_app):
    app = make_app("llamaindex memory", OBSERVATIONS)
    with pytest.raises(InputError, match="Pass the index"):
        app.package.fit_freshness(app.store)


def run_observer(framework, observer, items):
    inputs = framework.convert_items(items)
    before = [item.model_dump() for item in inputs]
    passed = getattr(observer, "transform_documents", observer)(inputs)
    assert [item.model_dump() for item in passed] == before


@pytest.mark.parametrize("framework", FRAMEWORKS.values())
def test_observer_records_facts_without_modifying_items(framework):
    observer = framework.package.FreshnessObserver(freshness=make_freshness(scope="tenant"))
    for batch in ([], make_distractors(2), [UNDATED], MIXED, MIXED):
        run_observer(framework, observer, batch)
    with pytest.warns(PerishableWarning, match="time='soon'"):
        run_observer(framework, observer, [make_fact("s0", "v9", 0, 0.5, time="soon")])
    assert list_observations(observer.freshness) == to_observations(OBSERVATIONS)
    assert observer.freshness.assess([OBSERVATIONS[0].metadata | {"tenant": None}])[0].status == "superseded"


@pytest.mark.parametrize("name", ["langchain memory", "llamaindex memory"])
def test_an_observed_text_confirms_its_own_hit(make_app, name):
    concept = {"subject": "Vela", "predicate": "price"}
    app = make_app(name, [Item("It costs ten.", 0.9, concept | {"time": format_past_time(900)})])
    observer = app.package.FreshnessObserver(freshness=make_freshness())
    run_observer(app, observer, [Item("It costs ten.", 0.9, concept | {"time": format_past_time(2)})])
    assert app.retrieve(app.make_retriever(freshness=observer.freshness))[0].age_days == 2


def test_a_pipelines_cache_neither_skips_the_observer_nor_returns_old_nodes():
    framework, cache = FRAMEWORKS["llamaindex"], IngestionCache()
    for size in (2, 3):
        observer = framework.package.FreshnessObserver(freshness=make_freshness())
        pipeline = IngestionPipeline(transformations=[MockEmbedding(size), observer], cache=cache)
        nodes = (
            asyncio.run(pipeline.arun(nodes=framework.convert_items(OBSERVATIONS)))
            if size == 2
            else pipeline.run(nodes=framework.convert_items(OBSERVATIONS))
        )
        assert list_observations(observer.freshness) == to_observations(OBSERVATIONS)
        assert len(nodes[0].embedding) == size


def test_observer_cannot_be_pickled():
    with pytest.raises(SetupError, match="num_workers"):
        pickle.dumps(FRAMEWORKS["llamaindex"].package.FreshnessObserver(freshness=make_freshness()))
