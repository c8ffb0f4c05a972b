"""The agent tools, in both frameworks, sync and async."""

import asyncio

import pytest

from perishable import SetupError
from support.stores import FRAMEWORKS, QUESTION, make_distractors, make_fact, make_freshness

NOTHING = "Nothing was found."


@pytest.fixture(
    params=[(framework, mode) for framework in FRAMEWORKS for mode in ("sync", "async")], ids=" ".join
)
def make_tools(request, make_app):
    """Return a factory for `call_tool(name, **arguments) -> str`, over a store and a history of `items`."""
    framework, mode = request.param

    def create_tools(items, freshness, make_source=lambda app: app.source, **options):
        app = make_app(f"{framework} memory", items)
        freshness.observe([item.metadata for item in items if "subject" in item.metadata])
        tools = app.package.freshness_tools(freshness, make_source(app), allow_observe=True, **options)
        tools = dict(
            zip(["search_facts", "check_fact", "list_stale_facts", "record_fact"], tools, strict=True)
        )

        def call_tool(name, **arguments):
            tool = tools[name]
            if framework == "langchain":
                return asyncio.run(tool.ainvoke(arguments)) if mode == "async" else tool.invoke(arguments)
            return str(asyncio.run(tool.acall(**arguments)) if mode == "async" else tool.call(**arguments))

        return call_tool

    return create_tools


def make_filtered_retriever(app):
    return app.make_plain_retriever(**app.make_filter("a"))


def test_tools_search_check_list_and_record(make_tools):
    items = [
        make_fact("Vela", "10", 900, 0.9),
        make_fact("Vela", "12", 7, 0.8),
        make_fact("Lyra", "5", 365, 0.1),
    ]
    call_tool = make_tools(items, make_freshness())
    assert call_tool("search_facts", query=QUESTION).startswith(
        "[1] (current, as of 2026-08-25) Vela price 12"
    )
    assert (
        call_tool("check_fact", subject="Vela", predicate="Price")
        == "[1] (current, as of 2026-08-25) The price of Vela is 12."
    )
    assert call_tool("check_fact", subject="Orvik", predicate="price") == NOTHING
    assert call_tool("list_stale_facts") == "- The price of Lyra: stale (2025-09-01)"
    assert call_tool("record_fact", subject="Lyra", predicate="price", value=" ").startswith(
        "Nothing was recorded"
    )
    assert call_tool("record_fact", subject="Lyra", predicate="price", value="6") == "Recorded."
    assert call_tool("list_stale_facts") == "Nothing in the history needs to be fetched again."


@pytest.mark.parametrize("framework", FRAMEWORKS.values())
def test_optional_tools_are_omitted_by_default(framework):
    tools = framework.package.freshness_tools(make_freshness())
    assert [(tool.metadata or tool).name for tool in tools] == ["check_fact", "list_stale_facts"]


def test_as_of_a_date_includes_that_whole_day():
    freshness = make_freshness()
    for value, time in (10, "2026-08-01"), (12, "2026-08-30T10:00"):
        freshness.observe({"subject": "Vela", "predicate": "price", "value": value, "time": time})
    check_fact, _ = FRAMEWORKS["langchain"].package.freshness_tools(freshness)
    result = check_fact.invoke(
        {"subject": "Vela", "predicate": "price"}, {"metadata": {"as_of": "2026-08-30"}}
    )
    assert result.endswith("The price of Vela is 12.")


def test_stale_document_is_listed_by_its_source(make_tools):
    freshness = make_freshness(document="source")
    freshness.observe({"source": "a/b.md", "text": "The allowance is 40 euros.", "time": "2012-01-01"})
    call_tool = make_tools(make_distractors(1), freshness)
    assert call_tool("list_stale_facts") == "- The document a/b.md: stale (2012-01-01)"


def test_empty_history_is_not_reported_as_current(make_tools):
    assert make_tools(make_distractors(1), make_freshness())("list_stale_facts").startswith(
        "No history is kept"
    )


def test_every_tool_obeys_the_retriever_filter(make_tools):
    visible = [make_fact("Vela", "10", 365, 0.5, tenant="a"), make_fact("Orvik", "80", 7, 0.4, tenant="a")]
    hidden, freshness = make_fact("Lyra", "777", 900, 0.9, tenant="b"), make_freshness()
    call_tool = make_tools([*visible, hidden], freshness, make_filtered_retriever)
    assert "777" not in call_tool("search_facts", query=QUESTION)
    assert call_tool("check_fact", subject="Lyra", predicate="price") == NOTHING
    assert (
        call_tool("check_fact", subject="Orvik", predicate="price")
        == f"[1] (current, as of 2026-08-25) {visible[1].text}"
    )
    assert call_tool("list_stale_facts") == "- The price of Vela: stale, as of 2025-09-01"
    assert call_tool("record_fact", subject="Lyra", predicate="price", value="1").startswith(
        "Nothing was recorded"
    )
    assert call_tool("record_fact", subject="Vela", predicate="price", value="11") == "Recorded."
    assert [evidence.status for evidence in freshness.assess([visible[0].metadata, hidden.metadata])] == [
        "superseded",
        "stale",
    ]


def test_check_fact_hides_a_filtered_value_of_a_visible_concept(make_tools):
    items = [make_fact("Vela", "10", 30, 0.5, tenant="a"), make_fact("Vela", "777", 1, 0.9, tenant="b")]
    call_tool = make_tools(items, make_freshness(scope=()), make_filtered_retriever)
    result = call_tool("check_fact", subject="Vela", predicate="price")
    assert items[0].text in result and "777" not in result


def test_scope_excludes_other_tenants_and_hits_without_the_key(make_tools):
    own = make_fact("Vela", "10", 365, 0.1, tenant="a")
    others = [make_fact("Vela", "777", 400, 0.8, tenant=f"t{index}") for index in range(40)]
    freshness = make_freshness(scope="tenant")
    call_tool = make_tools([own, *others, *make_distractors(3, 0.9)], freshness, scope={"tenant": "a"})
    assert call_tool("search_facts", query=QUESTION) == f"[1] (stale, as of 2025-09-01) {own.text}"
    assert "777" not in call_tool("check_fact", subject="Vela", predicate="price")
    assert call_tool("list_stale_facts") == "- The price of Vela: stale (2025-09-01)"
    call_tool("record_fact", subject="Vela", predicate="price", value="11")
    assert [evidence.status for evidence in freshness.assess([own.metadata, others[0].metadata])] == [
        "superseded",
        "stale",
    ]


def test_missing_scope_value_raises(make_tools):
    with pytest.raises(SetupError, match="scope="):
        make_tools(make_distractors(1), make_freshness(scope="tenant"))("list_stale_facts")
