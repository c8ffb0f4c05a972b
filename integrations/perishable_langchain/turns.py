"""Reads the question, the conversation and their evidence from a run's input or an agent's state."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages

from perishable.evidence.record import METADATA_KEY
from perishable.guard.contexts import Context
from perishable.guard.trace import Trace

QUESTION_KEYS = ("question", "input", "query")
USED_HITS_KEY = "freshness_hits"  # in an agent's state
FETCHED_KEY, BLOCKED_KEY = "freshness_fetched", "freshness_blocked"  # in a message's `response_metadata`


def get_messages(value: object) -> list[BaseMessage]:
    """Return the conversation in a messages state or a list, in any form that LangChain accepts."""
    if isinstance(value, Mapping):
        value = value.get("messages")
        value = value if isinstance(value, list) or value is None else [value]
    if isinstance(value, list):
        with suppress(ValueError, NotImplementedError, KeyError, TypeError):
            return convert_to_messages(value)
    return []


def get_question(run_input: object) -> str:
    """Return the question in a string, a mapping or a conversation, or "" if there is none."""
    if isinstance(run_input, Mapping):
        values = (run_input.get(key) for key in QUESTION_KEYS)
        run_input = next((value for value in values if isinstance(value, str)), run_input)
    if isinstance(run_input, str):
        return run_input
    return next((str(item.text) for item in reversed(get_messages(run_input)) if item.type == "human"), "")


def record_input(trace: Trace, run_input: object) -> None:
    """Record the documents in a run's input, and the evidence that its messages carry."""
    for key, value in (run_input if isinstance(run_input, dict) else {"input": run_input}).items():
        if key == "messages" or (isinstance(value, list) and any(isinstance(v, BaseMessage) for v in value)):
            messages = get_messages(value)
            # A history that is passed beside the question holds only previous turns.
            turn_start = _find_turn_start(messages) if key in ("messages", "input") else len(messages)
            for index, message in enumerate(messages):
                if isinstance(message, ToolMessage):
                    record_tool_result(trace, message, from_previous_turn=index < turn_start)
                elif packed := message.response_metadata.get(METADATA_KEY):
                    trace.record_packed(packed, from_previous_turn=True)
        elif not isinstance(value, str):
            trace.record_result(value)


def record_state(trace: Trace, state: Mapping[str, Any]) -> list[AIMessage]:
    """Replay an agent's state into `trace`, and return the current turn's steps that were not blocked."""
    messages: Sequence[BaseMessage] = state["messages"]
    turn_start, steps = _find_turn_start(messages), []
    results = [message for message in messages if isinstance(message, ToolMessage)]
    prompt = "\n".join(result.text for result in results)
    blocked_ids = {result.tool_call_id for result in results if BLOCKED_KEY in result.response_metadata}
    if trimmed_hits := [hit for hit in state.get(USED_HITS_KEY, ()) if hit[0] not in prompt]:
        trace.record_hits(trimmed_hits, from_previous_turn=True)
    for index, message in enumerate(messages):
        if isinstance(message, ToolMessage):
            record_tool_result(trace, message, from_previous_turn=index < turn_start)
        elif isinstance(message, AIMessage):
            if packed := message.response_metadata.get(FETCHED_KEY):
                trace.record_packed(packed, from_previous_turn=index < turn_start)
            # A blocked step had no effect, so the agent can still reach an answer that passes.
            if index > turn_start and blocked_ids.isdisjoint(call["id"] for call in message.tool_calls):
                trace.record_output(message, prompt)
                steps.append(message)
    return steps


def count_retries(messages: Sequence[BaseMessage]) -> int:
    """Return how many steps of the current turn were generated again after a fetch."""
    return sum(FETCHED_KEY in message.response_metadata for message in messages[_find_turn_start(messages) :])


def record_tool_result(trace: Trace, result: object, *, from_previous_turn: bool = False) -> Context | None:
    """Record the hits that were saved with a tool's result, or else those in its artifact or content."""
    if isinstance(result, ToolMessage):
        if packed := result.response_metadata.get(METADATA_KEY):
            trace.record_packed(packed, from_previous_turn=from_previous_turn)
            return None
        if context := trace.record_result(result.artifact, from_previous_turn=from_previous_turn):
            return context
        blocks = [result.content] if isinstance(result.content, str) else result.content
        result = [block if isinstance(block, str) else block.get("text", block) for block in blocks]
    return trace.record_result(result, from_previous_turn=from_previous_turn)


def _find_turn_start(messages: Sequence[BaseMessage]) -> int:
    return max((index for index, message in enumerate(messages) if message.type == "human"), default=0)
