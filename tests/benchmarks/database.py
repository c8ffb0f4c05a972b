"""Bulk observation and query time with a history in SQLite and in PostgreSQL.

    python tests/benchmarks/database.py --rows 10000000 [--only sqlite] [--read-all]

Each concept is observed once in each of ten sweeps, so a batch's keys are spread over the whole index.
"""

import argparse
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from perishable import Freshness

sys.path.append(str(Path(__file__).parents[1]))
from support.postgres import run_postgres

OBSERVATIONS_PER_CONCEPT, BATCH_SIZE, QUERY_COUNT = 10, 100_000, 1_000
PREDICATES = np.array(["price", "stock", "owner", "status"], object)
START, NOW = pd.Timestamp("2026-01-01"), "2026-06-01"


def make_observations(concepts, sweep):
    return pd.DataFrame(
        {
            "subject": [f"product-{number}" for number in concepts // len(PREDICATES)],
            "predicate": PREDICATES[concepts % len(PREDICATES)],
            "value": concepts % 997 + (sweep + concepts) // (2 + concepts % 5) % 50,
            "time": START + pd.to_timedelta(sweep * 14 * 86_400 + concepts % 86_400, unit="s"),
            "source": "catalogue",
        }
    )


def generate_batches(row_count):
    concepts = row_count // OBSERVATIONS_PER_CONCEPT
    for start in range(0, row_count, BATCH_SIZE):
        numbers = np.arange(start, min(start + BATCH_SIZE, row_count))
        yield make_observations(numbers % concepts, numbers // concepts)


def measure_latency(call, inputs):
    durations, cpu = [], time.process_time()
    for argument in inputs:
        start = time.perf_counter()
        call(argument)
        durations.append(1000 * (time.perf_counter() - start))
    cpu = 1000 * (time.process_time() - cpu) / len(durations)
    return f"median {np.median(durations):.2f} ms, p95 {np.percentile(durations, 95):.2f}, CPU {cpu:.2f}"


def measure_database(location, directory, row_count, read_all):
    # Like a worker, load a fitted model with the shared database.
    Freshness.fit(next(generate_batches(20_000)), database=directory / "sample.db").save(
        directory / "model.npz"
    )
    Freshness(database=location)
    freshness = Freshness.load(directory / "model.npz", database=location)

    seconds, cpu = [], 0.0
    for batch in generate_batches(row_count):
        start, cpu_start = time.perf_counter(), time.process_time()
        freshness.observe(batch)
        cpu += time.process_time() - cpu_start
        seconds.append(time.perf_counter() - start)
    print(
        f"  observe: {row_count / sum(seconds):,.0f} rows/s; the last batch {len(batch) / seconds[-1]:,.0f}"
    )
    print(f"  observe: {row_count / cpu:,.0f} rows per second of this process's CPU")

    random = np.random.default_rng(0)
    for hits in (20, 50, 100):  # a retriever fetches 50 by default
        queries = [
            make_observations(
                random.integers(row_count // OBSERVATIONS_PER_CONCEPT, size=hits),
                random.integers(OBSERVATIONS_PER_CONCEPT, size=hits),
            )
            for _ in range(QUERY_COUNT)
        ]
        concepts = [
            freshness.schema.parse(freshness.schema.to_rows(query)).get_ids("concept")
            for query in queries[::2]
        ]
        print(f"  read {hits} concepts: {measure_latency(freshness.history.get_observations, concepts)}")
        queries = [query.to_dict("records") for query in queries[1::2]]
        print(f"  assess {hits} hits: {measure_latency(lambda hits: freshness.assess(hits, NOW), queries)}")
    single = make_observations(
        random.integers(row_count // OBSERVATIONS_PER_CONCEPT, size=200), OBSERVATIONS_PER_CONCEPT
    ).to_dict("records")
    print(f"  observe one fact: {measure_latency(freshness.observe, single)}")
    print(f"  retract one fact: {measure_latency(freshness.retract, single)}")
    if read_all:
        start = time.perf_counter()
        stored_count = len(freshness.history.read_all())
        print(f"  read all {stored_count:,} rows: {time.perf_counter() - start:.1f} s")
    start = time.perf_counter()
    erased = freshness.erase("product-7")
    print(f"  erase one subject ({erased} rows): {time.perf_counter() - start:.1f} s")


@contextmanager
def create_location(kind, directory):
    if kind == "sqlite":
        yield directory / "facts.db"
        print(f"  file: {(directory / 'facts.db').stat().st_size / 1e6:,.0f} MB")
    else:
        with run_postgres() as server:
            yield server.url


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--only", choices=["sqlite", "postgresql"])
    parser.add_argument("--read-all", action="store_true", help="also read the whole history, as a fit does")
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["sqlite", "postgresql"]:
        print(f"{kind}, {options.rows:,} rows")
        with tempfile.TemporaryDirectory() as directory, create_location(kind, Path(directory)) as location:
            measure_database(location, Path(directory), options.rows, options.read_all)
