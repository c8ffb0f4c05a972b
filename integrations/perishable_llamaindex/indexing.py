"""Audits the documents in an index, and updates them through the index's own methods."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llama_index.core import VectorStoreIndex
from llama_index.core.schema import BaseNode, NodeRelationship, TextNode
from llama_index.core.vector_stores.types import BasePydanticVectorStore, MetadataFilter, MetadataFilters

from perishable.documents import Audit, DocumentUpdate
from perishable.documents.auditing import audit_source
from perishable.errors import SetupError
from perishable_llamaindex.ingestion import list_items
from perishable_llamaindex.internals.stores import list_indexed_nodes


def audit(
    source: VectorStoreIndex | BasePydanticVectorStore | Iterable[BaseNode] | str | os.PathLike[str],
    **options: Any,
) -> Audit:
    """Return `perishable.audit`, with its `options`, of an index, a vector store, nodes or a directory."""
    return audit_source(source, list_items, options)


@dataclass(frozen=True)
class IndexUpdater:
    """The `update` of `LocalFiles`, for an `index` whose vector store can delete nodes."""

    index: VectorStoreIndex

    def __call__(self, update: DocumentUpdate) -> None:
        """Insert the new nodes and then delete the old ones, so that a failure loses nothing."""
        if not (old_nodes := self._find_nodes(update.keys)):
            raise SetupError(f"The index has no node with the metadata {update.keys!r}.")
        old, added_keys = old_nodes[0], update.metadata.keys() - old_nodes[0].metadata.keys()
        nodes = [
            TextNode(
                text=text,
                metadata=dict(update.metadata),
                relationships={NodeRelationship.SOURCE: old.source_node} if old.source_node else {},
                excluded_embed_metadata_keys=[*old.excluded_embed_metadata_keys, *added_keys],
                excluded_llm_metadata_keys=[*old.excluded_llm_metadata_keys, *added_keys],
            )
            for text in update.texts
        ]
        self.index.insert_nodes(nodes)
        self.index.delete_nodes([node.node_id for node in old_nodes], delete_from_docstore=True)

    def _find_nodes(self, keys: dict[str, Any]) -> list[BaseNode]:
        if self.index.vector_store.stores_text:
            filters = MetadataFilters(filters=[MetadataFilter(key=key, value=keys[key]) for key in keys])
            return self.index.vector_store.get_nodes(None, filters=filters)
        return [node for node in list_indexed_nodes(self.index) if keys.items() <= node.metadata.items()]
