"""Runs a session's attempts on a query engine or a chat engine."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    Response,
    StreamingResponse,
)

from perishable.guard.session import Attempt, Session
from perishable.guard.verdict import VERDICT_KEY
from perishable_llamaindex.handlers import install_handlers, report_run
from perishable_llamaindex.outputs import (
    append_caveat,
    aread_answer,
    iterate_tokens,
    make_abstention,
    read_answer,
)
from perishable_llamaindex.recorder import Recorder


class EngineRun:
    """One question to an engine.

    `placeholder` is an empty response of the engine's type. Only a run that has one can stop early.
    """

    def __init__(self, session: Session, placeholder: RESPONSE_TYPE | None = None) -> None:
        self._session, self._placeholder = session, placeholder
        self._answer: object = None

    def execute(self, query: Callable[[], RESPONSE_TYPE]) -> RESPONSE_TYPE:
        """Call `query` once per attempt, and return the finalized response or a live stream."""
        for attempt in self._session:
            with self._record(attempt):
                self._response = query()
                if self._can_stream():
                    return self._stream()
                self._response, self._answer = read_answer(self._response)
            self._check(self._answer)
        return self._finalize_response()

    async def aexecute(self, query: Callable[[], Awaitable[RESPONSE_TYPE]]) -> RESPONSE_TYPE:
        """Like `execute`, for an async `query`."""
        async for attempt in self._session:
            with self._record(attempt):
                self._response = await query()
                if self._can_stream():
                    return self._stream()
                self._response, self._answer = await aread_answer(self._response)
            self._check(self._answer)
        return self._finalize_response()

    @contextmanager
    def _record(self, attempt: Attempt) -> Iterator[None]:
        install_handlers()
        self._recorder = Recorder(attempt.trace)
        self._response, self._answer = self._placeholder or Response(None), None
        if attempt.policy.stop_early and self._placeholder:
            self._recorder.before_model = lambda: attempt.stop(attempt.find_early_stop())
        with self._recorder.activate(), attempt:
            try:
                yield
            finally:
                self._recorder.flush()

    def _can_stream(self) -> bool:
        with self._session.policy.suppress_in_shadow():
            self._recorder.flush(self._response.source_nodes)
        is_stream = isinstance(self._response, StreamingResponse | AsyncStreamingResponse)
        return is_stream and self._session.attempt.is_output_safe()

    def _check(self, answer: object) -> None:
        self._recorder.record_answer(answer)
        self._session.attempt.check(lambda: answer)

    def _report_verdict(self) -> dict[str, Any]:
        self._recorder.merge_into_outer()
        return report_run(self._session)

    def _finalize_response(self) -> RESPONSE_TYPE:
        summary, response = self._report_verdict(), self._response
        with self._session.policy.suppress_in_shadow():
            response = replace(response, metadata={**(response.metadata or {}), VERDICT_KEY: summary})
        return self._session.finalize_output(
            response,
            lambda message: make_abstention(message, response),
            lambda caveat: append_caveat(caveat, response, self._answer),
        )

    def _stream(self) -> RESPONSE_TYPE:
        """Return the response as a live stream, whose metadata gets the verdict after the last token."""
        response, recorder, session = self._response, self._recorder, self._session
        metadata = {key: value for key, value in (response.metadata or {}).items() if key != VERDICT_KEY}
        attempt = session.attempt

        def push_token(token: str) -> list[str]:
            recorder.flush()  # an engine may retrieve more while it streams
            return attempt.push_chunk(token)

        def finalize_tokens() -> list[str]:
            self._check("".join(attempt.chunks))
            metadata[VERDICT_KEY], remaining = self._report_verdict(), attempt.unreleased_chunks
            finalized: object = session.finalize_output(
                remaining, lambda text: [text], lambda text: [*remaining, text]
            )
            return finalized if isinstance(finalized, list) else [str(finalized)]

        def stream_tokens(stream: StreamingResponse) -> Generator[str]:
            with attempt:
                for token in recorder.wrap_tokens(iterate_tokens(stream)):
                    yield from push_token(token)
            yield from finalize_tokens()

        async def astream_tokens(stream: Any) -> AsyncGenerator[str]:
            with attempt:
                async for token in recorder.awrap_tokens(stream.async_response_gen()):
                    for released in push_token(token):
                        yield released
            for released in finalize_tokens():
                yield released

        if isinstance(response, StreamingResponse):
            return StreamingResponse(stream_tokens(response), response.source_nodes, metadata)
        return AsyncStreamingResponse(astream_tokens(response), response.source_nodes, metadata)
