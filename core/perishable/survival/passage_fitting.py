"""Fits the corpus, directory, document and passage effects of `PassageModel` with the hierarchical solver."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from perishable.facts.arrays import Bools, Floats, Ints
from perishable.facts.timestamps import DAY
from perishable.facts.values import combine_ids, hash_name
from perishable.survival import passages
from perishable.survival.passage_episodes import PassageEpisode, PassageTracker
from perishable.survival.passages import PRIOR, YEAR_DAYS, Effect, EffectKey, PassageModel
from perishable.survival.solver import Term, Tree, solve

YEAR = YEAR_DAYS * DAY
_MAX_LANDMARKS, _MAX_CASES, _MAX_LOOKBACK = 20, 400_000, 5 * YEAR
_RECENCY_YEARS = 3.0  # a case's weight falls by a factor of e in this time, since editing activity drifts
_AGE_SLOPE, _AGE_SLOPE_SD = -0.1, 0.1


class Cases(NamedTuple):
    """Questions with known answers: how long after `landmark` did the `episode` (an index) last?"""

    episode: Ints
    landmark: Floats
    years: Floats
    is_changed: Bools
    log_length: Floats


def build_cases(episodes: Sequence[PassageEpisode], landmarks: Floats, end: float, follow_up: float) -> Cases:
    """Return a case for each episode that was live at each landmark, censored at `end` or `follow_up`."""
    starts, ends, is_changed = np.array([(item.start, item.end, item.is_changed) for item in episodes]).T
    landmark_indices, indices = np.nonzero((starts <= landmarks[:, None]) & (landmarks[:, None] < ends))
    times, ends = landmarks[landmark_indices], ends[indices]
    limits = np.minimum(times + follow_up, end)
    years = (np.minimum(ends, limits) - times) / YEAR
    log_lengths = np.array([passages.compute_log_length(episode.text) for episode in episodes])
    return Cases(indices, times, years, (is_changed[indices] > 0) & (ends <= limits), log_lengths[indices])


def fit_passage_model(
    tracker: PassageTracker, complete_until: float | None, prior: Effect = PRIOR
) -> PassageModel:
    """Return the posterior model for the episodes in `tracker`, or `prior` if they show no exposure.

    Without `complete_until`, a document with one revision is left out: an index that keeps only the latest
    revision would otherwise suggest that nothing ever changes.
    """
    revisions = tracker.revisions
    unfitted = PassageModel({} if prior == PRIOR else {(0, 0): prior}, tracker.renames)
    tracked = {document for document, history in revisions.items() if complete_until or len(history) > 1}
    tracked.update(tracker.renames.values())
    episodes = [episode for episode in tracker.episodes if tracker.get_document(episode) in tracked]
    end = complete_until or max((history[-1].time for history in revisions.values()), default=0)
    if not episodes or (span := min(end - episodes[0].start, _MAX_LOOKBACK)) < DAY:
        return unfitted
    live_count = sum(episode.end == math.inf for episode in episodes)
    landmark_count = min(max(_MAX_CASES // (live_count + 1), 4), _MAX_LANDMARKS)
    cases = build_cases(episodes, np.linspace(end - span, end, landmark_count, endpoint=False), end, YEAR)
    if not len(cases.episode):
        return unfitted
    # One revision changes several passages, and each change ends several cases, yet it is one event.
    changed = [episodes[index] for index in cases.episode[cases.is_changed].tolist()]
    event_count = len({(episode.document, episode.end) for episode in changed})
    weights = np.exp((cases.landmark - end) / YEAR / _RECENCY_YEARS)
    weights *= (event_count + 1) / (len(changed) + landmark_count)
    directories = {document: passages.hash_directory(revisions[document][-1].source) for document in tracked}
    lineages = ((tracker.get_document(episode), episode.lineage) for episode in episodes)
    keys = np.array([(0, directories[document], document, lineage) for document, lineage in lineages])
    keys[:, 3] = combine_ids(keys[:, 2], keys[:, 3] + 1)
    written = np.array([episode.written for episode in episodes])
    log_ages = _compute_log_age(cases.landmark - written[cases.episode])
    effects, age_slope = _fit_effects(keys, log_ages - log_ages.mean(), cases, weights, prior)

    model: dict[EffectKey, Effect] = {
        (0, key): effects[key] for key in effects.keys() & {0, *directories.values()}
    }
    model |= {(document, 0): effects[document] for document in effects.keys() & tracked}
    age_effects = (age_slope * (_compute_log_age(end - written) - log_ages.mean())).tolist()
    for episode, path, age_effect in zip(episodes, keys.tolist(), age_effects, strict=True):
        if episode.end == math.inf:
            log_hazard, sd = next(effects[key] for key in reversed(path) if key in effects)
            model[episode.document, hash_name(episode.text)] = Effect(log_hazard + age_effect, sd)
    return PassageModel(model, tracker.renames)


def _fit_effects(
    keys: Ints, log_ages: Floats, cases: Cases, weights: Floats, prior: Effect
) -> tuple[dict[int, Effect], float]:
    """Return the effect of each key (a column for each level, a row for each episode), and the age slope."""
    offsets = passages.LENGTH_SLOPE * cases.log_length + passages.PRIOR_SHAPE * np.log(cases.years)
    # A heavy-tailed prior, by empirical Bayes: a corpus that is far from `prior` is not shrunk to it.
    expected_count = weights @ np.exp(offsets + prior.log_hazard)
    log_ratio = math.log((weights @ cases.is_changed + 1) / (expected_count + 1))
    corpus_sd, *level_sds = passages.LEVEL_SDS
    sds = [max(corpus_sd, abs(log_ratio)), *level_sds]
    root = tree = Tree.create_root(len(cases.episode))
    for level_keys, sd in zip(keys[cases.episode].T, sds, strict=True):
        tree = tree.add_level(level_keys, sd)
    terms = {
        "intercept": Term(tree, mean=prior.log_hazard),
        "age": Term(root.add_level(keys[cases.episode, 0], _AGE_SLOPE_SD), column=log_ages, mean=_AGE_SLOPE),
    }

    def compute_likelihood(predictors: Floats) -> tuple[float, Floats, Callable[[], Floats]]:
        """The Weibull likelihood at a fixed shape, which is a Poisson likelihood in the cumulative hazard."""
        hazards, changes = weights * np.exp(predictors), weights * cases.is_changed
        return float((hazards - changes * predictors).sum()), hazards - changes, lambda: hazards

    estimates = solve(terms, compute_likelihood, offsets[None]).terms
    effects = {
        key: Effect(log_hazard, math.sqrt(variance))
        for level, estimate in zip(tree.levels, estimates["intercept"], strict=True)
        for key, log_hazard, variance in zip(
            level.keys.tolist(), estimate.effects.tolist(), estimate.variances, strict=True
        )
    }
    return effects, float(estimates["age"][0].effects[0])


def _compute_log_age(seconds: Floats) -> Floats:
    """Return the covariate for the time since a passage was last edited."""
    return np.log(np.maximum(seconds, 0) / YEAR + 0.1)
