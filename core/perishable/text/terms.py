"""Reduces text to index terms, so that "€12.00" matches "twelve euros" and "packed" matches "packing"."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import chain, filterfalse

from dateutil.parser import parserinfo

from perishable.text.quantities import CURRENCY_NAMES, DENOMINATORS, MONTHS, normalize_numbers
from perishable.text.tokenization import STOP_WORDS, stem_word, tokenize

# Stop words that are values if capitalized like this, or if they end a statement ("the site is up").
_PROPER_NOUNS = ("Don", "IT", "May", "US", "Will")
_CASE_SENSITIVE = re.compile(rf"({'|'.join(_PROPER_NOUNS)}|\dM)\b")
_FINAL_PARTICLES = frozenset({"a", "in", "on", "out", "over", "up"})
_PUNCTUATION = " \0\n.,;:!?()[]*\"'"
_SYNONYMS = {
    name.lower(): names[-1].lower() for names in parserinfo.MONTHS + parserinfo.WEEKDAYS for name in names
}
_SYMBOL_NAMES = str.maketrans(
    {symbol: f" {name} " for symbol, name in (CURRENCY_NAMES | {"%": "percent", "°": "degree"}).items()}
)
_DIGIT, _DIACRITIC = re.compile(r"\d"), re.compile(r"[\u0300-\u036f]")
_NUMBER = re.compile(r"(?<![a-z\d])v?(\d+(?:[.:]\d+)*)")
_SPACED_DIGIT_GROUP = re.compile(r"\d[ \xa0\u202f]\d{3}(?!\d)")
_INTEGER_OR_CODE = re.compile(r"\d+|(?!v)[a-z]+\d[a-z\d]*", re.ASCII | re.IGNORECASE)
_NUMBER_PART = "#"
_MAX_CACHE_SIZE, _MAX_CACHED_WORD_LENGTH = 50_000, 200


def to_lower_case(text: str) -> str:
    """Return `text` in lower case, except where case carries meaning: "US", "May", "5M"."""
    if not _CASE_SENSITIVE.search(text):
        return text.lower()
    return "".join(
        part if index % 2 else part.lower() for index, part in enumerate(_CASE_SENSITIVE.split(text))
    )


def extract_terms(text: str) -> list[str]:
    """Return the stems of the content words of `text` and its normalized numbers, in order."""
    terms = _convert_words(text.split())
    if _NUMBER_PART in terms or _SPACED_DIGIT_GROUP.search(text):
        terms = [term for term in _convert_words(normalize_numbers(text).split()) if term != _NUMBER_PART]
    if (last_word := text.rstrip(_PUNCTUATION).rpartition(" ")[2].lower()) in _FINAL_PARTICLES:
        terms.append(last_word)
    return terms


def extract_names(text: str) -> set[str]:
    """Return the alphabetic terms that `text` capitalizes, except for months."""
    return set(filter(str.isalpha, _convert_words(filterfalse(str.islower, text.split())))) - MONTH_TERMS


def select_numeric(terms: set[str]) -> set[str]:
    """Return the terms that contain a digit: numbers, times and codes such as B12."""
    return set(filter(_DIGIT.search, filterfalse(str.isalpha, terms)))


def _convert_words(words: Iterable[str]) -> list[str]:
    return list(chain.from_iterable(map(_term_cache.__getitem__, words)))


class _TermCache(dict[str, tuple[str, ...]]):
    """Maps a word to its terms. A lookup takes half as long as a call through `lru_cache`."""

    cache_clear = dict.clear  # for `clear_caches`

    def __missing__(self, word: str) -> tuple[str, ...]:
        if len(self) >= _MAX_CACHE_SIZE:
            self.clear()
        terms = _convert_word(word)
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            self[word] = terms
        return terms


def _convert_word(word: str) -> tuple[str, ...]:
    """Return the terms of `word`, preceded by `_NUMBER_PART` if it may belong to a multi-word number."""
    if (stripped := word.strip(_PUNCTUATION)) in _PROPER_NOUNS:
        return (stripped.lower(),)
    if _INTEGER_OR_CODE.fullmatch(stripped):  # these are seldom in the cache
        return (stripped.lower().lstrip("0") or "0",)
    if stripped.lower() in DENOMINATORS:
        return _NUMBER_PART, stem_word(stripped.lower())
    normalized = normalize_numbers(word)
    if len(words := normalized.split()) > 1:
        return tuple(_convert_words(words))
    is_spelled = not _DIGIT.search(word) and re.search(r"[2-9]\d|100", normalized)
    terms = [_NUMBER_PART] if is_spelled or stripped.lower() in ("am", "pm") else []
    folded = _DIACRITIC.sub("", unicodedata.normalize("NFKD", normalized.casefold())).translate(_SYMBOL_NAMES)
    for index, part in enumerate(_NUMBER.split(folded)):
        if index % 2:
            terms.append(part.removesuffix(".0"))
        elif part:
            tokens = filterfalse(STOP_WORDS.__contains__, tokenize(part))
            terms += (stem_word(_SYNONYMS.get(token, token)) for token in tokens)
    return tuple(terms)


_term_cache = _TermCache()
MONTH_TERMS = set(_convert_words(MONTHS))
