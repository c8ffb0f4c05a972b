"""CSV, Excel, JSON Lines and Parquet histories."""

import gzip
import json
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from perishable import InputError, PerishableWarning
from support.histories import get_statuses, make_freshness, make_price

CLEAN = """subject,predicate,value,time
Vela,price,10.5,2026-01-25
Vela,price,12,2026-04-03
NA,code,007,2026-02-14
"""
SHEET = [
    ["Prices over time"],
    [],
    ["Subject", "Predicate", "Value", "Time"],
    ["Vela", "price", 10.5, datetime(2026, 1, 25)],
    [],
    ["Vela", "price", 12, "2026-04-03"],
    ["NA", "code", "007", datetime(2026, 2, 14)],
]


def to_json_lines(text):
    header, *rows = (line.split(",") for line in text.splitlines())
    return "\n\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows)


def write_text(path, content):
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def read_history(path):
    freshness = make_freshness()
    freshness.observe(path)
    return freshness.history.read_all()


def assert_equals_clean_file(path):
    facts, expected = read_history(path), read_history(write_text(path.with_name("clean.csv"), CLEAN))
    assert len(facts) == len(get_statuses(path)) == 3
    assert facts.get_ids("concept").tolist() == expected.get_ids("concept").tolist()
    assert facts.get_value_ids().tolist() == expected.get_value_ids().tolist()
    assert facts.get_numbers("time").tolist() == expected.get_numbers("time").tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("history.csv", CLEAN.replace(",", ";").replace("10.5", "10,5")),
        ("history.csv", CLEAN.replace(",", ";").replace("time", "time;Note, if any")),
        ("history.csv", CLEAN.replace("time", "time,Note; if any")),
        ("history.csv", '"' + CLEAN.strip().replace(",", '";"').replace("\n", '"\n"') + '"'),
        ("history.tsv", CLEAN.replace(",", "\t")),
        ("HISTORY.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("history.csv", CLEAN.replace(",", ", ")),
        ("history.csv", CLEAN + "\n\n"),
        ("history.csv", "Prices\nExported, 2026\n\n" + CLEAN.replace("\nNA", "\n,,,\n\nNA") + ",,,\n"),
        ("history.csv", CLEAN.replace("subject,predicate,value,time", "Subject,PREDICATE, Value ,Time")),
        ("history.csv", CLEAN.replace("2026-01-25", "25/01/2026").replace("2026-04-03", "03/04/2026")),
        ("history.csv.gz", CLEAN),
        ("history.jsonl", to_json_lines(CLEAN)),
    ],
)
def test_text_file_variant_equals_the_clean_file(tmp_path, name, content):
    assert_equals_clean_file(write_text(tmp_path / name, content))


def test_workbook_with_a_cover_sheet_equals_the_clean_file(tmp_path):
    assert_equals_clean_file(
        write_workbook(tmp_path / "history.xlsx", About=[["Date", "2026-09-01"]], Blank=[], Data=SHEET)
    )


def test_workbook_with_two_histories_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'North', 'South' each hold a history"):
        read_history(write_workbook(tmp_path / "history.xlsx", North=SHEET, South=SHEET))


@pytest.mark.parametrize("cell", ["NULL", "#N/A", "#REF!", "#DIV/0!"])
def test_error_cell_is_skipped_with_its_line_number(tmp_path, cell):
    row = ["Vela", "price", cell, "2026-08-01"]
    text_path = write_text(tmp_path / "history.csv", CLEAN + "\n\n\n" + ",".join(row))
    for path in (text_path, write_workbook(tmp_path / "history.xlsx", Data=[*SHEET, row])):
        with pytest.warns(PerishableWarning, match="Skipped 1 of 4 rows .* line 8"):
            assert len(read_history(path)) == 3


@pytest.mark.parametrize("key", ["until", "reliability"])
def test_formula_error_in_an_optional_field_is_rejected(tmp_path, key):
    rows = [["subject", "predicate", "value", "time", key], ["Vela", "price", "10", "2026-08-01", "#REF!"]]
    text_path = write_text(tmp_path / "history.csv", "\n".join(map(",".join, rows)))
    for path in (text_path, write_workbook(tmp_path / "history.xlsx", Data=rows)):
        with pytest.raises(InputError, match=f"line 2: cannot read {key}='#REF!'"):
            read_history(path)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,66", "1,659"], [1.66, 1.659]),
        (["1.200", "1.200,00", "1.200.000"], [1200, 1200, 1_200_000]),
        (["1.200", "1.25"], [1.2, 1.25]),
    ],
)
def test_decimal_mark_is_inferred_from_the_column(tmp_path, cells, expected):
    rows = [f"Vela;price;{cell};2026-08-{day}" for day, cell in enumerate(cells, 10)]
    path = write_text(tmp_path / "history.csv", "\n".join(["subject;predicate;value;time", *rows]))
    assert read_history(path).get_numbers("number").tolist() == expected


def test_parquet_keeps_long_integers_in_a_nullable_column(tmp_path):
    subjects = pd.array([2**60, 2**60 + 1, None], "Int64")
    frame = pd.DataFrame({"subject": subjects, "predicate": "p", "value": [1, 2, 3]})
    frame.assign(time=pd.date_range("2026-08-29", periods=3)).to_parquet(tmp_path / "history.parquet")
    assert get_statuses(tmp_path / "history.parquet") == ["current"] * 3


def test_parquet_int96_timestamp_in_year_9999_does_not_overflow(tmp_path):
    frame = pd.DataFrame([make_price(12, datetime(2026, 8, 30), until=datetime(9999, 12, 31))])
    frame.to_parquet(tmp_path / "history.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert make_freshness().assess(tmp_path / "history.parquet")[0].until.year == 9999


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("history.csv", b"", "empty"),
        ("history.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("history.csv", CLEAN.replace("time", "seen").encode(), "'seen'.*keys="),
        ("history.csv", CLEAN.replace("subject", "who").encode(), "'who'.*keys="),
        ("history.csv", b"Prices\nItem;Cost;Seen\nVela;1,5, 2,5;2026-08-25\n", "are 'Item', 'Cost', 'Seen'"),
        ("history.csv", CLEAN.replace("value", "Time").encode(), "Two columns"),
        ("history.csv", CLEAN.replace("10.5", "10,5").encode(), "line 2"),
        ("history.csv", b"Title\n" + CLEAN.replace("2026-04-03", "").encode(), "line 4.*needs a time"),
        ("history.csv.gz", gzip.compress(CLEAN.encode())[:30], "Cannot read"),
        ("history.jsonl", b'{"time": 2020}\n{oops\n', "line 2 is not JSON"),
        ("history.parquet", b"nothing", "Cannot read"),
        ("history.xlsx", b"PK", "not a zip file"),
        ("history.xls", b"", "Save it as CSV"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_history(tmp_path / name)
