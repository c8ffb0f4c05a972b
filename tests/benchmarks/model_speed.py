"""How fitting grows with the history, and how long the model takes on the query path.

Usage: python model_speed.py [ROWS ...]   (default: 100000 1000000; no rows: python model_speed.py 0)
"""

import resource
import sys
import time
import timeit

import numpy as np
import pandas as pd

from perishable import Freshness
from perishable.facts.timeline import Timeline

PREDICATES, OBSERVATIONS = 50, 20


def make_history(rows):
    """Return time-ordered concepts of twenty observations, with shelf lives from a week to ten years."""
    rng, concepts = np.random.default_rng(0), rows // OBSERVATIONS
    subject, predicate = np.divmod(np.arange(concepts), PREDICATES)
    tau = np.geomspace(7, 3650, PREDICATES)[predicate] * 2.0 ** (subject % 3 - 1)
    gaps = rng.exponential(30, (concepts, OBSERVATIONS))
    changes = (rng.random(gaps.shape) > np.exp(-gaps / tau[:, None])).cumsum(axis=1)
    seconds = (gaps.cumsum(axis=1) * 86_400).astype(np.int64).ravel()
    order = seconds.argsort()

    def make_labels(prefix, numbers):
        return np.array([f"{prefix}{n}" for n in range(numbers.max() + 1)], object)[numbers.ravel()[order]]

    return pd.DataFrame(
        {
            "subject": make_labels("s", subject.repeat(OBSERVATIONS)),
            "predicate": make_labels("p", predicate.repeat(OBSERVATIONS)),
            "context": make_labels("c", subject.repeat(OBSERVATIONS) % 3),
            "value": make_labels("v", changes + rng.integers(5000, size=(concepts, 1))),
            "time": pd.to_datetime(1_600_000_000 + seconds[order], unit="s"),
        }
    )


def measure_cpu_seconds(function):
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


def measure_prediction(freshness, count):
    facts = freshness.history.read_all().take(np.arange(count))
    timeline, rows = Timeline(facts, freshness.model.rules), np.arange(count)

    def predict():
        return freshness.model.predict(timeline, rows, timeline.time)

    predict()
    calls = max(1, 10_000 // count)
    return min(timeit.repeat(predict, number=calls, repeat=3, timer=time.process_time)) / calls


if __name__ == "__main__":
    small = Freshness.fit(make_history(20_000))  # also loads the libraries
    print(f"predict, 40 rows: {measure_prediction(small, 40) * 1e6:.0f} microseconds")
    for rows in filter(None, map(int, sys.argv[1:] or (100_000, 1_000_000))):
        table = make_history(rows)
        freshness, seconds = measure_cpu_seconds(lambda table=table: Freshness.fit(table))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"fit, {rows:,} rows: {seconds:.1f} s of CPU, peak {peak:.2f} GB with the input")
        if rows == 1_000_000:
            _, seconds = measure_cpu_seconds(
                lambda f=freshness, table=table: f.validity(table, at="2024-01-01")
            )
            print(
                f"  validity of them all {seconds:.2f} s; predict {measure_prediction(freshness, rows):.2f} s"
            )
        del table, freshness
