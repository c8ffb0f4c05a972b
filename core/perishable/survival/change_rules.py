"""Inference of what counts as a change, and of how large changes are.

Ambiguous cases are changes, because a missed one passes a stale fact.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from perishable.embedders import Embedder, embed_normalized
from perishable.facts.arrays import Bools, Floats, Ints, mark_run_starts
from perishable.facts.table import FactTable
from perishable.facts.timeline import ChangeRules, Timeline
from perishable.facts.timestamps import DAY
from perishable.facts.values import to_words
from perishable.survival.covariates import Runs
from perishable.survival.sampling import PredicateCounts
from perishable.survival.tabulation import LAGS

MIN_LIST_SUBJECTS = 3
MIN_LIST_FRACTION = 0.15
MAX_HANDOVER_OBSERVATIONS = 3
MIN_STEPS = 20
MIN_REVERSAL_FRACTION = 0.4  # a series with fewer sign reversals follows a trend

# A rank or a price can fluctuate like a measurement, but every step of it is a change.
_EXACT_NAME = re.compile(
    r"\b(id|number|no|code|zip|phone|room|floor|seat|gate|port|year|date|version|rank|ranking|position"
    r"|price|cost|fee|fare|rent|salary|wage|balance|amount|total|quantity|stock|usd|eur|gbp"
    r"|(?<!heart )(?<!pulse )(?<!respiratory )rate|interest|yield|apr|tax|discount|budget"
    r"|dose|dosage|dosing|mg(?! d?l)|limit|target|threshold|setting|setpoint|quota)s?\b"
)
# Measurements that are known to be noisy, even if the history is too short to show it.
_MEASUREMENT_NAME = re.compile(
    r"\b(blood pressure|bp|systolic|diastolic|heart rate|pulse|respiratory rate|glucose|cholesterol"
    r"|body (weight|temperature))\b"
)
# A state is single-valued, even if it changes several times per timestamp.
_STATE_NAME = re.compile(r"\b(status|state|stage|phase|step|priority)$")

MIN_FREE_TEXT_WORDS = 5
MAX_EMBEDDED_CHANGES = 1000
MAX_EMBEDDED_PER_PREDICATE = 20
MAX_OU_ROWS = 1000


def infer_change_rules(facts: FactTable, counts: PredicateCounts) -> ChangeRules:
    """Return the tolerances and multi-valued predicates of `facts`, which are sorted by concept and time."""
    names = dict(zip(counts.id.tolist(), map(to_words, counts.name.tolist()), strict=True))
    concepts, tolerances = facts.get_ids("concept"), {}
    for predicate, rows, numbers in iterate_numeric_series(facts):
        if _EXACT_NAME.search(names[predicate]):
            continue
        is_measurement = bool(_MEASUREMENT_NAME.search(names[predicate]))
        if tolerance := _estimate_tolerance(numbers, concepts[rows], is_measurement):
            tolerances[predicate] = tolerance
    multi_valued = (key for key in _find_multi_valued(facts) if key and not _STATE_NAME.search(names[key]))
    return ChangeRules(tolerances, frozenset(multi_valued))


def iterate_numeric_series(facts: FactTable) -> Iterator[tuple[int, Ints, Floats]]:
    """Yield `(predicate, rows, numbers)` for each predicate with more than `MIN_STEPS` numeric values."""
    numbers = facts.get_numbers("number")
    rows = np.flatnonzero(~np.isnan(numbers))
    for predicate, indices in pd.Series(rows).groupby(facts.get_ids("predicate")[rows]).indices.items():
        if len(indices) > MIN_STEPS:
            yield int(predicate), rows[indices], numbers[rows[indices]]  # type: ignore[call-overload]


def _find_multi_valued(facts: FactTable) -> list[int]:
    """Return the predicates whose observations often list several values that hold concurrently."""
    concepts, values, predicates = map(facts.get_ids, ("concept", "value", "predicate"))
    starts_observation = mark_run_starts(concepts) | mark_run_starts(facts.get_numbers("time"))
    # Two numbers with one timestamp are more often two measurements than a list.
    is_label = (values != 0) & np.isnan(facts.get_numbers("number"))
    extends_list = ~starts_observation & mark_run_starts(values) & is_label & np.roll(is_label, 1)
    if not extends_list.any():
        return []
    starts = starts_observation.nonzero()[0]
    is_list = np.logical_or.reduceat(extends_list, starts)
    list_fraction = pd.Series(is_list).groupby(predicates[starts]).mean()
    subject_counts = pd.Series(concepts[starts[is_list]]).groupby(predicates[starts[is_list]]).nunique()
    is_candidate = (list_fraction >= MIN_LIST_FRACTION) & (subject_counts >= MIN_LIST_SUBJECTS)
    is_selected = np.isin(predicates, is_candidate.index[is_candidate])
    if not is_selected.any():
        return []
    votes = _score_observations(facts.take(is_selected), is_list[is_selected[starts]])
    totals = pd.Series(votes).groupby(predicates[starts[is_selected[starts]]]).sum()
    return totals.index[totals >= 0].tolist()


def _score_observations(facts: FactTable, is_list: Bools) -> Ints:
    """Return a vote per observation: 1 for concurrent values, -1 for successive values, 0 if neither.

    Coarse timestamps also give successive values one timestamp. Such an observation either retains no
    value of the previous one, or is a handover: a short overlap of an ending and a starting episode.
    """
    runs = Runs(timeline := Timeline(facts, ChangeRules()))
    observation = pd.Series(runs.observation[runs.version_order])
    episodes = observation.groupby(runs.starts_run.cumsum())
    rows = pd.DataFrame({"start": episodes.transform("min"), "end": episodes.transform("max")})
    lowest, highest = rows.groupby(observation).min(), rows.groupby(observation).max()
    precedes, outlasts = rows.start < observation.map(highest.start), rows.end > observation.map(lowest.end)
    roles = pd.DataFrame({"outgoing": precedes, "incoming": outlasts, "spanning": precedes & outlasts})
    counts = roles[runs.is_occurrence].groupby(observation).sum()
    overlap, span = lowest.end - highest.start + 1, highest.end - lowest.start + 1
    is_handover = overlap <= np.minimum(MAX_HANDOVER_OBSERVATIONS, span / 2)
    is_handover &= (counts.outgoing <= 1) & (counts.incoming <= 1) & (counts.spanning == 0)
    retains_value = (lowest.start < lowest.index) | timeline.starts_group[timeline.starts_observation]
    return np.where(retains_value, np.where(is_handover, -counts.incoming, is_list), -1)


def _estimate_tolerance(numbers: Floats, concepts: Ints, is_measurement: bool) -> float:
    """Return the 99th percentile of the difference between two readings of one value; 0 if not noisy."""
    is_same_concept = concepts[1:] == concepts[:-1]
    steps, step_concepts = np.diff(numbers)[is_same_concept], concepts[1:][is_same_concept]
    is_nonzero = steps != 0
    if len(steps) < MIN_STEPS or is_nonzero.mean() < 0.5 or _has_exact_format(numbers):
        return 0.0
    step_sd, max_tolerance = 1.4826 * np.median(np.abs(steps)), 0.2 * np.median(np.abs(numbers))
    reversals = (np.diff(np.sign(steps[is_nonzero])) != 0)[np.diff(step_concepts[is_nonzero]) == 0]
    if step_sd > max_tolerance or reversals.sum() <= MIN_REVERSAL_FRACTION * len(reversals):
        return 0.0
    if not is_measurement and not (_is_white_noise(reversals) and _is_gaussian(numbers, concepts, step_sd)):
        return 0.0
    # Coarsely rounded readings quantize the median step, so refine it with a trimmed mean.
    step_sd = np.sqrt(np.mean(steps[np.abs(steps) <= 3 * step_sd] ** 2))
    return float(f"{min(2.58 * step_sd, max_tolerance):.3g}")


def _is_white_noise(reversals: Bools) -> bool:
    """Test the reversal rate: 2/3 for noise, 1/2 for a random walk, 0 for a counter, 1 for a toggle."""
    count = len(reversals)
    return count >= MIN_STEPS and max(0.57, 0.5 + count**-0.5) <= float(reversals.mean()) <= 0.85


def _is_gaussian(numbers: Floats, concepts: Ints, step_sd: float) -> bool:
    """Test the kurtosis: 3 for noise, 1.8 for labels drawn uniformly from a range."""

    def is_peaked(deviations: Floats) -> bool:
        return bool(np.mean(deviations**4) >= 2.3 * np.mean(deviations**2) ** 2)

    residuals = numbers - pd.Series(numbers).groupby(concepts).transform("mean").to_numpy()
    return is_peaked(residuals) and (step_sd <= float(numbers.std()) or is_peaked(numbers - numbers.mean()))


def _has_exact_format(numbers: Floats) -> bool:
    """Return whether `numbers` are formatted like ranks, counts, years, long ids or amounts of money."""

    def is_integral(scale: int) -> bool:
        return bool(np.allclose(numbers * scale, np.round(numbers * scale), rtol=0, atol=1e-6))

    if not is_integral(1):
        return is_integral(100) and not is_integral(10)
    low, high = numbers.min(), numbers.max()
    shares_last_digit = np.bincount((numbers % 10).astype(int)).max() > 0.6 * len(numbers)
    return bool(low <= 1 or low >= 10_000 or (low >= 1800 and high <= 2200) or shares_last_digit)


def find_change_rows(timeline: Timeline) -> Ints:
    """Return the first row of each observation whose value differs from the concept's previous row."""
    has_predecessor = timeline.starts_observation & ~timeline.starts_group
    return np.flatnonzero(has_predecessor & mark_run_starts(timeline.canonical_value))


