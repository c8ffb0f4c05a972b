"""The CPU time of a query over a large flat FAISS index, as a ratio to the plain retriever.

Usage: python tests/benchmarks/stores.py [VECTORS]     (a million by default, which takes about 5 GB)
"""

import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import faiss
import numpy as np
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import FAISS
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.schema import QueryBundle, TextNode
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.core.storage.docstore.utils import doc_to_json
from llama_index.core.storage.kvstore import SimpleKVStore
from llama_index.vector_stores.faiss import FaissVectorStore

import perishable_langchain
import perishable_llamaindex
from perishable import Freshness

DIMENSIONS, VERSIONS, PREDICATES, QUESTIONS, K, MAX_RATIO = 384, 4, 10, 30, 4, 1.5
FRESHNESS = Freshness(default_half_life=timedelta(days=90))


def normalize_rows(vectors):
    faiss.normalize_L2(vectors)
    return vectors


def build_index(count, rng):
    """Row `r` is a version of concept `r // 4`. Three versions are close together and one is random."""
    index = faiss.IndexFlatL2(DIMENSIONS)
    for start in range(0, count, 100_000):
        rows = min(100_000, count - start)
        vectors = rng.standard_normal((rows, DIMENSIONS), np.float32)
        for version in (1, 2):
            vectors[version::VERSIONS] = vectors[::VERSIONS] + 0.3 * vectors[version::VERSIONS]
        index.add(normalize_rows(vectors))
    return index


def generate_facts(count):
    """The random version is the newest, so only a version lookup finds it."""
    times = [(datetime.now(UTC) - timedelta(days)).isoformat() for days in (400, 300, 200, 10)]
    for row in range(count):
        concept, version = divmod(row, VERSIONS)
        subject, predicate = divmod(concept, PREDICATES)
        yield {"subject": f"s{subject}", "predicate": f"p{predicate}", "value": row, "time": times[version]}


class RowVectors(Embeddings):
    """Embeds "row N" as the vector of row N."""

    def __init__(self, index):
        self.index = index

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def embed_query(self, text):
        return self.index.reconstruct(int(text.removeprefix("row"))).tolist()


def build_langchain(index):
    documents = {
        str(row): Document(f"fact {row}", metadata=fact)
        for row, fact in enumerate(generate_facts(index.ntotal))
    }
    store = FAISS(RowVectors(index), index, InMemoryDocstore(documents), dict(enumerate(documents)))
    fresh = partial(perishable_langchain.FreshRetriever, vectorstore=store, freshness=FRESHNESS, k=K)
    return store.as_retriever(search_kwargs={"k": K}).invoke, fresh().invoke, fresh(fetch_k=K).invoke


def build_llamaindex(index):
    """The docstore is filled directly, since inserting a million nodes takes minutes."""
    kv_store, template = SimpleKVStore(), doc_to_json(TextNode())
    storage = StorageContext.from_defaults(
        SimpleDocumentStore(kv_store), vector_store=FaissVectorStore(index)
    )
    nodes = VectorStoreIndex([], storage_context=storage, embed_model=MockEmbedding(DIMENSIONS))
    for row, fact in enumerate(generate_facts(index.ntotal)):
        name = nodes.index_struct.nodes_dict[str(row)] = f"node {row}"
        data = template["__data__"] | {"id_": name, "text": f"fact {row}", "metadata": fact}
        kv_store.put(name, template | {"__data__": data}, "docstore/data")

    def bind_retriever(retriever):
        return lambda text: retriever.retrieve(
            QueryBundle(text, embedding=RowVectors(index).embed_query(text))
        )

    fresh = partial(perishable_llamaindex.FreshRetriever, nodes, freshness=FRESHNESS, k=K)
    return (
        bind_retriever(nodes.as_retriever(similarity_top_k=K)),
        bind_retriever(fresh()),
        bind_retriever(fresh(fetch_k=K)),
    )


def time_query(retrieve, row):
    start_time = time.process_time()
    hits = retrieve(f"row{row}")
    return time.process_time() - start_time, hits[0].metadata


def compare_retrievers(framework, index, rng):
    """The third retriever has a small `fetch_k`, so it expands on every query."""
    plain, *fresh = framework(index)
    first, _ = time_query(fresh[0], 0)
    seconds, correct_count = [], 0
    for row in (VERSIONS * rng.integers(index.ntotal // VERSIONS, size=QUESTIONS)).tolist():
        durations, top_hits = zip(*(time_query(retrieve, row) for retrieve in (plain, *fresh)), strict=True)
        seconds.append(durations)
        correct_count += all(
            top["value"] == row + VERSIONS - 1 and not top["freshness"]["capped"] for top in top_hits[1:]
        )
    plain_ms, fresh_ms, expanded_ms = np.median(seconds, axis=0) * 1000
    print(
        f"{framework.__name__.removeprefix('build_')}: plain {plain_ms:.1f} ms, "
        f"fresh {fresh_ms:.1f} ms, ratio {fresh_ms / plain_ms:.2f}, "
        f"expanded {expanded_ms / plain_ms:.2f} (<= {MAX_RATIO}); first query {first:.2f} s; "
        f"newest version on top and exact: {correct_count} of {QUESTIONS}"
    )
    return max(fresh_ms, expanded_ms) / plain_ms <= MAX_RATIO and correct_count == QUESTIONS


if __name__ == "__main__":
    faiss.omp_set_num_threads(1)
    generator = np.random.default_rng(0)
    flat = build_index(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, generator)
    passed = [
        compare_retrievers(framework, flat, generator) for framework in (build_langchain, build_llamaindex)
    ]
    sys.exit(0 if all(passed) else 1)
