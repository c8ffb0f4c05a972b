"""Events as indexed edges, the links that were known at one time, and personalized PageRank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from perishable.facts.arrays import Array, Bools, Floats, Ints, concatenate_ranges, mark_run_starts
from perishable.facts.timestamps import DAY

MAX_ROUNDS = 400

RESTART_PROBABILITY = 0.5


@dataclass(frozen=True)
class Edges:
    """Each event in both directions, sorted by head, tail, relation and time.

    Predicate `p` is relation `2p` from subject to value and `2p + 1` in the inverse direction. A *link* is
    the set of edges that differ only in time.

    Attributes:
        entities, relations: The number of entities and of relations.
        event: The row of each edge's event.
    """

    entities: int
    relations: int
    head: Ints
    tail: Ints
    relation: Ints
    time: Floats
    reliability: Floats
    event: Ints

    @staticmethod
    def from_triples(
        triples: Ints, time: Floats, reliability: Floats, entities: int, predicates: int
    ) -> Edges:
        """Build the edges of (subject, predicate, value) rows. Of duplicates, the most reliable is kept."""
        subject, predicate, value = triples.T
        head, tail = np.r_[subject, value], np.r_[value, subject]
        relation, event = np.r_[2 * predicate, 2 * predicate + 1], np.tile(np.arange(len(time)), 2)
        keys = (time[event], relation, head * entities + tail)
        order = np.lexsort((-reliability[event], *keys))
        order = order[np.any([mark_run_starts(key[order]) for key in keys], axis=0)]
        event = event[order]
        columns = head[order], tail[order], relation[order]
        return Edges(entities, 2 * predicates, *columns, time[event], reliability[event], event)

    @cached_property
    def pair(self) -> Ints:
        """A dense index of each edge's (head, tail) pair."""
        pair: Ints = mark_run_starts(self.head * self.entities + self.tail).cumsum() - 1
        return pair

    @cached_property
    def starts_link(self) -> Bools:
        return mark_run_starts(self.pair * self.relations + self.relation)

    @cached_property
    def rounds(self) -> Floats:
        """The start times of the replay rounds: every distinct time, or `MAX_ROUNDS` quantiles."""
        times = np.unique(self.time)
        if len(times) > MAX_ROUNDS:
            quantiles = np.linspace(0, 1, MAX_ROUNDS, endpoint=False)
            return np.unique(np.quantile(self.time, quantiles, method="lower"))
        return times

    @cached_property
    def tick(self) -> float:
        """The median seconds between rounds. It is the unit of age, so the time scale does not matter."""
        return float(np.median(np.diff(self.rounds))) if len(self.rounds) > 1 else DAY

    def get_round_edges(self, index: int) -> Ints:
        """Return the indices of the edges in round `index`."""
        end = self.rounds[index + 1] if index + 1 < len(self.rounds) else np.inf
        return np.flatnonzero((self.time >= self.rounds[index]) & (self.time < end))


class LinkHistory:
    """The links with an event before `at`, in edge order.

    Attributes:
        last: The index of each link's newest edge.
        age: The age of that edge in ticks.
    """

    def __init__(self, edges: Edges, at: float, tick: float) -> None:
        self.edges, self._at, self._tick = edges, at, tick
        self._is_known = edges.time < at
        has_successor = np.append(self._is_known[1:] & ~edges.starts_link[1:], False)
        self.last: Ints = np.flatnonzero(self._is_known & ~has_successor)
        self.head, self.tail = edges.head[self.last], edges.tail[self.last]
        self.relation = edges.relation[self.last]
        self.age: Floats = (at - edges.time[self.last]) / tick

    def __len__(self) -> int:
        return len(self.last)

    def find_outgoing(self, heads: Ints) -> tuple[Ints, Ints]:
        """Return the links from `heads`, and for each link its index in `heads`."""
        starts, stops = self.head.searchsorted(heads), self.head.searchsorted(heads, "right")
        return concatenate_ranges(starts, stops), np.arange(len(heads)).repeat(stops - starts)

    def sum_decayed(self, rates: Floats | float) -> Floats:
        """Return each link's sum of reliability * exp(-rate * (age - 1)) over its events."""
        link, relation, age, reliability = self._events
        rate = rates if isinstance(rates, float) else rates[relation]
        return np.bincount(link, reliability * np.exp(-rate * age), len(self)).astype(float, copy=False)

    def to_matrix(self, weights: Floats, min_weight: float) -> sparse.csr_array:
        """Return the head-by-tail matrix of the `weights` that are at least `min_weight`."""
        kept = np.flatnonzero(weights >= min_weight)
        shape = (self.edges.entities, self.edges.entities)
        return sparse.csr_array((weights[kept].astype(np.float32), (self.head[kept], self.tail[kept])), shape)

    @cached_property
    def _events(self) -> tuple[Ints, Ints, Floats, Floats]:
        edges, known = self.edges, np.flatnonzero(self._is_known)
        age = np.maximum((self._at - edges.time[known]) / self._tick - 1, 0)
        return edges.starts_link[known].cumsum() - 1, edges.relation[known], age, edges.reliability[known]


def compute_pagerank(weights: sparse.csr_array, seeds: Array, steps: int) -> Array:
    """Return the personalized PageRank of each row of `seeds`, truncated after `steps` steps.

    The truncation loses at most `(1 - RESTART_PROBABILITY) ** (steps + 1)` of the mass.
    """
    transition = (normalize_rows(weights) * (1 - RESTART_PROBABILITY)).T.tocsr()
    mass = np.ascontiguousarray(seeds.T * RESTART_PROBABILITY)
    ranks = mass.copy()
    for _ in range(steps):
        mass = transition @ mass
        ranks += mass
    return np.ascontiguousarray(ranks.T)


def normalize_rows(weights: sparse.csr_array) -> sparse.csr_array:
    """Return `weights` with each row divided by its sum."""
    totals = np.maximum(weights.sum(axis=1), np.finfo(weights.dtype).tiny)
    return sparse.csr_array(sparse.diags_array(1 / totals) @ weights)
