"""Three-hop questions over a synthetic graph of companies, and forecasts. A person has about six events."""

from datetime import timedelta

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.graph import TODAY, generate_companies
from benchmarks.speed.inputs import RNG
from benchmarks.speed.timing import Case, make_sync_and_async_cases
from perishable import EventGraph, Freshness

SIZES, UNIT = (200, 2_000), "people"


def generate_cases(size):
    freshness = Freshness(default_half_life=timedelta(365), clock=lambda: TODAY)

    def generate_events():
        return generate_companies(size, seed=int(RNG.integers(2**32)))[0]

    def sample_person():
        return f"Person{RNG.integers(size)}"

    def make_question():
        return f"Who is the mayor where {sample_person()}'s employer is based?"

    def index_and_retrieve(events):
        return lc.GraphRetriever(graph=EventGraph(events), freshness=freshness).invoke(make_question())

    yield Case("From events to the first answer", generate_events, index_and_retrieve)
    graph = EventGraph(generate_events())
    yield from make_sync_and_async_cases(
        "LangChain", make_question, "invoke", lc.GraphRetriever(graph=graph, freshness=freshness)
    )
    yield from make_sync_and_async_cases(
        "LlamaIndex", make_question, "retrieve", li.GraphRetriever(graph, freshness=freshness)
    )

    fitted_graphs = []
    yield Case(
        "`EventGraph.fit`",
        generate_events,
        lambda events: fitted_graphs.append(EventGraph.fit(events)),
        cold=True,
    )
    yield Case(
        "`scores` of 10 queries",
        lambda: [{"subject": sample_person(), "predicate": "employer"} for _ in range(10)],
        lambda queries: fitted_graphs[0].scores(queries, at=TODAY),
    )
