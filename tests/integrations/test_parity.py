"""The two integrations have the same modules, public names, options and defaults."""

import inspect
from datetime import timedelta
from pathlib import Path
from typing import get_type_hints

import pytest
from langchain_core.retrievers import BaseRetriever
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import EventGraph, Freshness
from perishable.graph.retrieval import PathOptions
from perishable.guard.policy import GuardOptions, Policy
from perishable.retrieval.options import RankingOptions
from support import langchain_apps, llamaindex_apps

# Names that follow a framework's convention, and names that only one framework needs.
EQUIVALENT_NAMES = {"FreshnessCompressor": "FreshnessPostprocessor", "ValidityCallback": "ValidityHandler"}
ONLY_LANGCHAIN = {"FreshnessMiddleware", "MemoryRetriever", "document_prompt", "format_docs"}
ONLY_LLAMAINDEX = {"VerdictEvent"}
FRAMEWORK_ARGUMENTS = {
    "record_manager",
    "vectorstore",
    "search_type",
    "index",
    "runnable",
    "engine",
    "search_kwargs",
}
FORWARDED_OPTIONS = {li.FreshRetriever: RankingOptions, li.GraphRetriever: PathOptions}
SHARED = sorted(set(lc.__all__) - ONLY_LANGCHAIN)


def get_option_defaults(component):
    """Each option's default."""
    if hasattr(component, "model_fields") and component is not li.TemporalEmbeddings:
        inherited = {*BaseRetriever.model_fields, *BaseNodePostprocessor.model_fields}
        fields = {name: field for name, field in component.model_fields.items() if name not in inherited}
        found = {name: ... if field.is_required() else field.default for name, field in fields.items()}
    else:
        parameters = inspect.signature(
            component.__init__ if inspect.isclass(component) else component
        ).parameters
        found = {
            name: ... if item.default is item.empty else item.default for name, item in parameters.items()
        }
    if component in FORWARDED_OPTIONS:
        del found["options"]
        found |= get_option_defaults(FORWARDED_OPTIONS[component])
    return {name: default for name, default in found.items() if name not in {"self", *FRAMEWORK_ARGUMENTS}}


def test_module_names_match():
    def list_modules(package):
        directory = Path(package.__file__).parent
        return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.py"))

    assert list_modules(lc) == list_modules(li)


def test_public_names_match():
    assert {EQUIVALENT_NAMES.get(name, name) for name in SHARED} == set(li.__all__) - ONLY_LLAMAINDEX


@pytest.mark.parametrize("name", SHARED)
def test_options_and_defaults_match(name):
    assert get_option_defaults(getattr(lc, name)) == get_option_defaults(
        getattr(li, EQUIVALENT_NAMES.get(name, name))
    )


def test_every_guard_takes_the_options_of_the_policy():
    assert set(inspect.signature(Policy).parameters) == set(GuardOptions.__annotations__)
    for guard in (lc.guard, li.guard, lc.FreshnessMiddleware.__init__):
        assert get_type_hints(guard)["options"].__args__ == (GuardOptions,)


def test_tool_schemas_match():
    freshness = langchain_apps.make_freshness()
    langchain_tools = lc.freshness_tools(freshness, langchain_apps.make_store(), allow_observe=True)
    llamaindex_tools = [
        item.metadata
        for item in li.freshness_tools(freshness, llamaindex_apps.make_index(), allow_observe=True)
    ]
    assert [(item.name, item.description, list(item.args)) for item in langchain_tools] == [
        (item.name, item.description, list(item.fn_schema.model_fields)) for item in llamaindex_tools
    ]


def run_in_both(facts=(langchain_apps.JON,), reply="Jon.", **options):
    """The text and the verdict that each framework gives."""
    chain = langchain_apps.make_message_chain(
        langchain_apps.make_retriever(*facts), langchain_apps.make_model(reply)
    )
    engine = llamaindex_apps.make_engine(
        llamaindex_apps.ScriptedLLM(reply),
        llamaindex_apps.make_retriever(facts, langchain_apps.make_freshness()),
    )
    message = lc.guard(chain, **options).invoke(langchain_apps.ON_CALL)
    response = li.guard(engine, **options).query(langchain_apps.ON_CALL)
    return (message.text, message.response_metadata["verdict"]), (str(response), response.metadata["verdict"])


