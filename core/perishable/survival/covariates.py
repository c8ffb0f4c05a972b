"""Covariates from a concept's earlier observations. Fitting and prediction share this code."""

from typing import NamedTuple

import numpy as np

from perishable.facts.arrays import Floats, Ints, find_run_start_indices, mark_run_starts
from perishable.facts.timeline import Timeline
from perishable.facts.timestamps import DAY

COVARIATES = (
    "observations",
    "changes",
    "confirmations",
    "occurrences",
    "other occurrences",
    "recurrences",
    "run age",
    "velocity",
    "volatility",
    "velocity x volatility",
    "maturity",
)
# Without data, eta follows log(changes / exposure time), as a Poisson rate does.
PRIOR_SLOPES = {"changes": 0.4, "observations": -0.4, "velocity": 0.4}


class HistoryCovariates(NamedTuple):
    """Counts over the observations before a row's own, and durations up to its last confirmation.

    Attributes:
        changes: Observations with a value that the previous one lacked, including the row's own.
        confirmations: Observations since the value's current run began.
        occurrences: Observations of the value, in any run.
        recurrences: Earlier runs of the value.
        run_days, exposure_days: The time since the run began, and since the concept's first observation.
    """

    observations: Ints
    changes: Ints
    confirmations: Ints
    occurrences: Ints
    recurrences: Ints
    run_days: Floats
    exposure_days: Floats

    def build_matrix(self, typical_days: Floats) -> Floats:
        """Return one row for each of `COVARIATES`. All are 0 for a concept's first observation."""
        matrix = np.empty((len(COVARIATES), len(self.observations)))
        matrix[:6] = (*self[:4], self.observations - self.occurrences, self.recurrences)
        matrix[6:8] = self.run_days, self.exposure_days
        matrix[6:8] /= typical_days
        matrix[8] = self.changes / (self.observations + 1)
        matrix[10] = matrix[7] / (matrix[7] + 1)
        np.log1p(matrix[:8], out=matrix[:8])
        np.subtract(matrix[0], matrix[7], out=matrix[7])
        np.multiply(matrix[7], matrix[8], out=matrix[9])
        return matrix

    def compute_max_scale_days(self) -> Floats:
        """Return the longest mean lifetime that is consistent with the concept's own number of changes.

        The square root of a Poisson count has standard deviation 1/2, and the bound allows three of those.
        A long current run raises it.
        """
        min_changes = np.maximum(np.sqrt(self.changes) - 1.5, 1e-20) ** 2
        return np.asarray((self.exposure_days + self.changes * self.run_days + 1e-9) / min_changes)


class Runs:
    """A timeline's rows by version, then by time. A run is a sequence of observations with one value.

    Attributes:
        observation: The index of each timeline row's observation.
        version_order: The timeline row at each position. The masks are indexed by position.
        starts_value, starts_run: Whether a position is the first of its value, or of its run.
        is_occurrence: False where a value is only repeated within one observation.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.version_order = timeline, timeline.version_order
        self.observation: Ints = timeline.starts_observation.cumsum() - 1
        self._sorted_observations = observations = self.observation[self.version_order]
        self.starts_value = mark_run_starts(timeline.version[self.version_order])
        self.is_occurrence = self.starts_value | mark_run_starts(observations)
        self.starts_run = self.starts_value.copy()
        self.starts_run[1:] |= observations[1:] - observations[:-1] > 1

    def compute_covariates(self, rows: Ints, confirmed: Floats) -> HistoryCovariates:
        """Return the covariates of timeline `rows`, which were last confirmed at the times `confirmed`."""
        timeline, order = self.timeline, self.version_order
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        positions = positions[rows]
        run_starts = find_run_start_indices(self.starts_run)[positions]
        value_starts = find_run_start_indices(self.starts_value)[positions]
        first_rows = find_run_start_indices(timeline.starts_group)[rows]
        observation, first_observation = self.observation[rows], self.observation[first_rows]

        is_change = np.zeros(len(order), bool)
        is_change[self._sorted_observations[self.starts_run]] = True
        changes, occurrences, runs = is_change.cumsum(), self.is_occurrence.cumsum(), self.starts_run.cumsum()
        occurrence_counts = occurrences[positions]
        return HistoryCovariates(
            observations=observation - first_observation,
            changes=changes[observation] - changes[first_observation],
            confirmations=occurrence_counts - occurrences[run_starts],
            occurrences=occurrence_counts - occurrences[value_starts],
            recurrences=runs[positions] - runs[value_starts],
            run_days=np.fmax(confirmed - timeline.time[order[run_starts]], 0) / DAY,
            exposure_days=np.fmax(confirmed - timeline.time[first_rows], 0) / DAY,
        )
