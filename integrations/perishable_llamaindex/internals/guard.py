"""The private attributes of engines that the guard reads or replaces.

`agents` also overrides the private hooks `_init_context` and `_call_tool`.
"""

from copy import copy
from typing import Any

from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.memory import BaseMemory


def get_response_kind(engine: object) -> str | None:
    """Return "structured", "stream" or "text" for a query engine, or None if it has no synthesizer."""
    synthesizer = getattr(engine, "_response_synthesizer", None)
    if synthesizer is None:
        return None
    if synthesizer._output_cls or isinstance(synthesizer._llm, StructuredLLM):
        return "structured"
    return "stream" if synthesizer._streaming else "text"


def get_postprocessors(engine: object) -> list[Any]:
    """Return an engine's node postprocessors, if it has any."""
    return list(getattr(engine, "_node_postprocessors", ()))


def get_memory(chat_engine: object) -> BaseMemory | None:
    """Return a chat engine's memory, or None if it keeps its history in another way."""
    memory = vars(chat_engine).get("_memory")
    return memory if isinstance(memory, BaseMemory) else None


def replace_memory[Engine](chat_engine: Engine, memory: BaseMemory) -> Engine:
    """Return a shallow copy of a chat engine that uses `memory`."""
    chat_engine = copy(chat_engine)
    vars(chat_engine)["_memory"] = memory
    return chat_engine


async def get_user_message(context: Any) -> str:
    """Return the user message of an agent's current turn."""
    return str(await context.store.get("user_msg_str", default=""))
