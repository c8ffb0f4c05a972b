"""The Brier score of the forecasts with each component of the shelf-life model disabled.

Usage: python model_ablation.py CASE_DIRECTORY ...
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pandas as pd

from perishable import Freshness
from perishable.survival import fitting, forecaster, lifetimes
from perishable.survival.covariates import COVARIATES
from perishable.survival.solver import solve
from support.forecast_cases import read_case

SURFACE = [name for name in COVARIATES if "velocity" in name or "volatility" in name]
# The terms that each component consists of, and the first tree depth that belongs to it.
TERMS = {
    "subjects": (["subject"], 0),
    "values": (["value"], 0),
    "surface": (SURFACE, 0),
    "history covariates": ([name for name in COVARIATES if name not in SURFACE], 0),
    "varying slopes": (COVARIATES, 1),
    "shape": (["shape", "kappa"], 0),
}
# The function that implements each of the other components, and a replacement without any effect.
FUNCTIONS = {
    "kinds": (fitting, "cluster_predicates", lambda table: np.zeros(len(table), np.int64)),
    "contexts": (fitting, "cluster_subjects", lambda table: pd.Series(0, table.index)),
    "recurrence": (fitting, "_compute_max_recurrence", lambda table: np.zeros(len(table))),
    "floor": (forecaster.ForecastFitter, "_select_floors", lambda self, *_: np.zeros(len(self.pairs))),
}
COMPONENTS = [*TERMS, *FUNCTIONS]


def pin_term(name, term, components):
    """Return `term` with the prior sd of its disabled levels near 0, which fixes their effects at 0."""
    for names, min_depth in (TERMS[component] for component in components if component in TERMS):
        if name.removeprefix("eta ").removeprefix("rho ") in names:
            levels = term.tree.levels
            levels = (*levels[:min_depth], *(level._replace(sd=1e-5) for level in levels[min_depth:]))
            term = replace(term, tree=replace(term.tree, levels=levels), mean=term.mean if min_depth else 0.0)
    return term


def compute_brier(case, components):
    history, probes, complete_until = case

    def solve_pinned(terms, *arguments):
        return solve({name: pin_term(name, term, components) for name, term in terms.items()}, *arguments)

    with ExitStack() as stack:
        for module in (forecaster, lifetimes):
            stack.enter_context(patch.object(module, "solve", solve_pinned))
        for component in FUNCTIONS.keys() & components:
            stack.enter_context(patch.object(*FUNCTIONS[component]))
        freshness = Freshness.fit(
            history, complete_until, levels=() if "contexts" in components else "context"
        )
    forecast = freshness.forecast(probes.drop(columns=["at", "still_true"]), at=probes["at"])
    return np.mean((forecast - probes.still_true.astype(int)) ** 2)


if __name__ == "__main__":
    variants = {"nothing": [], **{name: [name] for name in COMPONENTS}, "all": COMPONENTS}
    cases = {Path(directory).name: read_case(directory) for directory in sys.argv[1:]}
    scores = {
        name: [compute_brier(case, parts) for parts in variants.values()] for name, case in cases.items()
    }
    print(pd.DataFrame(scores, list(variants)).rename_axis("disabled").round(4))
