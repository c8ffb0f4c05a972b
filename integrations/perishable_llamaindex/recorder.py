"""Writes the retrievals and model outputs of an attempt into its trace."""

import re
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock
from llama_index.core.schema import NodeWithScore

from perishable.guard.hits import Hit
from perishable.guard.trace import Trace
from perishable.retrieval.run import Refresh
from perishable_llamaindex.context import current_run

_CITATION_CHUNK = re.compile(r"Source \d+:\n(.*)\n", re.DOTALL)


@dataclass
class Prompt:
    """The hits that one synthesis shows to the model, and the model's latest output for them."""

    hits: list[Hit]
    ids: list[str]
    latest_output: object = None


@dataclass(frozen=True)
class Span:
    """A span in which a model's output is an answer to `prompt` or, without one, part of a search."""

    id: str
    parent: Span | None
    prompt: Prompt | None


current_span: ContextVar[Span | None] = ContextVar("perishable_span", default=None)


class Recorder:
    """Records one attempt, and is the `Run` of the searches inside it.

    Attributes:
        outer: The recorder of the enclosing run, as when a guarded engine is a sub-engine.
        prompt: The latest prompt, or None if the model has been shown no hits.
        before_model: Is called before each model call, and may raise to end the attempt.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.outer = trace, get_recorder()
        if self.outer and trace.as_of is None:
            trace.as_of = self.outer.as_of
        self.as_of: Any = trace.as_of
        self.refreshed: Sequence[Refresh] = [*(self.outer.refreshed if self.outer else ()), *trace.refreshed]
        self.record_search, self.live_evidence = trace.record_search, trace.live_evidence
        self.prompt: Prompt | None = None
        self.before_model: Callable[[], None] | None = None
        self._pending_nodes: list[NodeWithScore] | None = None
        self._pending_outputs: list[object] = []
        self._lock = threading.RLock()

    def add_pending_nodes(self, nodes: Sequence[NodeWithScore], replaced: Sequence[NodeWithScore]) -> None:
        """Add nodes that a retriever found, or that a postprocessor selected from `replaced`."""
        replaced_ids = set(map(id, replaced))
        with self._lock:
            remaining = (node for node in self._pending_nodes or () if id(node) not in replaced_ids)
            self._pending_nodes = [*remaining, *nodes]

    def add_pending_output(self, output: object) -> None:
        """Add an output from outside any synthesizer. If a synthesis follows, it was only a query rewrite."""
        with self._lock:
            if self._pending_nodes is not None or self.prompt:
                self._pending_outputs.append(output)

    def record_prompt(self, nodes: Sequence[NodeWithScore]) -> Prompt:
        """Record that the model is shown `nodes`, and discard whatever is pending."""
        hits: list[Hit] = [(_strip_citation(hit.node.get_content()), hit.node.metadata) for hit in nodes]
        with self._lock:
            self._pending_nodes, self._pending_outputs = None, []
            self.prompt = Prompt(hits, [hit.node.node_id for hit in nodes])
            self.trace.record_hits(hits, self.prompt.ids)
            return self.prompt

    def flush(self, sources: Sequence[NodeWithScore] = ()) -> None:
        """Record what is pending. An engine without a synthesizer shows `sources`, or else all it found."""
        with self._lock:
            outputs, self._pending_outputs = self._pending_outputs, []
            if self._pending_nodes is not None or (sources and not self.prompt):
                self.record_prompt(sources or self._pending_nodes or ())
            for output in outputs:
                self.record_output(output)

    def record_output(self, output: object, prompt: Prompt | None = None) -> None:
        """Record the model's output for `prompt`, by default the latest one."""
        with self._lock:
            prompt = prompt or self.prompt
            # A model's `chat` may call its own `complete`, and then both report the output.
            if prompt is None or output == prompt.latest_output:
                return
            if prompt is not self.prompt:  # sub-questions are answered concurrently
                self.trace.record_hits(prompt.hits, prompt.ids)
            self.prompt, prompt.latest_output = prompt, output
            self.trace.record_output(output)

    def record_answer(self, answer: object) -> None:
        """Record the engine's answer, unless it is part of the model's latest output."""
        self.flush()
        output = self.prompt and self.prompt.latest_output
        texts = (
            [item.text for item in output if isinstance(item, TextBlock)] if isinstance(output, list) else []
        )
        if isinstance(answer, str) and answer.strip() not in "\n".join(texts or [str(output or "")]):
            self.record_output(answer)

    def merge_into_outer(self) -> None:
        """Append the record of a final attempt to that of the enclosing run."""
        if self.outer:
            with self.outer._lock:
                self.outer.trace.merge(self.trace)
                self.outer.prompt = self.prompt or self.outer.prompt

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current recorder, outside any span."""
        with current_run.set(self), current_span.set(None):
            yield

    def wrap_tokens(self, tokens: Iterator[str], span: Span | None = None) -> Generator[str]:
        """Yield `tokens` with the recorder active, since a stream calls the model only when it is read."""
        while True:
            with current_run.set(self), current_span.set(span):
                token = next(tokens, None)
            if token is None:
                return
            yield token

    async def awrap_tokens(
        self, tokens: AsyncGenerator[str], span: Span | None = None
    ) -> AsyncGenerator[str]:
        """Like `wrap_tokens`, for an async stream."""
        while True:
            with current_run.set(self), current_span.set(span):
                token = await anext(tokens, None)
            if token is None:
                return
            yield token


def get_recorder() -> Recorder | None:
    """Return the recorder of the current run, if there is one."""
    run = current_run.get()
    return run if isinstance(run, Recorder) else None


def get_message_output(message: ChatMessage) -> object:
    """Return a message's reasoning, text and tool calls. Some providers keep them outside the blocks."""
    blocks: list[object] = list(message.blocks)
    if not any(isinstance(block, ToolCallBlock) for block in blocks):
        blocks += message.additional_kwargs.get("tool_calls") or ()
    if reasoning := message.additional_kwargs.get("reasoning_content"):
        blocks.insert(0, reasoning)
    return (message.content or "") if all(isinstance(block, TextBlock) for block in blocks) else blocks


def _strip_citation(text: str) -> str:
    """Remove the source number that `CitationQueryEngine` puts before each chunk."""
    chunk = _CITATION_CHUNK.fullmatch(text)
    return chunk[1] if chunk else text
