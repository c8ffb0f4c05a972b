"""Equality of subjects and values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies

from perishable.facts.values import normalize_subject
from support.histories import NEW, OLD, get_statuses, make_price


def make_versions(predicate, old_value, new_value):
    """Return two facts, of which the first is stale unless the second confirms it."""
    facts = make_price(old_value, "2020-01-01"), make_price(new_value, "2026-08-25")
    return [fact | {"predicate": predicate} for fact in facts]


@pytest.mark.parametrize(
    ("old_value", "new_value", "expected"),
    [
        (10, "10.0", "current"),
        ("10,5", 10.5, "current"),
        ("1,250.00", 1250, "current"),
        ("12.50", "12.50", "current"),
        (np.float32(9.99), "9.99", "current"),
        ("Hart  Building", " Hart Building", "current"),
        ("e\u0301", "\u00e9", "current"),
        (True, "TRUE", "current"),
        (["b", "a"], ["a", "b"], "current"),
        ("3.1", "3.10", "stale"),
        ("100 Mb", "100 MB", "stale"),
        ("aB3xK", "Ab3Xk", "stale"),
        ("Maße", "Masse", "stale"),
        ("01234", 1234, "superseded"),
        ("12345678901234567890", "12345678901234567891", "superseded"),
        ("version 4.1", "version 3.2", "superseded"),
        (0, 1, "superseded"),
    ],
)
@pytest.mark.parametrize("convert", [list, lambda rows: pd.DataFrame(rows, dtype=object)])
def test_only_a_losslessly_equal_value_confirms(old_value, new_value, expected, convert):
    assert get_statuses(convert(make_versions("label", old_value, new_value)))[0] == expected


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("version", "superseded"),
        ("pythonVersion", "superseded"),
        ("FIRMWARE", "superseded"),
        ("price", "current"),
    ],
)
@pytest.mark.parametrize("convert", [list, pd.DataFrame])
def test_trailing_zero_changes_a_version_but_not_a_number_with_a_tolerance(predicate, expected, convert):
    facts = convert(make_versions(predicate, "3.1", "3.10"))
    assert get_statuses(facts, tolerances={predicate: 0.01}) == [expected, "current"]


@pytest.mark.parametrize(
    ("old_subject", "new_subject", "expected"),
    [
        ("Vela", "VELA", "superseded"),
        ("iPhone 17 Pro", "iphone\u00a017 pro", "superseded"),
        ("O'Neil", "O\u2019Neil", "superseded"),
        ("O'Neil", "O\u00b4Neil", "superseded"),
        ('"Pell"', "\u201cPell\u201d", "superseded"),
        ("north-south", "North\u2013South", "superseded"),
        ("Vela", "\ufeffVe\u00adla\u200b", "superseded"),
        ("Office 7", "O\ufb03ce \uff17", "superseded"),
        ("Room 12B", "room 12B", "superseded"),
        ("Zoë", "Zoe", "current"),
        ("aB", "Ab", "current"),
        ("001a000001abcDE", "001A000001abcDE", "current"),
        ("wiki/Bass", "wiki/BASS", "current"),
    ],
)
def test_typographic_variants_are_one_subject_but_identifiers_keep_case(old_subject, new_subject, expected):
    assert get_statuses([OLD | {"subject": old_subject}, NEW | {"subject": new_subject}])[0] == expected


def test_scope_values_keep_their_case():
    assert get_statuses([OLD | {"tenant": "acme"}, NEW | {"tenant": "Acme"}], scope="tenant")[0] == "current"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(strategies.text(), strategies.integers(0, 20), strategies.sampled_from("\u200b\u00ad\u2060\ufeff"))
def test_invisible_character_never_changes_a_subject(subject, index, character):
    assert normalize_subject(subject[:index] + character + subject[index:]) == normalize_subject(subject)
