"""The guard for `create_agent`. It wraps the model call, so a rejected answer never reaches the state."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NotRequired, Unpack, cast
from uuid import UUID

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
from langchain_core.callbacks import adispatch_custom_event, dispatch_custom_event
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.types import Command

from perishable.evidence.record import METADATA_KEY
from perishable.freshness import Freshness
from perishable.guard.hits import Hit, serialize_used_hits
from perishable.guard.policy import GuardOptions, Policy
from perishable.guard.session import Attempt, Session, format_blocked_call
from perishable.guard.verdict import VERDICT_KEY
from perishable_langchain import turns
from perishable_langchain.attempts import VERDICT_EVENT, buffer_streams, report_run, run_attempt
from perishable_langchain.outputs import add_metadata, append_caveat, append_text, make_abstention
from perishable_langchain.recorder import Recorder

type StepResult = ModelResponse[Any] | ExtendedModelResponse[Any]
type ToolResult = ToolMessage | Command[Any]

_MAX_USED_HITS = 100


class _State(AgentState[Any]):
    """Adds the most recently used hits, which remain when their messages are summarized or trimmed."""

    freshness_hits: NotRequired[Annotated[list[Hit], PrivateStateAttr]]


class FreshnessMiddleware(AgentMiddleware[Any, Any]):
    """Checks an agent's answers and tool calls against the facts in its tool results, of all turns.

    List it first, so that it also sees what other middleware retrieves. The evidence is stored in the
    agent's state, so it survives a checkpoint.

    Args:
        freshness: Assesses the facts in tool results.
        options: See `perishable.guard.policy.Policy`.
    """

    state_schema = _State

    def __init__(self, freshness: Freshness, /, **options: Unpack[GuardOptions]) -> None:
        super().__init__()
        options["freshness"] = freshness
        self.policy = Policy(**options)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        call = _ToolCall(self.policy, request)
        if blocked := call.block_if_failing():
            return blocked
        with call.execute():
            result = handler(request)
        if summary := call.report_verdict(result):
            dispatch_custom_event(VERDICT_EVENT, summary, config=request.runtime.config)
        return call.finalize_output(result)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        call = _ToolCall(self.policy, request)
        if blocked := call.block_if_failing():
            return blocked
        with call.execute():
            result = await handler(request)
        if summary := call.report_verdict(result):
            await adispatch_custom_event(VERDICT_EVENT, summary, config=request.runtime.config)
        return call.finalize_output(result)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> StepResult:
        step = _ModelStep(self.policy, request)
        for attempt in step.session:
            with step.execute(attempt) as attempt_request:
                attempt.output = handler(attempt_request)
        if summary := step.report_verdict():
            dispatch_custom_event(VERDICT_EVENT, summary)
        return step.finalize_output(summary)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> StepResult:
        step = _ModelStep(self.policy, request)
        async for attempt in step.session:
            with step.execute(attempt) as attempt_request:
                attempt.output = await handler(attempt_request)
        if summary := step.report_verdict():
            await adispatch_custom_event(VERDICT_EVENT, summary)
        return step.finalize_output(summary)


class _ModelStep:
    """One model call and its retries. The caller sets `attempt.output` inside `execute`."""

    def __init__(self, policy: Policy, request: ModelRequest[Any]) -> None:
        self._request, self._config = request, ensure_config()
        self._state = cast("dict[str, Any]", request.state)
        self.session = _create_session(policy, self._state)
        self.session.retry_count = turns.count_retries(self._state["messages"])

    @contextmanager
    def execute(self, attempt: Attempt) -> Iterator[ModelRequest[Any]]:
        """Yield the request for `attempt`, and check the response afterwards."""
        trace, steps, messages = attempt.trace, [], list(self._request.messages)
        with attempt.policy.suppress_in_shadow():
            steps = turns.record_state(trace, self._state)
        attempt.record_fetched()
        # A note joins the preceding message, since some providers reject a user message after a tool result.
        fetches = [*(item.response_metadata.get(turns.FETCHED_KEY) for item in messages[1:]), attempt.fetched]
        for index, fetched in enumerate(fetches):
            if fetched:
                messages[index] = append_text(messages[index], f"\n\n{fetched['note']}")
        attempt.output = ModelResponse([AIMessage("")])
        with run_attempt(attempt, Recorder(trace), self._config):
            yield self._request.override(messages=messages)
        replies = [message for message in attempt.output.result if isinstance(message, AIMessage)]
        calls = _get_calls(replies)
        if any(call in _get_calls(steps) for call in calls) and self.session.discard_retry():
            return
        recorded = [getattr(part, "text", part) for output in trace.outputs for part in output.parts]
        trace.record_output([reply for reply in replies if reply.text not in recorded])  # from middleware
        attempt.check_step(calls, is_final=attempt.output.structured_response is not None or not calls)

    def report_verdict(self) -> dict[str, Any] | None:
        """Return the verdict as JSON values if the step ends the turn, and otherwise None."""
        if not self.session.attempt.ends_turn:
            return None
        report_run(self.session, self._config)
        return self.session.summary

    def finalize_output(self, summary: dict[str, Any] | None) -> StepResult:
        """Return the step's response, with the verdict, the fetched facts and the used hits attached."""
        attempt = self.session.attempt
        response: ModelResponse[Any] = self._finalize_answer(attempt.output) if summary else attempt.output
        if not (summary or attempt.release_step()):
            response = replace(response, result=list(map(_remove_text, response.result)))
        entries = {VERDICT_KEY: summary, turns.FETCHED_KEY: attempt.fetched}
        if not attempt.policy.shadow and (entries := {key: value for key, value in entries.items() if value}):
            first = [add_metadata(message, entries) for message in response.result[:1]]
            response = replace(response, result=[*first, *response.result[1:]])
        # A summary of the conversation may repeat these hits, and a tool call may rest on them.
        used = {}
        with attempt.policy.suppress_in_shadow():
            if not (summary and self.session.is_rejected):
                used = serialize_used_hits(attempt.trace.check_steps())
        if not used:
            return response
        hits = [
            *(hit for hit in self._state.get(turns.USED_HITS_KEY, ()) if hit[0] not in used),
            *used.items(),
        ]
        return ExtendedModelResponse(response, Command(update={turns.USED_HITS_KEY: hits[-_MAX_USED_HITS:]}))

    def _finalize_answer(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        is_structured = response.structured_response is not None
        replies = (message for message in response.result if isinstance(message, AIMessage))
        output = None if is_structured else next(replies, None) or AIMessage("")
        abstain, append = partial(make_abstention, output=output), partial(append_caveat, output=output)
        finalized: Any = self.session.finalize_output(response, abstain, append)
        if isinstance(finalized, ModelResponse):
            return finalized
        if is_structured:
            return ModelResponse([AIMessage(self.session.verdict.message)], structured_response=finalized)
        return ModelResponse([finalized if isinstance(finalized, BaseMessage) else AIMessage(finalized)])


class _ToolCall(Recorder):
    """One tool call. It records the retrievals inside, since many tools return only text."""

    def __init__(self, policy: Policy, request: ToolCallRequest) -> None:
        self._session = _create_session(policy, request.state)
        self._policy, self._request, self._attempt = policy, request, self._session.attempt
        self._is_direct = bool(request.tool and request.tool.return_direct)
        super().__init__(self._attempt.trace)

    def block_if_failing(self) -> ToolMessage | None:
        """Return the result to use instead of running the tool, if its arguments rest on a failing fact.

        The check runs now, since facts may have aged while the call waited for approval.
        """
        call, state = self._request.tool_call, self._request.state
        if not self._policy.is_blockable(call["name"]):
            return None
        turn = _create_session(self._policy, state).attempt
        turns.record_state(turn.trace, state)
        if not (verdict := turn.find_blocked_call(call["name"], call["args"])):
            return None
        return ToolMessage(
            verdict.message if self._is_direct else format_blocked_call(verdict),
            tool_call_id=call["id"],
            name=call["name"],
            status="error",
            response_metadata={turns.BLOCKED_KEY: verdict.to_json(steps=False)},
        )

    @contextmanager
    def execute(self) -> Iterator[None]:
        """Record the call and buffer its streams, since a model inside it streams to the agent's caller."""
        config: Any = self._request.runtime.config  # each call has its own
        attempt, manager = self._attempt, config["callbacks"]
        config["callbacks"] = buffer_streams(config, attempt, [self, *manager.inheritable_handlers])[
            "callbacks"
        ]
        try:
            yield
        finally:
            config["callbacks"] = manager
            has_answered = self._is_direct or attempt.trace.outputs
            if not (has_answered and self._policy.is_enforcing) or attempt.is_passing():
                attempt.flush_events()

    def on_tool_end(self, output: Any, *, run_id: UUID, **event: Any) -> None:
        super().on_tool_end(output, run_id=run_id, **event)
        if self._is_direct and isinstance(output, ToolMessage):
            self._attempt.trace.record_output(output.content)

    def report_verdict(self, result: ToolResult) -> dict[str, Any] | None:
        """Return the verdict as JSON values if `result` goes directly to the user, and otherwise None."""
        message = next(filter(self._is_own_message, _get_messages(result)), None)
        if not self._is_direct or message is None:
            return None
        self._attempt.check(lambda: message.content)
        self._session.report_verdict()
        return self._session.summary

    def finalize_output(self, result: ToolResult) -> ToolResult:
        """Return `result` with its evidence attached, or replaced by the abstention."""
        if not isinstance(result, Command):
            return self._finalize_message(result)
        messages = list(map(self._finalize_message, _get_messages(result)))
        update = {**result.update, "messages": messages} if messages and result.update else result.update
        return replace(result, update=update)

    def _finalize_message(self, message: ToolMessage) -> ToolMessage:
        if not self._is_own_message(message):
            return message
        finalized: Any = self._session.finalize_output(
            cast(object, message), str, lambda text: append_caveat(text, message)
        )
        if self._session.is_rejected:
            content = finalized.content if isinstance(finalized, BaseMessage) else str(finalized)
            return message.model_copy(update={"content": content, "artifact": None})
        with self._policy.suppress_in_shadow():
            if packed := self._attempt.trace.pack_contexts():
                finalized = add_metadata(finalized, {METADATA_KEY: packed})
        return cast("ToolMessage", finalized)

    def _is_own_message(self, message: object) -> bool:
        return isinstance(message, ToolMessage) and message.tool_call_id == self._request.tool_call["id"]


def _get_messages(result: ToolResult) -> list[Any]:
    if not isinstance(result, Command):
        return [result]
    messages = result.update.get("messages") if isinstance(result.update, dict) else None
    return messages if isinstance(messages, list) else []


def _create_session(policy: Policy, state: object) -> Session:
    as_of = ensure_config()["metadata"].get("as_of")
    return Session(policy, turns.get_question(state), as_of, needs_evidence=False)


def _get_calls(messages: Sequence[AIMessage]) -> list[tuple[str, object]]:
    return [(call["name"], call["args"]) for message in messages for call in message.tool_calls]


def _remove_text(message: BaseMessage) -> BaseMessage:
    """Keep reasoning blocks, which providers require back. Without its id, the message is streamed again."""
    if not isinstance(message, AIMessage):
        return message
    blocks = [] if isinstance(message.content, str) else message.content
    content = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
    return message.model_copy(update={"content": content or "", "id": None})
