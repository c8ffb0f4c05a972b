"""Candidate generation and features for link forecasting."""

from functools import cached_property

import numpy as np
from scipy import sparse

from perishable.facts.arrays import Array, Ints
from perishable.graph.edges import LinkHistory, compute_pagerank, normalize_rows
from perishable.graph.rules import Rules

MAX_CANDIDATE_COUNT = 100
TIME_CONSTANTS = (1.0, 4.0, 16.0, 64.0, np.inf)  # of exponentially decayed event counts, in ticks
_SHORTEST, _SHORT, _MEDIUM, _LONG, _INFINITE = range(len(TIME_CONSTANTS))
_WALK_STEPS = 3
_RELATION_PRIOR_WEIGHT, _ACTIVITY_PRIOR_WEIGHT = 0.05, 0.001  # order the entities that the walk misses
_EPSILON = 0.01  # added before taking logarithms
_PATH_FEATURE_SCALES = (100, 100, 100, 10, 10)  # these probabilities are small beside _EPSILON


class Snapshot:
    """The graph at one time, with the matrices that all queries at that time share.

    Attributes:
        decayed: The events of each link, decayed at its relation's rate.
        activity, in_activity: The events of each link, and those into each entity, by `TIME_CONSTANTS`.
    """

    def __init__(self, past: LinkHistory, rules: Rules, min_weight: float) -> None:
        self.past, self.rules, self.min_weight = past, rules, min_weight
        self.entities, relations = past.edges.entities, np.arange(past.edges.relations)
        self.decayed = past.sum_decayed(rules.get_rates(relations))
        max_confidences = rules.get_max_confidences(relations)[past.relation]
        self.walk_weights = past.to_matrix(self.decayed * max_confidences, min_weight)
        activities = [past.sum_decayed(1 / time_constant) for time_constant in TIME_CONSTANTS]
        self.activity: Array = np.stack(activities, axis=1, dtype=np.float32)
        self.in_activity = _sum_by_group(past.tail, self.activity, self.entities + 1)

    @cached_property
    def transitions(self) -> list[sparse.csr_array]:
        """The transition matrices of random walks over the last few ticks, and over the long term."""
        recent = self.activity[:, _SHORT] * np.sqrt(self.activity[:, _SHORTEST])
        return [normalize_rows(self.past.to_matrix(recent, _EPSILON)), normalize_rows(self._affinity)]

    @cached_property
    def neighbourhoods(self) -> sparse.csr_array:
        """A unit vector of each entity's neighbours, weighted by their inverse degree."""
        inverse_degree = sparse.diags_array(1 / (1 + self._affinity.sum(axis=0)))
        return normalize_rows(self._affinity.power(2) @ inverse_degree).sqrt()

    @cached_property
    def _affinity(self) -> sparse.csr_array:
        return self.past.to_matrix(self.activity[:, _LONG], 0.0).sqrt()


