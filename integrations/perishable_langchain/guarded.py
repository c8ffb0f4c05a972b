"""`guard`: a runnable that answers only from facts that are still valid."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack

from langchain_core.callbacks import adispatch_custom_event, dispatch_custom_event
from langchain_core.documents import Document
from langchain_core.messages import AIMessageChunk
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.config import get_callback_manager_for_config, var_child_runnable_config
from langchain_core.runnables.graph import Graph
from langchain_core.runnables.utils import ConfigurableFieldSpec, Input, Output

from perishable.errors import SetupError
from perishable.evidence.record import METADATA_KEY
from perishable.guard.hits import pack_turn_hits
from perishable.guard.policy import GuardOptions, Policy
from perishable.guard.session import Attempt, Session
from perishable.guard.verdict import VERDICT_KEY
from perishable_langchain import outputs
from perishable_langchain.attempts import VERDICT_EVENT, report_run, run_attempt
from perishable_langchain.chat import HISTORY_ERROR, add_history_metadata, require_no_persistence
from perishable_langchain.context import get_manager
from perishable_langchain.recorder import Recorder
from perishable_langchain.reranker import FreshnessCompressor
from perishable_langchain.turns import get_question, record_input


def guard(runnable: RunnableLike[Input, Output], **options: Unpack[GuardOptions]) -> Guard[Input, Output]:
    """Return a runnable that checks each answer, and by default abstains if it rests on a failing fact.

    Args:
        runnable: A chain, a graph, or anything else that LCEL accepts.
        options: See `perishable.guard.policy.Policy`.

    Returns:
        A runnable with the same schemas, whose `invoke`, `stream` and their async variants take `as_of`.

    Raises:
        SetupError: If `runnable` would save an answer to a history or checkpoint before it is checked.
    """
    bound: Runnable[Input, Any] = coerce_to_runnable(runnable)
    return Guard(bound, Policy(**options))


class Guard(Runnable[Input, Output]):
    """The runnable that `guard` returns. Concurrent runs can share it."""

    def __init__(self, bound: Runnable[Input, Output], policy: Policy) -> None:
        if policy.is_buffering:
            require_no_persistence(bound)
        self.bound, self.policy = bound, policy

    def __repr__(self) -> str:
        return f"guard({self.bound!r})"

    @property
    def InputType(self) -> type[Input]:
        return self.bound.InputType

    @property
    def OutputType(self) -> type[Output]:
        return self.bound.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.bound.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.bound.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.bound.get_output_schema(config)

    def get_graph(self, config: RunnableConfig | None = None) -> Graph:
        return self.bound.get_graph(config)

    def invoke(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Output:
        def run_guard(run_input: Input, run_manager: object, config: RunnableConfig) -> Output:
            (output,) = self._run(_ChainRun(self, run_input, config, is_stream=False), kwargs)
            return output

        config, is_traced = _prepare_config(kwargs, config)
        return (
            self._call_with_config(run_guard, input, config) if is_traced else run_guard(input, None, config)
        )

    async def ainvoke(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Output:
        async def run_guard(run_input: Input, run_manager: object, config: RunnableConfig) -> Output:
            chunks = self._arun(_ChainRun(self, run_input, config, is_stream=False), kwargs)
            (output,) = [chunk async for chunk in chunks]
            return output

        config, is_traced = _prepare_config(kwargs, config)
        return await (
            self._acall_with_config(run_guard, input, config) if is_traced else run_guard(input, None, config)
        )

    def stream(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Output]:
        def run_guard(_: object, run_manager: object, config: RunnableConfig) -> Iterator[Output]:
            return self._run(_ChainRun(self, input, config, is_stream=True), kwargs)

        config, is_traced = _prepare_config(kwargs, config)
        if is_traced:
            return self._transform_stream_with_config(iter([input]), run_guard, config)
        return run_guard(None, None, config)

    def astream(
        self, input: Input, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Output]:
        async def yield_input() -> AsyncIterator[Input]:
            yield input

        def run_guard(_: object, run_manager: object, config: RunnableConfig) -> AsyncIterator[Output]:
            return self._arun(_ChainRun(self, input, config, is_stream=True), kwargs)

        config, is_traced = _prepare_config(kwargs, config)
        if is_traced:
            return self._atransform_stream_with_config(yield_input(), run_guard, config)
        return run_guard(None, None, config)

    def _run(self, run: _ChainRun, kwargs: dict[str, Any]) -> Iterator[Output]:
        for attempt in run.session:
            with run.execute(attempt) as (run_input, config):
                if run.is_stream:
                    for chunk in self.bound.stream(run_input, config, **kwargs):
                        yield from attempt.push_chunk(chunk)
                else:
                    attempt.chunks.append(self.bound.invoke(run_input, config, **kwargs))
        report_run(run.session, run.config)
        if get_manager(run.config).handlers:
            dispatch_custom_event(VERDICT_EVENT, run.session.summary, config=run.config)
        yield from run.finalize_output()

    async def _arun(self, run: _ChainRun, kwargs: dict[str, Any]) -> AsyncIterator[Output]:
        async for attempt in run.session:
            with run.execute(attempt) as (run_input, config):
                if run.is_stream:
                    async for chunk in self.bound.astream(run_input, config, **kwargs):
                        for released in attempt.push_chunk(chunk):
                            yield released
                else:
                    attempt.chunks.append(await self.bound.ainvoke(run_input, config, **kwargs))
        report_run(run.session, run.config)
        if get_manager(run.config).handlers:
            await adispatch_custom_event(VERDICT_EVENT, run.session.summary, config=run.config)
        for released in run.finalize_output():
            yield released


class _ChainRecorder(Recorder):
    """Also stops the attempt before a tool whose arguments fail, and for `stop_early`."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt.trace)
        self._attempt, self.raise_error = attempt, attempt.policy.is_buffering

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        if self.raise_error and event.get("name") == "RunnableWithMessageHistory":
            raise SetupError(HISTORY_ERROR)  # it was built during the run
        super().on_chain_start(serialized, inputs, **event)

    def _before_model(self) -> None:
        self._attempt.stop(self._attempt.find_early_stop())

    def _before_tool(self, name: str, arguments: object) -> None:
        self._attempt.stop(
            self._attempt.find_early_stop() or self._attempt.find_blocked_call(name, arguments)
        )
        self._attempt.is_repeatable = False


