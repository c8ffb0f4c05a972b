"""Link forecasting: rule mining, PageRank and a listwise ranker over its candidates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import grad
from autograd.misc.optimizers import adam
from autograd.scipy.special import logsumexp
from scipy.special import softmax

from perishable.facts.arrays import Array, Bools, Floats, Ints
from perishable.graph.edges import Edges, LinkHistory
from perishable.graph.features import CandidateSet, Snapshot
from perishable.graph.rules import Rules, count_rule_trials, mine_rules

_LAYER_WIDTHS = (64, 32, 1)
_EPOCH_COUNT, _BATCH_SIZE, _MIN_STEP_COUNT = 5, 64, 200
_LEARNING_RATES = (0.003, 0.001, 0.0002)  # each for an equal fraction of the steps

TRAINING_FRACTION = 0.4  # of the rounds, counted from the last
MIN_EXAMPLE_COUNT, MAX_EXAMPLE_COUNT = 50, 60_000
_MAX_BATCH_CELLS = 4_000_000  # queries times entities per batch, which bounds the memory


@dataclass(frozen=True)
class Combiner:
    """A listwise ranker: a multilayer perceptron with a softmax over each query's candidates.

    Attributes:
        mean, scale: Standardize the features, which are indexed by query, candidate and feature.
        parameters: The weight matrix of each layer, followed by the bias vector of each layer.
    """

    mean: Array
    scale: Array
    parameters: list[Array]

    @staticmethod
    def fit(features: Array, labels: Bools) -> Combiner:
        """Minimize the cross-entropy of the candidates that `labels` marks. The fit is deterministic."""
        rng = np.random.default_rng(0)
        sample = features[:: len(features) // 2_000 + 1].astype(np.float32)
        mean, scale = sample.mean(axis=(0, 1)), sample.std(axis=(0, 1)) + 0.1
        shapes = pairwise((features.shape[2], *_LAYER_WIDTHS))
        weights = [rng.normal(0, shape[0] ** -0.5, shape) for shape in shapes]
        parameters = [*weights, *map(np.zeros, _LAYER_WIDTHS)]
        step_count = max(_EPOCH_COUNT * len(features) // _BATCH_SIZE, _MIN_STEP_COUNT) // len(_LEARNING_RATES)

        def compute_loss(parameters: list[Array], _step: int) -> Any:
            batch = rng.integers(len(features), size=_BATCH_SIZE)
            logits = _compute_logits(parameters, (features[batch] - mean) / scale)
            return anp.sum((logsumexp(logits, axis=1, keepdims=True) - logits) * labels[batch])

        for learning_rate in _LEARNING_RATES:
            parameters = adam(grad(compute_loss), parameters, num_iters=step_count, step_size=learning_rate)
        return Combiner(mean, scale, [array.astype(np.float32) for array in parameters])

    def predict_probabilities(self, features: Array) -> Array:
        """Return the probability of each candidate, by query."""
        logits = _compute_logits(self.parameters, (features - self.mean) / self.scale)
        return softmax(logits.astype(float), axis=1)


def _compute_logits(parameters: Sequence[Array], features: Array) -> Array:
    activations, layer_count = features.reshape(-1, features.shape[2]), len(_LAYER_WIDTHS)
    parameters = [array.astype(np.float32) for array in parameters]
    for layer in range(layer_count):
        activations = anp.dot(activations, parameters[layer]) + parameters[layer_count + layer]
        if layer < layer_count - 1:
            activations = activations * (activations > 0)
    return activations.reshape(features.shape[:2])


@dataclass(frozen=True)
class Forecaster:
    """The fitted model. `tick` is that of the training edges; without a `combiner`, PageRank decides."""

    rules: Rules
    tick: float
    min_weight: float
    combiner: Combiner | None

    @staticmethod
    def fit(edges: Edges, min_weight: float, combine: bool) -> Forecaster:
        rounds = range(1, len(edges.rounds))
        split = round(len(rounds) * (1 - TRAINING_FRACTION))
        early, late = count_rule_trials(edges, rounds[:split]), count_rule_trials(edges, rounds[split:])
        combiner = None
        if combine:
            # Rules mined on the training rounds themselves would leak their labels.
            examples = list(_generate_examples(edges, rounds[split:], mine_rules(early), min_weight))
            if sum(len(labels) for _, labels in examples) >= MIN_EXAMPLE_COUNT:
                combiner = Combiner.fit(*map(np.concatenate, zip(*examples, strict=True)))
        return Forecaster(mine_rules(early + late), edges.tick, min_weight, combiner)

    def to_arrays(self) -> dict[str, Array]:
        arrays = asdict(self.rules) | {"numbers": np.array([self.tick, self.min_weight])}
        layers = [self.combiner.mean, self.combiner.scale, *self.combiner.parameters] if self.combiner else []
        return arrays | {f"combiner {index}": array for index, array in enumerate(layers)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> Forecaster:
        rules = Rules(*(arrays[field.name] for field in fields(Rules)))
        tick, min_weight = arrays["numbers"].tolist()
        layers = [arrays[key] for key in sorted(arrays) if key.startswith("combiner")]
        combiner = Combiner(layers[0], layers[1], layers[2:]) if layers else None
        return Forecaster(rules, tick, min_weight, combiner)

    def predict_scores(self, edges: Edges, heads: Ints, relations: Ints, at: float) -> Floats:
        """Return a score for each query and entity, from the edges before `at`."""
        snapshot = Snapshot(LinkHistory(edges, at, self.tick), self.rules, self.min_weight)
        scores = np.empty((len(heads), edges.entities))
        for rows in _split_batches(len(heads), edges.entities):
            candidate_set = CandidateSet(snapshot, heads[rows], relations[rows])
            scores[rows] = candidate_set.prior_scores
            if self.combiner:
                probabilities = self.combiner.predict_probabilities(candidate_set.compute_features())
                # Other entities keep their order below the last candidate: no prior score is above 2.
                scores[rows] *= probabilities.min(axis=1, keepdims=True) / 2
                np.put_along_axis(scores[rows], candidate_set.candidates, probabilities, axis=1)
        return scores


def _generate_examples(
    edges: Edges, rounds: range, rules: Rules, min_weight: float
) -> Iterator[tuple[Array, Bools]]:
    """Yield the candidate features of each round's queries as of its start, with the true labels."""
    rng = np.random.default_rng(0)
    for index in rounds:
        round_edges = edges.get_round_edges(index)
        snapshot = Snapshot(LinkHistory(edges, edges.rounds[index], edges.tick), rules, min_weight)
        keys = edges.head[round_edges] * edges.relations + edges.relation[round_edges]
        true_keys = keys * edges.entities + edges.tail[round_edges]
        query_keys = rng.permutation(np.unique(keys))[: MAX_EXAMPLE_COUNT // len(rounds)]
        for rows in _split_batches(len(query_keys), edges.entities):
            candidate_set = CandidateSet(snapshot, *np.divmod(query_keys[rows], edges.relations))
            labels = np.isin(query_keys[rows, None] * edges.entities + candidate_set.candidates, true_keys)
            # An entity without earlier events is in the graph only because of later ones: a label leak.
            labels &= snapshot.in_activity[candidate_set.candidates, -1] > 0
            has_answer = labels.any(axis=1)
            yield candidate_set.compute_features()[has_answer].astype(np.float16), labels[has_answer]


def _split_batches(queries: int, entities: int) -> list[slice]:
    size = min(max(_MAX_BATCH_CELLS // entities, 1), 1_000)
    return [slice(start, start + size) for start in range(0, queries, size)]
