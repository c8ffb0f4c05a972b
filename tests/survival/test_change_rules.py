"""Inference of tolerances, multi-valued predicates and undeclared change logs."""

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness
from perishable.history.memory import sort_and_deduplicate
from perishable.survival.change_rules import infer_change_rules
from perishable.survival.sampling import PredicateCounts

pytestmark = pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")
SHAPE = (30, 25)


def make_history(values, predicate="x", days=7):
    """Return a history with one subject per row of `values`, and one observation per column."""
    subject, observation = np.indices(np.shape(values)).reshape(2, -1)
    time = pd.Timestamp("2020-01-01") + pd.to_timedelta(observation * days, unit="D")
    return pd.DataFrame({"subject": subject, "predicate": predicate, "value": np.ravel(values), "time": time})


def get_statuses(freshness, predicate, *values):
    facts = make_history([values], predicate).assign(subject="new")
    return [evidence.status for evidence in freshness.assess(facts, at=facts.time.max())]


def simulate_readings(rng, noise=2):
    return rng.normal(125, 12, (SHAPE[0], 1)) + rng.normal(0, noise, SHAPE)


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_measurement_noise_is_no_change_but_a_price_step_is(decimals):
    rng = np.random.default_rng(0)
    pressure = simulate_readings(rng) + 30 * (rng.random(SHAPE) < 0.04).cumsum(axis=1)
    prices = 9.99 + 0.5 * (rng.random(SHAPE) < 0.2).cumsum(axis=1)
    freshness = Freshness.fit(
        pd.concat([make_history(pressure.round(decimals), "a"), make_history(prices.round(2), "b")])
    )
    assert get_statuses(freshness, "a", 120, 121)[0] != "superseded"
    assert get_statuses(freshness, "a", 120, 150)[0] == "superseded"
    assert get_statuses(freshness, "b", 9.99, 10.49)[0] == "superseded"
    assert 60 < freshness.summary().half_life_days["a"] < 200


