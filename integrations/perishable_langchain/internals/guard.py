"""The private names through which a run streams and saves its output."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.tracers._streaming import _StreamingCallbackHandler

type Emit = Callable[..., object]
"""Takes a sink and its arguments, and calls the sink now, later or never."""

SINK_NAMES = ("_send", "send", "stream")  # of `astream_events`, `astream_log` and LangGraph's stream modes
STREAM_KEY, RUNTIME_KEY, CHECKPOINTER_KEY = "__pregel_stream", "__pregel_runtime", "__pregel_checkpointer"


def is_streaming_handler(handler: object) -> bool:
    """Return whether `handler` forwards a run's output to the caller."""
    return _StreamingCallbackHandler in type(handler).__mro__


def redirect_handler(handler: Any, emit: Emit) -> Any:
    """Return a copy of a streaming handler that shares its state but sends through `emit`.

    Returns None if the handler's sink is unknown, so that it can be left out of the run.
    """
    sink_name = next((name for name in SINK_NAMES if callable(getattr(handler, name, None))), None)
    if sink_name is None:
        return None
    redirected = object.__new__(type(handler))  # `copy.copy` returns a tracer itself
    vars(redirected).update(vars(handler))
    setattr(redirected, sink_name, partial(emit, getattr(handler, sink_name)))
    return redirected


def redirect_graph_streams(configurable: dict[str, Any], emit: Emit) -> dict[str, Any]:
    """Return a copy of `configurable` in which the enclosing graph's streams send through `emit`."""
    configurable = dict(configurable)
    if stream := configurable.get(STREAM_KEY):
        configurable[STREAM_KEY] = type(stream)(partial(emit, stream), stream.modes)
    if runtime := configurable.get(RUNTIME_KEY):
        configurable[RUNTIME_KEY] = runtime.override(stream_writer=partial(emit, runtime.stream_writer))
    return configurable


def disable_checkpointer(configurable: dict[str, Any]) -> None:
    """Stop a subgraph from inheriting the enclosing graph's checkpointer."""
    if CHECKPOINTER_KEY in configurable:
        configurable[CHECKPOINTER_KEY] = None
