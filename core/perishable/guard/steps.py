"""Splits the output of a model into reasoning steps."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from itertools import groupby
from typing import Any, TypeGuard

from perishable.errors import InputError
from perishable.text.tokenization import split_sentences

MAX_DEPTH = 64

_REASONING_TAGS = "think|thinking|thought|reasoning|reflection|scratchpad"
_REASONING = re.compile(
    rf"<(?:{_REASONING_TAGS})>(.*?)(?:</(?:{_REASONING_TAGS})>|$)", re.IGNORECASE | re.DOTALL
)
_MARKUP = re.compile(rf"</?(?:{_REASONING_TAGS}|answer|final_answer|output)>|```(?:[\w-]+\n)?", re.IGNORECASE)
_LIST_MARKER = re.compile(
    r"(?:[-*+•]|#{1,6})\s+(?![*\s]{0,3}step \d)"
    r"|[-#*\s]{0,9}step \d{1,4}(?:\*\*)?\s?[:.)\u2013\u2014-](?:\*\*)?\s*"
    r"|(?:\*\*|\()?(?P<number>\d{1,4})[.)](?:\*\*)?\s+",
    re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"\**\d{1,4}\.")
_TRAILING_CITATION = re.compile(r"(?<=[.!?] )\[[\d,^ ]{1,20}]$")


def _to_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


_REASONING_BLOCKS = _to_set("reasoning reasoning_content reasoning_text summary_text thinking")
_WRAPPER_BLOCKS = _REASONING_BLOCKS | _to_set("text output_text refusal message non_standard")
_CALL_BLOCKS = _to_set("""tool_call tool_call_chunk invalid_tool_call server_tool_call server_tool_call_chunk
    tool_use server_tool_use mcp_tool_use mcp_call function function_call custom_tool_call""")
# Blocks that a provider or a tool wrote, such as `file_search_call` and `code_execution_result`.
_PROVIDER_BLOCK = re.compile(
    r"\w*(?:tool_result|execution_result|search_results?|_call_output)|mcp_list_tools|compaction"
    r"|(?:file_search|web_search|tool_search|image_generation|code_interpreter)_call|container_upload|item_reference"
)
_PROVIDER_KEYS = _to_set("code_execution_result codeExecutionResult inline_data inlineData toolResult")
_MEDIA_BLOCKS = _to_set("image image_url audio video file redacted_thinking")
_MEDIA_KEYS = _to_set(
    "base64 data detail file_id image image_url image_mimetype mime_type path source source_type url"
)
_METADATA_KEYS = _to_set("""type block_type id index role status phase signature thought thought_signature
    thoughtSignature extras encrypted_content annotations citations logprobs cache_control num_tokens
    additional_information""")
_UNTYPED_BLOCK_KEYS = _to_set(
    "text thought signature thought_signature thoughtSignature reasoningContent reasoningText"
)
_UNTYPED_CALLS = ("function", "function_call", "functionCall", "toolUse")
_ARGUMENT_KEYS = ("args", "arguments", "input", "tool_kwargs")
_MESSAGE_KEYS = ("reasoning_content", "reasoning", "content", "blocks", "tool_calls")
_MESSAGE_TYPES = _to_set("ai AIMessageChunk chat ChatMessageChunk human")


class ReasoningStep(str):
    """A step of the model's private reasoning, as opposed to its answer."""

    __slots__ = ()


def split_steps(output: object) -> list[str]:
    """Return the steps of a model's `output`, in order.

    A step is a sentence, a list item, a tool call, or a run of short fields of a structured output.
    Signatures, ids, media and tool results are omitted, since the model did not write them.

    Args:
        output: Text, a message, content blocks, a mapping, a dataclass, a pydantic model, or a list of these.

    Raises:
        InputError: If `output` contains itself or is nested more than 64 levels deep.
    """
    return list(_split_output(output, 0))


