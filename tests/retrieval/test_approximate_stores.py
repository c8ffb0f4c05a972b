"""Approximate indexes, score thresholds, hybrid search and async-only clients."""

import numpy as np
import pytest
from llama_index.core import VectorStoreIndex

from perishable import PerishableWarning, Shadow
from perishable.text import TextModel
from support.handbook import HOTEL_QUESTION, POLICY
from support.postgres import create_database, execute
from support.stores import (
    DIMENSIONS,
    FRAMEWORKS,
    QUESTION,
    Item,
    TableEmbeddings,
    create_faiss_index,
    format_past_time,
    get_unpooled_options,
    get_values,
    make_distractors,
    make_fact,
    make_freshness,
)

OLD, NEW = make_fact("Vela", "10", 900, 0.9), make_fact("Vela", "12", 7, -0.6)


@pytest.mark.parametrize("name", ["langchain postgres", "langchain pgtable", "llamaindex postgres"])
def test_expansion_bypasses_the_pgvector_index(postgres_url, name):
    url = create_database(postgres_url)
    framework, engine = name.split()
    app = FRAMEWORKS[framework](engine, None, TableEmbeddings(), url)
    app.add_items(
        [*(make_fact("Vela", "10", 900 + index, 0.9) for index in range(12)), NEW, *make_distractors(12)]
    )
    [(table,)] = execute(url, "SELECT table_name FROM information_schema.columns WHERE udt_name = 'vector'")
    execute(url, f'CREATE INDEX ON "{table}" USING hnsw (embedding vector_cosine_ops)')
    for setting in ("hnsw.ef_search = 5", "enable_seqscan = off", "enable_sort = off", "jit = off"):
        execute(url, f"ALTER ROLE CURRENT_USER IN DATABASE {url.rpartition('/')[2]} SET {setting}")
    assert len(app.retrieve(app.make_plain_retriever(20))) < 12
    hits = app.retrieve(app.make_retriever(k=2))
    assert (get_values(hits), hits[0].capped) == (["12", "distractor 0"], False)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("index", ["IVF8,Flat", "HNSW8", "PCA8,IVF8,Flat", "SQfp16"])
