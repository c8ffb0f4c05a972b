"""Stops RAG apps and agents from answering with facts that are no longer true."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perishable.backtesting import Backtest, backtest
    from perishable.curves import Curve, Exponential, Linear, PowerLaw, TimeToLive, Weibull
    from perishable.documents import Audit, audit
    from perishable.errors import (
        ConvergenceError,
        DatabaseError,
        InputError,
        PerishableError,
        PerishableWarning,
        SetupError,
    )
    from perishable.evidence import Evidence
    from perishable.focus import Focus, parse_focus
    from perishable.freshness import Freshness
    from perishable.graph import EventGraph
    from perishable.guard.requests import Request
    from perishable.guard.verdict import StaleEvidenceError, Verdict, verify
    from perishable.reporting import report
    from perishable.shadow import Shadow

__all__ = [
    "Audit",
    "Backtest",
    "ConvergenceError",
    "Curve",
    "DatabaseError",
    "EventGraph",
    "Evidence",
    "Exponential",
    "Focus",
    "Freshness",
    "InputError",
    "Linear",
    "PerishableError",
    "PerishableWarning",
    "PowerLaw",
    "Request",
    "SetupError",
    "Shadow",
    "StaleEvidenceError",
    "TimeToLive",
    "Verdict",
    "Weibull",
    "audit",
    "backtest",
    "parse_focus",
    "report",
    "verify",
]

# Each name is imported on first use, so that nobody pays for the features that they leave alone.
_NAMES_BY_MODULE = {
    "backtesting": ("Backtest", "backtest"),
    "curves": ("Curve", "Exponential", "Linear", "PowerLaw", "TimeToLive", "Weibull"),
    "documents": ("Audit", "audit"),
    "errors": (
        "ConvergenceError",
        "DatabaseError",
        "InputError",
        "PerishableError",
        "PerishableWarning",
        "SetupError",
    ),
    "evidence": ("Evidence",),
    "focus": ("Focus", "parse_focus"),
    "freshness": ("Freshness",),
    "graph": ("EventGraph",),
    "guard.requests": ("Request",),
    "guard.verdict": ("StaleEvidenceError", "Verdict", "verify"),
    "reporting": ("report",),
    "shadow": ("Shadow",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"perishable.{module}"), name))
    raise AttributeError(f"module 'perishable' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
