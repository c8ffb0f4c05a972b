"""Array type aliases and shared array utilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Array = NDArray[Any]


def make_filled_array(size: int, value: Floats | float) -> Floats:
    """Return `np.full(size, value)`, at a third of its call overhead."""
    array = np.empty(size)
    array[:] = value
    return array


def get_distinct_ids(ids: Ints) -> Ints:
    """Return the sorted distinct `ids`, without the missing id 0."""
    sorted_ids = np.sort(ids)
    return sorted_ids[mark_run_starts(sorted_ids) & (sorted_ids != 0)]


def find_key_indices(sorted_keys: Ints, query_keys: Ints) -> tuple[Ints, Bools]:
    """Return `(indices, found_mask)`. Where `found_mask` is False, the index is in range but arbitrary."""
    if not len(sorted_keys):
        return np.zeros(len(query_keys), np.int64), np.zeros(len(query_keys), bool)
    indices = np.minimum(sorted_keys.searchsorted(query_keys), len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == query_keys


def mark_run_starts(values: Array) -> Bools:
    """Return a mask that is True at the first element of each run of equal `values`."""
    is_start = np.empty(len(values), bool)
    is_start[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def find_run_start_indices(starts: Bools) -> Ints:
    """Return, for each index, the greatest index at or before it where `starts` is True."""
    return np.maximum.accumulate(np.arange(len(starts)) * starts)


def concatenate_ranges(starts: Ints, stops: Ints) -> Ints:
    """Return the concatenation of `range(start, stop)` for each pair of `starts` and `stops`."""
    lengths = stops - starts
    indices: Ints = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
    return indices
