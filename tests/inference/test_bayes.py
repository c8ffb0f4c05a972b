import sys

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime

from perishable import ConvergenceError, Freshness, InputError
from perishable.errors import MissingExtraError
from perishable.inference import bayes
from perishable.inference.bayes import LOG_SD_PRIOR, Posterior
from perishable.planted import planted_history
from perishable.survival.lifetimes import EpisodeLikelihood
from perishable.survival.solver import Term, Tree

PLANTED = planted_history(predicates=2, subjects=12, days=300, predicate_sd=0.3, contexts={})


@pytest.fixture(scope="module")
def default():
    return Freshness.fit(PLANTED.history)


@pytest.fixture(scope="module", params=["nuts", "vi"])
def sampled(request):
    settings = dict(jax.config.values)
    freshness = Freshness.fit(PLANTED.history, method=request.param)
    assert jax.config.values == settings
    return freshness


def test_posterior_matches_the_map_fit_and_covers_the_truth(default, sampled):
    posterior_summary, map_summary = (item.summary().loc[PLANTED.truth.index] for item in (sampled, default))
    assert posterior_summary.half_life_days.between(
        map_summary.half_life_low, map_summary.half_life_high
    ).all()
    assert map_summary.half_life_days.between(
        posterior_summary.half_life_low, posterior_summary.half_life_high
    ).all()
    covered = PLANTED.truth.half_life_days.between(
        posterior_summary.half_life_low, posterior_summary.half_life_high
    )
    assert covered[posterior_summary.changes >= 10].sum() >= 3
    assert not np.allclose(posterior_summary.half_life_high, map_summary.half_life_high, rtol=0.01)


def test_posterior_fit_round_trips_through_a_file(sampled, tmp_path):
    sampled.save(tmp_path / "model")
    loaded = Freshness.load(tmp_path / "model")
    assert loaded.inference == sampled.inference and loaded.inference.diagnostics
    facts = PLANTED.history.tail(5)
    assert loaded.assess(facts, PLANTED.end) == sampled.assess(facts, PLANTED.end)


def test_wider_posterior_widens_evidence_and_summary(monkeypatch):
    def fit_with_width(width):
        def draw_positions(posterior, transform, _):
            noise = np.random.default_rng(0).normal(0, width, (100, posterior.size))
            noise[:, posterior.problem.size :] = 0
            return np.array([transform(position) for position in (*noise, *-noise)]), {}

        monkeypatch.setattr(bayes, "run_nuts", draw_positions)
        freshness = Freshness.fit(PLANTED.history, method="nuts")
        fact = {"subject": "Vela", "predicate": "seasonal 1", "value": "x", "time": "2021-01-01"}
        row = freshness.summary().loc["seasonal 1"]
        return np.ptp(
            freshness.assess(fact, "2021-04-01")[0].interval
        ), row.half_life_high - row.half_life_low

    assert (np.array(fit_with_width(3)) > 1.5 * np.array(fit_with_width(1))).all()


def test_energy_matches_the_hierarchical_log_density():
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=40)
    lower = rng.weibull(1.3, 40) * np.exp(groups)
    upper = np.where(rng.random(40) < 0.7, lower + 0.5, np.inf)
    root = Tree.create_root(40).add_level(groups * 0, 1.5)
    tree = root.add_level(groups, 0.7)
    terms = {"tau": Term(tree, mean=1.0), "kappa": Term(root, predictor=1)}
    posterior = Posterior(terms, EpisodeLikelihood(lower, upper, np.zeros(40)), 40)

    def to_parameters(position):
        return np.append(posterior.compute_effects(position), np.log(posterior.compute_sds(position)))

    def compute_log_density(position):
        (top, *group_effects, shape), log_sd = np.split(to_parameters(position), [5])
        distribution = stats.weibull_min(np.exp(shape), scale=np.exp(group_effects)[tree.leaf])
        priors = stats.norm.logpdf(
            [top, *group_effects, shape], [1, top, top, top, 0], np.exp(log_sd)[[0, 1, 1, 1, 2]]
        )
        hyperpriors = stats.norm.logpdf(log_sd, np.log([1.5, 0.7, 1.5]), LOG_SD_PRIOR)
        volume = np.linalg.slogdet(approx_fprime(position, to_parameters))[1]
        return (
            np.log(distribution.sf(lower) - distribution.sf(upper)).sum()
            + priors.sum()
            + hyperpriors.sum()
            + volume
        )

    positions = rng.normal(size=(5, posterior.size))
    assert (
        np.ptp([compute_log_density(item) + posterior.compute_energy(item)[0] for item in positions]) < 1e-4
    )
    slope = approx_fprime(positions[0], lambda item: posterior.compute_energy(item)[0])
    assert posterior.compute_energy(positions[0])[1] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize(("method", "diagnostic"), [("nuts", "r_hat"), ("vi", "mean_slope")])
def test_unconverged_refit_raises_and_keeps_the_old_model(default, method, diagnostic):
    model = default.model
    with pytest.raises(ConvergenceError, match=r"did not converge.*iterations=40") as caught:
        default.refit(method=method, iterations=10)
    assert diagnostic in caught.value.diagnostics
    assert default.model is model and default.inference.method == "map"


def test_oversized_history_is_rejected_before_solving(monkeypatch):
    monkeypatch.setattr(bayes, "Posterior", None)
    with pytest.raises(InputError, match=r"up to 20,000 episodes.*Use method='vi'"):
        Freshness.fit(planted_history(predicates=1, subjects=600, days=60).history, method="nuts")


@pytest.mark.parametrize("iterations", [0, 2.5, "many", 10**9])
def test_invalid_iterations_are_rejected(iterations):
    with pytest.raises(InputError, match="must be an integer"):
        Freshness.fit(PLANTED.history, method="vi", iterations=iterations)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    monkeypatch.delitem(sys.modules, "perishable.inference.bayes")
    with pytest.raises(MissingExtraError, match=r"\[bayes\]"):
        Freshness.fit(PLANTED.history, method="nuts")


def test_vi_converges_despite_a_tail_draw():
    history = planted_history(subjects=4, days=490, seed=0).history
    vi_summary, map_summary = (Freshness.fit(history, method=method).summary() for method in ("vi", "map"))
    assert (
        vi_summary.half_life_days.sort_index()
        .between(*(map_summary[end].sort_index() for end in ("half_life_low", "half_life_high")))
        .all()
    )
