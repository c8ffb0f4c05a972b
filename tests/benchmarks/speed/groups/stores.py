"""Four hits from a real store, beside its plain retriever. Chroma and Qdrant run in-process."""

from functools import partial
from importlib.util import find_spec

import faiss
from langchain_community.vectorstores import FAISS
from langchain_postgres import PGEngine, PGVector, PGVectorStore
from langchain_qdrant import QdrantVectorStore
from llama_index.vector_stores import postgres as llamaindex_postgres
from llama_index.vector_stores import qdrant as llamaindex_qdrant
from llama_index.vector_stores.faiss import FaissVectorStore
from qdrant_client import QdrantClient

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.frameworks import LangChainWordEmbeddings, build_index, to_documents
from benchmarks.speed.inputs import DIMENSIONS, draw_facts, draw_question, fit_freshness
from benchmarks.speed.servers import open_postgres_url
from benchmarks.speed.timing import make_sync_and_async_cases

SIZES, UNIT = (200, 3_000), "facts"
FITTED = "LangChain, FAISS, fitted on the store"  # otherwise the history lacks the hits
SYNC_ONLY = {FITTED, "LangChain, `PGVector`", "LlamaIndex, Qdrant"}  # the last two would need a second client


def create_chroma_client():
    import chromadb

    return chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))


def create_langchain_stores(rows, chroma, url):
    items, embedder = to_documents(rows), LangChainWordEmbeddings()
    yield "FAISS", FAISS.from_documents(items, embedder)
    if chroma:
        from langchain_chroma import Chroma

        yield (
            "Chroma",
            Chroma.from_documents(items, embedder, client=chroma, collection_name=f"lc{len(rows)}"),
        )
    yield "Qdrant", QdrantVectorStore.from_documents(items, embedder, location=":memory:")
    if url:
        yield "`PGVector`", PGVector.from_documents(items, embedder, connection=url)
        engine = PGEngine.from_connection_string(url)
        engine.init_vectorstore_table("facts", DIMENSIONS)
        yield "`PGVectorStore`", PGVectorStore.from_documents(items, embedder, engine, "facts")


def create_llamaindex_stores(rows, chroma, url):
    yield "FAISS", FaissVectorStore(faiss.IndexFlatL2(DIMENSIONS))
    if chroma:
        from llama_index.vector_stores.chroma import ChromaVectorStore

        yield "Chroma", ChromaVectorStore(chroma.create_collection(f"li{len(rows)}", embedding_function=None))
    yield "Qdrant", llamaindex_qdrant.QdrantVectorStore("facts", QdrantClient(":memory:"), index_doc_id=False)
    if url:
        yield "pgvector", llamaindex_postgres.PGVectorStore(url, url, "nodes", embed_dim=DIMENSIONS)


def generate_cases(size):
    freshness, rows = fit_freshness(), draw_facts(size)
    chroma = create_chroma_client() if find_spec("chromadb") else None  # it has no Python 3.15 build

    def make_cases(name, method, retriever, plain):
        sync, asynchronous = make_sync_and_async_cases(
            name, partial(draw_question, rows), method, retriever, {"plain": plain}
        )
        return [sync] if name in SYNC_ONLY else [sync, asynchronous]

    with open_postgres_url() as url:
        for name, store in create_langchain_stores(rows, chroma, url):
            retriever = lc.FreshRetriever(vectorstore=store, freshness=freshness)
            yield from make_cases(f"LangChain, {name}", "invoke", retriever, store.as_retriever())
            if name == "FAISS":
                retriever = lc.FreshRetriever(vectorstore=store, freshness=lc.fit_freshness(store))
                yield from make_cases(FITTED, "invoke", retriever, store.as_retriever())
        for name, store in create_llamaindex_stores(rows, chroma, url):
            index = build_index(rows, store)
            retriever = li.FreshRetriever(index, freshness=freshness)
            yield from make_cases(
                f"LlamaIndex, {name}", "retrieve", retriever, index.as_retriever(similarity_top_k=4)
            )
