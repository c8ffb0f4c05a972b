"""The embedder interface, and the loading of pretrained models."""

from perishable.embedders.pretrained import MINILM, local_embedder
from perishable.embedders.vectors import Embedder, Vectors, embed_normalized

__all__ = ["MINILM", "Embedder", "Vectors", "embed_normalized", "local_embedder"]