def test_abstention_and_verdict_match():
    langchain, llamaindex = run_in_both()
    assert langchain == llamaindex and langchain[0].startswith(langchain_apps.ABSTENTION)


def test_on_stale_text_is_returned_in_the_response_type():
    assert [text for text, _ in run_in_both(on_stale=lambda verdict: "Ask ops.")] == ["Ask ops."] * 2


MIRA = langchain_apps.make_document(langchain_apps.MIRA)
MIRA_NODE = TextNode(text=MIRA.page_content, metadata=MIRA.metadata)


@pytest.mark.parametrize("found", [MIRA, [MIRA], MIRA_NODE, (MIRA_NODE,), langchain_apps.MIRA])
def test_reacquire_accepts_documents_nodes_and_mappings(found):
    for text, verdict in run_in_both(reply="Mira.", reacquire=lambda requests: found):
        assert (text, verdict["confidence_bound"]) == ("Mira.", 1)


def test_k_defaults_to_that_of_the_wrapped_search():
    facts = [
        langchain_apps.make_fact(f"item {number}", "price", number, "2026-08-30") for number in range(12)
    ]
    store, index, freshness = (
        langchain_apps.make_store(*facts),
        llamaindex_apps.make_index(facts),
        langchain_apps.make_freshness(),
    )

    def count_hits(langchain, llamaindex, k=None):
        return {
            len(lc.FreshRetriever(langchain, freshness=freshness).invoke("price", k=k)),
            len(li.FreshRetriever(llamaindex, freshness=freshness).retrieve("price", k=k)),
        }

    top_seven = store.as_retriever(search_kwargs={"k": 7}), index.as_retriever(similarity_top_k=7)
    opaque = top_seven[0].with_config(), li.FreshRetriever(top_seven[1], freshness=freshness)
    assert count_hits(store, index) == {4}
    assert count_hits(*top_seven) == count_hits(*opaque) == {7}
    assert count_hits(*top_seven, k=9) == {9}
    assert len(lc.FreshRetriever(store, freshness=freshness, search_kwargs={"k": 2}).invoke("price")) == 2
    assert (
        len(
            li.FreshRetriever(index, freshness=freshness, search_kwargs={"similarity_top_k": 2}).retrieve(
                "price"
            )
        )
        == 2
    )


async def test_scoped_search_tool_expands_past_other_tenants():
    facts = [
        langchain_apps.make_fact("Vela", "price", number, "2026-08-30", tenant=f"t{number}")
        for number in range(40)
    ]
    facts.append(
        langchain_apps.make_fact("Vela", "rate", "99 euros a month, net", "2026-08-30", tenant="acme")
    )
    freshness = Freshness(
        default_half_life=timedelta(days=30), scope="tenant", clock=llamaindex_apps.FakeClock()
    )
    langchain = lc.freshness_tools(freshness, langchain_apps.make_store(*facts), scope={"tenant": "acme"})[0]
    llamaindex = li.freshness_tools(freshness, llamaindex_apps.make_index(facts), scope={"tenant": "acme"})[0]
    found = [langchain.invoke(langchain_apps.PRICE), await langchain.ainvoke(langchain_apps.PRICE)]
    found += [llamaindex.call(langchain_apps.PRICE), await llamaindex.acall(langchain_apps.PRICE)]
    assert set(map(str, found)) == {f"[1] (current, as of 2026-08-30) {facts[-1]['text']}"}


def test_search_tool_preserves_graph_paths():
    hops = [("Mira", "employer", "Pell", "2018-01-01"), ("Pell", "city", "Tarn", "2026-08-30")]
    graph = EventGraph([langchain_apps.make_fact(*hop) for hop in hops])
    freshness = Freshness(default_half_life=timedelta(days=30), clock=llamaindex_apps.FakeClock())
    question = "What is the city of the employer of Mira?"
    langchain = lc.freshness_tools(freshness, lc.GraphRetriever(graph=graph, freshness=freshness))[0].invoke(
        question
    )
    llamaindex = li.freshness_tools(freshness, li.GraphRetriever(graph, freshness=freshness))[0](question)
    assert langchain == str(llamaindex)
    assert langchain.startswith("[1] (stale") and langchain.splitlines()[0].endswith("is Tarn.")
