"""A guard passes no answer while its history is unreadable."""

from contextlib import contextmanager

import pytest

from perishable import DatabaseError
from support.histories import OLD, execute_sql, make_freshness

QUESTION, ANSWER = "What does Vela cost?", "Vela costs 10 euros."


def make_guarded_chain(freshness):
    pytest.importorskip("langchain")
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.language_models import FakeListLLM
    from langchain_core.vectorstores import InMemoryVectorStore

    from perishable_langchain import FreshRetriever, format_docs, guard

    store = InMemoryVectorStore.from_texts([ANSWER], DeterministicFakeEmbedding(size=8), [OLD])
    retriever = FreshRetriever(vectorstore=store, freshness=freshness)
    return guard(retriever | format_docs | FakeListLLM(responses=[ANSWER])).invoke


def make_guarded_engine(freshness):
    pytest.importorskip("llama_index.core")
    from llama_index.core import MockEmbedding, VectorStoreIndex
    from llama_index.core.llms import CompletionResponse, MockLLM
    from llama_index.core.schema import TextNode

    from perishable_llamaindex import FreshnessPostprocessor, guard

    class ScriptedLLM(MockLLM):
        def complete(self, prompt, formatted=False, **_):
            return CompletionResponse(text=ANSWER)

    index = VectorStoreIndex([TextNode(text=ANSWER, metadata=OLD)], embed_model=MockEmbedding(8))
    engine = index.as_query_engine(
        ScriptedLLM(), node_postprocessors=[FreshnessPostprocessor(freshness=freshness)]
    )
    return guard(engine).query


@contextmanager
def hide_facts_table(database):
    execute_sql(database, "ALTER TABLE perishable_facts RENAME TO away")
    yield
    execute_sql(database, "ALTER TABLE away RENAME TO perishable_facts")


@pytest.mark.parametrize("make_guarded", [make_guarded_chain, make_guarded_engine])
def test_guard_raises_while_the_history_is_unreadable(database, make_guarded):
    ask = make_guarded(make_freshness(database))
    assert str(ask(QUESTION)) == ANSWER
    with hide_facts_table(database), pytest.raises(DatabaseError, match="Cannot read the history"):
        ask(QUESTION)
    assert str(ask(QUESTION)) == ANSWER
