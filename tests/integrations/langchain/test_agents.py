import json
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware, dynamic_prompt
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import create_retriever_tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from perishable import SetupError, Shadow, StaleEvidenceError
from perishable_langchain import (
    FreshnessMiddleware,
    FreshRetriever,
    ValidityCallback,
    format_docs,
    freshness_tools,
    guard,
)
from perishable_langchain.attempts import VERDICT_EVENT
from support.langchain_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    TODAY,
    ScriptedModel,
    answer_first_value,
    make_document,
    make_freshness,
    make_model,
    make_retriever,
    make_store,
    make_text_chain,
)

THREAD = {"configurable": {"thread_id": "1"}}


def make_tool_call(name="lookup", text="", id=None, **args):
    return AIMessage(text, tool_calls=[{"name": name, "args": args, "id": id or f"{name}{args}"}])


def make_lookup_model(get_answer=answer_first_value, **options):
    """Calls `lookup` with the question, and then answers."""
    return ScriptedModel(
        reply=lambda messages: (
            make_tool_call(query=messages[-1].text) if messages[-1].type == "human" else get_answer(messages)
        ),
        **options,
    )


def make_sequence_model(*replies, **options):
    remaining = iter(replies)
    return ScriptedModel(reply=lambda messages: next(remaining), **options)


def make_tool(result, artifact=None, name="lookup", tool_inputs=None):
    @tool(name, response_format="content_and_artifact")
    def lookup(query: str = ""):
        """Look something up."""
        if tool_inputs is not None:
            tool_inputs.append(query)
        return result, artifact

    return lookup


def make_agent(model, *tools, freshness=None, checkpointer=None, response_format=None, **options):
    middleware = [FreshnessMiddleware(freshness or make_freshness(), **options)]
    return create_agent(
        model, tools, middleware=middleware, checkpointer=checkpointer, response_format=response_format
    )


def get_last_message(state):
    return state["messages"][-1]


TOOLS = {
    "mapping": lambda fact: make_tool(fact),
    "nested JSON": lambda fact: make_tool(json.dumps({"results": [fact]})),
    "text block": lambda fact: make_tool([{"type": "text", "text": json.dumps(fact)}]),
    "artifact": lambda fact: make_tool(fact["text"], [make_document(fact)]),
    "fresh retriever": lambda fact: create_retriever_tool(make_retriever(fact), "lookup", "Search."),
    "plain retriever": lambda fact: create_retriever_tool(
        make_store(fact).as_retriever(), "lookup", "Search."
    ),
}


@pytest.mark.parametrize("kind", TOOLS)
def test_tool_results_are_evidence(invoke, kind):
    passed = get_last_message(
        invoke(make_agent(make_lookup_model(), TOOLS[kind](MIRA)), {"messages": [ON_CALL]})
    )
    assert passed.text == "Surely it is Mira." and passed.response_metadata["verdict"]["checked"]
    assert get_last_message(
        invoke(make_agent(make_lookup_model(), TOOLS[kind](JON)), {"messages": [ON_CALL]})
    ).text.startswith(ABSTENTION)


def test_command_result_is_evidence(invoke):
    @tool
    def lookup(query: str):
        """Look something up."""
        result = ToolMessage(json.dumps(JON), tool_call_id=make_tool_call(query=query).tool_calls[0]["id"])
        return Command(update={"messages": [result]})

    assert get_last_message(
        invoke(make_agent(make_lookup_model(), lookup), {"messages": [ON_CALL]})
    ).text.startswith(ABSTENTION)


