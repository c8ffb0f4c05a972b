import asyncio

import pytest
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda, RunnableParallel, RunnablePassthrough
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph

from perishable import SetupError
from perishable_langchain import guard
from support.langchain_apps import (
    ABSTENTION,
    NEW_PRICE,
    ON_CALL,
    PRICE,
    ScriptedModel,
    make_graph,
    make_message_chain,
    make_retriever,
    make_store,
    make_text_chain,
)

TOKENS = ["Surely ", "it ", "is ", "12 ", "euros."]
MODES = ["values", "updates", "messages", "custom", "tasks", "debug"]


def test_tokens_are_not_buffered_when_every_hit_passes(stream):
    log = []
    chain = guard(make_text_chain(make_retriever(NEW_PRICE), ScriptedModel(log=log)))
    stream(chain, PRICE, chunk_list=log)
    assert log[1:11] == [token for token in TOKENS for _ in ("made", "received")]


def test_tokens_are_buffered_when_a_hit_is_stale(stream):
    log = []
    stream(guard(make_text_chain(model=ScriptedModel(log=log))), PRICE, chunk_list=log)
    assert log[1:11] == TOKENS + TOKENS


def test_failing_stream_contains_only_the_abstention(stream):
    (chunk,) = stream(str | guard(make_text_chain()), ON_CALL)
    assert chunk.startswith(ABSTENTION)
    chunks = stream(
        guard(RunnableParallel(question=RunnablePassthrough(), answer=make_text_chain())), ON_CALL
    )
    assert (
        len(chunks) == 1 and chunks[0]["question"] == ON_CALL and chunks[0]["answer"].startswith(ABSTENTION)
    )


def test_message_chunks_sum_to_a_message_with_the_verdict(stream):
    for question, ok in ((PRICE, True), (ON_CALL, False)):
        first, *rest = stream(guard(make_message_chain()), question)
        assert sum(rest, first).response_metadata["verdict"]["ok"] is ok


def test_later_stale_retrieval_resumes_buffering(stream):
    second_chain = (lambda _: ON_CALL) | make_text_chain()
    assert "Jon" not in "".join(
        stream(guard(make_text_chain(make_retriever(NEW_PRICE)) | second_chain), PRICE)
    )


def test_no_chunk_is_released_before_a_setup_error(stream):
    chunks = []
    with pytest.raises(SetupError):
        stream(guard(make_text_chain(make_store(NEW_PRICE).as_retriever())), PRICE, chunk_list=chunks)
    assert chunks == []


@pytest.mark.parametrize("wrap", [lambda chain: chain, lambda chain: RunnableLambda(chain.invoke) | str])
async def test_events_contain_no_failing_token(wrap):
    unguarded = [event async for event in wrap(make_text_chain()).astream_events(ON_CALL)]
    assert "Surely" in repr(unguarded)
    events = [event async for event in wrap(guard(make_text_chain())).astream_events(ON_CALL)]
    assert "Surely" not in repr(events) and events[-1]["data"]["output"].startswith(ABSTENTION)
    (verdict,) = [event["data"] for event in events if event["name"] == "freshness_verdict"]
    assert not verdict["ok"] and verdict["reacquire"][0]["subject"] == "ops"


@pytest.mark.parametrize("facts", [(), (NEW_PRICE,)])
async def test_passing_run_emits_all_events(facts):
    async def get_event_types(chain):
        events = [item async for item in chain.astream_events(PRICE)]
        return [
            (item["event"], item["name"])
            for item in events
            if item["name"] in ("Scripted", "FreshRetriever", "StrOutputParser")
        ]

    chain = make_text_chain(make_retriever(*facts))
    assert await get_event_types(guard(chain)) == await get_event_types(chain)


async def test_events_are_not_buffered_when_every_hit_passes():
    received = asyncio.Event()

    async def wait_for_the_client(answer):
        await asyncio.wait_for(received.wait(), 5)
        return answer

    chain = guard(make_text_chain(make_retriever(NEW_PRICE)) | wait_for_the_client)
    async for event in chain.astream_events(PRICE):
        if event["event"] == "on_chat_model_stream":
            received.set()
    assert event["data"]["output"] == "Surely it is 12 euros."


@pytest.mark.filterwarnings("ignore:.*astream_log")
async def test_log_stream_contains_no_failing_token():
    assert "Surely" not in repr([patch async for patch in guard(make_text_chain()).astream_log(ON_CALL)])
    assert "Surely" in repr([patch async for patch in guard(make_text_chain()).astream_log(PRICE)])


def write_custom_event(message):
    get_stream_writer()(message.text)
    return message


def make_outer_graph(node):
    return StateGraph(MessagesState).add_node("inner", node).add_edge(START, "inner").compile()


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_graph(guard(make_message_chain() | write_custom_event)),
        lambda: make_outer_graph(guard(make_graph(make_message_chain() | write_custom_event))),
    ],
)
def test_graph_stream_modes_contain_no_failing_token(stream, build):
    rejected = stream(build(), {"messages": [ON_CALL]}, stream_mode=MODES, subgraphs=True)
    assert "Surely" not in repr(rejected)
    assert "".join(part[0].text for _, mode, part in rejected if mode == "messages").startswith(ABSTENTION)
    passed = stream(build(), {"messages": [PRICE]}, stream_mode=MODES, subgraphs=True)
    assert "".join(part[0].text for _, mode, part in passed if mode == "messages") == "".join(TOKENS)
    assert [part for _, mode, part in passed if mode == "custom"] == ["".join(TOKENS)]


@pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")
def test_content_block_events_contain_no_failing_token():
    graph = make_graph(guard(make_message_chain()))
    assert "Surely" not in repr(list(graph.stream_events({"messages": [ON_CALL]}, version="v3")))
    assert "Surely" in repr(list(graph.stream_events({"messages": [PRICE]}, version="v3")))


@pytest.mark.parametrize("mode", ["values", "updates", "messages"])
def test_guarded_graph_abstains_in_the_chunk_type_of_its_mode(stream, mode):
    (chunk,) = stream(guard(make_graph(make_message_chain())), {"messages": [ON_CALL]}, stream_mode=mode)
    message = chunk[0] if mode == "messages" else chunk.get("answer", chunk)["messages"][-1]
    assert message.text.startswith(ABSTENTION) and "Surely" not in repr(chunk)


class TokenPrinter(BaseCallbackHandler):
    text = ""

    def on_llm_new_token(self, token, **event):
        self.text += token

    def on_llm_end(self, response, **event):
        self.text += "|"


class AsyncTokenPrinter(AsyncCallbackHandler):
    text = ""

    async def on_llm_new_token(self, token, **event):
        self.text += token

    async def on_llm_end(self, response, **event):
        self.text += "|"


@pytest.mark.parametrize("handler_type", [TokenPrinter, AsyncTokenPrinter])
def test_user_handler_receives_only_passing_tokens(stream, handler_type):
    config = {"callbacks": [printer := handler_type()]}
    for question in (ON_CALL, PRICE):
        stream(guard(make_message_chain() | StrOutputParser()), question, config)
    assert printer.text == "|Surely it is 12 euros.|"
