"""Qdrant, as a server and in its in-process local mode."""

from collections.abc import Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import Any

import numpy as np
from qdrant_client import QdrantClient, models
from qdrant_client.local.qdrant_local import QdrantLocal

from perishable.retrieval.backends.inverted_index import StoredRecords, find_rows
from perishable.retrieval.filters import Clause, ConceptFilter, TimeFilter
from perishable.retrieval.stores import Metric, ProxyBackend, copy_with

PAGE_SIZE = 1_000
METRICS: dict[str, Metric] = {"Cosine": "product", "Dot": "product", "Euclid": "l2", "Manhattan": "l1"}


def _list_time_ranges(time_filter: TimeFilter) -> Iterator[models.Range | models.DatetimeRange]:
    """Yield ranges only for the observed types: strict mode needs an index of each type, and allows one."""
    if str in time_filter.value_types:
        yield models.DatetimeRange(gt=datetime.fromisoformat(f"{time_filter.last_date}T23:59:59Z"))
    if time_filter.value_types & {int, float}:
        yield from (models.Range(gt=low, lt=high) for low, high in time_filter.excluded_ranges)


def _match_any(path: str, values: list[Any]) -> models.Condition:
    if isinstance(values[0], float):
        ranges = (models.Range(gte=value, lte=value) for value in values)
        return models.Filter(should=[models.FieldCondition(key=path, range=range_) for range_ in ranges])
    return models.FieldCondition(key=path, match=models.MatchAny(any=values))


class QdrantBackend(ProxyBackend):
    """Translates filters, and replaces a local-mode client in a dense search.

    Local mode evaluates a filter on every payload in Python, and deep-copies each result. `query_points`
    applies a `ConceptFilter` through an inverted index, and copies only the dicts that connectors modify.

    Args:
        name: The collection's name.
        parent_key: The payload key of nested metadata.
    """

    def __init__(self, client: Any, name: str, is_dense: bool, parent_key: str | None = None) -> None:
        super().__init__()
        self.client, self._name, self._parent_key = client, name, parent_key
        self.is_local = is_dense and type(client) is QdrantClient and isinstance(client._client, QdrantLocal)

    def merge_filters(self, user_filter: Any, added: ConceptFilter | TimeFilter | None) -> Any:
        """Return the conjunction of both filters, either of which may be None."""
        if added is None:
            return user_filter
        if isinstance(added, TimeFilter):
            path = self._get_path(added.key)
            ranges = [models.FieldCondition(key=path, range=range_) for range_ in _list_time_ranges(added)]
            condition = models.Filter(must_not=[*ranges])
        else:
            condition = models.Filter(should=list(map(self._translate_clause, added.build_clauses())))
        return condition if user_filter is None else models.Filter(must=[user_filter, condition])

    def _translate_clause(self, clause: Clause) -> models.Filter:
        return models.Filter(must=[_match_any(self._get_path(key), values) for key, values in clause.items()])

    def _get_path(self, key: str) -> str:
        return ".".join(filter(None, [self._parent_key, key if key.isidentifier() else f'"{key}"']))

    def count_matches(self, concept_filter: ConceptFilter) -> int | None:
        return len(self._find_rows(concept_filter)) if self.is_local else None

    def query_points(
        self, query: Any, using: str | None = None, query_filter: Any = None, **arguments: Any
    ) -> Any:
        collection, attributes = self.client._client._get_collection(self._name), dict[str, Any]()
        if isinstance(self.request.filter, ConceptFilter):
            rows = self._find_rows(self.request.filter)
            attributes["deleted"] = collection.deleted[rows]
            for name in ("payload", "ids_inv"):
                attributes[name] = list(map(vars(collection)[name].__getitem__, rows))
            for name in ("vectors", "deleted_per_vector"):
                attributes[name] = {key: array[rows] for key, array in vars(collection)[name].items()}
        else:
            query_filter = self.merge_filters(query_filter, self.request.filter)
        payloads, key = attributes.get("payload", collection.payload), self._parent_key

        def get_payload(row: int, *_: Any) -> Any:
            return payloads[row] | ({key: dict(self._get_metadata(payloads[row]))} if key else {})

        search = copy_with(collection, _get_payload=get_payload, **attributes).search
        options = {name: arguments.get(name) for name in ("limit", "offset", "score_threshold")}
        return SimpleNamespace(points=search((using or "", np.array(query)), query_filter, **options))

    def _find_rows(self, concept_filter: ConceptFilter) -> list[int]:
        collection = self.client._client._get_collection(self._name)
        payloads = list(collection.payload)  # a write replaces a payload, so lists compare mostly by identity
        records = StoredRecords((payloads,), lambda: (range(len(payloads)), payloads), self._get_metadata)
        return find_rows(collection, concept_filter, records)

    def _get_metadata(self, payload: dict[str, Any]) -> dict[str, Any]:
        return payload.get(self._parent_key) or {} if self._parent_key else payload

    def list_payloads(self) -> Iterator[dict[str, Any]]:
        offset = None
        while True:
            points, offset = self.client.scroll(self._name, limit=PAGE_SIZE, offset=offset)
            yield from (point.payload for point in points)
            if offset is None:
                return

    @staticmethod
    def get_metric(collection_info: Any, vector_name: str) -> Metric:
        """Return the metric of the vector `vector_name`, or of the unnamed one, in a collection's info."""
        vectors = collection_info.config.params.vectors
        return METRICS[
            (vectors.get(vector_name) or vectors[""] if isinstance(vectors, dict) else vectors).distance
        ]
