"""An agent whose answers and tool calls are checked before they reach its events, tools or memory."""

import inspect
import warnings
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

from llama_index.core.agent.utils import generate_structured_response
from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentStream,
    AgentStreamStructuredOutput,
    BaseWorkflowAgent,
    FunctionAgent,
    ReActAgent,
    ToolCallResult,
)
from llama_index.core.base.llms.types import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory
from llama_index.core.tools import AsyncBaseTool, BaseTool, ToolOutput, ToolSelection

from perishable.errors import SetupError
from perishable.evidence.assessor import Assessor
from perishable.facts.timestamps import to_datetime
from perishable.guard.policy import Policy
from perishable.guard.session import Attempt, Session, format_blocked_call
from perishable.guard.steps import split_steps
from perishable.guard.verdict import VERDICT_KEY
from perishable_llamaindex.context import AsOfRetriever
from perishable_llamaindex.handlers import install_handlers
from perishable_llamaindex.internals.guard import get_postprocessors, get_user_message
from perishable_llamaindex.memory import StagedMemory, get_evidence, remove_evidence
from perishable_llamaindex.recorder import Recorder, get_message_output
from perishable_llamaindex.turns import (
    RecordedOutput,
    StagedContext,
    Turn,
    create_scratchpad,
    record_tool_output,
    report_turn,
)

if TYPE_CHECKING:
    _Base = FunctionAgent
else:
    _Base = object

_BLOCKED_TOOL_NAME = "freshness_blocked_call"
_FORMAT_REMINDER = "Your output could not be parsed. Follow the format that the instructions describe."
_EARLY_STOPPING_ERROR = (
    "With early_stopping_method='generate', an agent saves a last answer that the guard cannot check. "
    "Leave it at 'force', and raise max_iterations if necessary."
)


def guard_agent[Agent: BaseWorkflowAgent](agent: Agent, policy: Policy) -> Agent:
    """Return a copy of `agent` whose class is a subclass that checks each step."""
    if not isinstance(agent, FunctionAgent | ReActAgent) or isinstance(agent, _GuardMixin):
        raise SetupError(
            f"The guard cannot keep a rejected answer out of a {type(agent).__name__}'s memory. Guard a "
            "FunctionAgent or a ReActAgent, once, or give this agent a guarded query engine as its tool."
        )
    if agent.early_stopping_method == "generate":
        raise SetupError(_EARLY_STOPPING_ERROR)
    freshness = policy.freshness or next(filter(None, map(_find_freshness, agent.tools or ())), None)
    if freshness is None:
        raise SetupError(
            "The guard needs a Freshness to assess tool results and previous turns, and found none "
            "among the agent's tools. Pass it: guard(agent, freshness=freshness)."
        )
    agent_type: type = type(agent)
    guarded, policy = copy(agent), replace(policy, freshness=freshness)
    object.__setattr__(guarded, "__class__", _create_guarded_class(agent_type))
    # An agent generates structured output after the answer is saved, which is too late to check it.
    vars(guarded).update(output_cls=None, structured_output_fn=None, _unguarded=agent, _policy=policy)
    return guarded


def _find_freshness(component: object) -> Assessor | None:
    """Return the `Freshness` that a tool, engine, retriever or postprocessor is built on, if any."""
    if isinstance(component, AsOfRetriever):
        return component.options.freshness
    if isinstance(freshness := getattr(component, "freshness", None), Assessor):
        return freshness
    children = [getattr(component, name, None) for name in ("query_engine", "retriever")]
    children = [child for child in (*children, *get_postprocessors(component)) if child is not None]
    return next(filter(None, map(_find_freshness, children)), None)


@cache
def _create_guarded_class(base: type) -> type:
    metaclass: Any = type(base)
    guarded: type = metaclass(f"Guarded{base.__name__}", (_GuardMixin, base), {"__module__": __name__})
    return guarded


