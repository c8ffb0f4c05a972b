"""The commands. Each defers its imports, so that `--help` loads neither pandas nor a model."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from zipfile import is_zipfile

from typer import Argument, Option, Typer

from perishable.cli import options, output
from perishable.cli.options import HISTORY_OPTIONS, OutputFormat, Settings, add_settings
from perishable.errors import InputError, PerishableError, PerishableWarning

if TYPE_CHECKING:
    from perishable.freshness import Freshness

app = Typer(
    help="Stops RAG apps and agents from answering with facts that are no longer true.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Invalid input prints one line to standard error and exits with status 2."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe's default encoding lacks most letters
    print_once = cache(output.print_diagnostic)
    with warnings.catch_warnings():
        warnings.simplefilter("default", PerishableWarning)
        warnings.showwarning = lambda message, *_, **__: print_once("warning", str(message))
        try:
            app(arguments, prog_name="perishable")
        except PerishableError as error:
            usage = options.OPTION_USAGES.get(error.parameter or "")
            output.print_diagnostic("error", f"{error} The option is {usage}." if usage else str(error))
            sys.exit(2)


@app.command("demo")
def run_demo() -> None:
    """Show outdated answers, the current ones, and abstentions. Needs no API key and no model."""
    from perishable.cli.demo import print_demo

    print_demo()


@app.command("audit")
@add_settings("threshold")
def run_audit(
    settings: Settings,
    directory: Annotated[Path, Argument(help="A directory or git checkout of documents.")],
    at: Annotated[str | None, Option(metavar="DATE", help="Audit for this date.")] = None,
    output_path: Annotated[Path | None, Option("--output", "-o", help="Also write an HTML page.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the documents that are probably outdated, and the files that are older copies of others."""
    from perishable.documents import audit

    _require_suffix(output_path, ".html")
    if output_path:
        from perishable.reporting import report  # a missing extra is reported before the work
    with output.show_progress() as progress:
        result = audit(directory, at=at, progress=progress, **settings)
    if output_path:
        report(None, output_path, audit=result)
    if as_json:
        output.print_json(result.to_json())
    else:
        print(result)


@app.command("ask")
@add_settings(*HISTORY_OPTIONS, "half_life", "threshold")
def run_ask(
    settings: Settings,
    history: Annotated[Path, Argument(help="A directory of documents or notes, or a file of dated facts.")],
    question: str,
    as_of: Annotated[str | None, Option(metavar="DATE", help="Answer for this date.")] = None,
    k: Annotated[int, Option("-k", min=1, help="The number of hits to show.")] = 4,
    as_json: options.AsJson = False,
) -> None:
    """Print the evidence for a question, best first, and the verdict on answering with the best."""
    from perishable.cli.asking import answer_question

    if _is_saved_model(history):
        raise InputError(f"{history} is a saved model. Pass the history itself to `perishable ask`.")
    evidence, verdict = answer_question(history, question, k, as_of, settings)
    if as_json:
        hits = [{"text": item.fact["text"], **item.to_json()} for item in evidence]
        output.print_json({"question": question, "evidence": hits, "verdict": verdict.to_json()})
    else:
        output.print_answer(evidence, verdict)


