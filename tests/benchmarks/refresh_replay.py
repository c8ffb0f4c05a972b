"""The fraction of demand that meets a stale value, when each policy fetches 2% of the concepts per step.

Usage: python refresh_replay.py [CASE_DIRECTORY ...]

The last 30% of a history's time span is replayed in 52 steps. Panel data is first reduced to the rows
at which a value changed. A synthetic log of independent changes is always included.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd

from perishable import Freshness
from perishable.planted import planted_history
from support.forecast_cases import read_case

KEYS = ["subject", "predicate"]
STEP_COUNT, BUDGET_FRACTION, REPLAYED_FRACTION = 52, 0.02, 0.3
ONE_DAY = pd.Timedelta(days=1)


def to_change_log(history):
    rows = history[[*KEYS, "value"]].assign(time=pd.to_datetime(history.time, utc=True))
    rows = rows.sort_values("time", kind="stable").drop_duplicates([*KEYS, "time"])
    return rows[rows.value != rows.groupby(KEYS).value.shift()]


def build_policies(past, start, concepts):
    """Return each policy's `(rank_concepts, observe_rows)`."""
    freshness, budget = Freshness.fit(past, start), int(BUDGET_FRACTION * len(concepts))
    spans = past.groupby(KEYS).time.agg(["min", "size"])
    exposure_days = ((start - spans["min"]) / ONE_DAY).groupby("predicate").sum()
    rates = ((spans["size"] - 1).groupby("predicate").sum() + 0.5) / (exposure_days + 1)
    rates = rates[concepts.index.get_level_values("predicate")].to_numpy()

    def rank_by_rate(age_days, _):
        hazard = rates * age_days
        return np.argsort(concepts.demand.to_numpy() * (np.exp(-hazard) * (1 + hazard) - 1) / rates)[:budget]

    def rank_by_plan(_, at):
        plan = freshness.plan_refresh(budget, at, concepts.demand.reset_index())
        return concepts.index.get_indexer(plan.set_index(KEYS).index)

    return {
        "oldest first": (lambda age_days, _: np.argsort(-age_days, kind="stable")[:budget], len),
        "gain by one rate per predicate": (rank_by_rate, len),
        "plan_refresh": (rank_by_plan, freshness.observe),
    }


def replay_log(log, is_skewed):
    end = log.time.max()
    start, *steps = pd.date_range(end - REPLAYED_FRACTION * (end - log.time.min()), end, STEP_COUNT + 1)
    past = log[log.time <= start]
    concepts = past.groupby(KEYS)[["value"]].last().sample(frac=1, random_state=0)
    concepts["demand"] = 1 / (np.arange(len(concepts)) + 20) if is_skewed else 1.0
    truth = [log[log.time <= at].groupby(KEYS).value.last()[concepts.index].to_numpy() for at in steps]
    scores = {}
    for name, (rank_concepts, observe_rows) in build_policies(past, start, concepts).items():
        values, fetched_days, stale = concepts.value.to_numpy(copy=True), np.zeros(len(concepts)), []
        for at, true_values in zip(steps, truth, strict=True):
            indices = rank_concepts((at - start) / ONE_DAY - fetched_days, at)
            values[indices], fetched_days[indices] = true_values[indices], (at - start) / ONE_DAY
            observe_rows(concepts.index[indices].to_frame(index=False).assign(value=values[indices], time=at))
            stale.append(np.average(values != true_values, weights=concepts.demand))
        scores[name] = np.mean(stale)
    return scores


if __name__ == "__main__":
    histories = {"synthetic": planted_history(subjects=150, log=True).history}
    histories |= {Path(directory).name: read_case(directory)[0] for directory in sys.argv[1:]}
    results = {
        (name, demand): replay_log(to_change_log(history), demand == "skewed")
        for name, history in histories.items()
        for demand in ("uniform", "skewed")
    }
    print(pd.DataFrame(results).T.round(4).to_string())