class _GuardMixin(_Base):
    """Overrides the hooks of an agent's loop. An `AgentWorkflow` calls only the public ones."""

    if TYPE_CHECKING:
        _unguarded: BaseWorkflowAgent
        _policy: Policy

    async def _init_context(self, ctx: Any, ev: Any) -> None:
        as_of, freshness = None, self._policy.freshness
        with self._policy.suppress_in_shadow():
            if ev.get("early_stopping_method") == "generate":
                raise SetupError(_EARLY_STOPPING_ERROR)
            if freshness and ev.get("as_of") is not None:
                as_of = to_datetime(freshness.schema.time_parser.parse_as_of(ev.get("as_of"))).isoformat()
        await super()._init_context(ctx, ev)
        await Turn(as_of, left_over=(await Turn.load(ctx)).evidence).save(ctx)

    async def take_step(
        self, ctx: Any, llm_input: list[ChatMessage], tools: Sequence[AsyncBaseTool], memory: BaseMemory
    ) -> AgentOutput:
        session, turn = await self._load_session(ctx)
        step = _ModelStep(self._unguarded, session, ctx, turn, llm_input)
        return await step.execute(partial(super().take_step, tools=tools, memory=memory))

    async def _call_tool(self, ctx: Any, tool: AsyncBaseTool, tool_input: dict[str, Any]) -> ToolOutput:
        install_handlers()
        name, (session, turn) = tool.metadata.get_name(), await self._load_session(ctx)
        if self._policy.is_blockable(name):  # facts may have aged while the call waited for a person
            attempt = Session(self._policy, session.attempt.trace.question, turn.as_of).attempt
            turn.replay(attempt.trace, ())
            if verdict := attempt.find_blocked_call(name, tool_input):
                reason = format_blocked_call(verdict)
                return ToolOutput(
                    tool_name=name, content=reason, raw_input=tool_input, raw_output=None, is_error=True
                )
        recorder = Recorder(session.attempt.trace)
        with recorder.activate():
            output = await super()._call_tool(ctx, tool, tool_input)
        return record_tool_output(output, tool, session, recorder, tool.metadata.return_direct)

    async def handle_tool_call_results(
        self, ctx: Any, results: list[ToolCallResult], memory: BaseMemory
    ) -> None:
        turn = await Turn.load(ctx)
        for result in results:
            if result.tool_name == _BLOCKED_TOOL_NAME:
                result.tool_output.content = result.tool_kwargs["reason"]  # instead of "tool not found"
            if not isinstance(output := result.tool_output, RecordedOutput):  # an `AgentWorkflow` ran it
                is_direct = result.return_direct and result.tool_name != "handoff"
                tools = {tool.metadata.name: tool for tool in self.tools or () if isinstance(tool, BaseTool)}
                (session, _), tool = await self._load_session(ctx), tools.get(result.tool_name)
                output = record_tool_output(output, tool, session, Recorder(session.attempt.trace), is_direct)
                result.tool_output = output
            turn.log += filter(None, [output.evidence])
            turn.ending = turn.ending or output.ending
        await turn.save(ctx)
        await super().handle_tool_call_results(ctx, results, memory)

    async def finalize(self, ctx: Any, output: AgentOutput, memory: BaseMemory) -> AgentOutput:
        turn = await Turn.load(ctx)
        if turn.ending is None:  # a handoff: the turn continues with another agent
            return await super().finalize(ctx, output, memory)
        staged = StagedMemory(memory=memory)
        output = await super().finalize(ctx, output, staged)
        await memory.aput_messages(staged.build_messages(turn.ending["evidence"]))
        await Turn().save(ctx)
        output["metadata"] = {VERDICT_KEY: turn.ending[VERDICT_KEY]}
        return output

    async def _load_session(self, ctx: Any) -> tuple[Session, Turn]:
        question, turn = await get_user_message(ctx), await Turn.load(ctx)
        return Session(self._policy, question, turn.as_of, needs_evidence=False), turn


