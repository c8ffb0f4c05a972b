"""Reading and validation of facts from mappings, DataFrames and files."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from perishable.errors import InputError, PerishableWarning
from perishable.facts.fields import FieldMap
from perishable.facts.parsing import assign_source_concepts, parse_facts
from perishable.facts.rows import DataFrameRows, MappingRows, Rows, parse_time_column
from perishable.facts.table import FactTable
from perishable.facts.values import normalize_name

if TYPE_CHECKING:
    import pandas as pd

type FactsLike = pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]

_MIN_KEY_SIMILARITY = 0.85


@dataclass(frozen=True)
class Schema(FieldMap):
    """A `FieldMap` that converts any `FactsLike` to rows, and validated rows to a `FactTable`."""

    _seen_fields: set[str] = field(default_factory=set, init=False, compare=False)

    def to_rows(self, facts: FactsLike) -> Rows:
        """Return `facts` as rows keyed by field name. The input is not modified."""
        if isinstance(facts, str | os.PathLike):
            from perishable.facts.readers import read_table

            facts = read_table(facts, self)
        if hasattr(facts, "columns"):
            return self._rename_columns(facts)
        records = [facts] if isinstance(facts, Mapping) else list(facts)
        for row, record in enumerate(records):
            if type(record) is not dict and not isinstance(record, Mapping):
                raise InputError(
                    f"fact {row + 1} is {record!r:.80}. Give each fact as a mapping, "
                    "such as {'subject': 'Vela', 'predicate': 'price', 'value': 12, 'time': '2026-08-25'}."
                )
        if any(map(self.resolve_aliases, set(map(tuple, records)))):
            records = list(map(self.rename_keys, records))
        return MappingRows(records, range(len(records)), "fact")

    def parse(self, rows: Rows) -> FactTable:
        """Parse facts for assessment. A fact with an invalid `time` is undated, with a warning."""
        facts, time_errors = self._parse_validated(rows)
        for row, hint in list(time_errors.items())[:1]:
            # The message omits the row number, so that the warnings filter shows each value once.
            message = f"Cannot read {self.get_key('time')}={rows.get_cell('time', row)!r:.80}: {hint}."
            warnings.warn(f"{message} It counts as undated.", PerishableWarning, stacklevel=2)
        return facts

    def parse_history(self, rows: Rows) -> FactTable:
        """Parse facts for storage or training. Blank rows are omitted, and every other row needs a `time`."""
        if not len(rows):
            return FactTable(0)
        if not rows.has_column("time"):
            raise self.make_undated_error(rows)
        self.require_scope(rows)
        facts, time_errors = self._parse_validated(rows)
        assign_source_concepts(self, facts)
        is_undated = np.isnan(facts.get_numbers("time"))
        if not is_undated.any():
            return facts
        has_content = (facts.get_value_ids() | facts.get_ids("subject") | facts.get_ids("predicate")) != 0
        for row in sorted({*time_errors, *np.flatnonzero(is_undated & has_content)[:1].tolist()})[:1]:
            hint = time_errors.get(row, "every row of a history needs a time; fill it in or remove the row")
            raise self.make_cell_error(rows, row, "time", hint)
        return facts.take(~is_undated)

    def select_observations(self, facts: FactTable, rows: Rows) -> FactTable:
        """Return the `facts` that have a concept. Warn if some have none, and raise if none has one."""
        skipped = np.flatnonzero(facts.get_ids("concept") == 0)
        if not len(skipped):
            return facts
        if len(skipped) == len(facts):
            raise self.make_unkeyed_error(rows)
        dated_rows = np.flatnonzero(
            ~np.isnan(parse_time_column(rows.get_column("time"), self.time_parser)[0])
        )
        warnings.warn(
            f"Skipped {len(skipped):,} of {len(facts):,} rows that lack a subject, a predicate or a value; "
            f"the first is {rows.format_location(int(dated_rows[skipped[0]]))}.",
            PerishableWarning,
            stacklevel=4,
        )
        return facts.take(facts.get_ids("concept") != 0)

    def require_scope(self, rows: Rows) -> None:
        """Raise `InputError` if no row has one of the scope keys, since all would then share a scope."""
        for key in self.scope:
            if not rows.has_column(key):
                raise InputError(
                    f"scope names {key!r}, but the keys are {_format_keys(rows)}. "
                    "Give shared facts the key too, with a value of their own.",
                    "scope",
                )

    def make_undated_error(self, rows: Rows) -> InputError:
        """Return the error for `rows` of which none has a valid `time`."""
        if rows.has_column("time"):
            for row, hint in parse_time_column(rows.get_column("time"), self.time_parser)[2].items():
                return self.make_cell_error(rows, row, "time", hint)
        return InputError(
            f"No fact has a date under {self.get_key('time')!r}. The keys found are {_format_keys(rows)}. "
            "Name the one that holds the date: keys={'time': 'your key'}.",
            "keys",
        )

    def make_unkeyed_error(self, rows: Rows) -> InputError:
        """Return the error for `rows` of which none has a concept."""
        return InputError(
            "A history needs a subject, a predicate and a value or text, but no row has them all. "
            f"The keys found are {_format_keys(rows)}. Name yours: keys={{'subject': 'your key'}}.",
            "keys",
        )

    def _rename_columns(self, frame: Any) -> DataFrameRows:
        if not hasattr(frame, "iloc"):
            raise InputError(f"Cannot read a {type(frame).__name__}. Convert it to a pandas DataFrame.")
        if any(self.has_time_key([name]) for name in frame.index.names if name not in (None, *frame.columns)):
            frame = frame.reset_index()
        aliases = self.resolve_aliases(tuple(frame.columns))
        columns = [normalize_name(str(key)) for key in frame]
        for key in (key for name in self.field_names for key in aliases.get(name, [name])):
            if columns.count(normalize_name(key)) > 1:
                raise InputError(f"Two columns are called {key!r}. Remove or rename one.")
        renamed = frame.copy(deep=False)
        for name, (first_key, *other_keys) in aliases.items():
            column = frame[first_key]
            for key in other_keys:
                column = column.astype(object).mask(column.isna() | (column == ""), frame[key].astype(object))
            renamed[name] = column
        return DataFrameRows(renamed)

    def _parse_validated(self, rows: Rows) -> tuple[FactTable, dict[int, str]]:
        # Any fact may lack a key, so a misspelled one would otherwise let superseded or expired facts pass.
        for name in filter(None, {*self.keys, self.document} - rows.names):
            used_keys = (*self.field_names, *self.configured_keys)
            if match := _find_similar_key(self.get_key(name), tuple(rows.get_keys()), used_keys):
                parameter, index = ("keys", f"[{name!r}]") if name in self.keys else ("document", "")
                message = f"{parameter}{index} is {self.get_key(name)!r}, but the facts have {match!r}."
                raise InputError(f"{message} Use their spelling.", parameter)
        facts, time_errors = parse_facts(self, rows)
        # A store may mix chunks with notes, so the key is required only until it has been seen.
        if self.document and self.document not in self._seen_fields:
            if rows.has_column(self.document):
                self._seen_fields.add(self.document)
            elif "text" in facts.ids and not facts.get_ids("concept").any():
                message = f"document is {self.document!r}, but the keys are {_format_keys(rows)}."
                raise InputError(f"{message} Name the key that identifies a document.", "document")
        return facts, time_errors


@lru_cache(maxsize=1024)
def _find_similar_key(key: str, found_keys: tuple[str, ...], used_keys: tuple[str, ...]) -> str | None:
    """Return an unused key that `key` probably misspells: a close match with the same initial and digits."""

    def get_signature(name: str) -> list[str]:
        return [name[:1], *filter(str.isdigit, name)]

    key, used_names = normalize_name(key), set(map(normalize_name, used_keys))
    by_name = {normalize_name(found_key): found_key for found_key in found_keys}
    names = [name for name in by_name.keys() - used_names if get_signature(name) == get_signature(key)]
    return next((by_name[name] for name in get_close_matches(key, names, 1, _MIN_KEY_SIMILARITY)), None)


def _format_keys(rows: Rows) -> str:
    return ", ".join(f"{key!r:.60}" for key in rows.get_keys()[:30]) or "none"
