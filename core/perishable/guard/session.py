"""The state machine of a guarded run: attempt, check, fetch again, report the verdict, finalize.

Every integration drives it in the same way, with `async for` in async code:

    session = Session(policy, question)
    for attempt in session:
        with attempt:
            answer = generate()  # recorded into attempt.trace
        attempt.check(lambda: answer)
    session.report_verdict()
    return session.finalize_output(answer, make_abstention, append_caveat)
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap
from typing import Any, Self

from perishable.errors import PerishableError, PerishableWarning
from perishable.guard.fetching import Fetcher
from perishable.guard.hits import PackedHits
from perishable.guard.policy import Policy, logger
from perishable.guard.trace import Trace
from perishable.guard.verdict import StaleEvidenceError, Verdict
from perishable.retrieval.run import Refresh
from perishable.telemetry import record_answer, record_fetch

_BLOCKED_CALL = "The call was not run, because its arguments rest on facts that are not known to be current."


class EarlyStop(BaseException):
    """Ends an attempt from a callback. It is no `Exception`, which a fallback or a retry would catch."""


class Attempt:
    """One generation of the answer.

    As a context manager, it absorbs an early stop, and an error that may quote a failing answer.

    Attributes:
        verdict: None until the attempt is checked, and for an agent's step that does not end the turn.
        is_interrupted: Whether the attempt failed before it produced an answer.
        output: What the framework returned, and `chunks` what it streamed.
        fetched: For an agent's retry, the packed facts that `record_fetched` has added.
        ends_turn: False for an agent's step after which the agent continues.
        is_repeatable: False once it has run a tool or released a part of its answer.
        check_seconds: The time spent on the final check.
    """

    def __init__(self, policy: Policy, trace: Trace, needs_evidence: bool) -> None:
        self.policy, self.trace, self.needs_evidence = policy, trace, needs_evidence
        self.verdict: Verdict | None = None
        self.is_started, self.is_interrupted, self.is_repeatable = False, False, True
        self.output: Any = None
        self.chunks: list[Any] = []
        self.fetched: PackedHits | None = None
        self.ends_turn, self.check_seconds, self._released_count = True, 0.0, 0
        self._events: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        self._last_replayed_output = self.trace.outputs[-1:]
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, EarlyStop):
            return self.is_interrupted  # otherwise an outer guard raised it
        is_foreign = isinstance(error, Exception) and not isinstance(error, PerishableError)
        if not (is_foreign and self.policy.is_enforcing):
            return False
        verdict = None
        if self.trace.outputs[-1:] != self._last_replayed_output:
            verdict = self.trace.check_draft()
        elif isinstance(error, ValueError):  # a parser can fail before the model's output is complete
            verdict = self.trace.check_text(str(error))
        if verdict and not verdict.ok:
            logger.debug("A run with a failing answer raised an error.", exc_info=error)
            self.verdict = replace(verdict, notes=(f"The run then raised {type(error).__name__}.",))
            self.is_interrupted = True
        return self.is_interrupted

    def is_output_safe(self) -> bool:
        """Return whether output may be released before the verdict."""
        try:
            return not self.policy.is_buffering or self.trace.is_safe(needs_evidence=self.needs_evidence)
        except Exception:  # `check` raises it again, where no fallback can swallow it
            return False

    def is_passing(self) -> bool:
        """Return whether the attempt would pass if it ended now."""
        with suppress(Exception):
            return self.trace.check_answer(needs_evidence=self.needs_evidence).ok
        return False

    @property
    def unreleased_chunks(self) -> list[Any]:
        """The chunks that `push_chunk` has not returned."""
        return self.chunks[self._released_count :]

    def push_chunk(self, chunk: Any) -> list[Any]:
        """Buffer a `chunk` of the answer, and return the chunks that may be released now."""
        self.chunks.append(chunk)
        if not self.is_output_safe():
            return []
        released, self._released_count, self.is_repeatable = self.unreleased_chunks, len(self.chunks), False
        return released

    def record_fetched(self) -> str:
        """Record the facts that an agent's retry has fetched, if any, and return the note that shows them."""
        self.fetched = self.trace.record_refreshed() if self.trace.refreshed else None
        return str(self.fetched["note"]) if self.fetched else ""

    def emit_event(self, sink: Callable[..., object], *event: Any) -> bool:
        """Call `sink(*event)` now if output is safe, and otherwise in `flush_events`. Return True."""
        with self._lock:
            self._events.append(partial(sink, *event))
            if self.is_output_safe():
                self.flush_events()
        return True

    def flush_events(self) -> None:
        """Send the buffered events, in order."""
        with self._lock:
            events, self._events = self._events, []
            for send in events:
                send()

    def find_failed_steps(self) -> Verdict | None:
        """Return the verdict on the steps so far, if they fail in a way that no later step can change."""
        policy = self.policy
        is_final = policy.is_enforcing and policy.criterion.formula.is_invariant
        verdict = self.trace.check_steps() if is_final and not self.trace.is_safe() else None
        return verdict if verdict and not verdict.ok else None

    def find_early_stop(self) -> Verdict | None:
        """Return the failing verdict with which `stop_early` ends the attempt, if it does."""
        is_enabled = self.policy.stop_early and self.policy.on_stale != "caveat"
        return self.find_failed_steps() if is_enabled else None

    def find_blocked_call(self, name: str, arguments: object) -> Verdict | None:
        """Return the failing verdict on a tool call's arguments, or None if the tool may run."""
        call = {"name": name, "args": arguments}
        verdict = self.trace.check_text(call) if self.policy.is_blockable(name) else None
        return verdict if verdict and not verdict.ok else None

    def stop(self, verdict: Verdict | None) -> None:
        """Raise `EarlyStop` with `verdict` as the attempt's result. Do nothing if it is None."""
        if verdict:
            self.verdict, self.is_interrupted = verdict, True
            raise EarlyStop

    def check(self, get_answer: Callable[[], object] | None = None) -> None:
        """Set `verdict`, unless the attempt was interrupted. An error propagates, except in shadow mode."""
        if not self.is_interrupted:
            start_time, self.verdict = time.perf_counter(), Verdict.make_unchecked()
            with self.policy.suppress_in_shadow():
                self.verdict = self.trace.check_answer(get_answer, needs_evidence=self.needs_evidence)
            self.check_seconds = time.perf_counter() - start_time

    def check_step(self, calls: Sequence[tuple[str, object]], is_final: bool) -> None:
        """Check an agent's step, given its tool calls' names and arguments, and set `ends_turn`.

        A blocked call gives the step a failing verdict, so that `reacquire` can replace the fact.
        """
        if is_final or self.is_interrupted:
            self.check()
        elif verdict := self.find_early_stop():
            self.verdict, self.is_interrupted = verdict, True
        else:
            self.verdict = next(filter(None, starmap(self.find_blocked_call, calls)), None)
            self.ends_turn = False

    def release_step(self) -> bool:
        """Flush the events of a step that continues the turn, unless it fails. Return whether they were."""
        is_released = self.is_output_safe() or not (self.verdict or self.find_failed_steps())
        if is_released:
            self.flush_events()
        return is_released


