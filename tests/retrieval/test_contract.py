"""Behavior that every known store has, in both frameworks."""

from unittest.mock import Mock

import pytest

from perishable.facts.table import Fact
from perishable.retrieval.run import Refresh
from perishable_llamaindex.context import current_run
from support.stores import (
    NOW,
    OTHER_METRICS,
    QUESTION,
    STORES,
    exclude_stores,
    format_past_time,
    get_values,
    make_distractors,
    make_fact,
    make_freshness,
    make_passage,
)

DISTANT_SUCCESSOR = [
    make_fact("Vela", "10", 900, 0.9),
    make_fact("Vela", "12", 7, -0.2),
    *make_distractors(20),
]
SMALL_LIMITS = {"k": 2, "fetch_k": 5, "max_fetch": 10}


@pytest.mark.parametrize("name", STORES + OTHER_METRICS)
def test_finds_a_successor_that_is_dissimilar_to_the_question(make_app, name):
    app = make_app(name, DISTANT_SUCCESSOR)
    for is_async in (False, True):
        app.table.queries.clear()
        hits = app.retrieve(app.make_retriever(**SMALL_LIMITS), is_async)
        assert get_values(hits) == ["12", "distractor 0"]
        assert (hits[0].status, hits[0].replaced, hits[0].capped) == ("current", ["10"], False)
        assert app.table.queries == [QUESTION]


@pytest.mark.parametrize("name", STORES + OTHER_METRICS)
def test_multiplicative_score_uses_the_cosine(make_app, name):
    # One half-life halves 0.9 to 0.45, which falls between the other two only if it is the true cosine.
    app = make_app(
        name, [make_fact("A", "a", 90, 0.9), make_fact("B", "b", 0, 0.46), make_fact("C", "c", 0, 0.44)]
    )
    hits = app.retrieve(app.make_retriever(alpha=1, beta=1))
    assert get_values(hits) == ["b", "a", "c"]
    assert hits[0].score is None or [hit.score for hit in hits] == pytest.approx([0.46, 0.45, 0.44], abs=1e-4)
    assert not hits[0].capped


@pytest.mark.parametrize(
    "name", ["langchain faiss", "langchain qdrant l2", "llamaindex chroma", "llamaindex faiss dot"]
)
def test_unnormalized_vectors_keep_their_order(make_app, name):
    app = make_app(name, DISTANT_SUCCESSOR, length=40)
    assert get_values(app.retrieve(app.make_retriever(**SMALL_LIMITS | {"k": 3}))) == [
        "12",
        "distractor 0",
        "distractor 1",
    ]


@pytest.mark.parametrize("name", STORES)
def test_empty_store_returns_no_hits(make_app, name):
    app = make_app(
        name, make_distractors(1) if name == "llamaindex qdrant" else []
    )  # which makes its collection late
    if app.ids:
        app.delete_items(app.ids)
    assert app.retrieve(app.make_retriever()) == []


@pytest.mark.parametrize("name", exclude_stores("llamaindex faiss"))
def test_user_filter_applies_to_every_request(make_app, name):
    visible = [make_fact("Vela", "10", 900, 0.6, tenant="a"), make_fact("Vela", "11", 30, -0.3, tenant="a")]
    hidden = [make_fact("Vela", "99", 1, 0.95, tenant="b"), *make_distractors(40, 0.9, 0.7, tenant="b")]
    app = make_app(name, [*visible, *hidden, *make_distractors(12, 0.5, 0.1, tenant="a")[1:]])
    arguments = app.make_filter("a")
    for source in ({"search_kwargs": arguments}, {"retriever": app.make_plain_retriever(**arguments)}):
        hits = app.retrieve(app.make_retriever(k=3, fetch_k=3, **source), as_of=format_past_time(0.5))
        assert [hit.metadata["tenant"] for hit in hits] == ["a"] * 3
        assert (get_values(hits)[0], hits[0].capped) == ("11", False)


@pytest.mark.parametrize("name", exclude_stores("llamaindex faiss", "llamaindex qdrant"))  # which have no MMR
def test_mmr_order_is_preserved(make_app, name):
    similar = [make_passage(f"similar {index}", 3, 0.8 - index / 1000, direction=0) for index in range(5)]
    others = [make_passage("other", 3, 0.6, direction=1), make_fact("Vela", "10", 900, 0.81, direction=0)]
    app = make_app(name, [*similar, *others, make_fact("Vela", "12", 7, -0.9, direction=0)])
    options = (
        {"fetch_k": 7} if name.startswith("langchain") else {"vector_store_kwargs": {"mmr_threshold": 0.5}}
    )
    plain = app.make_plain_retriever(2, mmr=True, **options)
    assert get_values(app.retrieve(plain)) == ["10", "other"]
    for is_async in (False, True):
        assert get_values(app.retrieve(app.make_retriever(retriever=plain, k=2), is_async)) == ["12", "other"]


