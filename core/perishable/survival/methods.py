"""The record of how a model was fitted."""

from dataclasses import dataclass, field
from typing import Literal

type Method = Literal["map", "nuts", "vi", "ranking"]


@dataclass(frozen=True)
class Inference:
    """The fitting method and its results. It is saved with the model and names no subject or predicate.

    Attributes:
        diagnostics: The method's convergence or quality statistics.
        alpha, beta: The exponents of relevance and validity, after a ranking fit.
    """

    method: Method = "map"
    diagnostics: dict[str, float] = field(default_factory=dict)
    alpha: float | None = None
    beta: float | None = None
