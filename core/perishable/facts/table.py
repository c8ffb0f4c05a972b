"""In-memory representations: one fact as a mapping, and many facts as columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from perishable.facts.arrays import Array, Bools, Floats, Ints, make_filled_array
from perishable.facts.timestamps import format_timestamp

NUMERIC_DEFAULTS = {
    "time": math.nan,
    "span": 0.0,
    "until": math.inf,
    "reliability": 1.0,
    "number": math.nan,
    "verified_at": math.nan,
    "deleted": 0.0,
}


class Fact(dict[str, Any]):
    """An immutable fact, keyed by field name (`time`, `subject`, `value` and so on)."""

    __slots__ = ()

    def _raise_immutable(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A Fact cannot be changed. Change a copy: dict(fact).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _raise_immutable

    def __reduce__(self) -> tuple[Any, ...]:
        return Fact, (dict(self),)


@dataclass(frozen=True, slots=True)
class FactTable:
    """Facts as columns. A column that no fact has is absent, and its getter returns the default.

    Attributes:
        numbers: `time`, `until` and `verified_at` in epoch seconds; `span`, the seconds in a bare year or
            month; `reliability`; `number`, the value if it is numeric; and `deleted`, 0 or 1.
        ids: `concept`; `scope`; `subject`, within its scope; `predicate`; `value`; `text`, only where the
            value is missing; `exact_value` (see `encode_value`); `exact_text`, the case-sensitive text;
            `unscoped_tenant`, from conventional tenant keys; and each scope, level and document key.
        scalars: The original values, by field name.
    """

    size: int
    numbers: dict[str, Floats] = field(default_factory=dict)
    ids: dict[str, Ints] = field(default_factory=dict)
    scalars: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def get_numbers(self, name: str) -> Floats:
        column = self.numbers.get(name)
        return make_filled_array(self.size, NUMERIC_DEFAULTS[name]) if column is None else column

    def get_ids(self, name: str) -> Ints:
        return self.ids[name] if name in self.ids else np.zeros(self.size, np.int64)

    def get_scalars(self, name: str) -> Array:
        return self.scalars[name] if name in self.scalars else np.full(self.size, None)

    def get_value_ids(self) -> Ints:
        """Return the id of each value, or of the text where the value is missing."""
        return self.get_ids("value") + self.ids["text"] if "text" in self.ids else self.get_ids("value")

    def take(self, rows: Ints | Bools) -> FactTable:
        indices = rows.nonzero()[0] if rows.dtype == bool else rows
        return FactTable(
            len(indices),
            {name: column[indices] for name, column in self.numbers.items()},
            {name: column[indices] for name, column in self.ids.items()},
            {name: column[indices] for name, column in self.scalars.items()},
        )

    def to_records(self) -> list[dict[str, Any]]:
        """Return one mapping per fact that parses to the same fact. Timestamps are ISO text."""
        columns = {name: column.tolist() for name, column in self.scalars.items()}
        spans = self.get_numbers("span").tolist()
        columns["time"] = list(map(format_timestamp, self.get_numbers("time").tolist(), spans, strict=True))
        for name in sorted(self.numbers.keys() & {"until", "verified_at"}):
            columns[name] = list(map(format_timestamp, self.numbers[name].tolist()))
        if "reliability" in self.numbers:
            columns["reliability"] = self.numbers["reliability"].tolist()
        columns["deleted"] = np.where(self.get_numbers("deleted"), True, np.array(None)).tolist()
        return [
            {name: scalar for name, scalar in zip(columns, row, strict=True) if scalar is not None}
            for row in zip(*columns.values(), strict=True)
        ]

    @staticmethod
    def join(parts: Sequence[FactTable]) -> FactTable:
        tables = [part for part in parts if part.size]
        if len(tables) <= 1:
            return tables[0] if tables else FactTable(0)
        numbers = sorted({name for table in tables for name in table.numbers})
        ids = sorted({name for table in tables for name in table.ids})
        scalars = sorted({name for table in tables for name in table.scalars})
        return FactTable(
            sum(table.size for table in tables),
            {name: np.concatenate([table.get_numbers(name) for table in tables]) for name in numbers},
            {name: np.concatenate([table.get_ids(name) for table in tables]) for name in ids},
            {name: np.concatenate([table.get_scalars(name) for table in tables]) for name in scalars},
        )
