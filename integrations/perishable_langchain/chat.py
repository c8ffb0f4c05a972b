"""Chat histories and checkpointers: rejected inside a guard, and given each answer's evidence outside it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_core.tracers.root_listeners import AsyncRootListenersTracer, RootListenersTracer

from perishable.errors import SetupError
from perishable_langchain.outputs import add_metadata

HISTORY_ERROR = (
    "RunnableWithMessageHistory would save an answer before the guard could reject it. "
    "Put the guard inside: RunnableWithMessageHistory(guard(chain), ...)."
)
_CHECKPOINTER_ERROR = (
    "The graph's checkpointer would save an answer before the guard could reject it. For an agent, use "
    "create_agent(..., middleware=[FreshnessMiddleware(freshness)]). In a graph, guard the node that answers."
)
_MEMORY_ERROR = (
    "The chain's memory would save an answer before the guard could reject it. "
    "Leave memory= out, and use RunnableWithMessageHistory(guard(chain), ...)."
)


def add_history_metadata(config: RunnableConfig, entries: Mapping[str, Any]) -> None:
    """Add `entries` to the answer that an enclosing `RunnableWithMessageHistory` saves, even a string."""
    for handler in getattr(config["callbacks"], "handlers", ()):
        if isinstance(handler, RootListenersTracer | AsyncRootListenersTracer):
            configurable = handler.config.get("configurable", {})
            if "message_history" in configurable:
                history = _HistoryProxy(configurable["message_history"], entries)
                configurable = configurable | {"message_history": history}
                handler.config = {**handler.config, "configurable": configurable}


@dataclass
class _HistoryProxy:
    history: Any
    entries: Mapping[str, Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.history, name)

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        self.history.add_messages(add_metadata(list(messages), self.entries))

    async def aadd_messages(self, messages: Sequence[BaseMessage]) -> None:
        await self.history.aadd_messages(add_metadata(list(messages), self.entries))


def require_no_persistence(runnable: Runnable[Any, Any]) -> None:
    """Raise `SetupError` if `runnable`, or anything nested in it, saves its answers."""
    visited: dict[int, object] = {}
    pending: list[object] = [runnable]
    while pending:
        component = pending.pop()
        if id(component) in visited:
            continue
        visited[id(component)] = component
        if isinstance(component, RunnableWithMessageHistory):
            raise SetupError(HISTORY_ERROR)
        if hasattr(getattr(component, "checkpointer", None), "put"):
            raise SetupError(_CHECKPOINTER_ERROR)
        if hasattr(getattr(component, "memory", None), "save_context"):
            raise SetupError(_MEMORY_ERROR)
        pending += _find_children(component)


def _find_children(component: Any) -> Iterator[object]:
    if isinstance(component, RunnableLambda):
        with suppress(ValueError):  # its function names a variable that is not yet set
            yield from component.deps
    for value in getattr(component, "__dict__", {}).values():
        yield from _find_runnables(value, depth=2)
    for node in getattr(component, "nodes", {}).values() if hasattr(component, "checkpointer") else ():
        yield from (node.bound, *node.subgraphs)
    if callable(function := getattr(component, "func", None)) and not isinstance(component, RunnableLambda):
        yield RunnableLambda(function)  # a graph's node or a tool: this finds what its function calls


def _find_runnables(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, Runnable):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_runnables(item, depth - 1)
