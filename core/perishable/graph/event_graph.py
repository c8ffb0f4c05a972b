"""The public event graph: events, and the forecaster fitted on them."""

import math
import os
import threading
import warnings
from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, Self

import numpy as np
import pandas as pd

from perishable.errors import InputError, PerishableWarning, SetupError
from perishable.evidence.settings import parse_saved_options, validate_probability
from perishable.facts.arrays import Floats, Ints
from perishable.facts.schema import FactsLike
from perishable.facts.timestamps import DAY
from perishable.facts.values import normalize_name, normalize_subject
from perishable.freshness import Freshness
from perishable.graph.events import TRIPLE, Events, get_scalar_column, read_events
from perishable.graph.forecaster import Forecaster
from perishable.history import archive

_WRITE_LOCK = threading.Lock()  # not an attribute, so that a graph can be pickled


class EventGraph:
    """Entities joined by dated events. Safe to share between threads.

    The constructor only stores events, which a `GraphRetriever` needs; `fit` also trains a forecaster.

    Args:
        events: A DataFrame, an iterable of facts, or the path of a CSV, JSON Lines or Parquet file.
            Each has a `subject`, a `predicate`, a `value` and a `time`.
        min_weight: The minimum reliability * confidence * decay of a link that `scores` follows.
        keys: Maps field names to the keys of `events`, as for `Freshness`.
        zone: The time zone of naive times.
        day_first: Whether 03/04/2026 is in April.
    """

    def __init__(
        self,
        events: FactsLike = (),
        *,
        min_weight: float = 0.0,
        keys: Mapping[str, str] | None = None,
        zone: str | tzinfo = "UTC",
        day_first: bool | None = None,
    ) -> None:
        self.min_weight = validate_probability(min_weight, "min_weight")
        self._settings = Freshness(keys=keys, zone=zone, day_first=day_first).settings
        self.schema = self._settings.schema
        self.events = Events()
        self.forecaster: Forecaster | None = None
        self.add(events)

    @classmethod
    def fit(cls, events: FactsLike, *, combine: bool = True, **options: Any) -> Self:
        """Return a graph of `events` with mined rules and a decay rate for each relation.

        Args:
            events: As for the constructor.
            combine: Also train the ranker that combines PageRank with recurrence and recency, if there are
                enough events. This takes most of the time.
            **options: Those of the constructor.
        """
        graph = cls(events, **options)
        graph.forecaster = Forecaster.fit(graph.events.edges, graph.min_weight, combine)
        return graph

    @property
    def entities(self) -> list[str]:
        """Every subject and value, in the order first seen: the columns of `scores`."""
        return list(self.events.entity_names)

    def add(self, events: FactsLike) -> None:
        """Add events in any order and without a refit. Adding one twice changes nothing."""
        facts = read_events(self.schema, events)
        with _WRITE_LOCK:
            self.events = self.events.extend(facts)

    def scores(self, queries: FactsLike, at: Any = None) -> Floats:
        """Return a score for each query (row) and entity (column). A higher score is more probable.

        Args:
            queries: Each has a `predicate`, and either a `subject` or a `value`.
            at: The time to forecast, from the events before it. By default, one tick after the last event.
        """
        events = self.events
        edges, forecaster = events.edges, self._get_forecaster()
        next_tick = edges.time.max() + forecaster.tick
        timestamp = next_tick if at is None else self.schema.time_parser.parse_instant(at, "at")
        return forecaster.predict_scores(edges, *self._parse_queries(queries, events), timestamp)

    def rules(self) -> pd.DataFrame:
        """Return the mined rules, in descending order of `bits_saved`.

        A row means: after the event (A, `after`, B), the object of A's next `then` event is B with
        probability `confidence`, which halves every `half_life_days`. "~" marks an inverse predicate.
        """
        forecaster = self._get_forecaster()
        rules = forecaster.rules
        names = np.array([prefix + name for name in self.events.predicates for prefix in ("", "~")], object)
        with np.errstate(divide="ignore"):
            half_lives = math.log(2) / rules.get_rates(rules.body) * forecaster.tick / DAY
        table = {"after": names[rules.body], "then": names[rules.head], "confidence": rules.confidence}
        table |= {"half_life_days": half_lives, "support": rules.support, "bits_saved": rules.bits}
        return pd.DataFrame(table).sort_values("bits_saved", ascending=False, ignore_index=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options, the events and the forecaster to `path` atomically."""
        header = {"options": self._settings.to_json(), "min_weight": self.min_weight}
        arrays = self.forecaster.to_arrays() if self.forecaster else {}
        archive.write_archive(path, "EventGraph", archive.Archive(header, self.events.facts, arrays))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the graph that `save` wrote to `path`."""
        saved = archive.read_archive(path, "EventGraph")
        saved_options = parse_saved_options(saved.header["options"])
        options = {name: saved_options[name] for name in ("keys", "zone", "day_first")}
        graph = cls(min_weight=saved.header["min_weight"], **options)
        graph.events = graph.events.extend(saved.history)
        graph.forecaster = Forecaster.from_arrays(saved.model) if saved.model else None
        return graph

    def _get_forecaster(self) -> Forecaster:
        if self.forecaster is None:
            raise SetupError("The graph is not fitted. Create it with EventGraph.fit(events).")
        return self.forecaster

    def _parse_queries(self, queries: FactsLike, events: Events) -> tuple[Ints, Ints]:
        """Return the head entity and the relation of each query."""
        rows = self.schema.to_rows(queries)
        heads, relations, unknown = [], [], list[str]()
        triples = zip(*(get_scalar_column(rows, name) for name in TRIPLE), strict=True)
        for row, (subject, predicate, value) in enumerate(triples):
            if predicate is None or (subject is None) == (value is None):
                raise InputError(
                    f"{rows.format_location(row)}: a query needs a predicate, and a subject or a value. "
                    "Leave out the end to find, as in {'subject': 'Mira', 'predicate': 'employer'}."
                )
            name = value if subject is None else subject
            entity, predicate = normalize_subject(name), normalize_name(predicate)
            heads.append(events.entities.get(entity, len(events.entities)))
            relations.append(2 * events.predicates.get(predicate, len(events.predicates)) + (subject is None))
            if entity not in events.entities:
                unknown.append(f"entity {name!r:.60}")
            if predicate not in events.predicates:
                unknown.append(f"predicate {predicate!r:.60}")
        if unknown := list(dict.fromkeys(unknown)):
            suffix = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            message = (
                f"The graph has no event with the {', '.join(unknown[:3])}{suffix}, so their scores use the "
                "rest of the query. Check the spelling, or add events."
            )
            warnings.warn(message, PerishableWarning, stacklevel=3)
        return np.array(heads, np.int64), np.array(relations, np.int64)
