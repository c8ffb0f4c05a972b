"""The pretrained models for English and for other languages, behind one cached interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from perishable.embedders.pretrained import EMBEDDING_SIZE, PretrainedModel
from perishable.embedders.vectors import Vectors, normalize_vectors
from perishable.facts.arrays import Floats
from perishable.text.cache import BatchCache
from perishable.text.half_life import ExampleIds, score_text
from perishable.text.tokenization import tokenize
from perishable.text.weights import apply_linear_model

type Pair = tuple[str, str]
type Reranker = Callable[[list[Pair]], Any]
"""Maps (question, passage) pairs to one logit or probability each, as `CrossEncoder.predict` does."""

RERANKER = PretrainedModel(
    "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a", is_cross_encoder=True
)
NLI_MODEL = PretrainedModel(
    "cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24", (8, 10), True
)
NLI_LABEL_COUNT = 3
MULTILINGUAL_ENCODER = PretrainedModel(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    layers=(12,),
)

_LOGITS_PER_COSINE, _ZERO_LOGIT_COSINE = 20, 0.5  # maps a cosine to the range of the reranker's logits
_ENGLISH_WORDS = frozenset(
    "the and with that this what which when where who how you are from have does did not my it".split()  # noqa: SIM905
)


class Encoding(NamedTuple):
    """A text's unit embedding and the outputs of the half-life model."""

    vector: Vectors
    half_life_scores: Vectors
    example_ids: ExampleIds = ()
    is_english: bool = False


class LanguageModels(ABC):
    """The models for one group of languages. `name` is the prefix of the weights trained on their outputs.

    Attributes:
        encode: Maps texts to an `Encoding` each.
        score_relevance: Maps (question, text) pairs to a relevance logit each.
    """

    name: str

    def __init__(self, encoder: PretrainedModel, reranker: Reranker, cache_size: int) -> None:
        self._encoder = encoder
        self.encode = BatchCache("encoder", self._encode, cache_size)
        self.score_relevance = BatchCache[Pair, float](
            "reranker", lambda pairs: np.ravel(reranker(pairs)).tolist(), cache_size
        )

    def compute_cosines(self, pairs: Sequence[Pair]) -> Floats:
        """Return the cosine similarity of the two texts of each pair."""
        vectors = np.array([item.vector for item in self.encode(list(chain(*pairs)))])
        return np.asarray(np.vecdot(vectors[::2], vectors[1::2]), np.float64)

    def encode_pairs(self, pairs: Sequence[Pair]) -> Vectors:
        """Return per (older, newer) pair a summary of both half-lives, then the dense features."""
        vectors, scores, *_ = zip(*self.encode(list(chain(*pairs))), strict=True)
        older, newer = np.array(vectors[::2]), np.array(vectors[1::2])
        half_lives = np.reshape([(row[0], row[1:].mean()) for row in scores], (len(pairs), -1))
        return np.hstack([half_lives, newer - older, newer + older])

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[Encoding]: ...


class EnglishModels(LanguageModels):
    """MiniLM, a relevance cross-encoder and a natural language inference (NLI) cross-encoder."""

    name = "english"

    def __init__(
        self, encoder: PretrainedModel, reranker: Reranker, nli_model: PretrainedModel, cache_size: int
    ) -> None:
        super().__init__(encoder, reranker, cache_size)
        self._run_nli = BatchCache("NLI model", nli_model.compute_outputs, cache_size)

    def is_english(self, text: str) -> bool:
        """Return whether `text` is English, or has no words of any language."""
        return len(_ENGLISH_WORDS.intersection(tokenize(text))) >= 2 or self.encode([text])[0].is_english

    def encode_pairs(self, pairs: Sequence[Pair]) -> Vectors:
        outputs = np.array(
            self._run_nli([(_add_full_stop(newer), _add_full_stop(older)) for older, newer in pairs])
        )
        return np.hstack(
            [outputs[:, :NLI_LABEL_COUNT], super().encode_pairs(pairs), outputs[:, NLI_LABEL_COUNT:]]
        )

    def _encode(self, texts: list[str]) -> list[Encoding]:
        return [
            Encoding(
                normalize_vectors(states[:EMBEDDING_SIZE]),
                *score_text(text, states),
                is_english=bool(apply_linear_model("is_english", states) > 0)
                or not any(map(str.isalpha, text)),
            )
            for text, states in zip(texts, self._encoder.compute_outputs(texts), strict=True)
        ]


class MultilingualModels(LanguageModels):
    """One encoder whose embeddings are aligned across 50 languages, so weights fitted on English transfer."""

    name = "multilingual"

    def __init__(self, encoder: PretrainedModel, reranker: Reranker | None, cache_size: int) -> None:
        super().__init__(encoder, reranker or self._score_by_cosine, cache_size)

    def _score_by_cosine(self, pairs: list[Pair]) -> Floats:
        return _LOGITS_PER_COSINE * (self.compute_cosines(pairs) - _ZERO_LOGIT_COSINE)

    def _encode(self, texts: list[str]) -> list[Encoding]:
        vectors = normalize_vectors(self._encoder.compute_outputs(texts))
        scores = apply_linear_model("multilingual_half_life", vectors).astype(np.float32)
        return list(map(Encoding, vectors, scores, strict=True))


def _add_full_stop(sentence: str) -> str:
    """Return `sentence` with a full stop, whose absence changes the NLI model's output."""
    return sentence + "." * sentence[-1].isalnum()


def to_logits(scores: ArrayLike) -> Floats:
    """Return a user's relevance `scores` as logits. Scores that all lie in [0, 1] are probabilities."""
    array = np.asarray(scores, np.float64)
    return np.log((array + 1e-9) / (1 + 1e-9 - array)) if np.all((array >= 0) & (array <= 1)) else array
