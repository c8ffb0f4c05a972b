"""Finds the documents that are older copies of others, and the sentences in which they differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import filterfalse, islice
from typing import NamedTuple

from perishable.text.duplicates import MIN_COVERAGE, MIN_OVERLAP, Revision, compute_coverage
from perishable.text.relations import COPY_GAP, Relation, classify_order, classify_relation, parse_name
from perishable.text.shingles import ShingledText, find_similar_pairs
from perishable.text.tokenization import split_sentences

MAX_DIFFERENCES = 20
_MAX_CANDIDATES, _MAX_COMPARED_SENTENCES, _MAX_PRINTED_DIFFERENCES = 5, 200, 3
_BLOCK_START = re.compile(r"\n(?= {0,8}(?:[-*+|#]|\d{1,3}\.) )")


class Difference(NamedTuple):
    """An edited sentence. `old` is empty for an addition, and `new` for a removal."""

    old: str
    new: str


@dataclass(frozen=True)
class OlderCopy:
    """A document whose text mostly recurs in a newer one.

    Attributes:
        newer_source: Equal to `source` if a store still holds an old revision of the document.
        overlap: The fraction of the older document's word trigrams that the newer one has.
        differences: At most `MAX_DIFFERENCES`, edits first. Empty if only the formatting differs.
    """

    source: str
    modified: datetime
    newer_source: str
    newer_modified: datetime
    overlap: float
    differences: list[Difference]

    def format_comparison(self, relation: str) -> Iterator[str]:
        """Yield a line that joins the two documents with `relation`, and then the first differences."""
        newer = f"{self.newer_source} ({self.newer_modified.date()})"
        yield f"{self.source} ({self.modified.date()}) {relation} {newer}"
        for difference in self.differences[:_MAX_PRINTED_DIFFERENCES]:
            yield from (f"  {sign} {text[:400]}" for sign, text in zip("-+", difference, strict=True) if text)
        if (count := len(self.differences) - _MAX_PRINTED_DIFFERENCES) > 0:
            yield f"  ({count} more in the JSON and the HTML report)"


def find_copies(revisions: Iterable[Revision]) -> Iterator[tuple[Revision, OlderCopy, bool]]:
    """Yield each document that resembles a newer one, the comparison, and whether it is certainly a copy."""
    documents = sorted(revisions, key=_get_sort_key)
    owners = [index for index, document in enumerate(documents) for _ in document.texts]
    pairs = find_similar_pairs([text for document in documents for text in document.texts])
    shared_chunks: dict[int, Counter[int]] = defaultdict(Counter)
    for chunk, newer_index in dict.fromkeys((older, owners[newer]) for older, newer in pairs):
        if owners[chunk] != newer_index:
            shared_chunks[owners[chunk]][newer_index] += 1
    for index, counts in shared_chunks.items():
        older, min_count = documents[index], MIN_OVERLAP * len(documents[index].texts)
        candidates = [newer for newer, count in counts.most_common(_MAX_CANDIDATES) if count >= min_count]
        relations = {newer: _classify_copy(older, documents[newer]) for newer in sorted(candidates)[::-1]}
        if (relation := max(relations.values(), default=Relation.NONE)) >= Relation.UNCERTAIN:
            newer = documents[max(relations, key=relations.__getitem__)]
            yield older, compare_revisions(older, newer), relation is Relation.REVISION


def _get_sort_key(document: Revision) -> tuple[object, ...]:
    """Archived copies and drafts sort first. Files of the same hour are ordered by their names."""
    name = parse_name(document.source)
    return -name.inactive_count, document.time // COPY_GAP, name.rank, name.version, name.date, name.text


def _classify_copy(older: Revision, newer: Revision) -> Relation:
    if compute_coverage(older.texts, newer.texts) < MIN_COVERAGE:
        return Relation.NONE
    order = Relation.REVISION if older.texts == newer.texts else classify_order(older, newer)
    # A revision caches its words, so temporary copies keep the memory of a large audit low.
    relation = classify_relation(replace(older), replace(newer), older.texts[0], newer.texts[0])
    return min(relation, order or Relation.UNCERTAIN)


def compare_revisions(older: Revision, newer: Revision) -> OlderCopy:
    """Return the overlap of two revisions and the sentences in which they differ."""
    old_time, new_time = (datetime.fromtimestamp(revision.time, UTC) for revision in (older, newer))
    removed, added = _find_missing_sentences(older, newer), _find_missing_sentences(newer, older)
    differences = []
    for old in removed:
        new = max(added, key=lambda sentence: _compute_jaccard(old, sentence), default=None)
        if new and _compute_jaccard(old, new) >= MIN_OVERLAP:
            differences.append(Difference(old.text, added.pop(added.index(new)).text))
        else:
            differences.append(Difference(old.text, ""))
    differences += [Difference("", new.text) for new in added]
    differences = sorted(differences, key=all, reverse=True)[:MAX_DIFFERENCES]
    overlap = compute_coverage(older.texts, newer.texts)
    return OlderCopy(older.source, old_time, newer.source, new_time, overlap, differences)


def _compute_jaccard(first: ShingledText, second: ShingledText) -> float:
    return len(first.vocabulary & second.vocabulary) / len(first.vocabulary | second.vocabulary)


def _find_missing_sentences(revision: Revision, other: Revision) -> list[ShingledText]:
    """Return the first sentences of `revision` that `other` does not state."""
    other, kept_texts = replace(other), set(other.texts)
    changed = (_BLOCK_START.sub("\n\n", text) for text in revision.texts if text not in kept_texts)
    sentences = dict.fromkeys(" ".join(part.split()) for text in changed for part in split_sentences(text))
    missing = list(islice(filterfalse(other.contains, sentences), _MAX_COMPARED_SENTENCES))
    # Overlapping chunks repeat fragments of a sentence.
    whole = (ShingledText(text) for text in missing if sum(text in sentence for sentence in missing) == 1)
    return [sentence for sentence in whole if sentence.words]