def test_parallel_calls_record_separate_hits(invoke):
    both = AIMessage(
        "", tool_calls=make_tool_call(query=PRICE).tool_calls + make_tool_call(query=ON_CALL).tool_calls
    )
    lookup = create_retriever_tool(make_retriever(k=1), "lookup", "Search.")
    messages = invoke(make_agent(make_sequence_model(both, "12 euros."), lookup), {"messages": [PRICE]})[
        "messages"
    ]
    saved_texts = [
        [hits[0][0] for hits in item.response_metadata["freshness"]["hits"]] for item in messages[2:4]
    ]
    assert saved_texts == [[NEW_PRICE["text"]], [JON["text"]]] and messages[-1].text == "12 euros."


def test_turn_without_evidence_passes_unchecked_and_unbuffered(stream):
    log, callback = [], ValidityCallback()
    agent = make_agent(ScriptedModel(reply=lambda messages: "Hello there.", log=log))
    parts = stream(agent, {"messages": ["Hi"]}, {"callbacks": [callback]}, stream_mode="messages")
    assert [message.text for message, _ in parts if message.text] == ["Hello ", "there."]
    assert callback.verdict.ok and not callback.verdict.checked


def test_empty_search_fails(invoke):
    empty = FreshRetriever(vectorstore=make_store(), freshness=make_freshness())
    agent = make_agent(make_lookup_model(), create_retriever_tool(empty, "lookup", "Search."))
    assert "Nothing was found" in get_last_message(invoke(agent, {"messages": [ON_CALL]})).text


def test_second_tool_confirms_or_supersedes_the_first(invoke):
    for newer in (MIRA, JON | {"time": "2026-09-01"}):
        model = make_sequence_model(make_tool_call(), make_tool_call("rota"), f"It is {newer['value']}.")
        agent = make_agent(model, make_tool(JON), make_tool(newer, name="rota"))
        assert get_last_message(invoke(agent, {"messages": [ON_CALL]})).text == f"It is {newer['value']}."


@pytest.mark.parametrize("kind", ["mapping", "artifact", "fresh retriever"])
def test_evidence_ages_across_checkpoints_that_hold_no_rejected_answer(invoke, kind):
    now, saver = [TODAY], InMemorySaver()

    def run_turn(question, *replies):
        freshness = make_freshness(clock=lambda: now[0])
        agent = make_agent(
            make_sequence_model(*replies), TOOLS[kind](MIRA), freshness=freshness, checkpointer=saver
        )
        return get_last_message(invoke(agent, {"messages": [question]}, THREAD)).text

    assert run_turn(ON_CALL, make_tool_call(query=ON_CALL), "Mira.") == "Mira."
    assert run_turn("Who was that?", "Still Mira.") == "Still Mira."
    now[0] += timedelta(days=30)
    assert run_turn("Thanks!", "You are welcome.") == "You are welcome."
    assert run_turn("And today?", "Surely Mira.").startswith(ABSTENTION)
    assert "Surely" not in repr(list(saver.list(None)))


def test_stream_modes_contain_no_failing_token(stream):
    modes = ["values", "updates", "messages", "debug", "tasks", "checkpoints"]
    model = make_sequence_model(
        make_tool_call(), make_tool_call(text="Surely Jon is on call.", id="2"), "Surely it is Jon."
    )
    agent = make_agent(model, make_tool(JON), checkpointer=InMemorySaver())
    parts = stream(agent, {"messages": [ON_CALL]}, THREAD, stream_mode=modes)
    assert "Surely" not in repr(parts)
    assert [part[0].text for mode, part in parts if mode == "messages"][-1].startswith(ABSTENTION)


