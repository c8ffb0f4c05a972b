"""Calls the user's `reacquire` function, once for all runs that were shown the same failing hit."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import compress, takewhile
from typing import Any

from perishable.errors import InputError, SetupError
from perishable.evidence.assessor import Assessor
from perishable.evidence.record import get_text
from perishable.facts.table import Fact
from perishable.facts.timestamps import to_datetime
from perishable.facts.values import to_scalar
from perishable.guard.requests import Request, compute_concept
from perishable.guard.trace import Trace
from perishable.retrieval.run import Refresh
from perishable.text.duplicates import RUN_GAP

type Fetched = Iterable[Any] | None  # mappings, documents or nodes; one of those; "unchanged" or "deleted"
type Reacquire = Callable[[list[Request]], Fetched | Awaitable[Fetched]]


@dataclass(eq=False)
class _Fetch:
    """One call of `reacquire`. `result` maps each request's concept to its refresh."""

    freshness: Assessor
    requests: list[Request] = field(default_factory=list)
    start_time: float = field(default_factory=time.monotonic)
    result: Future[dict[Hashable, Refresh | None]] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.result.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the others


class Fetcher:
    """Runs fetches, and reuses each result, a failure included, until `cooldown` seconds after its start."""

    def __init__(self, reacquire: Reacquire, timeout: float, cooldown: float) -> None:
        self._reacquire, self._timeout, self._cooldown = reacquire, timeout, cooldown
        self._fetches: dict[Hashable, _Fetch] = {}  # oldest first
        self._lock = threading.Lock()

    def fetch(self, requests: Sequence[Request], trace: Trace) -> list[Refresh]:
        """Return the observed results for `requests`. Raises TimeoutError, or the error of `reacquire`."""
        fetches = self._start_fetches(requests, trace, loop=None)
        wait([fetch.result for fetch in fetches], self._timeout)
        return _collect_results(requests, fetches)

    async def afetch(self, requests: Sequence[Request], trace: Trace) -> list[Refresh]:
        """Like `fetch`, without blocking the event loop."""
        fetches = self._start_fetches(requests, trace, asyncio.get_running_loop())
        waiters = [asyncio.wrap_future(fetch.result) for fetch in set(fetches)]
        try:
            await asyncio.wait(waiters, timeout=self._timeout)
        finally:
            for waiter in waiters:
                if not waiter.cancel():
                    waiter.exception()  # marks it as retrieved; the shared future raises it below
        return _collect_results(requests, fetches)

    def _start_fetches(
        self, requests: Sequence[Request], trace: Trace, loop: asyncio.AbstractEventLoop | None
    ) -> list[_Fetch]:
        """Return the fetch for each request, starting those that no other run has started."""
        if (freshness := trace.freshness) is None:
            raise SetupError("reacquire needs a Freshness. Pass it to the guard as freshness=.")
        keyed_batch, fetches, new_fetches = _Fetch(freshness), [], {}
        with self._lock:
            self._evict_expired()
            for request in requests:
                # Without keys, only a separate call tells which facts answer which request.
                fetch = keyed_batch if request.keyed else _Fetch(freshness)
                # Runs may differ in a filter that the guard cannot see, so only equal hits share a fetch.
                fingerprints = trace.compute_fingerprints(request)
                key = freshness, request.concept, fingerprints
                fetches.append(self._fetches.setdefault(key, fetch) if fingerprints else fetch)
                if fetches[-1] is fetch:
                    fetch.requests.append(request)
                    new_fetches[id(fetch)] = fetch
        for fetch in new_fetches.values():
            # A daemon, since a function that hangs cannot be stopped and must not block the exit.
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._run_fetch, fetch, loop), daemon=True).start()
        return fetches

    def _evict_expired(self) -> None:
        now = time.monotonic()
        expired = takewhile(lambda item: now - item[1].start_time >= self._cooldown, self._fetches.items())
        for key, fetch in list(expired):
            if fetch.result.done() or now - fetch.start_time > self._timeout:
                del self._fetches[key]

    def _run_fetch(self, fetch: _Fetch, loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            fetched = self._reacquire(list(fetch.requests))
            if inspect.isawaitable(fetched):
                call = asyncio.wait_for(fetched, self._timeout)
                fetched = asyncio.run_coroutine_threadsafe(call, loop).result() if loop else asyncio.run(call)
            fetch.result.set_result(_observe_fetched(fetched, fetch.requests, fetch.freshness))
        except Exception as error:
            fetch.result.set_exception(error)


def _collect_results(requests: Sequence[Request], fetches: list[_Fetch]) -> list[Refresh]:
    """Return only each request's own refresh, since another run's fetch may cover other concepts too."""
    pairs = zip(requests, fetches, strict=True)
    results = (fetch.result.result(timeout=0).get(request.concept) for request, fetch in pairs)
    return list(filter(None, results))


def _observe_fetched(
    fetched: Any, requests: list[Request], freshness: Assessor
) -> dict[Hashable, Refresh | None]:
    """Add what `reacquire` returned to the history, and return each request's refresh, if any."""
    if requests[0].document_key:
        return {requests[0].concept: _observe_document(fetched, requests[0], freshness)}
    records = _to_records(fetched, freshness)
    has_concept = freshness.schema.parse_history(freshness.schema.to_rows(records)).get_ids("concept") != 0
    freshness.observe(list(compress(records, has_concept)))
    refreshes = {}
    for request in requests:
        facts = tuple(_to_fact(record) for record in records if _is_answer(record, request))
        refreshes[request.concept] = Refresh(facts, request.passages, request.keyed) if facts else None
    return refreshes


def _observe_document(fetched: Any, request: Request, freshness: Assessor) -> Refresh | None:
    """Record that a document is unchanged or deleted, or record its new chunks. None if nothing is known."""
    now = to_datetime(freshness.get_now()).isoformat()
    keys = {str(request.document_key): request.document, **request.scope}
    if isinstance(fetched, str) and fetched in ("unchanged", "deleted"):
        fetched = {"deleted": fetched == "deleted"}
    if not (records := _to_records(fetched, freshness)):
        return None
    if any(record.get("deleted") for record in records):
        freshness.observe({**keys, "time": now, "deleted": True})
        return Refresh((), request.passages, document=keys)
    defaults = _drop_empty({"source": request.source, **keys, "time": now, "verified_at": now})
    if chunks := [defaults | record for record in records if "text" in record]:
        freshness.observe(chunks := _date_revision(chunks, request, now, freshness))
        return Refresh(tuple(map(_to_fact, chunks)), request.passages, document=keys)
    verified = {"verified_at": now, freshness.schema.find_key(request.facts[0], "verified_at"): now}
    facts = {
        get_text(fact): Fact({**fact, "time": fact.get("time") or now, **verified}) for fact in request.facts
    }
    freshness.observe({**keys, "time": facts[request.text]["time"], **verified})
    return Refresh(tuple(facts.values()), request.passages)


def _date_revision(chunks: list[Any], request: Request, now: str, freshness: Assessor) -> list[Any]:
    """Date `chunks` at `now` unless dated since the failing hit: a copied file can keep any mtime."""
    times = freshness.schema.parse(freshness.schema.to_rows(chunks)).get_numbers("time")
    earliest = request.last_confirmed.timestamp() + RUN_GAP if request.last_confirmed else 0
    if earliest < times.min() <= freshness.get_now():
        return chunks
    return [{**chunk, "time": now, freshness.schema.find_key(chunk, "time"): now} for chunk in chunks]


def _to_records(fetched: Any, freshness: Assessor) -> list[dict[str, Any]]:
    """Return mappings, documents, nodes or a table as records under the standard field names."""
    if isinstance(fetched, str):
        raise InputError(
            f"reacquire returned {fetched!r:.80}. Only a document can be 'unchanged' or 'deleted'."
        )
    if not hasattr(fetched, "columns"):
        is_single = isinstance(fetched, Mapping) or hasattr(fetched, "metadata")
        fetched = list(map(_to_mapping, [fetched] if is_single else fetched or ()))
    return list(map(_drop_empty, freshness.schema.to_rows(fetched).to_records()))


def _to_mapping(item: Any) -> Any:
    if not hasattr(item, "metadata"):
        return item
    return {**item.metadata, "text": item.page_content if hasattr(item, "page_content") else item.text}


def _to_fact(record: Mapping[str, Any]) -> Fact:
    return Fact({**record, "text": get_text(record)})


def _drop_empty(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _is_answer(record: Mapping[str, Any], request: Request) -> bool:
    """Return whether `record` is in the scope of `request` and, if that is keyed, has its concept."""
    scope = {key: to_scalar(record.get(key)) for key in request.scope}
    fact = record if request.keyed else {"text": request.text}
    return compute_concept(fact, scope, None) == request.concept
