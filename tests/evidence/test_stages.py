"""The findings of a passage stage become validity, status and order."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from perishable import Exponential, Freshness
from perishable.retrieval.hits import Hits
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.ranking import Ranker

NOW = datetime(2026, 9, 1, tzinfo=UTC)
OLD = {"text": "old", "time": "2026-08-02"}
OTHER = {"text": "other", "time": "2026-08-10"}
NEW = {"text": "new", "time": "2026-08-22"}


def make_freshness(update, **options):
    """Return a `Freshness` whose only stage calls `update` with the passages by text."""
    freshness = Freshness(**{"default_half_life": timedelta(days=30), "clock": lambda: NOW} | options)
    stages = [lambda passages, query: update(**{passage.text: passage for passage in passages})]
    freshness.get_passage_stages = lambda: stages
    return freshness


def rank_facts(freshness, facts, k=3, as_of=None):
    hits = Hits(facts, facts, np.linspace(0.9, 0.5, len(facts)), lambda fact: fact["text"])
    ranking = Ranker(freshness, k).rank(hits, QueryTime.parse(freshness, "question", as_of))
    return [hit.evidence for hit in ranking.hits]


def get_texts(evidence):
    return [item.fact["text"] for item in evidence]


def test_successor_is_returned_instead_of_a_superseded_passage():
    freshness = make_freshness(lambda old, new, **_: old.supersede(new, "the sentence"))
    evidence = rank_facts(freshness, [OLD, OTHER, NEW])
    assert (get_texts(evidence), evidence[0].replaced) == (["new", "other"], ("old",))
    assert get_texts(rank_facts(freshness, [OLD, OTHER, NEW], k=1)) == ["new"]
    old, _ = freshness.assess([OLD, NEW])
    assert (old.status, old.validity, old.replaced_by) == ("superseded", 0, "the sentence")


def test_successor_that_has_not_taken_effect_is_ignored():
    freshness = make_freshness(lambda old, new: old.supersede(new))
    [evidence] = rank_facts(freshness, [OLD, NEW], as_of="2026-08-15")
    assert (evidence.fact["text"], evidence.status) == ("old", "current")


@pytest.mark.parametrize(
    ("probability", "expected"), [(0.3, ["old", "other", "new"]), (0.7, ["new", "old", "other"])]
)
def test_replacement_probability_lowers_validity_and_reorders(probability, expected):
    def update(old, new, **_):
        old.successor, old.replacement_probability = new, probability

    evidence = rank_facts(make_freshness(update), [OLD, OTHER, NEW])
    assert get_texts(evidence) == expected
    assert evidence[expected.index("old")].validity == pytest.approx(0.5 * (1 - probability))


def test_duplicate_is_confirmed_and_returned_once():
    def update(old, new):
        old.duplicate_of, old.confirmed = new, new.time

    assert get_texts(rank_facts(make_freshness(update), [OLD, NEW])) == ["new"]
    assert make_freshness(update).assess([OLD, NEW])[0].age.days == 10


def test_interval_sets_future_and_expired():
    def update(old, new):
        old.valid_until, new.valid_from = NOW.timestamp() - 1, NOW.timestamp() + 10 * 86_400

    assert [item.status for item in make_freshness(update).assess([OLD, NEW])] == ["expired", "future"]


def test_stage_sets_relevance_and_curve():
    def update(old, new):
        old.relevance, new.relevance = new.relevance, old.relevance
        for passage in (old, new):
            passage.curve, passage.basis = Exponential(10), "prior"

    first, _ = rank_facts(make_freshness(update, default_half_life=None), [OLD, NEW])
    assert (first.fact["text"], first.basis, first.validity) == ("new", "prior", pytest.approx(np.exp(-1)))


def test_stage_receives_one_scope_at_a_time_and_no_keyed_fact():
    calls = []
    freshness = make_freshness(lambda **passages: calls.append(set(passages)), scope="tenant")
    keyed = OTHER | {"subject": "Vela", "predicate": "price", "tenant": "a"}
    freshness.assess([OLD | {"tenant": "a"}, NEW | {"tenant": "b"}, keyed])
    assert calls == [{"old"}, {"new"}]
