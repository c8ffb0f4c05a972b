"""Column access to a list of mappings or a DataFrame, so that one parser handles both."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from perishable.facts.arrays import Floats, Ints
from perishable.facts.timestamps import TimeParser
from perishable.facts.values import Scalar, to_scalar

if TYPE_CHECKING:
    import pandas as pd

type Rows = MappingRows | DataFrameRows

_EXACT_TYPES = {str, int, float, type(None)}


class MappingRows:
    """Mappings keyed by field name. An error message locates one by `noun` and its entry in `indices`."""

    def __init__(self, records: Sequence[Mapping[str, Any]], indices: Iterable[int], noun: str) -> None:
        self._records, self._indices, self._noun = records, indices, noun
        self.names = set[str]().union(*records)

    def __len__(self) -> int:
        return len(self._records)

    def has_column(self, name: str) -> bool:
        return name in self.names

    def factorize(self, name: str) -> tuple[list[Scalar], Ints]:
        """Return the distinct scalars of a column, and each row's index into them."""
        column = self.get_column(name)
        if not set(map(type, column)) <= _EXACT_TYPES:  # others may be unhashable, or equal as True and 1 are
            column = list(map(to_scalar, column))
        code_by_cell: dict[Any, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_by_cell.__getitem__, column), np.int64, len(column))
        return list(map(to_scalar, code_by_cell)), codes

    def get_column(self, name: str) -> list[Any]:
        with suppress(KeyError):
            return list(map(itemgetter(name), self._records))
        return [record.get(name) for record in self._records]

    def get_cell(self, name: str, row: int) -> Any:
        return self._records[row].get(name)

    def format_location(self, row: int) -> str:
        return f"{self._noun} {list(self._indices)[row] + 1}"

    def get_keys(self) -> list[str]:
        return sorted(map(str, self.names))

    def to_records(self) -> Sequence[Mapping[str, Any]]:
        return self._records


class DataFrameRows:
    """A DataFrame with columns named by field, behind the interface of `MappingRows`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame, self.names = frame, set(frame.columns)

    def __len__(self) -> int:
        return len(self._frame)

    def has_column(self, name: str) -> bool:
        return name in self.names

    def factorize(self, name: str) -> tuple[list[Scalar], Ints]:
        column: Any = self._frame[name]
        try:
            codes, uniques = column.factorize()
        except TypeError:  # unhashable lists from JSON or Parquet
            codes, uniques = column.map(to_scalar).factorize()
        # The code of a missing cell is -1, which indexes the None.
        return [*map(to_scalar, uniques.to_numpy(None if uniques.dtype.kind == "f" else object)), None], codes

    def get_column(self, name: str) -> pd.Series[Any]:
        return self._frame[name]

    def get_cell(self, name: str, row: int) -> Any:
        return self._frame[name].iloc[row : row + 1].tolist()[0]

    def format_location(self, row: int) -> str:
        return f"{self._frame.index.name or 'row'} {self._frame.index[row]}"

    def get_keys(self) -> list[str]:
        return list(map(str, self._frame.columns))

    def to_records(self) -> Sequence[Mapping[str, Any]]:
        keys = self.get_keys()
        return [dict(zip(keys, row, strict=True)) for row in self._frame.itertuples(index=False, name=None)]


def parse_time_column(column: Any, time_parser: TimeParser) -> tuple[Floats, Floats, dict[int, str]]:
    """Return `time_parser.parse_column(column)`, vectorized for an array or Series."""
    if not hasattr(column, "dtype"):
        return time_parser.parse_column(column)
    import pandas as pd

    if column.dtype.kind == "M":
        times = pd.DatetimeIndex(column)
        if times.tz is None:
            times = times.tz_localize(time_parser.zone, np.ones(len(times), bool), "shift_forward")
        microseconds: Ints = times.tz_convert(None).to_numpy("datetime64[us]").view(np.int64)
        return np.where(times.isna(), np.nan, microseconds / 1e6), np.zeros(len(times)), {}
    try:
        codes, uniques = pd.factorize(pd.Series(column))
    except TypeError:
        return time_parser.parse_column(list(column))
    starts, spans, errors = time_parser.parse_column(uniques.tolist())
    starts, spans = np.append(starts, np.nan), np.append(spans, 0)  # for the code of a missing cell, -1
    invalid_rows = np.flatnonzero(np.isin(codes, list(errors))).tolist()
    return starts[codes], spans[codes], {row: errors[int(codes[row])] for row in invalid_rows}
