"""Connectors for LlamaIndex's vector stores. They use private attributes, which a contract test pins.

Every request goes through the store's own `query`, on a shallow copy where something must differ, so the
user's filter keeps its meaning. Nothing is written to the store.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from llama_index.core.schema import BaseNode
from llama_index.core.vector_stores import FilterOperator, MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.core.vector_stores.utils import metadata_dict_to_node
from pydantic_core import from_json

from perishable.errors import InputError
from perishable.ingestion import Item
from perishable.retrieval.backends import chroma
from perishable.retrieval.backends.inverted_index import StoredRecords
from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.search import FETCH_K
from perishable.retrieval.stores import Backend, ConnectorRegistry, SearchCache, SearchRequest, copy_with

type Arguments = dict[str, Any]


@dataclass(slots=True)
class LazyNode:
    """A hit in its stored form. Deserializing a node costs more than ranking it, and few are returned."""

    text: str
    metadata: Mapping[str, Any]
    score: float
    load: Callable[[], BaseNode]

    @property
    def node(self) -> BaseNode:
        return self.load()


class Connector:
    """One query's adapter for a store of unknown type, which looks up versions with `MetadataFilters`.

    Attributes:
        is_async: Whether the store has an async client. If not, an async search calls it in a thread.
        uses_node_ids: Whether a search is restricted to the nodes that its retriever lists.
    """

    backend: Any = Backend(is_known=False, lookup_count=FETCH_K)
    is_async = uses_node_ids = True

    def __init__(self, store: Any, index: Any) -> None:
        self.store = store

    def read_metric(self, cache: SearchCache) -> Calls[None]:
        """Set the backend's metric, if only a request can tell it."""
        yield from ()

    def read_scores(self, nodes: Sequence[Any]) -> list[float | None]:
        """Return the scores of `nodes` in the backend's metric."""
        return [node.score for node in nodes]

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        """Modify the user's `query` and `arguments` for `request`, and return the store to call."""
        if isinstance(request.filter, ConceptFilter):
            key, values = request.filter.build_portable_clause()
            filters = query.filters or MetadataFilters(filters=[])
            # Some stores ignore nested filters, or let `filters` replace other restrictions.
            if arguments or query.doc_ids or (filters.condition or "and") != "and":
                raise NotImplementedError
            condition = MetadataFilter(key=key, value=values, operator=FilterOperator.IN)
            query.filters = MetadataFilters(filters=[*filters.filters, condition])
        return self.store

    def query_lazily(
        self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments
    ) -> list[LazyNode] | None:
        """Run `request` without deserializing nodes. Return None if the store or a hit needs that."""
        return None

    def list_items(self) -> Iterable[Item]:
        try:
            return [(node.get_content(), node.metadata) for node in self.store.get_nodes(None)]
        except NotImplementedError:
            raise InputError(f"A {type(self.store).__name__} cannot be listed. Pass its nodes.") from None


class SimpleConnector(Connector):
    """A store of bare vectors. `records` are an in-memory docstore's serialized nodes, or None."""

    backend, is_async = Backend("product", is_in_process=True), False

    def __init__(self, store: Any, index: Any) -> None:
        self.store, self.docstore, self.node_ids = store, index.docstore, index.index_struct.nodes_dict
        collections = getattr(getattr(self.docstore, "_kvstore", None), "_collections_mappings", {})
        self.records: Any = collections.get(getattr(self.docstore, "_node_collection", None))

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        if request.filter is not None:
            ids = list(self.store.data.embedding_dict) if query.node_ids is None else query.node_ids
            metadata = [self.store.data.metadata_dict.get(node_id, {}) for node_id in ids]
            query.node_ids = [ids[index] for index in request.filter.select_indices(metadata)]
            query.similarity_top_k = len(ids) if request.is_lookup else request.count
        return self.store

    def query_lazily(
        self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments
    ) -> list[LazyNode] | None:
        if self.records is None:
            return None
        result, nodes = self.adapt_call(request, query, arguments).query(query, **arguments), []
        for vector_id, score in zip(result.ids, result.similarities, strict=True):
            data = self.records[node_id := self.node_ids[vector_id]]["__data__"]
            if data.get("class_name") != "TextNode" or "metadata" not in data:
                return None
            load = partial(self.docstore.get_node, node_id)
            nodes.append(LazyNode(data["text"], data["metadata"], score, load))
        return nodes


class FaissConnector(SimpleConnector):
    backend: Any
    uses_node_ids = False

    def __init__(self, store: Any, index: Any) -> None:
        from perishable.retrieval.backends.faiss import FaissBackend

        super().__init__(store, index)
        self.backend = FaissBackend(store.client, None if self.records is None else self._get_records)

    def _get_records(self) -> StoredRecords:
        records, ids = self.records, getattr(self.store, "_faiss_id_to_node_id_map", self.node_ids)
        # An insertion changes the last entry of both dicts, and a deletion changes their lengths.
        last_record = records.get(next(reversed(ids.values()), ""))
        return StoredRecords(
            (self.backend.ntotal, len(ids), len(records), last_record, ids, records),
            lambda: (list(map(int, ids)), list(map(records.get, ids.values()))),
            lambda record: record["__data__"].get("metadata", {}) if record else {},
        )

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        return copy_with(self.store, _faiss_index=self.backend.bind_request(request))


