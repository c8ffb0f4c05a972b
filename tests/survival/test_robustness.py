"""Degenerate histories, serialization, erasure and sampling."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness, InputError, PerishableWarning, report
from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules, Timeline
from perishable.facts.values import hash_name
from perishable.history.memory import sort_and_deduplicate
from perishable.planted import planted_history
from perishable.survival import ShelfLifeModel, predictor
from perishable.survival.covariates import Runs
from perishable.survival.sampling import PredicateCounts

ignore_fit_warnings = pytest.mark.filterwarnings(
    "ignore::perishable.PerishableWarning", "error::RuntimeWarning"
)


def make_rows(values, days, subject="a"):
    return [
        {"subject": subject, "predicate": "p", "value": value, "time": 1.6e9 + day * 86_400.0}
        for value, day in zip(values, days, strict=True)
    ]


DEGENERATE = {
    "one row": make_rows("x", [0]),
    "no changes": make_rows("x" * 50, range(50)),
    "all changes": make_rows(range(50), range(50)),
    "tied times": make_rows("xyzxyz", [0, 0, 0, 1, 1, 1]),
    "only ties": make_rows("xyz", [0, 0, 0]),
    "centuries ahead": make_rows("xxyz", [0, 10, 20, 200_000]),
    "milliseconds": make_rows("xxyyzzx", np.arange(7) / 86_400_000),
    "huge numbers": make_rows([1e30, -1e30, 0] * 20, range(60)),
}


def assert_valid_estimates(freshness, history):
    summary = freshness.summary()[["tau_days", "kappa", "half_life_low", "half_life_days", "half_life_high"]]
    assert (
        np.isfinite(summary) & (summary > 0) if freshness.model.has_known_predicates else summary.isna()
    ).all(axis=None)
    fact = history[-1] | {"subject": "new"}
    validity = freshness.validity([fact] * 4, at=fact["time"] + np.array([0, 1, 100, 1e5]) * 86_400)
    assert validity[0] == 1
    assert (np.diff(validity) <= 0).all()
    assert (freshness.forecast(history, at="2700-01-01") <= 1).all()
    assert np.isfinite(freshness.model.surface([1], [0.5])).all()
    assert len(freshness.fast_subjects()) <= len(history)


@ignore_fit_warnings
@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_history_gives_finite_estimates(name, is_log):
    history = DEGENERATE[name]
    assert_valid_estimates(Freshness.fit(history, history[-1]["time"] if is_log else None), history)


@ignore_fit_warnings
@pytest.mark.parametrize("seed", range(12))
def test_random_history_gives_finite_estimates(seed):
    rng = np.random.default_rng(seed)
    history = [
        {
            "time": 1.6e9 + 10 ** rng.integers(9) * rng.integers(4).item(),
            "context": rng.choice(["c", "d", None]),
        }
        | {key: str(rng.integers(3)) for key in ("subject", "predicate", "value")}
        for _ in range(rng.integers(1, 40))
    ]
    assert_valid_estimates(Freshness.fit(history, "2024-01-01" if seed % 3 == 0 else None), history)


def test_short_history_warns_and_estimates_on_its_time_scale():
    with pytest.warns(PerishableWarning, match="rough estimates"):
        summary = Freshness.fit(make_rows("xxyyz", [0, 30, 60, 90, 120])).summary()
    assert 15 < summary.half_life_days["p"] < 120
    assert summary.too_wide["p"]


@ignore_fit_warnings
def test_half_life_is_long_without_changes_and_short_with_only_changes():
    assert Freshness.fit(DEGENERATE["no changes"]).summary().half_life_days["p"] > 50
    assert Freshness.fit(DEGENERATE["all changes"]).summary().half_life_days["p"] < 1.5


def test_covariates_ignore_duplicates_and_later_rows():
    history = make_rows("xxyxxxy", [0, 1, 2, 3, 3, 5, 9])
    schema = Freshness().schema
    timeline = Timeline(schema.parse_history(schema.to_rows(history)), ChangeRules())
    past = Runs(timeline).compute_covariates(np.array([5]), timeline.time[[5]] + 86_400)
    assert {name: column.item() for name, column in past._asdict().items()} == {
        "observations": 4,
        "changes": 2,
        "confirmations": 1,
        "occurrences": 3,
        "recurrences": 1,
        "run_days": 3,
        "exposure_days": 6,
    }


@pytest.fixture(scope="module")
def freshness():
    history = planted_history(subjects=12).history
    private = pd.DataFrame(
        {"subject": "Mira", "predicate": "diagnosis", "value": list("aabbcc"), "context": "ward 9"}
    )
    return Freshness.fit(pd.concat([history, private.assign(time=history.time[:6])]))


def predict_curves(model, facts):
    timeline = Timeline(facts, model.rules)
    return np.array(model.predict(timeline, np.arange(len(facts)), timeline.time))


def test_model_round_trips_through_arrays(freshness, tmp_path):
    np.savez(tmp_path / "model.npz", **freshness.model.to_arrays())
    arrays = dict(np.load(tmp_path / "model.npz", allow_pickle=False))
    loaded, facts = ShelfLifeModel.from_arrays(arrays), freshness.history.read_all()
    assert (predict_curves(loaded, facts) == predict_curves(freshness.model, facts)).all()
    assert loaded.summary().equals(freshness.summary())
    del arrays["rates.ceiling"]
    with pytest.raises(InputError, match="lacks"):
        ShelfLifeModel.from_arrays(arrays)


def test_blockwise_prediction_equals_single_block(freshness, monkeypatch):
    facts = freshness.history.read_all().take(np.arange(500))
    expected = predict_curves(freshness.model, facts)
    monkeypatch.setattr(predictor, "BLOCK_SIZE", 64)
    assert predict_curves(freshness.model, facts) == pytest.approx(expected)


def test_dropped_subject_leaves_no_ids(freshness):
    model, mira = freshness.model, hash_name("mira")
    subject_keys = np.setdiff1d(model.provenance.key, model.provenance.key[model.provenance.subject != mira])
    assert np.isin(subject_keys, model.effects.key).sum() >= 4  # her own effects, and her ward's
    erased = model.drop_subjects([mira])
    stored = b"".join(array.tobytes() for array in erased.to_arrays().values())
    for trace in (*np.append(subject_keys, mira), np.array("diagnosis")):
        assert trace.tobytes() not in stored
    others = freshness.history.read_all()
    others = others.take(others.get_ids("subject") != mira)
    assert (predict_curves(erased, others) == predict_curves(model, others)).all()


@ignore_fit_warnings
def test_dropping_all_subjects_empties_the_model(freshness):
    facts = freshness.history.read_all()
    empty = freshness.model.drop_subjects(facts.get_ids("subject"))
    assert (len(empty.effects), len(empty.summary())) == (0, 0)
    assert not empty.has_known_predicates


def test_sample_is_bounded_and_independent_of_partitioning():
    schema = Freshness().schema
    facts = sort_and_deduplicate(
        schema.parse_history(schema.to_rows(planted_history(subjects=200, days=300).history))
    )
    parts = [facts.take(facts.get_ids("concept") % 3 == part) for part in range(3)]
    counts = PredicateCounts.merge_shards([PredicateCounts.from_facts(part) for part in parts])
    expected = PredicateCounts.from_facts(facts).draw_sample(facts, 20_000)
    joined = sort_and_deduplicate(FactTable.join([counts.draw_sample(part, 20_000) for part in parts]))
    assert 15_000 < len(expected) < 25_000 < len(facts)
    assert (joined.get_numbers("time") == expected.get_numbers("time")).all()
    assert PredicateCounts.from_facts(expected).subjects.max() == 200  # the rare predicates are kept whole


def test_query_imports_no_heavy_library(freshness, tmp_path):
    freshness.save(tmp_path / "model")
    script = (
        "import sys; from perishable import Freshness\n"
        "fact = {'subject': 's', 'predicate': 'lasting 1', 'value': 1, 'time': '2024-01-01'}\n"
        "assert Freshness.load(sys.argv[1]).assess(fact)[0].basis == 'learned'\n"
        "assert not {'pandas', 'scipy', 'sklearn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)


@ignore_fit_warnings
def test_model_without_known_predicates_has_no_shelf_life():
    freshness = Freshness.fit(make_rows("aa", [0, 5]))
    assert freshness.summary()[["tau_days", "kappa", "half_life_days"]].isna().all(axis=None)
    assert "nan" not in report(freshness).split("base64")[0].lower().split()


@pytest.mark.parametrize("log", [False, True])
def test_blockwise_forecast_equals_single_block(log, monkeypatch):
    history, _, end = planted_history(subjects=3, days=300, log=log)
    freshness = Freshness.fit(history, complete_until=end if log else None)
    expected = freshness.forecast(history, at=end)
    monkeypatch.setattr(predictor, "BLOCK_SIZE", 7)
    assert freshness.forecast(history, at=end) == pytest.approx(expected, rel=1e-12)
