"""Queries whose hits carry relevance labels, and the NDCG of a retriever on them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from perishable.errors import InputError
from perishable.evidence.assessor import Assessor
from perishable.evidence.record import get_text
from perishable.facts.arrays import Floats
from perishable.retrieval.hits import Hits
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.scoring import Scoring
from perishable.retrieval.tuned import create_ranker

MAX_HITS = 200
MAX_LABEL = 10


@dataclass(frozen=True)
class Query:
    """`gains` has one entry per hit, normalized so that the ideal order has a DCG of 1."""

    hits: Hits[int]
    gains: Floats
    time: QueryTime


def read_queries(assessor: Assessor, queries: Iterable[Mapping[str, Any]], min_count: int) -> list[Query]:
    """Parse `queries`, and drop those without a relevant hit, whose NDCG does not depend on the order."""
    parsed = []
    for number, query in enumerate(queries, 1):
        try:
            parsed.append(_parse_query(assessor, query))
        except InputError as error:
            raise InputError(f"query {number}: {error}") from error
    parsed = [query for query in parsed if query.gains.any()]
    if len(parsed) < min_count:
        raise InputError(f"At least {min_count} queries must have a label above 0, got {len(parsed)}.")
    return parsed


def ndcg(freshness: Assessor, queries: Iterable[Mapping[str, Any]]) -> float:
    """Return the mean NDCG of a retriever with default options. `Freshness.fit` documents `queries`."""
    return compute_mean_ndcg(freshness, read_queries(freshness, queries, min_count=1))


def compute_mean_ndcg(assessor: Assessor, queries: list[Query]) -> float:
    ranker, total = create_ranker(assessor, None, Scoring()), 0.0
    for query in queries:
        order = np.array([hit.item for hit in ranker.rank(query.hits, query.time).hits], np.int64)
        total += _compute_dcg(query.gains[order])
    return total / len(queries)


def _parse_query(assessor: Assessor, query: Any) -> Query:
    if not isinstance(query, Mapping) or set(query) - {"at"} != {"hits", "scores", "labels"}:
        actual = list(query) if isinstance(query, Mapping) else query
        raise InputError(f"expected a mapping of hits, scores, labels and optionally at, got {actual!r:.80}.")
    if isinstance(query["hits"], str) or not np.iterable(query["hits"]):
        raise InputError(f"'hits' must be a list of facts, got {query['hits']!r:.80}.")
    rows = assessor.schema.to_rows(query["hits"])
    if len(rows) > MAX_HITS:
        raise InputError(f"at most {MAX_HITS} hits are supported, got {len(rows):,} hits.")
    if len(rows) and np.isnan(assessor.schema.parse(rows).get_numbers("time")).all():
        raise assessor.schema.make_undated_error(rows)
    records = rows.to_records()
    scores, labels = (_parse_numbers(query, key, len(records)) for key in ("scores", "labels"))
    if ((labels < 0) | (labels > MAX_LABEL)).any():
        raise InputError(f"'labels' must be in [0, {MAX_LABEL}], got {query['labels']!r:.80}.")
    gains = 2**labels - 1
    hits = Hits(range(len(records)), records, scores, lambda index: get_text(records[index]))
    now, at = assessor.get_now(), query.get("at")
    query_time = QueryTime(now, now if at is None else assessor.schema.time_parser.parse_instant(at, "at"))
    return Query(hits, gains / (_compute_dcg(np.sort(gains)[::-1]) or 1), query_time)


def _parse_numbers(query: Mapping[str, Any], key: str, count: int) -> Floats:
    with suppress(TypeError, ValueError):
        numbers: Floats = np.array(query[key], float)
        if numbers.shape == (count,) and np.isfinite(numbers).all():
            return numbers
    raise InputError(f"{key!r} must be {count} finite numbers, one per hit, got {query[key]!r:.80}.")


def _compute_dcg(gains: Floats) -> float:
    return float((gains / np.log2(np.arange(len(gains)) + 2)).sum())
