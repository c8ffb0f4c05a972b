"""Finds the statement that a span paraphrases, by embedding similarity."""

from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from perishable.embedders import Embedder, embed_normalized
from perishable.guard.matching import Mention
from perishable.guard.stance import is_advice
from perishable.guard.statements import StatementIndex, prefer_passing

# Embedders differ in the similarity that they give unrelated texts. These sentences calibrate it.
_NEUTRAL_SENTENCES = [
    "Let me think about that.",
    "Sorry, I do not have that information.",
    "I hope that helps.",
    "I will check the documents.",
    "That is the answer.",
]
_MIN_SIMILARITY, _TIE_MARGIN = 0.4, 0.02
_MAX_TEXT_LENGTH, _MAX_SENTENCES = 1_000, 24


class ParaphraseIndex:
    """The first sentences of each fact in `index`, embedded on first use."""

    def __init__(self, embedder: Embedder, index: StatementIndex) -> None:
        self._embedder, self._index = embedder, index
        self._statements = [item for statements in index.by_fact for item in statements[:_MAX_SENTENCES]]

    def update_mentions(self, mentions: list[Mention]) -> None:
        """Match each unmatched claim to the nearest statements, if they are nearer than the question."""
        claims = [
            mention
            for mention in mentions
            if mention.step.is_claim and not mention.groups
            if mention.residual - self._index.subjects and not is_advice(mention.span.text)
        ]
        if not claims:
            return
        neutral, statements = np.split(self._reference_vectors, [1 + len(_NEUTRAL_SENTENCES)])
        vectors = self._embed_texts([claim.span.text for claim in claims])
        baseline, similarity = float((neutral[1:] @ statements.T).mean()), vectors @ statements.T
        cutoffs = np.maximum(
            similarity.max(axis=1) - _TIE_MARGIN * (1 - baseline),
            (vectors @ neutral.T).max(axis=1).clip(min=baseline + _MIN_SIMILARITY * (1 - baseline)),
        )
        for claim, mask in zip(claims, similarity > cutoffs[:, None], strict=True):
            claim.groups = [prefer_passing(set(compress(self._statements, mask)))]

    @cached_property
    def _reference_vectors(self) -> NDArray[np.float32]:
        question = self._index.question.strip() or _NEUTRAL_SENTENCES[0]
        return self._embed_texts([question, *_NEUTRAL_SENTENCES, *(item.text for item in self._statements)])

    def _embed_texts(self, texts: list[str]) -> NDArray[np.float32]:
        return embed_normalized(self._embedder, [text[:_MAX_TEXT_LENGTH] for text in texts])
