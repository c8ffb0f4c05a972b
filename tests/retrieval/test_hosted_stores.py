"""The real connectors of hosted services, over in-process clients that enforce each service's limits."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from perishable import PerishableWarning, Shadow
from support.stores import (
    FRAMEWORKS,
    QUESTION,
    format_past_time,
    get_values,
    make_distractors,
    make_fact,
    make_passage,
)

OLD, NEW = make_fact("Vela", "10", 900, 0.9), make_fact("Vela", "12", 7, -0.6)
SMALL_LIMITS = {"k": 2, "fetch_k": 5, "max_fetch": 10}


def rank_items(app, items, vector):
    return sorted(items, key=lambda item: -np.dot(app.table.vectors[item.text], vector))


class ChromaCloudCollection:
    """Allows 300 results per call and 8 predicates per filter. Each value of an `$in` is a predicate."""

    def __init__(self, collection, truncates):
        self.collection, self.truncates = collection, truncates

    def query(self, n_results, **arguments):
        return self.collection.query(n_results=self.apply_quotas(n_results, arguments), **arguments)

    def get(self, limit, **arguments):
        return self.collection.get(limit=self.apply_quotas(limit, arguments), **arguments)

    def apply_quotas(self, limit, arguments):
        if count_predicates(arguments.get("where") or {}) > 8 or (limit > 300 and not self.truncates):
            raise pytest.importorskip("chromadb.errors").QuotaError("Quota exceeded")
        return min(limit, 300)

    def __getattr__(self, name):
        return getattr(self.collection, name)


def count_predicates(where):
    if not isinstance(where, dict | list):
        return 1
    return sum(map(count_predicates, where.values() if isinstance(where, dict) else where))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("truncates", [False, True])
def test_chroma_cloud_is_paged_within_its_quotas(make_app, framework, truncates):
    copies = [make_fact("Vela", "10", 900 + index, -0.1) for index in range(320)]
    others = [make_fact(f"Plan {index}", "5", 7, 0.8 - index / 100) for index in range(60)]
    app = make_app(f"{framework} chroma", [OLD, *copies, NEW, *others])
    attribute = "_chroma_collection" if framework == "langchain" else "_collection"
    setattr(app.store, attribute, ChromaCloudCollection(app.store._collection, truncates))
    hits = app.retrieve(app.make_retriever())
    assert (get_values(hits), hits[0].capped) == (["12", "5", "5", "5"], False)
    assert app.retrieve(app.make_retriever(k=100))[0].capped
    assert len(list(app.package.ingestion.list_items(app.source))) == 382


class StrictQdrantClient:
    """Rejects a condition unless its key has a payload index of the condition's type."""

    def __init__(self, client, index_types):
        self.client, self.index_types, self.filtered_keys = client, index_types, set()

    def query_points(self, query_filter=None, **arguments):
        conditions = list(list_conditions(query_filter))
        if any(self.index_types.get(key) != index_type for key, index_type in conditions):
            raise RuntimeError("Index required but not found")
        self.filtered_keys.update(key for key, _ in conditions)
        return self.client.query_points(query_filter=query_filter, **arguments)

    def __getattr__(self, name):
        return getattr(self.client, name)


def list_conditions(condition):
    if hasattr(condition, "key"):
        value = condition.match.any[0] if condition.match else condition.range.gt or condition.range.gte
        yield condition.key.removeprefix("metadata."), type(value).__name__
    elif condition is not None:
        for child in (*(condition.must or ()), *(condition.should or ()), *(condition.must_not or ())):
            yield from list_conditions(child)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("subject", ["Vela", "12", 12])
