"""The model's Brier score over that of its better baseline, at splits spread over each history.

Usage: python backtest_splits.py CASE_DIRECTORY ...
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd

from perishable import Freshness, backtest
from support.forecast_cases import read_case

FRACTIONS = np.arange(1, 10) / 10


def score_splits(history):
    """Yield a row per split: at the deciles of the rows, and at the deciles of the distinct days."""
    times, freshness = pd.to_datetime(history.time, utc=True), Freshness()
    freshness.observe(history)
    days = times.dt.ceil("D").drop_duplicates()
    for split in sorted({*times.quantile(FRACTIONS).dt.ceil("D"), *days.quantile(FRACTIONS).dt.ceil("D")}):
        model, *baselines = backtest(freshness, split=split).scores.brier
        yield {"split": split.date(), "brier": model, "ratio": model / min(baselines)}


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        table = pd.DataFrame(score_splits(read_case(directory)[0]))
        print(Path(directory).name, table.round(4).to_string(index=False), sep="\n")
        mean, loss_count = np.exp(np.log(table.ratio).mean()), (table.ratio > 1.03).sum()
        print(f"geometric mean {mean:.2f}; above 1.03 at {loss_count} of {len(table)} splits\n", flush=True)
