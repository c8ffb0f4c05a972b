"""The other fitting methods, beside the default. Times include compiling, and the first loads JAX."""

from functools import partial

from benchmarks.speed.inputs import draw_planted_history
from benchmarks.speed.timing import Case
from perishable import ConvergenceError, Freshness
from support.ranking_queries import DISAGREE, simulate_queries

SIZES, UNIT = (2_000, 20_000), "rows"


def fit_model(history, **options):
    """Fit `history`. A fit that fails to converge is still timed."""
    try:
        Freshness.fit(history, **options)
    except ConvergenceError as error:
        print(f"\nIn the next table, on {len(history):,} rows: {error}")


def generate_cases(size):
    simulation = draw_planted_history(size)
    fit_model(draw_planted_history(size).history)  # loads what every method needs
    methods = ["ranking", "vi", "nuts"] if size == SIZES[0] else ["ranking", "vi"]  # NUTS is too slow
    for method in methods:
        queries = simulate_queries(simulation, DISAGREE, size // 50, seed=0) if method == "ranking" else None
        fit_by_method = partial(fit_model, method=method, queries=queries)
        yield Case(
            f'`method="{method}"`',
            lambda: simulation.history,
            fit_by_method,
            {"default": fit_model},
            cold=True,
        )
