"""Spans, metrics, logs and shadow estimates, through both frameworks and the OpenTelemetry SDK."""

import logging
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import Freshness, Shadow

QUESTION = "What does Vela cost?"
URL = "https://user:secret@example.com/prices?token=secret"
OLD = {"subject": "Vela", "predicate": "price", "value": 10, "time": "2024-01-01", "source": URL}
CURRENT = OLD | {"value": 12, "time": "2026-08-30", "source": "prices.md"}
NEWER_BUT_STALE = OLD | {"value": 12, "time": "2025-01-01"}


class OrderedEmbeddings(Embeddings):
    """Ranks documents in the order of their insertion."""

    def embed_documents(self, texts):
        return [[1, 1 - index] for index in range(len(texts))]

    def embed_query(self, text):
        return [1, 1]


def ask_langchain(facts, freshness, **options):
    documents = [Document(f"Vela costs {fact['value']} euros.", metadata=fact) for fact in facts]
    store = InMemoryVectorStore.from_documents(documents, OrderedEmbeddings())
    retriever = lc.FreshRetriever(store, freshness=freshness, k=1, shadow=options.get("shadow"))
    lc.guard(retriever | (lambda hits: hits[0].page_content), **options).invoke(QUESTION)


def ask_llamaindex(facts, freshness, **options):
    nodes = [
        TextNode(text=f"Vela costs {fact['value']} euros.", metadata=fact, embedding=[1, 1 - index])
        for index, fact in enumerate(facts)
    ]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=2))
    retriever = li.FreshRetriever(index, freshness=freshness, k=1, shadow=options.get("shadow"))
    li.guard(RetrieverQueryEngine.from_args(retriever, llm=MockLLM(max_tokens=1)), **options).query(QUESTION)


@pytest.fixture(params=[ask_langchain, ask_llamaindex])
def ask(request):
    def ask_question(*facts, **options):
        freshness = Freshness({"price": timedelta(60)}, clock=lambda: datetime(2026, 9, 1, tzinfo=UTC))
        request.param(facts, freshness, **options)

    return ask_question


@pytest.fixture(scope="module")
def exporters():
    """A process can set its providers only once, so they stay installed after this module."""
    reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA))
    metrics.set_meter_provider(MeterProvider([reader]))
    span_exporter, tracer_provider = InMemorySpanExporter(), TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    trace.set_tracer_provider(tracer_provider)
    yield reader, span_exporter
    span_exporter.shutdown()


@pytest.fixture
def collect_metrics(exporters):
    reader, span_exporter = exporters

    def collect_telemetry():
        data, spans = reader.get_metrics_data(), span_exporter.get_finished_spans()
        span_exporter.clear()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        points = {
            metric.name.removeprefix("perishable."): metric.data.data_points
            for scope in scopes
            for metric in scope.metrics
        }
        return points, {span.name: span for span in spans if span.name.startswith("perishable.")}

    collect_telemetry()
    return collect_telemetry


def test_changed_top_hit_is_counted_and_logged_with_its_sources(ask, collect_metrics, caplog):
    with caplog.at_level(logging.INFO, "perishable"):
        ask(OLD, CURRENT)
    points, spans = collect_metrics()
    assert [points[name][0].value for name in ("retrievals", "top_hit_changes", "answers")] == [1, 1, 1]
    assert "abstentions" not in points
    assert {point.attributes["perishable.stage"] for point in points["added_latency"]} == {
        "retrieve",
        "check",
    }
    assert spans["perishable.retrieve"].attributes["perishable.top_hit_changed"]
    assert spans["perishable.check"].attributes["perishable.ok"]
    assert "from [example.com/prices] to [prices.md: current" in caplog.text


def test_abstention_is_counted_by_reason_and_source_without_user_text(ask, collect_metrics):
    ask(OLD)
    points, spans = collect_metrics()
    [abstention] = points["abstentions"]
    assert dict(abstention.attributes) == {
        "perishable.mode": "live",
        "perishable.reason": "stale",
        "perishable.source": "example.com/prices",
    }
    assert "top_hit_changes" not in points
    exported = repr(points) + "".join(span.to_json() for span in spans.values())
    assert [word for word in ("Vela", "euros", "secret") if word in exported] == []


def test_fetch_is_counted(ask, collect_metrics):
    ask(OLD, reacquire=lambda _: CURRENT | {"text": "Vela costs 12 euros."})
    points, spans = collect_metrics()
    assert (points["fetches"][0].value, "abstentions" in points) == (1, False)
    assert spans["perishable.fetch"].attributes["perishable.request_count"] == 1


def test_unchecked_turn_is_counted(collect_metrics):
    store = InMemoryVectorStore(OrderedEmbeddings())
    lc.guard(lc.FreshRetriever(store, freshness=Freshness()) | (lambda _: "Hello.")).invoke("Hello!")
    assert collect_metrics()[0]["unchecked_turns"][0].value == 1


@pytest.mark.parametrize(
    ("facts", "expected"),
    [([OLD, CURRENT], (1, 0)), ([OLD, NEWER_BUT_STALE], (1, 1)), ([OLD], (1, 1)), ([CURRENT], (0, 0))],
)
def test_shadow_estimate_matches_live_mode(ask, facts, expected):
    shadow, live_verdicts = Shadow(), []
    ask(*facts, shadow=shadow)
    ask(*facts, on_verdict=live_verdicts.append)
    assert (shadow.counts["would_abstain"], shadow.counts["would_abstain_live"]) == expected
    assert shadow.counts["would_abstain_live"] == (not live_verdicts[0].ok)
