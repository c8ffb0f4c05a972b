import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from perishable import EventGraph, Freshness, InputError, PerishableWarning, SetupError

START = pd.Timestamp("2026-01-01", tz="UTC")


def make_event(subject, predicate, value, day, **metadata):
    return {
        "subject": subject,
        "predicate": predicate,
        "value": value,
        "time": START + pd.Timedelta(days=day),
        **metadata,
    }


def generate_events(days=60, seed=0):
    """Return events in which an order follows each quote, meetings recur, and mentions are random."""
    rng, events = np.random.default_rng(seed), []
    for day in range(days):
        for buyer in rng.choice(10, 4, replace=False):
            seller = f"seller {rng.integers(30)}"
            events += [
                make_event(f"buyer {buyer}", "quote", seller, day),
                make_event(f"buyer {buyer}", "order", seller, day + 1),
            ]
        for buyer in rng.choice(10, 3, replace=False):
            events.append(make_event(f"buyer {buyer}", "meet", f"ally {buyer}", day))
            events.append(make_event(f"buyer {buyer}", "mention", f"seller {rng.integers(30)}", day))
    return pd.DataFrame(events)


@pytest.fixture(scope="module")
def graph():
    return EventGraph.fit(generate_events())


def predict_entity(graph, at=None, **query):
    return graph.entities[graph.scores(query, at).argmax()]


def test_planted_rule_is_mined_and_noise_is_pruned(graph):
    rules = graph.rules().set_index(["after", "then"])
    assert rules.confidence["quote", "order"] > 0.9
    assert rules.confidence["meet", "meet"] > 0.9
    assert "mention" not in {name for rule in rules.index for name in rule}


@pytest.mark.parametrize("seed", range(4))
def test_rule_is_mined_with_only_two_predicates(seed):
    rules = EventGraph.fit(
        generate_events(seed=seed).query("predicate in ('quote', 'order')"), combine=False
    ).rules()
    assert rules.loc[0, ["after", "then"]].tolist() == ["quote", "order"]


@pytest.mark.parametrize("combine", [True, False])
def test_a_loaded_graph_scores_and_reads_as_before(combine, tmp_path):
    events = generate_events().rename(columns={"time": "seen"}).assign(**{"odd/key\0": "ü"})
    options = {"keys": {"time": "seen"}, "zone": "Asia/Tokyo", "day_first": True, "min_weight": 0.01}
    graph = EventGraph.fit(events, combine=combine, **options)
    graph.save(tmp_path / "graph")
    loaded = EventGraph.load(tmp_path / "graph")
    for candidate in (graph, loaded):
        candidate.add({"subject": "buyer 3", "predicate": "quote", "value": 7, "seen": "04/03/2026"})
    queries = [{"subject": "buyer 3", "predicate": "order"}, {"value": "ally 2", "predicate": "meet"}]
    assert np.array_equal(loaded.scores(queries, "2026-03-06"), graph.scores(queries, "2026-03-06"))
    assert (loaded.entities, loaded.events.facts.to_records()) == (
        graph.entities,
        graph.events.facts.to_records(),
    )
    pd.testing.assert_frame_equal(loaded.rules(), graph.rules())


def test_an_empty_graph_is_saved_too_and_only_a_graph_loads_it(tmp_path):
    EventGraph().save(tmp_path / "graph")
    loaded = EventGraph.load(tmp_path / "graph")
    assert (loaded.entities, loaded.forecaster) == ([], None)
    with pytest.raises(InputError, match=r"not a file that Freshness\.save wrote"):
        Freshness.load(tmp_path / "graph")


def test_each_relation_gets_its_own_rate(graph):
    half_lives = graph.rules().groupby("after").half_life_days.first()
    assert half_lives["quote"] < 3
    assert half_lives["meet"] > 30


