from datetime import timedelta

import pytest
from llama_index.core.agent.workflow import FunctionAgent

from perishable import Freshness, SetupError
from perishable_llamaindex import freshness_tools, guard
from support.llamaindex_apps import (
    ABSTENTION,
    FACTS,
    JON,
    NEW_PRICE,
    ON_CALL,
    PRICE,
    FakeClock,
    ScriptedLLM,
    make_freshness,
    make_index,
    make_tool_call,
)


@pytest.fixture
def freshness():
    freshness = make_freshness()
    freshness.observe(FACTS)
    return freshness


@pytest.mark.parametrize(
    ("tool_call", "answer", "as_of", "ok"),
    [
        (make_tool_call("search_facts", query=PRICE), "See [1].", None, True),
        (make_tool_call("search_facts", query=PRICE), "See [2].", None, False),
        (make_tool_call("search_facts", query=PRICE), "10 euros.", "2024-01-15", True),
        (make_tool_call("check_fact", subject="Vela", predicate="price"), "12 euros.", None, True),
        (make_tool_call("check_fact", subject="Vela", predicate="price"), "10 euros.", "2024-01-15", True),
        (make_tool_call("check_fact", subject="pager", predicate="on_call"), "Jonas.", None, False),
        (make_tool_call("check_fact", subject="Nobody", predicate="price"), "Maybe 5 euros.", None, False),
    ],
)
async def test_tool_results_are_evidence(freshness, tool_call, answer, as_of, ok):
    agent = FunctionAgent(
        llm=ScriptedLLM([tool_call], answer), tools=freshness_tools(freshness, make_index())
    )
    output = await guard(agent).run("Tell me.", as_of=as_of)
    assert output.metadata["verdict"]["checked"]
    assert str(output) == answer if ok else str(output).startswith(ABSTENTION)


async def test_scope_hides_other_tenants_from_the_model_and_the_verdict():
    freshness = Freshness(default_half_life=timedelta(days=30), scope="tenant", clock=FakeClock())
    index = make_index([NEW_PRICE | {"tenant": "a"}, JON | {"tenant": "b"}])
    with pytest.raises(SetupError, match="scope="):
        freshness_tools(freshness, index)
    model = ScriptedLLM([make_tool_call("search_facts", query=ON_CALL)], "I do not know.")
    agent = FunctionAgent(llm=model, tools=freshness_tools(freshness, index, scope={"tenant": "a"}))
    verdicts = []
    await guard(agent, on_verdict=verdicts.append).run("Who?")
    assert "Jonas" not in repr(model.calls) + repr(verdicts)
    assert "12 euros" in model.calls[1][-1].content
