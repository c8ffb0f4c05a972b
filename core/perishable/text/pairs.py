"""The probability that a newer sentence replaces or repeats an older one.

Three models run in sequence: a linear filter on the cosine and shared words, a classifier with one hidden
layer on the pretrained models' outputs, and, if there is a question, a logistic regression for "does the
newer sentence answer it instead?".
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perishable.facts.arrays import Floats
from perishable.text.cache import BatchCache
from perishable.text.languages import LanguageModels, Pair
from perishable.text.questions import Question
from perishable.text.tokenization import STOP_WORDS, extract_stems, stem_word, tokenize
from perishable.text.weights import apply_linear_model

_NUMBER = re.compile(
    r"\d+(?:[.:]\d+)*|\b(?:once|twice|two|three|four|five|six|seven|eight|nine|ten|twelve)\b"
)
_IGNORED_WORDS = STOP_WORDS | {"ltd", "inc", "llc", "plc", "corp", "gmbh", "dr", "mr", "mrs", "ms"}
_CHANGE_MARKER = re.compile(
    r"\b(?:now|no longer|any ?more|instead|since|so far|up to|down to|these days|already|ha(?:s|ve) left"
    r"|switched|moved|changed|quit|replaced|renamed|raised|reduced|increased|became|taken over)\b"
)
_ADDITION_MARKER = re.compile(r"\b(?:also|too|as well|another|second|added|again)\b")


class Comparison(NamedTuple):
    """The probabilities that the newer text of a pair replaces the older one, and that it repeats it."""

    replaces: float = 0.0
    repeats: float = 0.0


class PairClassifier:
    """Compares sentences with the models and weights of one group of languages.

    Attributes:
        score_relatedness: Maps pairs to a score each, which is positive if the pair is worth comparing.
    """

    def __init__(self, models: LanguageModels, cache_size: int) -> None:
        self.models = models
        self.score_relatedness = BatchCache("filter", self._score_relatedness, cache_size)
        self._comparisons = BatchCache("classifier", self._compare, cache_size)

    def compare(self, pairs: Sequence[Pair], question: Question | None = None) -> list[Comparison]:
        """Return a `Comparison` per (older, newer) pair of sentences, as answers to `question` if given."""
        return self._comparisons([(pair, question) for pair in pairs])

    def compute_overlap_features(self, pairs: Sequence[Pair]) -> Floats:
        """Return per pair the cosine, and which names, numbers and other words each sentence lacks."""
        rows = [
            [
                *_measure_overlap(older, newer),
                *_measure_overlap(newer, older),
                _have_different_numbers(older, newer),
            ]
            for older, newer in pairs
        ]
        return np.column_stack([self.models.compute_cosines(pairs), rows])

    def compute_relation_features(self, pairs: Sequence[Pair]) -> Floats:
        """Return the inputs of the classifier, whose classes are unrelated, replaces and repeats."""
        return np.hstack([self.compute_overlap_features(pairs), self.models.encode_pairs(pairs)])

    def compute_question_features(self, question: Question, pairs: Sequence[Pair], logits: Floats) -> Floats:
        """Return the inputs of the question-conditioned model, given the classifier's `logits`."""
        relevance = self.models.score_relevance([(question.text, text) for pair in pairs for text in pair])
        older_relevance, newer_relevance = np.reshape(relevance, (-1, 2)).T
        gain = newer_relevance - older_relevance
        return np.column_stack(
            [
                logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2]),
                logits[:, 2] - np.logaddexp(logits[:, 0], logits[:, 1]),
                np.clip(gain, -10, 0),
                np.clip(gain, 0, 5),
                np.clip(newer_relevance, -10, 5),
                self.models.compute_cosines(pairs),
                [_measure_answers(question, *pair) for pair in pairs],
            ]
        )

    def _score_relatedness(self, pairs: list[Pair]) -> Floats:
        return apply_linear_model(f"{self.models.name}_filter", self.compute_overlap_features(pairs))

    def _compare(self, keys: list[tuple[Pair, Question | None]]) -> list[Comparison]:
        pairs, question = [pair for pair, _ in keys], keys[0][1]
        hidden = apply_linear_model(f"{self.models.name}_hidden", self.compute_relation_features(pairs))
        logits = apply_linear_model(f"{self.models.name}_relation", np.maximum(hidden, 0))
        _, replaces, repeats = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).T
        if question is not None:
            features = self.compute_question_features(question, pairs, logits)
            replaces = 1 / (1 + np.exp(-apply_linear_model(f"{self.models.name}_question", features)))
        # A change that is mistaken for a repetition would confirm the outdated value.
        repeats *= [not _have_different_numbers(*pair) for pair in pairs]
        is_identical = [older == newer for older, newer in pairs]
        replaces[is_identical], repeats[is_identical] = 0, 1
        return list(map(Comparison, replaces.tolist(), repeats.tolist(), strict=True))


def _measure_overlap(text: str, other: str) -> list[float]:
    """Return, per class of word in `text`, the fraction that `other` has, and whether it has any or all."""
    words, other_stems = _extract_words(text), set(extract_stems(other))
    names = [word for word in words if word[0].isupper()]
    numbers = [word for word in words if not word.isalpha()]
    common_words = [word for word in words if word.isalpha() and not word[0].isupper()]
    features = []
    for group in (words, names, names[1:], numbers, common_words, words[:1], words[:3], words[-1:]):
        shared_count = sum(_stem_token(word) in other_stems for word in group)
        features += [shared_count / max(len(group), 1), shared_count > 0, shared_count < len(group)]
    return features


def _measure_answers(question: Question, older: str, newer: str) -> list[float]:
    """Return the lexical features of two sentences as answers to `question`."""
    older_stems, newer_stems = (set(map(_stem_token, _extract_words(text))) for text in (older, newer))
    lost_stems = (question.stems & older_stems) - newer_stems
    # A name that only changes its ending, as in "Katherine" and "Kate", is not lost.
    newer_prefixes = {word[:3] for word in _extract_words(newer) if word[0].isupper()}
    identifiers = {
        _stem_token(word)
        for word in _extract_words(question.text)
        if word[0].isdigit() or (word[0].isupper() and word[:3] not in newer_prefixes)
    }
    numbers_differ = _have_different_numbers(older, newer)
    similarity = len(older_stems & newer_stems) / max(len(older_stems | newer_stems), 1)
    return [
        len(lost_stems) / max(len(question.stems), 1),
        bool(lost_stems & identifiers),
        similarity,
        similarity * bool(lost_stems),  # the same template with another subject
        numbers_differ,
        numbers_differ and question.asks_quantity,
        question.is_retrospective,
        question.is_past_tense,
        question.is_past_tense * similarity,  # a corrected record of a past event
        question.is_aggregate,
        bool(_CHANGE_MARKER.search(newer.lower())),
        bool(_ADDITION_MARKER.search(newer.lower())),
    ]


def _extract_words(text: str) -> list[str]:
    return [word for word in tokenize(text, casefold=False) if word.casefold() not in _IGNORED_WORDS]


def _stem_token(word: str) -> str:
    return stem_word(word.casefold())


def _have_different_numbers(older: str, newer: str) -> bool:
    """Return whether each sentence has a number that the other lacks."""
    older_numbers, newer_numbers = (
        set(_NUMBER.findall(text.lower().replace(",", ""))) for text in (older, newer)
    )
    return bool(older_numbers - newer_numbers and newer_numbers - older_numbers)