def test_qdrant_strict_mode_gets_one_type_per_key(make_app, framework, subject):
    versions = [make_fact(subject, "10", 900, 0.9), make_fact(subject, "12", 200, -0.6)]
    future = [make_passage(f"future {index}", 1, 0.95) for index in range(12)]
    app = make_app(
        f"{framework} qdrant", [*versions, *future, *make_distractors(20, time=format_past_time(150))]
    )
    index_types = {"subject": type(subject).__name__, "predicate": "str", "time": "datetime"}
    app.store._client = client = StrictQdrantClient(app.store.client, index_types)
    hits = app.retrieve(app.make_retriever(**SMALL_LIMITS), as_of=format_past_time(100))
    assert (get_values(hits), hits[0].capped, client.filtered_keys) == (
        ["12", "distractor 0"],
        False,
        set(index_types),
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_qdrant_without_payload_indexes_is_expanded(make_app, framework):
    app = make_app(f"{framework} qdrant", [OLD, NEW, *make_distractors(20)])
    app.store._client = StrictQdrantClient(app.store.client, {})
    with pytest.warns(PerishableWarning, match="rejected a filter"):
        hits = app.retrieve(app.make_retriever(k=1, fetch_k=5), as_of=format_past_time(1))
    assert (get_values(hits), hits[0].capped) == (["12"], False)


class ElasticsearchClient:
    """Serves kNN and RRF searches with `terms` filters, under the server's limits on `k`."""

    def __init__(self, app, items):
        self.app, self.items, self.candidate_counts = app, items, []

    def options(self, **options):
        return self

    def search(self, size, knn=None, retriever=None, **arguments):
        knn = knn or retriever["rrf"]["retrievers"][1]["knn"]
        if knn["num_candidates"] < size or (
            retriever and retriever["rrf"].get("rank_window_size", 10) < size
        ):
            raise RuntimeError("[num_candidates] and [rank_window_size] cannot be less than [k]")
        self.candidate_counts.append(knn["num_candidates"])
        items = rank_items(self.app, self.items, knn["query_vector"])
        for condition in knn["filter"][1:]:
            values = condition["bool"]["should"][1]["terms"]["metadata.subject.keyword"]
            items = [item for item in items if item.metadata.get("subject") in values]
        hits = [
            {
                "_id": item.text,
                "_score": item.cosine,
                "_source": {"text": item.text, "metadata": item.metadata},
            }
            for item in items
        ]
        return {"hits": {"hits": hits[:size]}}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("hybrid", [False, True])
def test_elasticsearch_gets_enough_candidates_and_version_lookups(make_app, hybrid, is_async):
    package, items = pytest.importorskip("langchain_elasticsearch"), [OLD, NEW, *make_distractors(400)]
    app = make_app("langchain memory", items)
    client, strategy = ElasticsearchClient(app, items), package.DenseVectorStrategy(hybrid=hybrid)
    store = package.ElasticsearchStore("facts", embedding=app.table, client=client, strategy=strategy)
    retriever = app.make_retriever(vectorstore=store, k=60, max_fetch=300, search_kwargs={"fetch_k": 80})
    hits = app.retrieve(retriever, is_async)
    assert (get_values(hits), hits[0].capped) == (
        ["12", *(f"distractor {index}" for index in range(59))],
        False,
    )
    assert (client.candidate_counts[0], app.table.queries) == (80, [QUESTION])


class AzureResults(list):
    def get_answers(self):
        return []


def test_azure_semantic_search_keeps_the_reranker_order(make_app, monkeypatch):
    module, items = pytest.importorskip("langchain_community.vectorstores.azuresearch"), make_distractors(30)
    pytest.importorskip("azure.search.documents")
    app = make_app("langchain memory", items)
    reranked = [items[index] for index in np.random.default_rng(0).permutation(len(items))]

    def search(top, **arguments):
        return AzureResults(
            {
                "content": item.text,
                "metadata": json.dumps(item.metadata),
                "@search.score": item.cosine,
                "@search.reranker_score": 4 - rank / 10,
            }
            for rank, item in enumerate(reranked[:top])
        )

    client = SimpleNamespace(search=search, close=lambda: None)
    monkeypatch.setattr(
        module, "_get_search_client", lambda *args, async_=False, **kwargs: None if async_ else client
    )
    store = module.AzureSearch("", "", "facts", app.table, search_type="semantic_hybrid")
    for options in (
        {"vectorstore": store},
        {"vectorstore": store, "shadow": Shadow()},
        {"retriever": store.as_retriever()},
    ):
        assert get_values(app.retrieve(app.make_retriever(**options))) == [item.text for item in reranked[:4]]


@pytest.mark.parametrize("metadata_field", [None, "metadata"])
def test_milvus_gets_a_sufficient_ef_and_version_lookups(make_app, monkeypatch, tmp_path, metadata_field):
    package = pytest.importorskip("langchain_milvus")
    others = [make_fact(f"Plan {index}", "5", 7, 0.8 - index / 100) for index in range(60)]
    items = [OLD, NEW, make_fact("Vela", "99", 1, 0.95), *others]
    app = make_app("langchain memory", items)
    parameters = {"metric_type": "L2", "params": {"ef": 10}}  # the connector's default for HNSW
    store = package.Milvus(
        app.table,
        connection_args={"uri": str(tmp_path / "milvus.db")},
        search_params=parameters,
        auto_id=True,
        metadata_field=metadata_field,
    )
    store.add_documents(app.convert_items(items))
    search_lite = store.client.search

    def search(*args, limit, search_params, **kwargs):  # Milvus Lite lacks this check of the server
        if limit > search_params["params"]["ef"]:
            raise RuntimeError("ef should be larger than k")
        return search_lite(*args, limit=limit, search_params=search_params, **kwargs)

    monkeypatch.setattr(store.client, "search", search)
    expression = 'metadata["value"] != "99"' if metadata_field else 'value != "99"'
    hits = app.retrieve(app.make_retriever(vectorstore=store, k=2, max_fetch=50), expr=expression)
    assert (get_values(hits), hits[0].capped, store.search_params["params"]) == (
        ["12", "5"],
        False,
        {"ef": 10},
    )
    store.client.close()
