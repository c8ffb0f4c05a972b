"""OpenTelemetry spans and metrics. Without a configured provider they are no-ops.

No attribute holds a question, an answer or the text of a hit.
"""

import time
from collections.abc import Mapping, Sequence

from opentelemetry import metrics, trace

from perishable.facts.values import sanitize_text, to_name, to_scalar
from perishable.text.sources import redact_source

_MAX_SOURCE_LENGTH = 200
_DURATION_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

_tracer, _meter = trace.get_tracer("perishable"), metrics.get_meter("perishable")
_retrievals = _meter.create_counter("perishable.retrievals", "{retrieval}", "Ranked retrievals")
_top_hit_changes = _meter.create_counter(
    "perishable.top_hit_changes", "{retrieval}", "Changes of the top hit"
)
_answers = _meter.create_counter("perishable.answers", "{answer}", "Guarded runs")
_abstentions = _meter.create_counter("perishable.abstentions", "{answer}", "Guarded runs that failed")
_unchecked_turns = _meter.create_counter("perishable.unchecked_turns", "{answer}", "Runs without evidence")
_fetches = _meter.create_counter("perishable.fetches", "{request}", "Requests passed to reacquire")
_added_latency = _meter.create_histogram(
    "perishable.added_latency",
    "s",
    "Time added to a run",
    explicit_bucket_boundaries_advisory=_DURATION_BUCKETS,
)


def record_retrieval(seconds: float, *, is_top_hit_changed: bool, is_shadow: bool) -> None:
    """Record a retrieval that has just ended, and took `seconds` beyond the store's first search."""
    mode = {"perishable.mode": "shadow" if is_shadow else "live"}
    _retrievals.add(1, mode)
    if is_top_hit_changed:
        _top_hit_changes.add(1, mode)
    _record_stage("retrieve", seconds, mode, {"perishable.top_hit_changed": is_top_hit_changed})


def record_fetch(request_count: int, seconds: float) -> None:
    """Record one wait for `reacquire`, which happens only in live mode."""
    mode = {"perishable.mode": "live"}
    _fetches.add(request_count, mode)
    _record_stage("fetch", seconds, mode, {"perishable.request_count": request_count})


def record_answer(
    failures: Sequence[tuple[str, object]], *, is_checked: bool, is_shadow: bool, check_seconds: float
) -> None:
    """Record a guarded run that has just ended. `failures` are (reason, source) pairs, worst first."""
    mode = {"perishable.mode": "shadow" if is_shadow else "live"}
    cause = {}
    _answers.add(1, mode)
    if failures:
        cause = {"perishable.reason": failures[0][0], "perishable.source": format_source(failures[0][1])}
        _abstentions.add(1, mode | cause)
    if not is_checked:
        _unchecked_turns.add(1, mode)
    _record_stage(
        "check",
        check_seconds,
        mode,
        {"perishable.ok": not failures, "perishable.checked": is_checked, **cause},
    )


def format_source(source: object) -> str:
    """Return a short, printable and redacted name of `source`."""
    return sanitize_text(redact_source(to_name(to_scalar(source)))[:_MAX_SOURCE_LENGTH]) or "unknown"


def _record_stage(
    stage: str, seconds: float, mode: Mapping[str, str], attributes: Mapping[str, str | int]
) -> None:
    _added_latency.record(seconds, {**mode, "perishable.stage": stage})
    # The span is created afterwards, since the work is spread over generators, callbacks and threads.
    start_time = time.time_ns() - int(seconds * 1e9)
    _tracer.start_span(f"perishable.{stage}", attributes={**mode, **attributes}, start_time=start_time).end()