@app.command("fit")
@add_settings(*HISTORY_OPTIONS)
def run_fit(
    settings: Settings,
    history: options.Source,
    output_path: Annotated[Path | None, Option("--output", "-o", help="Save the model (.npz).")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Learn and print the shelf life of each predicate, or of each directory of documents."""
    _require_suffix(output_path, ".npz")
    freshness = _load_or_fit(history, settings)
    if output_path:
        freshness.save(output_path)
    summary = freshness.summary().reset_index()
    if not as_json:
        summary = summary.filter(regex="^(predicate|kind|half_life.*|too_wide|kappa|rows|changes)$")
    output.print_table(summary, OutputFormat.JSON if as_json else OutputFormat.TABLE)


@app.command("backtest")
@add_settings(*HISTORY_OPTIONS)
def run_backtest(
    settings: Settings,
    history: options.Source,
    split: Annotated[str | None, Option(metavar="DATE", help="Train up to here; by default on 70%.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Train on the past and score on what followed, beside two constant-rate baselines."""
    from perishable.backtesting import backtest

    log_end = settings.pop("complete_until", None)
    with output.show_progress() as progress:
        if _is_saved_model(history):
            result = backtest(_load_or_fit(history, settings), log_end, split=split, progress=progress)
        else:
            result = backtest(history, log_end, split=split, progress=progress, **settings)
    if not as_json:
        print(result)
        return
    names = ("scores", "calibration", "thresholds")
    tables = {name: output.to_records(getattr(result, name).reset_index()) for name in names}
    output.print_json({"split": result.split.isoformat(), "probes": result.probes, **tables})


@app.command("report")
@add_settings(*HISTORY_OPTIONS)
def run_report(
    settings: Settings,
    history: options.Source,
    output_path: Annotated[Path, Option("--output", "-o", help="The page.")] = Path("shelf-lives.html"),
) -> None:
    """Write a self-contained HTML page on the fitted model, its backtest and, for a directory, its audit."""
    from perishable.documents import audit
    from perishable.history.files import is_document_directory
    from perishable.reporting import report

    _require_suffix(output_path, ".html")
    freshness = _load_or_fit(history, settings)
    settings.pop("complete_until", None)
    with output.show_progress() as progress:
        result = audit(history, progress=progress, **settings) if is_document_directory(history) else None
        report(freshness, output_path, audit=result, progress=progress)
    print(output_path)


@app.command("stale")
@add_settings(*HISTORY_OPTIONS, "half_life", "threshold", "database")
def run_stale(
    settings: Settings,
    history: options.Source,
    by: Annotated[str | None, Option(metavar="DATE", help="Include what will be stale by this date.")] = None,
    output_format: options.Format = OutputFormat.TABLE,
) -> None:
    """List the facts or documents that are below their threshold, lowest validity first."""
    output.print_table(_load_or_fit(history, settings).stale(by), output_format)


@app.command("refresh")
@add_settings(*HISTORY_OPTIONS, "half_life", "database")
def run_refresh(
    settings: Settings,
    history: options.Source,
    budget: Annotated[int, Option(min=0, help="The number of fetches.")],
    demand: Annotated[Path | None, Option(help="A table of keys and a `demand` column.")] = None,
    at: Annotated[str | None, Option(metavar="DATE", help="Plan for this date.")] = None,
    output_format: options.Format = OutputFormat.TABLE,
) -> None:
    """List the facts or documents whose fetch prevents the most stale answers, best first."""
    freshness = _load_or_fit(history, settings)
    output.print_table(freshness.plan_refresh(budget, at=at, demand=demand), output_format)


def _is_saved_model(source: Path) -> bool:
    suffix = source.suffix.lower()
    return suffix == ".npz" or (suffix not in (".xlsx", ".xlsm", ".ods") and is_zipfile(source))


def _load_or_fit(source: Path, settings: Settings) -> Freshness:
    """Return the saved model at `source`, or one fitted to the history there."""
    from perishable.freshness import Freshness

    if _is_saved_model(source):
        if "complete_until" in settings:
            raise InputError(f"{source} is already fitted. Pass --complete-until to `perishable fit`.")
        freshness = Freshness.load(source, **settings)
    elif "database" in settings:
        raise InputError(f"--database requires a saved model, but {source} is a history.")
    else:
        with output.show_progress() as progress:
            freshness = Freshness.fit(source, progress=progress, **settings)
    if settings.keys() & {"half_lives", "multi_valued"}:  # otherwise a database need not be read whole
        options.require_predicates(settings, freshness.history.read_all().get_scalars("predicate"))
    return freshness


def _require_suffix(output_path: Path | None, suffix: str) -> None:
    """Raise `InputError` unless `output_path` has `suffix`, so that a typo cannot overwrite a history."""
    if output_path and output_path.suffix.lower() != suffix:
        raise InputError(f"--output {output_path} does not end in {suffix}.")
