"""Formulas against a direct evaluation of the STL semantics."""

import logging
import math
import operator
import random
import sys

import pytest

from perishable.errors import InputError
from perishable.guard.formula import Formula

SIGNALS = {"validity": [0.39], "threshold": [0.5], "age": [81.0], "reliability": [1.0]}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
LEVELS = [
    "iff xor",
    "implies",
    "or",
    "and",
    "until unless since",
    "prefix",
    " ".join(COMPARISONS),
    "+ -",
    "* /",
]
PRECEDENCE = {name: level for level, names in enumerate(LEVELS) for name in names.split()}
BOUNDED = ["always", "eventually", "historically", "once", "until", "unless", "since"]
PREFIX = [*BOUNDED[:4], "not", "next", "s_next", "prev", "s_prev", "rise", "fall"]


def generate_term(rng, depth):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(["validity", "age", 0.25, 0.5, 1.0])
    name = rng.choice(list(ARITHMETIC))
    right = rng.choice([0.5, 2.0]) if name == "/" else generate_term(rng, depth - 1)
    return name, None, generate_term(rng, depth - 1), right


def generate_formula(rng, depth):
    """Return a random tree of `(operator, bounds, *operands)`."""
    if depth == 0:
        return rng.choice(list(COMPARISONS)), None, rng.choice(["validity", "age"]), generate_term(rng, 2)
    name = rng.choice([*PREFIX, *" ".join(LEVELS[:5]).split()])
    bounds = (
        sorted(rng.choices([0, 1, 2, 3, 10_000], k=2)) if name in BOUNDED and rng.random() < 0.6 else None
    )
    operand_count = 1 if name in PREFIX else 2
    return name, bounds, *(generate_formula(rng, rng.randrange(depth)) for _ in range(operand_count))


def format_tree(tree, min_level=0):
    """Return the text of `tree` with only the parentheses that conventional precedence requires."""
    if not isinstance(tree, tuple):
        return str(tree)
    name, bounds, *operands = tree
    level, symbol = PRECEDENCE.get(name, PRECEDENCE["prefix"]), f"{name}{bounds or ''}"
    if name in PREFIX:
        text = f"{symbol} {format_tree(operands[0], level)}"
    else:
        is_right = name in ("implies", "until", "unless", "since")
        left, right = (
            format_tree(operands[0], level + is_right),
            format_tree(operands[1], level + (not is_right)),
        )
        text = f"{left} {symbol} {right}"
    return f"({text})" if level < min_level else text


def evaluate_directly(tree, signals, time, is_boolean):
    """Return the robustness by its definition; if `is_boolean`, comparisons are +1 (true) or -1 (false)."""
    if not isinstance(tree, tuple):
        return signals[tree][time] if tree in signals else tree
    name, bounds, *operands = tree
    length, (begin, end) = len(signals["age"]), bounds or (0, 10_000)
    future, past = (
        range(time + begin, min(time + end + 1, length)),
        range(max(time - end, 0), time - begin + 1),
    )

    def get_value(index, at=time, default=None):
        return evaluate_directly(operands[index], signals, at, is_boolean) if 0 <= at < length else default

    def get_minimum(times):
        return min((get_value(0, at) for at in times), default=math.inf)

    def get_maximum(values):
        return max(values, default=-math.inf)

    def evaluate_until():
        return get_maximum(min(get_value(1, at), get_minimum(range(time, at))) for at in future)

    if name in ARITHMETIC:
        return ARITHMETIC[name](get_value(0), get_value(1))
    if name in COMPARISONS:
        left, right = get_value(0), get_value(1)
        return (1 if COMPARISONS[name](left, right) else -1) * (1 if is_boolean else abs(left - right))
    return {
        "not": lambda: -get_value(0),
        "and": lambda: min(get_value(0), get_value(1)),
        "or": lambda: max(get_value(0), get_value(1)),
        "implies": lambda: max(-get_value(0), get_value(1)),
        "iff": lambda: min(max(-get_value(0), get_value(1)), max(get_value(0), -get_value(1))),
        "xor": lambda: max(min(get_value(0), -get_value(1)), min(-get_value(0), get_value(1))),
        "next": lambda: get_value(0, time + 1, math.inf),
        "s_next": lambda: get_value(0, time + 1, -math.inf),
        "prev": lambda: get_value(0, time - 1, math.inf),
        "s_prev": lambda: get_value(0, time - 1, -math.inf),
        "rise": lambda: min(-get_value(0, time - 1, -math.inf), get_value(0)),
        "fall": lambda: min(get_value(0, time - 1, math.inf), -get_value(0)),
        "always": lambda: get_minimum(future),
        "historically": lambda: get_minimum(past),
        "eventually": lambda: get_maximum(get_value(0, at) for at in future),
        "once": lambda: get_maximum(get_value(0, at) for at in past),
        "until": evaluate_until,
        "unless": lambda: max(evaluate_until(), get_minimum(range(time, min(time + end + 1, length)))),
        "since": lambda: get_maximum(
            min(get_value(1, at), get_minimum(range(at + 1, time + 1))) for at in past
        ),
    }[name]()


