"""Fitting and observing from a vector store or from documents, without a history file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.documents import BaseDocumentTransformer, Document
from langchain_core.vectorstores import VectorStore

from perishable import Freshness, InputError
from perishable.ingestion import Item, fit_items, observe_items
from perishable_langchain.internals.stores import CONNECTORS


def fit_freshness(store_or_documents: VectorStore | Iterable[Document], **options: Any) -> Freshness:
    """Fit a `Freshness` on the documents that have a date and a concept or a document source.

    Args:
        store_or_documents: A known vector store, which is listed in full, or documents.
        options: Those of `Freshness.fit`.
    """
    return fit_items(list_items(store_or_documents), options)


@dataclass(frozen=True)
class FreshnessObserver(BaseDocumentTransformer):
    """Adds the documents that `fit_freshness` would use to the history, and returns all of them unchanged."""

    freshness: Freshness

    def transform_documents(self, documents: Sequence[Document], **kwargs: Any) -> Sequence[Document]:
        documents = list(documents)
        observe_items(list_items(documents), self.freshness)
        return documents


def list_items(source: Any) -> Iterator[Item]:
    """Yield the text and metadata of every document in a vector store or an iterable."""
    if isinstance(source, VectorStore):
        yield from CONNECTORS.create_connector(source)[0].list_items()
        return
    for document in source if isinstance(source, Iterable) else [source]:
        if not isinstance(document, Document):
            raise InputError(
                f"Expected a vector store or a list of documents, got a {type(document).__name__}. "
                "For a file, a table or plain facts, use Freshness.fit."
            )
        yield document.page_content, document.metadata
