"""Exception and warning classes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class PerishableError(Exception):
    """Base class of the exceptions that this library raises.

    Attributes:
        parameter: The name of the parameter that is invalid, or that resolves the error if set; or None.
    """

    def __init__(self, message: object, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class InputError(PerishableError, ValueError):
    """A fact, file or argument is invalid."""


class SetupError(PerishableError, RuntimeError):
    """The components are configured or combined in an unsupported way."""


class DatabaseError(PerishableError):
    """The history database is unreachable, locked, full or corrupt. The call is safe to retry."""


class ConvergenceError(PerishableError, RuntimeError):
    """Posterior inference did not converge. `diagnostics` has the keys of `Inference.diagnostics`."""

    def __init__(self, message: str, diagnostics: Mapping[str, float] | None = None) -> None:
        super().__init__(message)
        self.diagnostics = dict(diagnostics or {})


class MissingExtraError(PerishableError, ImportError):
    """A feature needs an optional dependency or a model that is not installed."""


class PerishableWarning(UserWarning):
    """A result was computed from incomplete input or too little data."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `MissingExtraError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. In a checkout of perishable, run: pip install '.[{extra}]'"
        ) from error
