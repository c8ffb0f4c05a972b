"""How often a threshold from `Backtest.select_threshold` meets its target in the next, unseen period.

Usage: python threshold_selection.py CASE_DIRECTORY ...

Each history is cut at quantiles of its rows. A threshold is selected on one period, the model is
refitted up to the end of that period, and the stale-answer rate is measured on the next one.
"""

import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd

from perishable import InputError, backtest
from support.forecast_cases import read_case

TARGETS = (0.01, 0.02, 0.05, 0.1, 0.2)


def score_periods(history, is_log):
    times = pd.to_datetime(history.time, utc=True)
    results = [
        backtest(history[times <= end], end if is_log else None, split=start)
        for start, end in pairwise(times.quantile(np.linspace(0.3, 1, 8)).unique())
    ]
    for earlier, later in pairwise(results):
        for target in TARGETS:
            row = {"target": target}
            with suppress(InputError):
                is_answered = later._validity >= earlier.select_threshold(target)
                stale_rate = np.sum(is_answered & ~later._probes.is_same) / max(is_answered.sum(), 1)
                row |= {
                    "held": float(stale_rate <= target),
                    "stale": stale_rate,
                    "answered": is_answered.mean(),
                }
            yield row


if __name__ == "__main__":
    cases = {Path(directory).name: read_case(directory) for directory in sys.argv[1:]}
    table = pd.DataFrame(
        {"history": name} | row
        for name, (history, _, complete_until) in cases.items()
        for row in score_periods(history, complete_until is not None)
    )
    for keys in (["history", "target"], "history"):
        summary = table.groupby(keys).agg(
            trials=("held", "size"),
            selected=("held", "count"),
            held=("held", "sum"),
            max_stale=("stale", "max"),
            answered=("answered", "mean"),
        )
        print(summary.round(3), end="\n\n")