def test_random_formulas_match_the_stl_semantics():
    rng = random.Random(0)
    for _ in range(800):
        tree, length = generate_formula(rng, 4), rng.randint(1, 6)
        signals = {name: rng.choices([0.0, 0.25, 0.5, 1.0], k=length) for name in ("validity", "age")}
        text = format_tree(tree)
        robustness = Formula(text).compute_robustness(signals)
        assert robustness == pytest.approx(evaluate_directly(tree, signals, 0, False)), (text, signals)
        assert (robustness >= 0) == (evaluate_directly(tree, signals, 0, True) > 0), (text, signals)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("always(validity >= 0.8 - 0.4 + 0.1)", -0.11),
        ("always(validity >= age / 400 * 4)", -0.42),
        ("always(validity >= (age / 400) * 4);", -0.42),
        ("validity > 1 and age > 0 or reliability >= 0.75", 0.25),
        ("G(!(age > 90) & (validity >= 0.5 | reliability >= 0.75))", 0.25),
        ("F[0:3](pow(sqrt(age), 2) <= abs(-90) * exp(0))", 9),
        ("validity / (age - 81) >= 0", -math.inf),
        ("not(sqrt(0 - age) >= 0)", -math.inf),
    ],
)
def test_formula_has_its_conventional_robustness(text, expected):
    assert Formula(text).compute_robustness(SIGNALS) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["age < 81", "not(age >= 81)", "reliability >= 1 implies validity >= 0.9"])
def test_false_formula_is_negative_at_a_boundary(text):
    assert Formula(text).compute_robustness(SIGNALS) < 0


def test_nan_sample_violates_any_formula():
    assert Formula("eventually(not(age >= 0))").compute_robustness({"age": [-1, math.nan]}) == -math.inf


@pytest.mark.parametrize("name", ["until", "since", "unless"])
def test_large_bound_on_a_long_trace_terminates(name):
    """RTAMT's own bounded `until` would take 10^11 operations."""
    formula = Formula(f"always((validity >= 0.25) {name}[0,10000] (age <= 1))")
    assert formula.compute_robustness({"validity": [0.5] * 1_000, "age": [0.0] * 1_000}) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("always(validity ≥ 0.5)", "≥"),
        ("always(time > 1 and age > 1)", "got 'time'"),
        ("always(validity >=", "expected a number"),
        ("1 > 0", "none of the signals"),
        ("age < 1; age > 0", "such as 'and'"),
        ("always(age < 1)\nalways(age > 0)", "such as 'and'"),
        ("always(validity)", "must be a condition"),
        ("0.2 <= validity <= 0.9", "must be a number"),
        ("always[0,99999999](age < 1)", "a <= b <= 10000"),
        ("always[3,1](age < 1)", "a <= b"),
        ("always[0,1.5](age < 1)", "integer"),
        ("(" * 400 + "age < 1" + ")" * 400, "levels deep"),
        (" iff ".join(["age < 1"] * 40), "too many"),
        ("age < 1" + " " * 2_000, "2,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_formula_raises_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        Formula(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("always(age < 9 and once(age < 1))", True),
        ("always(eventually(age < 9))", False),
        ("always(age < 9) or age > 1", False),
        ("always(age < 9) implies (age > 1)", False),
    ],
)
def test_invariants_are_recognized(text, expected):
    assert Formula(text).is_invariant == expected


def test_compiling_has_no_global_side_effects():
    handlers = list(logging.root.handlers)
    Formula("age < 1")
    assert logging.root.handlers == handlers
    assert "typing.io" not in sys.modules
