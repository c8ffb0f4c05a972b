"""Refresh planning: the ranking, the sources of demand, bulk events and invalid input."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core.schema import NodeWithScore, TextNode
from scipy import integrate

from perishable import Freshness, InputError, PerishableWarning, TimeToLive
from perishable.evidence import index
from perishable.planted import planted_history
from perishable.survival import demand as demand_module
from perishable_langchain import FreshRetriever
from perishable_llamaindex import FreshnessPostprocessor

NOW = datetime(2026, 9, 1, tzinfo=UTC)
HALF_LIVES = {"ticker": timedelta(minutes=1), "price": timedelta(30), "birthday": None}


def make_fact(subject, age_days, predicate="price", **fields):
    return {
        "subject": subject,
        "predicate": predicate,
        "value": "x",
        "time": NOW - timedelta(age_days),
    } | fields


def make_freshness(facts, half_lives=HALF_LIVES, **options):
    freshness = Freshness(half_lives, clock=lambda: NOW, **options)
    freshness.observe(facts)
    return freshness


def make_demand(**demands):
    return pd.DataFrame({"subject": list(demands), "predicate": "price", "demand": list(demands.values())})


@pytest.fixture
def freshness():
    return make_freshness([make_fact("a", 10), make_fact("b", 20), make_fact("c", 30)])


def test_gain_is_the_whittle_index(freshness):
    plan = freshness.plan_refresh(3)
    expected = [
        integrate.quad(lambda t, age=age: 0.5 ** (t / 30) - 0.5 ** (age / 30), 0, age)[0]
        for age in (30, 20, 10)
    ]
    assert plan.subject.tolist() == ["c", "b", "a"]
    assert plan.gain.tolist() == pytest.approx(expected)
    assert (plan.stale_probability[0], plan.confirmed[0]) == (pytest.approx(0.5), NOW - timedelta(30))


def test_volatile_facts_rank_last_and_permanent_or_deleted_facts_are_omitted():
    facts = [
        make_fact("volatile", 90, "ticker"),
        make_fact("permanent", 900, "birthday"),
        make_fact("ordinary", 5),
        make_fact("deleted", 90),
        make_fact("deleted", 80, value=None, deleted=True),
        make_fact("verified", 90, verified_at=NOW),
        make_fact("future", -5),
    ]
    assert make_freshness(facts).plan_refresh(10).subject.tolist() == ["ordinary", "volatile"]


def test_expired_fact_is_planned_until_a_fetch_confirms_the_expiry():
    fact = make_fact("offer", 9, "birthday", until=NOW - timedelta(2))
    freshness = make_freshness([fact, make_fact("ordinary", 5)])
    assert freshness.plan_refresh(1).stale_probability.tolist() == [1]
    freshness.observe(fact | {"time": NOW})
    assert freshness.plan_refresh(2).subject.tolist() == ["ordinary"]


def test_time_to_live_is_planned_after_it_elapses():
    freshness = make_freshness([make_fact("old", 8), make_fact("new", 6)], {"price": TimeToLive(7)})
    assert freshness.plan_refresh(2).subject.tolist() == ["old"]


def test_vanished_subject_ranks_behind_observed_ones():
    facts = [make_fact(subject, age) for subject in "abc" for age in range(20, 400, 20)]
    facts += [make_fact("vanished", age) for age in range(300, 400, 20)]
    assert make_freshness(facts).plan_refresh(4).subject[3] == "vanished"


def test_documents_and_scopes_are_planned_once_per_key():
    chunks = [
        {"url": url, "tenant": tenant, "text": f"{url} {age} {number}", "time": NOW - timedelta(age)}
        for url, tenant, age in [("a", "t1", 900), ("a", "t1", 10), ("a", "t2", 300), ("b", "t1", 100)]
        for number in range(3)
    ]
    freshness = make_freshness(chunks, document="url", scope="tenant", default_half_life=timedelta(365))
    plan = freshness.plan_refresh(9)
    assert plan[["url", "tenant"]].to_numpy().tolist() == [["a", "t2"], ["b", "t1"], ["a", "t1"]]
    plan = freshness.plan_refresh(9, demand=[{"url": "a", "tenant": "t1", "demand": 1}])
    assert plan[["url", "tenant"]].to_numpy().tolist() == [["a", "t1"]]


@pytest.mark.parametrize("is_file", [False, True])
def test_demand_table_is_normalized_and_summed(freshness, is_file, tmp_path):
    demand = pd.concat([make_demand(a=40, b=1), make_demand(A=60)]).assign(predicate=" Price")
    demand.to_csv(tmp_path / "demand.csv", index=False)
    plan = freshness.plan_refresh(3, demand=tmp_path / "demand.csv" if is_file else demand)
    assert plan[["subject", "demand"]].to_numpy().tolist() == [["a", 100], ["b", 1]]


@pytest.mark.parametrize("framework", ["langchain", "llamaindex"])
def test_retrievals_are_the_default_demand(freshness, framework):
    fact = make_fact("a", 10)
    store = InMemoryVectorStore.from_documents(
        [Document("a", metadata=fact)], DeterministicFakeEmbedding(size=4)
    )
    node = NodeWithScore(node=TextNode(text="a", metadata=fact | {"time": fact["time"].isoformat()}), score=1)
    for _ in range(20):
        if framework == "langchain":
            FreshRetriever(vectorstore=store, freshness=freshness).invoke("a")
        else:
            FreshnessPostprocessor(freshness=freshness).postprocess_nodes([node])
    plan = freshness.plan_refresh(3)
    assert (plan.subject.tolist(), plan.demand.tolist()) == (["a", "c", "b"], [20, 0.5, 0.5])


@pytest.mark.parametrize("document", [None, "source"])
def test_demand_for_documents_is_matched_by_source(document):
    chunks = [
        {
            "source": f"docs/{name}.md",
            "text": f"The {name} policy pays travel costs up to a limit of {year}.",
            "time": f"{year}-01-01",
        }
        for name in "abc"
        for year in (2023, 2024)
    ]
    freshness = Freshness.fit(chunks, document=document, clock=lambda: NOW)
    node = NodeWithScore(
        node=TextNode(text=chunks[3]["text"], metadata={"source": "docs/b.md", "time": "2024-01-01"}), score=1
    )
    FreshnessPostprocessor(freshness=freshness).postprocess_nodes([node])
    assert freshness.plan_refresh(1).source.tolist() == ["docs/b.md"]
    assert freshness.plan_refresh(3, demand=[{"source": "docs/c.md", "demand": 4}]).source.tolist() == [
        "docs/c.md"
    ]


def test_demand_counter_drops_rare_concepts_at_its_limit(monkeypatch):
    monkeypatch.setattr(demand_module, "MAX_COUNTED_CONCEPTS", 10)
    counter = demand_module.DemandCounter()
    for concept_id in range(2, 100):
        counter.record([0, 1, 1, concept_id])
    counts = dict(zip(*counter.get_counts(), strict=True))
    assert (counts[1], 0 in counts) == (98, False)
    assert len(counts) <= 10


@pytest.mark.parametrize(("changed_count", "min_ratio", "max_ratio"), [(20, 5, np.inf), (0, 0, 0.5)])
def test_fetches_reveal_whether_a_bulk_event_occurred(changed_count, min_ratio, max_ratio):
    log = [make_fact(subject, age, value=age) for subject in range(100) for age in (2900, 2000, 1500, 500)]
    freshness, at = Freshness.fit(log, NOW - timedelta(30), clock=lambda: NOW), NOW + timedelta(1)
    before = freshness.plan_refresh(100, at).set_index("subject").stale_probability[99]
    freshness.observe([make_fact(n, 0, value="new" if n < changed_count else 500) for n in range(25)])
    after = freshness.plan_refresh(100, at).set_index("subject").stale_probability[99]
    assert min_ratio < after / before < max_ratio


@pytest.mark.parametrize("is_log", [False, True])
def test_precomputed_states_give_the_same_plan(is_log, monkeypatch):
    history, _, end = planted_history(subjects=6, days=400, log=is_log)
    later = history.sample(20, random_state=0).assign(time=end + pd.to_timedelta(range(20), "D"))
    plans = []
    for max_rows in (index.MAX_INDEXED_ROWS, 0):
        monkeypatch.setattr(index, "MAX_INDEXED_ROWS", max_rows)
        freshness = Freshness.fit(history, end if is_log else None)
        freshness.observe(later)
        plans.append(pd.concat(freshness.plan_refresh(99, end + timedelta(days)) for days in (-50, 10, 40)))
    pd.testing.assert_frame_equal(*plans)


def test_budget_of_zero_or_above_the_concept_count(freshness):
    empty, complete = freshness.plan_refresh(0), freshness.plan_refresh(10**9)
    assert (len(empty), len(complete)) == (0, 3)
    assert empty.columns.equals(complete.columns)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": -1}, "budget must be"),
        ({"budget": 0.5}, "budget must be"),
        ({"at": "2001-01-01"}, "no observation up to"),
        ({"demand": make_demand(a=1, b=-2)}, "row 1: demand must be a non-negative number, got -2"),
        ({"demand": make_demand(a=1, b=None)}, "row 1: demand must be"),
        ({"demand": make_demand(a="many")}, "got 'many'"),
        ({"demand": make_demand(a=np.inf)}, "got inf"),
        ({"demand": make_demand(a=1).drop(columns="demand")}, "must have a column 'demand'"),
        ({"demand": make_demand(a=1).drop(columns="predicate")}, "1 of 1 rows of demand match nothing"),
        ({"demand": make_demand()}, "has no rows"),
    ],
)
def test_invalid_input_is_rejected(freshness, arguments, message):
    with pytest.raises(InputError, match=message):
        freshness.plan_refresh(**{"budget": 2} | arguments)


def test_unmatched_demand_and_unrated_facts_warn(freshness):
    with pytest.warns(PerishableWarning, match="1 of 2 rows of demand match nothing.*row 1"):
        assert len(freshness.plan_refresh(3, demand=make_demand(a=1, unknown=1))) == 1
    with pytest.warns(PerishableWarning, match="'color' has no shelf life"):
        assert make_freshness([make_fact("a", 9, "color")]).plan_refresh(3).empty