@pytest.mark.parametrize("combine", [True, False])
def test_added_event_changes_the_forecast_in_both_directions(combine):
    graph = EventGraph.fit(generate_events(), combine=combine)
    graph.add(make_event("buyer 3", "quote", "seller 7", 63))
    assert predict_entity(graph, subject="buyer 3", predicate="order") == "seller 7"
    assert predict_entity(graph, value="seller 7", predicate="ORDER") == "buyer 3"
    assert predict_entity(graph, subject="buyer 3", predicate="meet") == "ally 3"


def test_scores_are_proportional_to_reliability():
    graph = EventGraph.fit(generate_events(), combine=False)
    graph.add(
        [
            make_event("new", "quote", name, 70, reliability=reliability)
            for name, reliability in [("a", 0.2), ("b", 0.9)]
        ]
    )
    scores = pd.Series(graph.scores({"subject": "new", "predicate": "order"})[0], graph.entities)
    assert scores["b"] / scores["a"] == pytest.approx(4.5, rel=0.01)


@pytest.mark.parametrize(("min_weight", "is_followed"), [(0.0, True), (0.05, False)])
def test_min_weight_drops_a_decayed_link(min_weight, is_followed):
    graph = EventGraph.fit(generate_events(), combine=False, min_weight=min_weight)
    graph.add([make_event("new", "quote", "old", 50), make_event("other", "quote", "unrelated", 50)])
    scores = pd.Series(graph.scores({"subject": "new", "predicate": "order"})[0], graph.entities)
    assert (scores["old"] > scores["unrelated"]) == is_followed


def test_pagerank_reaches_two_hop_neighbours():
    graph = EventGraph.fit(generate_events(), combine=False)
    graph.add(
        [make_event("a", "meet", "b", 61), make_event("b", "meet", "c", 61), make_event("x", "meet", "y", 61)]
    )
    scores = pd.Series(graph.scores({"subject": "a", "predicate": "meet"})[0], graph.entities)
    assert scores["b"] > scores["c"] > 10 * scores["y"]


def test_scores_do_not_depend_on_the_other_queries(graph):
    queries = [{"subject": f"buyer {n}", "predicate": name} for n in range(5) for name in ("order", "meet")]
    separate_scores = np.vstack([graph.scores(query) for query in queries])
    np.testing.assert_allclose(graph.scores(queries), separate_scores, rtol=1e-3)


def test_events_at_or_after_the_query_time_are_ignored():
    graph, query, at = (
        EventGraph.fit(generate_events(30)),
        {"subject": "buyer 1", "predicate": "order"},
        "2026-02-01",
    )
    before = graph.scores(query, at)
    graph.add([make_event("buyer 1", "order", "seller 2", day) for day in (31, 32)])
    np.testing.assert_array_equal(graph.scores(query, at), before)


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_invariant_to_order_and_duplicates(seed):
    events, query = generate_events(20, seed), {"subject": "buyer 1", "predicate": "order"}
    one, other = (
        EventGraph.fit(frame, combine=False) for frame in (events, events.sample(frac=1, random_state=seed))
    )
    other.add(events.tail(40))
    first, second = (
        pd.Series(candidate.scores(query)[0], candidate.entities).sort_index() for candidate in (one, other)
    )
    np.testing.assert_allclose(first, second, rtol=1e-4)


def test_scores_are_invariant_to_the_time_unit():
    events, query = generate_events(20), {"subject": "buyer 1", "predicate": "order"}
    hourly = events.assign(time=START + (events.time - START) / 24)
    np.testing.assert_allclose(*(EventGraph.fit(frame).scores(query) for frame in (events, hourly)))


def test_distinct_timestamps_are_replayed_in_rounds():
    events = generate_events(40)
    events["time"] += pd.to_timedelta(np.random.default_rng(0).integers(0, 80_000, len(events)), "s")
    graph = EventGraph.fit(events)
    assert predict_entity(graph, subject="buyer 3", predicate="meet") == "ally 3"