class CandidateSet:
    """The candidate answers to queries at one time. Arrays have a row for each query.

    A query is a head entity and a relation. An unknown one has the index after the graph's last.

    Attributes:
        prior_scores: Every entity's PageRank, seeded by the rule confidences of the head's links.
        candidates: The entities with the highest prior scores.
    """

    def __init__(self, snapshot: Snapshot, heads: Ints, relations: Ints) -> None:
        self._snapshot, self._heads, self._relations = snapshot, heads, relations
        past, entities = snapshot.past, snapshot.entities
        distinct_relations, self._group = np.unique(relations, return_inverse=True)
        self._group_links = [np.flatnonzero(past.relation == relation) for relation in distinct_relations]
        self._group_activity = np.stack(
            [_sum_by_group(past.tail[rows], snapshot.activity[rows], entities) for rows in self._group_links]
        )

        links, query = past.find_outgoing(heads)
        confidences = snapshot.rules.get_confidences(past.edges.relations, distinct_relations)
        confidence = confidences[self._group[query], past.relation[links]]
        kept = (weights := confidence * snapshot.decayed[links]) >= snapshot.min_weight
        self._links, self._query, self._confidence = links[kept], query[kept], confidence[kept]
        entries = weights[kept].astype(np.float32), (self._query, past.tail[self._links])
        seeds = normalize_rows(sparse.csr_array(entries, (len(heads), entities)))
        self._pagerank = compute_pagerank(snapshot.walk_weights, seeds.toarray(), _WALK_STEPS)

        relation_activity, in_activity = self._group_activity[:, :, _LONG], snapshot.in_activity[:-1, _MEDIUM]
        relation_prior = relation_activity / (relation_activity.sum(axis=1, keepdims=True) + 1)
        self.prior_scores: Array = self._pagerank + _RELATION_PRIOR_WEIGHT * relation_prior[self._group]
        self.prior_scores += _ACTIVITY_PRIOR_WEIGHT * in_activity / (in_activity.sum() + 1)

    @cached_property
    def candidates(self) -> Ints:
        count = min(MAX_CANDIDATE_COUNT, self._snapshot.entities)
        return np.argpartition(-self.prior_scores, count - 1, axis=1)[:, :count].copy()

    def compute_features(self) -> Array:
        """Return the logarithm of each feature, by query and candidate."""
        columns = self._list_pair_features() + self._list_node_features() + self._list_path_features()
        features = np.stack(np.broadcast_arrays(*columns), axis=2, dtype=np.float32)
        return np.asarray(np.log(features + _EPSILON))

    def _list_pair_features(self) -> list[Array]:
        """Return the head's activity with each candidate: overall, in the relation, and by rule."""
        snapshot, past, shape = self._snapshot, self._snapshot.past, self.candidates.shape
        slots = np.full(self.prior_scores.shape, -1, np.int32)
        np.put_along_axis(slots, self.candidates, np.arange(self.candidates.size).reshape(shape), axis=1)
        slot = slots[self._query, past.tail[self._links]]
        kept = slot >= 0
        slot, links, confidence = slot[kept], self._links[kept], self._confidence[kept, None]

        recency = 1 / (past.age[links] + 0.5)
        activity = np.c_[snapshot.activity[links], snapshot.decayed[links], recency]
        is_same_relation = past.relation[links] == self._relations[self._query[kept]]
        by_link = np.c_[activity, activity * is_same_relation[:, None], activity * confidence]
        latest = np.zeros(self.candidates.size)
        np.maximum.at(latest, slot, recency)
        return [column.reshape(shape) for column in (*_sum_by_group(slot, by_link, len(latest)).T, latest)]

    def _list_node_features(self) -> list[Array]:
        """Return the activity of the head and of each candidate, overall and in the relation."""
        in_activity, heads, groups = self._snapshot.in_activity, self._heads[:, None], self._group[:, None]
        in_relation = self._group_activity[groups, self.candidates]
        activities = in_activity[heads], in_activity[self.candidates], in_relation
        columns = [column for activity in activities for column in np.unstack(activity, axis=2)]
        return [*columns, self._group_activity[:, :, _LONG].sum(axis=1)[groups], self.candidates == heads]

    def _list_path_features(self) -> list[Array]:
        """Return each candidate's random-walk proximity, and its activity with similar heads."""
        snapshot, past = self._snapshot, self._snapshot.past
        identity = sparse.eye_array(snapshot.entities + 1, snapshot.entities, dtype=np.float32, format="csr")
        start = identity[self._heads]
        walks = [self._pagerank, *((start @ step @ step).toarray() for step in snapshot.transitions)]
        similarity = (start @ snapshot.neighbourhoods @ snapshot.neighbourhoods.T).toarray()
        peer_scores = similarity**2
        peer_scores[start.nonzero()] = 0
        for group, links in enumerate(self._group_links):
            entries = np.sqrt(snapshot.activity[links, _LONG]), (past.head[links], past.tail[links])
            rows = self._group == group
            peer_scores[rows] = peer_scores[rows] @ sparse.csr_array(entries, snapshot.walk_weights.shape)
        features = zip(_PATH_FEATURE_SCALES, [*walks, similarity, peer_scores], strict=True)
        return [scale * np.take_along_axis(feature, self.candidates, axis=1) for scale, feature in features]


def _sum_by_group(groups: Array, rows: Array, count: int) -> Array:
    """Return the sum of `rows` in each of `count` groups."""
    return np.stack([np.bincount(groups, column, count) for column in rows.T], axis=1, dtype=np.float32)
