"""The state of an agent's turn: the guard's own record, the evidence of its tools, and the scratchpad."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from llama_index.core.agent.react.types import ObservationReasoningStep, ResponseReasoningStep
from llama_index.core.agent.workflow import AgentStream, FunctionAgent, ReActAgent
from llama_index.core.base.llms.types import ChatMessage, MessageRole, TextBlock
from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import QueryEngineTool, RetrieverTool, ToolOutput

from perishable.errors import PerishableError
from perishable.guard.hits import PackedHits, pack_turn_hits
from perishable.guard.session import Attempt, Session
from perishable.guard.trace import Trace
from perishable.guard.verdict import VERDICT_KEY
from perishable_llamaindex.handlers import report_run
from perishable_llamaindex.recorder import Recorder

_STORE_KEY = "perishable"


@dataclass
class Turn:
    """One user message and the steps up to its answer. It is saved in the workflow's context as JSON values.

    Attributes:
        log: In order, each tool's packed hits (a mapping) and each model output's steps (a list).
        left_over: The packed hits of an interrupted turn, whose tool results the agent still has.
        ending: Once the answer is finalized, its verdict and the hits to save in the memory.
    """

    as_of: str | None = None
    log: list[PackedHits | list[str]] = field(default_factory=list)
    left_over: list[PackedHits] = field(default_factory=list)
    ending: dict[str, Any] | None = None
    retry_count: int = 0

    @classmethod
    async def load(cls, context: Any) -> Self:
        """Return a copy of the turn in `context`."""
        fields = await context.store.get(_STORE_KEY, default=None) or {}
        return cls(**fields | {"log": list(fields.get("log", ()))})

    async def save(self, context: Any) -> None:
        """Store the turn in `context`."""
        await context.store.set(_STORE_KEY, dict(vars(self)))

    @property
    def evidence(self) -> list[PackedHits]:
        """All packed hits of the turn."""
        return [*self.left_over, *(entry for entry in self.log if isinstance(entry, dict))]

    def replay(self, trace: Trace, history: Sequence[PackedHits]) -> None:
        """Record `history` and the turn so far. In a retry, hits from before the fetch count only if used."""
        for packed in (*history, *(self.evidence if trace.refreshed else self.left_over)):
            trace.record_packed(packed, from_previous_turn=True)
        for entry in () if trace.refreshed else self.log:
            if isinstance(entry, dict):
                trace.record_packed(entry)
            else:
                trace.record_output(entry)


class RecordedOutput(ToolOutput):
    """A tool's output with its packed hits, and with the turn's ending if it goes directly to the user."""

    evidence: PackedHits | None = None
    ending: dict[str, Any] | None = None


def report_turn(session: Session, evidence: Sequence[PackedHits]) -> dict[str, Any]:
    """Report the verdict of `session`, and return `Turn.ending` for a turn with these packed hits."""
    return {VERDICT_KEY: report_run(session), "evidence": pack_turn_hits(session.verdict, evidence)}


def record_tool_output(
    output: ToolOutput, tool: object, session: Session, recorder: Recorder, is_direct: bool
) -> RecordedOutput:
    """Return `output` with its evidence. If `is_direct`, it is checked and finalized as the answer."""
    result = RecordedOutput(
        **{name: getattr(output, name) for name in (*ToolOutput.model_fields, "exception")}
    )
    with session.policy.suppress_in_shadow():
        _record_hits(output, isinstance(tool, RetrieverTool | QueryEngineTool), recorder)
        result.evidence = recorder.trace.pack_contexts()
    recorder.merge_into_outer()
    if is_direct and not output.is_error:
        session.attempt.check(lambda: output.content)
        result.ending = report_turn(session, [result.evidence] if result.evidence else [])
        finalized = session.finalize_output(output.content, str, lambda caveat: output.content + caveat)
        if session.is_replaced:
            result.content = result.raw_output = str(finalized)
    return result


def _record_hits(output: ToolOutput, is_search: bool, recorder: Recorder) -> None:
    result = output.raw_output
    if output.is_error and (is_search or isinstance(output.exception, PerishableError)):
        recorder.record_prompt([])  # the agent continues, and must not pass as having needed no evidence
    elif recorder.prompt:
        return
    elif isinstance(result, get_args(RESPONSE_TYPE)):
        recorder.record_prompt([hit for hit in result.source_nodes if hit.node.metadata])
    elif (nodes := _find_nodes(result)) or is_search:
        recorder.record_prompt(nodes)
    elif not recorder.trace.record_result(result):
        recorder.flush()  # a tool that returns only text may have retrieved


def _find_nodes(result: object) -> list[NodeWithScore]:
    return [
        NodeWithScore(node=item) if isinstance(item, BaseNode) else item
        for item in (result if isinstance(result, list | tuple) else [result])
        if isinstance(item, BaseNode | NodeWithScore)
    ]


class StagedContext:
    """A proxy for a workflow's context and its store, which buffers one step's tokens and scratchpad.

    Attributes:
        entries: The scratchpad, which the agent copies to its memory when the turn ends.
        initial_count: The number of entries before the step.
    """

    def __init__(self, context: Any, key: str, entries: list[Any], attempt: Attempt) -> None:
        self._context, self._key, self._attempt = context, key, attempt
        self.entries, self.initial_count, self.store = list(entries), len(entries), self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def get(self, path: str, *args: Any, **kwargs: Any) -> Any:
        return self.entries if path == self._key else await self._context.store.get(path, *args, **kwargs)

    async def set(self, path: str, value: Any) -> None:
        if path == self._key:
            self.entries = value
        else:
            await self._context.store.set(path, value)

    def write_event_to_stream(self, event: Any) -> None:
        if isinstance(event, AgentStream):
            self._attempt.emit_event(self._context.write_event_to_stream, event)
        else:
            self._context.write_event_to_stream(event)


def create_scratchpad(agent: FunctionAgent | ReActAgent) -> FunctionScratchpad | ReActScratchpad:
    if isinstance(agent, ReActAgent):
        return ReActScratchpad(agent.reasoning_key)
    return FunctionScratchpad(agent.scratchpad_key)


@dataclass
class FunctionScratchpad:
    """The scratchpad format of a `FunctionAgent`: chat messages."""

    key: str

    def append_note(self, entries: list[Any], note: str) -> list[Any]:
        """Return `entries` followed by a note for the model."""
        if not entries or entries[-1].role != MessageRole.TOOL:
            return [*entries, ChatMessage(role=MessageRole.USER, content=note)]
        # A user message would bring back the agent's `initial_tool_choice`.
        blocks = [*entries[-1].blocks, TextBlock(text=note)]
        return [*entries[:-1], entries[-1].model_copy(update={"blocks": blocks})]

    def to_messages(self, entries: list[Any]) -> list[ChatMessage]:
        return entries

    def get_answer(self, entry: Any) -> str:
        return str(entry.content or "")

    def make_answer(self, text: str) -> tuple[Any, str]:
        """Return the entry for a final answer, and that answer as the model would have written it."""
        return ChatMessage(role=MessageRole.ASSISTANT, content=text), text

    def remove_text(self, entry: Any) -> Any:
        """Return `entry` without its text. Providers require a tool call back with its signed reasoning."""
        return entry.model_copy(update={"blocks": [b for b in entry.blocks if not isinstance(b, TextBlock)]})


@dataclass
class ReActScratchpad:
    """The scratchpad format of a `ReActAgent`: thoughts, actions and observations."""

    key: str

    def append_note(self, entries: list[Any], note: str) -> list[Any]:
        return [*entries, ObservationReasoningStep(observation=note)]

    def to_messages(self, entries: list[Any]) -> list[ChatMessage]:
        return [ChatMessage(role=MessageRole.ASSISTANT, content=entry.get_content()) for entry in entries]

    def get_answer(self, entry: Any) -> str:
        return str(entry.response)

    def make_answer(self, text: str) -> tuple[Any, str]:
        return ResponseReasoningStep(thought="", response=text), f"Answer: {text}"

    def remove_text(self, entry: Any) -> Any:
        return entry.model_copy(update={"thought": ""})