class _ChainRun:
    """One run of a guarded runnable. The output of `invoke` is handled as a single chunk."""

    def __init__(
        self, guard: Guard[Any, Any], run_input: Any, config: RunnableConfig, is_stream: bool
    ) -> None:
        self.session = Session(guard.policy, get_question(run_input), config["metadata"].get("as_of"))
        self.config, self.is_stream = config, is_stream
        self._guard, self._input = guard, run_input

    @contextmanager
    def execute(self, attempt: Attempt) -> Iterator[tuple[Any, RunnableConfig]]:
        """Yield the input and the config for `attempt`, and check it afterwards."""
        trace, recorder = attempt.trace, _ChainRecorder(attempt)
        with attempt.policy.suppress_in_shadow():
            record_input(trace, self._input)
        run_input = self._refresh_documents(self._input, recorder) if trace.refreshed else self._input
        with run_attempt(attempt, recorder, self.config) as config:
            yield run_input, config
        attempt.check(lambda: outputs.get_answer(outputs.join_chunks(attempt.chunks)))

    def finalize_output(self) -> list[Any]:
        """Return the remaining chunks, with the verdict and the evidence in their metadata."""
        session, chunks = self.session, self.session.attempt.unreleased_chunks
        finalized = session.finalize_output(
            chunks, partial(self._make_abstention, chunks), partial(_append_caveat, chunks)
        )
        if session.policy.shadow:
            return chunks
        # A chain that takes only a question is never shown a previous turn.
        is_conversation = not (session.is_rejected or isinstance(self._input, str))
        is_text = all(isinstance(chunk, str) for chunk in session.attempt.chunks)
        if is_text and finalized is chunks and not is_conversation:
            return chunks  # a string has no metadata, so a deferred verdict stays unevaluated
        entries = {VERDICT_KEY: session.summary}
        if is_conversation and (packed := pack_turn_hits(session.verdict)):
            entries[METADATA_KEY] = packed
            add_history_metadata(self.config, entries)
        if finalized is not chunks:
            return [outputs.add_metadata(finalized, entries)]
        if not self.is_stream:
            return [outputs.add_metadata(chunks[0], entries)]
        if session.attempt.chunks and isinstance(last := session.attempt.chunks[-1], AIMessageChunk):
            return [*chunks, AIMessageChunk(content="", id=last.id, response_metadata=entries)]
        return chunks

    def _make_abstention(self, chunks: list[Any], message: str) -> Any:
        attempt = self.session.attempt
        if attempt.is_interrupted:
            chunks = [outputs.make_placeholder(self._guard.OutputType, self._input)]
        first_prompt = attempt.trace.outputs[0].prompt if attempt.trace.outputs else ""
        output = outputs.join_chunks(chunks or attempt.chunks)
        output = outputs.clear_generated_inputs(output, first_prompt, self._input)
        return outputs.make_abstention(message, output, self._input)

    def _refresh_documents(self, value: Any, recorder: Recorder) -> Any:
        """Return an input with the fetched facts among its documents, since no retriever will add them."""
        if isinstance(value, dict):
            return {key: self._refresh_documents(item, recorder) for key, item in value.items()}
        trace = self.session.attempt.trace
        is_documents = isinstance(value, list) and value and all(isinstance(item, Document) for item in value)
        if not (is_documents and trace.freshness):
            return value
        compressor = FreshnessCompressor(freshness=trace.freshness)
        return list(compressor.compress_documents(value, trace.question, [recorder]))


def _append_caveat(chunks: list[Any], caveat: str) -> list[Any] | None:
    """Append `caveat` in place to the last chunk that holds a part of the answer. None if no chunk does."""
    for index in reversed(range(len(chunks))):
        if (chunk := outputs.append_caveat(caveat, chunks[index])) is not None:
            chunks[index] = chunk
            return chunks
    return None


def _prepare_config(kwargs: dict[str, Any], config: RunnableConfig | None) -> tuple[RunnableConfig, bool]:
    """Return the run's config, and whether anything can observe a run of the guard's own, which is slow.

    `as_of` moves from `kwargs`, which LCEL drops, to the config's metadata, which it passes on.
    """
    config = ensure_config(config)
    if (as_of := kwargs.pop("as_of", None)) is not None:
        config["metadata"]["as_of"] = as_of
    manager = get_callback_manager_for_config(config)
    if manager.handlers or var_child_runnable_config.get() is not None:
        return config, True
    return {**config, "callbacks": manager}, False
