"""The MAP solver of every fit: a likelihood over sums of effects, each shrunk towards its parent in a tree.

    objective = likelihood(design @ effects) + sum(((effect - parent effect) / level sd) ** 2) / 2

L-BFGS optimizes the effects. MacKay's evidence update re-estimates each level's sd between rounds.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, sparse

from perishable.facts.arrays import Floats, Ints

type Likelihood = Callable[[Floats], tuple[float, Floats, Callable[[], Floats]]]
"""Maps predictors (one row each, one column per case) to `(loss, gradient, compute_curvature)`."""

ROUNDS = (8, 10, 10, 20)  # the maximum L-BFGS iterations of each round
SD_PRIOR_WEIGHT = 2.0  # the weight of a level's prior sd, in well-determined effects


class Level(NamedTuple):
    """One level of a tree: node keys, parent indices, and the prior sd of a node around its parent."""

    keys: Ints
    parents: Ints
    sd: float


@dataclass(frozen=True)
class Tree:
    """Nested groups of cases. `leaf` is each case's node index in the last level."""

    leaf: Ints
    levels: tuple[Level, ...] = ()

    @staticmethod
    def create_root(case_count: int) -> Tree:
        return Tree(np.zeros(case_count, np.int64))

    def add_level(self, keys: Ints, sd: float) -> Tree:
        """Return the tree with one new node per distinct key. Cases that share a key must share a leaf."""
        leaf, node_keys = pd.factorize(keys)
        parents = np.zeros(len(node_keys), np.int64)
        parents[leaf] = self.leaf
        return Tree(leaf, (*self.levels, Level(np.asarray(node_keys), parents, sd)))


@dataclass(frozen=True)
class Term:
    """A tree of effects on one predictor: intercepts, or the slopes of `column`.

    Attributes:
        mean: The prior mean of the top level.
        priors: By depth, an additional prior `(mean, precision)` for each node.
    """

    tree: Tree
    predictor: int = 0
    column: Floats | None = None
    mean: float = 0.0
    priors: Mapping[int, tuple[Floats, Floats]] = field(default_factory=dict)


class Estimate(NamedTuple):
    """One level's effects, which include their ancestors', with their variances and the estimated sd.

    `pooling` is the fraction of each effect that its parent determines, as opposed to its own cases.
    """

    effects: Floats
    variances: Floats
    sd: float
    pooling: Floats


class Solution(NamedTuple):
    terms: dict[str, list[Estimate]]
    predictors: Floats


class Problem:
    """The terms as flat arrays with one entry per node, and sparse matrices over the nodes.

    Attributes:
        design: Maps the effects to the predictors of all cases.
        parents: Maps the effects to those of their parents, or to 0 at the top of a tree.
        ancestors: Sums a value over each node and its ancestors.
        cases, children, descendants: The transposes of those three.
        level: The index in `prior_sd` of each node's level.
        nodes: By term, the nodes of each level.
    """

    def __init__(self, terms: Mapping[str, Term], likelihood: Likelihood, offsets: Floats) -> None:
        self.likelihood, self.offsets = likelihood, offsets
        levels = [level for term in terms.values() for level in term.tree.levels]
        self.level = np.arange(len(levels)).repeat([len(level.keys) for level in levels])
        self.prior_sd, self.size = np.array([level.sd for level in levels]), len(self.level)
        self.depth = max(len(term.tree.levels) for term in terms.values())
        self.top_mean, self.prior_mean, self.prior_precision = np.zeros((3, self.size))
        self.nodes: dict[str, list[slice]] = {name: [] for name in terms}
        parent, nodes = np.full(self.size, self.size), slice(0, 0)
        for name, term in terms.items():
            for depth, level in enumerate(term.tree.levels):
                upper_nodes, nodes = nodes, slice(nodes.stop, nodes.stop + len(level.keys))
                self.nodes[name].append(nodes)
                self.prior_mean[nodes], self.prior_precision[nodes] = term.priors.get(depth, (0, 0))
                if depth:
                    parent[nodes] = upper_nodes.start + level.parents
            self.top_mean[self.nodes[name][0]] = term.mean
        self.parents = sparse.eye_array(self.size + 1, self.size, format="csr")[parent]
        self.ancestors = identity = sparse.eye_array(self.size, format="csr")
        for _ in range(self.depth - 1):
            self.ancestors = identity + self.parents @ self.ancestors
        blocks = [self._build_design(terms, predictor) for predictor in range(len(offsets))]
        self.design = sparse.vstack(blocks, format="csr")
        self.cases, self.children, self.descendants = self.design.T, self.parents.T, self.ancestors.T

    def _build_design(self, terms: Mapping[str, Term], predictor: int) -> sparse.csr_array:
        names = [name for name, term in terms.items() if term.predictor == predictor]
        shape = (len(names), case_count := self.offsets.shape[1])
        nodes, values = np.empty(shape, np.int32), np.empty(shape)
        for index, name in enumerate(names):
            nodes[index] = self.nodes[name][-1].start + terms[name].tree.leaf
            values[index] = 1.0 if terms[name].column is None else terms[name].column
        row_starts = np.arange(case_count + 1, dtype=np.int32) * len(names)
        return sparse.csr_array((values.T.ravel(), nodes.T.ravel(), row_starts), (case_count, self.size))

    def compute_predictors(self, effects: Floats) -> Floats:
        return np.asarray(self.offsets + (self.design @ effects).reshape(self.offsets.shape))

    def compute_deviations(self, effects: Floats) -> Floats:
        """Return each effect minus its parent's."""
        return np.asarray(effects - self.parents @ effects - self.top_mean)

    def evaluate_objective(self, effects: Floats, sd: Floats) -> tuple[float, Floats]:
        """Return the negative log posterior and its gradient, given each level's `sd`."""
        loss, case_gradient, _ = self.likelihood(self.compute_predictors(effects))
        deviations, residuals = self.compute_deviations(effects), effects - self.prior_mean
        tree_gradient, prior_gradient = deviations / sd[self.level] ** 2, residuals * self.prior_precision
        gradient = self.cases @ case_gradient.ravel() + tree_gradient - self.children @ tree_gradient
        penalty = float(tree_gradient @ deviations + prior_gradient @ residuals) / 2
        return loss + penalty, gradient + prior_gradient


