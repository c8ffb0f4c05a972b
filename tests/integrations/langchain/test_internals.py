"""Contract tests for the private LangChain and LangGraph names that the guard uses."""

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from perishable_langchain.internals import guard as internals


def make_probe_graph(configs):
    def record_config(state, config):
        configs.append(config)

    return (
        StateGraph(MessagesState)
        .add_node(record_config)
        .add_edge(START, "record_config")
        .compile(InMemorySaver())
    )


def get_streaming_handler(config):
    [handler] = filter(internals.is_streaming_handler, config["callbacks"].handlers)
    return handler


@pytest.mark.filterwarnings("ignore:.*astream_log")
@pytest.mark.parametrize(("method", "sink_name"), [("astream_events", "_send"), ("astream_log", "send")])
async def test_runnable_stream_handler_has_a_known_sink(method, sink_name):
    configs = []
    async for _ in getattr(RunnableLambda(lambda _, config: configs.append(config)), method)(None):
        pass
    redirected = internals.redirect_handler(get_streaming_handler(configs[0]), lambda sink, value: value)
    assert getattr(redirected, sink_name)("event") == "event"


def test_graph_config_has_the_stream_runtime_and_checkpointer():
    configs, emitted = [], []
    config = {"configurable": {"thread_id": "1"}}
    list(make_probe_graph(configs).stream({"messages": []}, config, stream_mode="messages", subgraphs=True))

    def emit_event(sink, value):
        emitted.append(value)

    configurable = internals.redirect_graph_streams(configs[0]["configurable"], emit_event)
    configurable[internals.STREAM_KEY]("chunk")
    configurable[internals.RUNTIME_KEY].stream_writer("custom")
    internals.redirect_handler(get_streaming_handler(configs[0]), emit_event).stream("message")
    assert emitted == ["chunk", "custom", "message"]
    assert isinstance(configurable[internals.CHECKPOINTER_KEY], InMemorySaver)
