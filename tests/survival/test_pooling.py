"""Partial pooling of new subjects, contexts and predicates, and updates from later observations."""

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness
from perishable.planted import Kind, planted_history
from perishable.survival.clustering import cluster_subjects

MONTHLY = {"state": Kind(60, 1, 0.1)}


@pytest.fixture(scope="module")
def planted():
    return planted_history()


@pytest.fixture(scope="module")
def freshness(planted):
    return Freshness.fit(planted.history)


def assess_fact(freshness, **fact):
    return freshness.assess({"subject": "new", "value": "v", "time": "2023-01-01"} | fact, at="2023-01-02")[0]


def get_half_life_days(freshness, **fact):
    return assess_fact(freshness, **fact).half_life / pd.Timedelta(days=1)


def test_new_subject_uses_its_context_and_new_context_its_predicate(planted, freshness):
    baseline = planted.truth.half_life_days["fleeting 1"]
    for context, factor in {"busy": 0.5, "quiet": 2, "unheard of": 1, None: 1}.items():
        assert get_half_life_days(freshness, predicate="fleeting 1", context=context) == pytest.approx(
            baseline * factor, rel=0.3
        )


def test_interval_widens_with_each_unknown_level(freshness):
    fact = {"predicate": "fleeting 1", "context": "busy", "subject": "subject 1"}
    unknowns = [
        {},
        {"subject": "new"},
        {"subject": "new", "context": "new"},
        {"subject": "new", "predicate": "new"},
    ]
    spreads = [assess_fact(freshness, **fact | unknown).spread for unknown in unknowns]
    assert spreads == sorted(set(spreads))
    assert assess_fact(freshness, predicate="new").uncertain


def test_levels_nest_to_any_depth():
    wards = {"a1": 0.25, "a2": 1, "b1": 4, "b2": 1}
    history = planted_history(MONTHLY, subjects=48, contexts=wards).history
    history = history.assign(site=history.context.str[0], ward=history.context.str[1]).drop(columns="context")
    freshness = Freshness.fit(history, levels=["site", "ward"])
    for (site, ward), factor in wards.items():
        assert get_half_life_days(freshness, predicate="state 1", site=site, ward=ward) == pytest.approx(
            42 * factor, rel=0.3
        )


def test_new_predicate_is_assigned_by_name_embedding(planted):
    def embed_names(names):
        return [[word in name for word in ("lasting", "seasonal", "fleeting", "else")] for name in names]

    freshness = Freshness.fit(planted.history, embedder=embed_names)
    half_lives = [
        get_half_life_days(freshness, predicate=name)
        for name in ("fleeting too", "something else", "lasting too")
    ]
    assert half_lives[0] < 25 < half_lives[1] < 600 < half_lives[2]


def test_prior_determines_a_small_history(planted, freshness):
    short_history = planted.history.query("predicate == 'lasting 1' and subject == 'subject 2'").head(2)
    before, after = (
        freshness.summary().half_life_days,
        Freshness.fit(short_history, prior=freshness).summary(),
    )
    assert after.half_life_days["lasting 1"] == pytest.approx(before["lasting 1"], rel=0.4)
    assert after.half_life_days["fleeting 1"] == before["fleeting 1"]


def test_large_history_overrides_the_prior(freshness):
    history = planted_history({"lasting": Kind(30, 1, 0.1)}).history
    assert Freshness.fit(history, prior=freshness).summary().tau_days["lasting 1"] == pytest.approx(
        30, rel=0.25
    )


def test_observations_update_only_later_assessments():
    freshness = Freshness.fit(planted_history(MONTHLY, subjects=60, contexts={}, subject_sd=0.8).history)
    times = pd.date_range("2022-01-01", "2023-01-01", periods=36)
    for subject, values in {"volatile": [*range(35), "v"], "stable": "v"}.items():
        freshness.observe(
            pd.DataFrame({"subject": subject, "predicate": "state 1", "value": values, "time": times})
        )
    volatile, new, stable = (
        get_half_life_days(freshness, predicate="state 1", subject=s) for s in ("volatile", "new", "stable")
    )
    assert 2 * volatile < new < stable / 1.5
    first = {"subject": "stable", "predicate": "state 1", "value": "v", "time": times[0]}
    assert freshness.validity(first, at="2022-01-05") == freshness.validity(
        first | {"subject": "x"}, at="2022-01-05"
    )


@pytest.mark.parametrize("is_named", [True, False])
def test_fast_subject_is_found_in_named_and_inferred_contexts(is_named):
    baseline = planted_history(
        MONTHLY, subjects=40, contexts={"busy": 0.4, "quiet": 4}, subject_sd=0.05
    ).history
    outlier = planted_history(MONTHLY, subjects=1, contexts={"busy": 0.12}, seed=1).history.assign(
        subject="outlier"
    )
    history = pd.concat([baseline, outlier])
    fast = Freshness.fit(history if is_named else history.drop(columns="context")).fast_subjects()
    assert fast.index.tolist() == ["outlier"]
    assert fast.context.item() == ("busy" if is_named else "group 1")


def test_unimodal_subjects_form_no_contexts():
    subjects = pd.DataFrame({"shift": np.random.default_rng(0).normal(size=300), "is_measured": True})
    assert not cluster_subjects(subjects).any()


def test_surface_decreases_with_volatility_and_episodes_have_bounds(freshness):
    surface = freshness.model.surface([0.03, 0.1], [0.01, 0.1, 0.3])
    assert surface.shape == (3, 2)
    assert (np.diff(surface, axis=0) < 0).all()
    spells = freshness.model.spells()
    assert (spells.lower < spells.upper).all()
    assert set(spells.predicate) == set(freshness.summary().index)


def test_change_count_bounds_the_scale_of_an_outlier(planted):
    freshness = Freshness.fit(planted.history)
    times = pd.date_range(end="2022-12-31", periods=60)
    freshness.observe(
        pd.DataFrame({"subject": "outlier", "predicate": "lasting 1", "value": range(60), "time": times})
    )
    assert get_half_life_days(freshness, predicate="lasting 1", subject="outlier") < 3
    assert get_half_life_days(freshness, predicate="lasting 1") > 500
