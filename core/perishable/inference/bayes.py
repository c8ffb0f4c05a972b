"""Posterior means and standard deviations of the lifetime model, by NumPyro's NUTS or variational inference.

The terms and the likelihood are the solver's, and each level's sd gets a log-normal prior. NumPy computes
the density and JAX runs only the sampler, so JAX's precision, devices and global settings are unchanged.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from perishable.errors import ConvergenceError, InputError, require_extra
from perishable.facts.arrays import Floats
from perishable.survival.lifetimes import (
    LOG_LN2,
    MAX_LOG_SHAPE,
    PREDICATE_DEPTH,
    SUBJECT_LOOKUPS,
    EpisodeLikelihood,
    Hierarchy,
    LifetimeFit,
    fit_lifetimes,
)
from perishable.survival.solver import SD_PRIOR_WEIGHT, Likelihood, Problem, Term, solve
from perishable.survival.tabulation import Episodes

LOG_SD_PRIOR = (2 * SD_PRIOR_WEIGHT) ** -0.5  # equivalent to the solver's weight on a prior sd

with require_extra("bayes"):
    import jax
    import numpyro  # type: ignore[import-untyped, unused-ignore]
    from numpyro import diagnostics, distributions, infer

CHAINS = 4
MAX_R_HAT = 1.05
MIN_EFFECTIVE_DRAWS = 100
MAX_DIVERGENT = 0.01  # as a fraction of the draws
VI_DRAWS = 1000
MAX_SLOPE = 0.5
MAX_GRADIENT = 10.0

type Transform = Callable[[Floats], Floats]
"""Maps a position to the parameters that the model stores."""

DEFAULT_ITERATIONS = {"nuts": 300, "vi": 1000}
MIN_ITERATIONS, MAX_ITERATIONS = 10, 20_000
MAX_EPISODES = {"nuts": 20_000, "vi": 200_000}
MAX_EFFECTS = {"nuts": 1_000, "vi": 4_000}


class Posterior:
    """A position has one coordinate per effect, then one per level sd. The origin is the MAP estimate.

    The effects are strongly correlated, and their scale depends on the sds. A basis that whitens the
    posterior at the mode removes the correlation; rescaling its axes with the sds removes the funnel.
    """

    def __init__(self, terms: Mapping[str, Term], likelihood: Likelihood, case_count: int) -> None:
        offsets = np.zeros((2, case_count))
        self.problem = problem = Problem(terms, likelihood, offsets)
        levels = [level for term in solve(terms, likelihood, offsets).terms.values() for level in term]
        self._mode = np.concatenate([level.effects for level in levels])
        self._sd = np.array([level.sd for level in levels])
        self._node_counts = np.bincount(problem.level, minlength=len(levels))
        self._log_sd_scale = (LOG_SD_PRIOR**-2 + np.sqrt(self._node_counts)) ** -0.5
        self.size = problem.size + len(levels)

        nodes, sd = np.arange(problem.size), self._sd[problem.level]
        deviations = sparse.csr_array(
            sparse.diags_array(1 / sd) @ (sparse.eye_array(problem.size) - problem.parents)
        )
        self._basis = self._compute_whitening_basis(deviations)
        level_indicators = sparse.csr_array((np.ones(problem.size), (problem.level, nodes)))
        loadings = deviations @ self._basis
        # Each level's contribution to the prior gradient and to the precision along each axis.
        z_scores = problem.compute_deviations(self._mode) / sd
        self._level_gradient = (level_indicators * z_scores) @ loadings
        self._level_precision = level_indicators @ np.square(loadings, out=loadings)

    def compute_effects(self, position: Floats) -> Floats:
        return np.asarray(self._mode + self._basis @ self._decode_position(position)[0])

    def compute_sds(self, position: Floats) -> Floats:
        return np.asarray(self._sd * np.exp(position[self.problem.size :] * self._log_sd_scale))

    def compute_energy(self, position: Floats) -> tuple[float, Floats]:
        """Return the negative log density, up to a constant, and its gradient."""
        problem = self.problem
        coordinates, center, precision, precision_ratio = self._decode_position(position)
        effects, sd = self._mode + self._basis @ coordinates, self.compute_sds(position)
        loss, gradient = problem.evaluate_objective(effects, sd)
        z_scores = np.log(sd / problem.prior_sd) / LOG_SD_PRIOR
        loss += self._node_counts @ np.log(sd) + (z_scores @ z_scores + np.log(precision).sum()) / 2

        axis_gradient = gradient @ self._basis
        precision_gradient = (1 - axis_gradient * (coordinates + center)) / (2 * precision)
        ratio_gradient = self._level_precision @ precision_gradient
        ratio_gradient -= self._level_gradient @ (axis_gradient / precision)
        squares = np.bincount(problem.level, problem.compute_deviations(effects) ** 2, len(sd))
        sd_gradient = self._node_counts - squares / sd**2 + z_scores / LOG_SD_PRIOR
        sd_gradient -= 2 * precision_ratio * ratio_gradient
        return loss, np.append(axis_gradient / np.sqrt(precision), sd_gradient * self._log_sd_scale)

    def _decode_position(self, position: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each axis's coordinate, center and precision, and each level's precision over the mode's."""
        precision_ratio = (self._sd / self.compute_sds(position)) ** 2
        precision = 1 + (precision_ratio - 1) @ self._level_precision
        center = (1 - precision_ratio) @ self._level_gradient / precision
        return center + position[: self.problem.size] / np.sqrt(precision), center, precision, precision_ratio

    def _compute_whitening_basis(self, deviations: sparse.csr_array) -> Floats:
        problem = self.problem
        gradient = problem.likelihood(problem.compute_predictors(self._mode))[1]
        scores = sparse.hstack([sparse.diags_array(row) for row in gradient]) @ problem.design
        prior_precision = deviations.T @ deviations + sparse.diags_array(problem.prior_precision)
        cholesky_factor = linalg.cholesky((scores.T @ scores + prior_precision).toarray(), overwrite_a=True)
        return np.asarray(linalg.inv(cholesky_factor, overwrite_a=True))


