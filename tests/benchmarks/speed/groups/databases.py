"""A history in a database, beside the same history in memory."""

from functools import partial

from benchmarks.speed.inputs import RNG, draw_facts, fit_freshness
from benchmarks.speed.servers import open_postgres_url
from benchmarks.speed.timing import Case
from perishable import Freshness

SIZES, UNIT = (1_000, 50_000), "rows"
HITS = 50  # what a retriever fetches by default


def generate_cases(size):
    fit_freshness().save("model.npz")
    yield from generate_database_cases("SQLite", "facts.db", size)
    with open_postgres_url() as url:
        if url:
            yield from generate_database_cases("PostgreSQL", url, size)


def generate_database_cases(kind, location, size):
    stored, in_memory = Freshness.load("model.npz", database=location), Freshness.load("model.npz")
    rows = draw_facts(size)

    def sample_facts(count):
        return [
            rows[index] | {"value": f"v{RNG.integers(10**9)}"} for index in RNG.integers(size, size=count)
        ]

    def make_case(name, make_input, method, **options):
        peers = {"in memory": partial(method, in_memory)}
        return Case(f"{kind}: {name}", make_input, partial(method, stored), peers, **options)

    yield make_case("`observe` all", lambda: rows, Freshness.observe, cold=True)
    yield make_case(f"`assess` {HITS} hits", partial(sample_facts, HITS), Freshness.assess)
    yield make_case("`observe` one", partial(sample_facts, 1), Freshness.observe)
    yield make_case("`stale`", lambda: None, Freshness.stale)
    yield make_case("`erase` one subject", lambda: "s1", Freshness.erase, cold=True)
