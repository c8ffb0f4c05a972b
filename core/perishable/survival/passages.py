"""The survival curve of a document's passage: a shipped prior, and the effects that a corpus adds to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from perishable.curves import Weibull
from perishable.facts.arrays import Ints
from perishable.facts.values import combine_ids, hash_name
from perishable.text.sources import get_directory

YEAR_DAYS = 365.0
REFERENCE_LENGTH = 600

# The output of scripts/fit_passage_prior.py.
PRIOR_LOG_HAZARD = -1.14
PRIOR_SHAPE = 0.83
LENGTH_SLOPE = 0.16
ANSWER_EFFECT = -0.49

LEVEL_SDS = (0.4, 0.2, 0.5, 0.3)
"""The prior standard deviation of the corpus, directory, document and passage effects."""

type EffectKey = tuple[int, int]
"""`(0, 0)` for the corpus, `(0, directory)`, `(document, 0)` or `(document, passage)`."""


class Effect(NamedTuple):
    """The log cumulative hazard at one year for `REFERENCE_LENGTH`, and its standard deviation."""

    log_hazard: float
    sd: float


PRIOR = Effect(PRIOR_LOG_HAZARD, math.hypot(*LEVEL_SDS))


@dataclass(frozen=True)
class PassageModel:
    """The probability that a passage is unchanged `t` days after it was last confirmed.

        S(t) = exp(-exp(effect) * (length / 600) ** LENGTH_SLOPE * (t / 365) ** PRIOR_SHAPE)

    `length` counts characters. `effect` is that of the passage, or else of its document, its directory, the
    corpus or the prior: the first that is known. An answer rests on a sentence or two, and most edits leave
    those intact, so for a question `exp(ANSWER_EFFECT)` replaces the factor for the length.

    Attributes:
        effects: Empty until the model is fitted.
        renames: The concept id of a renamed document's current path, by that of an earlier path.
        root: The name of the directory that the fitted paths are relative to, if they were read from one.
    """

    effects: Mapping[EffectKey, Effect] = field(default_factory=dict)
    renames: Mapping[int, int] = field(default_factory=dict)
    root: str = ""

    def get_effect(self, source: str = "", document: int = -1, passage_text: str = "") -> Effect:
        """Return the most specific effect that is known for a passage of the document at `source`."""
        directory = hash_directory(source) if source else 0
        keys = ((document, hash_name(passage_text)), (document, 0), (0, directory), (0, 0))
        return next((self.effects[key] for key in keys if key in self.effects), PRIOR)

    def drop_documents(self, subjects: Ints) -> Self:
        """Return a copy without the effects and renames of the documents with these subject ids."""
        dropped = set(combine_ids(subjects, subjects * 0).tolist())
        effects = {key: effect for key, effect in self.effects.items() if key[0] not in dropped}
        renames = {old: new for old, new in self.renames.items() if dropped.isdisjoint((old, new))}
        return replace(self, effects=effects, renames=renames)

    def to_json(self) -> dict[str, Any]:
        """Return the plain values from which `from_json` restores this model."""
        return {
            "effects": list(self.effects.items()),
            "renames": list(self.renames.items()),
            "root": self.root,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Return the model that `to_json` saved, or the prior if `saved` is empty."""
        effects = {tuple(key): Effect(*effect) for key, effect in saved.get("effects", ())}
        return cls(effects, dict(saved.get("renames", ())), saved.get("root", ""))


def hash_directory(source: str) -> int:
    """Return the nonzero id of the directory that holds `source`."""
    return hash_name(get_directory(source))


def compute_log_length(text: str) -> float:
    """Return the length covariate of `text`, limited to the range of lengths that chunks usually have."""
    return math.log(min(max(len(text) or REFERENCE_LENGTH, 100), 2_000) / REFERENCE_LENGTH)


def build_curve(effect: Effect, text: str = "", is_answer: bool = False) -> Weibull:
    """Return the survival curve under `effect` of the passage `text`, or of an answer from it."""
    log_hazard = effect.log_hazard + (ANSWER_EFFECT if is_answer else LENGTH_SLOPE * compute_log_length(text))
    return Weibull(YEAR_DAYS * math.exp(-log_hazard / PRIOR_SHAPE), PRIOR_SHAPE)
