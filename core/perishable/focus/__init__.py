"""Temporal expressions in text, and the time that a question is about."""

from perishable.focus.parser import Focus, parse_focus

__all__ = ["Focus", "parse_focus"]
