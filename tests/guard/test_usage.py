"""Replaced and conflicting values, through the guards of both frameworks."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import Freshness
from perishable.guard.usage import find_used_evidence
from perishable.text import TextModel
from support.llamaindex_apps import CompletionLLM

QUESTION, OLD, NEW = "What does Vela cost?", "2024-01-01", "2026-08-30"


def make_price(euros, time):
    return f"Vela costs {euros} euros.", {
        "subject": "Vela",
        "predicate": "price",
        "value": euros,
        "time": time,
    }


def build_chain(hits, answer, freshness, **options):
    documents = [Document(text, metadata=metadata) for text, metadata in hits]
    store = InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=8))
    chain = (
        lc.FreshRetriever(store, freshness=freshness) | lc.format_docs | FakeListChatModel(responses=[answer])
    )
    return lc.guard(chain | StrOutputParser(), **options)


def build_engine(hits, answer, freshness, **options):
    nodes = [TextNode(text=text, metadata=metadata) for text, metadata in hits]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=8))
    retriever = li.FreshRetriever(index, freshness=freshness)
    return li.guard(
        RetrieverQueryEngine.from_args(retriever, llm=CompletionLLM(reply=lambda _: answer)), **options
    )


def make_freshness(**options):
    return Freshness(
        default_half_life=timedelta(days=60), clock=lambda: datetime(2026, 9, 1, tzinfo=UTC), **options
    )


@pytest.fixture(params=[(build_chain, "invoke"), (build_engine, "query")], ids=["langchain", "llamaindex"])
def get_reasons(request):
    def run_guard(hits, answer, **options):
        (build_app, method), verdicts = request.param, []
        getattr(build_app(hits, answer, make_freshness(**options), on_verdict=verdicts.append), method)(
            QUESTION
        )
        return [failure.reason for failure in verdicts[-1].reacquire]

    return run_guard


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Vela costs 10 euros.", ["superseded"]),
        ("€10 [1]", ["superseded"]),
        ("Vela costs 12 euros.", []),
        ("It rose from 10 to 12 euros.", []),
        ("It is priced in euros. Delivery takes 10 days.", []),
    ],
)
def test_answer_with_a_replaced_value_fails(get_reasons, answer, expected):
    assert get_reasons([make_price(10, OLD), make_price(12, NEW)], answer) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("10 euros.", ["conflicting"]),
        ("12 euros.", ["conflicting"]),
        ("[1] and [2] give 10 and 12 euros.", []),
    ],
)
def test_answer_that_selects_one_conflicting_value_fails(get_reasons, answer, expected):
    assert get_reasons([make_price(10, NEW), make_price(12, NEW)], answer) == expected


def test_values_of_a_multi_valued_predicate_do_not_conflict(get_reasons):
    assert get_reasons([make_price(10, NEW), make_price(12, NEW)], "10 euros.", multi_valued=["price"]) == []


def test_replaced_value_is_withheld_from_a_stream():
    chain = build_chain([make_price(10, OLD), make_price(12, NEW)], "It is 10 euros.", make_freshness())
    assert "10 euros" not in "".join(chain.stream(QUESTION))


def test_current_copy_explains_an_answer_that_an_old_copy_also_states(get_reasons):
    hits = [("Vela costs 12 euros.", {"source": f"{time}.md", "time": time}) for time in (NEW, OLD)]
    assert get_reasons(hits, "It is 12 euros.") == get_reasons(hits[::-1], "It is 12 euros.") == []


def test_text_model_recognizes_a_paraphrase_of_a_stale_fact(get_reasons):
    pytest.importorskip("sentence_transformers")
    diet = "Sam is vegetarian.", {"subject": "Sam", "predicate": "diet", "value": "vegetarian", "time": OLD}
    hits, answer = [make_price(12, NEW), diet], "It is 12 euros. He never eats meat."
    assert get_reasons(hits, answer) == []
    assert get_reasons(hits, answer, text=TextModel()) == ["stale"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Mira has left Orvik and joined Pell.", []),
        ("Mira works at Pell.", []),
        ("She left Orvik for Pell.", []),
        ("Mira works at Orvik.", ["superseded"]),
        ("Orvik", ["superseded"]),
    ],
)
def test_successor_in_other_words_explains_the_answer(answer, expected):
    new_text, old_text = "Mira has left Orvik and joined Pell.", "Mira works at Orvik."
    (evidence,) = make_freshness().assess([{"text": new_text, "time": NEW}])
    (used,) = find_used_evidence(
        [answer],
        [replace(evidence, replaced=(old_text,))],
        lambda item: item.validity > 0.5,
        numbers=[1],
        question="Where does Mira work?",
        embedder=None,
    )
    assert used
    assert [item.status for item in used if item.status != "current"] == expected


@pytest.mark.parametrize("predicate", ["", float("nan")])
def test_blank_predicate_leaves_a_fact_unkeyed(predicate):
    fact = {
        "text": "Mira has left Orvik and joined Pell.",
        "time": NEW,
        "subject": "",
        "predicate": predicate,
    }
    evidence = replace(make_freshness().assess([fact])[0], replaced=("Mira works at Orvik.",))
    options = {"numbers": [1], "question": "Where does Mira work?", "embedder": None}
    (used,) = find_used_evidence(["Orvik"], [evidence], lambda item: item.validity > 0.5, **options)
    assert "superseded" in [item.status for item in used]
