"""Change rates that are learned from a corpus of dated notes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Self

import numpy as np

from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY
from perishable.text.model import TextModel

_PRIOR_VARIANCE = 4.0  # of the log half-life that text alone gives, which is often off by a factor of 7
_MIN_SHARED_FRACTION = 0.5  # of a note's landmarks that the corpus must have to affect its rate


@dataclass(frozen=True)
class NoteRates:
    """Per landmark (see `TextModel.landmarks`), the number of changes and the exposure in days.

    The half-life that a note's text gives is a log-normal prior, and these counts are Poisson observations.
    """

    landmarks: tuple[int, ...] = ()
    changes: tuple[float, ...] = ()
    days: tuple[float, ...] = ()

    @classmethod
    def fit(cls, facts: FactTable, model: TextModel, complete_until: float | None) -> Self:
        """Count the changes among the unkeyed notes. Exposure after a last note needs `complete_until`."""
        texts, times = facts.get_scalars("text"), facts.get_numbers("time")
        is_note = (facts.get_ids("concept") == 0) & np.not_equal(texts, np.array(None)) & ~np.isnan(times)
        versions = defaultdict(list)
        for scope in np.unique(facts.get_ids("scope")[is_note]):
            rows = np.flatnonzero(is_note & (facts.get_ids("scope") == scope))
            notes, note_times = list(map(str, texts[rows])), times[rows].tolist()
            for time, note, concept, value in zip(
                note_times, notes, *model.link(notes, note_times), strict=True
            ):
                versions[scope, concept].append((time, note, value))
        changes, days = defaultdict[int, float](float), defaultdict[int, float](float)
        for history in map(sorted, versions.values()):
            for (time, note, value), following in zip_longest(history, history[1:]):
                end_time, _, next_value = following or (complete_until or time, None, value)
                for landmark in model.landmarks([note])[0] if end_time > time else ():
                    changes[landmark] += next_value != value
                    days[landmark] += (end_time - time) / DAY
        return cls(tuple(days), tuple(changes.values()), tuple(days.values()))

    def estimate_half_life(self, model: TextModel, text: str, question: str | None) -> tuple[float, bool]:
        """Return the posterior mode of the half-life in days, and whether the counts outweigh the prior."""
        [prior_days], [landmarks] = model.half_lives([text], question), model.landmarks([text])
        counts = [self._counts[landmark] for landmark in landmarks if landmark in self._counts]
        if math.isnan(prior_days) or not counts or len(counts) < _MIN_SHARED_FRACTION * len(landmarks):
            return prior_days, False
        from scipy.special import wrightomega

        # The log rate x solves x = prior + variance * (changes - days * exp(x)).
        changes, days = np.sum(counts, axis=0) / len(landmarks)
        upper_bound = math.log(math.log(2) / prior_days) + _PRIOR_VARIANCE * changes
        weight = float(np.real(wrightomega(upper_bound + math.log(_PRIOR_VARIANCE * days))))
        return math.log(2) * math.exp(weight - upper_bound), weight > 1

    @cached_property
    def _counts(self) -> dict[int, tuple[float, float]]:
        return dict(zip(self.landmarks, zip(self.changes, self.days, strict=True), strict=True))