class _TreePosterior:
    """The Gaussian posterior of each tree given the others: effect = pooling * parent + scale * normal.

    The objective is nearly isotropic in these standard normals, which preconditions L-BFGS.
    """

    def __init__(self, problem: Problem, information: Floats, sd: Floats) -> None:
        self.problem, self.sd = problem, sd
        precision = sd[problem.level] ** -2.0
        total = information = information + problem.prior_precision
        for _ in range(problem.depth - 1):  # each pass carries the children's information one level up
            total = information + problem.children @ (total * precision / (total + precision))
        self.pooling, self.scale = precision / (precision + total), (precision + total) ** -0.5
        # A normal reaches a descendant through the pooling of the nodes between them: a ratio of products.
        self._product = np.exp(problem.ancestors @ np.log(self.pooling))
        self._loading = self.scale / self._product
        self.variances = self._product**2 * (problem.ancestors @ self._loading**2)

    def optimize_effects(self, start: Floats, max_iterations: int) -> Floats:
        def to_effects(normals: Floats) -> Floats:
            return np.asarray(start + self._product * (self.problem.ancestors @ (self._loading * normals)))

        def evaluate_objective(normals: Floats) -> tuple[float, Floats]:
            loss, gradient = self.problem.evaluate_objective(to_effects(normals), self.sd)
            return loss, self._loading * (self.problem.descendants @ (self._product * gradient))

        options: Any = {"maxiter": max_iterations, "gtol": 0.01, "ftol": 1e-9}
        result = optimize.minimize(
            evaluate_objective, 0 * start, method="L-BFGS-B", jac=True, options=options
        )
        return to_effects(result.x)

    def estimate_sd(self, effects: Floats) -> Floats:
        """Return each level's sd: its sum of squared deviations over its effective number of parameters."""
        problem, level = self.problem, self.problem.level
        deviation_variances = self.scale**2 + (1 - self.pooling) ** 2 * (problem.parents @ self.variances)
        effective_counts = np.bincount(level, 1 - deviation_variances / self.sd[level] ** 2, len(self.sd))
        squares = np.bincount(level, problem.compute_deviations(effects) ** 2, len(self.sd))
        variances = (squares + SD_PRIOR_WEIGHT * problem.prior_sd**2) / (effective_counts + SD_PRIOR_WEIGHT)
        return np.where(np.bincount(level, minlength=len(self.sd)) > 1, np.sqrt(variances), problem.prior_sd)


def solve(
    terms: Mapping[str, Term], likelihood: Likelihood, offsets: Floats, rounds: tuple[int, ...] = ROUNDS
) -> Solution:
    """Return the MAP effects. `offsets` has one row per predictor and one column per case."""
    problem = Problem(terms, likelihood, offsets)
    squared_design = problem.cases.power(2)

    def compute_information(effects: Floats) -> Floats:
        return np.asarray(squared_design @ likelihood(problem.compute_predictors(effects))[2]().ravel())

    effects = problem.ancestors @ problem.top_mean
    posterior = _TreePosterior(problem, information := compute_information(effects), problem.prior_sd)
    for round_index, max_iterations in enumerate(rounds):
        if round_index:
            posterior = _TreePosterior(problem, information, posterior.estimate_sd(effects))
        effects = posterior.optimize_effects(effects, max_iterations)
        posterior = _TreePosterior(problem, information := compute_information(effects), posterior.sd)
    variances, sds, pooling = posterior.variances, iter(posterior.sd.tolist()), posterior.pooling
    estimates = {
        name: [Estimate(effects[nodes], variances[nodes], next(sds), pooling[nodes]) for nodes in levels]
        for name, levels in problem.nodes.items()
    }
    return Solution(estimates, problem.compute_predictors(effects))
