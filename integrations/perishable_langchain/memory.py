"""A retriever for LangGraph's long-term memory stores."""

import json
from dataclasses import dataclass
from typing import Any

from langchain_core.documents import Document
from langgraph.store.base import BaseStore, SearchItem
from pydantic import Field

from perishable.errors import SetupError
from perishable.evidence.record import get_text
from perishable.facts.schema import Schema
from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.stores import Backend, SearchCache, SearchRequest, SearchResponse, Store
from perishable_langchain.context import get_as_of, get_run
from perishable_langchain.hits import to_hits
from perishable_langchain.retriever import PreparedSearch, SearchRetriever

_STORE_TIME_KEYS = ("created_at", "updated_at")


class MemoryRetriever(SearchRetriever):
    """A `FreshRetriever` for a LangGraph store in which each item's value is a fact.

    `invoke` accepts `as_of`, `k`, `namespace` and `filter`. Writing an unchanged item updates the store's own
    timestamps, so they are used only if configured, as in `keys={"time": "created_at"}`.

    Attributes:
        namespace: The namespace prefix to search. One that spans namespaces needs `scope="namespace"`.
        filter: As in `BaseStore.search`.
        k, fetch_k, max_fetch: As in `FreshRetriever`.
    """

    store: BaseStore
    namespace: tuple[str, ...]
    filter: dict[str, Any] | None = None
    k: int = Field(4, ge=1)

    def _prepare_search(self, query: str, run_manager: Any, kwargs: dict[str, Any]) -> PreparedSearch:
        as_of = kwargs.get("as_of") or get_as_of(run_manager)
        search = self.create_search(query, kwargs.get("k") or self.k, get_run(run_manager), as_of)
        namespace, user_filter = kwargs.get("namespace", self.namespace), kwargs.get("filter", self.filter)
        store = _MemorySearch(query, SearchCache(), self.store, namespace, user_filter, self.freshness.schema)
        return search, search.search_store(store, self.fetch_k, self.max_fetch)


@dataclass
class _MemorySearch(Store[Document]):
    question: str
    cache: SearchCache
    store: BaseStore
    namespace: tuple[str, ...]
    filter: dict[str, Any] | None
    schema: Schema
    backend = Backend(lookup_batch_size=1, has_unscored_lookups=True)  # scores would embed the question again

    def fetch(self, request: SearchRequest) -> Calls[SearchResponse[Document]]:
        conditions = self.filter
        if isinstance(request.filter, ConceptFilter):
            key, values = request.filter.build_portable_clause(include_variants=False)
            if len(values) > 1:
                raise NotImplementedError
            conditions = {key: values[0]} | (self.filter or {})
        query = request.text if request.needs_scores else None
        arguments = {"query": query, "filter": conditions, "limit": request.count, "refresh_ttl": False}
        items = yield from call_io(self.store.search, self.store.asearch, self.namespace, **arguments)
        if (
            request.purpose != "original"
            and not self.schema.scope
            and len({item.namespace for item in items}) > 1
        ):
            raise SetupError(
                f"namespace={self.namespace!r} spans several namespaces, whose facts would supersede each "
                "other. Search one of them, or pass scope='namespace' to Freshness."
            )
        scores = [item.score for item in items]
        hits = to_hits(list(map(self._to_document, items)), scores, "similarity")
        return SearchResponse(hits, self.backend.get_remainder(request, len(items)), None not in scores)

    def _to_document(self, item: SearchItem) -> Document:
        fact = self.schema.rename_keys(item.value)
        text = get_text(fact) if "text" in fact or "value" in fact else json.dumps(item.value, default=str)
        times = {
            key: getattr(item, key).isoformat()
            for key in _STORE_TIME_KEYS
            if key in self.schema.configured_keys
        }
        return Document(
            text, id=item.key, metadata={**times, **item.value, "namespace": ".".join(item.namespace)}
        )
