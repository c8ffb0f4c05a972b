"""A table of named columns that does not import pandas, which is too slow to load for a query."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from perishable.facts.arrays import Array, Bools, Ints


@dataclass(frozen=True)
class ColumnTable:
    """Base class whose dataclass fields are arrays with first axes of equal length."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def get_columns(self) -> dict[str, Array]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def take(self, rows: Ints | Bools) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.get_columns().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = [column.name for column in fields(cls)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})
