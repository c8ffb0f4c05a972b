"""Stores of unknown type, subclasses of known stores, and stores that reject requests."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore, VectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.indices.vector_store import VectorIndexRetriever
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from perishable import Shadow
from perishable.retrieval.stores import MAX_CACHED_EMBEDDINGS, SearchCache, Store
from support.stores import (
    DIMENSIONS,
    FRAMEWORKS,
    QUESTION,
    TableEmbedding,
    format_past_time,
    get_values,
    make_distractors,
    make_fact,
    make_freshness,
)

OLD, NEW = make_fact("Vela", "10", 900, 0.9, tenant="a"), make_fact("Vela", "12", 7, -0.6, tenant="a")
OTHER_TENANT = make_fact("Vela", "99", 1, 0.95, tenant="b")
ITEMS = [OLD, NEW, *make_distractors(30, tenant="a")]
SMALL_LIMITS = {"k": 2, "fetch_k": 5, "max_fetch": 10}

pytestmark = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


class UnscoredStore(VectorStore):
    """A minimal LangChain store: no scores, no async methods, and it ignores `filter`."""

    def __init__(self, app, max_hits=1000):
        self.embedder, self.entries, self.max_hits = app.table, app.store.store, max_hits

    @property
    def embeddings(self):
        return self.embedder

    def search_entries(self, query, k, metadata=None):
        if k > self.max_hits:
            raise RuntimeError("postgresql://me:secret@db allows fewer hits")
        store = InMemoryVectorStore(self.embedder)
        store.store = self.entries
        return store.similarity_search_with_score(
            query, k, filter=lambda document: (metadata or {}).items() <= document.metadata.items()
        )

    def similarity_search(self, query, k=4, **kwargs):
        return [document for document, _ in self.search_entries(query, k)]

    @classmethod
    def from_texts(cls, *args, **kwargs):
        raise NotImplementedError


class FilteringStore(UnscoredStore):
    """Returns distances, and takes `filter={key: value}` or its own `where`, but not both."""

    def similarity_search_with_score(self, query, k=4, filter=None, where=None):
        return [
            (document, 10 - 10 * cosine)
            for document, cosine in self.search_entries(query, k, filter or where)
        ]

    def similarity_search(self, query, k=4, **kwargs):
        return [document for document, _ in self.similarity_search_with_score(query, k, **kwargs)]


class RelaxedOrderStore(FilteringStore):
    """Like pgvector with `hnsw.iterative_scan=relaxed_order`: distances are slightly out of order."""

    def similarity_search_with_score(self, query, k=4, **kwargs):
        results = super().similarity_search_with_score(query, k, **kwargs)
        results[3:5] = results[3:5][::-1]
        return results


class UnknownLlamaIndexStore(BasePydanticVectorStore):
    stores_text: bool = True
    inner: object
    max_hits: int = 1000

    def query(self, query, **kwargs):
        if query.similarity_top_k > self.max_hits:
            raise RuntimeError("postgresql://me:secret@db allows fewer hits")
        return self.inner.query(query, **kwargs)

    def add(self, *args, **kwargs):
        raise NotImplementedError

    client = delete = add


def make_unknown_source(make_app, framework, items, max_hits=1000):
    """Return an app, and the `FreshRetriever` argument for a store of unknown type that supports filters."""
    if framework == "langchain":
        app = make_app("langchain memory", items)
        return app, {"vectorstore": FilteringStore(app, max_hits)}
    app = make_app("llamaindex chroma", items)
    store = UnknownLlamaIndexStore(inner=app.store, max_hits=max_hits)
    return app, {"index": VectorStoreIndex.from_vector_store(store, TableEmbedding(table=app.table))}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_unknown_store_with_the_usual_filter_gets_version_lookups(make_app, framework, is_async):
    app, source = make_unknown_source(make_app, framework, [*ITEMS, OTHER_TENANT])
    tenant_filter = {"filter": {"tenant": "a"}} if framework == "langchain" else app.make_filter("a")
    hits = app.retrieve(app.make_retriever(**source, **SMALL_LIMITS, search_kwargs=tenant_filter), is_async)
    assert (get_values(hits), hits[0].capped, app.table.queries) == (
        ["12", "distractor 0"],
        False,
        [QUESTION],
    )


def test_lookup_never_replaces_a_filter_passed_under_another_name(make_app, is_async):
    app, source = make_unknown_source(make_app, "langchain", [*ITEMS, OTHER_TENANT])
    retriever = app.make_retriever(**source, k=1, fetch_k=5, search_kwargs={"where": {"tenant": "a"}})
    assert get_values(app.retrieve(retriever, is_async)) == ["12"]


def test_store_that_ignores_filters_is_expanded_and_capped(make_app, is_async):
    app = make_app("langchain memory", [OLD, NEW, *make_distractors(400)])
    hits = app.retrieve(app.make_retriever(vectorstore=UnscoredStore(app, 5000), k=2), is_async)
    assert (get_values(hits), hits[0].capped, app.table.queries) == (["12", "distractor 0"], True, [QUESTION])


@pytest.mark.parametrize("copy_count", [0, 30])
def test_store_without_filters_is_searched_by_concept_name_at_max_fetch(make_app, is_async, copy_count):
    old, new = make_fact("Vela", "10", 900, 0.9, direction=0), make_fact("Vela", "12", 7, -0.6, direction=0)
    copies = [make_fact("Vela", "9", 950 + index, -0.7, direction=0) for index in range(copy_count)]
    app = make_app("langchain memory", [old, new, *copies, *make_distractors(60, direction=1)])
    app.table.vectors["vela price"] = np.eye(DIMENSIONS)[1]
    if copy_count:
        app.table.vectors[old.text] = np.eye(DIMENSIONS)[1]
    retriever = app.make_retriever(vectorstore=UnscoredStore(app), k=1, fetch_k=6, max_fetch=20)
    [hit] = app.retrieve(retriever, is_async)
    # With copies, the concept's versions fill the response, so a newer one cannot be ruled out.
    assert (hit.text, hit.capped, hit.metadata["freshness"].get("versions_capped", False)) == (
        new.text,
        True,
        copy_count > 0,
    )


def test_unordered_distances_keep_the_store_order(make_app, is_async):
    app = make_app("langchain memory", make_distractors(30))
    hits = app.retrieve(app.make_retriever(vectorstore=RelaxedOrderStore(app)), is_async)
    assert get_values(hits) == [f"distractor {index}" for index in (0, 1, 2, 4)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("max_hits", [4, 50], ids=["initial search", "expansion"])
def test_rejected_request_returns_capped_hits(make_app, framework, max_hits, is_async):
    stale = make_distractors(60, time=format_past_time(300))  # with `beta`, an unseen hit could beat them
    app, source = make_unknown_source(make_app, framework, [OLD, NEW, *stale], max_hits)
    with warnings.catch_warnings(record=True, action="always") as caught:
        hits = app.retrieve(app.make_retriever(**source, beta=1), is_async)
    assert (get_values(hits), hits[0].capped) == (
        ["12", "distractor 0", "distractor 1", "distractor 2"],
        True,
    )
    messages = str([warning.message for warning in caught])
    assert "The store rejected" in messages and "secret" not in messages
    with pytest.raises(RuntimeError, match="fewer hits"):
        app.retrieve(app.make_retriever(**source, k=max_hits + 1), is_async)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("failure", ["store", "clock", "as_of"])
def test_shadow_mode_returns_the_plain_hits_despite_errors(make_app, framework, failure, is_async):
    app, source = make_unknown_source(make_app, framework, ITEMS, 4 if failure == "store" else 1000)
    freshness, shadow = make_freshness(), Shadow()
    if failure == "clock":
        freshness.clock = lambda: 1 / 0
    retriever = app.make_retriever(**source, k=2, freshness=freshness, shadow=shadow)
    hits = app.retrieve(retriever, is_async, as_of="soon" if failure == "as_of" else None)
    assert get_values(hits) == ["10", "distractor 0"]
    assert "freshness" not in hits[0].metadata
    assert shadow.counts["errors"] == 1


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("engine", ["memory", "faiss", "chroma", "qdrant"])
def test_subclass_keeps_its_override_and_gets_version_lookups(make_app, framework, engine, is_async):
    app = make_app(f"{framework} {engine}", [*ITEMS, OTHER_TENANT])

    class LangChainStore(type(app.store)):
        def similarity_search(self, *args, **kwargs):
            return [
                hit for hit in super().similarity_search(*args, **kwargs) if hit.metadata["tenant"] == "a"
            ]

        async def asimilarity_search(self, *args, **kwargs):
            return self.similarity_search(*args, **kwargs)

    class LlamaIndexRetriever(VectorIndexRetriever):
        def _retrieve(self, query_bundle):
            return [hit for hit in super()._retrieve(query_bundle) if hit.metadata["tenant"] == "a"]

        async def _aretrieve(self, query_bundle):
            return self._retrieve(query_bundle)

    if framework == "langchain":
        app.store.__class__, source = LangChainStore, {}
    else:
        source = {"retriever": LlamaIndexRetriever(app.source)}
    assert get_values(app.retrieve(app.make_retriever(**source, **SMALL_LIMITS), is_async)) == [
        "12",
        "distractor 0",
    ]


@pytest.mark.parametrize("engine", ["memory", "faiss", "chroma", "qdrant"])
def test_llamaindex_store_subclass_gets_version_lookups(make_app, engine, is_async):
    app = make_app(f"llamaindex {engine}", ITEMS)

    class NegatingStore(type(app.store)):
        def query(self, query, **kwargs):
            result = super().query(query, **kwargs)
            result.similarities = [-score for score in result.similarities]
            return result

        async def aquery(self, query, **kwargs):
            return self.query(query, **kwargs)

    app.store.__class__ = NegatingStore
    hits = app.retrieve(app.make_retriever(**SMALL_LIMITS), is_async)
    assert (get_values(hits), hits[0].capped) == (["12", "distractor 0"], False)


def test_embedding_cache_evicts_the_least_recently_used(is_async):
    store = Store(QUESTION, SearchCache())
    store.insert_vector("first", [1.0])
    for number in range(2 * MAX_CACHED_EMBEDDINGS):
        store.insert_vector(str(number), [2.0])
        assert store.get_vector("first") == [1.0]
    assert (store.get_vector("0"), len(store.cache.embeddings)) == (None, MAX_CACHED_EMBEDDINGS)


def test_known_store_without_an_expected_attribute_is_treated_as_unknown(make_app, is_async):
    app = make_app("langchain chroma", ITEMS)
    app.store._chroma_collection = SimpleNamespace(query=app.store._collection.query)
    assert get_values(app.retrieve(app.make_retriever(**SMALL_LIMITS), is_async)) == ["12", "distractor 0"]
