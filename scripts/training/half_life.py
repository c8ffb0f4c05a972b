"""Fits the half-life model, and the classifier that recognizes English."""

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from perishable.embedders import MINILM
from perishable.text import half_life
from perishable.text.weights import EXAMPLE_SCALE
from training.linear import fit_logistic_regression, standardize
from training.stories import read_lines, read_stories, split_half_life

PERMANENT_DAYS = 50 * 365  # the lower bound of "never"
COMPONENT_COUNT = 128
FIRST_SYNTHETIC_ROW = 1950  # about where EverGreenQA's training file turns to generated questions
# Per source: the sampling step, then its weight in the models of whether a statement is permanent, whether
# the answer to a question is permanent, and how fast either changes.
SOURCES = pd.DataFrame.from_dict(
    {
        "note": (1, 1, 0, 1),
        "question": (1, 0.5, 0.15, 1),
        "story": (1, 0.5, 0, 0.5),
        "evergreen": (1, 0.2, 1, 0.1),
        "synthetic": (3, 0, 0.5, 0.1),
        "recency": (4, 0.05, 0.03, 0.15),
    },
    "index",
    columns=["step", "statement_weight", "question_weight", "rate_weight"],
)
# The decision threshold of each score. Ridge regression shrinks, so at 0.5 hours would be predicted as days.
THRESHOLDS = np.array([0.42, 0.33, *np.linspace(0.75, 0.3, len(half_life.BIN_EDGES))])


def read_examples(example_directory, question_directory):
    """Return a table of texts with the `low` and `high` bounds of their half-lives in days."""
    rows = []
    for story in read_stories(example_directory / "stories.txt"):
        low, high = _get_bounds(story["days"])
        rows += [(text, low, high, "story") for text in [story["first"], *story["="], *story["?"]]]
        # What follows a temporary state may be the usual state, which lasts longer.
        rows += [(text, low, max(high, 365) if low > 1 else high, "story") for text in story[">"]]
    for first, *others in read_lines(example_directory / "facts.txt") + read_lines(
        example_directory / "half_lives.txt"
    ):
        days, first = split_half_life(first)
        rows += [
            (text, *_get_bounds(days), "question" if text.endswith("?") else "note")
            for text in [first, *others]
        ]
    for row in pd.read_csv(question_directory / "evergreen-train.csv.gz").itertuples():
        bounds = (PERMANENT_DAYS, np.inf) if row.evergreen else (60, 3650)
        rows.append((row.question, *bounds, "evergreen" if row.Index < FIRST_SYNTHETIC_ROW else "synthetic"))
    for row in pd.read_csv(question_directory / "recency.csv.gz").itertuples():
        bounds = (PERMANENT_DAYS, np.inf) if np.isnan(row.days) else (row.days / 1.5, row.days * 3)
        rows.append((row.question.strip('"'), *bounds, "recency"))
    table = pd.DataFrame(rows, columns=["text", "low", "high", "source"]).join(SOURCES, on="source")
    return table[table.index % table.step == 0]


def fit_half_life_weights(example_directory, question_directory):
    """Return the arrays of half_life.npz, and print the leave-one-out AUC on EverGreenQA."""
    table = read_examples(example_directory, question_directory)
    states = MINILM.compute_outputs(list(table.text))
    standardized, unscale = standardize(states)
    components = PCA(COMPONENT_COUNT, svd_solver="covariance_eigh").fit(standardized).components_.T
    projection = unscale(components, np.zeros(COMPONENT_COUNT)).astype(np.float16)
    examples = np.round(half_life.project_states(states, projection) * EXAMPLE_SCALE).astype(np.int8)
    vectors = examples.astype(np.float32) / EXAMPLE_SCALE
    terms, idf = _build_term_matrix(table.text)

    is_permanent = np.isinf(table.high.to_numpy())
    permanence = np.where(is_permanent, 1, 0.6 * (table.low > 5000))[:, None]  # decades are nearly permanent
    low, high = np.log(table[["low", "high"]].to_numpy().clip(max=2 * PERMANENT_DAYS)).T[:, :, None]
    exceeds_edge = ((high + 0.5 - np.log(half_life.BIN_EDGES)) / (high - low + 1)).clip(0, 1)  # soft labels
    fits = (
        _fit_kernel_ridge(vectors, terms, permanence, table.statement_weight.to_numpy(), 0.5, ridge=0.2),
        _fit_kernel_ridge(vectors, terms, permanence, table.question_weight.to_numpy(), 1, ridge=0.3),
        _fit_kernel_ridge(
            vectors, terms, exceeds_edge, table.rate_weight.to_numpy() * ~is_permanent, 0.3, ridge=0.1
        ),
    )
    dual_coefficients, term_weights, means, left_out = map(np.hstack, zip(*fits, strict=True))
    is_natural = (table.source == "evergreen").to_numpy()
    auc = roc_auc_score(is_permanent[is_natural], left_out[is_natural, 1])
    print(f"Leave-one-out AUC on EverGreenQA: {auc:.3f}")
    return {
        "dual_coefficients": dual_coefficients.astype(np.float16),
        "term_weights": (term_weights * idf[:, None]).astype(np.float16),
        "offsets": (means - THRESHOLDS).astype(np.float16),
        "projection": projection,
        "examples": examples,
        "is_english": _fit_english_classifier(states, example_directory),
    }


def _get_bounds(days):
    return min(days / 1.3, PERMANENT_DAYS), days * 1.3


def _fit_english_classifier(english_states, example_directory):
    foreign_texts = [text for line in read_lines(example_directory / "foreign.txt") for text in line]
    states = np.vstack([english_states, MINILM.compute_outputs(foreign_texts)])
    is_english = np.arange(len(states)) < len(english_states)
    weights = fit_logistic_regression(states, is_english, 100, np.where(is_english, 1, 10))
    weights[-1] += 1.5  # notes that are mostly names and codes fall near the boundary
    return weights


def _fit_kernel_ridge(vectors, terms, targets, sample_weights, term_kernel_weight, ridge):
    """Return the dual coefficients, the term weights, the target mean and the leave-one-out predictions."""
    rows, mean = np.flatnonzero(sample_weights), np.average(targets, axis=0, weights=sample_weights)
    gram = half_life.compute_kernel(vectors[rows], vectors[rows])
    gram += term_kernel_weight * (terms[rows] @ terms[rows].T).toarray()
    gram[np.diag_indices(len(rows))] += ridge / sample_weights[rows]
    inverse = linalg.inv(gram, overwrite_a=True, assume_a="pos")
    coefficients, left_out = np.zeros(targets.shape), np.full(targets.shape, np.nan)
    coefficients[rows] = inverse @ (targets[rows] - mean).astype(np.float32)
    left_out[rows] = targets[rows] - coefficients[rows] / np.diag(inverse)[:, None]
    return coefficients, term_kernel_weight * (terms.T @ coefficients), mean, left_out


def _build_term_matrix(texts):
    """Return the sparse TF-IDF matrix of the hashed terms of `texts`, and each term's IDF."""
    buckets = list(map(half_life.hash_terms, texts))
    counts = np.array(list(map(len, buckets)))
    data = np.repeat(counts**-0.5, counts), np.concatenate(buckets), np.append(0, counts.cumsum())
    terms = sparse.csr_matrix(data, (len(texts), half_life.TERM_BUCKET_COUNT))
    idf = np.log(len(texts) / (1 + terms.getnnz(axis=0))) / 6
    return (terms @ sparse.diags(idf)).astype(np.float32).tocsr(), idf