def compute_change_sizes(timeline: Timeline, ids: Ints, embedder: Embedder | None) -> Floats:
    """Return each predicate's mean distance between successive values, in [0, 1].

    Labels are 1 apart. Numbers are scaled by four standard deviations of the predicate's values.
    Free text is compared by cosine distance if there is an `embedder`.
    """
    rows = find_change_rows(timeline)
    predicates, numbers = timeline.get_ids("predicate"), timeline.get_numbers("number")
    sizes = pd.Series(1.0, predicates[rows])
    if not np.isnan(numbers).all():
        sd = pd.Series(numbers).groupby(predicates).std().reindex(sizes.index).to_numpy()
        sizes[:] = np.fmin(np.abs(numbers[rows] - numbers[rows - 1]) / np.maximum(4 * sd, 1e-300), 1)
    means = sizes.groupby(level=0).mean()
    if embedder is not None and len(rows):
        means.update(_compute_text_distances(timeline, rows, embedder))
    return np.asarray(means.reindex(ids, fill_value=1.0), float)


def _compute_text_distances(timeline: Timeline, rows: Ints, embedder: Embedder) -> pd.Series[float]:
    facts, new, old = timeline.facts, timeline.order[rows], timeline.order[rows - 1]
    text = np.where(facts.get_ids("value") != 0, facts.get_scalars("value"), facts.get_scalars("text"))
    changes = pd.DataFrame({"predicate": facts.get_ids("predicate")[new], "new": text[new], "old": text[old]})
    changes = changes.groupby("predicate").head(MAX_EMBEDDED_PER_PREDICATE).astype({"new": str, "old": str})
    word_counts = changes.new.str.count(r"\S+").groupby(changes.predicate).transform("median")
    changes = changes[word_counts >= MIN_FREE_TEXT_WORDS].head(MAX_EMBEDDED_CHANGES)
    if changes.empty:
        return pd.Series(dtype=float)
    new_vectors, old_vectors = np.split(embed_normalized(embedder, [*changes.new, *changes.old]), 2)
    distances = np.clip(1 - (new_vectors * old_vectors).sum(axis=1), 0, 1).astype(float)
    return pd.Series(distances, changes.predicate).groupby(level=0).mean()


