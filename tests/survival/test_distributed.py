"""Fitting on a Dask cluster."""

import dask.dataframe
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster

from perishable import Freshness, InputError
from perishable.planted import planted_history
from perishable.survival.distributed import Shards

# Shuffled, so that every partition holds a part of every concept.
HISTORY = planted_history(subjects=12).history.sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("source", ["frame", "directory", "directory to database"])
def test_cluster_fit_equals_local_fit(client, source, tmp_path):
    frame = dask.dataframe.from_pandas(HISTORY, npartitions=5)
    if source == "frame":
        distributed = Freshness.fit(frame)
    else:
        frame.to_parquet(tmp_path / "rows")
        database = tmp_path / "facts.db" if "database" in source else None
        distributed = Freshness.fit(tmp_path / "rows", client=client, database=database)
    local, facts = Freshness.fit(HISTORY), HISTORY.head(300)
    pd.testing.assert_frame_equal(distributed.summary(), local.summary(), rtol=1e-4)
    assert distributed.validity(facts, "2022-10-01") == pytest.approx(
        local.validity(facts, "2022-10-01"), abs=1e-4
    )


def test_shards_partition_the_concepts(client):
    shards = list(Shards(dask.dataframe.from_pandas(HISTORY, npartitions=6), Freshness().schema))
    concepts = [set(shard.get_ids("concept").tolist()) for shard in shards]
    assert sum(map(len, concepts)) == len(set().union(*concepts)) == 12 * 9
    assert sum(map(len, shards)) == len(HISTORY) > 2 * max(map(len, shards))


def test_invalid_row_is_reported_with_its_partition(client):
    rows = HISTORY.head(20).astype({"time": str})
    rows.loc[15, "time"] = "soon"
    with pytest.raises(InputError, match="partition 1: row 15: cannot read time='soon'"):
        Freshness.fit(dask.dataframe.from_pandas(rows, npartitions=2))