async def test_events_contain_only_passing_tokens_and_the_verdict():
    agent = make_agent(make_lookup_model(), create_retriever_tool(make_retriever(), "lookup", "Search."))
    rejected = [item async for item in agent.astream_events({"messages": [ON_CALL]})]
    assert "Surely" not in repr(rejected)
    assert [item["data"]["ok"] for item in rejected if item["name"] == "freshness_verdict"] == [False]
    passed = [item async for item in agent.astream_events({"messages": [PRICE]})]
    tokens = [item["data"]["chunk"].text for item in passed if item["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "Surely it is 12 euros."


def test_stop_early_ends_the_turn_before_the_tool_runs(invoke):
    paged = []
    model = make_sequence_model(make_tool_call(), make_tool_call("page", query="Jon"), "Paged.")
    agent = make_agent(
        model, make_tool(JON), make_tool("ok", name="page", tool_inputs=paged), stop_early=True
    )
    assert get_last_message(invoke(agent, {"messages": [ON_CALL]})).text.startswith(ABSTENTION) and not paged


def answer_latest_value(messages):
    return "Surely it is Mira." if "Mira" in messages[-1].text else "Surely it is Jon."


def test_reacquire_repeats_only_the_model_call(invoke):
    tool_inputs, log, saver = [], [], InMemorySaver()
    model, lookup = make_lookup_model(answer_latest_value, log=log), make_tool(JON, tool_inputs=tool_inputs)
    agent = make_agent(model, lookup, reacquire=lambda requests: MIRA, checkpointer=saver)
    assert get_last_message(invoke(agent, {"messages": [ON_CALL]}, THREAD)).text == "Surely it is Mira."
    assert (len(tool_inputs), len(log)) == (1, 3) and "Surely it is Jon" not in repr(list(saver.list(None)))

    later = make_agent(ScriptedModel(reply=lambda messages: "Mira.", log=log), checkpointer=saver)
    assert get_last_message(invoke(later, {"messages": ["Who?"]}, THREAD)).response_metadata["verdict"][
        "signal"
    ] == [1.0]
    assert log[-1][2].text == log[-2][2].text


@pytest.mark.parametrize("keyed", [True, False])
def test_reacquire_can_confirm(invoke, keyed):
    old = JON if keyed else {"text": JON["text"], "time": JON["time"]}
    freshness = make_freshness(default_half_life=timedelta(7))
    agent = make_agent(
        make_lookup_model(), make_tool(old), freshness=freshness, reacquire=lambda _: old | {"time": TODAY}
    )
    assert get_last_message(invoke(agent, {"messages": [ON_CALL]})).text == "Surely it is Jon."


@pytest.mark.parametrize("second", ["It is still Jon.", make_tool_call(id="2")])
def test_retry_that_ignores_the_fetched_fact_or_repeats_a_call_is_rejected(invoke, second):
    tool_inputs = []
    agent = make_agent(
        make_sequence_model(make_tool_call(), "Jon.", second),
        make_tool(JON, tool_inputs=tool_inputs),
        reacquire=lambda _: MIRA,
    )
    assert (
        get_last_message(invoke(agent, {"messages": [ON_CALL]})).text.startswith(ABSTENTION)
        and len(tool_inputs) == 1
    )


def test_structured_output_raises_or_is_replaced(invoke):
    class Schedule(BaseModel):
        who: str

    def get_structured_answer(fact, **options):
        model = make_lookup_model(lambda messages: make_tool_call("Schedule", who=fact["value"]))
        agent = make_agent(model, make_tool(fact), response_format=Schedule, **options)
        return invoke(agent, {"messages": [ON_CALL]})["structured_response"].who

    assert get_structured_answer(MIRA) == "Mira"
    assert get_structured_answer(JON, on_stale=lambda verdict: Schedule(who="unknown")) == "unknown"
    with pytest.raises(StaleEvidenceError):
        get_structured_answer(JON)


def test_retrieval_in_later_middleware_is_evidence(invoke):
    @dynamic_prompt
    def add_context(request):
        return format_docs(make_retriever().invoke(request.messages[-1].text))

    agent = create_agent(make_model("Jon."), middleware=[FreshnessMiddleware(make_freshness()), add_context])
    assert get_last_message(invoke(agent, {"messages": [ON_CALL]})).text.startswith(ABSTENTION)


def test_as_of_reaches_the_tools_and_the_verdict(invoke):
    agent = make_agent(
        make_lookup_model(), create_retriever_tool(make_retriever(OLD_PRICE, NEW_PRICE), "lookup", "Search.")
    )
    config = {"metadata": {"as_of": "2024-02-01"}}
    assert get_last_message(invoke(agent, {"messages": [PRICE]}, config)).text == "Surely it is 10 euros."


def test_shadow_mode_counts_abstentions_and_errors(invoke):
    shadow = Shadow()
    for fact in (JON, JON | {"reliability": "high"}):
        agent = make_agent(make_lookup_model(), make_tool(fact), shadow=shadow)
        assert get_last_message(invoke(agent, {"messages": [ON_CALL]})).text == "Surely it is Jon."
    assert shadow.counts["would_abstain"] == 1 and shadow.counts["errors"]


def test_guard_wraps_an_agent_without_a_checkpointer(invoke):
    agent = guard(
        create_agent(make_lookup_model(), [create_retriever_tool(make_retriever(), "lookup", "Search.")])
    )
    assert get_last_message(invoke(agent, {"messages": [PRICE]})).text == "Surely it is 12 euros."
    assert [item.text[:20] for item in invoke(agent, {"messages": [ON_CALL]})["messages"]][1:] == [ABSTENTION]


def test_check_fact_result_is_evidence(invoke):
    freshness = make_freshness()
    freshness.observe([JON])
    model = make_sequence_model(make_tool_call("check_fact", subject="ops", predicate="on call"), "Jon.")
    agent = make_agent(model, *freshness_tools(freshness), freshness=freshness)
    assert "2024-09-01" in get_last_message(invoke(agent, {"messages": [ON_CALL]})).text


async def test_agent_events_contain_no_hit_of_another_scope():
    freshness = make_freshness(scope="tenant")
    facts = [JON | {"tenant": "a"}, OLD_PRICE | {"tenant": "b"}, MIRA | {"tenant": "b"}]
    freshness.observe(facts)
    tools = freshness_tools(freshness, make_store(*facts), allow_observe=True)
    model = make_sequence_model(
        make_tool_call("search_facts", query=ON_CALL, tenant="b"),
        make_tool_call("check_fact", subject="ops", predicate="on call", tenant="b"),
        make_tool_call("list_stale_facts"),
        make_tool_call("record_fact", subject="ops", predicate="on call", value="Tove", tenant="b"),
        "Done.",
    )
    agent, config = make_agent(model, *tools, freshness=freshness), {"configurable": {"tenant": "a"}}
    events = repr([item async for item in agent.astream_events({"messages": [ON_CALL]}, config)])
    assert "Jon" in events and "Mira" not in events and "Vela" not in events
    assert freshness.assess(facts[2])[0].status == "current"
    assert freshness.assess(facts[0])[0].status == "superseded"
    with pytest.raises(SetupError, match="tenant"):
        tools[0].invoke(ON_CALL)


def make_search_agent(model, freshness=None, *middleware, return_direct=False, **options):
    freshness = freshness or make_freshness()
    lookup = create_retriever_tool(make_retriever(freshness=freshness, k=1), "lookup", "Search.")
    lookup.return_direct = return_direct
    guard_middleware = FreshnessMiddleware(freshness, **options)
    return create_agent(
        model, [lookup], middleware=[guard_middleware, *middleware], checkpointer=InMemorySaver()
    )


def get_reply(question, agent):
    return agent.invoke({"messages": [question]}, THREAD)["messages"][-1].text


def test_unattributed_second_hop_is_checked_against_its_best_match():
    model = make_sequence_model(
        make_tool_call(query=PRICE), make_tool_call(text="It is 12 euros.", query=ON_CALL), "Jonathan has it."
    )
    assert ABSTENTION in get_reply("Give the price, and who has the pager.", make_search_agent(model))


def test_direct_tool_result_is_checked_as_the_answer(invoke):
    def get_last_message(question, **options):
        agent = make_search_agent(make_lookup_model(), return_direct=True, **options)
        return invoke(agent, {"messages": [question]}, THREAD)["messages"][-1]

    assert "12 euros" in get_last_message(PRICE).text
    rejected = get_last_message(ON_CALL)
    assert ABSTENTION in rejected.text
    assert "Jon" not in repr(rejected)
    assert "Jon" in get_last_message(ON_CALL, shadow=Shadow()).text
    with pytest.raises(StaleEvidenceError):
        get_last_message(ON_CALL, on_stale="raise")


@pytest.mark.parametrize("is_direct", [False, True])
def test_turn_dispatches_one_verdict_event(invoke, is_direct):
    events = []

    class EventHandler(BaseCallbackHandler):
        def on_custom_event(self, name, data, **options):
            events.append((name, data["ok"]))

    agent = make_search_agent(make_lookup_model(), return_direct=is_direct)
    invoke(agent, {"messages": [ON_CALL]}, THREAD | {"callbacks": [EventHandler()]})
    assert events == [(VERDICT_EVENT, False)]


@pytest.mark.parametrize(("question", "expected"), [(PRICE, "Surely it is 12 euros."), (ON_CALL, "")])
def test_model_inside_a_tool_streams_only_passing_tokens(stream, question, expected):
    chain = make_text_chain(make_retriever(k=1))

    @tool
    def lookup(query: str) -> str:
        """Answers a question."""
        return chain.invoke(query)

    agent = create_agent(make_lookup_model(), [lookup], middleware=[FreshnessMiddleware(make_freshness())])
    chunks = stream(agent, {"messages": [question]}, stream_mode="messages")
    inner = [
        item for item, metadata in chunks if metadata["langgraph_node"] == "tools" and item.type != "tool"
    ]
    assert "".join(item.text for item in inner) == expected


def test_evidence_survives_summarization():
    now = [TODAY]
    summarizer = SummarizationMiddleware(
        make_model("12 euros"), trigger=("messages", 5), keep=("messages", 1)
    )
    model = make_sequence_model(make_tool_call(query=PRICE), "It is 12 euros.", "Still 12 euros.")
    agent = make_search_agent(model, make_freshness(clock=lambda: now[0]), summarizer)
    assert get_reply(PRICE, agent) == "It is 12 euros."
    now[0] += timedelta(days=200)
    assert ABSTENTION in get_reply(PRICE, agent)
    assert set(agent.get_output_jsonschema()["properties"]) == {"messages", "structured_response"}


def test_evidence_from_an_earlier_prompt_ages():
    now = [TODAY]
    freshness = make_freshness(clock=lambda: now[0])
    retriever = make_retriever(MIRA, NEW_PRICE, freshness=freshness, k=1)

    @dynamic_prompt
    def add_facts(request):
        return format_docs(retriever.invoke(request.state["messages"][-1].text))

    agent = make_search_agent(
        make_sequence_model("Mira is.", "12 euros.", "12 euros. Ask Mira."), freshness, add_facts
    )
    assert get_reply(ON_CALL, agent) == "Mira is."
    now[0] += timedelta(days=20)
    assert get_reply(PRICE, agent) == "12 euros."
    assert ABSTENTION in get_reply(PRICE, agent)


@pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
@pytest.mark.parametrize(("minutes_ago", "passes"), [(0, True), (60, False), (-60, False)])
def test_just_observed_tool_result_needs_no_half_life(minutes_ago, passes):
    reading = {"time": (TODAY - timedelta(minutes=minutes_ago)).isoformat(), "text": "Sunny, 21 C"}
    agent = make_agent(
        make_lookup_model(lambda _: AIMessage("It is sunny, 21 C.")), make_tool(json.dumps(reading))
    )
    answer = get_last_message(agent.invoke({"messages": ["What is the weather?"]}))
    assert (answer.text == "It is sunny, 21 C.") == passes
