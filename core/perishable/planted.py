"""Synthetic histories with known shelf lives, for examples and for validating a fit."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from perishable.facts.arrays import Floats
from perishable.facts.timestamps import DAY


class Kind(NamedTuple):
    """Durations are Weibull(`tau_days`, `kappa`); observations are Poisson at the rate `looks_per_day`."""

    tau_days: float
    kappa: float
    looks_per_day: float


class Planted(NamedTuple):
    """A `history`, the true parameters of each predicate, and the `end` time of the simulation."""

    history: pd.DataFrame
    truth: pd.DataFrame
    end: pd.Timestamp


KINDS = {
    "lasting": Kind(3000, 0.7, 0.01),
    "seasonal": Kind(200, 1.3, 0.04),
    "fleeting": Kind(15, 1.0, 0.25),
}
CONTEXTS = {"busy": 0.5, "usual": 1.0, "quiet": 2.0}


def planted_history(
    kinds: Mapping[str, Kind] = KINDS,
    *,
    predicates: int = 3,
    subjects: int = 30,
    contexts: Mapping[str, float] = CONTEXTS,
    subject_sd: float = 0.2,
    predicate_sd: float = 0.0,
    days: float = 1000,
    log: bool = False,
    seed: int = 0,
) -> Planted:
    """Simulate a history that starts on 2020-01-01 and in which no value recurs.

    Args:
        kinds: The duration distribution and observation rate of each kind of predicate.
        predicates: The number of predicates per kind.
        subjects: The total number of subjects, assigned to the contexts round-robin.
        contexts: The factor on tau in each context. If empty, the history has no `context` column.
        subject_sd: The standard deviation of log tau among subjects.
        predicate_sd: The standard deviation of log tau among the predicates of a kind.
        days: The length of the history.
        log: Record every change at its time, instead of random observations.
        seed: The seed of the random generator.

    Returns:
        `(history, truth, end)`. `truth` has each predicate's `kind`, `tau_days`, `kappa` and
        `half_life_days`. For a log, pass `end` as `complete_until`.
    """
    rng = np.random.default_rng(seed)
    context_names = list(itertools.islice(itertools.cycle(contexts or {"": 1.0}), subjects))
    context_factors = np.array([contexts.get(name, 1.0) for name in context_names])
    factors = context_factors * rng.lognormal(0, subject_sd, subjects)
    mean_factor = np.exp(np.log(context_factors).mean())
    truth, times, values = {}, [], []
    for (name, kind), number in itertools.product(kinds.items(), range(1, predicates + 1)):
        tau = kind.tau_days * rng.lognormal(0, predicate_sd)
        truth[f"{name} {number}"] = (name, tau * mean_factor, kind.kappa)
        for factor in factors:
            changes = _simulate_changes(rng, tau * factor, kind.kappa, days)
            observations = np.sort(rng.uniform(0, days, rng.poisson(kind.looks_per_day * days)))
            times.append(np.append(0, changes if log else observations))
            values.append(changes.searchsorted(times[-1], "right"))

    concept = np.arange(len(times)).repeat(list(map(len, times)))
    distinct, value = np.unique(concept * 2**32 + np.concatenate(values), return_inverse=True)
    start = pd.Timestamp("2020-01-01", tz="UTC")
    columns = {
        "subject": np.array([f"subject {n + 1}" for n in range(subjects)], object)[concept % subjects],
        "predicate": np.array(list(truth), object)[concept // subjects],
        "value": np.array([f"value {n + 1}" for n in range(len(distinct))], object)[value],
        "time": start + pd.to_timedelta(np.round(np.concatenate(times) * DAY).astype(np.int64), unit="s"),
    }
    if contexts:
        columns["context"] = np.array(context_names, object)[concept % subjects]
    table = pd.DataFrame(truth.values(), list(truth), ["kind", "tau_days", "kappa"]).rename_axis("predicate")
    table["half_life_days"] = table.tau_days * np.log(2) ** (1 / table.kappa)
    return Planted(pd.DataFrame(columns), table, start + pd.Timedelta(days=days))


def _simulate_changes(rng: np.random.Generator, tau: float, kappa: float, days: float) -> Floats:
    changes = np.zeros(1)
    while changes[-1] < days:
        changes = np.append(changes, changes[-1] + (tau * rng.weibull(kappa, int(days / tau) + 8)).cumsum())
    return changes[1 : changes.searchsorted(days)]
