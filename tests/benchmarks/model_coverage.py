"""How often the 90% interval on a half-life contains the planted value, and the fit's error.

Usage: python model_coverage.py [SEEDS]
"""

import sys

import numpy as np
import pandas as pd

from perishable import Freshness
from perishable.planted import planted_history

DESIGNS = {
    "samples": {},
    "samples, no contexts": {"contexts": {}},
    "samples, 9 subjects": {"subjects": 9},
    "samples, 150 subjects": {"subjects": 150},
    "samples, like predicates": {"predicate_sd": 0},
    "log": {"log": True},
}


def measure_coverage(seed, options):
    history, truth, end = planted_history(seed=seed, **{"predicate_sd": 0.3} | options)
    fitted = Freshness.fit(history, end if options.get("log") else None).summary().loc[truth.index]
    covered = truth.half_life_days.between(fitted.half_life_low, fitted.half_life_high)
    return truth.assign(covered=covered, error=np.abs(fitted.half_life_days / truth.half_life_days - 1))


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 30)
    runs = pd.concat(
        {name: pd.concat(measure_coverage(seed, o) for seed in seeds) for name, o in DESIGNS.items()}
    )
    overall = runs.groupby(level=0, sort=False)[["covered", "error"]].mean()
    by_kind = runs.groupby([runs.index.get_level_values(0), "kind"]).covered.mean().unstack()
    print(overall.join(by_kind).round(3))
