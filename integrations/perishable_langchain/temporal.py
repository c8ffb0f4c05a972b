"""Embeddings with time in their leading dimensions."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore

from perishable.errors import SetupError
from perishable.facts.arrays import Floats
from perishable.freshness import Freshness
from perishable.temporal import Projection, TemporalEncoder

_SIZE_PROBE = ["dummy_text"]  # what Qdrant's store embeds to learn the size


class _PendingTimes:
    """The times of the documents being added, by text. Equal texts get their times in order."""

    def __init__(self, documents: Sequence[Document], times: Floats) -> None:
        self._times, self._taken_counts = times, Counter[str]()
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, document in enumerate(documents):
            self._rows[document.page_content].append(row)

    def take_times(self, texts: list[str]) -> Floats:
        for text in texts:
            if text not in self._rows:
                raise SetupError(
                    f"The date of {text!r:.80} is not known, since a store passes on only the text. Use "
                    "embeddings.add_documents(store, documents), or add them within "
                    "`with embeddings.adding(documents):`, after any splitting."
                )
        rows = []
        for text in texts:
            rows.append(self._rows[text][self._taken_counts[text] % len(self._rows[text])])
            self._taken_counts[text] += 1
        return self._times[rows]

    def validate_taken_counts(self) -> None:
        for text, taken_count in self._taken_counts.items():
            rows = self._rows[text]
            if taken_count % len(rows) and len({self._times[row].tobytes() for row in rows}) > 1:
                raise SetupError(
                    f"{len(rows)} distinctly dated documents read {text!r:.80}. {taken_count} were embedded, "
                    "so they may have each other's dates. Add them again, giving adding() only those that "
                    "the store will embed."
                )


_pending_times: ContextVar[_PendingTimes | None] = ContextVar("perishable_dates", default=None)


class TemporalEmbeddings(Embeddings):
    """Wraps any `Embeddings`, so that a store finds hits near the time that a question names.

    Args:
        options: Those of `TemporalEncoder`: `weight`, `waves`, `dimensions` and `projection`.
    """

    def __init__(self, embeddings: Embeddings, freshness: Freshness, **options: Any) -> None:
        self.embeddings, self.encoder = embeddings, TemporalEncoder(freshness, **options)
        self._checked: WeakSet[VectorStore] = WeakSet()

    @contextmanager
    def adding(self, documents: Sequence[Document]) -> Iterator[None]:
        """Within this block, any call that stores these documents, in this order, embeds their dates too."""
        pending_times = _PendingTimes(
            documents, self.encoder.parse_times([document.metadata for document in documents])
        )
        token = _pending_times.set(pending_times)
        try:
            yield
        finally:
            _pending_times.reset(token)
        pending_times.validate_taken_counts()

    def add_documents(self, store: VectorStore, documents: list[Document], **kwargs: Any) -> list[str]:
        """Add `documents` to `store` with their dates embedded, and return their ids."""
        self.check(store)
        with self.adding(documents):
            return store.add_documents(documents, **kwargs)

    async def aadd_documents(self, store: VectorStore, documents: list[Document], **kwargs: Any) -> list[str]:
        """The async variant of `add_documents`."""
        await asyncio.to_thread(self.check, store)
        with self.adding(documents):
            return await store.aadd_documents(documents, **kwargs)

    def check(self, store: VectorStore) -> None:
        """Raise `SetupError` if the store's index was built with another embedding size."""
        if store in self._checked:
            return
        if isinstance(store.embeddings, Embeddings) and not isinstance(store.embeddings, TemporalEmbeddings):
            raise SetupError(
                f"The store embeds with {type(store.embeddings).__name__}, which leaves time out. "
                "Build a new one with the TemporalEmbeddings as its embedding."
            )
        self.encoder.check_index(
            lambda vector: store.similarity_search_by_vector(vector, k=1), self.embeddings.embed_query("size")
        )
        self._checked.add(store)

    def fit(
        self, documents: Sequence[Document], examples: Sequence[tuple[str, int]], seed: int = 0
    ) -> Projection:
        """Train, apply and return a projection from (question, index in `documents`) `examples`."""
        from perishable.temporal.training import fit_projection

        texts = [document.page_content for document in documents]
        metadata = [document.metadata for document in documents]
        plain = self.embeddings
        projection = fit_projection(
            self.encoder, texts, metadata, examples, plain.embed_documents, plain.embed_query, seed
        )
        self.encoder = replace(self.encoder, projection=projection)
        return projection

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._encode_vectors(self._get_times(texts), self.embeddings.embed_documents(texts))

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._encode_vectors(self._get_times(texts), await self.embeddings.aembed_documents(texts))

    def embed_query(self, text: str) -> list[float]:
        return self.encoder.encode_question(text, self.embeddings.embed_query(text))

    async def aembed_query(self, text: str) -> list[float]:
        return self.encoder.encode_question(text, await self.embeddings.aembed_query(text))

    def _get_times(self, texts: list[str]) -> Floats:
        if texts == _SIZE_PROBE:
            return self.encoder.parse_times([{"time": None}])
        return (_pending_times.get() or _PendingTimes([], np.empty((0, 2)))).take_times(texts)

    def _encode_vectors(self, times: Floats, embeddings: list[list[float]]) -> list[list[float]]:
        vectors: list[list[float]] = self.encoder.encode_documents(times, embeddings).tolist()
        return vectors
