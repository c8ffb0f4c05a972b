import pytest
from langgraph.store.memory import InMemoryStore

from perishable import InputError, SetupError
from perishable_langchain import MemoryRetriever, guard
from support.langchain_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    BagOfWords,
    make_freshness,
    make_text_chain,
)


@pytest.fixture
def store():
    store = InMemoryStore(index={"embed": BagOfWords(), "dims": 256, "fields": ["text"]})
    for key, fact in enumerate([OLD_PRICE] * 60 + [NEW_PRICE, JON]):
        store.put(("users", "a"), str(key), fact)
    store.put(("users", "b"), "0", MIRA)
    return store


def test_memories_are_ranked_and_guarded(invoke, store):
    retriever = MemoryRetriever(store=store, namespace=("users", "a"), freshness=make_freshness())
    chain = guard(make_text_chain(retriever))
    assert invoke(chain, PRICE) == "Surely it is 12 euros."
    assert invoke(chain, PRICE, as_of="2024-02-01") == "Surely it is 10 euros."
    assert invoke(chain, ON_CALL).startswith(ABSTENTION)
    assert invoke(retriever, ON_CALL, namespace=("users", "b"))[0].page_content == MIRA["text"]


def test_namespaces_do_not_supersede_each_other(store):
    with pytest.raises(SetupError, match="scope='namespace'"):
        MemoryRetriever(store=store, namespace=("users",), freshness=make_freshness()).invoke(ON_CALL)
    scoped = MemoryRetriever(
        store=store, namespace=("users",), freshness=make_freshness(scope="namespace"), k=2
    )
    assert {hit.metadata["freshness"]["status"] for hit in scoped.invoke(ON_CALL)} == {"current", "stale"}


def test_store_timestamps_are_used_only_if_configured():
    store = InMemoryStore()
    store.put(("notes",), "0", {key: value for key, value in JON.items() if key != "time"})
    with pytest.raises(InputError, match="date"):
        MemoryRetriever(store=store, namespace=("notes",), freshness=make_freshness()).invoke(ON_CALL)
    created = store.get(("notes",), "0").created_at
    freshness = make_freshness(keys={"time": "created_at"}, clock=lambda: created)
    (hit,) = MemoryRetriever(store=store, namespace=("notes",), freshness=freshness).invoke(ON_CALL)
    assert hit.metadata["freshness"]["status"] == "current"


def test_versions_are_looked_up_by_filter(invoke, store):
    retriever = MemoryRetriever(
        store=store, namespace=("users", "a"), freshness=make_freshness(), k=1, max_fetch=70
    )
    store.put(
        ("users", "a"),
        "raised",
        NEW_PRICE | {"text": "Tariff raised.", "value": "14 euros", "time": "2026-08-30"},
    )
    for key in range(100):
        store.put(
            ("users", "a"),
            f"other {key}",
            OLD_PRICE | {"subject": f"Plan {key}", "text": OLD_PRICE["text"] + " Or not."},
        )
    assert invoke(retriever, PRICE)[0].page_content == "Tariff raised."
