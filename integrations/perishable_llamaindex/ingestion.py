"""Fitting and observing from an index, a vector store or nodes, without a history file."""

import asyncio
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from llama_index.core import VectorStoreIndex
from llama_index.core.schema import BaseNode, TransformComponent
from llama_index.core.vector_stores.types import BasePydanticVectorStore
from pydantic import Field

from perishable import Freshness, InputError, SetupError
from perishable.ingestion import Item, fit_items, observe_items
from perishable_llamaindex.internals.stores import CONNECTORS, list_indexed_nodes


def fit_freshness(
    store_or_documents: VectorStoreIndex | BasePydanticVectorStore | Iterable[BaseNode], **options: Any
) -> Freshness:
    """Fit a `Freshness` on the nodes that have a date and a concept or a document source.

    Args:
        store_or_documents: An index or a vector store, which is listed in full, or nodes or documents.
        options: Those of `Freshness.fit`.
    """
    return fit_items(list_items(store_or_documents), options)


class FreshnessObserver(TransformComponent):
    """Adds the nodes that `fit_freshness` would use to the history, and returns all of them unchanged."""

    freshness: Freshness = Field(exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "FreshnessObserver"

    def __call__(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        observe_items(list_items(nodes), self.freshness)
        return nodes

    async def acall(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        return await asyncio.to_thread(self, nodes)

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Return a unique pipeline cache key. A cache hit would skip the observer and return old nodes."""
        return super().to_dict(**kwargs) | {"call": uuid.uuid4().hex}

    def __getstate__(self) -> NoReturn:
        raise SetupError(
            "A FreshnessObserver cannot be sent to a worker process, where its observations would be lost. "
            "Run the pipeline without num_workers, or call the observer on the nodes that it returns."
        )


def list_items(source: Any) -> Iterator[Item]:
    """Yield the text and metadata of every node in a vector index, a vector store or an iterable."""
    if isinstance(source, VectorStoreIndex):
        source = source.vector_store if source.vector_store.stores_text else list_indexed_nodes(source)
    if isinstance(source, BasePydanticVectorStore):
        if not source.stores_text:
            raise InputError(f"A {type(source).__name__} holds only vectors. Pass the index that uses it.")
        yield from CONNECTORS.create_connector(source, None)[0].list_items()
        return
    for node in source if isinstance(source, Iterable) else [source]:
        if not isinstance(node, BaseNode):
            raise InputError(
                f"Expected a vector index, a vector store or a list of nodes, got a {type(node).__name__}. "
                "For a file, a table or plain facts, use Freshness.fit."
            )
        yield node.get_content(), node.metadata
