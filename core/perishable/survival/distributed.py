"""Fitting on a Dask cluster. The workers parse, shard and sample the history; the client fits the sample."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from perishable.errors import InputError, require_extra
from perishable.facts.schema import Schema
from perishable.facts.table import FactTable
from perishable.history.memory import sort_and_deduplicate
from perishable.survival.sampling import PredicateCounts

with require_extra("dask"):
    import dask
    import dask.dataframe

MIN_SHARDS, MAX_SHARDS = 4, 128


class Shards:
    """A history on a cluster, in shards that each hold whole concepts."""

    def __init__(self, history: Any, schema: Schema, client: Any = None) -> None:
        self._options = {"scheduler": client} if client else {}
        frame = _read_parquet(history) if isinstance(history, str | os.PathLike) else history
        if not hasattr(frame, "to_delayed"):
            raise InputError("With client=, history must be a Dask DataFrame or a Parquet directory.")
        count = min(max(frame.npartitions, MIN_SHARDS), MAX_SHARDS)
        split = dask.delayed(_split_partition, nout=count)
        parts = [split(partition, index, schema, count) for index, partition in enumerate(frame.to_delayed())]
        shards = [dask.delayed(_merge_tables)(*tables) for tables in zip(*parts, strict=True)]
        self._shards = dask.persist(*shards, **self._options)

    def draw_sample(self) -> tuple[PredicateCounts, FactTable]:
        """Return the counts of the whole history, and the same sample that a local fit would draw."""
        shard_counts = self._map_shards(PredicateCounts.from_facts)
        if not any(shard_counts):
            raise InputError("Nothing to learn from: no row has a time, a subject, a predicate and a value.")
        counts = PredicateCounts.merge_shards(shard_counts)
        return counts, _merge_tables(*self._map_shards(counts.draw_sample))

    def __iter__(self) -> Iterator[FactTable]:
        return (shard.compute(**self._options) for shard in self._shards)

    def _map_shards(self, function: Callable[[FactTable], Any]) -> Any:
        return dask.compute(*map(dask.delayed(function), self._shards), **self._options)


def _read_parquet(directory: str | os.PathLike[str]) -> Any:
    try:
        return dask.dataframe.read_parquet(os.fspath(directory), dtype_backend="numpy_nullable")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {directory} as Parquet: {error}") from error


def _split_partition(partition: Any, index: int, schema: Schema, shard_count: int) -> list[FactTable]:
    try:
        facts = schema.parse_history(schema.to_rows(partition))
    except InputError as error:
        raise InputError(f"partition {index}: {error}") from None
    concepts = facts.get_ids("concept")
    shard_indices = (concepts >> 8) % shard_count
    return [facts.take((shard_indices == shard) & (concepts != 0)) for shard in range(shard_count)]


def _merge_tables(*tables: FactTable) -> FactTable:
    return sort_and_deduplicate(FactTable.join(tables))
