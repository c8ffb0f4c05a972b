"""Command output. Users' text is never interpreted as markup, a terminal escape or a spreadsheet formula."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from perishable.cli.options import OutputFormat
from perishable.facts.values import parse_number, sanitize_text

if TYPE_CHECKING:
    import pandas as pd

    from perishable.evidence.record import Evidence
    from perishable.guard.verdict import Verdict

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that updates a spinner on a terminal, and does nothing elsewhere."""
    with Console(stderr=True).status("Reading") as status:
        yield lambda stage: status.update(Text(stage))


def print_diagnostic(level: str, message: str) -> None:
    print(f"{level}: {sanitize_text(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def to_records(table: pd.DataFrame) -> Any:
    """Return the rows of `table` as JSON values."""
    return json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))


def print_table(table: pd.DataFrame, output_format: OutputFormat = OutputFormat.TABLE) -> None:
    from perishable.evidence.summaries import render_table

    if output_format == OutputFormat.JSON:
        print_json(to_records(table))
    elif output_format == OutputFormat.CSV:
        escaped = table.map(_escape_formula).rename(columns=_escape_formula)
        escaped.to_csv(sys.stdout, index=False, lineterminator="\n")
    else:
        print(render_table(table))


def print_answer(evidence: Sequence[Evidence], verdict: Verdict) -> None:
    """Print each hit with its source and validity, and then whether `verdict` passes."""
    for number, item in enumerate(evidence, 1):
        source = f"{_shorten_text(item.fact['source'], 80)}; " if item.fact.get("source") else ""
        replaced = f"; replaced {_shorten_text(item.replaced[0], 80)}" if item.replaced else ""
        print(f"{number}. {_shorten_text(item.fact['text'])}")
        print(f"   {source}{item.label}; validity {item.validity:.2f}{replaced}")
    claim = "be still true" if all(item.present for item in evidence[:1]) else "have been true then"
    if verdict.ok:
        print(f"\nPASS: The best match is likely enough to {claim} ({verdict.confidence_bound:.2f}).")
    else:
        print("\nABSTAIN:", *map(sanitize_text, verdict.details.splitlines()), sep="\n")


def _shorten_text(value: object, max_length: int = 400) -> str:
    text = str(value)
    return sanitize_text(" ".join(text[:max_length].split())) + "..." * (len(text) > max_length)


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula and parse_number(cell) is None else cell
