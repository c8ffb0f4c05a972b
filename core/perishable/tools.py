"""The agent tools of every framework. The application sets the scope and the filter; the model never does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, create_model

from perishable.errors import SetupError
from perishable.evidence.record import LABEL_KEY, METADATA_KEY, format_hit, get_value
from perishable.facts.timestamps import to_datetime
from perishable.facts.values import to_name, to_scalar
from perishable.freshness import Freshness
from perishable.guard.hits import Hit, serialize_evidence
from perishable.history.memory import sort_and_deduplicate
from perishable.retrieval.candidates import get_concept_keys
from perishable.retrieval.coroutines import Calls
from perishable.retrieval.expansion import GROWTH_FACTOR
from perishable.retrieval.search import MAX_FETCH

MAX_LISTED = 50
MAX_VISIBILITY_CHECKS = 100


def format_hits(hits: Sequence[Hit]) -> str:
    """Return a tool's hits as the numbered text that the model sees."""
    lines = (
        format_hit(number, metadata.get(LABEL_KEY), text) for number, (text, metadata) in enumerate(hits, 1)
    )
    return "\n\n".join(lines) or "Nothing was found."


class Toolkit:
    """The tools of one caller, as generators of the retriever's calls.

    Args:
        scope: A value for each scope key of `freshness`.
        retriever: The framework's retriever, or None. The history lacks the keys that a filter reads, so
            unless its `is_filtered` is False, the tools use only the facts that it returns.
        retrieve: Returns the retriever's hits for a query and a `k`, where None is its own `k`.
        create_hit: Builds the framework's hit from a text and metadata.
    """

    def __init__(
        self,
        freshness: Freshness,
        scope: Mapping[str, Any] | None,
        as_of: Any,
        retriever: object,
        retrieve: Callable[[str, int | None], Calls[list[Any]]],
        create_hit: Callable[[str, dict[str, Any]], Any],
    ) -> None:
        self._freshness, self._schema = freshness, freshness.schema
        self._as_of = None if as_of is None else to_datetime(self._schema.time_parser.parse_as_of(as_of))
        self._is_filtered = retriever is not None and getattr(retriever, "is_filtered", True)
        self._retrieve, self._create_hit = retrieve, create_hit
        self._scope = {key: to_scalar((scope or {}).get(key)) for key in self._schema.scope}
        for key, value in self._scope.items():
            if value is None:
                raise SetupError(f"The facts are scoped by {key!r}. Pass the tools scope={{{key!r}: ...}}.")

    def search_facts(self, query: str, k: int | None = None) -> Calls[list[Any]]:
        """Return the top hits in the scope, expanding the search while other scopes' hits displace them."""
        hits = yield from self._retrieve(query, k)
        target_count = requested_count = len(hits)
        while True:
            visible = [hit for hit in hits if self._is_in_scope(self._schema.rename_keys(hit.metadata))]
            if len(visible) >= target_count or not requested_count == len(hits) < MAX_FETCH:
                return visible[:target_count]
            requested_count = min(requested_count * GROWTH_FACTOR, MAX_FETCH)
            hits = yield from self._retrieve(query, requested_count)

    def check_fact(self, subject: str, predicate: str) -> Calls[list[Any]]:
        """Return the newest observation of each value of the concept that is not superseded."""
        if self._is_filtered:
            return (yield from self._retrieve_concept(subject, predicate))
        rows = self._schema.to_rows([self._create_fact(subject, predicate, "any")])
        concept = self._schema.parse(rows).get_ids("concept")
        observations = sort_and_deduplicate(self._freshness.history.get_observations(concept, scalars=True))
        latest = {
            to_name(get_value(evidence.fact)): evidence
            for evidence in self._freshness.assess(observations.to_records(), self._as_of)
            if evidence.status not in ("superseded", "future")
        }
        hits = map(serialize_evidence, list(latest.values())[-MAX_LISTED:])
        return [
            self._create_hit(text, {**metadata, LABEL_KEY: metadata[METADATA_KEY]["label"]})
            for text, metadata in hits
        ]

    def list_stale_facts(self, limit: int = 10) -> Calls[str]:
        """List stale concepts, least valid first. Values are omitted, so the model cannot use them."""
        if self._freshness.history.is_empty():
            return "No history is kept, so it is not known which facts are stale. A search shows each status."
        table, limit = self._freshness.stale(self._as_of), max(1, min(limit, MAX_LISTED))
        for key, value in self._scope.items():
            table = table.loc[table[key].map(lambda cell: to_name(to_scalar(cell))) == to_name(value)]
        lines: list[str] = []
        for row in table.head(MAX_VISIBILITY_CHECKS).to_dict("records"):
            states = [f"{row['status']} ({row['confirmed']:%Y-%m-%d})"]
            if self._is_filtered:  # the row may describe another tenant's fact, so the hit's state is used
                hits = yield from self._retrieve_concept(row["subject"], row["predicate"])
                states = [
                    hit.metadata[LABEL_KEY]
                    for hit in hits
                    if hit.metadata.get(METADATA_KEY, {}).get("status", "current") != "current"
                ]
            name = f"The {row.get('predicate')} of {row.get('subject')}"
            if to_scalar(row.get("predicate")) is None:
                name = f"The document {row[self._schema.document or 'source']}"
            lines += [f"- {name}: {state}" for state in states[:1]]
            if len(lines) == limit:
                break
        if not self._is_filtered and len(table) > len(lines):
            lines.append(f"There are {len(table) - len(lines)} more.")
        elif self._is_filtered and (len(lines) == limit or len(table) > MAX_VISIBILITY_CHECKS):
            lines.append("There may be more.")
        return "\n".join(lines) or "Nothing in the history needs to be fetched again."

    def record_fact(self, subject: str, predicate: str, value: str) -> Calls[str]:
        """Observe a value at the current time, with the source "agent". The model can set neither."""
        if any(to_scalar(field) is None for field in (subject, predicate, value)):
            return "Nothing was recorded: give a subject, a predicate and a value."
        fact = self._create_fact(subject, predicate, value) | {"source": "agent"}
        if self._is_filtered:
            hits = yield from self._retrieve_concept(subject, predicate)
            if not hits:
                return "Nothing was recorded: only a fact that the search returns can be updated."
            fact |= {key: hits[0].metadata[key] for key in self._schema.find_tenant_keys(hits[0].metadata)}
        self._freshness.observe([fact])
        return "Recorded."

    def _retrieve_concept(self, subject: Any, predicate: Any) -> Calls[list[Any]]:
        """Return the hits of one concept that the retriever and the scope allow."""
        hits = yield from self.search_facts(f"{subject} {predicate}".replace("_", " "), MAX_LISTED)
        target, *concepts = get_concept_keys(
            self._schema, [{"subject": subject, "predicate": predicate}, *(hit.metadata for hit in hits)]
        )
        return [hit for hit, concept in zip(hits, concepts, strict=True) if target and concept == target]

    def _is_in_scope(self, fact: Mapping[str, Any]) -> bool:
        return all(to_name(to_scalar(fact.get(key))) == to_name(value) for key, value in self._scope.items())

    def _create_fact(self, subject: str, predicate: str, value: str) -> dict[str, Any]:
        fact = {"subject": subject, "predicate": predicate, "value": value, "time": self._freshness.clock()}
        return fact | self._scope


