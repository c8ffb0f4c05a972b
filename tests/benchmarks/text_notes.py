"""The text model's accuracy on model-labelled notes that it was not trained on.

Usage: python tests/benchmarks/text_notes.py scripts/data
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from perishable import Freshness
from perishable.text import TextModel

RELATIONS = {">": "replaces", "=": "repeats", "+": "adds", "~": "other subject"}
DAYS_PER_UNIT = {"h": 1 / 24, "d": 1, "w": 7, "m": 30, "y": 365}


def read_lines(path):
    return [line.split(" | ") for line in path.read_text("utf-8").splitlines() if not line.startswith("#")]


def report_links(model, path):
    rows = []
    for line in read_lines(path):
        (_, first), *later, _ = (part.split(" ", 1) for part in line)
        latest = first
        for marker, text in later:
            concepts, _ = model.link([latest if marker == ">" else first, text], [0, 1])
            rows.append({"relation": RELATIONS[marker], "linked": concepts[0] == concepts[1]})
            latest = text if marker == ">" else latest
    print(pd.DataFrame(rows).groupby("relation").linked.agg(["sum", "count"]))


def report_permanent_notes(model, path):
    """Print the statuses of old notes that stay true, each assessed with two later notes on its subject."""
    freshness, dates, statuses = Freshness(text=model), ["2019-10-01", "2026-02-01", "2026-08-29"], []
    for _, *texts in read_lines(path):
        statuses.append(
            freshness.assess(pd.DataFrame({"text": texts, "time": dates}), at="2026-09-01")[0].status
        )
    print(pd.Series(statuses, name="permanent notes").value_counts())


def report_half_lives(model, path):
    log_errors = []
    for first, question in read_lines(path):
        label, note = first.split(" ", 1)
        if label != "never":
            expected_days = float(label[:-1]) * DAYS_PER_UNIT[label[-1]]
            log_errors.append(abs(np.log(model.half_lives([note], question)[0] / expected_days)))
    print(f"{len(log_errors)} half-lives are off by a median factor of {np.exp(np.median(log_errors)):.1f}")


if __name__ == "__main__":
    text_model, directory = TextModel(), Path(sys.argv[1])
    report_links(text_model, directory / "heldout.txt")
    report_permanent_notes(text_model, directory / "heldout_lasting.txt")
    report_half_lives(text_model, directory / "heldout_facts.txt")
