"""Comparison of passages by shingles (hashes of consecutive words), in any language and without a model."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import batched

import numpy as np

from perishable.facts.arrays import Ints, concatenate_ranges, mark_run_starts
from perishable.text.tokenization import tokenize

_MARKUP = re.compile(
    r"\]\([^()\s]{0,500}(?: \"[^\"\n]{0,200}\")?\)|\{[%{][^{}]{0,200}[%}]\}|&(?:nbsp|amp|quot);"
    r"|<(?:script|style)\b[^<>]{0,500}>[^<]{0,20000}"
    r"|<[/!]?(?:[abipu]|article|body|br|code|div|doctype|DOCTYPE|em|footer|h\d|head|header|html|img"
    r"|kbd|li|link|main|meta|nav|[ou]l|pre|script|section|span|strong|style|t[dhr]|table|tbody|thead|title)"
    r"\b[^<>]{0,500}>"
)
_NUMBER_SYMBOL = re.compile(
    r"[$€£¥₹%<≤≥>-](?:(?<=\d[^<>-])|(?<=\d [$€£¥₹%])|(?<!\w-)(?=\d)|(?<![>-])(?= \d))"
)
_DIGIT_SEPARATOR = re.compile(r"[.,](?<=\d.)(?=\d)")
_MAX_CACHED_LENGTH = 4_000

_SEPARATORS_TO_NUL = bytes(byte if byte > 127 or chr(byte).isalnum() else 0 for byte in range(256))
_PREFIX_MASKS = np.array([*(256**length - 1 for length in range(8)), -1])
_MULTIPLIERS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)  # odd, with well-mixed bits
_FIRST_WIDE_BYTE = 0xE0  # starts a character of three bytes or more in UTF-8, such as a Chinese one
_INDEX_MASK = 2**24 - 1
_BATCH_SIZE, _SKETCH_SIZE, _MAX_PARTNERS, _MAX_HASHED_LENGTH = 1_000, 16, 6, 10_000


class ShingledText:
    """A text as words without markup, punctuation or case, so that a formatting edit does not alter it."""

    def __init__(self, text: str) -> None:
        self.text, self.words = text, tokenize(strip_markup(text))

    @cached_property
    def shingles(self) -> frozenset[int]:
        """The hashes of the word trigrams."""
        return frozenset(hash_shingles(self.words, 3))

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        return frozenset(self.words)

    @cached_property
    def exact_words(self) -> list[str]:
        """`words`, with a token for each sign or unit beside a number: 40 € is not 40 $, and -5 is not 5."""
        text = _DIGIT_SEPARATOR.sub("x", strip_markup(self.text))  # so that 500,000 does not contain 500
        return tokenize(_NUMBER_SYMBOL.sub(lambda match: f" 0x{ord(match[0])} ", text))


_shingle_cached = lru_cache(maxsize=1024)(ShingledText)


def shingle_text(text: str) -> ShingledText:
    """Return `ShingledText(text)`, from a cache if `text` is no longer than a typical chunk."""
    return _shingle_cached(text) if len(text) <= _MAX_CACHED_LENGTH else ShingledText(text)


def strip_markup(text: str) -> str:
    """Return `text` without link targets, template expressions and common HTML markup."""
    return _MARKUP.sub(" ", text)


def hash_shingles(words: Sequence[str], size: int) -> Iterable[int]:
    """Return the hash of each run of `size` words, or one hash of all `words` if there are fewer."""
    if len(words) < size:
        return [hash(tuple(words))] if words else []
    return map(hash, zip(*(words[offset:] for offset in range(size)), strict=False))


def find_similar_pairs(texts: Sequence[str]) -> list[list[int]]:
    """Return the index pairs `[earlier, later]` of the `texts` that share word trigrams, in O(n log n) time.

    Among the texts that share a sampled trigram, each is paired with the next and the last `_MAX_PARTNERS`,
    so that repeated boilerplate does not produce quadratic output.
    """
    batches = enumerate(batched(texts or [""], _BATCH_SIZE, strict=False))
    keys = np.concatenate([_sketch_texts(batch) + i * _BATCH_SIZE for i, batch in batches])
    keys.sort()
    keys = keys[mark_run_starts(keys)]
    owners, starts_trigram = keys & _INDEX_MASK, mark_run_starts(keys & ~_INDEX_MASK)
    followers = np.flatnonzero(~starts_trigram)  # each shares its trigram with the preceding key
    ends = np.append(np.flatnonzero(starts_trigram), len(keys))[starts_trigram.cumsum()[followers]]
    starts = np.maximum(followers + 1, ends - _MAX_PARTNERS)
    earlier = owners[followers - 1] * len(texts)
    last_pairs = earlier.repeat(ends - starts) + owners[concatenate_ranges(starts, ends)]
    pairs, counts = np.unique_counts(np.append(earlier + owners[followers], last_pairs))
    indices = np.column_stack(np.divmod(pairs, max(len(texts), 1)))
    min_counts = np.minimum(np.bincount(owners)[indices].min(axis=1) / 4, 2)
    similar: list[list[int]] = indices[counts >= min_counts].tolist()
    return similar


def _sketch_texts(texts: Sequence[str]) -> Ints:
    """Return about `_SKETCH_SIZE` of the smallest trigram hashes of each text, as in bottom-k MinHash.

    The low bits of each hold the index of its text. A word is its first eight bytes, read as an integer.
    """
    normalized = (unicodedata.normalize("NFKC", f" {text[:_MAX_HASHED_LENGTH]}") for text in texts)
    encoded = [text.lower().encode(errors="replace") for text in normalized]
    data = np.frombuffer(b"".join([*encoded, bytes(8)]).translate(_SEPARATORS_TO_NUL), np.uint8)
    word_starts = 1 + np.flatnonzero((data[1:] >= _FIRST_WIDE_BYTE) | ((data[1:] > 0) & (data[:-1] == 0)))
    windows = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
    words = windows[word_starts] & _PREFIX_MASKS.take(np.diff(word_starts, append=len(data)), mode="clip")
    word_counts = np.diff(word_starts.searchsorted(np.cumsum([0, *map(len, encoded)])))
    owners = np.arange(len(texts)).repeat(word_counts)
    first, second, third = (words * multiplier for multiplier in _MULTIPLIERS)
    hashes, limits = first[:-2] ^ second[1:-1] ^ third[2:], 2.0**64 * _SKETCH_SIZE / word_counts[owners[2:]]
    is_kept = (owners[:-2] == owners[2:]) & (hashes.view(np.uint64) < limits)
    keys: Ints = (hashes & ~_INDEX_MASK | owners[2:])[is_kept]
    return keys
