"""Retrieval counts per concept, the default demand of a refresh plan."""

import threading
from collections import Counter
from collections.abc import Iterable

import numpy as np

from perishable.facts.arrays import Floats, Ints

MAX_COUNTED_CONCEPTS = 1_000_000
_LOCK = threading.Lock()  # module-level, so that a counter can be copied and pickled


class DemandCounter:
    """Counts, in this process, how often each concept was retrieved. Thread-safe."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def record(self, concept_ids: Ints | Iterable[int]) -> None:
        """Count one retrieval of each distinct concept. At the size limit, drop the rarer half."""
        distinct_ids = set(concept_ids.tolist() if isinstance(concept_ids, np.ndarray) else concept_ids)
        with _LOCK:
            self._counts.update(distinct_ids - {0})
            if len(self._counts) > MAX_COUNTED_CONCEPTS:
                self._counts = Counter(dict(self._counts.most_common(MAX_COUNTED_CONCEPTS // 2)))

    def get_counts(self) -> tuple[Ints, Floats]:
        """Return `(concept_ids, retrieval_counts)`."""
        with _LOCK:
            return np.fromiter(self._counts, np.int64), np.fromiter(self._counts.values(), float)
