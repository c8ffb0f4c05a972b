"""Connectors for LangChain's vector stores. They use private attributes, which a contract test pins.

Every request goes through the store's own search method, on a shallow copy where something must differ, so
the user's filter keeps its meaning. Nothing is written to the store.
"""

import json
import re
from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from langchain_core.embeddings import Embeddings

from perishable.errors import InputError
from perishable.ingestion import Item
from perishable.retrieval.backends import chroma
from perishable.retrieval.backends.inverted_index import StoredRecords
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.search import FETCH_K
from perishable.retrieval.stores import (
    LOOKUP_BATCH_SIZE,
    Backend,
    ConnectorRegistry,
    Metric,
    SearchRequest,
    Store,
    copy_with,
)

type Arguments = dict[str, Any]

FAISS_ROWS_PER_FILTERED_HIT = 25
_FILTER_ARGUMENT = re.compile(r"filter|where|expr|query")
_PGVECTOR_METRICS: dict[str, Metric] = {"cosine": "one minus product", "l2": "l2", "inner": "product"}
_PGVECTOR_SCAN_SETTINGS = (
    "enable_indexscan = off",
    "enable_seqscan = on",
    "enable_sort = on",
    "plan_cache_mode = force_custom_plan",  # otherwise a prepared statement keeps the plan with the index
)


class Connector:
    """One query's adapter for a store of unknown type, which looks up versions with `filter={key: value}`.

    Attributes:
        is_async: Whether the store has an async client. If not, an async search calls it in a thread.
        has_threshold: Whether the store's search applies `score_threshold` to its raw scores.
        is_normalized: Whether the store scales every vector to unit length.
    """

    backend: Any = Backend(lookup_batch_size=1, is_known=False, lookup_count=FETCH_K)
    is_async = has_scores = True
    has_threshold = is_normalized = False

    def __init__(self, store: Any) -> None:
        self.store = store

    def replace_embeddings(self, old: Embeddings, new: Embeddings) -> None:
        if not hasattr(self.store, "__del__"):  # the copy's finalizer would close the shared client
            self.store = _replace_attribute(self.store, old, new)

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        """Modify the user's `arguments`, whose `k` is set already, and return the store to call."""
        if not isinstance(request.filter, ConceptFilter):
            return self.store
        key, values = request.filter.build_portable_clause(include_variants=False)
        user_filter: Any = arguments.get("filter") or {}
        # `filter` might replace, not extend, a filter that the user passes under another name.
        has_other_filter = any(map(_FILTER_ARGUMENT.search, arguments.keys() - {"filter"}))
        is_extensible = callable(user_filter) or type(user_filter) is dict
        if len(values) > 1 or has_other_filter or not is_extensible:
            raise NotImplementedError

        def is_match(item: Any) -> Any:
            return getattr(item, "metadata", item).get(key) == values[0] and user_filter(item)

        arguments["filter"] = is_match if callable(user_filter) else {key: values[0]} | user_filter
        return self.store

    def list_items(self) -> Iterable[Item]:
        raise InputError(f"A {type(self.store).__name__} cannot be listed. Pass its documents instead.")


def _replace_attribute(owner: Any, old: object, new: object) -> Any:
    """Return a shallow copy of `owner` in which each attribute that is `old` is `new`."""
    return copy_with(owner, **{name: new for name, value in vars(owner).items() if value is old})


class InMemoryConnector(Connector):
    backend, is_async = Backend("product", is_in_process=True), False

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        if request.filter is None:
            return self.store
        entries = list(self.store.store.values())
        indices = request.filter.select_indices([entry["metadata"] for entry in entries])
        arguments["k"] = len(entries) if request.is_lookup else request.count
        return copy_with(self.store, store={entries[index]["id"]: entries[index] for index in indices})

    def list_items(self) -> Iterable[Item]:
        return [(entry["text"], entry["metadata"]) for entry in self.store.store.values()]


class FaissConnector(Connector):
    has_threshold, is_async = True, False

    def __init__(self, store: Any) -> None:
        from perishable.retrieval.backends.faiss import FaissBackend

        self.store, self.is_normalized = store, store._normalize_L2
        is_in_memory = isinstance(getattr(store.docstore, "_dict", None), dict)
        self.backend = FaissBackend(store.index, self._get_records if is_in_memory else None)

    def _get_records(self) -> StoredRecords:
        ids, documents = self.store.index_to_docstore_id, self.store.docstore._dict
        # Adding replaces one dict, deleting replaces the other, and merging changes their lengths.
        return StoredRecords(
            (len(ids), len(documents), ids, documents),
            lambda: (list(ids), list(map(documents.__getitem__, ids.values()))),
            attrgetter("metadata"),
        )

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        row_count = self.backend.bind_request(request).row_count
        k = row_count if request.purpose == "versions" else request.count
        # With a filter, the store searches the `fetch_k` nearest rows and filters those.
        fetch_k = max(k * FAISS_ROWS_PER_FILTERED_HIT, arguments.get("fetch_k", 0))
        arguments.update(k=k, fetch_k=min(fetch_k, max(row_count, 1)))
        return copy_with(self.store, index=self.backend)

    def list_items(self) -> Iterable[Item]:
        documents = map(self.store.docstore.search, self.store.index_to_docstore_id.values())
        return [(document.page_content, document.metadata) for document in documents]