def estimate_ou_betas(facts: FactTable, ids: Ints) -> Floats:
    """Return twice the mean-reversion rate k per day of each numeric predicate, and NaN for the others.

    The difference of readings t apart has variance 2 s^2 (1 - exp(-k t)), whatever the concept's mean.
    """
    betas = np.full(len(ids), np.nan)
    for predicate, rows, numbers in iterate_numeric_series(facts):
        concepts, times = facts.get_ids("concept")[rows], facts.get_numbers("time")[rows]
        starts = np.arange(0, len(rows), 1 + len(rows) // MAX_OU_ROWS)
        early, late = np.hstack([starts[starts + lag < len(rows)] + np.array([[0], [lag]]) for lag in LAGS])
        is_pair = (concepts[early] == concepts[late]) & (times[late] > times[early])
        days = (times[late] - times[early])[is_pair] / DAY
        squares = (numbers[late] - numbers[early])[is_pair] ** 2
        if len(days) >= MIN_STEPS and np.mean(squares > 0) > 0.5:
            rates = np.geomspace(0.01 / days.max(), 5 / np.quantile(days, 0.05), 80)
            variances = -np.expm1(-np.outer(rates, days))
            losses = np.log((squares / variances).mean(axis=1)) + np.log(variances).mean(axis=1)
            betas[ids.searchsorted(predicate)] = 2 * rates[losses.argmin()]
    return betas
