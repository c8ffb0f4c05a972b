import numpy as np
import pytest
from scipy import sparse

from perishable.graph.edges import RESTART_PROBABILITY, Edges, compute_pagerank
from perishable.graph.forecaster import Combiner
from perishable.graph.rules import AGES, count_rule_trials


@pytest.mark.parametrize("seed", range(5))
def test_pagerank_solves_its_linear_system(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((12, 12)) * (rng.random((12, 12)) < 0.3)
    seeds = rng.dirichlet(np.ones(12), 3)
    step = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    expected = RESTART_PROBABILITY * seeds @ np.linalg.inv(np.eye(12) - (1 - RESTART_PROBABILITY) * step)
    np.testing.assert_allclose(
        compute_pagerank(sparse.csr_array(weights), seeds, steps=50), expected, atol=1e-12
    )


@pytest.mark.parametrize("seed", range(5))
def test_rule_counts_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    triples, days = rng.integers(0, [5, 2, 5], (60, 3)), np.arange(60) % 6
    edges = Edges.from_triples(triples, days.astype(float), np.ones(60), entities=5, predicates=2)
    edge_set = {
        edge
        for (subject, predicate, value), day in zip(triples.tolist(), days.tolist(), strict=True)
        for edge in [(subject, 2 * predicate, value, day), (value, 2 * predicate + 1, subject, day)]
    }
    hits, trials = np.zeros((2, 4, 4))
    for source, head, day in {(source, head, day) for source, head, _, day in edge_set}:
        for body, target in {
            (body, target) for start, body, target, edge_day in edge_set if start == source and edge_day < day
        }:
            trials[body, head] += 1
            hits[body, head] += (source, head, target, day) in edge_set
    counts = count_rule_trials(edges, range(6))
    np.testing.assert_array_equal(counts.hits.toarray().reshape(4, len(AGES), 4).sum(axis=1), hits)
    np.testing.assert_array_equal(counts.trials.toarray().reshape(4, len(AGES), 4).sum(axis=1), trials)


def test_combiner_learns_a_nonlinear_ranking():
    features = np.random.default_rng(0).normal(size=(600, 8, 3)).astype(np.float32)
    target = abs(features[:, :, 0])
    combiner = Combiner.fit(features[:400], (target == target.max(axis=1, keepdims=True))[:400])
    probabilities = combiner.predict_probabilities(features[400:])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (probabilities.argmax(axis=1) == target[400:].argmax(axis=1)).mean() > 0.8
