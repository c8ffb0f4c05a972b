"""Sentence segmentation, word tokenization and stemming for the whole package."""

import unicodedata
from functools import lru_cache

import regex
import sentencex
from Stemmer import Stemmer

STOP_WORDS = frozenset(
    """
    a about above after again all also although am an and another answer any are aren as at be because been
    before being below between both but by can cannot could couldn current currently d did didn do does doesn
    doing don during each either else even ever every few for from get gets got had has hasn have having
    he hence her here hers him his how however i if in into is isn it its itself just know let like ll m make
    many may me might more most much must my need needs neither no nor not now of ok okay on once only or
    other our out over own per please quite re really s same shall she should since so some still such sure t
    than that the their them then there therefore these they this those though through thus to too true false
    under until up us use used uses using ve very via was wasn we well were what when where whether which
    while who whom whose why will with within without won would yes yet you your
    """.split()  # noqa: SIM905
)
"""English function words, as `tokenize` returns them."""

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The contents of a `regex` character class for the scripts that put no spaces between words."""

_TOKEN = regex.compile(
    rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]+",
    regex.VERSION1,
)
_SEPARATORS_TO_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))
_MAX_STEMMED_LENGTH = 40


def split_sentences(text: str) -> list[str]:
    """Return the non-empty sentences of `text`, stripped of surrounding whitespace.

    Sentence terminators of every script are recognized. Decimal points, initials and English abbreviations
    do not end a sentence. A blank line does, but a single line break does not, so hard-wrapped text is safe.
    """
    encodable = text.encode(errors="replace").decode()  # sentencex rejects lone surrogates
    return [sentence for segment in sentencex.segment("en", encodable) if (sentence := segment.strip())]


def tokenize(text: str, *, casefold: bool = True) -> list[str]:
    """Return the runs of letters and digits in `text`, in order and in Unicode form NFKC.

    Scripts without spaces between words (Chinese, Japanese, Thai) yield one token per character.
    Punctuation always separates tokens, so "12.50" yields "12" and "50".
    """
    text = unicodedata.normalize("NFKC", text)
    if casefold:
        text = text.casefold()
    # Splitting at ASCII separators first is ten times faster than matching `_TOKEN` against the whole text.
    words = text.encode(errors="replace").translate(_SEPARATORS_TO_SPACES).decode().split()
    if text.isascii():
        return words
    return [token for word in words for token in ((word,) if word.isascii() else _TOKEN.findall(word))]


def stem_word(word: str) -> str:
    """Return the English Snowball stem of a case-folded `word`. Words in other scripts are unchanged."""
    return _stem_cached(word) if len(word) <= _MAX_STEMMED_LENGTH else word


def extract_stems(text: str) -> list[str]:
    """Return the stems of the tokens of `text` that are not in `STOP_WORDS`, in order."""
    return [stem_word(token) for token in tokenize(text) if token not in STOP_WORDS]


@lru_cache(maxsize=32_768)
def _stem_cached(word: str) -> str:
    stem: str = Stemmer("english", 0).stemWord(word)  # an instance must not be shared between threads
    return stem
