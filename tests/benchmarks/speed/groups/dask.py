"""A directory of Parquet files, fitted on a running local cluster of two workers."""

from functools import partial
from pathlib import Path

import dask.dataframe
import pandas as pd
from dask.distributed import Client, LocalCluster

from benchmarks.speed.inputs import draw_planted_history
from benchmarks.speed.timing import Case
from perishable import Freshness

SIZES, UNIT = (2_000, 100_000), "rows"


def write_parquet(size, name):
    directory = Path(name).resolve()
    dask.dataframe.from_pandas(draw_planted_history(size).history, npartitions=4).to_parquet(directory)
    return directory


def generate_cases(size):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        fit = partial(Freshness.fit, client=client)
        fit(write_parquet(SIZES[0], "warm-up"))
        peers = {"pandas, in one process": lambda directory: Freshness.fit(pd.read_parquet(directory))}
        yield Case("`fit`", partial(write_parquet, size, "rows"), fit, peers, cold=True)
