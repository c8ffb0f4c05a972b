"""Shingle comparison, revision grouping and source names."""

import random
from itertools import pairwise

import pytest

from perishable.text.duplicates import Revision, split_revisions
from perishable.text.shingles import find_similar_pairs
from perishable.text.sources import is_document_source
from support.handbook import POLICY, make_paragraph


def split_randomly(words, rng):
    cuts = [0, *sorted(rng.sample(range(6, len(words) - 6, 6), 5)), len(words)]
    chunks = [" ".join(words[start:end]) for start, end in pairwise(cuts)]
    return rng.sample(chunks, len(chunks))


@pytest.mark.parametrize("seed", range(30))
def test_containment_ignores_chunk_boundaries_and_detects_any_edit(seed):
    rng, words = random.Random(seed), make_paragraph(seed, 200).split()
    passage, index = " ".join(words[40:140]), rng.randrange(45, 135)
    assert Revision("", 0, split_randomly(words, rng)).contains(passage)
    for edit in (["other"], ["not", words[index]], []):
        edited = [*words[:index], *edit, *words[index + 1 :]]
        assert not Revision("", 0, [" ".join(edited[:20]), " ".join(edited[20:])]).contains(passage)


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("The fee is due in 30 days.", "- **The fee** is\ndue in <b>30</b> [days](../terms.md)", True),
        ("The fee is 40 € a month.", "The fee is 40 $ a month.", False),
        ("The fee is $40 a month.", "The fee is £40 a month.", False),
        ("Keep it at -5 degrees or so.", "Keep it at 5 degrees or so.", False),
        ("Use it if the load is < 5 today.", "Use it if the load is > 5 today.", False),
        (
            "File it on [the site](https://a.example/x) now.",
            "File it on [the site](https://b.example) now.",
            False,
        ),
        ("每日餐费补贴为四十欧元。", "**每日餐费补贴**为四十欧元", True),
        ("每日餐费补贴为四十欧元。", "每日餐费补贴为五十欧元。", False),
    ],
)
def test_formatting_is_not_content(old, new, is_equal):
    assert Revision("", 0, [new]).contains(old) is is_equal


def test_slow_ingestion_run_is_one_revision():
    chunks = [(40.0 * index, make_paragraph(index)) for index in range(10)]
    assert [len(revision.texts) for revision in split_revisions("a.md", [*chunks, (900.0, "New")])] == [10, 1]


def test_edit_seconds_after_ingestion_is_a_new_revision():
    assert len(split_revisions("a.md", [(0.0, POLICY.format(90)), (5.0, POLICY.format(120))])) == 2


@pytest.mark.parametrize("count", [50, 3000])
def test_similar_pairs_are_found_and_boilerplate_stays_linear(count):
    texts = [make_paragraph(index) for index in range(count)]
    assert find_similar_pairs([*texts, texts[7].replace(" ", " x ", 3), ""]) == [[7, count]]
    assert count - 1 <= len(find_similar_pairs([POLICY] * count)) <= 7 * count


@pytest.mark.parametrize("texts", [[], [""], ["a"], ["a b", "a b"], ["...", "\udcff"]])
def test_texts_without_a_trigram_have_no_similar_pairs(texts):
    assert find_similar_pairs(texts) == []


def test_a_link_target_is_content_unless_only_its_directory_prefix_differs():
    def contains(old_target, new_target):
        old, new = (f"Fill in [the form]({target}) first." for target in (old_target, new_target))
        return Revision("", 0, [new]).contains(old)

    assert contains("form.md", "../hr/form.md")
    assert contains("../hr/form.md", "./form.md")
    assert not contains("form.md", "claim.md")
    assert not contains("form.md", "newform.md")
    assert not contains("v1/form.pdf", "v2/form.pdf")
    assert not contains("form.md#travel", "form.md#meals")
    assert not contains("https://a.example/form", "https://a.example/form2")
    assert not Revision("", 0, ['<a href="b.html">Form</a>']).contains('<a href="a.html">Form</a>')


def test_document_sources_are_files_and_urls():
    documents = [
        "a.md",
        r"C:\docs\A.PDF",
        "https://wiki.example/x?id=3",
        "s3://bucket/key",
        "/srv/docs/README",
    ]
    others = ["chat", "slack/general", "jon@example.com", "reuters.com", "messages.jsonl", ""]
    assert list(filter(is_document_source, documents + others)) == documents
