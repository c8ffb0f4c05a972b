"""An agent that calls `search_facts` once, gets ten hits, and answers."""

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from llama_index.core.agent.workflow import FunctionAgent

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.answers import Scenario
from benchmarks.speed.timing import Case, make_blocking, make_sync_and_async_cases
from support.langchain_apps import ScriptedModel
from support.llamaindex_apps import ScriptedLLM, make_tool_call

SIZES, UNIT = (10, 1_000), "steps"
SEARCH = {"name": "search_facts", "args": {"query": "prices"}, "id": "1"}


def generate_cases(size):
    scenario = Scenario(size)
    yield from scenario.verify_cases(*build_langchain_cases(scenario), build_llamaindex_cases(scenario))


def build_langchain_cases(scenario):
    def generate_reply(messages):
        return (
            scenario.answer if isinstance(messages[-1], ToolMessage) else AIMessage("", tool_calls=[SEARCH])
        )

    model, tools = (
        ScriptedModel(reply=generate_reply),
        lc.freshness_tools(scenario.freshness, scenario.build_langchain_retriever()),
    )
    middleware = lc.FreshnessMiddleware(scenario.freshness, on_verdict=scenario.record_verdict)
    guarded, unguarded = create_agent(model, tools, middleware=[middleware]), create_agent(model, tools)
    return make_sync_and_async_cases(
        "LangChain middleware",
        lambda: {"messages": [scenario.create_question()]},
        "invoke",
        guarded,
        {"no guard": unguarded},
    )


def build_llamaindex_cases(scenario):
    def generate_reply(prompt):
        return scenario.answer if "euros" in prompt else make_tool_call(SEARCH["name"], **SEARCH["args"])

    tools = li.freshness_tools(scenario.freshness, scenario.build_llamaindex_retriever())
    unguarded = FunctionAgent(llm=ScriptedLLM(generate_reply), tools=tools, streaming=False)
    guarded = li.guard(unguarded, on_verdict=scenario.record_verdict)
    return Case(
        "LlamaIndex agent, async",
        scenario.create_question,
        make_blocking(guarded.run),
        {"no guard": make_blocking(unguarded.run)},
    )
