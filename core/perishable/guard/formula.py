"""Parses a Signal Temporal Logic formula into RTAMT's syntax tree, and evaluates it with RTAMT's monitor.

RTAMT's own parser is bypassed: it drops unknown characters, associates `-` and `/` to the right, and gives
`and` and `or` a different precedence in each release.
"""

import math
import re
import sys
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

from perishable.errors import InputError

# RTAMT and ANTLR 4.7 import `typing.io`, which Python 3.13 removed.
sys.modules["typing.io"] = typing
try:
    with warnings.catch_warnings(action="ignore"):
        from rtamt.semantics.enumerations.comp_oper import StlComparisonOperator as Comparison
        from rtamt.semantics.interval.interval import Interval
        from rtamt.semantics.stl.discrete_time.offline.ast_visitor import StlDiscreteTimeOfflineAstVisitor
        from rtamt.syntax.ast.parser.ltl import parser_visitor as ltl
        from rtamt.syntax.ast.parser.stl import parser_visitor as stl
finally:
    del sys.modules["typing.io"]

type Node = Any

_SIGNALS = ("validity", "forecast", "age", "reliability", "threshold")
_MAX_LENGTH, _MAX_EXPANDED_LENGTH, _MAX_DEPTH, _MAX_BOUND = 2_000, 50_000, 50, 10_000
_EPSILON = math.ulp(0.0)
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\w+|<->|->|!==?|[<>=]=|&&|\|\||\S", re.ASCII)
_ALIASES = {"G": "always", "F": "eventually", "U": "until", "W": "unless", "X": "next", "sX": "s_next"}
_ALIASES |= {"H": "historically", "O": "once", "S": "since", "Y": "prev", "sY": "s_prev", "!": "not"}
_ALIASES |= {"&": "and", "&&": "and", "|": "or", "||": "or", "->": "implies", "<->": "iff", "!==": "!="}
_FUTURE_OPERATORS = frozenset({"always", "eventually", "until", "unless", "next", "s_next"})

# From the loosest binding to the tightest. Prefix operators bind between `until` and the comparisons.
_LEVELS = ("iff xor", "implies", "or", "and", "until unless since", "< <= == != > >=", "+ -", "* /")
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators.split()}
_RIGHT_ASSOCIATIVE = frozenset({"implies", "until", "unless", "since"})
_COMPARISONS = dict(zip(("<", "<=", "==", "!=", ">", ">="), Comparison, strict=True))
_ARITHMETIC = {"+": ltl.Addition, "-": ltl.Subtraction, "*": ltl.Multiplication, "/": ltl.Division}
_FUNCTIONS = {"abs": ltl.Abs, "sqrt": ltl.Sqrt, "exp": ltl.Exp, "pow": ltl.Pow}
_TERM_TYPES = (ltl.Variable, ltl.Constant, *_ARITHMETIC.values(), *_FUNCTIONS.values())


def _build_iff(left: Node, right: Node) -> Node:
    """RTAMT's `iff` is `-|left - right|`, which is negative even if both operands are true."""
    return ltl.Conjunction(ltl.Implies(left, right), ltl.Implies(right, left))


def _build_bounded(unbounded: Node, some: Node, every: Node) -> Callable[[Node, Node, Interval], Node]:
    """Return a constructor of a bounded `until` or `since` that avoids RTAMT's cubic algorithm.

    `p until[a,b] q = eventually[a,b] q and eventually[a,a] (p until q) and always[0,a-1] p`.
    """

    def build_node(left: Node, right: Node, bounds: Interval) -> Node:
        shifted = some(unbounded(left, right), Interval(bounds.begin, bounds.begin))
        node = ltl.Conjunction(some(right, bounds), shifted)
        return ltl.Conjunction(node, every(left, Interval(0, bounds.begin - 1))) if bounds.begin else node

    return build_node


