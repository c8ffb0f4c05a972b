"""Reader for the forecast cases that the benchmarks take as arguments.

A case directory holds history.csv.gz, probes.csv.gz (facts with the columns `at` and `still_true`)
and case.json (`complete_until`, or null).
"""

import json
from pathlib import Path

import pandas as pd


def read_case(directory):
    """Return `(history, probes, complete_until)`."""
    history, probes = (
        pd.read_csv(Path(directory, f"{name}.csv.gz"), dtype=str, keep_default_na=False)
        for name in ("history", "probes")
    )
    return history, probes, json.loads(Path(directory, "case.json").read_text())["complete_until"]
