"""Real stores in both frameworks, holding items with a chosen cosine to the question."""

import asyncio
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters

import perishable_langchain
import perishable_llamaindex
from perishable import Freshness

NOW = datetime(2026, 9, 1, tzinfo=UTC)
QUESTION = "What holds?"
DIMENSIONS = 8
HALF_LIVES = {"price": 90, "city": 400, "note": 30}


def make_freshness(**options):
    half_lives = {name: timedelta(days) for name, days in HALF_LIVES.items()}
    return Freshness(half_lives, default_half_life=timedelta(30), clock=lambda: NOW, **options)


def format_past_time(days):
    return (NOW - timedelta(days)).isoformat()


@dataclass
class Item:
    text: str
    cosine: float
    metadata: dict
    direction: int | None = None  # items with the same direction are near each other


def make_fact(subject, value, age, cosine, predicate="price", direction=None, **more):
    metadata = {"subject": subject, "predicate": predicate, "value": value, "time": format_past_time(age)}
    return Item(f"{subject} {predicate} {value} ({age}, {cosine})", cosine, metadata | more, direction)


def make_passage(text, age, cosine, direction=None, **more):
    return Item(text, cosine, {"predicate": "note", "time": format_past_time(age)} | more, direction)


def make_distractors(count, best=0.7, worst=0.3, **more):
    cosines = np.linspace(best, worst, count).tolist()
    return [make_passage(f"distractor {index}", 3, cosine, **more) for index, cosine in enumerate(cosines)]


@dataclass
class TableEmbeddings(Embeddings):
    """Returns registered vectors, and records the queries that it embeds."""

    length: float = 1.0
    vectors: dict = field(default_factory=dict)
    queries: list = field(default_factory=list)

    def register_items(self, items):
        rng = np.random.default_rng(len(self.vectors))
        self.vectors[QUESTION] = np.eye(DIMENSIONS)[0]
        for item in items:
            residual = (
                rng.normal(size=DIMENSIONS - 1)
                if item.direction is None
                else np.eye(DIMENSIONS - 1)[item.direction]
            )
            residual *= np.sqrt(1 - item.cosine**2) / np.linalg.norm(residual)
            self.vectors[item.text] = np.array([item.cosine, *residual])

    def embed_documents(self, texts):
        return [(self.vectors.get(text, np.ones(DIMENSIONS)) * self.length).tolist() for text in texts]

    def embed_query(self, text):
        self.queries.append(text)
        return self.embed_documents([text])[0]


class TableEmbedding(BaseEmbedding):
    table: object

    def _get_query_embedding(self, query):
        return self.table.embed_query(query)

    async def _aget_query_embedding(self, query):
        return self.table.embed_query(query)

    def _get_text_embedding(self, text):
        return self.table.embed_documents([text])[0]


@dataclass
class Hit:
    text: str
    metadata: dict
    score: float | None = None

    def __getattr__(self, name):
        return self.metadata["freshness"][name]


