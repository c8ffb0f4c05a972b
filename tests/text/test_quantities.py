from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perishable.text.quantities import extract_quantities, is_derivable, is_restatement, normalize_numbers
from perishable.text.terms import extract_terms


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,284,300 or 1 284 300 or 1.284.300 or 12,84,300", "1284300 or 1284300 or 1284300 or 1284300"),
        ("49,90 or 1.299,50 or 0.125", "49.9 or 1299.5 or 0.125"),
        ("two hundred and fifty, 1.25 million, 48k, £5m, 5m", "250, 1250000, 48000, £5000000, 5m"),
        ("the first of two", "the first of 2"),
        ("a fifth off, half price, a year and a half", "20% off, 50% price, a year and a half"),
        ("version 4.1.10", "version 4.1.10"),
    ],
)
def test_numbers_are_normalized(text, expected):
    assert normalize_numbers(text) == expected


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("€12.00", "twelve euros"),
        ("14:00", "2 pm"),
        ("2026-05-15", "May 15th, 2026"),
        ("价格129元", "价格 129 元"),
    ],
)
def test_notations_have_equal_terms(text, equivalent):
    assert set(extract_terms(text)) == set(extract_terms(equivalent))


@pytest.mark.parametrize(
    ("stated", "source", "expected"),
    [
        ("€50", "49.99 euros", True),
        ("price_cents: 4999", "EUR 49.99", True),
        ("2,000 GB", "2 TB", True),
        ("181 lb", "82 kg", True),
        ("a quarter", "25%", True),
        ("1.3 million people", "1,284,300 subscribers", True),
        ("250 Go", "250 GB", True),
        ("5 days", "5 working days", True),
        ("24 degrees", "24°C", True),
        ("30 miles per hour", "30 mph", True),
        ("50 hours", "49.99 euros", False),
        ("24 hours", "24 months", False),
        ("3 tips", "3 seats", False),
        ("in 2020", "in 2021", False),
    ],
)
def test_restatement_respects_rounding_and_units(stated, source, expected):
    assert is_restatement(*extract_quantities(stated), *extract_quantities(source)) == expected


@pytest.mark.parametrize(
    ("result", "operands", "expected"),
    [
        ("€30.01", "€80 and €49.99", True),
        ("1.1 km", "1.5 km and 400 m", True),
        ("€60", "€80 and 25%", True),
        ("8 times", "2 TB and 250 GB", True),
        ("25%", "€80 and €60", True),
        ("€330", "€80 and 250 GB", False),
        ("30 hours", "€80 and €50", False),
    ],
)
def test_arithmetic_respects_units(result, operands, expected):
    assert is_derivable(*extract_quantities(result), [extract_quantities(operands)]) == expected


FRAGMENTS = [*"01., :-€%m٣²", "250", "9" * 30, " GB", " dB", " degC", "°F", " nan", "half", "2026-05-15"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_every_quantity_restates_itself(text):
    quantities = extract_quantities(text)
    extract_terms(text)
    for quantity in quantities:
        assert is_restatement(quantity, quantity)
        is_derivable(quantity, combinations(quantities, 2))  # must not raise
