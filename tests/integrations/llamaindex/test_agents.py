import json
from datetime import timedelta

import pytest
from llama_index.core.agent.workflow import (
    AgentStream,
    AgentWorkflow,
    CodeActAgent,
    FunctionAgent,
    ReActAgent,
)
from llama_index.core.memory import ChatMemoryBuffer, Memory
from llama_index.core.tools import FunctionTool, QueryEngineTool, RetrieverTool
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from pydantic import BaseModel

from perishable import SetupError, Shadow, StaleEvidenceError
from perishable_llamaindex import ValidityHandler, guard
from support.llamaindex_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    FakeClock,
    ListMemory,
    ScriptedLLM,
    make_engine,
    make_freshness,
    make_index,
    make_retriever,
    make_tool_call,
)


@pytest.fixture(params=[FunctionAgent, ReActAgent])
def make_agent(request):
    """A script's item is an answer, or (words, query) for a call of the tool `lookup`."""

    def to_reply(item):
        if request.param is FunctionAgent:
            return item if isinstance(item, str) else [item[0], make_tool_call("lookup", input=item[1])]
        if isinstance(item, str):
            return f"Thought: I can answer.\nAnswer: {item}"
        return f"Thought: {item[0]}\nAction: lookup\nAction Input: {json.dumps({'input': item[1]})}"

    def make_agent(tool, *script, **options):
        return request.param(llm=ScriptedLLM(*map(to_reply, script)), tools=[tool], **options)

    return make_agent


def call_lookup(query):
    return "Let me see.", query


def make_search_tool(**options):
    return RetrieverTool.from_defaults(make_retriever(**options), name="lookup")


def make_tool(result, tool_inputs=None, **options):
    def lookup(input: str):
        """Looks it up."""
        if tool_inputs is not None:
            tool_inputs.append(input)
        return result(input) if callable(result) else result

    return FunctionTool.from_defaults(lookup, **options)


async def collect_events(handler):
    return [event async for event in handler.stream_events()], await handler


TOOLS = {
    "retriever": make_search_tool,
    "query engine": lambda: QueryEngineTool.from_defaults(make_engine(ScriptedLLM()), name="lookup"),
    "guarded engine": lambda: QueryEngineTool.from_defaults(guard(make_engine(ScriptedLLM())), name="lookup"),
    "plain retriever": lambda: RetrieverTool.from_defaults(
        make_index([NEW_PRICE, JON]).as_retriever(), name="lookup"
    ),
    "text of a search": lambda: make_tool(
        lambda query: str([item.text for item in make_retriever().retrieve(query)])
    ),
    "nodes": lambda: make_tool(list(make_index().docstore.docs.values())),
    "mappings": lambda: make_tool({"rows": [NEW_PRICE, JON]}),
    "json": lambda: make_tool(json.dumps([NEW_PRICE, JON])),
}


@pytest.mark.parametrize("tool", TOOLS)
async def test_tool_results_are_evidence(make_agent, tool):
    script = call_lookup(PRICE), "It is 12 euros.", call_lookup(ON_CALL), "Page Jonas."
    guarded = guard(make_agent(TOOLS[tool](), *script), freshness=make_freshness())
    passed = await guarded.run(PRICE)
    assert str(passed) == "It is 12 euros." and passed.metadata["verdict"]["checked"]
    rejected = await guarded.run(ON_CALL)
    assert str(rejected).startswith(ABSTENTION)
    assert rejected.metadata["verdict"]["reacquire"][0]["subject"] == "pager"