class LangChainApp:
    package = perishable_langchain

    def __init__(self, engine, metric, table, url):
        self.engine, self.table = engine, table
        self.store = self.source = getattr(self, f"_create_{engine}")(metric, url)

    def _create_memory(self, metric, url):
        from langchain_core.vectorstores import InMemoryVectorStore

        return InMemoryVectorStore(self.table)

    def _create_faiss(self, metric, url):
        stores = pytest.importorskip("langchain_community.vectorstores.faiss")
        strategy = "MAX_INNER_PRODUCT" if metric == "dot" else "EUCLIDEAN_DISTANCE"
        docstore = stores.InMemoryDocstore()
        return stores.FAISS(self.table, create_faiss_index(metric), docstore, {}, distance_strategy=strategy)

    def _create_chroma(self, metric, url):
        client, collection = create_chroma_collection(metric)
        return pytest.importorskip("langchain_chroma").Chroma(collection.name, self.table, client=client)

    def _create_qdrant(self, metric, url):
        client, settings = create_qdrant_client(metric)
        client.create_collection("facts", settings)
        store = pytest.importorskip("langchain_qdrant").QdrantVectorStore
        return store(client, "facts", self.table, distance=settings.distance)

    def _create_postgres(self, metric, url):
        return pytest.importorskip("langchain_postgres").PGVector(
            self.table,
            connection=url,
            collection_name=uuid.uuid4().hex,
            embedding_length=DIMENSIONS,
            distance_strategy={"dot": "inner", None: "cosine"}.get(metric, metric),
            engine_args=get_unpooled_options(),
        )

    def _create_pgtable(self, metric, url):
        stores = pytest.importorskip("langchain_postgres")
        engine, self.name = (
            stores.PGEngine.from_connection_string(url, **get_unpooled_options()),
            uuid.uuid4().hex,
        )
        columns = [stores.Column("tenant", "TEXT"), stores.Column("predicate", "TEXT")]
        engine.init_vectorstore_table(self.name, DIMENSIONS, metadata_columns=columns)
        strategies = stores.v2.indexes.DistanceStrategy
        strategy = strategies[{"dot": "INNER_PRODUCT", "l2": "EUCLIDEAN"}.get(metric, "COSINE_DISTANCE")]
        return stores.PGVectorStore.create_sync(
            engine,
            self.table,
            self.name,
            metadata_columns=["tenant", "predicate"],
            distance_strategy=strategy,
        )

    @staticmethod
    def convert_items(items):
        return [Document(item.text, metadata=dict(item.metadata)) for item in items]

    def add_items(self, items):
        self.table.register_items(items)
        return self.store.add_documents(self.convert_items(items)) if items else []

    def delete_items(self, ids):
        self.store.delete(ids)

    def make_filter(self, value, key="tenant"):
        if self.engine == "memory":
            return {"filter": lambda document: document.metadata.get(key) == value}
        if self.engine == "qdrant":
            from qdrant_client import models

            match = models.FieldCondition(key=f"metadata.{key}", match=models.MatchValue(value=value))
            return {"filter": models.Filter(must=[match])}
        return {"filter": {key: value}}

    def make_plain_retriever(self, k=4, mmr=False, **arguments):
        search_type = "mmr" if mmr else "similarity"
        return self.store.as_retriever(search_type=search_type, search_kwargs=arguments | {"k": k})

    def make_retriever(self, **options):
        source = {} if "retriever" in options else {"vectorstore": self.store}
        return perishable_langchain.FreshRetriever(**{"freshness": make_freshness()} | source | options)

    @staticmethod
    def retrieve(retriever, is_async=False, question=QUESTION, **options):
        hits = (retriever.ainvoke if is_async else retriever.invoke)(question, **options)
        return [Hit(item.page_content, item.metadata) for item in (asyncio.run(hits) if is_async else hits)]


