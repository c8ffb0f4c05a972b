"""Fitting of shelf lives, alpha and beta to a smooth NDCG (ApproxNDCG), regularized towards the MAP fit.

    log score = alpha * log(relevance) + beta * (log(reliability) - hazard * exp(shift))

A hit's shift is its kind's plus its predicate's. Shifts are non-negative, so no validity rises and the
guard passes no fact that it failed before. If the labels depend less on age than survival does, beta falls.
"""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from scipy import optimize

from perishable.evidence.assessor import Assessor
from perishable.evidence.refresh import compute_hazard
from perishable.facts.arrays import Floats, Ints, find_key_indices
from perishable.facts.columnar import ColumnTable
from perishable.facts.rows import MappingRows
from perishable.inference.queries import Query, compute_mean_ndcg
from perishable.retrieval.scoring import Scoring
from perishable.retrieval.versions import VersionSelector
from perishable.survival import ShelfLifeModel
from perishable.survival.methods import Inference

MIN_QUERIES = 20
MAX_SHIFT = 3.0  # of the log hazard, for a kind and again for a predicate
SHIFT_SD = (1.5, 0.5)  # of a kind, and of a predicate within it
PRIOR_EXPONENTS = (10.0, 0.5)  # by default, relevance determines the order
LOG_EXPONENT_SD = 1.5
MIN_SCORE = 1e-300


@dataclass(frozen=True)
class RankedHits(ColumnTable):
    """The hits that a retriever ranks after it has selected each concept's version.

    Attributes:
        log_initial_validity: The log of the validity at age 0.
        hazard, max_hazard: The cumulative hazard under the MAP fit, and at the largest shift.
    """

    predicate_index: Ints
    log_relevance: Floats
    log_initial_validity: Floats
    hazard: Floats
    max_hazard: Floats
    gain: Floats


def fit_ranking(
    assessor: Assessor, model: ShelfLifeModel, queries: list[Query]
) -> tuple[ShelfLifeModel, Inference]:
    """Return the MAP `model` tuned to `queries`, under the settings and history of `assessor`."""
    baseline = _copy_assessor(assessor, model, Inference())
    max_shifts = np.full(len(model.rates), 2 * MAX_SHIFT)
    shortest = _copy_assessor(assessor, _shift_hazards(model, max_shifts), Inference())
    loss = SmoothLoss([_select_hits(baseline, shortest, query) for query in queries], model.profiles.kind)
    # The loss is flat where the MAP fit has almost no decay, so also start from a point with decay.
    decaying = np.append(np.log([PRIOR_EXPONENTS[0]] * 2), np.full(len(loss.start) - 2, MAX_SHIFT / 2))
    minimize = partial(optimize.minimize, value_and_grad(loss.evaluate_loss), jac=True, bounds=loss.bounds)
    best = min(minimize(loss.start), minimize(decaying), key=lambda result: float(result.fun))
    exponents, shifts = loss.unpack_parameters(best.x)
    # Only the ratio of the exponents affects the order. Their scale is the temperature of the smooth ranks.
    model = _shift_hazards(model, shifts)
    inference = Inference("ranking", {}, *(exponents / exponents.sum()).tolist())
    diagnostics = {
        "queries": len(queries),
        "ndcg_before": compute_mean_ndcg(baseline, queries),
        "ndcg_after": compute_mean_ndcg(_copy_assessor(assessor, model, inference), queries),
    }
    return model, replace(inference, diagnostics=diagnostics)