@pytest.mark.parametrize("streaming", [True, False])
async def test_rejected_answer_is_in_no_event_memory_or_context(make_agent, streaming):
    script = call_lookup(ON_CALL), ("Surely Jonas has it.", ON_CALL), "Surely Jonas is the one."
    guarded = guard(make_agent(make_search_tool(), *script, streaming=streaming))
    context = Context(guarded)
    events, output = await collect_events(guarded.run(ON_CALL, ctx=context, memory=ListMemory()))
    assert str(output).startswith(ABSTENTION)
    assert "Surely" not in repr(events) + json.dumps(context.to_dict())
    assert (
        ABSTENTION in "".join(item.delta for item in events if isinstance(item, AgentStream))
    ) is streaming
    assert ABSTENTION in (await context.store.get("memory")).get_all()[-1].content


async def test_original_agent_is_not_modified(make_agent):
    unguarded = make_agent(make_search_tool(), call_lookup(ON_CALL), "Page Jonas.")
    assert isinstance(guard(unguarded), type(unguarded))
    assert str(await unguarded.run(ON_CALL)) == "Page Jonas."


@pytest.mark.parametrize(
    ("script", "is_unbuffered"), [([], True), ([call_lookup(PRICE)], True), ([call_lookup(ON_CALL)], False)]
)
async def test_tokens_are_buffered_only_if_a_hit_could_fail(make_agent, script, is_unbuffered):
    unguarded = make_agent(
        make_search_tool(facts=[NEW_PRICE, JON], k=1 if is_unbuffered else 2),
        *script,
        "It is 12 euros. " * 30 + "Done.",
    )
    token_counts = [
        len(unguarded.llm.streamed)
        async for event in guard(unguarded).run(PRICE).stream_events()
        if isinstance(event, AgentStream) and "euros" in event.delta
    ]
    assert len(token_counts) == 30 and (token_counts[0] < token_counts[-1]) is is_unbuffered


async def test_small_talk_passes_as_unchecked(make_agent):
    output = await guard(make_agent(make_search_tool(), "Hello!")).run("Hi.")
    assert str(output) == "Hello!" and output.metadata["verdict"]["checked"] is False


async def test_as_of_reaches_the_tools(make_agent):
    output = await guard(make_agent(make_search_tool(), call_lookup(PRICE), "10 euros.")).run(
        PRICE, as_of="2024-01-15"
    )
    assert str(output) == "10 euros."


@pytest.mark.parametrize("storage", ["context", "messages"])
@pytest.mark.parametrize(("later", "ok"), [("a day", True), ("a season", False), ("a change", False)])
async def test_previous_turn_evidence_ages_and_survives_serialization(make_agent, storage, later, ok):
    clock = FakeClock()
    freshness = make_freshness(clock)
    first = guard(make_agent(make_search_tool(freshness=freshness), call_lookup(PRICE), "It is 12 euros."))
    context = Context(first)
    memory = Memory.from_defaults() if storage == "messages" else ListMemory()
    await first.run(PRICE, ctx=context, memory=memory)

    clock.now += timedelta(days=90 if later == "a season" else 1)
    if later == "a change":
        freshness.observe([NEW_PRICE | {"value": "15 euros", "time": "2026-09-02"}])
    second = guard(make_agent(make_search_tool(freshness=freshness), "As I said, 12 euros."))
    if storage == "context":
        restored = {"ctx": Context.from_dict(second, json.loads(json.dumps(context.to_dict())))}
    else:
        restored = {"chat_history": [json.loads(item.model_dump_json()) for item in await memory.aget_all()]}
    verdict = (await second.run("Once more?", **restored)).metadata["verdict"]
    assert (verdict["ok"], verdict["checked"]) == (ok, True)
    assert not any("freshness" in item.additional_kwargs for item in second.llm.calls[0])


