"""The revisions of a document, and the comparison of their content across chunk boundaries."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter

from perishable.text.shingles import ShingledText, hash_shingles, shingle_text

RUN_GAP = 60.0
"""The longest gap, in seconds, between two chunks of one document that were written by one ingestion run."""
MIN_OVERLAP = 0.3
"""The fraction of the shorter text's shingles that two near-duplicates share."""
MIN_COVERAGE = 0.5
"""The fraction of a text's shingles that a copy under another name must have to replace it."""

_IDENTITY_SIZE = 5  # words per shingle when deciding whether a passage is unchanged
_MIN_SHARED_SHINGLES, _MIN_WORD_OVERLAP = 8, 0.6
_MIN_REWRITE_GAP, _MIN_REWRITE_OVERLAP = 1.0, 0.6
_LINK = re.compile(r"(?:\]\(<?|href=[\"']|(?=https?://))(?:\.{0,2}/)*([^\s<>()\[\]\"'`]{0,500}\w)")


@dataclass(eq=False)
class Revision:
    """The known chunks of one version of a document, in any order. `time` is that of its first chunk."""

    source: str
    time: float
    texts: list[str]

    @cached_property
    def chunks(self) -> list[ShingledText]:
        return list(map(shingle_text, self.texts))

    @cached_property
    def title_chunk(self) -> str:
        """The first chunk that starts with a top-level Markdown heading, or ""."""
        return next((text for text in self.texts if text.startswith("# ")), "")

    def count_word(self, word: str) -> int:
        """Return the occurrences of the case-folded `word`. Only chunks that may have it are tokenized."""
        texts = (text for text in self.texts if not text.isascii() or word in text.lower())
        return sum(shingle_text(text).words.count(word) for text in texts)

    def contains(self, text: str) -> bool:
        """Return whether this revision still states `text` and has its link targets, in any formatting."""
        return text in self.texts or (
            self.contains_words(shingle_text(text)) and all(map(self._has_link, _LINK.findall(text)))
        )

    def contains_words(self, passage: ShingledText) -> bool:
        """Return whether each shingle of `passage` lies within a chunk or across a boundary between two."""
        if not passage.vocabulary <= self._vocabulary:  # for most edits, the index need not be built
            return False
        if len(words := passage.exact_words) < _IDENTITY_SIZE:
            return f" {' '.join(words)} " in self._joined_words
        prefixes, suffixes = self._chunk_ends
        return all(
            any(
                tuple(words[start:cut]) in suffixes and tuple(words[cut : start + _IDENTITY_SIZE]) in prefixes
                for cut in range(start + 1, start + _IDENTITY_SIZE)
            )
            for start, shingle in enumerate(hash_shingles(words, _IDENTITY_SIZE))
            if shingle not in self._chunk_indices
        )

    def find_closest(self, passage: ShingledText) -> int | None:
        """Return the index of the chunk that shares the most shingles with `passage`, or None."""
        counts = Counter(map(self._chunk_indices.get, hash_shingles(passage.exact_words, _IDENTITY_SIZE)))
        del counts[None]
        return max(counts, key=counts.__getitem__, default=None)

    def is_replaced_by(self, texts: Sequence[str], gap: float) -> bool:
        """Return whether `texts`, written `gap` seconds after this revision, belong to a later one.

        Within `RUN_GAP` they continue the ingestion run, unless they rewrite its first chunk: then the
        document was edited and ingested again.
        """
        if not _MIN_REWRITE_GAP <= gap <= RUN_GAP:
            return gap > RUN_GAP
        return any(compute_coverage(self.texts[:1], [text]) >= _MIN_REWRITE_OVERLAP for text in texts)

    def _has_link(self, target: str) -> bool:
        """Return whether a link has `target`, or a path to it from another directory."""
        links = self._links
        return f"/{target}" in links or any(
            link.endswith(f"/{target}") or target.endswith(link) for link in links
        )

    @cached_property
    def _vocabulary(self) -> frozenset[str]:
        return frozenset[str]().union(*(chunk.vocabulary for chunk in self.chunks))

    @cached_property
    def _links(self) -> set[str]:
        return {f"/{target}" for target in chain.from_iterable(map(_LINK.findall, self.texts))}

    @cached_property
    def _chunk_indices(self) -> dict[int, int]:
        shingles = (hash_shingles(chunk.exact_words, _IDENTITY_SIZE) for chunk in self.chunks)
        return {shingle: index for index, hashes in enumerate(shingles) for shingle in hashes}

    @cached_property
    def _chunk_ends(self) -> tuple[set[tuple[str, ...]], set[tuple[str, ...]]]:
        """The prefixes and the suffixes of the chunks that are shorter than a shingle."""
        ends = [(chunk.exact_words, length) for chunk in self.chunks for length in range(1, _IDENTITY_SIZE)]
        prefixes = {tuple(words[:length]) for words, length in ends}
        return prefixes, {tuple(words[-length:]) for words, length in ends}

    @cached_property
    def _joined_words(self) -> str:
        return "\n".join(f" {' '.join(chunk.exact_words)} " for chunk in self.chunks)


def split_revisions(source: str, chunks: Iterable[tuple[float, str]]) -> list[Revision]:
    """Group the `(time, text)` chunks of one document into revisions, oldest first."""
    revisions: list[Revision] = []
    previous_time = 0.0
    for time, group in groupby(sorted(chunks, key=itemgetter(0)), key=itemgetter(0)):
        texts = [text for _, text in group]
        if not revisions or revisions[-1].is_replaced_by(texts, time - previous_time):
            revisions.append(Revision(source, time, []))
        revisions[-1].texts += texts
        previous_time = time
    return revisions


def is_near_duplicate(first: ShingledText, second: ShingledText) -> bool:
    """Return whether two texts share `MIN_OVERLAP` of the shorter one's shingles, or most of its words.

    A few shared shingles may be a stock phrase, so they count only between short texts that start alike.
    """
    shared_count = len(first.shingles & second.shingles)
    shorter, longer = sorted((len(first.shingles), len(second.shingles)))
    if shared_count >= _MIN_SHARED_SHINGLES:
        word_count = min(len(first.vocabulary), len(second.vocabulary))
        return (
            shared_count >= MIN_OVERLAP * shorter
            or len(first.vocabulary & second.vocabulary) >= _MIN_WORD_OVERLAP * word_count
        )
    return shared_count >= MIN_OVERLAP * longer > 0 and first.words[:2] == second.words[:2]


def compute_coverage(older_texts: Iterable[str], newer_texts: Iterable[str]) -> float:
    """Return the fraction of the shingles of `older_texts` that `newer_texts` have."""
    shingles = frozenset[int]().union(*(shingle_text(text).shingles for text in older_texts))
    missing = shingles.difference(*(shingle_text(text).shingles for text in newer_texts))
    return 1 - len(missing) / len(shingles) if shingles else 0.0
