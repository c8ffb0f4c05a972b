"""Test facts in real LlamaIndex stores and engines. Only the language model is scripted."""

import asyncio
import re
import zlib
from datetime import UTC, datetime, timedelta
from typing import Any

from llama_index.core import VectorStoreIndex
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    LLMMetadata,
    TextBlock,
    ToolCallBlock,
)
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import CustomLLM
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.memory import BaseMemory
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode
from pydantic import Field

from perishable import Freshness
from perishable_llamaindex import FreshRetriever

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
ABSTENTION = "I cannot answer"
PRICE, ON_CALL = "What does Vela cost?", "Who is on call for the pager?"


def make_fact(subject, predicate, value, time, text):
    return {"subject": subject, "predicate": predicate, "value": value, "time": time, "text": text}


OLD_PRICE = make_fact("Vela", "price", "10 euros", "2024-01-01", "Vela does cost 10 euros.")
NEW_PRICE = make_fact("Vela", "price", "12 euros", "2026-08-25", "Vela does cost 12 euros.")
JON = make_fact("pager", "on_call", "Jonas", "2024-09-01", "Jonas is on call for the pager.")
MIRA = make_fact("pager", "on_call", "Mira", "2026-09-01", "Mira is on call for the pager.")
FACTS = (OLD_PRICE, NEW_PRICE, JON)


class FakeClock:
    def __init__(self):
        self.now = TODAY

    def __call__(self):
        return self.now


def make_freshness(clock=None):
    half_lives = {"price": timedelta(days=30), "on_call": timedelta(days=7)}
    return Freshness(half_lives, clock=clock or FakeClock())


class BagOfWords(BaseEmbedding):
    def _get_text_embedding(self, text):
        vector = [0.01] * 256
        for word in re.findall(r"[a-z]\w+", text.lower()):
            vector[zlib.crc32(word.encode()) % 256] += 1
        return vector

    def _get_query_embedding(self, query):
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


def make_index(facts=FACTS):
    nodes = []
    for item in facts:
        metadata = {key: value for key, value in item.items() if key != "text"}
        hidden = {
            "excluded_embed_metadata_keys": list(metadata),
            "excluded_llm_metadata_keys": list(metadata),
        }
        nodes.append(TextNode(text=item["text"], metadata=metadata, **hidden))
    return VectorStoreIndex(nodes, embed_model=BagOfWords())


def make_retriever(facts=FACTS, freshness=None, k=2, **options):
    return FreshRetriever(make_index(facts), freshness=freshness or make_freshness(), k=k, **options)


def make_engine(llm, retriever=None, **options):
    return RetrieverQueryEngine.from_args(retriever or make_retriever(), llm=llm, **options)


def answer_top_hit(prompt):
    """Answers with the first fact in the prompt."""
    return re.search(r"\w+ (does cost \d+ euros|is on call for the pager)\.", prompt)[0]


def make_tool_call(tool, **arguments):
    return ToolCallBlock(tool_call_id=f"call-{tool}", tool_name=tool, tool_kwargs=arguments)


class ScriptedLLM(FunctionCallingLLM):
    """Returns `replies` in order, repeating the last: text, blocks, or a function of the prompt."""

    replies: Any
    calls: list = Field(default_factory=list)
    streamed: list = Field(default_factory=list)

    def __init__(self, *replies):
        super().__init__(replies=replies or (answer_top_hit,))

    @property
    def metadata(self):
        return LLMMetadata(is_chat_model=True, is_function_calling_model=True, context_window=100_000)

    def _reply(self, messages):
        reply = self.replies[min(len(self.calls), len(self.replies) - 1)]
        self.calls.append(list(messages))
        reply = reply("\n".join(item.content or "" for item in messages)) if callable(reply) else reply
        parts = reply if isinstance(reply, list) else [reply]
        blocks = [TextBlock(text=part) if isinstance(part, str) else part for part in parts]
        return ChatMessage(role="assistant", blocks=blocks)

    def _stream(self, messages):
        whole, text = self._reply(messages), ""
        for token in re.findall(r"\S+\s*", whole.content or ""):
            text += token
            self.streamed.append(token)
            yield ChatResponse(message=ChatMessage(role="assistant", content=text), delta=token)
        yield ChatResponse(message=whole, delta="")

    @llm_chat_callback()
    def chat(self, messages, **kwargs):
        return ChatResponse(message=self._reply(messages))

    @llm_chat_callback()
    async def achat(self, messages, **kwargs):
        await asyncio.sleep(0)
        return ChatResponse(message=self._reply(messages))

    @llm_chat_callback()
    def stream_chat(self, messages, **kwargs):
        return self._stream(messages)

    @llm_chat_callback()
    async def astream_chat(self, messages, **kwargs):
        async def generate_chunks():
            for chunk in self._stream(messages):
                await asyncio.sleep(0)
                yield chunk

        return generate_chunks()

    def complete(self, prompt, formatted=False, **kwargs):
        return CompletionResponse(text=self.chat([ChatMessage(content=prompt)]).message.content)

    async def acomplete(self, prompt, formatted=False, **kwargs):
        return self.complete(prompt)

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError

    async def astream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError

    def _prepare_chat_with_tools(self, tools, user_msg=None, chat_history=None, **kwargs):
        asked = [ChatMessage(content=user_msg) if isinstance(user_msg, str) else user_msg] if user_msg else []
        return {"messages": [*(chat_history or ()), *asked]}

    def get_tool_calls_from_response(self, response, **kwargs):
        return [
            ToolSelection(tool_id=item.tool_call_id, tool_name=item.tool_name, tool_kwargs=item.tool_kwargs)
            for item in response.message.blocks
            if isinstance(item, ToolCallBlock)
        ]


class ListMemory(BaseMemory):
    """A memory that a context can serialise. With pydantic 2.14, a `ChatMemoryBuffer` cannot be."""

    messages: list[ChatMessage] = Field(default_factory=list)

    @classmethod
    def from_defaults(cls):
        return cls()

    def get(self, input=None, **kwargs):
        return self.get_all()

    def get_all(self):
        return list(self.messages)

    def put(self, message):
        self.messages.append(message)

    def set(self, messages):
        self.messages = list(messages)

    def reset(self):
        self.set([])


class CompletionLLM(CustomLLM):
    """A completion model that keeps nothing."""

    reply: Any = answer_top_hit
    is_chat_model: bool = False

    @property
    def metadata(self):
        return LLMMetadata(is_chat_model=self.is_chat_model, context_window=100_000)

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        return CompletionResponse(text=self.reply(prompt))

    @llm_completion_callback()
    def stream_complete(self, prompt, formatted=False, **kwargs):
        text = ""
        for token in re.findall(r"\S+\s*", self.reply(prompt)):
            text += token
            yield CompletionResponse(text=text, delta=token)