class LlamaIndexApp:
    package = perishable_llamaindex

    def __init__(self, engine, metric, table, url):
        self.engine, self.table = engine, table
        storage = StorageContext.from_defaults(vector_store=getattr(self, f"_create_{engine}")(metric, url))
        self.source = VectorStoreIndex([], storage_context=storage, embed_model=TableEmbedding(table=table))
        self.store = self.source.vector_store

    def _create_memory(self, metric, url):
        return None

    def _create_faiss(self, metric, url):
        stores, index = pytest.importorskip("llama_index.vector_stores.faiss"), create_faiss_index(metric)
        return (stores.FaissMapVectorStore if metric == "IDMap2,Flat" else stores.FaissVectorStore)(index)

    def _create_chroma(self, metric, url):
        store = pytest.importorskip("llama_index.vector_stores.chroma").ChromaVectorStore
        return store(create_chroma_collection(metric)[1])

    def _create_qdrant(self, metric, url):
        client, settings = create_qdrant_client(metric)
        store = pytest.importorskip("llama_index.vector_stores.qdrant").QdrantVectorStore
        return store("facts", client, dense_config=settings, index_doc_id=False)

    def _create_postgres(self, metric, url):
        store = pytest.importorskip("llama_index.vector_stores.postgres").PGVectorStore
        return store(
            url, url, uuid.uuid4().hex, embed_dim=DIMENSIONS, create_engine_kwargs=get_unpooled_options()
        )

    @staticmethod
    def convert_items(items):
        return [TextNode(text=item.text, metadata=dict(item.metadata)) for item in items]

    def add_items(self, items):
        self.table.register_items(items)
        nodes = self.convert_items(items)
        for node in nodes:
            node.embedding = self.table.embed_documents([node.text])[0]
        self.source.insert_nodes(nodes)
        return [node.node_id for node in nodes]

    def delete_items(self, ids):
        self.source.delete_nodes(ids)

    def make_filter(self, value, key="tenant"):
        return {"filters": MetadataFilters(filters=[MetadataFilter(key=key, value=value)])}

    def make_plain_retriever(self, k=4, mmr=False, **arguments):
        mode = "mmr" if mmr else "default"
        return self.source.as_retriever(similarity_top_k=k, vector_store_query_mode=mode, **arguments)

    def make_retriever(self, **options):
        source = {} if "retriever" in options else {"index": self.source}
        return perishable_llamaindex.FreshRetriever(**{"freshness": make_freshness()} | source | options)

    @staticmethod
    def retrieve(retriever, is_async=False, question=QUESTION, **options):
        hits = (retriever.aretrieve if is_async else retriever.retrieve)(question, **options)
        return [
            Hit(item.text, item.metadata, item.score) for item in (asyncio.run(hits) if is_async else hits)
        ]


def create_faiss_index(metric):
    """`metric` may also be a description for FAISS's index factory."""
    faiss = pytest.importorskip("faiss")
    if metric in (None, "l2", "dot"):
        return faiss.IndexFlatIP(DIMENSIONS) if metric == "dot" else faiss.IndexFlatL2(DIMENSIONS)
    index = faiss.index_factory(DIMENSIONS, metric)
    points = np.random.default_rng(0).normal(size=(400, DIMENSIONS)).astype(np.float32)
    index.train(points / np.linalg.norm(points, axis=1, keepdims=True))
    return index


def create_chroma_collection(metric):
    chromadb = pytest.importorskip("chromadb")
    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    # A beam wider than any test's corpus makes the index exact.
    index = {"space": {"dot": "ip", None: "l2"}.get(metric, metric), "ef_search": 500, "max_neighbors": 64}
    return client, client.create_collection(
        uuid.uuid4().hex, configuration={"hnsw": index}, embedding_function=None
    )


def create_qdrant_client(metric):
    qdrant = pytest.importorskip("qdrant_client")
    distance = {"dot": "Dot", "l2": "Euclid", "l1": "Manhattan"}.get(metric, "Cosine")
    return qdrant.QdrantClient(":memory:"), qdrant.models.VectorParams(size=DIMENSIONS, distance=distance)


def get_unpooled_options():
    return {"poolclass": pytest.importorskip("sqlalchemy.pool").NullPool}


FRAMEWORKS = {"langchain": LangChainApp, "llamaindex": LlamaIndexApp}
ENGINES = ("memory", "faiss", "chroma", "qdrant", "postgres")
STORES = [f"{framework} {engine}" for framework in FRAMEWORKS for engine in ENGINES] + ["langchain pgtable"]
OTHER_METRICS = [
    *(
        f"{framework} {item}"
        for framework in FRAMEWORKS
        for item in ("faiss dot", "chroma cosine", "chroma dot", "qdrant dot", "qdrant l2")
    ),
    "langchain postgres l2",
    "langchain postgres dot",
    "langchain pgtable l2",
    "langchain pgtable dot",
]


def exclude_stores(*names):
    return [store for store in STORES if store not in names]


def get_values(hits):
    return [hit.metadata.get("value", hit.text) for hit in hits]
