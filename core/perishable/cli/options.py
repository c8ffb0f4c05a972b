"""The options that several commands share, and their conversion to `Freshness` arguments."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from perishable.errors import InputError
from perishable.facts.values import Scalar, normalize_name

type Settings = dict[str, Any]
"""The arguments of `Freshness.fit` that the user's options set."""

OPTION_USAGES = {
    "as_of": "--as-of DATE",
    "at": "--at DATE",
    "by": "--by DATE",
    "complete_until": "--complete-until DATE",
    "database": "--database URL",
    "day_first": "--day-first or --month-first",
    "document": "--document KEY",
    "half_lives": "--half-life PREDICATE=DAYS",
    "keys": "--key FIELD=YOUR_KEY",
    "scope": "--scope KEY",
    "split": "--split DATE",
}
"""The option that corresponds to each `InputError.parameter`."""


class OutputFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


Source = Annotated[Path, Argument(help="A directory of documents, a file of facts, or a saved model (.npz).")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Format = Annotated[OutputFormat, Option("--format")]

_SHARED_OPTIONS = {
    "complete_until": (str, Option(metavar="DATE", help="The rows log every change up to this date.")),
    "key": (list[str], Option(metavar="FIELD=YOUR_KEY", help="Map a column, as in time=published.")),
    "day_first": (bool, Option("--day-first/--month-first", help="How to read 03/04/2026.")),
    "multi_valued": (list[str], Option(metavar="PREDICATE", help="No value supersedes another.")),
    "scope": (list[str], Option(metavar="KEY", help="A column, such as a tenant, that partitions facts.")),
    "document": (str, Option(metavar="KEY", help="The column that identifies a document.")),
    "half_life": (list[str], Option(metavar="PREDICATE=DAYS", help="Set a half-life, or never.")),
    "threshold": (float, Option(help="The minimum validity that passes; by default 0.5.")),
    "database": (str, Option(metavar="URL", envvar="PERISHABLE_DATABASE", help="A saved model's history.")),
}
HISTORY_OPTIONS = ("complete_until", "key", "day_first", "multi_valued", "scope", "document")


def add_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds the named options to a command, which receives them as `settings`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            settings = _build_settings({name: arguments.pop(name) for name in names})
            command(settings, **arguments)

        _, *parameters = signature(command).parameters.values()
        for name in names:
            annotation: Any = Annotated[*_SHARED_OPTIONS[name]]
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        vars(run_command)["__signature__"] = Signature(parameters)
        return run_command

    return decorate


def _build_settings(options: Settings) -> Settings:
    """Return the `Freshness` arguments for the given `options` only, so that a saved model keeps the rest."""
    half_lives = _parse_pairs(options.pop("half_life", None), "--half-life", "price=7")
    options["half_lives"] = {predicate: _parse_half_life(days) for predicate, days in half_lives.items()}
    options["keys"] = _parse_pairs(options.pop("key", None), "--key", "time=published")
    return {name: value for name, value in options.items() if value not in (None, (), [], {})}


def require_predicates(settings: Settings, predicates: Iterable[Scalar]) -> None:
    """Raise `InputError` if an option names a predicate that is not among the history's `predicates`."""
    known = sorted({normalize_name(predicate) for predicate in set(predicates)} - {""})
    for setting, option in {"half_lives": "--half-life", "multi_valued": "--multi-valued"}.items():
        for name in settings.get(setting, ()):
            if normalize_name(name) not in known:
                listing = ", ".join(known[:30]) or "none"
                raise InputError(f"{option} names {name!r}, but the history's predicates are {listing}.")


def _parse_pairs(pairs: list[str] | None, option: str, example: str) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"{option} {pair!r} has no '='. Write it like {option} {example}.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def _parse_half_life(days: str) -> timedelta | None:
    if days.casefold() == "never":
        return None
    with suppress(ValueError, OverflowError):
        if 0 < float(days) < math.inf:
            return timedelta(days=float(days))
    raise InputError(f"--half-life must be a positive number of days, or never, got {days!r}.")
