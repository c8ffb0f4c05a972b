"""Facts sorted by concept and time, with the searches that distinguish changes from confirmations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perishable.facts.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    find_key_indices,
    find_run_start_indices,
    mark_run_starts,
)
from perishable.facts.table import FactTable
from perishable.facts.values import TOMBSTONE_ID


@dataclass(frozen=True)
class ChangeRules:
    """Defines a change of value, by predicate id.

    Attributes:
        tolerances: The maximum distance of a number from the first of its run that is no change.
        multi_valued: Predicates in which no value supersedes another.
        single_valued: Predicates that `merge` removes from the other rules' `multi_valued`.
    """

    tolerances: Mapping[int, float] = field(default_factory=dict)
    multi_valued: frozenset[int] = frozenset()
    single_valued: frozenset[int] = frozenset()

    def merge(self, overrides: ChangeRules) -> ChangeRules:
        multi_valued = (self.multi_valued - overrides.single_valued) | overrides.multi_valued
        return ChangeRules({**self.tolerances, **overrides.tolerances}, multi_valued)

    def get_tolerances(self, predicates: Ints) -> Floats:
        keys, tolerances = self._tolerance_table
        indices, found = find_key_indices(keys, predicates)
        return np.where(found, tolerances[indices], 0.0)

    def is_multi_valued(self, predicates: Ints) -> Bools:
        return find_key_indices(self._multi_valued_table, predicates)[1]

    @cached_property
    def _tolerance_table(self) -> tuple[Ints, Floats]:
        keys = sorted(self.tolerances)
        return np.array(keys, np.int64), np.array([*(self.tolerances[key] for key in keys), 0.0])

    @cached_property
    def _multi_valued_table(self) -> Ints:
        return np.array(sorted(self.multi_valued), np.int64)


class Timeline:
    """Facts sorted by concept, then by time. A row is an index into that order.

    The rows of one concept at one time form one observation, and neither supersede nor confirm each other.
    A fact without a concept or a time forms a group by itself.

    Attributes:
        facts: The unsorted table. `order` maps each row to its index in `facts`.
        group: The concept of each row, numbered from 0.
        starts_group, starts_observation: Whether a row is the first of its concept, or of its observation.
        canonical_value: An id that is equal for the rows of a concept whose values are equal under `rules`.
    """

    def __init__(self, facts: FactTable, rules: ChangeRules) -> None:
        self.facts, self.rules = facts, rules
        time = facts.get_numbers("time")
        concept = facts.get_ids("concept") * ~np.isnan(time)
        self.order = argsort_by_concept_and_time(concept, time)
        self.time, concept = time[self.order], concept[self.order]
        self.starts_group = mark_run_starts(concept) | (concept == 0)
        self.starts_observation = self.starts_group | mark_run_starts(self.time)
        self.group: Ints = self.starts_group.cumsum() - 1
        self.canonical_value = facts.get_value_ids()[self.order]
        if rules.tolerances and "number" in facts.numbers:
            self._merge_close_numbers()
        if "text" in facts.ids and "value" in facts.ids:
            self._impute_values()

    def __len__(self) -> int:
        return len(self.order)

    def get_numbers(self, name: str) -> Floats:
        return self.facts.get_numbers(name)[self.order]

    def get_ids(self, name: str) -> Ints:
        return self.facts.get_ids(name)[self.order]

    def find_last_at(self, rows: Ints, times: Floats) -> Ints:
        """Return the last row of each row's concept at or before its time in `times`, at least the row."""
        last = _find_run_ends(self.starts_group)[self.group[rows]]
        pending = np.flatnonzero(self.time[last] > times)
        if len(pending):
            pending = pending[rows[pending].argsort()]  # sorted queries have better cache locality
            keys = _make_sort_keys(self.group, np.fmax(self.time, -np.inf))
            queries = _make_sort_keys(self.group[rows[pending]], np.broadcast_to(times, len(rows))[pending])
            last[pending] = np.maximum(keys.searchsorted(queries, "right") - 1, rows[pending])
        return last

    def find_last_equal(self, rows: Ints, limits: Ints) -> Ints:
        """Return the last row with each row's version, up to its row in `limits`, which is no earlier."""
        version_order, version, starts_version = self._versions
        last = version_order[_find_run_ends(starts_version)][version[rows]]
        pending = np.flatnonzero(last > limits)
        if len(pending):
            queries = version[rows[pending]] * len(self) + limits[pending]
            order, keys = queries.argsort(), version[version_order] * len(self) + version_order
            last[pending[order]] = version_order[keys.searchsorted(queries[order], "right") - 1]
        return last

    @property
    def version(self) -> Ints:
        """The number of each row's pair of concept and canonical value."""
        return self._versions[1]

    @property
    def version_order(self) -> Ints:
        """The rows sorted by `version`, then by time."""
        return self._versions[0]

    @cached_property
    def _versions(self) -> tuple[Ints, Ints, Bools]:
        # The keys are already sorted by group, so the stable sort takes nearly linear time.
        keys = _make_sort_keys(self.group, self.canonical_value)
        version_order = keys.argsort(kind="stable")
        version = np.empty(len(self), np.int64)
        starts_version = mark_run_starts(keys[version_order])
        version[version_order] = starts_version.cumsum() - 1
        return version_order, version, starts_version

    def _impute_values(self) -> None:
        """Give a text-only row the value of its own observation, or one that both its neighbours have."""
        value, observation = self.canonical_value, self.starts_observation.cumsum() - 1
        has_value = (self.get_ids("value") != 0) & (value != TOMBSTONE_ID)
        is_unique = has_value & (np.bincount(observation, has_value)[observation] == 1)
        before = find_run_start_indices(has_value)
        after = len(self) - 1 - find_run_start_indices(has_value[::-1])[::-1]
        is_enclosed = is_unique[before] & is_unique[after] & (self.group[before] == self.group[after])
        imputed = np.where(is_enclosed & (value[before] == value[after]), value[before], value)
        for side in (before, after):
            imputed = np.where(is_unique[side] & (observation[side] == observation), value[side], imputed)
        self.canonical_value = np.where(value == TOMBSTONE_ID, value, imputed)

    def _merge_close_numbers(self) -> None:
        """Give each number within tolerance of the first of its run that first number's id."""
        tolerances = self.rules.get_tolerances(self.get_ids("predicate"))
        rows = np.flatnonzero(tolerances > 0)
        starts, numbers = self.starts_group[rows].tolist(), self.get_numbers("number")[rows].tolist()
        run_number = np.nan
        for index, (number, tolerance) in enumerate(zip(numbers, tolerances[rows].tolist(), strict=True)):
            if starts[index] or not abs(number - run_number) <= tolerance:
                starts[index], run_number = True, number
        self.canonical_value[rows] = self.canonical_value[rows][
            find_run_start_indices(np.array(starts, bool))
        ]


def argsort_by_concept_and_time(concept: Ints, time: Floats) -> Ints:
    """Return `np.lexsort((time, concept))`, computed faster for large arrays."""
    count = len(time)
    if count < 1000:
        return np.lexsort((time, concept))
    if np.where(concept[1:] == concept[:-1], time[1:] >= time[:-1], concept[1:] > concept[:-1]).all():
        return np.arange(count)
    # Only NumPy's unstable sorts are vectorized, so append the row index to make each key unique.
    order = concept.argsort()
    group = mark_run_starts(concept[order]).cumsum()
    order = np.sort(group * count + order) - group * count
    return np.asarray(order[_make_sort_keys(group, np.fmin(time[order], np.inf)).argsort(kind="stable")])


def _find_run_ends(starts: Bools) -> Ints:
    ends = np.ones(len(starts), bool)
    ends[:-1] = starts[1:]
    return ends.nonzero()[0]


def _make_sort_keys(major: Ints, minor: Array) -> Array:
    """Return the pairs as complex numbers, which NumPy sorts and searches by the real part first."""
    keys = np.empty(len(major), complex)
    keys.real, keys.imag = major, minor
    return keys