def _split_output(output: object, depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise InputError(f"The output contains itself, or is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(output, str):
        yield from _split_text(output, depth)
    elif (fields := get_fields(output)) is not None:
        yield from _split_record(fields, depth + 1)
    elif _is_list(output):
        for item in _join_text_blocks(output):
            yield from _split_output(item, depth + 1)
    elif isinstance(output, Enum):
        yield from _split_output(output.value, depth + 1)
    elif output is not None and not isinstance(output, bytes):
        yield str(output)


def _split_text(text: str, depth: int) -> Iterator[str]:
    for index, section in enumerate(_REASONING.split(text)):
        for part in _MARKUP.split(section):
            record = _parse_json_record(part)
            steps = _split_prose(part) if record is None else _split_output(record, depth + 1)
            yield from map(ReasoningStep, steps) if index % 2 else steps


def _parse_json_record(text: str) -> object:
    """Return `text` parsed as a JSON object or list of objects, or None. `[2]` is a citation, not JSON."""
    if not text.lstrip().removeprefix("[").lstrip().startswith("{"):
        return None
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None


def _split_prose(text: str) -> Iterator[str]:
    expected_numbers = {1}
    for line in filter(None, map(str.strip, text.splitlines())):
        item: list[str] | None = None
        for sentence in _split_line(line):
            marker = _LIST_MARKER.match(sentence)
            # "12. That is the price" is an answer, unless an item 11 came before it.
            if marker and marker["number"] and int(marker["number"]) not in expected_numbers:
                marker = None
            if marker:
                if marker["number"]:
                    expected_numbers.add(int(marker["number"]) + 1)
                yield from _join_parts(item)
                item = [sentence[marker.end() :]]
            elif item is None:
                yield sentence
            else:
                item.append(sentence)
        yield from _join_parts(item)


def _join_parts(parts: list[str] | None, separator: str = " ") -> list[str]:
    text = separator.join(parts or ()).strip()
    return [text] if text else []


def _split_line(line: str) -> list[str]:
    """Return the sentences of `line`. A list number, and the citation in "[1] says", join the next one."""
    sentences: list[str] = []
    for sentence in split_sentences(line):
        previous = sentences[-1] if sentences else ""
        if _LIST_NUMBER.fullmatch(previous):
            sentence = f"{sentences.pop()} {sentence}"
        elif sentence[0].islower() and (citation := _TRAILING_CITATION.search(previous)):
            sentences[-1], sentence = previous[: citation.start() - 1], f"{citation[0]} {sentence}"
        sentences.append(sentence)
    return sentences


def get_fields(output: object) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping, a dataclass or a pydantic model, or None for any other `output`."""
    if isinstance(output, Mapping):
        return output
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if hasattr(type(output), "model_fields") or hasattr(type(output), "__fields__"):
        return dict(output)  # type: ignore[call-overload,no-any-return]
    return None


def _is_list(output: object) -> TypeGuard[Sequence[object] | Set[object]]:
    return isinstance(output, Sequence | Set) and not isinstance(output, str | bytes)


def _join_text_blocks(items: Sequence[object] | Set[object]) -> Iterator[object]:
    """Rejoin the text blocks into which providers split a sentence at its citations."""
    for cited, run in groupby(items, key=_is_text_block):
        blocks: list[Any] = list(run)
        if cited and any(_get_quotations(block) for block in blocks):
            yield "".join(block["text"] for block in blocks)
            yield from (quotation for block in blocks for quotation in _get_quotations(block))
        else:
            yield from blocks


def _is_text_block(item: object) -> bool:
    return isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str)


def _get_quotations(block: Mapping[str, Any]) -> list[str]:
    citations = block.get("citations") or block.get("annotations") or ()
    return [
        citation["cited_text"]
        for citation in citations
        if isinstance(citation, Mapping) and citation.get("cited_text")
    ]


def _split_record(fields: Mapping[Any, Any], depth: int) -> Iterator[str]:
    kind = fields.get("type", fields.get("block_type"))
    kind = kind if isinstance(kind, str) else ""
    call = next((fields[key] for key in _UNTYPED_CALLS if isinstance(fields.get(key), Mapping)), fields)
    arguments = next((key for key in _ARGUMENT_KEYS if key in call), None)
    content = fields.keys() - _METADATA_KEYS
    if arguments and (kind in _CALL_BLOCKS or call is not fields or content == {"name", "args"}):
        name = call.get("name") or call.get("tool_name") or "tool"
        yield f"{name}({'; '.join(_split_output(call[arguments], depth))})"
    elif kind in _MESSAGE_TYPES or (
        fields.get("role") == "assistant" and not content.isdisjoint(_MESSAGE_KEYS)
    ):
        yield from _split_message(fields, depth)
    elif _PROVIDER_BLOCK.fullmatch(kind) or (kind in _MEDIA_BLOCKS and content <= _MEDIA_KEYS):
        yield from _split_output(fields.get("code"), depth)  # the model wrote an interpreter's input
    elif (kind in _WRAPPER_BLOCKS and content) or fields.keys() <= _UNTYPED_BLOCK_KEYS:
        steps = _split_output([value for key, value in fields.items() if key in content], depth)
        is_reasoning = kind in _REASONING_BLOCKS or fields.get("thought") or "reasoningText" in fields
        yield from map(ReasoningStep, steps) if is_reasoning else steps
    elif not (content and content <= _PROVIDER_KEYS):
        yield from _split_fields(fields, depth)


def _split_message(fields: Mapping[Any, Any], depth: int) -> Iterator[str]:
    extra = fields.get("additional_kwargs") or {}
    reasoning = [extra.get("reasoning_content"), fields.get("reasoning_content"), fields.get("reasoning")]
    yield from map(ReasoningStep, _split_output(reasoning, depth))
    yield from (content := list(_split_output([fields.get("content"), fields.get("blocks")], depth)))
    # A message may hold each tool call twice: as a content block, and under `tool_calls`.
    yield from (step for step in _split_output(fields.get("tool_calls"), depth) if step not in content)


def _split_fields(fields: Mapping[Any, Any], depth: int) -> Iterator[str]:
    """Yield consecutive short fields as one step of `name: value` pairs, and split prose fields as text."""
    short_fields: list[str] = []
    for key, value in fields.items():
        steps = list(_split_output(value, depth))
        is_plain_list = _is_list(value) and all(isinstance(item, str | int | float) for item in value)
        if any(step.endswith((".", "!", "?")) for step in steps) or (len(steps) > 1 and not is_plain_list):
            yield from _join_parts(short_fields, "; ")
            yield from steps
            short_fields = []
        elif steps:
            short_fields.append(f"{key}: {', '.join(steps)}")
    yield from _join_parts(short_fields, "; ")
