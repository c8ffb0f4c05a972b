"""Sharing of fetches between runs, and re-acquisition of documents, through every interface."""

import json
import re
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from support import llamaindex_apps
from support.guarded_runs import AGENTS, INTERFACES, GuardedApp
from support.langchain_apps import (
    ABSTENTION,
    JON,
    ON_CALL,
    TODAY,
    ScriptedModel,
    make_document,
    make_freshness,
    make_text_chain,
)

QUESTION = "How many vacation days do we get?"
SECTIONS = [
    f"The {benefit} plan is run by Norda." for benefit in ("medical", "dental", "vision", "life", "pet")
]
every_interface = pytest.mark.parametrize("interface", INTERFACES)


def build_tenant_runner(kind, get_hits, fetch_facts):
    """Return an async function that runs one guard over `get_hits()`, a list of (id, fact)."""
    freshness, llm = make_freshness(), llamaindex_apps.ScriptedLLM

    def get_nodes():
        documents = [(hit_id, make_document(fact)) for hit_id, fact in get_hits()]
        nodes = [
            TextNode(id_=hit_id, text=item.page_content, metadata=item.metadata) for hit_id, item in documents
        ]
        return [NodeWithScore(node=node, score=1) for node in nodes]

    def get_documents(question):
        return [Document(hit.text, id=hit.node_id, metadata=hit.metadata) for hit in get_nodes()]

    class TenantRetriever(BaseRetriever):
        def _retrieve(self, query_bundle):
            return get_nodes()

    def search(query: str) -> str:
        """Search."""
        return json.dumps([fact for _, fact in get_hits()])

    def call_or_answer(messages):
        call = {"name": "search", "args": {"query": ""}, "id": "1"}
        return "Jon." if len(messages) > 1 else AIMessage("", tool_calls=[call])

    if kind == "chain":
        retriever = lc.FreshRetriever(RunnableLambda(get_documents), freshness=freshness)
        return lc.guard(make_text_chain(retriever), reacquire=fetch_facts).ainvoke
    if kind == "engine":
        retriever = li.FreshRetriever(TenantRetriever(), freshness=freshness)
        return li.guard(llamaindex_apps.make_engine(llm("Jon."), retriever), reacquire=fetch_facts).aquery
    if kind == "middleware":
        middleware = [lc.FreshnessMiddleware(freshness, reacquire=fetch_facts)]
        agent = create_agent(ScriptedModel(reply=call_or_answer), [tool(search)], middleware=middleware)
        return lambda question: agent.ainvoke({"messages": [question]})
    model = llm(
        lambda prompt: "Jon." if "Jon" in prompt else llamaindex_apps.make_tool_call("search", query="")
    )
    return li.guard(FunctionAgent(llm=model, tools=[search]), freshness=freshness, reacquire=fetch_facts).run


@pytest.mark.parametrize(
    ("kind", "difference", "expected_fetch_count"),
    [
        *((kind, "nothing", 1) for kind in ("chain", "engine", "middleware", "agent")),
        *((kind, "metadata", 2) for kind in ("chain", "engine", "middleware", "agent")),
        *((kind, difference, 2) for kind in ("chain", "engine") for difference in ("id", "empty retrieval")),
    ],
)
async def test_fetch_is_shared_only_for_an_identical_hit(kind, difference, expected_fetch_count):
    fetches = []

    def get_hits():
        hit_id = customer if difference == "id" else "1"
        fact = JON | {"customer": customer if difference == "metadata" else ""}
        return [] if difference == "empty retrieval" else [(hit_id, fact)]

    run = build_tenant_runner(kind, get_hits, fetches.append)
    for customer in "ab":  # noqa: B007 (`get_hits` reads it)
        await run(ON_CALL)
    assert len(fetches) == expected_fetch_count


def make_chunks(day_count, time, **metadata):
    texts = [*SECTIONS, f"Vacation is {day_count} days.", "Unused vacation days expire in March."]
    return [{"text": text, "time": time, "source": "hr/benefits.md", **metadata} for text in texts]


def answer_from_last_fact(prompt):
    day_counts = re.findall(r"Vacation is (\d+) days", prompt)
    return (
        f"You get {day_counts[-1]} days. Unused vacation days expire in March." if day_counts else "Unknown."
    )


def make_document_app(interface, result, document=None, **options):
    requests = []

    def fetch_facts(new_requests):
        requests.append(new_requests)
        return result

    freshness = make_freshness(default_half_life=timedelta(60), document=document)
    chunks = make_chunks(18, "2024-01-01", page="benefits")
    options = {"reacquire": fetch_facts, "cooldown": 0, **options}
    return GuardedApp(interface, chunks, freshness, [answer_from_last_fact], options), requests


@every_interface
@pytest.mark.parametrize("document", [None, "page"])
async def test_new_content_is_requested_once_and_searched_for_the_question(interface, document):
    new_chunks = [{"text": chunk["text"]} for chunk in make_chunks(20, None)]
    app, requests = make_document_app(interface, new_chunks, document)
    assert (await app.run(QUESTION)).startswith("You get 20 days.")
    [[request]] = requests
    assert (request.document, request.source) == (
        "benefits" if document else "hr/benefits.md",
        "hr/benefits.md",
    )
    assert (request.question, len(request.passages)) == (QUESTION, 2)
    assert SECTIONS[-1] not in app.prompts[-1]


@every_interface
@pytest.mark.parametrize("document", [None, "page"])
async def test_unchanged_verifies_the_document_for_later_runs(interface, document):
    app, requests = make_document_app(interface, "unchanged", document)
    assert [(await app.run(QUESTION))[:16] for _ in range(2)] == ["You get 18 days."] * 2
    assert len(requests) == 1 and app.verdicts[0].steps[0].evidence[0].confirmed == TODAY


@every_interface
async def test_deleted_document_gives_an_abstention(interface):
    app, _ = make_document_app(interface, "deleted")
    assert (await app.run(QUESTION)).startswith(ABSTENTION)
    assert ("hr/benefits.md was deleted" in app.prompts[-1]) == (interface in AGENTS)
    assert app.freshness.assess(make_chunks(18, "2024-01-01"))[0].validity == 0


@pytest.mark.parametrize("result", [None, [], "changed"])
async def test_inconclusive_result_verifies_nothing(result):
    app, _ = make_document_app("invoke", result)
    assert (await app.run(QUESTION)).startswith(ABSTENTION)
    assert app.freshness.assess(make_chunks(18, "2024-01-01"))[0].status == "stale"


async def test_new_content_with_an_old_modification_time_is_a_new_revision():
    app, _ = make_document_app("invoke", make_chunks(20, "2024-01-01"))
    assert (await app.run(QUESTION)).startswith("You get 20 days.")
    assert app.freshness.assess(make_chunks(18, "2024-01-01"))[5].validity == 0
