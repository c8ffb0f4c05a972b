"""Finds, among the candidates for a question, the newer chunk that stands for an older one."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from perishable.text.duplicates import (
    MIN_COVERAGE,
    MIN_OVERLAP,
    Revision,
    compute_coverage,
    is_near_duplicate,
    split_revisions,
)
from perishable.text.passages import Passage
from perishable.text.relations import COPY_GAP, Relation, classify_order, classify_relation, parse_name
from perishable.text.shingles import ShingledText, find_similar_pairs, shingle_text
from perishable.text.sources import Origin
from perishable.text.tokenization import STOP_WORDS, tokenize

_MAX_EXHAUSTIVE_COUNT = 200  # more passages are searched through an index
_MAX_WITNESSES = 8  # the chunks of a revision that are searched for its successor
_MIN_SHARED_SHINGLES, _MIN_TERMS, _MIN_MATCHED_FRACTION = 4, 3, 0.8
_MIN_UNNAMED_LENGTH = 120  # characters; shorter text without a document is a note, which stands
_get_time = attrgetter("time")


class Link(NamedTuple):
    """A chunk of `revision`, which replaces another chunk if `is_certain` and is otherwise ranked before it.

    Attributes:
        is_named: Whether it precedes the other chunk because the question names its path, and not its date.
    """

    successor: Passage
    revision: Revision
    is_certain: bool = False
    is_named: bool = False


class SuccessorFinder:
    """The dated passages of one scope, grouped into revisions.

    Args:
        passages: In descending relevance.
        origins: The origin of each passage that is a document's chunk.
        question: If given, a chunk that lacks terms of it which an older one has does not replace that one.
    """

    def __init__(self, passages: Sequence[Passage], origins: Mapping[Passage, Origin], question: str | None):
        self._origins, self._question_words = origins, set(tokenize(question or ""))
        self._terms = self._question_words - STOP_WORDS
        self._documents: dict[Passage, list[Passage]] = {}  # the chunks of each passage's document
        by_origin: dict[Origin | None, list[Passage]] = defaultdict(list)
        for passage in passages:
            origin = origins.get(passage)
            if not math.isnan(passage.time) and (origin or len(passage.text) >= _MIN_UNNAMED_LENGTH):
                self._documents[passage] = by_origin[origin] if origin and origin.is_unique else []
                self._documents[passage].append(passage)
        self._newest_first = sorted(self._documents, key=_get_time, reverse=True)
        chunks = filter(origins.__contains__, self._newest_first)
        self._names = {chunk: parse_name(origins[chunk].label) for chunk in chunks}
        self._named_chunks = [chunk for chunk, name in self._names.items() if name.words & self._terms]
        self._max_rank = max((name.rank for name in self._names.values()), default=-1)
        self._latest: dict[tuple[Origin, float], Revision] = {}
        self._matches: dict[Passage, tuple[Revision | None, bool]] = {}
        self._revisions: dict[Passage, Revision] = {}
        self.chunks: dict[Revision, list[Passage]] = defaultdict(list)

    def get_revision(self, passage: Passage) -> Revision:
        """Return the revision that a dated `passage` belongs to."""
        if passage not in self._revisions:
            chunks, origin = self._documents[passage], self._origins.get(passage)
            source = origin.label if origin else str(passage.metadata.get("source") or "")
            revisions = split_revisions(source, [(chunk.time, chunk.text) for chunk in chunks])
            for chunk in sorted(chunks, key=_get_time):  # the order of `Revision.texts`
                self._revisions[chunk] = revisions[bisect_right(revisions, chunk.time, key=_get_time) - 1]
                self.chunks[self._revisions[chunk]].append(chunk)
        return self._revisions[passage]

    def find_successor(self, passage: Passage) -> Link | None:
        """Return a link to a later revision that replaces `passage`, or else to one that may.

        Under a `document` key, any later revision does. Otherwise it needs a near-duplicate of `passage`,
        or, since a rewritten passage has none, of another chunk of its revision.
        """
        if passage not in self._documents:
            return None
        older = self.get_revision(passage)
        if passage.document_id and older.time < (latest := self._find_latest_revision(passage)).time:
            return Link(self._select_chunk(passage, latest), latest, is_certain=True)
        newer, is_certain = self._match_revision(passage)
        for witness in () if is_certain else self.chunks[older][:_MAX_WITNESSES]:
            later, is_witnessed = self._match_revision(witness)
            if later and is_witnessed and self._is_whole_copy(passage, older, later):
                newer, is_certain = later, True
                break
        if not is_certain and (sibling := self._find_named_sibling(passage)):
            return Link(sibling, self.get_revision(sibling), is_named=True)
        return Link(self._select_chunk(passage, newer), newer, is_certain) if newer else None

    def are_siblings(self, passage: Passage, other: Passage) -> bool:
        """Return whether two chunks apply one template to different subjects or periods."""
        is_chunk = passage in self._origins and self._documents.keys() >= {passage, other}
        if not is_chunk or self._documents[passage] is self._documents[other]:
            return False
        if not is_near_duplicate(shingle_text(passage.text), shingle_text(other.text)):
            return False
        revisions = self.get_revision(passage), self.get_revision(other)
        return classify_relation(*revisions, passage.text, other.text) <= Relation.SERIES

    def _find_named_sibling(self, passage: Passage) -> Passage | None:
        """Return a near-duplicate whose path has a term of the question in place of a word of its own path.

        An embedder does not see paths, so it cannot tell oslo/travel.md from madrid/travel.md.
        """
        own_words = parse_name(self.get_revision(passage).source).words
        for other in self._named_chunks:
            words = self._names[other].words
            terms = (words - own_words) & self._terms
            is_named = len(words ^ own_words) == 2 * len(terms) > 0 and not (own_words - words) & self._terms
            texts = map(shingle_text, (passage.text, other.text))
            if is_named and self._has_lost_terms(other, passage) and is_near_duplicate(*texts):
                return other
        return None

    def _find_latest_revision(self, passage: Passage) -> Revision:
        if (key := (self._origins[passage], passage.at)) not in self._latest:
            chunks = [chunk for chunk in self._documents[passage] if chunk.time <= passage.at]
            latest = max(chunks, key=_get_time) if chunks else min(self._documents[passage], key=_get_time)
            self._latest[key] = self.get_revision(latest)
        return self._latest[key]

    def _is_whole_copy(self, passage: Passage, older: Revision, newer: Revision) -> bool:
        """Return whether `newer` replaces all of `older`. One shared chunk, such as a footer, does not."""
        return older.source == newer.source or (
            compute_coverage(older.texts, newer.texts) >= MIN_COVERAGE
            and not self._has_lost_terms(passage, self.chunks[newer][0])
            and not self.are_siblings(passage, self._select_chunk(passage, newer))
        )

    def _match_revision(self, passage: Passage) -> tuple[Revision | None, bool]:
        """Return the newest revision that certainly replaces `passage`, or else the newest that may."""
        if passage in self._matches:
            return self._matches[passage]
        possible = None
        for other in self._find_candidates(passage):
            if other.time <= passage.at and (relation := self._compare(passage, other)):
                if relation is Relation.REVISION:
                    return self._matches.setdefault(passage, (self.get_revision(other), True))
                possible = possible or self.get_revision(other)
        return self._matches.setdefault(passage, (possible, False))

    def _compare(self, passage: Passage, other: Passage) -> Relation:
        """Return the relation of `passage` to `other`, as a possible successor."""
        is_same_document = self._documents[passage] is self._documents[other]
        older, newer = self.get_revision(passage), self.get_revision(other)
        if not (order := newer.time > older.time if is_same_document else classify_order(older, newer)):
            return Relation.NONE
        old, new = shingle_text(passage.text), shingle_text(other.text)
        is_duplicate, is_shared_answer = is_near_duplicate(old, new), self._is_shared_answer(old, new)
        if not (is_duplicate or is_shared_answer):
            return Relation.NONE
        if is_same_document:
            return Relation.REVISION if is_duplicate else Relation.UNCERTAIN
        if self._has_lost_terms(passage, other):
            return Relation.NONE
        # Two messages from one channel, or two passages without a source, are not copies of a document.
        is_named = passage in self._origins or "" != older.source != newer.source != ""
        min_coverage = MIN_OVERLAP if is_shared_answer else MIN_COVERAGE
        is_copy = is_named and any(
            compute_coverage([passage.text], texts) >= min_coverage for texts in ([other.text], newer.texts)
        )
        relation = classify_relation(older, newer, passage.text, other.text)
        return min(Relation(order), relation, Relation.REVISION if is_copy else Relation.UNCERTAIN)

    def _is_shared_answer(self, old: ShingledText, new: ShingledText) -> bool:
        """Return whether two texts have nearly all terms of the question, and share some phrases."""
        matched_count = len(self._terms & old.vocabulary & new.vocabulary)
        return (
            matched_count >= max(_MIN_TERMS, _MIN_MATCHED_FRACTION * len(self._terms))
            and len(old.shingles & new.shingles) >= _MIN_SHARED_SHINGLES
        )

    def _has_lost_terms(self, passage: Passage, other: Passage) -> bool:
        """Return whether `passage`, its title or its path has a query term that `other`'s revision lacks.

        A number in the text does not count, since it may be the old value. One in the path counts even if
        that revision mentions it, as a report mentions the previous year.
        """
        older, newer = self.get_revision(passage), self.get_revision(other)
        terms = self._terms - parse_name(newer.source).words
        path_terms = terms & parse_name(older.source).words
        words = shingle_text(passage.text).vocabulary.union(tokenize(older.title_chunk.partition("\n")[0]))
        text_terms = {term for term in terms & words if not term.isnumeric()}
        has_period = any(term[-1].isdigit() for term in path_terms)
        missing = (path_terms | text_terms) - shingle_text(other.text).vocabulary
        return has_period or not all(map(newer.count_word, missing))

    def _select_chunk(self, passage: Passage, revision: Revision) -> Passage:
        """Return the chunk of `revision` that took over the part of `passage` that the question is about."""
        chunks = self.chunks[revision]
        if len(chunks) > _MAX_EXHAUSTIVE_COUNT:
            return chunks[revision.find_closest(shingle_text(passage.text)) or 0]
        if same := next((chunk for chunk in chunks if chunk.text == passage.text), None):
            return same
        old = shingle_text(passage.text)
        terms = old.vocabulary & self._question_words

        def score_chunk(chunk: Passage) -> tuple[int, int]:
            new = shingle_text(chunk.text)
            return len(terms & new.vocabulary), len(old.shingles & new.shingles)

        return max(chunks, key=score_chunk) if len(chunks) > 1 else chunks[0]

    def _find_candidates(self, passage: Passage) -> Iterator[Passage]:
        """Yield the passages that may follow `passage` and share more than a stock phrase, newest first."""
        name, shingles = parse_name(self.get_revision(passage).source), shingle_text(passage.text).shingles
        # Only a name can place a copy before one with the same or an earlier date.
        earliest = passage.time - COPY_GAP * (name.rank < self._max_rank)
        if name.inactive_count or name.version or name.date:
            earliest = -math.inf
        min_count = min(_MIN_SHARED_SHINGLES, MIN_OVERLAP * len(shingles))
        is_exhaustive = len(self._documents) <= _MAX_EXHAUSTIVE_COUNT
        for other in self._newest_first if is_exhaustive else self._similar_passages[passage]:
            if other.time <= earliest:
                return
            if other.time > passage.time or self._documents[other] is not self._documents[passage]:
                others = shingle_text(other.text).shingles
                if not shingles.isdisjoint(others) and len(shingles & others) >= min_count:
                    yield other

    @cached_property
    def _similar_passages(self) -> dict[Passage, list[Passage]]:
        passages, similar = self._newest_first[::-1], defaultdict(list)
        for older, newer in reversed(find_similar_pairs([passage.text for passage in passages])):
            similar[passages[older]].append(passages[newer])
            similar[passages[newer]].append(passages[older])  # an archived copy may have the later date
        return similar
