"""The `History` protocol, its in-memory implementation, and the identity of observations."""

import threading
from collections.abc import Callable, Collection
from itertools import combinations
from typing import Any, Protocol

import numpy as np

from perishable.facts.arrays import Bools, Ints, concatenate_ranges, get_distinct_ids, mark_run_starts
from perishable.facts.parsing import hash_names
from perishable.facts.table import NUMERIC_DEFAULTS, FactTable
from perishable.facts.timeline import argsort_by_concept_and_time
from perishable.facts.values import combine_ids, normalize_subject

# With the concept, time and value, these identify an observation.
_OPTIONAL_IN_RETRACTION = ("until", "reliability", "verified_at")
_IDENTITY_NUMBERS = ("span", *_OPTIONAL_IN_RETRACTION, "deleted")


class History(Protocol):
    """A set of facts, each with a concept and a time."""

    def add(self, facts: FactTable) -> None:
        """Store `facts` atomically, ignoring duplicates."""

    def get_observations(self, concepts: Ints, *, scalars: bool = False) -> FactTable:
        """Return the facts of the distinct `concepts`. Their original values are included if `scalars`."""

    def read_all(self) -> FactTable: ...

    def get_concept_ids(self) -> Ints:
        """Return the sorted distinct concept ids."""

    def is_empty(self) -> bool: ...

    def retract(self, facts: FactTable) -> int:
        """Delete the rows that `mark_retracted` matches with `facts`, and return their count."""

    def erase(self, subjects: Ints) -> FactTable:
        """Delete all facts of `subjects`, and return their numbers and ids."""


class MemoryHistory:
    """A log-structured history: sorted runs of similar size are merged, so an insert rarely copies all."""

    def __init__(self, *runs: FactTable) -> None:
        self._runs = runs  # replaced atomically, so readers need no lock
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryHistory, self._runs

    @property
    def runs(self) -> tuple[FactTable, ...]:
        """The runs, oldest first. Every write replaces the tuple, and none changes a run."""
        return self._runs

    def add(self, facts: FactTable) -> None:
        with self._lock:
            runs, merged = list(self._runs), [facts]
            while runs and len(runs[-1]) <= 2 * sum(map(len, merged)):
                merged.append(runs.pop())
            self._runs = (*runs, sort_and_deduplicate(FactTable.join(merged[::-1])))  # keeps the oldest copy

    def get_observations(self, concepts: Ints, *, scalars: bool = False) -> FactTable:
        parts = []
        for run in self._runs:
            keys = run.get_ids("concept")
            rows = concatenate_ranges(keys.searchsorted(concepts), keys.searchsorted(concepts, "right"))
            if len(rows):
                parts.append((run if scalars else FactTable(len(run), run.numbers, run.ids)).take(rows))
        # Runs may share duplicates, and the result must not depend on when they were merged.
        return sort_and_deduplicate(FactTable.join(parts)) if len(parts) > 1 else FactTable.join(parts)

    def read_all(self) -> FactTable:
        runs = self._runs
        return sort_and_deduplicate(FactTable.join(runs)) if len(runs) > 1 else FactTable.join(runs)

    def get_concept_ids(self) -> Ints:
        return get_distinct_ids(self.read_all().get_ids("concept"))

    def is_empty(self) -> bool:
        return not any(self._runs)

    def retract(self, facts: FactTable) -> int:
        return len(self._delete(lambda run: mark_retracted(run, facts)))

    def erase(self, subjects: Ints) -> FactTable:
        def mark_erased(run: FactTable) -> Bools:
            return np.isin(run.get_ids("subject"), subjects) | np.isin(get_named_subject_ids(run), subjects)

        return self._delete(mark_erased)

    def _delete(self, mark_rows: Callable[[FactTable], Bools]) -> FactTable:
        with self._lock:
            runs = [(run, mark_rows(run)) for run in self._runs]
            self._runs = tuple(run.take(~mask) if mask.any() else run for run, mask in runs)
        return sort_and_deduplicate(FactTable.join([run.take(mask) for run, mask in runs]))


def compute_fingerprints(facts: FactTable, ignored_names: Collection[str] = ()) -> Ints:
    """Return a hash that is equal for duplicates. Columns in `ignored_names` count as their default."""
    hashes = combine_ids(facts.get_ids("concept"), facts.get_value_ids())
    for name in ("time", *_IDENTITY_NUMBERS):
        column = NUMERIC_DEFAULTS[name] if name in ignored_names else facts.get_numbers(name)
        hashes = combine_ids(hashes, (np.fmax(column, -np.inf) + 0.0).view(np.int64))  # one NaN, one zero
    return hashes


def mark_retracted(stored: FactTable, retractions: FactTable) -> Bools:
    """Mark the `stored` duplicates of `retractions`, which may omit the `_OPTIONAL_IN_RETRACTION` columns."""
    mask = np.isin(stored.get_ids("concept"), retractions.get_ids("concept"))
    candidates, fingerprints = stored.take(mask), compute_fingerprints(retractions)
    sizes = range(len(_OPTIONAL_IN_RETRACTION) + 1)
    subsets = (subset for size in sizes for subset in combinations(_OPTIONAL_IN_RETRACTION, size))
    variants = [compute_fingerprints(candidates, subset) for subset in subsets]
    mask[mask.nonzero()] = np.isin(variants, fingerprints).any(axis=0)
    return mask


def get_named_subject_ids(facts: FactTable) -> Ints:
    """Return the id of each `subject` field. For a revision, the `subject` id is that of its document."""
    subjects = facts.get_ids("subject").copy()
    rows = np.flatnonzero(facts.get_ids("predicate") == 0)
    named = hash_names(map(normalize_subject, facts.get_scalars("subject")[rows]))
    subjects[rows] = np.where(named != 0, combine_ids(facts.get_ids("scope")[rows], named), subjects[rows])
    return subjects


def sort_and_deduplicate(facts: FactTable) -> FactTable:
    """Return `facts` sorted by concept and time, with only the first of any duplicates."""
    order = argsort_by_concept_and_time(facts.get_ids("concept"), facts.get_numbers("time"))
    starts_observation = mark_run_starts(facts.get_ids("concept")[order])
    starts_observation |= mark_run_starts(facts.get_numbers("time")[order])
    if starts_observation.all():
        return facts.take(order)
    # Only the few rows that share a concept and time can be duplicates, so sort just those further.
    is_tied = ~starts_observation | np.append(~starts_observation[1:], False)
    rows = order[is_tied]
    keys = [
        np.fmax(facts.numbers[name][rows], -np.inf) for name in _IDENTITY_NUMBERS if name in facts.numbers
    ]
    tie_keys = [*keys, facts.get_value_ids()[rows], starts_observation.cumsum()[is_tied]]
    tie_order = np.lexsort(tie_keys)
    order[is_tied] = rows[tie_order]
    is_kept = np.ones(len(order), bool)
    is_kept[is_tied] = np.any([mark_run_starts(key[tie_order]) for key in tie_keys], axis=0)
    return facts.take(order[is_kept])
