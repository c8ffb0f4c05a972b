"""A tool call whose arguments rest on a failing fact does not run."""

from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import create_retriever_tool, tool
from langgraph.checkpoint.memory import InMemorySaver

from perishable import Shadow
from perishable_langchain import FreshnessMiddleware, guard
from support.guarded_runs import AGENTS, GuardedApp, ToolCall
from support.langchain_apps import (
    ABSTENTION,
    NEW_PRICE,
    OLD_PRICE,
    TODAY,
    ScriptedModel,
    make_freshness,
    make_retriever,
    make_text_chain,
)

QUESTION = "Charge me the price of Vela."
CHARGE_10, CHARGE_12 = ToolCall("charge", {"euros": 10}), ToolCall("charge", {"euros": 12})
every_agent = pytest.mark.parametrize("interface", AGENTS)


def make_charging_model(euros):
    calls = [("search", {"query": QUESTION}), ("charge", {"euros": euros})]
    replies = iter(
        [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    )
    return ScriptedModel(reply=lambda messages: next(replies, "Done."))


async def run_agent(interface, facts, *replies, **options):
    """Return the app, its answer, and the amounts that were charged."""
    charges = []

    def charge(euros: int) -> str:
        charges.append(euros)
        return "Charged."

    def get_price(product: str) -> dict:
        return NEW_PRICE

    app = GuardedApp(interface, facts, make_freshness(), list(replies), options, [charge, get_price])
    return app, await app.run(QUESTION), charges


@every_agent
@pytest.mark.parametrize("on_stale", ["abstain", "caveat"])
async def test_stale_argument_blocks_the_call_and_names_what_to_fetch(interface, on_stale):
    app, _, charges = await run_agent(interface, [OLD_PRICE], CHARGE_10, "Done.", on_stale=on_stale)
    assert charges == [] and [verdict.ok for verdict in app.verdicts] == [False]
    assert "The call was not run" in app.prompts[-1]
    assert "The price of Vela is stale (last confirmed 2024-01-01" in app.prompts[-1]


@every_agent
async def test_replaced_value_blocks_the_call(interface):
    assert (await run_agent(interface, [OLD_PRICE, NEW_PRICE], CHARGE_10, CHARGE_12, "Done."))[2] == [12]


@every_agent
async def test_agent_recovers_by_fetching_the_fact_again(interface):
    replies = CHARGE_10, ToolCall("get_price", {"product": "Vela"}), CHARGE_12, "I charged 12 euros."
    _, answer, charges = await run_agent(interface, [OLD_PRICE], *replies)
    assert (answer, charges) == ("I charged 12 euros.", [12])


@every_agent
@pytest.mark.parametrize(("second_call", "expected"), [(CHARGE_12, [12]), (CHARGE_10, [])])
async def test_reacquire_regenerates_a_blocked_call(interface, second_call, expected):
    replies = CHARGE_10, second_call, "It is 12 euros."
    app, answer, charges = await run_agent(interface, [OLD_PRICE], *replies, reacquire=lambda _: NEW_PRICE)
    assert (answer, charges) == ("It is 12 euros.", expected)
    assert all(NEW_PRICE["text"] in prompt for prompt in app.prompts[2:])


@every_agent
@pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
@pytest.mark.parametrize("options", [{"shadow": Shadow()}, {"on_stale": "warn"}], ids=["shadow", "warn"])
async def test_shadow_and_warn_block_no_call(interface, options):
    assert (await run_agent(interface, [OLD_PRICE], CHARGE_10, "Done.", **options))[2] == [10]


@pytest.mark.parametrize(("days", "expected"), [(1, [12]), (200, [])])
def test_call_is_checked_again_when_an_interrupted_run_resumes(days, expected):
    charges, now, config = [], [TODAY], {"configurable": {"thread_id": "1"}}

    @tool
    def charge(euros: int) -> str:
        """Charge the customer."""
        return str(charges.append(euros))

    freshness = make_freshness(clock=lambda: now[0])
    agent = create_agent(
        make_charging_model(12),
        [create_retriever_tool(make_retriever(NEW_PRICE, freshness=freshness), "search", "Search."), charge],
        middleware=[FreshnessMiddleware(freshness)],
        checkpointer=InMemorySaver(),
        interrupt_before=["tools"],
    )
    agent.invoke({"messages": [QUESTION]}, config)
    agent.invoke(None, config)
    now[0] += timedelta(days)
    agent.invoke(None, config)
    assert charges == expected


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_guarded_chain_stops_before_a_tool_with_a_stale_argument(method):
    messages = []

    @tool
    def send(text: str) -> str:
        """Send a message."""
        messages.append(text)
        return text

    async def run_chain(**options):
        chain = guard(make_text_chain(make_retriever(OLD_PRICE)) | send, **options)
        return await chain.ainvoke(QUESTION) if method == "ainvoke" else chain.invoke(QUESTION)

    assert (await run_chain(on_stale=lambda verdict: verdict.message)).startswith(
        ABSTENTION
    ) and messages == []
    assert await run_chain(reacquire=lambda requests: NEW_PRICE) == "Surely it is 12 euros."
    assert messages == ["Surely it is 12 euros."]


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_guard_around_an_agent_abstains_before_the_call(method):
    charges = []

    @tool
    def charge(euros: int) -> str:
        """Charge the customer."""
        return str(charges.append(euros))

    search = create_retriever_tool(make_retriever(OLD_PRICE), "search", "Search.")
    agent, state = guard(create_agent(make_charging_model(10), [search, charge])), {"messages": [QUESTION]}
    state = await agent.ainvoke(state) if method == "ainvoke" else agent.invoke(state)
    assert charges == [] and state["messages"][-1].text.startswith(ABSTENTION)


def test_blocked_direct_tool_gives_the_abstention():
    @tool(return_direct=True)
    def charge(euros: int) -> str:
        """Charge the customer."""
        return "Charged."

    tools = [create_retriever_tool(make_retriever(OLD_PRICE), "search", "Search."), charge]
    agent = create_agent(make_charging_model(10), tools, middleware=[FreshnessMiddleware(make_freshness())])
    assert agent.invoke({"messages": [QUESTION]})["messages"][-1].text.startswith(ABSTENTION)
