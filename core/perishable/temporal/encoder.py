"""Concatenates a time encoding and the user's embedding, for every framework."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from perishable.errors import InputError, SetupError
from perishable.facts.arrays import Floats
from perishable.facts.timestamps import DAY
from perishable.freshness import Freshness
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.search import active_search
from perishable.temporal.projection import Phasors, Projection

_MAX_PERIOD, _MIN_PERIOD = 200 * 365.25 * DAY, 8 * DAY
_OPEN_INTERVAL_SPAN = 2 * 365 * DAY  # the part of "before 2019" that is encoded
_MAX_WAVES = 256


@dataclass(frozen=True)
class TemporalEncoder:
    """Builds unit vectors `[√weight · time; √(1 - weight) · embedding]`.

    A question that names no time has a zero time encoding, so it ranks by the embedding alone.

    Attributes:
        freshness: Supplies the time key, the time parser and the clock.
        weight: The fraction of the cosine that time contributes.
        waves: The number of sinusoids. They take the first `2 * waves + 1` dimensions.
        dimensions: The vector size, as for a Matryoshka model. Only the text embedding is truncated.
        projection: The result of `fit`.
    """

    freshness: Freshness
    weight: float = 0.15
    waves: int = 16
    dimensions: int | None = None
    projection: Projection | None = None

    def __post_init__(self) -> None:
        if not 0 < self.weight < 1:
            raise InputError(f"weight must be in (0, 1), got {self.weight!r}.")
        if not (isinstance(self.waves, int) and 2 <= self.waves <= _MAX_WAVES):
            raise InputError(f"waves must be an integer in [2, {_MAX_WAVES}], got {self.waves!r}.")
        if self.dimensions is not None and self.dimensions <= self.time_size:
            raise InputError(
                f"dimensions={self.dimensions} leaves none for the embedding, since time takes "
                f"{self.time_size}. Raise it, or lower waves."
            )
        if self.projection and self.projection.waves != self.waves:
            raise InputError(
                f"The projection was trained with waves={self.projection.waves}, not {self.waves}. "
                "Set that, or fit again."
            )

    @property
    def time_size(self) -> int:
        return 2 * self.waves + 1

    def parse_times(self, metadata: Sequence[Mapping[str, Any]]) -> Floats:
        """Return each document's start and span in seconds. The start of an undated one is NaN."""
        schema = self.freshness.schema
        if not metadata:
            return np.empty((0, 2))
        if not any("time" in schema.rename_keys(record) for record in metadata):
            raise InputError(
                f"{schema.make_undated_error(schema.to_rows(metadata))} If they have none, set it to None."
            )
        facts = schema.parse(schema.to_rows([{"time": time} for time in schema.get_column(metadata, "time")]))
        return np.column_stack([facts.get_numbers("time"), facts.get_numbers("span")])

    def parse_period(self, question: str) -> tuple[float, float]:
        """Return the start and span of the time that `question` names, under the active search's options."""
        search = active_search.get()
        query_time = QueryTime.parse(
            self.freshness, question, search and search.as_of, not search or search.focus
        )
        if query_time.period is None:
            return math.nan, 0.0
        start, end = query_time.period
        if math.isinf(end):
            end = query_time.at if query_time.at > start else start + _OPEN_INTERVAL_SPAN
        return (end - _OPEN_INTERVAL_SPAN, _OPEN_INTERVAL_SPAN) if math.isinf(start) else (start, end - start)

    def compute_phasors(self, intervals: Floats) -> Phasors:
        """Return the mean of `exp(2πi t / period)` over each (start, span), or 0 if undated.

        Periods shorter than the interval average out, so a year has no component for the day.
        """
        starts, spans = intervals.T
        periods = np.geomspace(_MAX_PERIOD, _MIN_PERIOD, self.waves)
        midpoints = np.nan_to_num(starts + spans / 2)[:, None]
        means = np.exp(2j * np.pi * midpoints / periods) * np.sinc(spans[:, None] / periods)
        return np.asarray(means * ~np.isnan(starts)[:, None], np.complex128)

    def encode_documents(self, times: Floats, embeddings: Any) -> Floats:
        """Return the vectors of documents, given their `parse_times` and plain `embeddings`."""
        if not len(times):
            return np.empty((0, 0))
        codes = self.compute_phasors(times).view(np.float64) / math.sqrt(self.waves)
        # Padded to unit norm, or a store that normalizes would favour undated documents for every question.
        padding = np.sqrt(np.maximum(1 - (codes**2).sum(axis=1), 0))
        return self._build_vectors(np.column_stack([codes, padding]), embeddings)

    def encode_questions(self, periods: Floats, embeddings: Any) -> Floats:
        """Return the vectors of questions, given each one's `parse_period` and plain embedding."""
        means = normalize_rows(self.compute_phasors(periods))  # so that a year weighs as much as a day
        codes = (self.projection(means) if self.projection else means).view(np.float64)
        return self._build_vectors(np.column_stack([codes, np.zeros(len(codes))]), embeddings)

    def encode_question(self, text: str, embedding: Sequence[float]) -> list[float]:
        vector: list[float] = self.encode_questions(np.array([self.parse_period(text)]), [embedding])[
            0
        ].tolist()
        return vector

    def check_index(self, search: Callable[[list[float]], object], embedding: Sequence[float]) -> None:
        """Raise `SetupError` unless `search` accepts this encoder's size. `embedding` is any plain one."""
        vector = self.encode_question("", embedding)
        if (error := _probe_search(search, vector)) is None:
            return
        if len(embedding) != len(vector) and _probe_search(search, list(embedding)) is None:
            diagnosis = f"The index holds vectors of {len(embedding)} dimensions, as the plain embedder gives"
        else:
            diagnosis = f"The index rejected a search ({type(error).__name__}), as one of another size would"
        raise SetupError(
            f"{diagnosis}. These embeddings have {len(vector)}: {self.time_size} for time and "
            f"{len(vector) - self.time_size} for the text. Build a new index with them, or use the embedder, "
            "waves and dimensions that built this one."
        ) from error

    def _build_vectors(self, codes: Floats, embeddings: Any) -> Floats:
        vectors = np.asarray(embeddings, float)
        if self.dimensions is not None:
            if self.dimensions > (max_dimensions := self.time_size + vectors.shape[1]):
                raise InputError(
                    f"dimensions={self.dimensions}, but time and this embedder fill only {max_dimensions}."
                )
            vectors = vectors[:, : self.dimensions - self.time_size]
        parts = math.sqrt(self.weight) * codes, math.sqrt(1 - self.weight) * normalize_rows(vectors)
        return normalize_rows(np.hstack(parts))


def normalize_rows[A: (Floats, Phasors)](rows: A) -> A:
    """Return `rows` at unit norm, in their own precision. A zero row stays zero."""
    normalized: A = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return normalized


def _probe_search(search: Callable[[list[float]], object], vector: list[float]) -> Exception | None:
    """Return the error that `search(vector)` raises, or None. Each store has its own for a wrong size."""
    try:
        search(vector)
    except NotImplementedError:
        return None
    except OSError:
        raise
    except Exception as error:
        return error
    return None