_PREFIX_OPERATORS: dict[str, Callable[..., Node]] = {
    "not": ltl.Neg,
    "always": ltl.Always,
    "eventually": ltl.Eventually,
    "historically": ltl.Historically,
    "once": ltl.Once,
    "next": ltl.Next,
    "prev": ltl.Previous,
    "s_next": lambda operand: ltl.Neg(ltl.Next(ltl.Neg(operand))),  # RTAMT 0.3.5 has no strong operators
    "s_prev": lambda operand: ltl.Neg(ltl.Previous(ltl.Neg(operand))),
    "rise": ltl.Rise,
    "fall": ltl.Fall,
}
_CONNECTIVES: dict[str, Callable[..., Node]] = {
    "and": ltl.Conjunction,
    "or": ltl.Disjunction,
    "implies": ltl.Implies,
    "iff": _build_iff,
    "xor": lambda left, right: ltl.Neg(_build_iff(left, right)),
    "until": ltl.Until,
    "unless": lambda left, right: ltl.Disjunction(ltl.Always(left), ltl.Until(left, right)),
    "since": ltl.Since,
}
_BOUNDED_OPERATORS: dict[str, Callable[..., Node]] = {
    "always": stl.TimedAlways,
    "eventually": stl.TimedEventually,
    "historically": stl.TimedHistorically,
    "once": stl.TimedOnce,
    "until": _build_bounded(ltl.Until, stl.TimedEventually, stl.TimedAlways),
    "since": _build_bounded(ltl.Since, stl.TimedOnce, stl.TimedHistorically),
    "unless": lambda left, right, bounds: ltl.Disjunction(
        stl.TimedAlways(left, Interval(0, bounds.end)), _BOUNDED_OPERATORS["until"](left, right, bounds)
    ),
}


class Formula:
    """The parsed formula `text`. Time counts the steps that used evidence. Instances are thread-safe.

    Attributes:
        signals: The names of the signals that it reads.
        is_invariant: Whether it is one unbounded `always` with no future operator inside, so that no later
            step can undo a violation.

    Raises:
        InputError: If `text` is not exactly one well-formed formula.
    """

    def __init__(self, text: str) -> None:
        tokens = [_ALIASES.get(token, token) for token in _TOKEN.findall(text.rstrip("; \t\r\n"))]
        self._root = _Parser(text, tokens).parse_formula()
        self.text, self.signals = text, frozenset(tokens).intersection(_SIGNALS)
        future_count = sum(token in _FUTURE_OPERATORS for token in tokens)
        self.is_invariant = isinstance(self._root, ltl.Always) and future_count == 1

    def compute_robustness(self, signals: Mapping[str, Sequence[float]]) -> float:
        """Return the robustness of non-empty, equally long `signals` at the first step.

        The result is negative exactly if the formula is violated. It is `-inf` if a term is undefined at
        any step, as with a NaN sample or a division by zero.
        """
        step_count = len(next(iter(signals.values())))
        try:
            robustness = float(_Visitor(signals, step_count).visit(self._root, step_count)[0])
        except ArithmeticError, ValueError:
            return -math.inf
        return 0.0 if robustness == _EPSILON else robustness


compile_formula = lru_cache(maxsize=128)(Formula)


class _Visitor(StlDiscreteTimeOfflineAstVisitor):  # type: ignore[misc]
    """RTAMT's evaluator on one trace, with interval bounds clipped to the trace length."""

    def __init__(self, signals: Mapping[str, Sequence[float]], step_count: int) -> None:
        self.ast = SimpleNamespace(var_object_dict=signals, offline_results={})
        self._step_count = step_count

    def time_unit_transformer(self, node: Node) -> tuple[int, int]:
        return min(node.begin, self._step_count), min(node.end, self._step_count)

    def visitPredicate(self, node: Node, *args: Any) -> list[float]:
        """Give a zero margin the sign of its truth value, so that `x > x` fails and `x >= x` holds."""
        margins = super().visitPredicate(node, *args)
        if any(map(math.isnan, margins)):
            raise ArithmeticError(f"{node.name} is NaN.")
        is_strict = node.operator in (Comparison.LESS, Comparison.GREATER, Comparison.NEQ)
        return [margin or (-_EPSILON if is_strict else _EPSILON) for margin in margins]