class Session:
    """One guarded run. Iterating over it yields attempts until one passes or no retry is possible.

    Attributes:
        attempt: The current attempt.
        retry_count: The retries so far. An agent's step starts with those of its turn.
        check_seconds: The time spent on checks.
    """

    def __init__(
        self, policy: Policy, question: str, as_of: Any = None, *, needs_evidence: bool = True
    ) -> None:
        self.policy, self.retry_count, self.check_seconds = policy, 0, 0.0
        self.attempt = Attempt(policy, policy.create_trace(question, as_of), needs_evidence)
        self._previous_attempt = self.attempt

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Attempt:
        if fetcher := self._get_fetcher():
            with self._record_fetch():
                self._start_retry(fetcher.fetch(self.verdict.reacquire, self.attempt.trace))
        return self._start_attempt(StopIteration)

    async def __anext__(self) -> Attempt:
        if fetcher := self._get_fetcher():
            with self._record_fetch():
                self._start_retry(await fetcher.afetch(self.verdict.reacquire, self.attempt.trace))
        return self._start_attempt(StopAsyncIteration)

    @property
    def verdict(self) -> Verdict:
        """The verdict of the current attempt."""
        return self.attempt.verdict or Verdict.make_unchecked()

    @property
    def is_replaced(self) -> bool:
        """Whether `finalize_output` returns something other than the unchanged answer."""
        return self.policy.is_enforcing and not self.verdict.ok

    @property
    def is_rejected(self) -> bool:
        """Whether the caller gets no part of the answer."""
        return self.is_replaced and (self.policy.on_stale != "caveat" or self.attempt.is_interrupted)

    def discard_retry(self) -> bool:
        """If this attempt retries an answer, undo it, as it would repeat a tool. Return True if so."""
        is_retry = self._previous_attempt is not self.attempt and self._previous_attempt.ends_turn
        if is_retry:
            self.attempt, self.retry_count = self._previous_attempt, self.policy.max_retries
        return is_retry

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The final verdict as JSON values that are safe for a client."""
        return self.verdict.to_json(steps=False)

    def report_verdict(self) -> None:
        """Report the end of the run. Every run passes through here exactly once."""
        policy, verdict = self.policy, self.verdict
        self.check_seconds += self.attempt.check_seconds
        if not self.is_replaced:
            self.attempt.flush_events()
        with policy.suppress_in_shadow():
            failures = [(request.reason, request.document or request.source) for request in verdict.reacquire]
            is_shadow, seconds = policy.shadow is not None, self.check_seconds
            record_answer(failures, is_checked=verdict.checked, is_shadow=is_shadow, check_seconds=seconds)
            if policy.shadow:
                policy.shadow.record_verdict(failures, self.attempt.trace.is_failing_live(verdict))
            elif not verdict.ok:
                logger.info("An answer failed. %s", verdict.details)
            if policy.on_verdict:
                policy.on_verdict(verdict)

    def finalize_output[Answer](
        self,
        answer: Answer,
        make_abstention: Callable[[str], Answer | None],
        append_caveat: Callable[[str], Answer | None],
    ) -> Answer:
        """Apply `on_stale`, and return what the caller gets.

        Args:
            answer: What to return if the answer stands.
            make_abstention: Returns a text in the answer's type, or None if that type cannot carry one.
            append_caveat: Returns the answer followed by a text, or None likewise.

        Raises:
            StaleEvidenceError: If `on_stale` is "raise", or the answer's type cannot carry the text.
        """
        verdict, on_stale = self.verdict, self.policy.on_stale
        if not self.is_replaced:
            if not (verdict.ok or self.policy.shadow):
                warnings.warn(verdict.details, PerishableWarning, stacklevel=3)
            return answer
        if callable(on_stale):
            replacement: Any = on_stale(verdict)
            abstention = make_abstention(replacement) if isinstance(replacement, str) else None
            return replacement if abstention is None else abstention
        result = None if self.is_rejected else append_caveat(f"\n\n{verdict.caveat}")
        if result is None and on_stale != "raise":
            result = make_abstention(verdict.message)
        if result is None:
            raise StaleEvidenceError(verdict)
        return result

    def _start_attempt(self, stop: type[Exception]) -> Attempt:
        if self.attempt.is_started:
            raise stop
        self.attempt.is_started = True
        return self.attempt

    def _get_fetcher(self) -> Fetcher | None:
        """Return the fetcher, unless no attempt has failed or a fetch is not allowed or cannot help."""
        if self.verdict.ok or not self.policy.fetcher or self.retry_count >= self.policy.max_retries:
            return None
        if any(request.status == "unrated" for request in self.verdict.reacquire):
            return None  # no observation gives it a rate
        if not self.attempt.is_repeatable:
            self._add_note("Nothing was fetched again, since part of this run cannot be repeated.")
            return None
        return self.policy.fetcher

    @contextmanager
    def _record_fetch(self) -> Iterator[None]:
        start_time, request_count = time.perf_counter(), len(self.verdict.reacquire)
        try:
            yield
        except Exception as error:
            # The error's text may contain a URL or a key, so only the log gets it.
            logger.warning("reacquire failed", exc_info=error)
            self._add_note(f"Fetching again failed ({type(error).__name__}).")
        # Not in `report_verdict`, since an agent's step can fetch without ending its turn.
        record_fetch(request_count, time.perf_counter() - start_time)

    def _start_retry(self, refreshed: list[Refresh]) -> None:
        attempt, trace = self.attempt, self.attempt.trace
        if not (new := [refresh for refresh in refreshed if refresh not in trace.refreshed]):
            self._add_note("Fetching again found nothing new.")
            return
        trace = self.policy.create_trace(trace.question, trace.as_of, [*trace.refreshed, *new])
        trace.freshness = attempt.trace.freshness
        self._previous_attempt, self.attempt = attempt, Attempt(self.policy, trace, attempt.needs_evidence)
        self.check_seconds += attempt.check_seconds
        self.retry_count += 1

    def _add_note(self, note: str) -> None:
        self.attempt.verdict = replace(self.verdict, notes=(*self.verdict.notes, note))


def format_blocked_call(verdict: Verdict) -> str:
    """Return the tool result that tells an agent why its call was not run, and what to fetch again."""
    return "\n".join([_BLOCKED_CALL, *(f"- {request}" for request in verdict.reacquire)])
