import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perishable.text.tokenization import extract_stems, split_sentences, stem_word, tokenize


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It costs 12.50 euros. Dr. J. Ito agrees.", ["It costs 12.50 euros.", "Dr. J. Ito agrees."]),
        ("i moved to berlin. its nice", ["i moved to berlin.", "its nice"]),
        ("A wrapped\nline.\n\nA heading\n\nText", ["A wrapped\nline.", "A heading", "Text"]),
        ("价格是12元。现在是15元。", ["价格是12元。", "现在是15元。"]),
        ("यह एक है। वह दो है।", ["यह एक है।", "वह दो है।"]),
        (" \n", []),
    ],
)
def test_split_sentences_finds_boundaries(text, expected):
    assert split_sentences(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Vela's unit_price: €12.50", ["vela", "s", "unit", "price", "12", "50"]),
        ("Straße \u201cCafe\u0301\u201d", ["strasse", "café"]),
        ("Vela的价格是\uff11\uff12元。", ["vela", "的", "价", "格", "是", "12", "元"]),
        ("नई दिल्ली।", ["नई", "दिल्ली"]),
    ],
)
def test_tokenize_handles_any_script(text, expected):
    assert tokenize(text) == expected


def test_tokenize_can_preserve_case():
    assert tokenize("The US office", casefold=False) == ["The", "US", "office"]


def test_inflections_share_a_stem():
    assert {stem_word(word) for word in ("employer", "employs", "employed")} == {"employ"}
    assert extract_stems("Who is packing the prices?") == ["pack", "price"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.sampled_from("aB1 .!?\n\"'([])。价é")))
def test_split_sentences_loses_no_character(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


def test_lone_surrogates_are_accepted():
    assert tokenize("a\ud83db") == ["a", "b"]
    assert split_sentences("Cut short\ud83d") == ["Cut short?"]