@pytest.mark.parametrize(("days", "ok"), [(1, True), (90, False)])
async def test_evidence_ages_while_a_serialized_turn_awaits_input(days, ok):
    charges = []

    async def confirm(ctx: Context, euros: int):
        """Asks the user, and then charges them."""
        await ctx.wait_for_event(HumanResponseEvent, waiter_event=InputRequiredEvent(), waiter_id="confirm")
        charges.append(euros)
        return "Go on."

    clock = FakeClock()
    model = ScriptedLLM(
        [make_tool_call("lookup", input=PRICE)], [make_tool_call("confirm", euros=12)], "It is 12 euros."
    )
    guarded = guard(
        FunctionAgent(llm=model, tools=[make_search_tool(freshness=make_freshness(clock)), confirm])
    )
    handler = guarded.run(PRICE, memory=ListMemory())
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    saved = json.dumps(handler.ctx.to_dict())
    await handler.cancel_run()

    clock.now += timedelta(days=days)
    handler = guarded.run(ctx=Context.from_dict(guarded, json.loads(saved)))
    handler.ctx.send_event(HumanResponseEvent())
    assert (await handler).metadata["verdict"]["ok"] is ok
    assert charges == ([12] if ok else [])


@pytest.mark.parametrize("guarded", [True, False])
async def test_handler_records_an_agent(make_agent, guarded):
    unguarded = make_agent(make_search_tool(), call_lookup(PRICE), "Ask Jonas.")
    with ValidityHandler() as handler:
        await (guard(unguarded) if guarded else unguarded).run(PRICE)
    assert [item.subject for item in handler.verdict.reacquire] == ["pager"]


async def test_stale_evidence_of_a_previous_turn_fails_only_if_used(make_agent):
    guarded, memory = (
        guard(make_agent(make_search_tool(), call_lookup(ON_CALL), "Jonas.", "Goodbye!")),
        Memory.from_defaults(),
    )
    assert str(await guarded.run(ON_CALL, memory=memory)).startswith(ABSTENTION)
    assert str(await guarded.run("Bye.", memory=memory)) == "Goodbye!"


@pytest.mark.parametrize(
    ("second_reply", "ok"), [("Page Mira.", True), ("Page Jonas.", False), (call_lookup("x"), False)]
)
async def test_reacquire_repeats_only_the_model_call(make_agent, second_reply, ok):
    tool_inputs, memory = [], ChatMemoryBuffer.from_defaults()
    unguarded = make_agent(make_tool([JON], tool_inputs), call_lookup(ON_CALL), "Surely Jonas.", second_reply)
    guarded = guard(unguarded, freshness=make_freshness(), reacquire=lambda requests: [MIRA])
    events, output = await collect_events(guarded.run(ON_CALL, memory=memory))
    assert str(output) == second_reply if ok else str(output).startswith(ABSTENTION)
    assert tool_inputs == [ON_CALL] and len(unguarded.llm.calls) == 3
    assert MIRA["text"] in unguarded.llm.calls[2][-1].content
    assert "Surely" not in repr(events) + repr(memory.get_all())


async def test_confirming_fetch_lets_the_answer_pass(make_agent):
    unguarded = make_agent(make_search_tool(), call_lookup(ON_CALL), "Page Jonas.")
    output = await guard(unguarded, reacquire=lambda requests: JON | {"time": "2026-09-01"}).run(ON_CALL)
    assert str(output) == "Page Jonas."


async def test_stop_early_ends_the_turn_before_the_tool_runs(make_agent):
    tool_inputs = []
    unguarded = make_agent(
        make_tool([JON], tool_inputs), call_lookup(ON_CALL), ("I will page Jonas.", "page Jonas"), "Done."
    )
    output = await guard(unguarded, freshness=make_freshness(), stop_early=True).run(ON_CALL)
    assert str(output).startswith(ABSTENTION) and tool_inputs == [ON_CALL]


async def test_context_is_reusable_after_stale_evidence_error(make_agent):
    guarded = guard(
        make_agent(make_search_tool(), call_lookup(ON_CALL), "Surely Jonas.", "Goodbye!"), on_stale="raise"
    )
    context = Context(guarded)
    with pytest.raises(StaleEvidenceError):
        await guarded.run(ON_CALL, ctx=context)
    assert str(await guarded.run("Bye.", ctx=context)) == "Goodbye!"
    assert "Surely" not in repr((await context.store.get("memory")).get_all())


