"""Runs an attempt under a config that records it, and that buffers whatever it streams."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.base import AsyncBaseTracer, BaseTracer

from perishable.guard.session import Attempt, Session
from perishable_langchain.context import get_manager
from perishable_langchain.internals import guard as internals
from perishable_langchain.recorder import Recorder

VERDICT_EVENT = "freshness_verdict"
_DEFAULT_TOKEN_METHODS = (BaseCallbackHandler.on_llm_new_token, AsyncCallbackHandler.on_llm_new_token)


@contextmanager
def run_attempt(attempt: Attempt, recorder: Recorder, config: RunnableConfig) -> Iterator[RunnableConfig]:
    """Yield the config to run `attempt` under. It omits outer recorders, which `report_run` informs."""
    handlers = (item for item in get_manager(config).inheritable_handlers if not isinstance(item, Recorder))
    config = buffer_streams(config, attempt, [recorder, *handlers])
    if attempt.policy.is_buffering:
        internals.disable_checkpointer(config["configurable"])  # or a subgraph would save the answer
    if (previous := var_child_runnable_config.get()) is not None:
        var_child_runnable_config.set(config)  # LangGraph merges this with any config that is passed
    try:
        with attempt:
            yield config
    finally:
        # A stream that is closed early ends in its reader's context, which must stay unchanged.
        if var_child_runnable_config.get() is config:
            var_child_runnable_config.set(previous)


def report_run(session: Session, config: RunnableConfig) -> None:
    """Pass the final attempt to the recorders in `config`, and report the verdict."""
    manager = get_manager(config)
    for handler in manager.handlers:
        if isinstance(handler, Recorder):
            handler.merge_guarded_run(manager.parent_run_id, session.attempt.trace, session.verdict)
    session.report_verdict()


def buffer_streams(config: RunnableConfig, attempt: Attempt, handlers: list[Any]) -> RunnableConfig:
    """Return a copy of `config` with `handlers`. They and its graph streams get only output that passes."""
    manager, configurable = get_manager(config).copy(), config.get("configurable", {})
    if attempt.policy.is_buffering:
        handlers = list(filter(None, (_buffer_handler(handler, attempt) for handler in handlers)))
        configurable = internals.redirect_graph_streams(configurable, attempt.emit_event)
    manager.handlers, manager.inheritable_handlers = handlers, list(handlers)
    return {**config, "callbacks": manager, "configurable": configurable}


def _buffer_handler(handler: Any, attempt: Attempt) -> Any:
    """Wrap a handler that may show tokens. Tracers are for developers, and get everything."""
    if internals.is_streaming_handler(handler):
        return internals.redirect_handler(handler, attempt.emit_event)
    on_token = type(handler).on_llm_new_token
    if on_token in _DEFAULT_TOKEN_METHODS or isinstance(handler, BaseTracer | AsyncBaseTracer):
        return handler
    return (_AsyncTokenProxy if inspect.iscoroutinefunction(on_token) else _SyncTokenProxy)(handler, attempt)


class _TokenProxy:
    """A proxy for a handler, which gets a model's buffered tokens just before `on_llm_end` if they pass."""

    def __init__(self, handler: Any, attempt: Attempt) -> None:
        self._handler, self._attempt = handler, attempt
        self._buffers: defaultdict[UUID, list[Callable[[], Any]]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def _push_token(self, token: str, event: dict[str, Any]) -> list[Callable[[], Any]]:
        self._buffers[event["run_id"]].append(partial(self._handler.on_llm_new_token, token, **event))
        return self._buffers.pop(event["run_id"]) if self._attempt.is_output_safe() else []

    def _drain_tokens(self, response: Any, event: dict[str, Any]) -> list[Callable[[], Any]]:
        if (calls := self._buffers.pop(event["run_id"], [])) and not self._attempt.is_passing():
            calls = []
        return [*calls, partial(self._handler.on_llm_end, response, **event)]


class _SyncTokenProxy(_TokenProxy):
    def on_llm_new_token(self, token: str, **event: Any) -> None:
        for call in self._push_token(token, event):
            call()

    def on_llm_end(self, response: Any, **event: Any) -> Any:
        return [call() for call in self._drain_tokens(response, event)][-1]


class _AsyncTokenProxy(_TokenProxy):
    async def on_llm_new_token(self, token: str, **event: Any) -> None:
        for call in self._push_token(token, event):
            await call()

    async def on_llm_end(self, response: Any, **event: Any) -> None:
        for call in self._drain_tokens(response, event):
            if inspect.isawaitable(result := call()):
                await result
