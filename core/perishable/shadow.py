"""Shadow mode: the application's hits and answers are unchanged, and what would have changed is counted."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from perishable.evidence.record import Evidence
from perishable.telemetry import format_source

logger = logging.getLogger(__name__)

_COUNTER_NAMES = (
    "retrievals",
    "top_hit_changed",
    "hits_changed",
    "answers",
    "would_abstain",
    "would_abstain_live",
    "errors",
)


class Shadow:
    """Counts what the retriever and the guard would change. Pass one instance to both, as `shadow=`.

    It logs to `perishable.shadow` at `INFO`, with sources and labels but never the text of a hit.
    """

    def __init__(self) -> None:
        self._counts = Counter(dict.fromkeys(_COUNTER_NAMES, 0))
        self._lock = threading.Lock()

    @property
    def counts(self) -> dict[str, int]:
        """The counters.

        `would_abstain` counts the present answers that rest on a failing fact. `would_abstain_live`
        estimates the abstentions in live mode, where the retriever first substitutes current versions.
        """
        with self._lock:
            return dict(self._counts)

    def __repr__(self) -> str:
        return f"Shadow({self.counts})"

    def record_hits(self, original: Sequence[Evidence], ranked: Sequence[Evidence]) -> bool:
        """Compare the application's hits with those of live mode. Return whether the top hit differs."""
        original_texts, ranked_texts = ([item.fact["text"] for item in hits] for hits in (original, ranked))
        is_top_hit_changed = original_texts[:1] != ranked_texts[:1]
        self._increment(
            retrievals=1, top_hit_changed=is_top_hit_changed, hits_changed=original_texts != ranked_texts
        )
        if original_texts != ranked_texts:
            logger.info("The hits [%s] would have been [%s].", *map(format_hits, (original, ranked)))
        return is_top_hit_changed

    def record_verdict(self, failures: Sequence[tuple[str, object]], is_failing_live: bool) -> None:
        """Count an answer, given the (reason, source) pair of each of its failing facts."""
        self._increment(answers=1, would_abstain=bool(failures), would_abstain_live=is_failing_live)
        if failures:
            causes = "; ".join(f"{format_source(source)}: {reason}" for reason, source in failures)
            outcome = "abstained" if is_failing_live else "answered from a newer version"
            logger.info("The answer rests on [%s]. Live mode would have %s.", causes, outcome)

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Count and suppress any error of the block: shadow mode must not affect the application."""
        try:
            yield
        except Exception as error:
            self._increment(errors=1)
            logger.warning("Outside shadow mode this would have raised: %s", error)

    def _increment(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)


def format_hits(hits: Sequence[Evidence]) -> str:
    """Return the source and the label of each hit, for a log."""
    return "; ".join(f"{format_source(item.fact.get('source'))}: {item.label}" for item in hits)
