"""A half-life from text alone: one kernel regression for whether a fact changes, and one for how fast."""

import re
import zlib
from itertools import pairwise

import numpy as np

from perishable.embedders.vectors import Vectors, normalize_vectors
from perishable.facts.arrays import Floats
from perishable.text.weights import load_weights

# Ordinal regression, in days. A text's first score is for "never changes". Each other score is for "the
# half-life exceeds this bin edge", and a positive one moves the estimate up to the next bin's value.
BIN_EDGES = (0.1, 0.5, 2, 8, 30, 150, 600, 1800, 6000)
LOG_BIN_VALUES = np.log([0.03, 0.2, 1, 4, 15, 70, 350, 1100, 3200, 11_000])
PERMANENT_DAYS = 200_000
SIGMOID_SLOPE = 20  # moves the estimate from the mean towards the median, which ignores a long tail
QUESTION_WEIGHT = 0.4
MAX_VOLATILE_DAYS = 8
KERNEL_CONCENTRATION = 3.0
TERM_BUCKET_COUNT = 16_384
NEAREST_EXAMPLE_COUNT = 16

type ExampleIds = tuple[int, ...]
"""The checksums of the training examples nearest to a text. Retrained weights have other checksums."""

# Words are also replaced by their class, so that "Mira moved in 2019" generalizes to "Jon resigned in 2021".
_WORD_CLASS = re.compile(
    r"(?P<YEAR>(?:1\d|20)\d\d)|(?P<NUMBER>\d.*)|(?P<NAME>[A-Z].*)"
    r"|(?P<PAST>.{3,}ed)|(?P<ONGOING>.{3,}ing)|(?P<SUPERLATIVE>.{3,}est)"
)


def score_text(text: str, states: Vectors) -> tuple[Vectors, ExampleIds]:
    """Return the ordinal scores of `text`, given its MiniLM `states`, and its nearest training examples."""
    weights, terms = load_weights(), hash_terms(text)
    examples = weights["examples"]
    similarities = compute_kernel(project_states(states, weights["projection"]), examples)
    scores = _multiply_matrices(similarities, weights["dual_coefficients"]) + weights["offsets"]
    scores += weights["term_weights"][terms].sum(axis=0) / len(terms) ** 0.5
    nearest = np.argpartition(-similarities, NEAREST_EXAMPLE_COUNT)[:NEAREST_EXAMPLE_COUNT]
    # The first column is "never changes" for a statement, and the second for a question.
    scores = np.delete(scores, 0 if text.endswith("?") else 1)
    return scores, tuple(zlib.crc32(examples[index].tobytes()) for index in nearest)


def compute_half_lives(scores: Vectors, question_scores: Vectors | None = None) -> Floats:
    """Return a half-life in days per row of `scores`, pooled with the scores of the question they answer."""
    pooled = scores
    if question_scores is not None:
        pooled = scores + QUESTION_WEIGHT * (question_scores - scores)
        # "How deep is it?" may ask for a constant, but that does not make today's snow depth permanent.
        is_volatile = compute_half_lives(scores) < MAX_VOLATILE_DAYS
        pooled[is_volatile, 0] = scores[is_volatile, 0]
    probabilities = (1 + np.tanh(SIGMOID_SLOPE / 2 * pooled.astype(np.float64))) / 2
    log_days = LOG_BIN_VALUES[0] + probabilities[:, 1:] @ np.diff(LOG_BIN_VALUES)
    return np.asarray(np.exp(log_days + probabilities[:, 0] * (np.log(PERMANENT_DAYS) - log_days)))


def project_states(states: Vectors, projection: Vectors) -> Vectors:
    """Return the unit vectors of `states` under the affine map `projection`."""
    return normalize_vectors(_multiply_matrices(states, projection[:-1]) + projection[-1])


def compute_kernel(vectors: Vectors, examples: Vectors) -> Vectors:
    """Return `exp(KERNEL_CONCENTRATION * (cosine - 1))` between unit `vectors` and each of `examples`."""
    return np.asarray(
        np.exp(KERNEL_CONCENTRATION * (_multiply_matrices(vectors, examples.T) - 1)), np.float32
    )


def hash_terms(text: str) -> list[int]:
    """Return the hash buckets of the unigrams and bigrams of the words of `text` and of their classes."""
    tokens = re.findall(r"\w+", text)
    words = [token.lower() for token in tokens]
    classes = ["^", *map(_get_word_class, words[:1] + tokens[1:]), "$"]  # an initial capital marks no name
    bigrams = map(" ".join, [*pairwise(words), *pairwise(classes)])
    return sorted({zlib.crc32(term.encode()) % TERM_BUCKET_COUNT for term in [*words, *classes, *bigrams]})


def _get_word_class(word: str) -> str:
    match = _WORD_CLASS.fullmatch(word)
    return str(match.lastgroup) if match else word.lower()


def _multiply_matrices(left: Vectors, right: Vectors) -> Vectors:
    """Return `left @ right` without BLAS, whose threads spin-wait and halve the speed of ONNX Runtime."""
    return np.asarray(np.einsum("...i,ij->...j", left, right))
