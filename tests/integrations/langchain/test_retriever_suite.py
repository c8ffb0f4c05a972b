"""LangChain's standard test suite for retrievers."""

from datetime import timedelta

from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import RetrieversIntegrationTests

from perishable import Freshness
from perishable_langchain import FreshRetriever


class TestFreshRetriever(RetrieversIntegrationTests):
    @property
    def retriever_constructor(self):
        return FreshRetriever

    @property
    def retriever_constructor_params(self):
        texts = [f"Note {number}" for number in range(8)]
        store = InMemoryVectorStore.from_texts(
            texts, DeterministicFakeEmbedding(size=8), [{"time": "2026-01-01"}] * 8
        )
        return {"vectorstore": store, "freshness": Freshness(default_half_life=timedelta(days=30))}

    @property
    def retriever_query_example(self):
        return "Which note?"