class _Parser:
    """A precedence-climbing parser that also checks the types of operands."""

    def __init__(self, text: str, tokens: list[str]) -> None:
        self._text, self._stack = text, ["", *reversed(tokens)]

    def parse_formula(self) -> Node:
        if len(self._text) > _MAX_LENGTH:
            self._raise_error(f"it is longer than {_MAX_LENGTH:,} characters")
        if set(self._stack).isdisjoint(_SIGNALS):
            self._raise_error(f"it names none of the signals {', '.join(_SIGNALS)}")
        root = self._parse_expression(0, 0)
        if token := self._stack.pop():
            self._raise_error(f"expected an ASCII operator such as 'and' or '>=', got {token!r}")
        self._check_operands("the formula", [root], numeric=False)
        return root

    def _parse_expression(self, min_level: int, depth: int) -> Node:
        left = self._parse_operand(depth + 1)
        while (level := _PRECEDENCE.get(self._stack[-1], -1)) >= min_level:
            operator, depth = self._stack.pop(), depth + 1
            bounds = self._parse_bounds(operator)
            right = self._parse_expression(level + (operator not in _RIGHT_ASSOCIATIVE), depth)
            left = self._build_node(operator, [left, right], bounds)
        return left

    def _parse_operand(self, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            self._raise_error(f"it is nested more than {_MAX_DEPTH} levels deep")
        token = self._stack.pop()
        if token in _SIGNALS:
            return ltl.Variable(token)
        if _NUMBER.fullmatch(token):
            return ltl.Constant(float(token))
        if token == "-":
            return self._build_node("-", [ltl.Constant(0.0), self._parse_operand(depth + 1)])
        if token in _PREFIX_OPERATORS:
            bounds = self._parse_bounds(token)
            return self._build_node(token, [self._parse_expression(_PRECEDENCE["<"], depth)], bounds)
        if token in _FUNCTIONS:
            self._expect_token("(")
        elif token != "(":
            self._raise_error(f"expected a number or one of {', '.join(_SIGNALS)}, got {token!r}")
        operands = [self._parse_expression(0, depth)]
        if token == "pow":
            self._expect_token(",")
            operands.append(self._parse_expression(0, depth))
        self._expect_token(")")
        return operands[0] if token == "(" else self._build_node(token, operands)

    def _parse_bounds(self, operator: str) -> Interval | None:
        if self._stack[-1] != "[" or operator not in _BOUNDED_OPERATORS:
            return None
        match = re.fullmatch(r"\[ ([0-9]+) [,:] ([0-9]+) ]", " ".join(self._stack[:-6:-1]))
        if not match or not int(match[1]) <= int(match[2]) <= _MAX_BOUND:
            self._raise_error(f"{operator}[a,b] takes integer step counts with a <= b <= {_MAX_BOUND}")
        del self._stack[-5:]
        return Interval(int(match[1]), int(match[2]))

    def _build_node(self, operator: str, operands: list[Node], bounds: Interval | None = None) -> Node:
        is_logical = operator in _PREFIX_OPERATORS or operator in _CONNECTIVES
        self._check_operands(f"an operand of {operator!r}", operands, numeric=not is_logical)
        if bounds:
            return _BOUNDED_OPERATORS[operator](*operands, bounds)
        if operator in _COMPARISONS:
            return ltl.Predicate(*operands, _COMPARISONS[operator])
        return (_PREFIX_OPERATORS | _CONNECTIVES | _ARITHMETIC | _FUNCTIONS)[operator](*operands)

    def _check_operands(self, role: str, operands: list[Node], *, numeric: bool) -> None:
        for operand in operands:
            if isinstance(operand, _TERM_TYPES) != numeric:
                self._raise_error(
                    f"{role} must be {'a number' if numeric else 'a condition, such as age <= 9'}"
                )
            if len(operand.name) > _MAX_EXPANDED_LENGTH:
                self._raise_error("it nests too many iff, xor, until, unless or since operators")

    def _expect_token(self, expected: str) -> None:
        if (token := self._stack.pop()) != expected:
            self._raise_error(f"expected {expected!r}, got {token!r}")

    def _raise_error(self, reason: str) -> NoReturn:
        raise InputError(f"Invalid formula {self._text[:200]!r}: {reason}.")
