"""`plan_refresh` of 1,000 concepts, from a history with two observations of each concept."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.speed.timing import Case
from perishable import Freshness
from perishable.planted import planted_history

SIZES, UNIT = (10_000, 1_000_000), "concepts"


def generate_cases(size):
    history, truth, end = planted_history(subjects=9)
    rng, (subjects, predicates) = np.random.default_rng(0), np.divmod(np.arange(size), len(truth))
    keys = pd.DataFrame(
        {"subject": np.char.add("item ", subjects.astype(str)), "predicate": truth.index[predicates]}
    )
    facts = pd.concat([keys, keys], ignore_index=True)
    ages = pd.to_timedelta(rng.integers(1, 10**7, len(facts)), "s")
    freshness = Freshness(clock=lambda: end)
    freshness.set_model(Freshness.fit(history).model)
    freshness.observe(facts.assign(value=rng.integers(3, size=len(facts)), time=end - ages))
    plan_refresh = partial(freshness.plan_refresh, 1000, None)
    yield Case("`plan_refresh`", lambda: None, plan_refresh)
    yield Case(
        "`plan_refresh` with a demand table", lambda: keys.assign(demand=rng.random(size)), plan_refresh
    )