class ChromaConnector(Connector):
    def __init__(self, store: Any) -> None:
        self.store, self.backend, self.is_async = store, chroma.ChromaBackend(store._collection), False

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        return copy_with(self.store, _chroma_collection=self.backend.bind_request(request))

    def list_items(self) -> Iterable[Item]:
        return chroma.list_items(self.store._collection)


class QdrantConnector(Connector):
    has_threshold, is_async = True, False

    def __init__(self, store: Any) -> None:
        from perishable.retrieval.backends.qdrant import METRICS, QdrantBackend

        self.store, is_dense = store, store.retrieval_mode == "dense"
        self.backend = QdrantBackend(
            store.client, store.collection_name, is_dense, store.metadata_payload_key
        )
        # Hybrid scores derive from ranks. A sparse search has no fixed scale, and omits unrelated points.
        self.backend.metric = METRICS[store.distance] if is_dense else None
        self.backend.is_known = store.retrieval_mode != "sparse"

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        if self.backend.is_local:
            return copy_with(self.store, _client=self.backend.bind_request(request))
        arguments["filter"] = self.backend.merge_filters(arguments.get("filter"), request.filter)
        return self.store

    def list_items(self) -> Iterator[Item]:
        text_key, metadata_key = self.store.content_payload_key, self.store.metadata_payload_key
        for payload in self.backend.list_payloads():
            yield payload.get(text_key) or "", payload.get(metadata_key) or {}


class PGVectorConnector(Connector):
    def __init__(self, store: Any) -> None:
        from perishable.retrieval.backends.postgres import PostgresBackend

        self.store, self.is_async, strategy = store, bool(store.async_mode), store._distance_strategy
        metric = "negative product" if strategy == "inner" else _PGVECTOR_METRICS[strategy]
        self.backend = PostgresBackend(metric, LOOKUP_BATCH_SIZE * store.use_jsonb)

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        if not request.needs_scan:
            return self.store
        store = copy(self.store)
        store.__class__ = _create_scanning_class(store.__class__)
        if request.filter:
            column = store.EmbeddingStore.cmetadata
            _add_condition(
                arguments, self.backend.build_condition(column, request.filter, has_gin_index=True)
            )
        return store

    def list_items(self) -> Iterator[Item]:
        if self.store.async_mode:
            raise InputError("A PGVector in async mode cannot be listed. Pass one with a sync connection.")
        table = self.store.EmbeddingStore
        with self.store.session_maker() as session:
            collection = self.store.get_collection(session)
            rows = session.query(table.document, table.cmetadata).filter(table.collection == collection)
            yield from ((text or "", metadata or {}) for text, metadata in rows.yield_per(5_000))


@cache
def _create_scanning_class(base: Any) -> Any:
    """Return a subclass of a PGVector class that bypasses the vector index and accepts SQL in its filters."""

    class ScanningPGVector(base):  # type: ignore[misc]
        @property
        def distance_strategy(self) -> Any:
            distance = super().distance_strategy
            return lambda vector: distance(vector) + 0

        def _create_filter_clause(self, filters: Any) -> Any:
            return super()._create_filter_clause(filters) if isinstance(filters, dict) else filters

    return ScanningPGVector


