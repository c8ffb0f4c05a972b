"""Monthly prices of two products, whose texts repeat and do not hold their dates."""

import re
import zlib
from datetime import UTC, datetime, timedelta

import numpy as np

from perishable import Freshness

SIZE = 256
QUESTION = "What was the price of Vela in March 2019?"
ROWS = [
    (
        f"The price of {subject} is {10 + month % 3} euros.",
        {
            "subject": subject,
            "predicate": "price",
            "value": 10 + month % 3,
            "published": f"{year}-{month:02}-10",
        },
    )
    for subject in ("Vela", "Orvik")
    for year in range(2017, 2022)
    for month in range(1, 13)
]


def make_freshness():
    now = datetime(2026, 9, 1, tzinfo=UTC)
    return Freshness({"price": timedelta(days=90)}, keys={"time": "published"}, clock=lambda: now)


def embed_bag_of_words(text):
    indices = [zlib.crc32(word.encode()) % SIZE for word in re.findall(r"\b[a-z]+", text.lower())]
    counts = np.bincount(indices, minlength=SIZE)
    return (counts / np.linalg.norm(counts)).tolist()


def get_subject_and_date(metadata):
    return metadata["subject"], metadata["published"]