def test_a_file_with_its_own_keys_reads_like_a_frame(tmp_path):
    events, query = generate_events(15), {"subject": "buyer 1", "predicate": "order"}
    saved = events.assign(time=events.time.dt.strftime("%d/%m/%Y")).rename(
        columns={"time": "On", "value": "to"}
    )
    saved.to_csv(tmp_path / "events.csv", index=False)
    read = EventGraph.fit(tmp_path / "events.csv", keys={"time": "on", "value": "to"})
    np.testing.assert_array_equal(read.scores(query), EventGraph.fit(events).scores(query))


def test_entities_outside_the_candidate_set_keep_their_order():
    graph = EventGraph.fit(generate_events(30))
    graph.add([make_event("z", "order", f"extra {n}", 30, reliability=(n + 1) / 200) for n in range(200)])
    scores = graph.scores({"subject": "buyer 1", "predicate": "order"})[0][-200:]
    assert (np.diff(scores[:100]) > 0).all()


@pytest.mark.parametrize("seed", range(25))
def test_any_small_graph_gives_finite_scores(seed):
    rng = np.random.default_rng(seed)
    size, names, days = rng.integers(1, 40), rng.integers(1, 6), rng.integers(1, 9)
    events = [
        make_event(
            int(a), f"p{rng.integers(3)}", int(b), rng.integers(days), reliability=rng.choice([0, 0.5, 1])
        )
        for a, b in rng.integers(names, size=(size, 2))
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        graph = EventGraph.fit(events)
        for at in (None, "1999-01-01", "2999-01-01"):
            scores = graph.scores([{**event, "value": None} for event in events], at)
            assert scores.shape == (size, len(graph.entities))
            assert np.isfinite(scores).all()


def test_concurrent_adds_lose_no_event():
    graph = EventGraph()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(graph.add, [make_event(f"a{n}", "knows", f"b{n}", n) for n in range(100)]))
    assert len(graph.entities) == 200


def test_unknown_entity_warns_and_gets_the_relation_prior(graph):
    with pytest.warns(PerishableWarning, match="no event with the entity 'Nobody'"):
        assert predict_entity(graph, subject="Nobody", predicate="meet").startswith("ally")


def test_unknown_predicate_warns_and_gets_the_neighbours(graph):
    with pytest.warns(PerishableWarning, match="no event with the predicate 'sue'"):
        assert predict_entity(graph, subject="ally 2", predicate="sue") == "buyer 2"


def test_no_queries_get_no_rows(graph):
    assert graph.scores([]).shape == (0, len(graph.entities))


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([], "The graph is empty"),
        (pd.DataFrame(columns=["subject", "predicate", "value", "time"]), "The graph is empty"),
        (
            [{"subject": "a", "predicate": "p", "object": "b", "time": "2026"}],
            "needs a value, but the keys are",
        ),
        ([make_event("a", "p", "b", 0), make_event(" ", "p", "b", 0)], "fact 2: subject is empty"),
        ([{"subject": "a", "predicate": "p", "value": "b"}], "No fact has a date"),
        ([make_event("a", "p", "b", 0) | {"time": "soon"}], "fact 1: cannot read time='soon'"),
    ],
)
def test_invalid_events_raise(events, message):
    with pytest.raises(InputError, match=message):
        EventGraph.fit(events)


def test_blank_rows_are_skipped():
    events = [{"subject": "", "note": "-"}, make_event("a", "p", "b", 0, note="kept")]
    assert [event["note"] for event in EventGraph(events).events.facts.to_records()] == ["kept"]


@pytest.mark.parametrize("query", [{"predicate": "meet"}, {"subject": "a"}, make_event("a", "meet", "b", 0)])
def test_query_must_omit_subject_or_value(graph, query):
    with pytest.raises(InputError, match="needs a predicate, and a subject or a value"):
        graph.scores(query)


def test_scores_need_a_fit():
    with pytest.raises(SetupError, match=r"EventGraph\.fit"):
        EventGraph([make_event("a", "p", "b", 0)]).scores({"subject": "a", "predicate": "p"})
