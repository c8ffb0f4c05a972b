"""The time, calibration and ranking quality of each fitting method, on planted histories.

Usage: python inference.py fits|ranking [SEEDS] [SUBJECTS]
"""

import copy
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd

from perishable import ConvergenceError, Freshness
from perishable.inference.queries import ndcg
from perishable.planted import planted_history
from perishable.survival.methods import Inference
from support.ranking_queries import AGELESS, AGREE, DISAGREE, simulate_queries

QUERIES = 200


def score_forecasts(freshness, history, split):
    """Score each concept's last value before `split` against its later observations."""
    last = history[history.time <= split].groupby(["subject", "predicate"]).tail(1)
    later = (
        history[history.time > split]
        .groupby(["subject", "predicate"])
        .sample(10, replace=True, random_state=0)
    )
    pairs = last.merge(
        later[["subject", "predicate", "value", "time"]], on=["subject", "predicate"], suffixes=("", "_later")
    )
    forecast = freshness.forecast(pairs[last.columns], at=pairs.time_later)
    errors = forecast - (pairs.value == pairs.value_later).to_numpy()
    by_bin = np.bincount((forecast * 10).astype(int), errors)
    return {"brier": np.mean(errors**2), "calibration error": abs(by_bin).sum() / len(errors)}


def measure_fits(seed, subjects):
    planted = planted_history(subjects=subjects, days=700, predicate_sd=0.3, seed=seed)
    history, truth, end = planted
    split = end - pd.Timedelta(days=200)
    queries = simulate_queries(planted, DISAGREE, QUERIES, seed)
    for method in ("map", "vi", "nuts", "ranking"):
        start = time.process_time()
        try:
            freshness = Freshness.fit(
                history[history.time <= split],
                method=method,
                queries=queries if method == "ranking" else None,
            )
        except ConvergenceError as error:
            print(seed, error, file=sys.stderr)
            yield {"row": method, "converged": 0}
            continue
        seconds, summary = time.process_time() - start, freshness.summary().reindex(truth.index)
        yield {
            "row": method,
            "converged": 1,
            "CPU seconds": seconds,
            "covered": truth.half_life_days.between(summary.half_life_low, summary.half_life_high).mean(),
            "log error": abs(np.log(summary.half_life_days / truth.half_life_days)).mean(),
            **score_forecasts(freshness, history, split),
        }


def measure_ranking(seed, subjects):
    planted = planted_history(subjects=subjects, days=500, predicate_sd=0.3, seed=seed)
    default = Freshness.fit(planted.history)
    product = copy.copy(default)
    product.inference = Inference(alpha=1, beta=1)
    for name, useful_days in {"disagree": DISAGREE, "agree": AGREE, "ignore age": AGELESS}.items():
        queries = simulate_queries(planted, useful_days, 2 * QUERIES, seed)
        tuned = Freshness.fit(planted.history, method="ranking", queries=queries[:QUERIES])
        variants = {"default": default, "alpha = beta = 1": product, "ranking": tuned}
        yield {"row": name} | {label: ndcg(item, queries[QUERIES:]) for label, item in variants.items()}


if __name__ == "__main__":
    measure = {"fits": measure_fits, "ranking": measure_ranking}[sys.argv[1]]
    seeds, subjects = (int(item) for item in [*sys.argv[2:], *("5", "12")[len(sys.argv) - 2 :]])
    rows = pd.DataFrame(row for seed in range(seeds) for row in measure(seed, subjects))
    print(rows.groupby("row", sort=False).mean().round(3).to_string())
