import json
from dataclasses import dataclass
from enum import Enum

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from llama_index.core.base.llms.types import ThinkingBlock, ToolCallBlock
from llama_index.core.llms import ChatMessage, TextBlock
from pydantic import BaseModel

from perishable.errors import InputError
from perishable.guard.steps import ReasoningStep, split_steps


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("", []),
        ("12", ["12"]),
        ("12.", ["12."]),
        ("[2]", ["[2]"]),
        ("12. That is the price.", ["12. That is the price."]),
        ("It is 4.1. That is normal! Is it?", ["It is 4.1.", "That is normal!", "Is it?"]),
        (
            "Dr. J. Lee (e.g. No. 5) left the U.S. Navy. Ask.",
            ["Dr. J. Lee (e.g. No. 5) left the U.S. Navy.", "Ask."],
        ),
        ("No. It is due on Jan. 5.", ["No.", "It is due on Jan. 5."]),
        ("<think>Hm. It is old.</think>12 euros", ["Hm.", "It is old.", "12 euros"]),
        ("<think>Cut off", ["Cut off"]),
        ("1. Look. Then read.\r\n2) Add.\n\n- Done", ["Look. Then read.", "Add.", "Done"]),
        ("1. Look. 2. Add.", ["Look.", "Add."]),
        ("**Step 1:** Look. Step 2: Add.", ["Look.", "Add."]),
        ("It is 12. [2] That is all.[1]", ["It is 12. [2]", "That is all.[1]"]),
        ("It is 12. [1] is old.", ["It is 12.", "[1] is old."]),
        ("-3 degrees", ["-3 degrees"]),
        ("价格是12。谢谢。", ["价格是12。", "谢谢。"]),
        ('```json\n{"price": 12, "sources": [2]}\n```', ["price: 12; sources: 2"]),
        ('{"price": 12', ['{"price": 12']),
        ("<answer>12</answer>", ["12"]),
        ("```12```", ["12"]),
        ("```Jon```", ["Jon"]),
    ],
)
def test_text_is_split_into_sentences_and_items(text, steps):
    assert split_steps(text) == steps


ARGUMENTS = {"to": "Jon"}


@pytest.mark.parametrize(
    "blocks",
    [
        [
            {"type": "thinking", "thinking": "Think.", "signature": "abc"},
            {"type": "redacted_thinking", "data": "xyz"},
            {"type": "text", "text": "Say.", "citations": None},
            {"type": "tool_use", "id": "7", "name": "page", "input": ARGUMENTS},
        ],
        [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Think."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Say."}]},
            {"type": "function_call", "call_id": "7", "name": "page", "arguments": json.dumps(ARGUMENTS)},
        ],
        {
            "role": "assistant",
            "reasoning_content": "Think.",
            "content": "Say.",
            "tool_calls": [{"type": "function", "function": {"name": "page", "arguments": '{"to": "Jon"}'}}],
        },
        [
            {"text": "Think.", "thought": True},
            {"text": "Say."},
            {"functionCall": {"name": "page", "args": ARGUMENTS}},
        ],
        [
            {"reasoningContent": {"reasoningText": {"text": "Think.", "signature": "abc"}}},
            {"text": "Say."},
            {"toolUse": {"toolUseId": "7", "name": "page", "input": ARGUMENTS}},
        ],
        [
            {"type": "reasoning", "reasoning": "Think.", "extras": {"signature": "abc"}},
            {"type": "image", "base64": "AAAA", "mime_type": "image/png"},
            {"type": "image", "url": "12.png"},
            {"type": "server_tool_result", "tool_call_id": "6", "output": "10 euros"},
            {"type": "text", "text": "Say.", "index": 3},
            {"type": "tool_call", "id": "7", "name": "page", "args": ARGUMENTS},
        ],
        AIMessage(
            "<think>Think.</think>Say.",
            tool_calls=[{"id": "7", "name": "page", "args": ARGUMENTS}],
            response_metadata={"tokens": 12},
        ),
        ChatMessage(
            role="assistant",
            blocks=[
                ThinkingBlock(content="Think.", num_tokens=12),
                TextBlock(text="Say."),
                ToolCallBlock(tool_call_id="7", tool_name="page", tool_kwargs=ARGUMENTS),
            ],
        ),
    ],
    ids=["anthropic", "responses", "chat", "gemini", "bedrock", "standard", "langchain", "llamaindex"],
)
def test_content_blocks_of_each_provider_are_split(blocks):
    steps = split_steps(blocks)
    assert steps == ["Think.", "Say.", "page(to: Jon)"]
    assert [isinstance(step, ReasoningStep) for step in steps] == [True, False, False]