@dataclass(frozen=True)
class ToolSpec:
    """A tool as the model sees it, and the `Toolkit` method that implements it."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    method: Callable[..., Calls[Any]]
    returns_hits: bool = False

    @property
    def arguments(self) -> type[BaseModel]:
        return create_model(self.name, **self.parameters)

    def is_traced(self, freshness: Freshness) -> bool:
        """Return whether handlers may see the tool's retrievals, which holds if it returns all their hits."""
        return self is _SEARCH_FACTS and not freshness.schema.scope


_SEARCH_FACTS = ToolSpec(
    "search_facts",
    "Search the knowledge base. Each result has a status; rely only on current ones.",
    {"query": str},
    lambda toolkit, query: toolkit.search_facts(query),
    returns_hits=True,
)
_CHECK_FACT = ToolSpec(
    "check_fact",
    "Look up the latest value of a subject's predicate, and whether it is still current. "
    "Spell the subject exactly as the facts do. If it finds nothing, search.",
    {"subject": str, "predicate": str},
    Toolkit.check_fact,
    returns_hits=True,
)
_LIST_STALE_FACTS = ToolSpec(
    "list_stale_facts",
    "List the facts that are no longer known to be current and should be fetched again.",
    {"limit": (int, 10)},
    Toolkit.list_stale_facts,
)
_RECORD_FACT = ToolSpec(
    "record_fact",
    "Record a value that you have just seen at its source, never a guess or an old one.",
    {"subject": str, "predicate": str, "value": str},
    Toolkit.record_fact,
)


def list_tool_specs(has_retriever: bool, allow_observe: bool) -> list[ToolSpec]:
    return [_SEARCH_FACTS] * has_retriever + [_CHECK_FACT, _LIST_STALE_FACTS] + [_RECORD_FACT] * allow_observe