def test_version_lookup_supports_faiss_index_types(make_app, framework, index):
    app = make_app(f"{framework} faiss {index}", [OLD, NEW, *make_distractors(60, 0.85, 0.8)])
    assert get_values(app.retrieve(app.make_retriever(k=1, fetch_k=5, max_fetch=5))) == ["12"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_unreachable_faiss_rows_mark_hits_as_capped(make_app, framework):
    app = make_app(f"{framework} faiss IVF8,Flat", make_distractors(30, 0.9, -0.9))
    hits = app.retrieve(app.make_retriever(k=30))
    assert 0 < len(hits) < 30
    assert hits[0].capped


def test_llamaindex_faiss_includes_later_insertions(make_app):
    app = make_app("llamaindex faiss", [OLD, *make_distractors(9)])
    retriever = app.make_retriever(k=1, fetch_k=3)
    assert get_values(app.retrieve(retriever)) == ["10"]
    app.add_items([NEW])
    assert get_values(app.retrieve(retriever)) == ["12"]


def test_selective_faiss_filter_expands_up_to_max_fetch(make_app):
    app = make_app(
        "langchain faiss",
        [
            *make_distractors(300),
            *make_distractors(1, 0.99, tenant="a"),
            make_fact("A", "a", 1, 0.1, tenant="a"),
        ],
    )
    complete, truncated = (
        app.retrieve(app.make_retriever(fetch_k=4, max_fetch=cap), **app.make_filter("a")) for cap in (100, 4)
    )
    assert (get_values(complete), complete[0].capped) == (["distractor 0", "a"], False)
    assert (get_values(truncated), truncated[0].capped) == (["distractor 0"], True)


@pytest.mark.parametrize(
    ("name", "search_type", "threshold"),
    [
        ("faiss", "similarity", 0.5),
        ("faiss dot", "similarity", 0.75),
        ("qdrant", "similarity", 0.75),
        ("qdrant l2", "similarity", 0.7),
        ("faiss", "similarity_score_threshold", 0.65),
        ("chroma cosine", "similarity_score_threshold", 0.75),
        ("qdrant", "similarity_score_threshold", 0.88),
        ("postgres", "similarity_score_threshold", 0.75),
    ],
)
def test_score_threshold_filters_concepts_but_not_versions(make_app, name, search_type, threshold):
    app = make_app(f"langchain {name}", [OLD, NEW, *make_distractors(1, 0.8), *make_distractors(20)[1:]])
    plain = app.store.as_retriever(search_type=search_type, search_kwargs={"score_threshold": threshold})
    assert get_values(app.retrieve(plain)) == ["10", "distractor 0"]
    hits = app.retrieve(app.make_retriever(retriever=plain, fetch_k=5))
    assert (get_values(hits), hits[0].capped) == (["12", "distractor 0"], False)
    assert get_values(app.retrieve(app.make_retriever(retriever=plain, shadow=Shadow()))) == [
        "10",
        "distractor 0",
    ]


COPIES = [
    *(make_fact("Vela", "10", 900 + index, 0.9 - index / 1000) for index in range(60)),
    make_fact("Vela", "12", 7, 0.8),
]


def test_unfilterable_key_falls_back_to_expansion(make_app):
    items = [
        Item(item.text, item.cosine, {"the name": "Vela", **item.metadata, "subject": None})
        for item in COPIES[45:]
    ]
    app = make_app("langchain pgtable", [*items, *make_distractors(3)])
    retriever = app.make_retriever(freshness=make_freshness(keys={"subject": "the name"}), k=1, fetch_k=4)
    with pytest.warns(PerishableWarning, match="rejected a filter"):
        assert get_values(app.retrieve(retriever)) == ["12"]


@pytest.mark.parametrize("engine", ["memory", "chroma"])
def test_a_key_that_llamaindex_overwrites_is_not_trusted_as_a_filter(make_app, engine):
    revisions = [
        Item(text, cosine, {"doc_id": "faq", "time": format_past_time(age)})
        for text, cosine, age in (("first", 0.9, 90), ("second", 0.1, 1))
    ]
    app = make_app(f"llamaindex {engine}", [*revisions, *make_distractors(20)])
    [hit] = app.retrieve(app.make_retriever(freshness=make_freshness(document="doc_id"), k=1, fetch_k=6))
    assert hit.text == "second" or hit.capped


@pytest.mark.parametrize("name", ["langchain faiss", "llamaindex memory"])
def test_fetches_neighbors_of_top_passages_and_caches_their_embeddings(make_app, name):
    old = Item("Mira lives in Tarn.", 0.75, {"time": format_past_time(400)}, direction=0)
    new = Item(
        "Mira no longer lives in Tarn, she moved to Oslo.",
        0.05,
        {"time": format_past_time(4)},
        direction=0,
    )
    app = make_app(name, [old, new, *make_distractors(80, 0.3, 0.1, direction=1)])
    retriever = app.make_retriever(freshness=make_freshness(text=TextModel()), k=1)
    question = "Where does Mira live?"
    app.table.vectors[question] = app.table.vectors[QUESTION]
    for is_async in (False, True):
        assert get_values(app.retrieve(retriever, is_async, question)) == [new.text]
    assert app.table.queries == [question, old.text, "distractor 0", question]


@pytest.mark.parametrize("name", ["langchain faiss", "llamaindex memory"])
def test_fetches_the_successor_of_a_chunk_that_the_reranker_promoted(make_app, name):
    old, new = (
        Item(POLICY.format(amount), cosine, {"source": "a.md", "time": format_past_time(age)}, direction=0)
        for amount, cosine, age in ((90, 0.28, 400), (120, 0.05, 4))
    )
    app = make_app(name, [old, new, *make_distractors(80, 0.3, 0.1, direction=1)])
    retriever = app.make_retriever(freshness=make_freshness(text=TextModel()), k=1)
    app.table.vectors[HOTEL_QUESTION] = app.table.vectors[QUESTION]
    for is_async in (False, True):
        assert get_values(app.retrieve(retriever, is_async, HOTEL_QUESTION)) == [new.text]


async def test_supports_async_only_pgvector(make_app):
    app = make_app("langchain postgres", [OLD, NEW, *make_distractors(9)])
    name = app.store.collection_name
    store = type(app.store)(
        app.table,
        connection=app.url,
        collection_name=name,
        async_mode=True,
        engine_args=get_unpooled_options(),
    )
    [hit] = await app.make_retriever(vectorstore=store, k=1, fetch_k=3).ainvoke(QUESTION)
    assert hit.page_content == NEW.text


async def test_supports_async_only_qdrant(make_app):
    app = make_app("llamaindex qdrant", [OLD, NEW, *make_distractors(9)])
    client = pytest.importorskip("qdrant_client").AsyncQdrantClient(":memory:")
    store = type(app.store)("facts", aclient=client, index_doc_id=False)
    index = VectorStoreIndex.from_vector_store(store, app.source._embed_model)
    await store.async_add(app.store.get_nodes())
    [hit] = await app.make_retriever(index=index, k=1, fetch_k=3).aretrieve(QUESTION)
    assert hit.text == NEW.text


def test_hybrid_search_keeps_its_order_and_finds_successors(make_app):
    app = make_app("llamaindex postgres", [])
    store = type(app.store)(
        app.url,
        app.url,
        "hybrid",
        embed_dim=DIMENSIONS,
        hybrid_search=True,
        create_engine_kwargs=get_unpooled_options(),
    )
    app.source = VectorStoreIndex.from_vector_store(store, app.source._embed_model)
    app.add_items([*COPIES[55:60], NEW, *make_distractors(20)])
    hybrid = {"vector_store_query_mode": "hybrid"}
    assert get_values(app.retrieve(app.make_retriever(k=2, fetch_k=3, search_kwargs=hybrid))) == [
        "12",
        "distractor 0",
    ]


def test_version_lookup_is_exact_in_hnsw_with_an_id_map(make_app):
    app = make_app("llamaindex faiss IDMap2,Flat", [OLD, NEW, *make_distractors(3000, 0.85, 0.5)])
    index, vectors = create_faiss_index("IDMap,HNSW8"), app.store.client.reconstruct_n(0, 3002)
    index.add_with_ids(vectors[::-1].copy(), np.arange(3002)[::-1].copy())
    app.store._faiss_index = index
    assert get_values(app.retrieve(app.make_retriever(k=1))) == ["12"]
