"""The JSON verdict of an answer agrees with its `Verdict`."""

from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import FakeListChatModel
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import Freshness
from support.llamaindex_apps import CompletionLLM

NOW, ANSWER = datetime(2026, 9, 1, tzinfo=UTC), "Vela costs 12 euros."
RECORDS = {
    ANSWER: {"subject": "Vela", "predicate": "price", "value": 12, "time": "2026-09-01"},
    "Mira works at Pell.": {
        "subject": "Mira",
        "predicate": "employer",
        "value": "Pell",
        "time": "2026-07-01",
    },
}


def ask_langchain(freshness):
    documents = [Document(text, metadata=metadata) for text, metadata in RECORDS.items()]
    store = InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=8))
    retriever = lc.FreshRetriever(store, freshness=freshness)
    chain = lc.guard(retriever | lc.format_docs | FakeListChatModel(responses=[ANSWER]))
    return chain.invoke("What does Vela cost?").response_metadata["verdict"]


def ask_llamaindex(freshness):
    nodes = [TextNode(text=text, metadata=metadata) for text, metadata in RECORDS.items()]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=8))
    retriever = li.FreshRetriever(index, freshness=freshness)
    engine = li.guard(RetrieverQueryEngine.from_args(retriever, llm=CompletionLLM(reply=lambda _: ANSWER)))
    return engine.query("What does Vela cost?").metadata["verdict"]


@pytest.mark.parametrize("ask", [ask_langchain, ask_llamaindex])
def test_figures_ignore_a_passing_hit_that_the_answer_did_not_use(ask):
    verdict = ask(Freshness(default_half_life=timedelta(days=100), clock=lambda: NOW))
    assert (verdict["signal"], verdict["confidence_bound"], verdict["robustness"]) == ([1.0], 1.0, 0.5)
