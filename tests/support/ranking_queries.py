"""Simulated labelled queries about a planted history."""

import numpy as np
import pandas as pd

# For each kind, the scale in days over which a hit stops being useful. None is the planted life.
AGREE = {"lasting": None, "seasonal": None, "fleeting": None}
DISAGREE = {"lasting": 20, "seasonal": None, "fleeting": None}
AGELESS = dict.fromkeys(AGREE, np.inf)


def simulate_queries(planted, useful_days, count, seed):
    """Return `count` queries of ten hits with random ages. On-topic hits score higher on average."""
    rng = np.random.default_rng(seed)
    at, queries = planted.end + pd.Timedelta(days=400), []
    for _ in range(count):
        truth = planted.truth.iloc[rng.integers(len(planted.truth), size=10)]
        ages, on_topic = np.exp(rng.uniform(0, np.log(365), 10)), rng.random(10) < 0.5
        scales = np.array([useful_days[row.kind] or row.tau_days for row in truth.itertuples()])
        useful = rng.random(10) < np.exp(-((ages / scales) ** truth.kappa.to_numpy()))
        hits = [
            {"subject": f"new {n}", "predicate": name, "value": "x", "time": at - pd.Timedelta(hours=hours)}
            for n, (name, hours) in enumerate(zip(truth.index, np.round(24 * ages), strict=True))
        ]
        scores = rng.normal(0.55 + 0.15 * on_topic, 0.06)
        queries.append({"hits": hits, "scores": scores, "labels": on_topic & useful, "at": at})
    return queries