class _ModelStep:
    """One model call of the unguarded `agent` and its retries, which are staged until they are checked."""

    def __init__(
        self, agent: Any, session: Session, context: Any, turn: Turn, history: list[ChatMessage]
    ) -> None:
        self._agent, self._session, self._context, self._turn = agent, session, context, turn
        self._history_evidence, self._history = get_evidence(history), remove_evidence(history)
        self._scratchpad = create_scratchpad(agent)

    async def execute(self, take_step: Callable[..., Awaitable[AgentOutput]]) -> AgentOutput:
        """Run the attempts, save the scratchpad and the turn, and return the step's output."""
        store, session, key = self._context.store, self._session, self._scratchpad.key
        entries = await store.get(key, default=[])
        session.retry_count = self._turn.retry_count
        async for attempt in session:
            await self._run_attempt(attempt, take_step, entries)
        self._turn.retry_count = session.retry_count
        try:
            if session.attempt.ends_turn:
                output, added = self._finalize_answer(*session.attempt.output)
                entries = [*entries, *added]
            else:
                output, entries = self._continue_turn(*session.attempt.output)
        except Exception:
            entries, self._turn = [], Turn()  # or the next turn would resume this one
            raise
        finally:
            await store.set(key, entries)
            await self._turn.save(self._context)
        return output

    async def _run_attempt(
        self, attempt: Attempt, take_step: Callable[..., Awaitable[AgentOutput]], entries: list[Any]
    ) -> None:
        trace, output = attempt.trace, self._make_output(None)
        with attempt.policy.suppress_in_shadow():
            self._turn.replay(trace, self._history_evidence)
        if note := attempt.record_fetched():
            entries = self._scratchpad.append_note(entries, note)
        staged = StagedContext(self._context, self._scratchpad.key, entries, attempt)
        with attempt:
            output = await take_step(staged, self._history)
        attempt.output, is_final = (output, staged), not (output.tool_calls or output.retry_messages)
        if not is_final and self._session.discard_retry():
            return
        trace.record_output(get_message_output(output.response), note)
        if is_final and not attempt.is_interrupted:
            output.structured_response = await self._generate_structured(staged.entries)
            trace.record_output(output.structured_response, note)
        attempt.check_step([(call.tool_name, call.tool_kwargs) for call in output.tool_calls], is_final)

    def _continue_turn(self, output: AgentOutput, staged: StagedContext) -> tuple[AgentOutput, list[Any]]:
        """Log a step that calls tools, and return it and the scratchpad. A failing step loses its text."""
        attempt = self._session.attempt
        self._turn.log += filter(None, [attempt.fetched])
        if attempt.verdict is None:  # a blocked step has no effect, so a later answer can still pass
            with attempt.policy.suppress_in_shadow():
                self._turn.log.append(split_steps(get_message_output(output.response)))
        if attempt.release_step():
            return output, staged.entries
        cleared = self._make_output(None)
        cleared.tool_calls = [_redirect_if_blocked(call, attempt) for call in output.tool_calls]
        # The parser's own message quotes the text.
        cleared.retry_messages = [ChatMessage(content=_FORMAT_REMINDER)] if output.retry_messages else []
        added = map(self._scratchpad.remove_text, staged.entries[staged.initial_count :])
        return cleared, [*staged.entries[: staged.initial_count], *added]

    def _finalize_answer(self, output: AgentOutput, staged: StagedContext) -> tuple[AgentOutput, list[Any]]:
        """Conclude the turn, and return the answer or its replacement, and their scratchpad entries."""
        agent, emit = self._agent, self._context.write_event_to_stream
        added = staged.entries[staged.initial_count :]
        self._turn.ending = report_turn(self._session, self._turn.evidence)
        is_text = not (agent.output_cls or agent.structured_output_fn)
        finalized = self._session.finalize_output(
            cast(object, output),
            lambda text: text if is_text else None,
            lambda text: self._scratchpad.get_answer(added[-1]) + text if is_text else None,
        )
        if finalized is output:
            if output.structured_response is not None:
                emit(AgentStreamStructuredOutput(output=output.structured_response))
            return output, added
        entry, text = self._scratchpad.make_answer(str(finalized))
        if agent.streaming:
            emit(AgentStream(delta=text, response=text, current_agent_name=agent.name))
        return self._make_output(text), [entry]

    def _make_output(self, text: str | None) -> AgentOutput:
        message = ChatMessage(role=MessageRole.ASSISTANT, content=text)
        return AgentOutput(response=message, current_agent_name=self._agent.name)

    async def _generate_structured(self, entries: list[Any]) -> Any:
        agent, messages = self._agent, [*self._history, *self._scratchpad.to_messages(entries)]
        try:
            if agent.output_cls:
                return await generate_structured_response(messages, agent.llm, agent.output_cls)
            result = agent.structured_output_fn(messages) if agent.structured_output_fn else None
            return await result if inspect.isawaitable(result) else result
        except Exception as error:  # an unguarded agent warns too; the error's text may quote the answer
            warnings.warn(f"Generating the structured output raised {type(error).__name__}.", stacklevel=2)
            return None


def _redirect_if_blocked(call: ToolSelection, attempt: Attempt) -> ToolSelection:
    """Return `call` or, if its arguments fail, a call with the same id that names no existing tool.

    An `AgentWorkflow` runs its agents' tools itself, so a call can only be stopped in the step that makes it.
    """
    if not (verdict := attempt.find_blocked_call(call.tool_name, call.tool_kwargs)):
        return call
    arguments = {"reason": format_blocked_call(verdict)}
    return ToolSelection(tool_id=call.tool_id, tool_name=_BLOCKED_TOOL_NAME, tool_kwargs=arguments)
