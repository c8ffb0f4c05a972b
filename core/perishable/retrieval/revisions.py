"""Selection of a document's latest revision, so that ranking time does not grow with its revisions."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from perishable.evidence.assessor import CLOCK_SKEW
from perishable.facts.arrays import Array, Floats
from perishable.facts.rows import parse_time_column
from perishable.facts.schema import Schema
from perishable.retrieval.candidates import ConceptKey, Metadata
from perishable.retrieval.hits import Hits
from perishable.text.duplicates import RUN_GAP


def parse_times(schema: Schema, metadata: Metadata) -> Floats:
    """Return each record's time in seconds since 1970, or NaN."""
    return parse_time_column(schema.get_column(metadata, "time"), schema.time_parser)[0]


def mask_latest_revision(times: Floats, at: float) -> Array:
    """Return which chunks of one document belong to its latest revision at `at`, or are undated."""
    past = np.sort(times[times <= at])
    start = past[1:][past[1:] - past[:-1] > RUN_GAP].max(initial=-np.inf)
    return ~((times < start) | (times > at + CLOCK_SKEW))


def collapse_revisions[T](
    schema: Schema, hits: Hits[T], concepts: list[ConceptKey | None], at: float
) -> Hits[T]:
    """Return `hits`, whose keys are `concepts`, without the chunks that later revisions at `at` replace.

    Of a keyed document, the latest revision and the most relevant chunk remain. Of an unkeyed passage's
    identical copies from one source, the latest remains, with their best relevance.
    """
    names = ("source", *(schema.scope or schema.find_tenant_keys(set[str]().union(*hits.metadata))))
    sources, *scopes = (list(map(str, schema.get_column(hits.metadata, name))) for name in names)
    identities = [
        concept or (hits.get_text(index), sources[index], None) for index, concept in enumerate(concepts)
    ]
    keys = list(zip(identities, *scopes, strict=True))
    if len(set(keys)) == len(hits):
        return hits
    times, relevance, keep = (
        parse_times(schema, hits.metadata),
        hits.relevance.copy(),
        np.ones(len(hits), bool),
    )
    groups = defaultdict(list)
    for index in np.flatnonzero(times <= at).tolist():
        groups[keys[index]].append(index)
    for (identity, *_), group in groups.items():
        if len(identity) == 2 or len(group) == 1:
            continue
        best, is_document = max(group, key=relevance.item), len(identity) == 1
        kept = best if is_document else max(group, key=times.item)
        keep[group] = is_document and mask_latest_revision(times[group], at)
        keep[kept], relevance[kept] = True, relevance[best]
    return replace(hits, relevance=relevance).take(np.flatnonzero(keep).tolist())
