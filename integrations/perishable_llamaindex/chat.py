"""A chat engine whose answers are checked before they reach the caller or the memory."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, MessageRole
from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.chat_engine.types import AgentChatResponse, BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.tools import ToolOutput
from llama_index.core.types import Thread

from perishable.errors import SetupError
from perishable.guard.hits import pack_turn_hits
from perishable.guard.policy import Policy
from perishable.guard.session import Session
from perishable_llamaindex.attempts import EngineRun
from perishable_llamaindex.internals.guard import get_memory, replace_memory
from perishable_llamaindex.memory import StagedMemory
from perishable_llamaindex.outputs import iterate_tokens, make_stream

type History = list[ChatMessage] | None


@dataclass
class GuardedChatStream(StreamingAgentChatResponse):
    """A streaming chat response whose `metadata["verdict"]` is set by the last token."""

    metadata: dict[str, Any] | None = None


class GuardedChatEngine(BaseChatEngine):
    """The chat engine that `guard` returns. It shares the wrapped engine's memory."""

    def __init__(self, chat_engine: BaseChatEngine, policy: Policy) -> None:
        if (memory := get_memory(chat_engine)) is None:
            raise SetupError(
                f"The guard cannot keep a rejected answer out of a {type(chat_engine).__name__}'s history. "
                "Guard a query engine, and chat through CondenseQuestionChatEngine.from_defaults(guarded)."
            )
        if isinstance(chat_engine, SimpleChatEngine):
            raise SetupError(
                "A SimpleChatEngine retrieves nothing, so no answer could be checked. "
                "Guard ContextChatEngine.from_defaults(FreshRetriever(...)) instead."
            )
        self.chat_engine, self.policy, self.memory = chat_engine, policy, memory

    @property
    def chat_history(self) -> list[ChatMessage]:
        return self.chat_engine.chat_history

    def reset(self) -> None:
        self.chat_engine.reset()

    def chat(self, message: str, chat_history: History = None, as_of: Any = None) -> AgentChatResponse:
        turn = _ChatTurn(self, message, as_of)
        response = turn.run.execute(lambda: turn.to_response(turn.copy_engine().chat(message, chat_history)))
        self.memory.put_messages(turn.build_messages(str(response)))
        return turn.to_chat_response(response)

    async def achat(self, message: str, chat_history: History = None, as_of: Any = None) -> AgentChatResponse:
        turn = _ChatTurn(self, message, as_of)

        async def run_query() -> RESPONSE_TYPE:
            return turn.to_response(await turn.copy_engine().achat(message, chat_history))

        response = await turn.run.aexecute(run_query)
        await self.memory.aput_messages(turn.build_messages(str(response)))
        return turn.to_chat_response(response)

    def stream_chat(self, message: str, chat_history: History = None, as_of: Any = None) -> GuardedChatStream:
        turn = _ChatTurn(self, message, as_of)

        def run_query() -> RESPONSE_TYPE:
            inner = turn.copy_engine().stream_chat(message, chat_history)
            return StreamingResponse(inner.response_gen, turn.to_response(inner).source_nodes)

        return turn.to_chat_stream(turn.run.execute(run_query))

    async def astream_chat(
        self, message: str, chat_history: History = None, as_of: Any = None
    ) -> GuardedChatStream:
        turn = _ChatTurn(self, message, as_of)

        async def run_query() -> RESPONSE_TYPE:
            inner = await turn.copy_engine().astream_chat(message, chat_history)
            return AsyncStreamingResponse(inner.async_response_gen(), turn.to_response(inner).source_nodes)

        return turn.to_async_chat_stream(await turn.run.aexecute(run_query))


class _ChatTurn:
    """One message and its answer, which is checked as a query engine's response."""

    def __init__(self, guarded: GuardedChatEngine, message: str, as_of: Any) -> None:
        self._engine, self._memory = guarded.chat_engine, guarded.memory
        self._session = Session(guarded.policy, message, as_of, needs_evidence=False)
        self.run = EngineRun(self._session)
        self._staged = StagedMemory(memory=self._memory)
        self._sources: list[ToolOutput] = []

    def copy_engine(self) -> BaseChatEngine:
        """Return a copy of the engine for one attempt, which writes to a staged memory."""
        self._staged = StagedMemory(memory=self._memory)
        return replace_memory(self._engine, self._staged)

    def to_response(self, inner: AgentChatResponse | StreamingAgentChatResponse) -> Response:
        self._sources = inner.sources
        return Response(inner.response, inner.source_nodes, getattr(inner, "metadata", None))

    def build_messages(self, answer: str) -> list[ChatMessage]:
        session, messages = self._session, self._staged
        if session.attempt.is_interrupted and not messages.staged:
            messages.put(ChatMessage(role=MessageRole.USER, content=session.attempt.trace.question))
        return messages.build_messages(
            pack_turn_hits(session.verdict), answer if session.is_replaced else None
        )

    def to_chat_response(self, response: RESPONSE_TYPE) -> AgentChatResponse:
        return AgentChatResponse(str(response), **self._get_response_fields(response))

    def to_chat_stream(self, response: RESPONSE_TYPE) -> GuardedChatStream:
        """Return a stream that, like LlamaIndex's own, is saved even if the caller does not read it."""

        def generate_chunks() -> Generator[ChatResponse]:
            text = ""
            for token in (
                iterate_tokens(response) if isinstance(response, StreamingResponse) else [str(response)]
            ):
                yield _make_chunk(text := text + token, token)
            self._memory.put_messages(self.build_messages(text))

        def drain_stream() -> None:
            with suppress(Exception):  # the stream keeps it, and raises it to its reader
                stream.write_response_to_history(StagedMemory(memory=self._memory))

        stream = GuardedChatStream(chat_stream=generate_chunks(), **self._get_response_fields(response))
        stream.write_response_to_history_thread = Thread(target=drain_stream)
        stream.write_response_to_history_thread.start()
        return stream

    def to_async_chat_stream(self, response: Any) -> GuardedChatStream:
        if not isinstance(response, AsyncStreamingResponse):
            response = make_stream([str(response)], AsyncStreamingResponse)

        async def generate_chunks() -> AsyncGenerator[ChatResponse]:
            text = ""
            async for token in response.async_response_gen():
                yield _make_chunk(text := text + token, token)
            await self._memory.aput_messages(self.build_messages(text))

        stream = GuardedChatStream(achat_stream=generate_chunks(), **self._get_response_fields(response))
        coroutine = stream.awrite_response_to_history(StagedMemory(memory=self._memory))
        stream.awrite_response_to_history_task = asyncio.create_task(coroutine)
        return stream

    def _get_response_fields(self, response: RESPONSE_TYPE) -> dict[str, Any]:
        return {
            "sources": [] if self._session.is_rejected else self._sources,  # they can quote the answer
            "source_nodes": getattr(response, "source_nodes", []),
            "metadata": getattr(response, "metadata", None),
        }


def _make_chunk(text: str, token: str) -> ChatResponse:
    return ChatResponse(message=ChatMessage(role=MessageRole.ASSISTANT, content=text), delta=token)
