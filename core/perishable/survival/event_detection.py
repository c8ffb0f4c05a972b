"""Detection of bulk events after the fit, from the values that later fetches found.

Each predicate's hazard is multiplied by a piecewise-constant function of calendar time. Its prior is a
gamma process with mean 1, whose jumps have the predicate's fitted `event_size`. EM estimates it from the
intervals between observations, in each of which the value either changed or did not.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from perishable.facts.arrays import Bools, Floats, Ints
from perishable.facts.columnar import ColumnTable

# Bin edges, as fractions of the time since the log's end that lie before the present.
LOOKBACK_FRACTIONS = np.append(np.geomspace(1, 0.002, 32), 0)
MAX_INTERVALS = 10_000
MIN_UNCHANGED_FRACTION = 0.05  # with fewer, the rows continue the change log and are not fetches
EM_ITERATIONS = 30


@dataclass(frozen=True)
class Intervals(ColumnTable):
    """Periods of a concept from `start` to `end`, with the cumulative `hazard` that the model expects."""

    predicate_index: Ints
    start: Floats
    end: Floats
    hazard: Floats
    has_changed: Bools


def compute_hazard_factors(
    observed: Intervals, event_sizes: Floats, starts: Floats, indices: Ints, at: float
) -> Floats:
    """Return the mean multiplier from each of `starts` until `at`, for the predicates at `indices`."""
    if np.count_nonzero(~observed.has_changed) <= MIN_UNCHANGED_FRACTION * len(observed):
        return np.ones(len(starts))
    edges = at - (at - observed.start.min()) * LOOKBACK_FRACTIONS
    overlaps = np.diff(np.clip(edges, observed.start[:, None], observed.end[:, None]), axis=1)
    rates, groups = observed.hazard / (observed.end - observed.start), observed.predicate_index
    hazards, shape = rates[:, None] * overlaps, (len(event_sizes), len(observed))
    indicators = sparse.csr_array((np.ones(len(observed)), (groups, np.arange(len(observed)))), shape)
    mean_rates = (indicators @ rates) / np.maximum(indicators.sum(axis=1), 1)
    prior_counts = np.outer(mean_rates / np.maximum(event_sizes, 1e-9), np.diff(edges)) + 1e-12
    exposure, factors = prior_counts + indicators @ hazards, np.ones(prior_counts.shape)
    for _ in range(EM_ITERATIONS):
        expected = factors[groups] * hazards
        expected *= (observed.has_changed / (1e-12 - np.expm1(-expected.sum(axis=1))))[:, None]
        factors = (prior_counts + indicators @ expected) / exposure
    # The excess over 1, integrated from the end of each bin until `at`, and then from each start.
    excess = (factors - 1) * np.diff(edges)
    later_excess = excess.sum(axis=1, keepdims=True) - excess.cumsum(axis=1)
    inside = np.clip(starts, edges[0], at)
    bins = edges[1:-1].searchsorted(inside)
    total = later_excess[indices, bins] + (factors[indices, bins] - 1) * (edges[bins + 1] - inside)
    return np.asarray(1 + total / np.maximum(at - starts, 1e-9))
