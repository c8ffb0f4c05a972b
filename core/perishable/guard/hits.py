"""Hits outside a search: finding them in tool results, serializing them, and assessing them again."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from perishable.curves import TimeToLive
from perishable.evidence.assessor import Assessor
from perishable.evidence.record import METADATA_KEY, Evidence, get_text
from perishable.facts.schema import Schema
from perishable.facts.table import Fact
from perishable.facts.timestamps import get_utc_now
from perishable.guard.steps import get_fields
from perishable.guard.verdict import Verdict

type Hit = tuple[str, Mapping[str, Any]]
"""A text and its metadata."""
type PackedHits = dict[str, Any]

_MAX_DEPTH = 16
_UNRATED_TTL = timedelta(minutes=5)


def find_hits(result: object, schema: Schema | None) -> list[Hit]:
    """Return the documents and fact mappings in `result`, at any depth, as objects or as JSON text.

    Without a `schema`, only hits that were assessed before are found.
    """
    visited: dict[int, object] = {}

    def visit_value(value: object, depth: int) -> Iterator[Hit]:
        if depth == _MAX_DEPTH or id(value) in visited:
            return
        visited[id(value)] = value
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if (fields := get_fields(value)) is not None:
            if hit := _to_hit(fields, schema):
                yield hit
                return
            value = list(fields.values())
        for item in value if isinstance(value, list | tuple) else ():
            yield from visit_value(item, depth + 1)

    return list(visit_value(result, 0))


def _to_hit(record: Mapping[str, Any], schema: Schema | None) -> Hit | None:
    text, metadata = record.get("page_content", record.get("text")), record.get("metadata")
    if isinstance(text, str) and isinstance(metadata, Mapping):
        return (text, metadata) if schema or METADATA_KEY in metadata else None
    if isinstance(text, str) and parse_evidence(text, record):
        return text, record
    fact = schema.rename_keys(record) if schema else {}
    is_keyed = "subject" in fact and "predicate" in fact
    is_fact = ("value" in fact or "text" in fact) and (is_keyed or "time" in fact)
    return (get_text(fact), record) if is_fact else None


def serialize_evidence(evidence: Evidence) -> Hit:
    """Return `evidence` as a hit of JSON values. `parse_evidence` is the inverse."""
    return get_text(evidence.fact), {METADATA_KEY: evidence.to_json()}


def parse_evidence(text: str, metadata: Mapping[str, Any]) -> Evidence | None:
    """Return the evidence in a hit's metadata, or None if there is none or it is malformed."""
    try:
        return Evidence.from_json(metadata[METADATA_KEY], text)
    except KeyError, TypeError, ValueError:
        return None


def serialize_used_hits(verdict: Verdict | None) -> dict[str, Mapping[str, Any]]:
    """Return the metadata, by text, of the hits that an answer used and that a later turn may repeat."""
    used = {id(item): item for step in (verdict.steps if verdict else ()) for item in step.evidence}
    return dict(map(serialize_evidence, used.values()))


def pack_hits(contexts: Iterable[Iterable[Hit]], withheld: Iterable[Hit] = ()) -> PackedHits:
    """Return lists of hits in the form that messages store and `Trace.record_packed` reads."""
    return {"hits": [list(map(list, hits)) for hits in contexts], "withheld": list(map(list, withheld))}


def pack_turn_hits(verdict: Verdict, tool_results: Sequence[PackedHits] = ()) -> PackedHits | None:
    """Pack what a later turn may repeat: the `tool_results` that stay in the history, and other used hits."""
    contexts = [hits for packed in tool_results for hits in packed["hits"] if hits]
    texts = {text for hits in contexts for text, _ in hits}
    used = [hit for hit in serialize_used_hits(verdict).items() if hit[0] not in texts]
    return pack_hits(filter(None, [*contexts, used])) if contexts or used else None


def assess_hits(
    hits: Sequence[Hit],
    previous: Sequence[Evidence | None],
    freshness: Assessor | None,
    as_of: Any,
    question: str,
) -> list[Evidence]:
    """Assess `hits` together, so that one can confirm or supersede another.

    `previous` is each hit's last evidence, if any. Without `freshness`, that is aged by its own curve.
    """
    pairs = list(zip(hits, previous, strict=True))
    if freshness is None:
        now = get_utc_now()
        return [evidence.aged_to(now) if evidence else _make_unrated(text) for (text, _), evidence in pairs]
    schema, present = freshness.schema, freshness.get_now()
    at = present if as_of is None else schema.time_parser.parse_as_of(as_of)
    records = [
        evidence.fact if evidence else {**schema.rename_keys(metadata), "text": text}
        for (text, metadata), evidence in pairs
    ]
    return list(map(_rate_if_recent, freshness.assess_records(records, at, present, question)))


def _rate_if_recent(evidence: Evidence) -> Evidence:
    """Give a time to live to an unrated fact that was just observed, since any rate would pass it."""
    confirmed = evidence.confirmed
    if evidence.status != "unrated" or confirmed is None or abs(evidence.at - confirmed) > _UNRATED_TTL:
        return evidence
    is_current = evidence.validity >= evidence.threshold
    return replace(evidence, curve=TimeToLive(_UNRATED_TTL), status="current" if is_current else "stale")


def _make_unrated(text: str) -> Evidence:
    return Evidence(
        fact=Fact({"text": text}),
        validity=1.0,
        status="unrated",
        forecast=1.0,
        reliability=1.0,
        age=timedelta(0),
        confirmed=None,
        at=get_utc_now(),
        present=True,
        curve=None,
        basis=None,
        threshold=1.0,
    )