def run_nuts(posterior: Posterior, transform: Transform, draws: int) -> tuple[Floats, dict[str, float]]:
    """Return the transformed draws and the diagnostics. Each chain warms up for `draws // 2` iterations."""
    kernel = infer.NUTS(
        potential_fn=_wrap_energy(posterior),
        step_size=0.25,
        adapt_mass_matrix=False,
        # A longer run also takes smaller steps, so that more iterations also reduce divergences.
        target_accept_prob=max(0.8, 1 - 30 / draws),
    )
    chains = infer.MCMC(
        kernel,
        num_warmup=draws // 2,
        num_samples=draws,
        num_chains=CHAINS,
        chain_method=lambda chain: partial(jax.lax.map, chain),  # sequential, but compiled only once
        progress_bar=False,
    )
    starts = np.random.default_rng(0).uniform(-2, 2, (CHAINS, posterior.size)).astype(np.float32)
    chains.run(jax.random.key(0), init_params=starts)
    positions = np.asarray(chains.get_samples(group_by_chain=True), float)
    samples = np.apply_along_axis(transform, -1, positions)
    monitored = np.dstack([samples, positions[:, :, posterior.problem.size :]])
    with np.errstate(all="ignore"):
        r_hat = float(diagnostics.split_gelman_rubin(monitored).max())
        effective_draws = float(abs(diagnostics.effective_sample_size(monitored)).min())
    divergent = float(np.mean(chains.get_extra_fields()["diverging"]))
    results = {"r_hat": r_hat, "effective_draws": effective_draws, "divergent_share": divergent}
    if not (r_hat <= MAX_R_HAT and effective_draws >= MIN_EFFECTIVE_DRAWS and divergent <= MAX_DIVERGENT):
        raise ConvergenceError(
            f"NUTS did not converge: R-hat is {r_hat:.3f} (at most {MAX_R_HAT} passes), there are "
            f"{effective_draws:.0f} effective draws (at least {MIN_EFFECTIVE_DRAWS}), and "
            f"{divergent:.1%} of draws diverged (at most {MAX_DIVERGENT:.0%}). "
            f"Try iterations={4 * draws}, or method='map'.",
            results,
        )
    return np.concatenate(samples), results