@pytest.mark.parametrize("name", STORES)
def test_filter_values_are_escaped_and_match_spelling_variants(make_app, name):
    subjects = ["O'Hara; -- :x %s", 'a "b" \\ $in {c}, d', "12"]
    old = [make_fact(subject, "old", 900, 0.9 - index / 100) for index, subject in enumerate(subjects)]
    new = [make_fact(subject, "new", 7, -0.2, "Price") for subject in (*subjects[:2], 12)]
    items = [*old, *new, *make_distractors(20)]
    key = "name" if name == "langchain pgtable" else "the name"  # it filters on identifiers only
    for item in items:
        item.metadata[key] = item.metadata.pop("subject", "")
    app = make_app(name, items)
    hits = app.retrieve(
        app.make_retriever(freshness=make_freshness(keys={"subject": key}), **SMALL_LIMITS | {"k": 3})
    )
    assert (get_values(hits), hits[0].capped) == (["new"] * 3, False)


@pytest.mark.parametrize("name", STORES)
def test_finds_the_latest_revision_of_a_document(make_app, name):
    revisions = [make_passage("first", 90, 0.9, page="faq"), make_passage("second", 1, -0.5, page="faq")]
    app = make_app(name, [*revisions, *make_distractors(20)])
    hits = app.retrieve(app.make_retriever(freshness=make_freshness(document="page"), **SMALL_LIMITS))
    assert (get_values(hits), hits[0].capped) == (["second", "distractor 0"], False)


@pytest.mark.parametrize("name", STORES)
def test_hits_are_capped_at_max_fetch(make_app, name):
    app = make_app(
        name, [*(make_fact("Vela", "10", 900 + index, 0.9) for index in range(30)), *make_distractors(5)]
    )
    assert app.retrieve(app.make_retriever(**SMALL_LIMITS))[0].capped
    hits = app.retrieve(app.make_retriever(**SMALL_LIMITS | {"max_fetch": 100}))
    assert (get_values(hits), hits[0].capped) == (["10", "distractor 0"], False)


@pytest.mark.parametrize(
    "name", [name for name in STORES if name.split()[1] not in ("faiss", "chroma", "pgtable")]
)
def test_time_filter_is_pushed_down_and_keeps_ambiguous_dates(make_app, name):
    second = NOW.timestamp()
    later = [format_past_time(5), format_past_time(5)[:10], second, int(second * 1000)] * 8
    earlier = [
        format_past_time(200),
        "21 Aug 2020",
        20200821,
        second - 2e7,
        int(second - 2e7) * 1000,
        "2020",
        None,
    ]
    items = [make_passage(f"later {index}", 0, 0.9, time=time) for index, time in enumerate(later)]
    items += [
        make_passage(f"earlier {index}", 0, 0.7 - index / 20, time=time) for index, time in enumerate(earlier)
    ]
    del items[-1].metadata["time"]
    app = make_app(name, items)
    hits = app.retrieve(app.make_retriever(k=8, fetch_k=8, max_fetch=10), as_of=format_past_time(100))
    assert (get_values(hits), hits[0].capped) == ([f"earlier {index}" for index in range(7)], False)


@pytest.mark.parametrize("name", [*exclude_stores("llamaindex faiss"), "llamaindex faiss IDMap2,Flat"])
def test_writes_are_visible_to_the_next_query(make_app, name):
    app = make_app(name, DISTANT_SUCCESSOR)
    retriever = app.make_retriever(**SMALL_LIMITS)
    assert get_values(app.retrieve(retriever))[0] == "12"
    added = app.add_items([make_fact("Vela", "13", 5, -0.3)])
    assert get_values(app.retrieve(retriever))[0] == "13"
    app.delete_items(added)
    app.add_items([make_fact("Lyra", "14", 4, -0.3)])
    assert get_values(app.retrieve(retriever))[0] == "12"
    app.delete_items(app.add_items([make_fact("Lyra", "15", 3, -0.3)]))
    app.add_items([make_fact("Vela", "16", 2, -0.3)])
    assert get_values(app.retrieve(retriever))[0] == "16"


@pytest.mark.parametrize("name", STORES)
def test_other_values_of_a_concept_keep_their_own_relevance(make_app, name):
    chunks = [
        make_fact("Vela", "10", 7, 0.9),
        make_fact("Vela", "10", 7, 0.2),
        make_fact("Vela", "9", 70, 0.1),
    ]
    app = make_app(name, [*chunks, *make_distractors(20)])
    assert get_values(app.retrieve(app.make_retriever(**SMALL_LIMITS))) == ["10", "distractor 0"]


