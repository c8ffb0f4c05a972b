"""Random facts, which differ at every call so that no cache hides their cost."""

import re
import zlib
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np

from perishable import Freshness
from perishable.planted import planted_history

NOW, RNG = datetime.now(UTC), np.random.default_rng(7)
PREDICATE_COUNT, OBSERVATIONS_PER_CONCEPT, DIMENSIONS = 9, 5, 128


def draw_facts(count):
    """Return `count` facts over 500 days, about five per concept."""
    concepts, values = (
        RNG.integers(count // OBSERVATIONS_PER_CONCEPT, size=count),
        RNG.integers(3, size=count),
    )
    return [
        {"subject": f"s{concept // PREDICATE_COUNT}", "predicate": f"p{concept % PREDICATE_COUNT}"}
        | {"value": f"v{value}", "time": (NOW - timedelta(age)).isoformat()}
        for concept, value, age in zip(concepts, values, RNG.uniform(0, 500, count), strict=True)
    ]


def format_fact(fact):
    return "The {predicate} of {subject} is {value}.".format(**fact)


def draw_question(rows):
    return "What is the {predicate} of {subject}?".format(**rows[RNG.integers(len(rows))])


def draw_planted_history(rows):
    """Return a synthetic history of about `rows` rows, with known shelf lives."""
    return planted_history(subjects=max(2, rows // 450), days=490, seed=RNG.integers(2**32))


def fit_freshness():
    return Freshness.fit(draw_facts(2_000))


def embed_text(text):
    """Return a bag-of-words vector, which is so cheap that it does not dominate a timing."""
    vector = sum(map(_get_word_vector, re.findall(r"\w+", text)))
    return (vector / np.linalg.norm(vector)).tolist()


@cache
def _get_word_vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=DIMENSIONS)