async def test_failed_search_counts_as_an_empty_retrieval(make_agent):
    undated = {key: value for key, value in JON.items() if key != "time"}
    output = await guard(
        make_agent(make_search_tool(facts=[undated]), call_lookup(ON_CALL), "Probably Ann.")
    ).run(ON_CALL)
    assert str(output).startswith(ABSTENTION)


@pytest.mark.parametrize(
    ("question", "answer", "ok"), [(PRICE, "12 euros.", True), (ON_CALL, "Surely Jonas.", False)]
)
async def test_direct_tool_result_is_checked_as_the_answer(make_agent, question, answer, ok):
    tool = QueryEngineTool.from_defaults(make_engine(ScriptedLLM(answer)), name="lookup", return_direct=True)
    memory = ChatMemoryBuffer.from_defaults()
    events, output = await collect_events(
        guard(make_agent(tool, call_lookup(question))).run(question, memory=memory)
    )
    assert output.metadata["verdict"]["ok"] is ok
    assert str(output) == answer if ok else str(output).startswith(ABSTENTION)
    assert "Surely" not in repr(events) + repr(memory.get_all())


class Price(BaseModel):
    """A price."""

    price: str


@pytest.mark.parametrize("price", ["12 euros", "10 euros"])
async def test_structured_output_is_checked_too(price):
    model = ScriptedLLM(
        [make_tool_call("lookup", input=PRICE)], "It is 12 euros.", [make_tool_call("Price", price=price)]
    )
    unguarded = FunctionAgent(llm=model, tools=[make_tool([OLD_PRICE, NEW_PRICE])], output_cls=Price)
    handler = guard(unguarded, freshness=make_freshness()).run(PRICE)
    if price == "12 euros":
        assert (await handler).get_pydantic_model(Price) == Price(price=price)
    else:
        with pytest.raises(StaleEvidenceError):
            await handler


async def test_shadow_mode_changes_no_answer(make_agent):
    shadow = Shadow()
    output = await guard(
        make_agent(make_search_tool(shadow=shadow), call_lookup(ON_CALL), "Page Jonas."), shadow=shadow
    ).run(ON_CALL)
    assert str(output) == "Page Jonas." and shadow.counts["would_abstain"] == 1


async def test_evidence_follows_a_handoff():
    handoff = make_tool_call("handoff", to_agent="writer", reason="Found it.")
    model = ScriptedLLM([make_tool_call("lookup", input=ON_CALL)], [handoff])
    finder = FunctionAgent(name="finder", description="Finds.", llm=model, tools=[make_search_tool()])
    writer = FunctionAgent(name="writer", description="Writes.", llm=ScriptedLLM("Surely Jonas."))
    workflow = AgentWorkflow([guard(finder), guard(writer, freshness=make_freshness())], root_agent="finder")
    events, output = await collect_events(workflow.run(ON_CALL))
    assert str(output).startswith(ABSTENTION) and "Surely" not in repr(events)


async def test_unsupported_agents_raise_setup_error():
    unguarded = FunctionAgent(llm=ScriptedLLM("Hello."), tools=[make_search_tool()])
    rejected = {
        "each of its agents": AgentWorkflow([unguarded]),
        "freshness=": FunctionAgent(llm=ScriptedLLM(), tools=[make_tool([JON])]),
        "'force'": FunctionAgent(
            llm=ScriptedLLM(), tools=[make_search_tool()], early_stopping_method="generate"
        ),
        "guarded query engine": CodeActAgent(code_execute_fn=lambda code: "", llm=ScriptedLLM()),
        "once": guard(unguarded),
    }
    for hint, item in rejected.items():
        with pytest.raises(SetupError, match=hint):
            guard(item)
    with pytest.raises(SetupError, match="'force'"):
        await guard(unguarded).run("Hi.", early_stopping_method="generate")
