"""The interface through which facts without a subject and a predicate get version selection.

A stage receives the passages of one scope and writes its findings into them. The assessor turns the
findings into validity and status, and the ranker into an order. Times are POSIX timestamps.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from perishable.curves import Curve
from perishable.facts.table import FactTable
from perishable.facts.timestamps import TimeParser
from perishable.focus.parser import Order

type Basis = Literal["hand-set", "learned", "text", "prior"]


@dataclass(slots=True, eq=False, kw_only=True)
class Passage:
    """A document chunk or chat turn during one assessment. Stages may set `relevance` and later fields.

    Attributes:
        row: Its index in `PassageQuery.facts`.
        metadata: The fact as given, with the standard field names beside the user's.
        time: When it was recorded, or NaN if it is undated.
        at: The time that it is assessed for. A question about a past period makes it differ by passage.
        document_id: The id of its `document` key, or 0.
        history_id: The concept id under which the history has its document, or 0. Demand is counted by it.
        relevance: Higher is better; 0 in `assess`, and minus infinity for a passage that was fetched only as
            a possible successor. A new value must be on the same scale, which keyed hits share.
        is_ranked: Whether `relevance` is final, so that neither validity nor a period adjusts it.
        valid_from: The start of the interval in which it holds, by default `time`. It is `future` before.
        valid_until: The end of that interval, from which it is `expired`.
        confirmed: The time from which its age counts.
        duplicate_of: A passage with the same content, which is returned in its place.
        successor: A passage that may replace it. Ignored unless `can_be_replaced_by(successor)`.
        replacement_probability: The probability that `successor` replaces it. Validity is multiplied by the
            complement, and from 0.5 on the successor is ranked directly before it.
        is_superseded: Sets validity to 0, and returns `successor` in its place.
        replacing_sentence: The part of `successor` that the evidence names, by default the whole text.
        curve: Its survival curve, or None while it is unrated. `basis` names the curve's source, and
            `spread` is the standard deviation of its log scale.
        has_default_curve: Whether `curve` is only `default_half_life`, and no predicate selected it.
        set_curve: Sets a curve that is slow to compute. It is called only if the validity is needed.
    """

    row: int
    text: str
    metadata: Mapping[str, Any]
    time: float
    at: float
    document_id: int = 0
    history_id: int = 0
    relevance: float = 0.0
    is_ranked: bool = False
    valid_from: float = math.nan
    valid_until: float = math.inf
    confirmed: float = math.nan
    duplicate_of: Passage | None = None
    successor: Passage | None = None
    replacement_probability: float = 0.0
    is_superseded: bool = False
    replacing_sentence: str | None = None
    curve: Curve | None = None
    basis: Basis | None = None
    spread: float = 0.0
    has_default_curve: bool = False
    set_curve: Callable[[Passage], None] | None = None

    def can_be_replaced_by(self, other: Passage) -> bool:
        """Return whether `other` has taken effect at the time that this passage is assessed for."""
        return other is not self and other.valid_from <= self.at

    def supersede(self, successor: Passage, sentence: str | None = None) -> None:
        """Mark this passage as replaced by `successor` with certainty."""
        self.successor, self.replacing_sentence = successor, sentence
        self.is_superseded, self.replacement_probability = True, 1.0


@dataclass(frozen=True, slots=True)
class PassageQuery:
    """What the passages are assessed for.

    Attributes:
        facts: The parsed candidates, keyed ones and those of other scopes included.
        question: None in `assess`.
        now: The clock's time.
        period: The first and last instant of the period that the question names.
        top_k: The number of hits to return, or None in `assess`.
        order, all_versions: What the question asks for; see `Focus`.
        is_exhaustive: Whether a passage below the `top_k` most relevant ones can still be returned.
    """

    facts: FactTable
    question: str | None
    now: float
    time_parser: TimeParser
    period: tuple[float, float] | None = None
    top_k: int | None = None
    order: Order | None = None
    all_versions: bool = False
    is_exhaustive: bool = False


type PassageStage = Callable[[Sequence[Passage], PassageQuery], None]
"""Receives passages in descending relevance: about 50 in a search, and any number in `assess`."""
