"""Rules of the form "after A did `body` to B, A does `head` to B", and the decay rate of each relation.

A *trial* of a rule is a time at which A did `head` to someone while it had a `body` link to B. It is a
*hit* if that someone was B. The probability of a hit is modelled as confidence * exp(-rate[body] * age),
with the age counted from one tick after the link's last event.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from perishable.facts.arrays import Floats, Ints, find_key_indices
from perishable.graph.edges import Edges, LinkHistory

MIN_SUPPORT = 3
AGES = np.sqrt(2) ** np.arange(18)  # in ticks; an age counts as the nearest of these
RATES = np.r_[0.0, np.geomspace(1e-3, 2, 34)]  # per tick
PRIOR_TRIALS = 10.0  # pseudo-count that shrinks a confidence towards the baseline
PRIOR_HITS = 2.0  # pseudo-count that shrinks a relation's factor towards 1
PRIOR_RATE_HITS = 10.0  # pseudo-count that shrinks a relation's rate towards the pooled rate
_PASS_COUNT, _MIN_LIFT = 4, 2


@dataclass(frozen=True)
class RuleCounts:
    """Counts with a row for each body and age, and a column for each head."""

    hits: sparse.csr_array
    trials: sparse.csr_array

    def __add__(self, other: RuleCounts) -> RuleCounts:
        return RuleCounts(self.hits + other.hits, self.trials + other.trials)


def count_rule_trials(edges: Edges, rounds: Iterable[int]) -> RuleCounts:
    """Return the hits and trials of all rules, replaying each of `rounds` against earlier events."""
    # Apriori: a rule cannot have more hits than its head has events, so rare heads are never counted.
    frequent = np.bincount(edges.relation, minlength=edges.relations) >= MIN_SUPPORT
    shape = (edges.relations * len(AGES), edges.relations)
    total = RuleCounts(sparse.csr_array(shape), sparse.csr_array(shape))
    for index in rounds:
        past, round_edges = LinkHistory(edges, edges.rounds[index], edges.tick), edges.get_round_edges(index)
        round_edges = round_edges[frequent[edges.relation[round_edges]]]
        links, _ = past.find_outgoing(np.unique(edges.head[round_edges]))
        age = np.sqrt(AGES[1:] * AGES[:-1]).searchsorted(past.age[links])
        bodies, heads = past.relation[links] * len(AGES) + age, edges.relation[round_edges]
        counts = []
        for join_key in (edges.pair, edges.head):  # a hit shares both ends, a trial only the first
            size = int(join_key[-1]) + 1
            body_matrix = _make_indicator_matrix(bodies, join_key[past.last[links]], (shape[0], size))
            head_matrix = _make_indicator_matrix(join_key[round_edges], heads, (size, shape[1]))
            counts.append(body_matrix @ head_matrix.sign())
        total += RuleCounts(*counts)
    return total


@dataclass(frozen=True)
class Rules:
    """The rules that shorten the description length, sorted by body and head. Field names are saved keys.

    Attributes:
        bits: The reduction in the code length of each rule's trials, minus the rule's own code length.
        rates: The decay rate of each relation per tick. The last entry is for unseen relations.
        as_body, as_head: Factors by relation, likewise. Their product is the confidence without a rule.
    """

    body: Ints
    head: Ints
    confidence: Floats
    support: Ints
    bits: Floats
    rates: Floats
    as_body: Floats
    as_head: Floats

    def get_rates(self, relations: Ints) -> Floats:
        return self.rates.take(relations, mode="clip")

    def get_confidences(self, relations: int, heads: Ints) -> Floats:
        """Return a confidence for each of the sorted, distinct `heads` (row) and each body (column)."""
        as_body = self.as_body.take(np.arange(relations), mode="clip")
        confidences = np.minimum(np.outer(self.as_head.take(heads, mode="clip"), as_body), 1)
        indices, mask = find_key_indices(heads, self.head)
        confidences[indices[mask], self.body[mask]] = self.confidence[mask]
        return confidences

    def get_max_confidences(self, relations: Ints) -> Floats:
        """Return the highest confidence of any rule that has each relation as its body."""
        confidences = np.minimum(self.as_body * self.as_head[-1], 1)
        np.maximum.at(confidences, self.body, self.confidence)
        return np.asarray(confidences.take(relations, mode="clip"))


def mine_rules(counts: RuleCounts) -> Rules:
    """Return the frequent rules that the minimum description length criterion keeps."""
    relations = counts.hits.shape[1]
    entries = counts.trials.tocoo()
    body, age = np.divmod(entries.row.astype(np.int64), len(AGES))
    keys, rule = np.unique(body * relations + entries.col, return_inverse=True)
    hits, trials = np.zeros((2, len(keys), len(AGES)))
    trials[rule, age] = entries.data
    if entries.nnz:
        hits[rule, age] = counts.hits[entries.row, entries.col]
    body, head = np.divmod(keys, relations)
    support = hits.sum(axis=1).astype(np.int64)
    frequent = support >= MIN_SUPPORT
    rates = _fit_rates(body[frequent], hits[frequent], trials[frequent], relations)

    # Least squares: each trial is weighted by the decay of its link.
    decay = np.exp(-rates[body, None] * (AGES - 1))
    weighted_hits, exposure = (hits * decay).sum(axis=1), (trials * decay**2).sum(axis=1)
    # Exclude the high-lift rules first: among few relations, the factors would otherwise absorb them.
    kept = frequent & (weighted_hits * exposure.sum() > _MIN_LIFT * exposure * weighted_hits.sum())
    for _ in range(_PASS_COUNT):
        # The baseline is fitted on the pairs without a rule, so it alternates with the selection.
        as_body, as_head = _fit_factors(body, head, weighted_hits * ~kept, exposure * ~kept, relations)
        baseline = np.minimum(as_body[body] * as_head[head], 1)
        confidence = np.minimum((weighted_hits + PRIOR_TRIALS * baseline) / (exposure + PRIOR_TRIALS), 1)
        # Two-part code: the hits as Poisson counts, plus naming the rule and stating its confidence.
        log_ratio = weighted_hits * np.log(confidence / baseline) - (confidence - baseline) * exposure
        bits = log_ratio / np.log(2) - 2 * np.log2(relations) - np.log2(1 + weighted_hits) / 2
        kept = frequent & (confidence > baseline) & (bits > 0)
    return Rules(body[kept], head[kept], confidence[kept], support[kept], bits[kept], rates, as_body, as_head)


def _fit_rates(body: Ints, hits: Floats, trials: Floats, relations: int) -> Floats:
    """Return the least-squares decay rate of each body, profiling out the confidences of its rules.

    Under a likelihood, a few late random hits would outweigh a rule with fast decay and high confidence.
    """
    decay = np.exp(-np.outer(AGES - 1, RATES))
    variance = hits.sum(axis=1, keepdims=True) / trials.sum(axis=1, keepdims=True)
    explained = (hits @ decay) ** 2 / (trials @ decay**2 + 1e-300) / variance
    by_body = np.zeros((relations + 1, len(RATES)))
    np.add.at(by_body, body, explained)
    prior = by_body.sum(axis=0) * PRIOR_RATE_HITS / max(hits.sum(), 1)
    # Rounded, so that where the trials cannot tell rates apart the slowest wins, not the rounding error.
    rates: Floats = RATES[(by_body + prior).round(6).argmax(axis=1)]
    return rates


def _fit_factors(
    body: Ints, head: Ints, hits: Floats, exposure: Floats, relations: int
) -> tuple[Floats, Floats]:
    """Return a factor for each body and each head, whose product approximates the hit rate."""

    def compute_lift(groups: Ints, expected: Floats) -> Floats:
        observed_hits = np.bincount(groups, hits, relations + 1) + PRIOR_HITS
        return observed_hits / (np.bincount(groups, expected, relations + 1) + PRIOR_HITS)

    overall = (hits.sum() + 1) / (exposure.sum() + 2)
    as_head = overall * compute_lift(head, overall * exposure)
    return compute_lift(body, as_head[head] * exposure), as_head


def _make_indicator_matrix(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