def run_vi(posterior: Posterior, transform: Transform, steps: int) -> tuple[Floats, dict[str, float]]:
    """Return transformed draws from the mean-field normal approximation, and the diagnostics."""
    energy, size = _wrap_energy(posterior), posterior.size

    def define_model() -> None:
        flat_prior = distributions.ImproperUniform(distributions.constraints.real, (), (size,))
        numpyro.factor("posterior", -energy(numpyro.sample("position", flat_prior)))

    start = infer.init_to_value(values={"position": np.zeros(size, np.float32)})
    guide = infer.autoguide.AutoDiagonalNormal(define_model, init_loc_fn=start, init_scale=0.5)
    optimizer = numpyro.optim.ClippedAdam(lambda step: 0.1 * 0.02 ** (step / steps), clip_norm=MAX_GRADIENT)
    svi = infer.SVI(define_model, guide, optimizer, infer.Trace_ELBO(num_particles=2))
    normal = guide.get_posterior(svi.run(jax.random.key(0), steps, progress_bar=False).params)
    center, scale = np.asarray(normal.mean, float), np.asarray(normal.variance, float) ** 0.5

    # Antithetic draws cancel most of the noise in a mean.
    noise = np.random.default_rng(0).standard_normal((VI_DRAWS // 2, size))
    noise = np.vstack([noise, -noise])
    positions = center + scale * noise
    slopes = np.array([posterior.compute_energy(position)[1] for position in positions]) * scale
    slopes = slopes.clip(-MAX_GRADIENT, MAX_GRADIENT)  # as in the optimizer, so that no tail draw dominates
    results = {
        "mean_slope": float(abs(slopes.mean(axis=0)).max()),
        "scale_slope": float(abs((slopes * noise).mean(axis=0) / noise.var(axis=0) - 1).max()),
    }
    if not all(slope <= MAX_SLOPE for slope in results.values()):
        raise ConvergenceError(
            f"Variational inference did not converge: the ELBO still has a slope of "
            f"{results['mean_slope']:.2f} in a mean and {results['scale_slope']:.2f} in a scale (at most "
            f"{MAX_SLOPE} passes). Try iterations={4 * steps}, or method='map'.",
            results,
        )
    return np.apply_along_axis(transform, -1, positions), results


def _wrap_energy(posterior: Posterior) -> Callable[[Any], Any]:
    """Wrap `compute_energy` for JAX. It is relative to the origin, so float32 is precise enough."""
    origin_energy = posterior.compute_energy(np.zeros(posterior.size))[0]

    def evaluate_on_host(position: Any) -> Any:
        with np.errstate(all="ignore"):  # the first steps overshoot, and are rejected
            energy, gradient = posterior.compute_energy(np.asarray(position, float))
            return np.append(gradient, energy - origin_energy).astype(np.float32)

    def evaluate_with_gradient(position: Any) -> tuple[Any, Any]:
        shape = jax.ShapeDtypeStruct((posterior.size + 1,), np.float32)  # type: ignore[no-untyped-call]
        result = jax.pure_callback(evaluate_on_host, shape, position, vmap_method="sequential")
        return result[-1].astype(position.dtype), result[:-1].astype(position.dtype)

    energy = jax.custom_vjp(lambda position: evaluate_with_gradient(position)[0])
    energy.defvjp(evaluate_with_gradient, lambda gradient, weight: (weight * gradient,))
    return energy


@dataclass
class BayesianFitter:
    """A callable with the signature of `fit_lifetimes`, which keeps the `diagnostics` of its last run."""

    method: str
    iterations: int | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = self.iterations
        if count is not None and not (isinstance(count, int) and MIN_ITERATIONS <= count <= MAX_ITERATIONS):
            bounds = f"[{MIN_ITERATIONS}, {MAX_ITERATIONS}]"
            raise InputError(f"iterations must be an integer in {bounds}, got {count!r:.80}.")

    def __call__(self, episodes: Episodes, hierarchy: Hierarchy, terms: dict[str, Term]) -> LifetimeFit:
        all_terms = terms | {"subject": Term(hierarchy.build_tree(SUBJECT_LOOKUPS))}
        effect_count = sum(len(level.keys) for term in all_terms.values() for level in term.tree.levels)
        self._validate_size(len(episodes), effect_count)
        likelihood = EpisodeLikelihood(episodes.lower, episodes.upper, episodes.entry_age)
        posterior = Posterior(all_terms, likelihood, len(episodes))
        run_sampler = run_nuts if self.method == "nuts" else run_vi
        iterations = self.iterations or DEFAULT_ITERATIONS[self.method]
        draws, self.diagnostics = run_sampler(posterior, _build_transform(posterior, hierarchy), iterations)
        log_tau, log_kappa = np.hsplit(draws, 2)
        return replace(
            fit_lifetimes(episodes, hierarchy, terms),
            log_tau=log_tau.mean(axis=0),
            log_tau_sd=log_tau.std(axis=0),
            log_kappa=log_kappa.mean(axis=0),
            log_kappa_sd=log_kappa.std(axis=0),
            log_half_life_sd=(log_tau + LOG_LN2 / np.exp(log_kappa)).std(axis=0),
        )

    def _validate_size(self, episode_count: int, effect_count: int) -> None:
        def is_supported(method: str) -> bool:
            return episode_count <= MAX_EPISODES[method] and effect_count <= MAX_EFFECTS[method]

        if not episode_count:
            raise InputError(f"method={self.method!r} requires a concept observed at two different times.")
        if not is_supported(self.method):
            raise InputError(
                f"method={self.method!r} supports up to {MAX_EPISODES[self.method]:,} episodes and "
                f"{MAX_EFFECTS[self.method]:,} effects (about four per subject), got {episode_count:,} and "
                f"{effect_count:,}. Use method={'vi' if is_supported('vi') else 'map'!r}, or fewer subjects."
            )


def _build_transform(posterior: Posterior, hierarchy: Hierarchy) -> Transform:
    """Return the map from a position to all log tau, then all log kappa, for a new subject's mean context."""
    problem, indices, cases = posterior.problem, hierarchy.indices, np.arange(len(hierarchy.cases))
    concept_counts = hierarchy.sum_by_predicate(hierarchy.concept_weights)
    weights = hierarchy.concept_weights / concept_counts[indices]
    averaging = sparse.csr_array((weights, (indices, cases)), (len(hierarchy.ids), len(cases)))
    means = averaging @ problem.design[cases]

    def transform_position(position: Floats) -> Floats:
        effects = posterior.compute_effects(position)
        effects[problem.nodes["subject"][-1]] = 0
        log_tau, log_kappa = (effects[problem.nodes[name][PREDICATE_DEPTH]] for name in ("tau", "kappa"))
        log_tau = np.where(concept_counts > 0, means @ effects, log_tau)
        return np.append(log_tau, np.clip(log_kappa, -MAX_LOG_SHAPE, MAX_LOG_SHAPE))

    return transform_position