class ChromaConnector(Connector):
    def __init__(self, store: Any, index: Any) -> None:
        self.store, self.backend, self.is_async = store, chroma.ChromaBackend(store.client), False

    def read_scores(self, nodes: Sequence[Any]) -> list[float | None]:
        """Return distances. The store scores a node that it deserializes as `exp(-distance)`."""
        return [
            node.score if isinstance(node, LazyNode) else -math.log(max(node.score, sys.float_info.min))
            for node in nodes
        ]

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        return copy_with(self.store, _collection=self.backend.bind_request(request))

    def query_lazily(
        self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments
    ) -> list[LazyNode] | None:
        backend = self.backend.bind_request(request)
        store = copy_with(
            self.store, _query=lambda where, **options: backend.query(where=where or None, **options)
        )
        result = store.query(query, **arguments)
        return _parse_payloads(*(result[name][0] for name in ("metadatas", "distances", "documents")))

    def list_items(self) -> Iterator[Item]:
        return (_to_item(text, payload) for text, payload in chroma.list_items(self.store.client))


class QdrantConnector(Connector):
    def __init__(self, store: Any, index: Any) -> None:
        from perishable.retrieval.backends.qdrant import QdrantBackend

        self.store, self.is_async = store, store._aclient is not None
        self.backend = QdrantBackend(
            store.client, store.collection_name, not (self.is_async or store.enable_hybrid)
        )

    def read_metric(self, cache: SearchCache) -> Calls[None]:
        if cache.metric is None:
            with suppress(Exception):  # without permission, the scores are read as those of an unknown store
                clients = self.store.client, self.store._aclient
                variants: list[Any] = [getattr(client, "get_collection", None) for client in clients]
                collection_info = yield from call_io(variants[0], variants[1], self.store.collection_name)
                cache.metric = self.backend.get_metric(collection_info, self.store.dense_vector_name)
        self.backend.metric = cache.metric

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        if self.backend.is_local:
            return copy_with(self.store, _client=self.backend.bind_request(request))
        if request.filter:
            user_filter = arguments.get("qdrant_filters") or self.store._build_query_filter(query)
            arguments["qdrant_filters"] = self.backend.merge_filters(user_filter, request.filter)
        return self.store

    def query_lazily(
        self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments
    ) -> list[LazyNode] | None:
        store = copy_with(self.adapt_call(request, query, arguments), parse_to_query_result=list)
        points = store.query(query, **arguments)
        payloads, scores = [point.payload for point in points], [point.score for point in points]
        return _parse_payloads(payloads, scores, [None] * len(points))

    def list_items(self) -> Iterator[Item]:  # the store's own `get_nodes` stops at 9,999
        for payload in self.backend.list_payloads():
            yield _to_item(payload.get(self.store.text_key), payload)


class PostgresConnector(Connector):
    def __init__(self, store: Any, index: Any) -> None:
        from perishable.retrieval.backends.postgres import PostgresBackend

        self.store, self.backend = store, PostgresBackend("product")

    def adapt_call(self, request: SearchRequest, query: VectorStoreQuery, arguments: Arguments) -> Any:
        customize_user_query = self.store._customize_query_fn

        # The store interpolates the values of `MetadataFilters` into SQL. This hook binds them instead.
        def customize_query(statement: Any, table: Any, **options: Any) -> Any:
            condition = self.backend.build_condition(table.metadata_, request.filter, has_gin_index=False)
            distance = statement.selected_columns.distance
            statement = statement.where(condition).order_by(None).order_by(distance + 0)
            return customize_user_query(statement, table, **options) if customize_user_query else statement

        return (
            copy_with(self.store, _customize_query_fn=customize_query) if request.needs_scan else self.store
        )

    def list_items(self) -> Iterator[Item]:
        self.store._initialize()
        table = self.store._table_class
        with self.store._session() as session:
            for text, payload in session.query(table.text, table.metadata_).yield_per(5_000):
                yield _to_item(text, payload or {})


def _parse_payloads(payloads: list[Any], scores: list[float], texts: list[Any]) -> list[LazyNode] | None:
    """Return lazy nodes, or None unless every payload is a serialized `TextNode`."""
    nodes = []
    for payload, score, text in zip(payloads, scores, texts, strict=True):
        if not payload or payload.get("_node_type") != "TextNode":
            return None
        data, load = from_json(payload["_node_content"]), partial(metadata_dict_to_node, payload, text)
        nodes.append(LazyNode(text or data["text"], data["metadata"], score, load))
    return nodes


def _to_item(text: str | None, payload: dict[str, Any]) -> Item:
    """Return the text and metadata of a serialized node, or of a record that other code wrote."""
    if "_node_content" not in payload:
        return text or "", payload
    node = metadata_dict_to_node(payload)
    return text or node.get_content(), node.metadata


def list_indexed_nodes(index: Any) -> list[BaseNode]:
    """Return the nodes that have a vector. By default, deleting a node leaves it in the docstore."""
    store, node_ids = index.vector_store, index.index_struct.nodes_dict
    faiss_ids = getattr(store, "_node_id_to_faiss_id_map", node_ids)
    vector_ids = store.data.embedding_dict if hasattr(store, "data") else faiss_ids
    indexed_ids = [node_id for vector_id, node_id in node_ids.items() if vector_id in vector_ids]
    return list(index.docstore.get_nodes(indexed_ids, raise_error=False))


CONNECTORS = ConnectorRegistry(
    Connector,
    {
        "llama_index.SimpleVectorStore": SimpleConnector,
        "llama_index.FaissVectorStore": FaissConnector,
        "llama_index.FaissMapVectorStore": FaissConnector,
        "llama_index.ChromaVectorStore": ChromaConnector,
        "llama_index.QdrantVectorStore": QdrantConnector,
        "llama_index.PGVectorStore": PostgresConnector,
    },
    search_name="query",
)
