"""Embeddings whose leading dimensions encode time, so that the index ranks by temporal proximity."""

from perishable.temporal.encoder import TemporalEncoder
from perishable.temporal.projection import Projection

__all__ = ["Projection", "TemporalEncoder"]
