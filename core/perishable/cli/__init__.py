"""The `perishable` command."""

from perishable.cli.commands import main

__all__ = ["main"]
