"""Temporal expressions, and the rule engine that finds them in a text."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

from perishable.focus.periods import Period
from perishable.focus.vocabulary import Tense, compile_pattern


class Context(NamedTuple):
    """A text and what its expressions are resolved against.

    Attributes:
        tokens: The lowercase words of `text`, and the names of the digit shapes in it.
        now: The aware reference time of relative expressions.
        tense: Selects the past or the next occurrence of an expression without a year.
        day_first: The order of day and month in 03/04/2026, or None if it is unknown.
    """

    text: str
    tokens: set[str]
    now: datetime
    tense: Tense
    day_first: bool | None = None


class Kind(IntEnum):
    """The class of an expression, from the least to the most ambiguous."""

    DATE = auto()  # "5 March 2021"
    RELATIVE = auto()  # "last week", which may be a title
    NUMBER = auto()  # "2019", which may be an amount or a model
    RECURRING = auto()  # "March" or "Monday", which may be a name or a habit
    UNORDERED = auto()  # "03/04/2026"; its period covers both orders of day and month


class Interpretation(NamedTuple):
    """The period that an expression denotes. `resolve_in_year` is set if the expression has no year."""

    period: Period
    kind: Kind
    resolve_in_year: Callable[[int], Period] | None = None


class Expression(NamedTuple):
    """An interpretation of the characters from offset `start` to offset `end`."""

    start: int
    end: int
    interpretation: Interpretation


type Interpreter = Callable[[re.Match[str], Context], Interpretation | None]


class Rule:
    """A pattern and its interpreter. The pattern is tried only on a text with one of the trigger tokens."""

    def __init__(self, triggers: Iterable[str], pattern: str, interpret: Interpreter) -> None:
        self.triggers = frozenset(triggers)
        self.interpret = interpret
        self._source = pattern

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return compile_pattern(rf"\b(?=\w)(?:{self._source})\b")


def find_expressions(context: Context, rules: Sequence[Rule]) -> list[Expression]:
    """Return the expressions in text order. Of two that overlap, that of the earlier rule is kept."""
    matched_offsets: set[int] = set()
    expressions = []
    for rule in rules:
        if rule.triggers.isdisjoint(context.tokens):
            continue
        for match in rule.pattern.finditer(context.text):
            if matched_offsets.isdisjoint(span := range(*match.span())):
                matched_offsets.update(span)
                with suppress(ValueError, OverflowError):  # 31 February, or a million years ago.
                    if interpretation := rule.interpret(match, context):
                        expressions.append(Expression(span.start, span.stop, interpretation))
    return sorted(expressions)
