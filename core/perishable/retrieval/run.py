"""The interface between a search and the guarded run that it is part of."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from perishable.evidence.assessor import Assessor
from perishable.evidence.record import Evidence, get_text
from perishable.facts.schema import Schema
from perishable.facts.table import Fact
from perishable.facts.values import Scalar, to_name, to_scalar
from perishable.text.terms import extract_terms

MIN_CHUNK_COUNT = 4

type ScoreTexts = Callable[[list[str]], Sequence[float] | None]
"""Returns each text's similarity to the question, or None if there is no embedder."""


@dataclass(frozen=True)
class Refresh:
    """What `reacquire` returned for one request.

    Attributes:
        facts: The fetched facts. Empty if the document was deleted.
        failing_texts: The texts of the hits that they were fetched for. Empty after an empty retrieval.
        keyed: Whether those hits have a concept, through which the facts supersede or confirm them.
        document: The document key and scope keys of a document whose whole content is `facts`.
    """

    facts: tuple[Fact, ...]
    failing_texts: tuple[str, ...]
    keyed: bool = False
    document: Mapping[str, Scalar] | None = None


class Run(Protocol):
    """A guarded run, as a search sees it. In shadow mode, searches extend `live_evidence`."""

    as_of: Any
    refreshed: Sequence[Refresh]
    live_evidence: list[Evidence]

    def record_search(
        self,
        freshness: Assessor,
        evidence: Sequence[Evidence],
        withheld: Sequence[Evidence] = (),
        annotations: Sequence[object] = (),
    ) -> None:
        """Record the result of one search.

        Args:
            freshness: The assessor that the search used.
            evidence: The evidence of each returned hit.
            withheld: Evidence that the answer needs but that the search did not return.
            annotations: For each returned hit, the object that identifies it later: its
                `metadata["freshness"]`, or its `metadata` if the hit is returned unchanged.
        """


def merge_refreshed(
    texts: Sequence[str],
    metadata: Sequence[Mapping[str, Any]],
    relevance: Sequence[float],
    refreshed: Sequence[Refresh],
    schema: Schema,
    question: str,
    score_texts: ScoreTexts | None = None,
) -> tuple[list[Fact], list[float], list[int]]:
    """Give fetched facts the relevance of the hits that they replace.

    A refresh for hits that this search did not find is ignored, so it cannot bypass the search's filter.

    Returns:
        The facts to add, their relevance, and the indices of the hits to keep.
    """
    facts: list[Fact] = []
    fact_relevance: list[float] = []
    removed: set[int] = set()
    order = sorted(range(len(texts)), key=relevance.__getitem__, reverse=True)
    for refresh in refreshed:
        if refresh.document:
            indices = [index for index in order if _has_keys(metadata[index], refresh.document, schema)]
        else:
            indices = [index for index in order if texts[index] in refresh.failing_texts]
        if refresh.failing_texts and not indices:
            continue
        selected = select_facts(refresh, [texts[index] for index in indices], question, score_texts)
        scores = [relevance[index] for index in indices or order[:1]] or [1.0]
        facts += selected
        fact_relevance += (scores[min(rank, len(scores) - 1)] for rank in range(len(selected)))
        removed.update(() if refresh.keyed else indices)
    return facts, fact_relevance, [index for index in range(len(texts)) if index not in removed]


def select_facts(
    refresh: Refresh, replaced_texts: Sequence[str], question: str, score_texts: ScoreTexts | None = None
) -> list[Fact]:
    """Return the facts of `refresh` that replace `replaced_texts`: a document's most relevant chunks."""
    if not (refresh.document and refresh.facts):
        return list(refresh.facts)
    texts = list(map(get_text, refresh.facts))
    if (scores := score_texts(texts) if score_texts else None) is None:
        scores = _score_lexically(texts, question, replaced_texts)
    order = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)
    return [refresh.facts[index] for index in order[: max(len(replaced_texts), MIN_CHUNK_COUNT)]]


def _has_keys(metadata: Mapping[str, Any], expected: Mapping[str, Scalar], schema: Schema) -> bool:
    record = schema.rename_keys(metadata)
    return all(to_name(to_scalar(record.get(key))) == to_name(value) for key, value in expected.items())


def _score_lexically(texts: list[str], question: str, replaced_texts: Sequence[str]) -> list[float]:
    """Return each text's IDF-weighted recall of `question`, plus its Jaccard similarity to a replaced text.

    The second term preserves what the store's embedder found, without calling it.
    """
    query, *chunks = (set(extract_terms(text)) for text in (question, *texts))
    replaced = [set(extract_terms(text)) for text in replaced_texts]
    counts = Counter(term for chunk in chunks for term in chunk & query)
    idf = {term: math.log1p(len(chunks) / count) for term, count in counts.items()}
    return [
        sum(idf[term] for term in chunk & query) / (sum(idf.values()) or 1)
        + max((len(chunk & old) / (len(chunk | old) or 1) for old in replaced), default=0)
        for chunk in chunks
    ]