class PGVectorStoreConnector(Connector):
    """`PGVectorStore` delegates to an inner store. A metadata key is a column or a JSON entry."""

    def __init__(self, store: Any) -> None:
        from perishable.retrieval.backends.postgres import PostgresBackend

        self.store, self._inner, self.backend = store, store._PGVectorStore__vs, Store.backend
        if self._inner.hybrid_search_config is None:
            function = self._inner.distance_strategy.search_function  # such as "cosine_distance"
            self.backend = PostgresBackend(_PGVECTOR_METRICS[function.partition("_")[0]])

    def replace_embeddings(self, old: Embeddings, new: Embeddings) -> None:
        self._inner = _replace_attribute(self._inner, old, new)
        self.store = copy_with(self.store, _PGVectorStore__vs=self._inner)

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        if not request.needs_scan:
            return self.store
        if isinstance(request.filter, ConceptFilter):
            _add_condition(arguments, {"$or": list(self._build_conditions(request.filter))})
        options = SimpleNamespace(to_parameter=lambda: _PGVECTOR_SCAN_SETTINGS)
        return copy_with(self.store, _PGVectorStore__vs=copy_with(self._inner, index_query_options=options))

    def _build_conditions(self, concept_filter: ConceptFilter) -> Iterator[Arguments]:
        """Compare a column in its own type, and JSON as text, since a cast would fail on other rows."""
        columns = self._inner.metadata_columns
        types = {(key, type(example[key])) for example in concept_filter.examples for key in columns}
        for clause in concept_filter.build_clauses():
            if all((key, type(clause[key][0])) in types for key in clause.keys() & columns):
                texts = {key: list(map(str, clause[key])) for key in clause.keys() - columns}
                yield {key: {"$in": values} for key, values in (clause | texts).items()}

    def list_items(self) -> Iterable[Item]:
        contents = self.store.get()
        return zip(contents["documents"], contents["metadatas"], strict=True)


def _add_condition(arguments: Arguments, condition: Any) -> None:
    user_filter = arguments.get("filter")
    arguments["filter"] = {"$and": [condition, user_filter] if user_filter else [condition]}


class ElasticsearchConnector(Connector):
    backend = Backend(is_known=False)  # filters depend on the user's mapping

    def __init__(self, store: Any) -> None:
        self.store, self.has_scores = store, not getattr(store._store.retrieval_strategy, "hybrid", False)

    def replace_embeddings(self, old: Embeddings, new: Embeddings) -> None:
        service = _replace_attribute(self.store._store.embedding_service, old, new)
        self.store = copy_with(self.store, _store=copy_with(self.store._store, embedding_service=service))

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        customize_user_query, fetch_k = arguments.get("custom_query"), arguments.get("fetch_k", 0)

        def customize_query(body: Arguments, query: str) -> Any:
            """Raise the limits that must be at least `k`. The scored search ignores `fetch_k`."""
            fusion = body.get("retriever", {}).get("rrf", {})
            for knn in filter(None, (part.get("knn") for part in (body, *fusion.get("retrievers", ())))):
                knn["num_candidates"] = max(knn["num_candidates"], request.count, fetch_k)
            if fusion:
                fusion["rank_window_size"] = max(fusion.get("rank_window_size", 0), request.count)
            return customize_user_query(body, query) if customize_user_query else body

        arguments["custom_query"], filters = customize_query, arguments.get("filter") or []
        if isinstance(request.filter, ConceptFilter):
            key, values = request.filter.build_portable_clause()
            terms = [{"terms": {f"metadata.{key}{suffix}": values}} for suffix in ("", ".keyword")]
            arguments["filter"] = [{"bool": {"filter": filters}}, {"bool": {"should": terms}}]
        return self.store


class MilvusConnector(Connector):
    backend = Backend(is_known=False)  # filters depend on the user's schema

    def adapt_call(self, request: SearchRequest, arguments: Arguments) -> Any:
        parameters = arguments["param"] = deepcopy(arguments.get("param") or self.store.search_params)
        for field_parameters in parameters if isinstance(parameters, list) else [parameters or {}]:
            if "ef" in (options := field_parameters.get("params", {})):
                options["ef"] = max(options["ef"], request.count)  # the server rejects k > ef, by default 10
        if isinstance(request.filter, ConceptFilter):
            key, values = request.filter.build_portable_clause()
            field = f"{self.store._metadata_field}[{json.dumps(key)}]" if self.store._metadata_field else key
            condition = " or ".join(f"{field} == {json.dumps(value, ensure_ascii=False)}" for value in values)
            expression = arguments.get("expr")
            arguments["expr"] = f"({expression}) and ({condition})" if expression else condition
        return self.store


CONNECTORS = ConnectorRegistry(
    Connector,
    {
        "langchain_core.InMemoryVectorStore": InMemoryConnector,
        "langchain_community.FAISS": FaissConnector,
        "langchain_chroma.Chroma": ChromaConnector,
        "langchain_qdrant.QdrantVectorStore": QdrantConnector,
        "langchain_postgres.PGVector": PGVectorConnector,
        "langchain_postgres.PGVectorStore": PGVectorStoreConnector,
        "langchain_elasticsearch.ElasticsearchStore": ElasticsearchConnector,
        "langchain_elasticsearch.AsyncElasticsearchStore": ElasticsearchConnector,
        "langchain_milvus.Milvus": MilvusConnector,
    },
    search_name="similarity_search",
)
