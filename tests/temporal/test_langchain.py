import uuid

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.vectorstores import InMemoryVectorStore

from perishable import SetupError, StaleEvidenceError
from perishable_langchain import FreshRetriever, TemporalEmbeddings, format_docs, guard
from support.monthly_prices import QUESTION, ROWS, embed_bag_of_words, get_subject_and_date, make_freshness

DOCUMENTS = [Document(text, metadata=metadata) for text, metadata in ROWS]


class BagOfWords(Embeddings):
    def embed_documents(self, texts):
        return list(map(embed_bag_of_words, texts))

    def embed_query(self, text):
        return embed_bag_of_words(text)


def build_faiss(documents, embeddings):
    return pytest.importorskip("langchain_community.vectorstores").FAISS.from_documents(documents, embeddings)


def build_chroma(documents, embeddings):
    store = pytest.importorskip("langchain_chroma").Chroma
    chromadb = pytest.importorskip("chromadb")
    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    return store.from_documents(documents, embeddings, collection_name=uuid.uuid4().hex, client=client)


def build_qdrant(documents, embeddings):
    store = pytest.importorskip("langchain_qdrant").QdrantVectorStore
    return store.from_documents(documents, embeddings, location=":memory:")


parametrize_stores = pytest.mark.parametrize(
    "build", [InMemoryVectorStore.from_documents, build_faiss, build_chroma, build_qdrant]
)


@pytest.fixture
def embeddings():
    return TemporalEmbeddings(BagOfWords(), make_freshness())


@pytest.fixture
def store(embeddings):
    store = InMemoryVectorStore(embeddings)
    embeddings.add_documents(store, DOCUMENTS)
    return store


@parametrize_stores
def test_plain_store_search_matches_the_question_time(build, embeddings):
    with embeddings.adding(DOCUMENTS[:20]):
        store = build(DOCUMENTS[:20], embeddings)
    embeddings.add_documents(store, DOCUMENTS[20:])
    [hit] = store.similarity_search(QUESTION, k=1)
    assert get_subject_and_date(hit.metadata) == ("Vela", "2019-03-10")
    assert hit.page_content == "The price of Vela is 10 euros."
    assert {key for key in hit.metadata if not key.startswith("_")} == set(ROWS[0][1])
    [fresh] = FreshRetriever(vectorstore=store, freshness=make_freshness(), k=1).invoke(QUESTION)
    assert get_subject_and_date(fresh.metadata) == get_subject_and_date(hit.metadata)


async def test_async_methods_encode_the_time(embeddings):
    store = InMemoryVectorStore(embeddings)
    await embeddings.aadd_documents(store, DOCUMENTS)
    [hit] = await store.asimilarity_search(QUESTION, k=1)
    assert get_subject_and_date(hit.metadata) == ("Vela", "2019-03-10")


def test_the_guard_passes_the_past_and_fails_the_present(store):
    retriever = FreshRetriever(vectorstore=store, freshness=make_freshness(), k=1)
    model = FakeListChatModel(responses=["10 euros [1]."])
    chain = guard(retriever | format_docs | model | StrOutputParser(), on_stale="raise")
    assert chain.invoke(QUESTION) == "10 euros [1]."
    with pytest.raises(StaleEvidenceError):
        chain.invoke("What is the price of Vela?")


def test_as_of_selects_the_version(store):
    retriever = FreshRetriever(vectorstore=store, freshness=make_freshness(), k=1, fetch_k=5)
    [hit] = retriever.invoke("What was the price of Vela this month?", as_of="2019-03-20")
    assert get_subject_and_date(hit.metadata) == ("Vela", "2019-03-10")


def test_documents_are_never_stored_without_their_dates(store, embeddings):
    with pytest.raises(SetupError, match="add_documents"):
        store.add_documents(DOCUMENTS)
    with pytest.raises(SetupError, match="splitting"), embeddings.adding(DOCUMENTS):
        store.add_texts(["The price of"])
    assert len(store.store) == len(DOCUMENTS)


def test_skipping_one_of_two_equal_texts_raises(embeddings):
    store, records = InMemoryVectorStore(embeddings), InMemoryRecordManager("prices")
    with embeddings.adding(DOCUMENTS[:3]):
        index(DOCUMENTS[:3], records, store, key_encoder="sha256")
    with pytest.raises(SetupError, match="each other's dates"), embeddings.adding(DOCUMENTS[:4]):
        index(DOCUMENTS[:4], records, store, key_encoder="sha256")


def test_index_without_time_dimensions_raises(embeddings):
    old = build_faiss(DOCUMENTS, BagOfWords())
    with pytest.raises(SetupError, match="embeds with BagOfWords"):
        embeddings.add_documents(old, DOCUMENTS)
    old.embedding_function = embeddings
    with pytest.raises(SetupError, match=r"vectors of 256 dimensions.*have 289"):
        embeddings.add_documents(old, DOCUMENTS)
    assert old.index.ntotal == len(DOCUMENTS)


def test_empty_document_list_is_accepted(store, embeddings):
    assert embeddings.add_documents(store, []) == []


async def test_as_of_and_focus_reach_the_embeddings(store):
    async def get_top_hits(question, **options):
        fixed_retriever = store.as_retriever(search_kwargs={"k": 1}).with_config()  # whose k cannot be raised
        retriever = FreshRetriever(fixed_retriever, freshness=make_freshness(), **options)
        return [
            get_subject_and_date(hit.metadata)
            for hit in retriever.invoke(question) + await retriever.ainvoke(question)
        ]

    assert (
        await get_top_hits("What was the price of Vela last month?", as_of="2019-04-20")
        == [("Vela", "2019-03-10")] * 2
    )
    assert await get_top_hits(QUESTION, focus=False) != await get_top_hits(QUESTION)