@pytest.mark.parametrize(
    "name", ["langchain faiss", "langchain qdrant", "llamaindex qdrant", "llamaindex chroma"]
)
def test_selects_the_latest_visible_revision_among_many(make_app, name):
    chunks = [
        make_passage(f"{text} {age}", age, cosine, page="faq", status="draft" if age == 1 else "final")
        for age in range(1, 30)
        for text, cosine in (("intro", -0.5), ("answer", 0.9 if age > 20 else -0.1))
    ]
    app = make_app(name, [*chunks, *make_distractors(60, status="final")])
    options = {"freshness": make_freshness(document="page"), "k": 1, "fetch_k": 12}
    assert get_values(app.retrieve(app.make_retriever(**options))) == ["answer 1"]
    assert get_values(app.retrieve(app.make_retriever(**options), as_of=format_past_time(9.5))) == [
        "answer 10"
    ]
    retriever = app.make_retriever(**options, search_kwargs=app.make_filter("final", "status"))
    assert get_values(app.retrieve(retriever)) == ["answer 2"]


@pytest.mark.parametrize("name", ["langchain chroma", "llamaindex chroma"])
def test_truncated_version_lookup_is_marked_in_the_evidence(make_app, name):
    copies = [make_fact("Vela", "10", 1 + index / 100, 0.9) for index in range(30)]
    app = make_app(name, [*copies, make_fact("Lyra", "5", 1, 0.95)])
    hits = app.retrieve(app.make_retriever(**SMALL_LIMITS))
    assert [(hit.status, hit.versions_capped) for hit in hits][1] == ("current", True)
    assert not app.retrieve(app.make_retriever())[1].versions_capped


@pytest.mark.parametrize("name", ["langchain faiss", "llamaindex chroma"])
def test_identical_copies_collapse_to_the_latest_per_source(make_app, name):
    copies = [make_passage("Lunch is at noon.", age, 0.9, source="faq.md") for age in range(1, 100)]
    app = make_app(name, [*copies, *make_distractors(5, time=format_past_time(20))])
    for day_offset, expected_age in ((0, 1), (9.5, 0.5)):
        hits = app.retrieve(app.make_retriever(k=2), as_of=format_past_time(day_offset))
        assert (get_values(hits), hits[0].age_days) == (["Lunch is at noon.", "distractor 0"], expected_age)


@pytest.mark.parametrize("metric", ["l1", "l2", "dot"])
def test_llamaindex_qdrant_scores_use_the_collection_metric(make_app, metric):
    app = make_app(f"llamaindex qdrant {metric}", [make_fact("Vela", "10", 0, 0.6, direction=0)])
    [hit] = app.retrieve(app.make_retriever())
    assert hit.score == pytest.approx(1 / (1 + 0.4 + 0.8) if metric == "l1" else 0.6, abs=1e-4)


@pytest.mark.parametrize("name", STORES)
def test_version_lookup_matches_typographic_variants(make_app, name):
    spellings = {
        "Smith-Jones": "SMITH\u2013JONES",
        "Caf\u00e9 Nord": "Cafe\u0301 Nord",
        "Vela": "Vela ",
        "JOE\u2019S DINER": "Joe's Diner",
    }
    old = [make_fact(subject, "old", 900, 0.9 - index / 100) for index, subject in enumerate(spellings)]
    new = [make_fact(subject, "new", 7, -0.2) for subject in spellings.values()]
    app = make_app(name, [*old, *new, *make_distractors(20)])
    assert get_values(app.retrieve(app.make_retriever(**SMALL_LIMITS | {"k": 4}))) == ["new"] * 4


@pytest.mark.parametrize("name", STORES)
def test_the_most_relevant_chunk_of_an_unseen_version_is_returned(make_app, name):
    chunks = [make_fact("Vela", "12", 7, cosine) for cosine in (-0.3, -0.1, -0.2)]
    app = make_app(name, [make_fact("Vela", "10", 900, 0.9), *chunks, *make_distractors(20)])
    assert app.retrieve(app.make_retriever(**SMALL_LIMITS))[0].text == chunks[1].text


@pytest.mark.parametrize("name", ["langchain faiss", "llamaindex memory"])
def test_reacquired_chunks_are_ranked_by_the_store_embedder(make_app, monkeypatch, name):
    app = make_app(name, [make_passage("Staff accrue 18 days.", 300, 0.9, source="leave.md")])
    chunks = [
        make_passage(f"Section {index}.", 0, cosine, source="leave.md")
        for index, cosine in enumerate((0.1, 0.2, 0.8, 0.3))
    ]
    app.table.register_items(chunks)
    facts = tuple(Fact(chunk.metadata | {"text": chunk.text}) for chunk in chunks)
    refresh = Refresh(facts, ("Staff accrue 18 days.",), document={"source": "leave.md"})
    run = Mock(as_of=None, refreshed=[refresh])
    monkeypatch.setattr("perishable_langchain.retriever.get_run", lambda _: run)
    with current_run.set(run):
        assert app.retrieve(app.make_retriever(k=1))[0].text == "Section 2."
