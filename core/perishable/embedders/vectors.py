"""The embedder interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Vectors = NDArray[np.float32]

type Embedder = Callable[[list[str]], Any]
"""Maps a list of texts to one vector per text. LangChain's `embed_documents`, LlamaIndex's
`get_text_embedding_batch` and sentence-transformers' `encode` all satisfy it."""


def normalize_vectors(vectors: ArrayLike) -> Vectors:
    """Return `vectors` scaled to unit length along the last axis, so that a dot product is a cosine."""
    array = np.asarray(vectors, dtype=np.float32)
    norms = np.linalg.norm(array, axis=-1, keepdims=True)
    return np.asarray(array / np.maximum(norms, 1e-12), dtype=np.float32)


def embed_normalized(embedder: Embedder, texts: list[str]) -> Vectors:
    """Return one unit-length row per text."""
    return normalize_vectors(embedder(texts))
