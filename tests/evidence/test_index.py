"""Precomputed states give the same evidence as states that are built for the query."""

import pickle
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from perishable import Freshness, InputError

NOW = datetime(2026, 9, 1, tzinfo=UTC)
PRICE = {"subject": "Vela", "predicate": "price", "value": 10, "time": "2026-08-01"}


def make_freshness(facts=(PRICE,), **options):
    freshness = Freshness(default_half_life=timedelta(days=30), clock=lambda: NOW, **options)
    freshness.observe(facts)
    return freshness


def draw_facts(rng, count, has_text):
    facts = []
    for _ in range(count):
        fact = {"subject": f"s{rng.randrange(30)}", "predicate": rng.choice("pq"), "shop": rng.choice("ab")}
        fact |= {"value": rng.choice([-1, -2, "a", "A", 3.5]), "context": rng.choice("xy")}
        fact["time"] = (NOW - timedelta(rng.randrange(-2, 400))).isoformat()
        if has_text:
            fact["text"] = rng.choice(["one", "two"])
        if rng.random() < 0.05:
            fact |= rng.choice(
                [{"until": "2026-06"}, {"reliability": 0.3}, {"deleted": True}, {"time": "2026"}]
            )
        facts.append(fact)
    return facts


@pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
@pytest.mark.parametrize("seed", range(6))
def test_indexed_evidence_equals_built_evidence_after_every_kind_of_write(seed):
    rng = random.Random(seed)
    facts = draw_facts(rng, 400, has_text=seed % 2)
    options = {"scope": "shop", "clock": lambda: NOW, "multi_valued": {"p": False, "q": seed > 3}}
    freshness = Freshness.fit(facts, NOW - timedelta(3) if seed % 3 == 0 else None, **options)
    indexed_count = 0
    for step in range(40):
        if step % 4 == 1:
            facts += (new_facts := draw_facts(rng, rng.choice([1, 30]), has_text=seed % 2))
            freshness.observe(new_facts)
        elif step % 10 == 2:
            freshness.retract(rng.choice(facts))
        elif step == 20:
            freshness.erase("s1", shop="a")
        sample, at = rng.sample(facts, 3), NOW - timedelta(rng.choice([0, 0, 30]))
        indexed_count += freshness.find_candidates(sample, at.timestamp(), NOW.timestamp()) is not None
        # One time per fact bypasses the index.
        for actual, expected in zip(
            freshness.assess(sample, at), freshness.assess(sample, [at] * 3), strict=True
        ):
            numbers = {name: getattr(expected, name) for name in ("validity", "forecast", "spread")}
            assert {name: getattr(actual, name) for name in numbers} == pytest.approx(numbers)
            assert replace(actual, curve=expected.curve, **numbers) == expected
    assert indexed_count >= 5


@pytest.mark.parametrize(
    "fields",
    [
        {"value": 11},
        {"time": "2026-08-02"},
        {"time": "2026-08"},
        {"until": "2026-08-15"},
        {"Reliability": 0.5},
    ],
)
def test_a_fact_that_differs_from_the_history_is_not_looked_up(fields):
    freshness, now = make_freshness(), NOW.timestamp()
    assert freshness.find_candidates([PRICE | {"author": "Mira"}], now, now)
    assert freshness.find_candidates([PRICE | fields], now, now) is None


def test_facts_with_aliased_keys_are_looked_up():
    fact = {"Subject": "Vela", "predicate": "price", "amount": 10, "updated_at": "2026-08-01"}
    freshness, now = make_freshness([fact], keys={"value": "amount"}), NOW.timestamp()
    assert freshness.find_candidates([fact], now, now).get_evidence(0).fact["value"] == 10
    assert freshness.find_candidates([fact | {"amount": 11}], now, now) is None


def test_tenants_of_indexed_facts_are_still_checked():
    with pytest.raises(InputError, match="scope"):
        make_freshness().assess([PRICE | {"tenant": "a"}, PRICE | {"tenant": "b"}])


def test_a_query_sees_another_instances_write_to_the_database(tmp_path):
    reader, writer = (make_freshness(database=tmp_path / "facts.db") for _ in range(2))
    assert reader.assess(PRICE)[0].status == "stale"
    writer.observe(PRICE | {"value": 12, "time": "2026-08-30"})
    assert reader.assess(PRICE)[0].status == "superseded"


def test_pickled_instance_rebuilds_its_index():
    freshness = make_freshness()
    expected = freshness.assess(PRICE)
    freshness.clock = NOW.isoformat  # a lambda cannot be pickled
    assert pickle.loads(pickle.dumps(freshness)).assess(PRICE) == expected
