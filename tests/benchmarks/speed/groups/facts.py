"""Assessment and storage of facts with a fitted model. chronofy applies a fixed decay to each fact."""

import pandas as pd

from benchmarks.speed import peers
from benchmarks.speed.inputs import draw_facts, fit_freshness
from benchmarks.speed.timing import Case
from perishable import Freshness, verify

SIZES, UNIT = (200, 10_000), "facts"


def generate_cases(size):
    freshness, decay = fit_freshness(), peers.as_chronofy_peer(peers.compute_decay)

    def make_facts():
        return draw_facts(size)

    def load_with_history():
        rows, loaded = make_facts(), Freshness.load("model.npz")
        loaded.observe(rows)
        return loaded, rows

    yield Case("`assess`", make_facts, freshness.assess, decay)
    yield Case("`validity`", make_facts, freshness.validity, decay)
    yield Case("`validity` of a DataFrame", lambda: pd.DataFrame(make_facts()), freshness.validity)
    yield Case("`forecast`", make_facts, freshness.forecast, decay)
    yield Case(
        "`verify`, a step a fact", lambda: [[evidence] for evidence in freshness.assess(make_facts())], verify
    )
    yield Case(
        "`assess`, then `verify`",
        make_facts,
        lambda rows: verify([[evidence] for evidence in freshness.assess(rows)]),
        peers.as_chronofy_peer(peers.verify_facts),
    )
    yield Case("`observe`", make_facts, lambda rows: Freshness().observe(rows))

    Freshness.fit(draw_facts(100)).save("model.npz")
    yield Case("`retract` one", load_with_history, lambda state: state[0].retract(state[1][0]))
    yield Case("`erase` one subject", load_with_history, lambda state: state[0].erase("s1"))
    yield Case("`stale`", load_with_history, lambda state: state[0].stale())
    yield Case("`save`", load_with_history, lambda state: state[0].save("saved.npz"))
    yield Case(
        "`load`", lambda: load_with_history()[0].save("saved.npz"), lambda _: Freshness.load("saved.npz")
    )
