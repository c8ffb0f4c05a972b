"""Re-acquisition requests: what must be fetched again before a question can be answered."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from perishable.evidence.rates import format_unrated_hint
from perishable.evidence.record import Evidence, get_text
from perishable.evidence.state import Precision, Status
from perishable.facts.table import Fact
from perishable.facts.values import (
    Scalar,
    normalize_name,
    normalize_subject,
    sanitize_text,
    to_name,
    to_scalar,
)
from perishable.text.sources import is_document_source, redact_source

_MAX_AGE_WITH_TIME_OF_DAY = timedelta(days=3)
_MAX_NAME_LENGTH = 100
_EXPLANATIONS = {
    "stale": "may have changed since",
    "superseded": "has since been replaced or removed",
    "expired": "has since expired",
    "future": "does not apply yet",
    "undated": "may be out of date",
    "unrated": "I cannot tell how long it stays true",
    "unreliable": "its source is not reliable enough",
    "capped": "I could not check for a newer version",
    "conflicting": "another record gives a different value",
    "formula": "does not meet the requirements for an answer",
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """One concept, document or passage to fetch again.

    `str()` gives a technical description for a log or an agent. Neither it nor `repr()` contains the
    failing value.

    Attributes:
        text: The text of the failing hit. After an empty retrieval, the question.
        subject, predicate, scope, source, status, validity: Those of the failing hit. `status` is None
            after an empty retrieval.
        document: The path, URL or key value of the document, for a hit that is a document's chunk.
        document_key: The metadata key that holds `document`.
        question: The question that the run was asked.
        facts: Every failing hit that the request covers, lowest validity first.
        reason: A failing status, or "empty", "unreliable", "conflicting", "capped" or "formula".
        as_of: The time that the answer is for.
        last_confirmed: When the hit was last confirmed. None if it is undated.
        precision: "year" or "month" if `last_confirmed` is known no more precisely.
        needed_since: The earliest time of an observation that would pass. None if age is not the cause.
        needs_better_source: Whether even a new observation from this source would be below the threshold.
    """

    text: str = field(repr=False)
    subject: Scalar = None
    predicate: Scalar = None
    scope: Mapping[str, Scalar] = field(default_factory=dict, hash=False)
    source: Scalar = None
    document: Scalar = None
    document_key: str | None = None
    question: str = ""
    facts: tuple[Fact, ...] = field(default=(), repr=False, compare=False)
    status: Status | None = None
    reason: str = "empty"
    validity: float = 0.0
    as_of: datetime | None = None
    last_confirmed: datetime | None = None
    precision: Precision | None = None
    needed_since: datetime | None = None
    needs_better_source: bool = False

    @property
    def keyed(self) -> bool:
        """Whether the request has a subject and a predicate."""
        return self.subject is not None and self.predicate is not None

    @property
    def passages(self) -> tuple[str, ...]:
        """The distinct texts of `facts`."""
        return tuple(dict.fromkeys(map(get_text, self.facts)))

    @property
    def concept(self) -> Hashable:
        """A key that is equal for requests that one fetch would answer."""
        fact = {"subject": self.subject, "predicate": self.predicate, "text": self.text}
        fact[self.document_key or "source"] = self.document
        return compute_concept(fact, self.scope, self.document_key)

    def __str__(self) -> str:
        if self.status is None:
            return self.format_explanation()
        date = f"last confirmed {self._format_date()}" if self.last_confirmed else "no date"
        if self.status == "unrated":
            return f"{self._format_topic()} ({date}) cannot be checked: {format_unrated_hint(self.predicate)}"
        hint = "Fetch it from a more reliable source." if self.needs_better_source else "Fetch it again."
        if self.needed_since:
            hint = f"Fetch it again, as of {self._format_time(self.needed_since, round_up=True)} or later."
        state = {"capped": "unverified: the lookup of newer versions was capped", "formula": "too weak"}
        status = state.get(self.reason, self.reason)
        return f"{self._format_topic()} is {status} ({date}, validity {self.validity:.2f}). {hint}"

    def format_explanation(self) -> str:
        """Return one plain sentence for the person who asked, with the source and its date."""
        if self.status is None:
            return "Nothing was found for the question."
        if self.status == "superseded" and not self.last_confirmed:
            return f"{self._format_topic()} has been updated, and an earlier version no longer applies."
        preposition = "in" if self.precision else "on"
        verb = "is dated" if self.status == "future" else f"was last confirmed {preposition}"
        date = f"{verb} {self._format_date()}" if self.last_confirmed else "has no date"
        return f"{self._format_topic()} {date}, and {_EXPLANATIONS[self.reason]}."

    def to_json(self, *, value: bool = True) -> dict[str, Any]:
        """Return JSON values. With `value=False`, omit `text`, which has the failing value."""
        return {
            name: content.isoformat() if isinstance(content, datetime) else content
            for name, content in vars(self).items()
            if name != "facts" and (value or name != "text" or self.status is None)
        }

    def _format_topic(self) -> str:
        topic = "The information"
        if self.keyed:
            topic = f"The {_format_name(self.predicate).replace('_', ' ')} of {_format_name(self.subject)}"
        source = self.document if self.source is None else self.source
        return topic if source is None else f"{topic} from {_format_name(redact_source(to_name(source)))}"

    def _format_date(self) -> str:
        assert self.last_confirmed is not None
        if self.precision:
            return f"{self.last_confirmed:{'%Y' if self.precision == 'year' else '%Y-%m'}}"
        return self._format_time(self.last_confirmed)

    def _format_time(self, time: datetime, *, round_up: bool = False) -> str:
        """Format a date, with the time of day if it is close to `as_of`. A lower bound is rounded up."""
        is_recent = self.as_of is not None and abs(self.as_of - time) < _MAX_AGE_WITH_TIME_OF_DAY
        if round_up:
            time += timedelta(minutes=1 if is_recent else 24 * 60, microseconds=-1)
        return f"{time:%Y-%m-%d %H:%M %Z}".split(" 00:00 ")[0] if is_recent else str(time.date())


def build_requests(
    failing: Iterable[Evidence],
    get_threshold: Callable[[Evidence], float],
    question: str,
    document_key: str | None,
) -> list[Request]:
    """Return one request per concept, document or other passage among the `failing` evidence, in order."""
    groups: dict[Hashable, list[Evidence]] = {}
    for evidence in failing:
        groups.setdefault(compute_concept(evidence.fact, evidence.scope, document_key), []).append(evidence)
    return [
        _build_request(group, get_threshold(group[0]), question, document_key) for group in groups.values()
    ]


def compute_concept(
    fact: Mapping[str, Any], scope: Mapping[str, Scalar], document_key: str | None
) -> Hashable:
    """Return a key that is equal for facts that one fetch would answer."""
    scope_names = tuple(map(to_name, scope.values()))
    subject, predicate = to_scalar(fact.get("subject")), to_scalar(fact.get("predicate"))
    if subject is not None and predicate is not None:
        return scope_names, normalize_subject(subject), normalize_name(predicate)
    key = _find_document_key(fact, document_key)
    return scope_names, key, to_name(to_scalar(fact[key])) if key else get_text(fact)


def _find_document_key(fact: Mapping[str, Any], configured_key: str | None) -> str | None:
    if configured_key and to_scalar(fact.get(configured_key)) is not None:
        return configured_key
    return "source" if isinstance(source := fact.get("source"), str) and is_document_source(source) else None


def _build_request(
    group: list[Evidence], threshold: float, question: str, document_key: str | None
) -> Request:
    evidence = group[0]
    fact, is_unreliable = evidence.fact, evidence.reliability < threshold
    subject, predicate = to_scalar(fact.get("subject")), to_scalar(fact.get("predicate"))
    document_key = _find_document_key(fact, document_key) if subject is None or predicate is None else None
    reason: str = evidence.status
    if reason in ("current", "stale") and is_unreliable:
        reason = "unreliable"
    elif reason == "current" and evidence.conflicts and not evidence.validity:
        reason = "conflicting"
    elif reason == "current":
        reason = "stale" if evidence.validity < threshold else "capped" if evidence.capped else "formula"
    return Request(
        text=get_text(fact),
        subject=subject,
        predicate=predicate,
        scope=dict(evidence.scope),
        source=to_scalar(fact.get("source")),
        document=document_key and to_scalar(fact[document_key]),
        document_key=document_key,
        question=question,
        facts=tuple(item.fact for item in group),
        status=evidence.status,
        reason=reason,
        validity=evidence.validity,
        as_of=evidence.at,
        last_confirmed=evidence.confirmed,
        precision=evidence.precision,
        needed_since=_compute_needed_since(evidence, threshold) if reason in ("stale", "undated") else None,
        needs_better_source=is_unreliable,
    )


def _compute_needed_since(evidence: Evidence, threshold: float) -> datetime | None:
    """Return the earliest confirmation time that reaches `threshold`, or None if age is not the cause."""
    if evidence.curve is None or not evidence.validity < threshold <= evidence.reliability:
        return None
    days = evidence.curve.days_until(threshold / evidence.reliability)
    if days >= (evidence.at - (evidence.confirmed or datetime(1900, 1, 1, tzinfo=UTC))) / timedelta(days=1):
        return None
    return (evidence.at - timedelta(days=days, microseconds=-500_000)).replace(microsecond=0)


def _format_name(name: Scalar) -> str:
    text = sanitize_text(to_name(name))
    return text if len(text) <= _MAX_NAME_LENGTH else text[:_MAX_NAME_LENGTH] + "..."
