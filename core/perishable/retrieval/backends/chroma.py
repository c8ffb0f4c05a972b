"""Chroma. It cannot negate a range, so a `TimeFilter` would drop undated items and is not sent."""

import math
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.stores import Metric, ProxyBackend, Remainder, SearchRequest

type Where = dict[str, Any]

PAGE_SIZE, CLOUD_PAGE_SIZE = 5_000, 300
_COLUMNS = ("distances", "ids", "documents", "metadatas")


class ChromaBackend(ProxyBackend):
    """Replaces the collection. A version lookup uses `get`, which can be paged and is twice as fast."""

    def __init__(self, collection: Any) -> None:
        settings = collection.configuration_json
        space = (settings.get("hnsw") or settings.get("spann") or {}).get("space", "l2")
        metric: Metric = "squared l2" if space == "l2" else "one minus product"
        super().__init__(metric, lookup_count=math.inf, has_unscored_lookups=True)
        self.client = collection

    def query(self, *, n_results: int, **arguments: Any) -> Any:
        if isinstance(self.request.filter, ConceptFilter):
            return self._query_versions(self.request.filter, n_results, arguments)
        try:
            return self.client.query(n_results=n_results, **arguments)
        except Exception:
            if n_results <= CLOUD_PAGE_SIZE:
                raise
            return self.client.query(n_results=CLOUD_PAGE_SIZE, **arguments)  # a query has no offset

    def get_remainder(self, request: SearchRequest, hit_count: int) -> Remainder:
        is_truncated = hit_count == CLOUD_PAGE_SIZE < request.count and not request.is_lookup
        return "unreachable" if is_truncated else super().get_remainder(request, hit_count)

    def _query_versions(self, concept_filter: ConceptFilter, count: int, arguments: dict[str, Any]) -> Any:
        conditions = [
            _join_conditions("$and", [{key: {"$in": values}} for key, values in clause.items()])
            for clause in concept_filter.build_clauses()
        ]
        try:
            rows = list(islice(self._list_rows([_join_conditions("$or", conditions)], arguments), count))
        except Exception:  # Chroma Cloud allows 8 predicates in a filter, and counts each value of an $in
            key, values = concept_filter.build_portable_clause(include_variants=False)
            rows = list(islice(self._list_rows([{key: value} for value in values], arguments), count))
        rows.sort()
        return {name: [[row[index] for row in rows]] for index, name in enumerate(_COLUMNS)}

    def _list_rows(self, conditions: list[Where], arguments: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """Yield the `_COLUMNS` of the records that match the user's filters and one of `conditions`."""
        options: dict[str, Any] = {name: arguments.get(name) for name in ("ids", "where_document")}
        options["include"] = [] if self.request.needs_scores else ["documents", "metadatas"]
        for condition in conditions:
            where = {"$and": [arguments["where"], condition]} if arguments.get("where") else condition
            for page in _read_pages(self.client, CLOUD_PAGE_SIZE, where=where, **options):
                if not self.request.needs_scores:
                    yield from zip(repeat(0.0), page["ids"], page["documents"], page["metadatas"])
                elif ids := page["ids"]:
                    result = self.client.query(
                        **arguments | {"ids": ids, "n_results": len(ids), "where": None}
                    )
                    yield from zip(*(result[name][0] for name in _COLUMNS), strict=True)


def _join_conditions(operator: str, conditions: list[Where]) -> Where:
    return conditions[0] if len(conditions) == 1 else {operator: conditions}


def _read_pages(collection: Any, page_size: int, **arguments: Any) -> Iterator[Any]:
    """Yield the results of `collection.get`, in smaller pages if the server rejects or truncates them."""
    offset = 0
    while True:
        try:
            page = collection.get(limit=page_size, offset=offset, **arguments)
        except Exception:
            if page_size <= CLOUD_PAGE_SIZE:
                raise
            page_size = CLOUD_PAGE_SIZE
            continue
        yield page
        offset += len(page["ids"])
        if len(page["ids"]) < min(page_size, CLOUD_PAGE_SIZE):
            return


def list_items(collection: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the text and metadata of every record."""
    for page in _read_pages(collection, PAGE_SIZE, include=["documents", "metadatas"]):
        for text, metadata in zip(page["documents"], page["metadatas"], strict=True):
            yield text or "", metadata or {}
