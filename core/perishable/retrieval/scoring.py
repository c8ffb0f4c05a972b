"""The score that orders the selected versions."""

import math
from dataclasses import dataclass

import numpy as np

from perishable.facts.arrays import Floats

NEAR_TIE = 0.02
"""The fraction of its relevance that an unkeyed hit loses as its validity falls to 0."""


@dataclass(slots=True)
class Scoring:
    """By default relevance orders the hits, and validity breaks ties.

    Attributes:
        alpha, beta: If either is set, the score is `relevance ** alpha * validity ** beta`.
        min_validity: Hits with a lower validity are not returned.
    """

    alpha: float | None = None
    beta: float | None = None
    min_validity: float = 0.0

    @property
    def is_product(self) -> bool:
        return self.alpha is not None or self.beta is not None

    def normalize_relevance(self, relevance: Floats) -> Floats:
        """Make `relevance` non-negative if the score is a product: clip cosines, and squash logits."""
        if not self.is_product or (finite := relevance[np.isfinite(relevance)]).min(initial=0) >= 0:
            return relevance
        if abs(finite).max() <= 1 and finite.max() > 0:
            return np.where(relevance > 0, relevance, np.where(relevance > -np.inf, 0.0, relevance))
        return np.where(relevance > -np.inf, np.exp(-np.logaddexp(0, -relevance)), relevance)

    def compute_score(self, relevance: float, validity: float, *, keyed: bool) -> float:
        """Return the score. It never exceeds the score at validity 1, which lets a search stop early."""
        if self.alpha is None and self.beta is None:
            return relevance if keyed else relevance - NEAR_TIE * abs(relevance) * (1 - validity)
        alpha, beta = (1.0 if power is None else power for power in (self.alpha, self.beta))
        return math.pow(relevance, alpha) * math.pow(validity, beta)