class SmoothLoss:
    """The penalty minus the summed NDCG, where a hit's rank is 1 plus a sigmoid for every other hit.

    The parameters are log alpha, log beta, the shift of each kind, and the shift of each predicate.
    """

    def __init__(self, queries: list[RankedHits], kinds: Ints) -> None:
        self.hits, self.kinds = RankedHits.join(queries), kinds
        # A row for each relevant hit, with the other hits of its query, padded to equal length.
        sizes = np.array([len(hits) for hits in queries])
        self.relevant = np.flatnonzero(self.hits.gain)[:, None]
        stops = sizes.cumsum().repeat(sizes)[self.relevant]
        others = stops - sizes.repeat(sizes)[self.relevant] + np.arange(sizes.max())
        self.is_other = (others < stops) & (others != self.relevant)
        self.others = others * self.is_other
        counts = (2, int(kinds.max()) + 1, len(kinds))
        self.start = np.append(np.log(PRIOR_EXPONENTS), np.zeros(sum(counts[1:])))
        self.sd = np.repeat([LOG_EXPONENT_SD, *SHIFT_SD], counts)
        self.bounds = [(-10.0, 10.0)] * 2 + [(0.0, MAX_SHIFT)] * sum(counts[1:])

    def unpack_parameters(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return `(alpha, beta)` and each predicate's total shift."""
        return anp.exp(parameters[:2]), parameters[2 + self.kinds] + parameters[-len(self.kinds) :]

    def evaluate_loss(self, parameters: Floats) -> Any:
        hits, (exponents, shifts) = self.hits, self.unpack_parameters(parameters)
        hazard = anp.minimum(hits.hazard * anp.exp(shifts[hits.predicate_index]), hits.max_hazard)
        scores = exponents[0] * hits.log_relevance + exponents[1] * (hits.log_initial_validity - hazard)
        inversions = (1 + anp.tanh((scores[self.others] - scores[self.relevant]) / 2)) / 2  # the sigmoid
        ranks = 1 + anp.sum(inversions * self.is_other, axis=1, keepdims=True)
        penalty = anp.sum(((parameters - self.start) / self.sd) ** 2) / 2
        return penalty - anp.sum(hits.gain[self.relevant] / anp.log2(1 + ranks))


def _select_hits(baseline: Assessor, shortest: Assessor, query: Query) -> RankedHits:
    hits, query_time = query.hits, query.time
    facts = baseline.schema.parse(MappingRows(hits.metadata, range(len(hits)), "hit"))
    assessment = baseline.assess_table(facts, query_time.at, query_time.now)
    states = assessment.state, shortest.assess_table(facts, query_time.at, query_time.now).state
    candidates = baseline.to_candidates(assessment, hits.metadata, query_time.now, hits.get_text)
    relevance = Scoring(1).normalize_relevance(hits.relevance).tolist()
    versions = VersionSelector(candidates, relevance).select_versions()
    rows = np.array([version.row for version in versions], np.int64)
    predicate_ids = baseline.get_fitted_model().profiles.id
    indices, is_fitted = find_key_indices(predicate_ids, facts.get_ids("predicate")[rows])
    hazard, max_hazard = (compute_hazard(state, state.confirmed, state.at)[rows] for state in states)
    return RankedHits(
        predicate_index=indices * is_fitted,
        log_relevance=np.log(np.maximum([version.relevance for version in versions], MIN_SCORE)),
        log_initial_validity=np.log(np.maximum(assessment.validity[rows], MIN_SCORE)) + hazard,
        hazard=hazard,
        max_hazard=np.where(is_fitted, max_hazard, hazard),
        gain=query.gains[rows],
    )


def _shift_hazards(model: ShelfLifeModel, shifts: Floats) -> ShelfLifeModel:
    """Return `model` with each predicate's hazard multiplied by exp(shift), in forecasts and summary."""
    weights = model.rates.weights.copy()
    weights[:, 0, -1] += shifts
    log_tau = model.profiles.log_tau - shifts / np.exp(model.profiles.log_kappa)
    rates, profiles = replace(model.rates, weights=weights), replace(model.profiles, log_tau=log_tau)
    return replace(model, rates=rates, profiles=profiles)


def _copy_assessor(assessor: Assessor, model: ShelfLifeModel, inference: Inference) -> Assessor:
    assessor = copy.copy(assessor)
    assessor.set_model(model)
    assessor.inference = inference
    return assessor
