"""Finds the answer in a runnable's output, and replaces or extends it within the output's type."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage, ToolMessage

from perishable_langchain.turns import QUESTION_KEYS, get_messages

_ANSWER_KEYS = ("answer", "result", "output", "output_text", "response", "generation", "text")


def get_answer(output: Any) -> object:
    """Return `output` without the question and the documents that it may include."""
    if not isinstance(output, Mapping):
        return output
    if keys := [key for key in _ANSWER_KEYS if key in output]:
        return output[keys[0]]
    if messages := get_messages(output):
        return messages[-1]
    return {key: value for key, value in output.items() if not _is_input_field(key, value, None)}


def join_chunks(chunks: Sequence[Any]) -> Any:
    """Return a stream's chunks as one output. Chunks that cannot be added are cumulative."""
    output = chunks[0] if chunks else None
    for chunk in chunks[1:]:
        try:
            output = chunk if isinstance(chunk, tuple) else output + chunk
        except TypeError:
            output = chunk
    return output


def make_abstention(message: str, output: Any, run_input: object = None) -> Any:
    """Return `message` in the type of `output`, with no part of the answer. None if that is impossible."""
    if isinstance(output, str):
        return message
    if isinstance(output, BaseMessage):
        message_type = AIMessageChunk if isinstance(output, AIMessageChunk) else AIMessage
        usage = getattr(output, "usage_metadata", None)
        return message_type(content=message, name=output.name, usage_metadata=usage)
    if isinstance(output, list) and output and all(isinstance(item, BaseMessage) for item in output):
        return [*_take_until_question(output, run_input), AIMessage(message)]
    if _is_message_event(output):
        return AIMessageChunk(content=message), output[1]
    if not isinstance(output, dict):
        return None
    # Any other value may be derived from the answer, or be the model's reasoning.
    cleared = {
        key: value if _is_input_field(key, value, run_input) else None for key, value in output.items()
    }
    replaced = {key: make_abstention(message, output[key], run_input) for key in _find_answer_keys(output)}
    return type(output)(cleared | replaced) if any(value is not None for value in replaced.values()) else None


def make_placeholder(output_type: object, run_input: object) -> Any:
    """Return an empty output for a run that was interrupted, or None if its type is unknown."""
    if isinstance(run_input, Mapping) and (messages := get_messages(run_input)) and output_type is not str:
        return {**run_input, "messages": messages}
    if output_type is str:
        return ""
    return AIMessage("") if "AIMessage" in repr(output_type) else None


def clear_generated_inputs(output: Any, first_prompt: str, run_input: object) -> Any:
    """Clear a `context` or question in `output` that a model wrote: one that is not in `first_prompt`."""
    if not isinstance(output, dict):
        return output
    generated = {
        key: None
        for key in ("context", *QUESTION_KEYS)
        if isinstance(value := output.get(key), str)
        and value not in first_prompt
        and value != (run_input.get(key) if isinstance(run_input, Mapping) else run_input)
    }
    return type(output)(output | generated)


def append_caveat(caveat: str, output: Any) -> Any:
    """Return a copy of `output` whose answer ends with `caveat`, or None if it has no textual answer."""

    def append_to_answer(answer: str | BaseMessage) -> Any:
        if isinstance(answer, str):
            return answer + caveat
        if getattr(answer, "tool_calls", None) and not answer.text:
            return None  # structured output
        # Without its id, LangGraph streams the message again in place of the dropped tokens.
        return append_text(answer, caveat).model_copy(update={"id": None})

    return _update_answer(output, append_to_answer)


def append_text[Message: BaseMessage](message: Message, text: str) -> Message:
    """Return a copy of `message` whose content ends with `text`."""
    content = message.content
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return message.model_copy(update={"content": content})


def add_metadata(output: Any, entries: Mapping[str, Any]) -> Any:
    """Return `output` with `entries` in the `response_metadata` of its answering message, if it has one."""

    def add_entries(answer: str | BaseMessage) -> Any:
        if not isinstance(answer, AIMessage | ToolMessage):
            return None
        return answer.model_copy(update={"response_metadata": {**answer.response_metadata, **entries}})

    updated = _update_answer(output, add_entries)
    return output if updated is None else updated


def _update_answer(output: Any, update: Callable[[str | BaseMessage], Any]) -> Any:
    """Return a copy of `output` with `update` applied to its answer, or None if that gives None."""
    if isinstance(output, str | BaseMessage):
        return update(output)
    if isinstance(output, list) and output and isinstance(output[-1], AIMessage):
        return (answer := update(output[-1])) and [*output[:-1], answer]
    if _is_message_event(output):
        return (answer := update(output[0])) and (answer, output[1])
    if isinstance(output, dict):
        updated = {key: _update_answer(output[key], update) for key in _find_answer_keys(output)}
        if updated := {key: value for key, value in updated.items() if value is not None}:
            return type(output)(output | updated)
    return None


def _find_answer_keys(output: dict[Any, Any]) -> list[Any]:
    """Return the keys that hold the answer. A lone key with a dict value is a graph node's update."""
    keys = [key for key in _ANSWER_KEYS if key in output][:1] + ["messages"] * ("messages" in output)
    return keys or [key for key, value in output.items() if len(output) == 1 and isinstance(value, dict)]


def _is_message_event(output: object) -> bool:
    """Return whether `output` is a chunk of LangGraph's "messages" stream mode."""
    return isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], BaseMessage)


def _is_input_field(key: object, value: object, run_input: object) -> bool:
    if key == "context" or key in QUESTION_KEYS:
        return True
    if isinstance(value, list) and all(isinstance(item, Document) for item in value):
        return True
    return isinstance(run_input, Mapping) and key in run_input and run_input[key] is value


def _take_until_question(messages: list[BaseMessage], run_input: object) -> list[BaseMessage]:
    """Return the messages up to and including the question of this turn."""
    history = get_messages(run_input)
    answers = [(item.content, item.tool_calls) for item in history if isinstance(item, AIMessage)]

    def is_in_history(message: BaseMessage) -> bool:
        return not isinstance(message, AIMessage) or (message.content, message.tool_calls) in answers

    prefix = takewhile(is_in_history, messages)
    # An answer that repeats an earlier one verbatim still belongs to this turn.
    question_count = sum(isinstance(message, HumanMessage) for message in history)
    indices = [index for index, item in enumerate(prefix) if isinstance(item, HumanMessage)]
    return messages[: indices[: question_count or None][-1] + 1] if indices else []
