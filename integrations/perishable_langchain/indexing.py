"""Audits the documents in a vector store, and updates them through LangChain's indexing API."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from langchain_core.documents import Document
from langchain_core.indexing import RecordManager, index
from langchain_core.vectorstores import VectorStore

from perishable.documents import Audit, DocumentUpdate
from perishable.documents.auditing import audit_source
from perishable.errors import SetupError
from perishable_langchain.ingestion import list_items


def audit(source: VectorStore | Iterable[Document] | str | os.PathLike[str], **options: Any) -> Audit:
    """Return `perishable.audit`, with its `options`, of a vector store, documents or a directory."""
    return audit_source(source, list_items, options)


@dataclass(frozen=True)
class IndexUpdater:
    """The `update` of `LocalFiles`, for a `vectorstore` that `index` fills with `record_manager`."""

    vectorstore: VectorStore
    record_manager: RecordManager

    def __call__(self, update: DocumentUpdate) -> None:
        """Replace the chunks whose source id is `update.document`."""
        if not (old_ids := self.record_manager.list_keys(group_ids=[update.document])):
            raise SetupError(
                f"record_manager has no source id {update.document!r}. Index with source_id_key."
            )
        if update.texts:
            index(
                [Document(text, metadata=update.metadata) for text in update.texts],
                self.record_manager,
                self.vectorstore,
                cleanup="incremental",
                source_id_key=lambda _: update.document,
                key_encoder="sha256",
            )
        else:
            self.vectorstore.delete(old_ids)
            self.record_manager.delete_keys(old_ids)