PROVIDER_BLOCKS = [
    {"type": "file_search_call", "id": "f", "queries": ["Vela"], "results": [{"text": "Vela costs 10."}]},
    {
        "type": "web_search_call",
        "id": "w",
        "action": {"type": "search", "query": "10"},
    },
    {"type": "image_generation_call", "id": "i", "status": "completed", "result": "QUFB" * 1_000},
    {"type": "mcp_list_tools", "id": "m", "server_label": "shop", "tools": [{"name": "buy_10"}]},
    {"type": "compaction", "id": "c", "encrypted_content": "QUFB", "content": "Vela costs 10."},
    {"type": "code_execution_result", "code_execution_result": "10", "outcome": 1},
    {"type": "code_interpreter_call", "id": "p", "container_id": "c10", "outputs": [{"logs": "10"}]},
    {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "10"}},
    {"inlineData": {"mimeType": "image/png", "data": "QUFB"}},
]


@pytest.mark.parametrize("block", PROVIDER_BLOCKS, ids=lambda block: block.get("type", "untyped"))
def test_blocks_that_the_model_did_not_write_are_omitted(block):
    text = {"type": "text", "text": "Say."}
    assert split_steps([block, text]) == ["Say."]
    assert split_steps(AIMessage([{"type": "non_standard", "value": block}, text])) == ["Say."]


def test_code_that_the_model_wrote_is_a_step():
    block = {"type": "code_interpreter_call", "code": "print(12 * 2)", "outputs": [{"logs": "24"}]}
    assert split_steps([block]) == ["print(12 * 2)"]


def test_duplicated_tool_call_is_one_step():
    call = {"id": "7", "name": "page"}
    message = AIMessage(
        [{"type": "tool_use", "input": ARGUMENTS} | call], tool_calls=[{"args": ARGUMENTS} | call]
    )
    assert split_steps(message) == ["page(to: Jon)"]


def test_sentence_split_at_a_citation_is_rejoined():
    blocks = [
        {"type": "text", "text": "It costs "},
        {"type": "text", "text": "little.", "citations": [{"cited_text": "Vela is 10 euros."}]},
    ]
    assert split_steps(blocks) == ["It costs little.", "Vela is 10 euros."]


def test_structured_output_is_split_by_field():
    class Plan(Enum):
        PLUS = "Plus"

    @dataclass
    class Quote:
        plan: Plan
        price: float

    class Answer(BaseModel):
        reasoning: str
        quotes: list[Quote]
        note: str | None = None
        citations: list[int]

    answer = Answer(reasoning="Look. Add.", quotes=[Quote(Plan.PLUS, 12.5)] * 2, citations=[1, 2])
    assert split_steps(answer) == ["Look.", "Add.", *["plan: Plus; price: 12.5"] * 2, "citations: 1, 2"]


@pytest.mark.parametrize(
    "record",
    [
        {"type": "image", "price": 12},
        {"type": "text", "text": "Cheap", "price": 12},
        {"type": "message", "status": 12},
        {"id": 1, "name": "Vela", "input": "USB", "price": 12},
        {"role": "sales assistant", "pay": 12},
        {"text": "Cheap", "status": 12},
        {"type": "file", "data": "x", "price": 12},
    ],
)
def test_record_that_resembles_a_block_keeps_its_values(record):
    assert "12" in " ".join(split_steps(record))


def test_cyclic_output_raises():
    loop = []
    loop += [loop, loop]
    with pytest.raises(InputError, match="contains itself"):
        split_steps(loop)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["Vela", "4.1", "Dr.", "is", "12.5.", "[2]", "Yes!", "\n", "e.g.", "old."])))
def test_prose_keeps_all_words_in_order(words):
    text = " ".join(words)
    assert " ".join(split_steps(text)).split() == text.split()


@pytest.mark.parametrize("message_type", ["ai", "chat", "human"])
def test_message_id_is_not_a_step(message_type):
    assert split_steps({"type": message_type, "content": "It is 55 euros.", "id": "run-40"}) == [
        "It is 55 euros."
    ]
