from unittest.mock import patch

import pytest
from llama_index.core import Document, StorageContext, VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.ingestion import IngestionCache, IngestionPipeline
from llama_index.core.llms import MockLLM
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import SimpleVectorStore

from perishable import SetupError, StaleEvidenceError
from perishable_llamaindex import FreshRetriever, TemporalEmbeddings, guard
from support.monthly_prices import (
    QUESTION,
    ROWS,
    SIZE,
    embed_bag_of_words,
    get_subject_and_date,
    make_freshness,
)


class BagOfWords(BaseEmbedding):
    api_key: str = "secret"

    def _get_text_embedding(self, text):
        return embed_bag_of_words(text)

    def _get_query_embedding(self, query):
        return embed_bag_of_words(query)

    async def _aget_query_embedding(self, query):
        return embed_bag_of_words(query)


def make_nodes():
    return [TextNode(text=text, metadata=metadata) for text, metadata in ROWS]


def make_simple_storage(size):
    return StorageContext.from_defaults()


def make_faiss_storage(size):
    store = pytest.importorskip("llama_index.vector_stores.faiss").FaissVectorStore
    return StorageContext.from_defaults(vector_store=store(pytest.importorskip("faiss").IndexFlatIP(size)))


def get_top_hit(index):
    [hit] = index.as_retriever(similarity_top_k=1).retrieve(QUESTION)
    return get_subject_and_date(hit.metadata)


@pytest.fixture
def embeddings():
    return TemporalEmbeddings(BagOfWords(), make_freshness())


@pytest.mark.parametrize("storage", [make_simple_storage, make_faiss_storage])
def test_plain_index_search_matches_the_question_time(storage, embeddings):
    embedded = embeddings(make_nodes())
    assert [node.hash for node in embedded] == [node.hash for node in make_nodes()]
    index = VectorStoreIndex(embedded, embed_model=embeddings, storage_context=storage(SIZE + 33))
    embeddings.check(index)
    assert get_top_hit(index) == ("Vela", "2019-03-10")


def test_embeddings_run_as_a_transformation(embeddings):
    documents = [Document(text=text, metadata=metadata) for text, metadata in ROWS]
    steps = [SentenceSplitter(tokenizer=str.split), embeddings]
    index = VectorStoreIndex.from_documents(documents[:20], transformations=steps, embed_model=embeddings)
    for document in documents[20:30]:
        index.insert(document)
    assert get_top_hit(index) == ("Vela", "2019-03-10")


async def test_async_methods_encode_the_time(embeddings):
    index = VectorStoreIndex(await embeddings.acall(make_nodes()), embed_model=embeddings)
    [hit] = await index.as_retriever(similarity_top_k=1).aretrieve(QUESTION)
    assert get_subject_and_date(hit.metadata) == ("Vela", "2019-03-10")


def test_pipeline_cache_key_includes_the_options():
    cache = IngestionCache()
    one, other = (
        IngestionPipeline(
            transformations=[TemporalEmbeddings(BagOfWords(), make_freshness(), weight=weight)], cache=cache
        )
        for weight in (0.1, 0.2)
    )
    assert one.run(nodes=make_nodes()[:2])[0].embedding != other.run(nodes=make_nodes()[:2])[0].embedding


def test_wrapped_api_key_is_not_exposed(embeddings):
    assert "secret" not in f"{embeddings!r} {embeddings.to_json()}"


def test_the_guard_passes_the_past_and_fails_the_present(embeddings):
    index = VectorStoreIndex(embeddings(make_nodes()), embed_model=embeddings)
    retriever = FreshRetriever(index, freshness=make_freshness(), k=1)
    engine = guard(RetrieverQueryEngine.from_args(retriever, llm=MockLLM(max_tokens=3)), on_stale="raise")
    assert get_subject_and_date(engine.query(QUESTION).source_nodes[0].metadata) == ("Vela", "2019-03-10")
    with pytest.raises(StaleEvidenceError):
        engine.query("What is the price of Vela?")


def test_nodes_are_never_stored_without_their_dates(embeddings):
    with pytest.raises(SetupError, match="transformations"):
        VectorStoreIndex(make_nodes(), embed_model=embeddings)


@pytest.mark.parametrize("storage", [make_simple_storage, make_faiss_storage])
def test_index_without_time_dimensions_raises(storage, embeddings):
    old = VectorStoreIndex(make_nodes(), embed_model=BagOfWords(), storage_context=storage(SIZE))
    with pytest.raises(SetupError, match=r"vectors of 256 dimensions.*have 289"):
        embeddings.check(old)
    with pytest.raises(SetupError, match=r"vectors of 256 dimensions.*have 289"):
        FreshRetriever(
            retriever=VectorIndexRetriever(old, embed_model=embeddings), freshness=make_freshness()
        ).retrieve(QUESTION)


async def test_as_of_and_focus_reach_the_embeddings(embeddings):
    index = VectorStoreIndex(embeddings(make_nodes()), embed_model=embeddings)

    async def get_query_vectors(question, **options):
        retriever = FreshRetriever(index, freshness=make_freshness(), **options)
        with patch.object(
            SimpleVectorStore, "query", autospec=True, side_effect=SimpleVectorStore.query
        ) as query:
            retriever.retrieve(question)
            await retriever.aretrieve(question)
        return {tuple(call.args[1].query_embedding[:33]) for call in query.call_args_list}

    assert await get_query_vectors(
        "The price of Vela last month?", as_of="2019-04-20"
    ) == await get_query_vectors(QUESTION)
    assert await get_query_vectors(QUESTION, focus=False) == {(0.0,) * 33}
