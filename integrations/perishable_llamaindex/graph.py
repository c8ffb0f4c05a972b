"""A retriever that answers multi-hop questions from a graph of dated events, or from a property graph."""

import asyncio
from dataclasses import replace
from typing import Any

from llama_index.core import PropertyGraphIndex
from llama_index.core.graph_stores import SimplePropertyGraphStore
from llama_index.core.graph_stores.types import EntityNode, PropertyGraphStore
from llama_index.core.schema import NodeWithScore, QueryBundle

from perishable import Freshness, InputError
from perishable.graph import EventGraph
from perishable.graph.events import TRIPLE, Events, read_events
from perishable.graph.retrieval import DEFAULT_HOP_COUNT, PathOptions
from perishable_llamaindex.context import AsOfRetriever, current_run
from perishable_llamaindex.hits import annotate_hit


class GraphRetriever(AsOfRetriever):
    """Returns the hops of the paths that start at the entities in a question.

    Each node has the lowest validity on its path, which is in `metadata["freshness"]["path"]`.

    Args:
        graph: A property graph is read for each question, and never written. Its relations' properties
            give their dates.
        options: Those of `PathOptions`, such as `max_hops`.
    """

    options: PathOptions

    def __init__(
        self,
        graph: EventGraph | PropertyGraphIndex | PropertyGraphStore,
        *,
        freshness: Freshness,
        k: int = DEFAULT_HOP_COUNT,
        **options: Any,
    ) -> None:
        super().__init__()
        self.k, self.options = k, PathOptions(freshness=freshness, **options)
        self.graph = graph.property_graph_store if isinstance(graph, PropertyGraphIndex) else graph
        if not isinstance(self.graph, EventGraph | PropertyGraphStore):
            raise InputError(
                f"graph is a {type(graph).__name__}. Pass an EventGraph, a PropertyGraphIndex or its store."
            )
        self._cached_events: tuple[list[dict[str, Any]], Events] = [], Events()

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        graph = self.graph if isinstance(self.graph, EventGraph) else self._read_store(self.graph)
        question, run = query_bundle.query_str, current_run.get()
        hops = self.options.find_hops(graph, question, k=self.k, run=run, as_of=self._as_of)
        return [annotate_hit(*hop) for hop in hops]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)

    def _read_store(self, store: PropertyGraphStore) -> Events:
        """Return the events of `store`, which are parsed again only if its relations have changed."""
        records, (cached_records, events) = events_in(store), self._cached_events
        if records != cached_records:
            # A relation inherits its chunk's metadata, whose subject or value is not the relation's own.
            schema = self.options.freshness.schema
            keys = {name: key for name, key in schema.keys.items() if name not in TRIPLE}
            events = Events().extend(read_events(replace(schema, keys=keys), records, all_dated=False))
            self._cached_events = records, events
        return events


def events_in(store: PropertyGraphStore) -> list[dict[str, Any]]:
    """Return a fact for each relation between two entities of `store`, with the relation's properties."""
    if isinstance(store, SimplePropertyGraphStore):
        triplets = store.graph.get_triplets()  # its search by names takes quadratic time
    else:
        names = [node.id for node in store.get() if isinstance(node, EntityNode)]
        triplets = store.get_triplets(entity_names=names) if names else []
    events = [
        {**relation.properties, "subject": subject.name, "predicate": relation.label, "value": value.name}
        for subject, relation, value in triplets
        if isinstance(subject, EntityNode) and isinstance(value, EntityNode)
    ]
    return sorted(events, key=lambda event: (event["subject"], event["predicate"], event["value"]))
