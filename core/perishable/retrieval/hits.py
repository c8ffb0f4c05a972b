"""The hits of a store or retriever, in one form for every framework."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from perishable.evidence.record import get_text
from perishable.facts.arrays import Floats
from perishable.facts.table import Fact

type ScoreKind = Literal["auto", "similarity", "distance"]


@dataclass(slots=True)
class Hits[T]:
    """Parallel sequences. An item is the framework's own object, or a `Fact` fetched during the run.

    Attributes:
        relevance: Higher is better. A hit at minus infinity is returned only in place of another.
        companion_count: The number of trailing hits that were fetched as possible successors of passages.
    """

    items: Sequence[T | Fact]
    metadata: Sequence[Mapping[str, Any]]
    relevance: Floats
    get_item_text: Callable[[T], str]
    companion_count: int = 0

    def __len__(self) -> int:
        return len(self.items)

    def get_text(self, index: int) -> str:
        item = self.items[index]
        return get_text(item) if isinstance(item, Fact) else self.get_item_text(item)

    def take(self, indices: Sequence[int]) -> Hits[T]:
        items = [self.items[index] for index in indices]
        metadata = [self.metadata[index] for index in indices]
        first_companion = len(self) - self.companion_count
        companion_count = sum(index >= first_companion for index in indices) if self.companion_count else 0
        return Hits(items, metadata, self.relevance[list(indices)], self.get_item_text, companion_count)

    def concatenate(self, other: Hits[T]) -> Hits[T]:
        items, metadata = [*self.items, *other.items], [*self.metadata, *other.metadata]
        relevance = np.concatenate([self.relevance, other.relevance])
        return Hits(items, metadata, relevance, self.get_item_text, other.companion_count)

    def exclude(self, other: Hits[T]) -> Hits[T]:
        """Return the hits that `other` lacks. They are compared by content, since not every store has ids."""
        keys = set(map(other._get_content_key, range(len(other))))
        return self.take([index for index in range(len(self)) if self._get_content_key(index) not in keys])

    def _get_content_key(self, index: int) -> tuple[str, frozenset[Any]]:
        try:
            return self.get_text(index), frozenset(self.metadata[index].items())
        except TypeError:  # an unhashable value
            return self.get_text(index), frozenset(map(repr, self.metadata[index].items()))

    def mask_relevance(self, mask: Sequence[bool] | bool) -> Hits[T]:
        """Return these hits with a relevance of minus infinity where `mask` is false."""
        return replace(self, relevance=np.where(mask, self.relevance, -np.inf))

    def add_companions(self, companions: Hits[T]) -> Hits[T]:
        hits = self.concatenate(companions.mask_relevance(False))
        return replace(hits, companion_count=self.companion_count + len(companions))


def to_relevance(scores: Sequence[float | None] | Floats, kind: ScoreKind = "auto") -> Floats:
    """Convert a store's scores so that higher is better.

    A store lists its best hit first, so ascending scores are distances. If a score is missing, the
    relevance is a decreasing function of the rank.
    """
    values: Floats = np.array(scores, float)
    if not math.isfinite(values.sum()):
        return 10 / np.arange(10.0, 10 + len(values))
    is_ascending = len(values) > 1 and values[0] < values[-1] and (values[1:] >= values[:-1]).all()
    if kind == "distance" or (kind == "auto" and is_ascending):
        return np.where(values >= 0, 1 / (1 + abs(values)), 1 - values)
    return values