EXACT = {
    "random ids": lambda rng: rng.integers(7_000_000, 7_001_000, SHAPE),
    "counters": lambda rng: 500 + rng.integers(1, 4, SHAPE).cumsum(axis=1),
    "rooms": lambda rng: rng.integers(401, 430, SHAPE),
    "rooms on one's own floor": lambda rng: 100 * rng.integers(2, 9, (30, 1)) + rng.integers(1, 20, SHAPE),
    "years": lambda rng: rng.normal(2005, 3, SHAPE).round(),
    "ranks": lambda rng: simulate_readings(rng, 1).argsort(axis=0).argsort(axis=0) + 1,
    "jittering prices": lambda rng: simulate_readings(rng).round(2),
    "prices that end in 9": lambda rng: simulate_readings(rng, 8).round(-1) + 99,
    "sale prices": lambda rng: np.tile([50, 45], (30, 12)) + rng.integers(0, 30, (30, 1)),
    "random walks": lambda rng: 100 + rng.normal(0, 1, SHAPE).cumsum(axis=1),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_numbers_get_no_tolerance(name):
    assert not Freshness.fit(make_history(EXACT[name](np.random.default_rng(0)))).model.rules.tolerances


@pytest.mark.parametrize(
    "name", ["unitPrice", "world_rank", "Room no.", "interest rate", "dose mg", "pulse limit"]
)
def test_exact_predicate_name_prevents_a_tolerance(name):
    assert not Freshness.fit(
        make_history(simulate_readings(np.random.default_rng(0)).round(), name)
    ).model.rules.tolerances


@pytest.mark.parametrize("name", ["blood pressure", "heart_rate"])
@pytest.mark.parametrize("shape", [(1, 30), (3, 10)])
def test_vital_sign_tolerance_is_estimated_from_thirty_rows(name, shape):
    schema, tolerances = Freshness().schema, []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        values = rng.normal(125, 10, (shape[0], 1)) + rng.normal(0, 2, shape)
        facts = sort_and_deduplicate(schema.parse_history(schema.to_rows(make_history(values.round(), name))))
        tolerances += infer_change_rules(facts, PredicateCounts.from_facts(facts)).tolerances.values()
    assert len(tolerances) >= 19
    assert np.median(tolerances) == pytest.approx(2.58 * 2 * np.sqrt(2), rel=0.2)


def test_inferred_tolerance_bounds_the_scale_by_exposure_time():
    freshness = Freshness.fit(
        make_history(100 + np.random.default_rng(0).normal(0, 2, SHAPE).clip(-2.5, 2.5).round(1), "pulse")
    )
    assert freshness.summary().changes["pulse"] == 0
    assert freshness.summary().half_life_days["pulse"] <= 24 * 7
    assert (
        freshness.assess(make_history([[100]], "pulse").assign(subject="new"), "2021-01-01")[0].status
        == "stale"
    )


@pytest.mark.parametrize("tolerance", [0, 25])
def test_explicit_tolerance_overrides_the_inferred_one(tolerance):
    freshness = Freshness.fit(
        make_history(simulate_readings(np.random.default_rng(0))), tolerances={"x": tolerance}
    )
    assert freshness.summary().tolerance["x"] == tolerance


def test_lists_are_multi_valued_but_recurrences_ties_and_chunks_are_not():
    rng = np.random.default_rng(0)
    flips = rng.choice(["low", "normal", "high"], SHAPE)
    history = pd.concat(
        [
            *(make_history([[allergy]] * 5, "allergy") for allergy in ("nuts", "latex")),
            make_history(flips, "potassium"),
            make_history([["typo"]] * 4, "potassium"),
            *(
                make_history([[chunk]] * 5, "page").rename(columns={"value": "text"})
                for chunk in ("one", "two")
            ),
        ]
    )
    freshness = Freshness.fit(history)
    assert freshness.summary().query("multi_valued").index.tolist() == ["allergy"]
    assert "superseded" not in get_statuses(freshness, "allergy", "nuts", "pollen")


@pytest.mark.parametrize(
    ("name", "observations", "is_list"),
    [
        ("x", ["open assigned", "blocked", "closed"], False),
        ("x", ["open assigned", "blocked resumed", "fixed closed"], False),
        ("ticketStatus", ["open assigned", "closed"], False),
        ("x", ["Ann", "Ann Bo", "Bo", "Bo Cy", "Cy", "Cy Di"], False),
        ("x", ["Ann Bo", "Bo Cy", "Cy Di", "Di Ed"], False),
        ("x", ["Ann", "Ann Bo", "Bo", "Bo Ann", "Ann"], False),
        ("x", ["Ann", "Ann Bo", "Ann Bo", "Bo"], False),
        ("x", ["Ann", "Ann Bo Cy", "Cy"], False),
        ("x", ["nuts", "nuts latex"], True),
        ("x", ["nuts", "nuts latex", "nuts"], True),
        ("x", ["nuts latex", "nuts latex", "nuts latex", "nuts"], True),
        ("x", ["nuts latex"], True),
        ("x", ["nuts latex", "pollen"], True),
        ("x", ["Dutch Greek", "Dutch Greek Thai", "Greek Thai", "Thai"], True),
    ],
)
def test_successive_values_and_handovers_are_single_valued(name, observations, is_list):
    history = [
        {"subject": subject, "predicate": name, "value": value, "time": f"2024-0{month}-01"}
        for subject in "abc"
        for month, observation in enumerate(observations, 1)
        for value in observation.split()
    ]
    freshness = Freshness.fit(history)
    assert freshness.summary().multi_valued[name] == is_list
    assert ("superseded" not in {item.status for item in freshness.assess(history, "2024-07-01")}) == is_list


@pytest.mark.parametrize("complete_until", ["2020", "2020-12-31", "2999-01-01"])
def test_future_complete_until_is_capped_at_the_time_of_the_fit(complete_until):
    log, now = make_history(np.arange(200).reshape(20, 10)), pd.Timestamp("2020-04-01", tz="UTC")
    freshness = Freshness.fit(log, complete_until, clock=lambda: now)
    assert freshness.summary().equals(Freshness.fit(log, now).summary())
    freshness.clock = lambda: now + pd.Timedelta(days=200)
    assert freshness.assess(log.tail(1))[0].confirmed == now


def test_undeclared_log_counts_exposure_but_confirms_nothing():
    offices = make_history(np.arange(200).reshape(40, 5), "office", days=700)
    birthdays = make_history([[f"day {n}"] for n in range(40)], "birthday")
    mistyped = offices.tail(1).assign(time=pd.Timestamp("2220-01-01"), value=-1)
    freshness = Freshness.fit(pd.concat([offices, birthdays, mistyped]))
    (evidence,) = freshness.assess(birthdays.head(1), at="2035-01-01")
    assert evidence.validity > 0.5
    assert evidence.confirmed.year == 2020
    assert 400 < freshness.summary().half_life_days["office"] < 1200


def test_dropout_from_an_undeclared_log_is_censored():
    stays = make_history(np.arange(600).reshape(60, 10), days=1)
    stays["time"] += pd.to_timedelta(stays.subject * 30, unit="D")
    assert Freshness.fit(stays).summary().half_life_days["x"] < 2


def test_recurrence_raises_the_forecast_but_not_the_validity():
    rng = np.random.default_rng(0)
    flips, types = rng.choice(["normal", "high"], SHAPE, p=[0.8, 0.2]), np.tile([["A"], ["B"]], (15, 25))
    types[rng.random(SHAPE) < 0.005] = "?"
    freshness = Freshness.fit(
        pd.concat([make_history(flips, "potassium"), make_history(types, "blood type")])
    )
    facts = pd.concat([make_history([["normal"]], "potassium"), make_history([["A"]], "blood type")]).assign(
        subject="new"
    )
    potassium, blood_type = freshness.assess(facts, at="2020-06-01")
    assert potassium.validity < 0.3
    assert potassium.forecast == pytest.approx(0.8, abs=0.1)
    assert blood_type.status == "current"


def test_ou_beta_is_twice_the_mean_reversion_rate():
    rng, decay = np.random.default_rng(0), np.exp(-0.1)
    values = [rng.normal(size=20)]
    for _ in range(150):
        values.append(decay * values[-1] + np.sqrt(1 - decay**2) * rng.normal(size=20))
    summary = Freshness.fit(make_history(np.transpose(values) + rng.normal(0, 9, (20, 1)), days=1)).summary()
    assert summary.ou_beta["x"] == pytest.approx(0.2, rel=0.3)


def test_free_text_volatility_is_the_embedding_distance():
    texts = [[f"the office is open late on day {observation}" for observation in range(6)]] * 5
    history = pd.concat([make_history(texts, "hours"), make_history([list("abcdef")] * 5, "grade")])

    def embed_texts(texts):
        return [[1, 0.1 * (ord(text[-1]) % 2)] for text in texts]

    volatility = Freshness.fit(history, embedder=embed_texts).summary().volatility
    assert volatility["hours"] < 0.01
    assert volatility["grade"] == 1
