"""A bounded sample of a history, selected by hash so that it does not depend on the partitioning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from perishable.facts.arrays import Array, Floats, Ints, mark_run_starts
from perishable.facts.columnar import ColumnTable
from perishable.facts.table import FactTable
from perishable.facts.values import to_name

MAX_ROWS = 1_000_000
MAX_ROWS_PER_CONCEPT = 10_000
MIN_CONCEPTS = 20


@dataclass(frozen=True)
class PredicateCounts(ColumnTable):
    """A history's predicates, sorted by id. `usable_rows` counts up to `MAX_ROWS_PER_CONCEPT` per concept."""

    id: Ints
    name: Array
    rows: Ints
    usable_rows: Ints
    subjects: Ints

    @staticmethod
    def from_facts(facts: FactTable) -> PredicateCounts:
        """Count `facts`, which are sorted by concept."""
        starts, sizes = _find_concept_ranges(facts)
        ids, first, codes = np.unique(facts.get_ids("predicate")[starts], True, True)
        names = np.array([to_name(name) for name in facts.take(starts[first]).get_scalars("predicate")], str)
        counts = (sizes, np.minimum(sizes, MAX_ROWS_PER_CONCEPT), None)
        return PredicateCounts(ids, names, *(np.bincount(codes, count).astype(np.int64) for count in counts))

    @staticmethod
    def merge_shards(shard_counts: Sequence[PredicateCounts]) -> PredicateCounts:
        """Sum the counts of shards that each hold whole concepts."""
        joined = PredicateCounts.join(shard_counts)
        ids, first, codes = np.unique(joined.id, return_index=True, return_inverse=True)
        totals = (np.bincount(codes, count) for count in (joined.rows, joined.usable_rows, joined.subjects))
        return PredicateCounts(ids, joined.name[first], *(total.astype(np.int64) for total in totals))

    def draw_sample(self, facts: FactTable, max_rows: int = MAX_ROWS) -> FactTable:
        """Return whole subjects, about `max_rows` rows over all shards. Rare predicates are kept whole."""
        row_limit = compute_fair_limit(self.usable_rows, max_rows)
        fractions = np.maximum(row_limit / self.usable_rows, MIN_CONCEPTS / self.subjects)
        if (fractions >= 1).all() and (self.rows == self.usable_rows).all():
            return facts
        starts, sizes = _find_concept_ranges(facts)
        probability = fractions[self.id.searchsorted(facts.get_ids("predicate")[starts])]
        is_selected = (hash_to_uniform(facts.get_ids("subject")[starts]) < probability).repeat(sizes)
        for concept in np.flatnonzero(sizes > MAX_ROWS_PER_CONCEPT):
            is_selected[starts[concept] : starts[concept] + sizes[concept] - MAX_ROWS_PER_CONCEPT] = False
        return facts.take(is_selected)


def compute_fair_limit(sizes: Array, budget: float) -> float:
    """Return the largest `limit` for which `sum(min(size, limit))` is within `budget`."""
    sorted_sizes = np.sort(sizes)
    limits = (budget - sorted_sizes.cumsum() + sorted_sizes) / np.arange(len(sizes), 0, -1)
    is_binding = limits < sorted_sizes
    return float(limits[is_binding.argmax()]) if is_binding.any() else np.inf


def hash_to_uniform(ids: Ints, stream: int = 0) -> Floats:
    """Return pseudo-random numbers in [0, 1) that depend only on the id and `stream`."""
    return np.asarray(pd.util.hash_array(ids + stream * 0x9E3779B97F4A7C1 % 2**63) / 2.0**64)


def _find_concept_ranges(facts: FactTable) -> tuple[Ints, Ints]:
    starts = mark_run_starts(facts.get_ids("concept")).nonzero()[0]
    return starts, np.diff(starts, append=len(facts))
