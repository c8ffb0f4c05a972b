"""Normalization and hashing of names and values.

Each name or value maps to a 64-bit id that is the same in every process, so hits, databases and saved
models join without a shared vocabulary. Id 0 means missing. Ids are stored in users' files, so a change
to their computation needs a new format version and a migration.
"""

import math
import re
import unicodedata
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from perishable.facts.arrays import Ints

type Scalar = str | int | float | None

TOMBSTONE_ID = 1  # the value id of a deletion that names no value

# No leading zeros: 01234 is a postcode, not the number 1234.
_NUMBER = re.compile(
    r"""[+-]?(?:
        (?P<plain> (?:0|[1-9]\d{0,30}) (?:\.\d{1,30})? (?:e[+-]?\d{1,2})? | \.\d{1,30} )
      | (?P<grouped> [1-9]\d{0,2} (?:,\d{3}){1,9} (?:\.\d{1,30})? )
      | (?P<comma> (?:0|[1-9]\d{0,30}|[1-9]\d{0,2}(?:\.\d{3}){1,9}) ,\d{1,30} )
    )""",
    re.VERBOSE | re.ASCII,
)
_PADDED_DECIMAL = re.compile(r"\d+\.\d*[1-9]0+")
_CASE_SENSITIVE_WORD = re.compile(r"\d[A-Za-z]|[a-z][A-Z]\b|/")  # 001a, aB, wiki/Bass
_ASCII_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u02bc\u00b4`", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
)


def to_scalar(raw: Any) -> Scalar:
    """Convert a table cell or metadata value to a JSON scalar. Blank text and NaN become None."""
    if isinstance(raw, str):
        return raw if raw and not raw.isspace() else None
    if isinstance(raw, bool | np.bool_):
        return "true" if raw else "false"
    if isinstance(raw, int | np.integer):
        return int(raw)
    if isinstance(raw, float | np.floating):
        number = float(str(raw))  # a direct cast turns float32's 9.99 into 9.98999977
        return number if math.isfinite(number) else None
    if raw is None or type(raw).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(raw, list | tuple | set | frozenset | np.ndarray):
        return ", ".join(sorted(map(str, raw))) or None
    return raw.isoformat() if isinstance(raw, date) else str(raw)


def to_name(scalar: Scalar) -> str:
    """Return `scalar` as NFC text with whitespace collapsed. 12, 12.0 and "12" all give "12"."""
    if isinstance(scalar, str):
        return " ".join((scalar if scalar.isascii() else unicodedata.normalize("NFC", scalar)).split())
    if isinstance(scalar, float) and scalar.is_integer():
        return str(int(scalar))
    return "" if scalar is None else str(scalar)


def normalize_name(scalar: Scalar) -> str:
    """Return `to_name(scalar)`, case-folded."""
    return to_name(scalar).casefold()


def normalize_subject(scalar: Scalar) -> str:
    """Return the text shared by all typographic variants of a subject.

    Quotes and dashes become ASCII, invisible characters are removed, and NFKC is applied. Case is folded,
    except in words that look like identifiers or paths, which may differ by case alone.
    """
    name = to_name(scalar)
    if not name.isascii() or "`" in name:
        visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
        name = to_name(unicodedata.normalize("NFKC", visible.translate(_ASCII_PUNCTUATION)))
    folded = name.casefold()
    if folded == name or not _CASE_SENSITIVE_WORD.search(name):
        return folded
    return " ".join(word if _CASE_SENSITIVE_WORD.search(word) else word.casefold() for word in name.split())


def to_words(scalar: Scalar) -> str:
    """Return the lower-case words of an identifier such as heartRate or heart_rate_2, space-separated."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", to_name(scalar)).casefold().strip()


def parse_number(text: str) -> Decimal | None:
    """Parse case-folded `text` with a decimal point or a decimal comma. Return None if it is no number."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    if match.lastgroup == "comma":
        return Decimal(text.replace(".", "").replace(",", "."))
    return Decimal(text.replace(",", ""))


def hash_name(name: str) -> int:
    """Return the id of a normalized `name`, which is 0 if it is empty."""
    return xxh3_64_intdigest(name.encode(errors="surrogatepass")) - 2**63 if name else 0


def encode_value(scalar: Scalar) -> tuple[int, int, float]:
    """Return `(value_id, exact_id, number)`. `number` is NaN for text.

    10, "10.0" and "10,0" share a `value_id`, and so do "Mb" and "MB". `exact_id` identifies the original
    spelling if normalization may have changed the meaning, as with case or "3.10", and is 0 otherwise.
    """
    name = to_name(scalar)
    folded = name.casefold()
    number = parse_number(folded)
    if number is None:
        is_lossy = name != folded and folded not in ("true", "false")
        return hash_name(folded), hash_name(name) if is_lossy else 0, math.nan
    exact_id = hash_name(name) if _PADDED_DECIMAL.fullmatch(name) else 0
    return hash_name("{}/{}".format(*number.as_integer_ratio())), exact_id, float(number)


def combine_ids(first: Ints, second: Ints) -> Ints:
    """Return one id for each ordered pair of ids. Where `first` is 0, the result is `second`."""
    return (first ^ (first >> 31)) * 0x2545F4914F6CDD1D + second


def sanitize_text(text: str) -> str:
    """Replace non-printable characters with spaces, so that `text` cannot inject terminal escapes."""
    return "".join(character if character.isprintable() else " " for character in text)
