"""Reads the answer of a response, and replaces or extends it within the response's type."""

from collections.abc import AsyncGenerator, Generator
from dataclasses import replace
from typing import Any

from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)

from perishable.guard.verdict import VERDICT_KEY
from perishable_llamaindex.internals.guard import get_response_kind

type StreamType = type[StreamingResponse | AsyncStreamingResponse]


def read_answer(response: RESPONSE_TYPE) -> tuple[RESPONSE_TYPE, object]:
    """Return an equivalent unread response, and the whole answer."""
    if not isinstance(response, StreamingResponse | AsyncStreamingResponse):
        return response, response.response
    tokens = list(iterate_tokens(response)) if isinstance(response, StreamingResponse) else [str(response)]
    return make_stream(tokens, type(response), response), "".join(tokens)


async def aread_answer(response: RESPONSE_TYPE) -> tuple[RESPONSE_TYPE, object]:
    """Like `read_answer`, without blocking on an async stream."""
    if not isinstance(response, AsyncStreamingResponse):
        return read_answer(response)
    tokens = [token async for token in response.async_response_gen()]
    return make_stream(tokens, type(response), response), "".join(tokens)


def iterate_tokens(response: StreamingResponse) -> Generator[str]:
    """Yield the tokens of `response`, even if it has been read already."""
    yield from response.response_gen if response.response_txt is None else [response.response_txt]


def make_stream(tokens: list[str], stream_type: StreamType, original: RESPONSE_TYPE | None = None) -> Any:
    """Return a streaming response of `tokens`, with the sources and metadata of `original`."""

    async def yield_tokens() -> AsyncGenerator[str]:
        for token in tokens:
            yield token

    is_async = issubclass(stream_type, AsyncStreamingResponse)
    generator: Any = yield_tokens() if is_async else (token for token in tokens)
    sources, metadata = (original.source_nodes, original.metadata) if original else ([], None)
    return stream_type(generator, sources, metadata)


def make_placeholder(engine: object, stream_type: StreamType) -> RESPONSE_TYPE | None:
    """Return an empty response of the type that `engine` gives, or None if that is unknown."""
    kind = get_response_kind(engine)
    if kind == "stream":
        stream: RESPONSE_TYPE = make_stream([], stream_type)
        return stream
    return PydanticResponse(None) if kind == "structured" else Response(None) if kind else None


def make_abstention(message: str, response: RESPONSE_TYPE) -> RESPONSE_TYPE | None:
    """Return `message` in the type of `response`, or None for structured output.

    Other metadata and nodes without metadata are dropped, since engines quote their answers there.
    """
    sources = [hit for hit in response.source_nodes if hit.node.metadata]
    metadata = {VERDICT_KEY: (response.metadata or {})[VERDICT_KEY]}
    return _replace_text(replace(response, source_nodes=sources, metadata=metadata), message)


def append_caveat(caveat: str, response: RESPONSE_TYPE, answer: object) -> RESPONSE_TYPE | None:
    """Return `response` with its `answer` followed by `caveat`, or None for structured output."""
    return _replace_text(response, f"{answer}{caveat}")


def _replace_text(response: RESPONSE_TYPE, text: str) -> RESPONSE_TYPE | None:
    if isinstance(response, PydanticResponse):
        return None
    if isinstance(response, Response):
        return Response(text, response.source_nodes, response.metadata)
    stream: RESPONSE_TYPE = make_stream([text], type(response), response)
    return stream
