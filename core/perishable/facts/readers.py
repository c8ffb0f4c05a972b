"""Readers for CSV, Excel, JSON Lines and Parquet files. A DataFrame's index holds the line numbers."""

import csv
import gzip
import json
import os
import re
import zipfile
import zlib
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any

import pandas as pd

from perishable.errors import InputError, require_extra
from perishable.facts.fields import FieldMap

_DELIMITERS = "\t;|,"
_MAX_HEADER_LINE, _MAX_SNIFFED_LENGTH = 50, 1000
_DECIMAL_COMMA = re.compile(r"[+-]?(?![1-9]\d{0,2},\d{3}$)[\d.]+,\d+")
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3}|(\.\d{3})+)")
_MISSING_VALUES = ("", "NaN", "nan", "NULL", "null", "#N/A", "\\N")  # NA, N/A and None are valid values
_FORMULA_ERRORS = ("#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!")


def read_table(location: str | os.PathLike[str], fields: FieldMap) -> pd.DataFrame:
    """Read a file by its extension, without blank rows. The header is the row that names the time field."""
    path = Path(location)
    is_compressed = path.suffix.lower() == ".gz"
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    if suffix in (".xls", ".ods", ".json"):
        raise InputError(f"{path}: {suffix} files are not read. Save it as CSV, .xlsx, .jsonl or Parquet.")
    try:
        if suffix in (".parquet", ".pq") or path.is_dir():
            return _read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return _read_excel(path, fields)
        with (gzip.open if is_compressed else open)(path, "rt", encoding="utf-8-sig") as file:
            return _read_json_lines(file) if suffix in (".jsonl", ".ndjson") else _read_csv(file, fields)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, KeyError, EOFError, csv.Error, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from error


def _read_parquet(path: Path) -> pd.DataFrame:
    with require_extra("local"):
        import pyarrow.parquet

    # The defaults overflow Spark's 9999-12-31 in nanoseconds, and round long integers in nullable columns.
    table = pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us")
    frame: pd.DataFrame = table.to_pandas(integer_object_nulls=True)
    return frame


def _read_json_lines(file: IO[str]) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg})") from None
            if not isinstance(records[number], dict):
                raise ValueError(f"line {number} is not a JSON object. Write one object per line")
    return pd.DataFrame(list(records.values()), index=pd.Index(list(records), name="line"), dtype=object)


def _read_excel(path: Path, fields: FieldMap) -> pd.DataFrame:
    import openpyxl  # pandas' reader would turn a formula error in `until` into "never expires"

    tables = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would truncate the rows
            frame = pd.DataFrame(list(zip_longest(*sheet.values)), dtype=object).T
            if frame.size:
                index = _find_header(frame[:_MAX_HEADER_LINE].fillna("").map(str).to_numpy().tolist(), fields)
                tables[sheet.title] = _apply_header(
                    frame.mask(frame.isin(_MISSING_VALUES))[index:], index, fields
                )
    titles = [title for title, table in tables.items() if fields.is_history_header(table.columns)]
    if len(titles) > 1:
        raise ValueError(
            f"the sheets {', '.join(map(repr, titles))} each hold a history. Merge them into one"
        )
    if not tables:
        raise ValueError("the file is empty")
    return tables[next(iter(titles or tables))]


def _read_csv(file: IO[str], fields: FieldMap) -> pd.DataFrame:
    lines = [line.rstrip() for line in islice(file, _MAX_HEADER_LINE)]
    if not any(lines):
        raise ValueError("the file is empty")
    rows = [
        next(csv.reader([line], delimiter=_sniff_delimiter(line), skipinitialspace=True)) for line in lines
    ]
    index = _find_header(rows, fields)
    delimiter = _sniff_delimiter(lines[index])
    file.seek(0)
    # With the header read as data, pandas rejects a longer row instead of shifting or truncating it.
    frame = pd.read_csv(
        file,
        sep=delimiter,
        skiprows=index,
        header=None,
        dtype=object,
        keep_default_na=False,
        na_values=_MISSING_VALUES,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return _apply_header(frame if delimiter == "," else frame.apply(_resolve_decimal_marks), index, fields)


def _sniff_delimiter(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=line.count, reverse=True)
    sample = f"{line[:_MAX_SNIFFED_LENGTH]},"  # the comma is the default
    return sniffer.sniff(sample, _DELIMITERS).delimiter


def _find_header(rows: list[list[str]], fields: FieldMap) -> int:
    """Return the index of the row with the most names, among those that name the fields if any does."""
    indices = [index for index, row in enumerate(rows) if fields.is_history_header(row)] or range(len(rows))
    return max(indices, key=lambda index: sum(cell[:1].isalpha() for cell in rows[index]))


def _apply_header(frame: pd.DataFrame, skipped_line_count: int, fields: FieldMap) -> pd.DataFrame:
    """Name the columns after the first row, drop blank rows, and clear formula errors from the labels."""
    frame.columns = pd.Index(frame.iloc[0].fillna("").map(str))
    frame.index = pd.RangeIndex(len(frame), name="line") + skipped_line_count + 1
    aliases = fields.resolve_aliases(tuple(frame.columns))
    keys = {key for name in ("subject", "predicate", "value") for key in aliases.get(name, [name])}
    for key in keys.intersection(frame.columns):
        frame[key] = frame[key].mask(frame[key].isin(_FORMULA_ERRORS))
    return frame.iloc[1:].dropna(how="all")


def _resolve_decimal_marks(column: pd.Series[Any]) -> pd.Series[Any]:
    """In a column with a definite decimal comma, such as 1,66, read 1,659 as 1.659 and 1.200 as 1200."""
    cells = [cell for cell in column.unique() if isinstance(cell, str)]
    if not any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return column
    grouped = filter(_GROUPED_NUMBER.fullmatch, cells)
    numbers = {cell: cell.replace(".", "").replace(",", ".") for cell in grouped}
    return column.map(lambda cell: numbers.get(cell, cell))
