"""Training and backtesting on the revisions of documents."""

import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from perishable.curves import Weibull
from perishable.errors import InputError, PerishableWarning
from perishable.evidence.assessor import Assessor
from perishable.evidence.revisions import assign_revision_concepts, read_revisions
from perishable.facts.arrays import Floats
from perishable.facts.schema import Schema
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY, to_datetime
from perishable.history.files import DOCUMENT_SUFFIXES, DocumentDirectory, split_chunks
from perishable.inference.probes import HORIZON_FRACTIONS, Probes, forecast_baselines
from perishable.survival.passage_episodes import PassageEpisode, PassageTracker
from perishable.survival.passage_fitting import fit_passage_model
from perishable.survival.passages import PRIOR, PassageModel, build_curve, hash_directory
from perishable.text.duplicates import Revision

type Revisions = dict[int, list[Revision]]


def read_directory_history(directory: DocumentDirectory, schema: Schema) -> FactTable:
    """Return the chunks and deletions in `directory` as observations, and warn of what it lacks."""
    facts = parse_directory(directory, schema)
    if directory.skipped:
        message = f"Skipped {len(directory.skipped):,} of the files. {next(iter(directory.skipped.values()))}"
        warnings.warn(message, PerishableWarning, stacklevel=4)
    if directory.complete_until is None:
        message = f"{directory.path} has no git history to learn from, so its passages keep the prior."
        warnings.warn(message, PerishableWarning, stacklevel=4)
    return facts


def parse_directory(directory: DocumentDirectory, schema: Schema) -> FactTable:
    """Return the chunks and deletions in `directory`, each with its path as its source and document key."""
    schema, facts = replace(schema, keys={}), list[dict[str, Any]]()
    texts: dict[str, str] = {}  # revisions repeat most chunks, and so share one copy
    for source, time, content in directory.read_revisions():
        fact = {"source": source, schema.document or "source": source, "time": to_datetime(time)}
        chunks = [fact | {"text": texts.setdefault(text, text)} for text in split_chunks(content)]
        facts += chunks or [fact | {"deleted": True}]
    if not texts:
        reasons = [*directory.skipped.values(), f"It has no {', '.join(DOCUMENT_SUFFIXES)} file with text."]
        raise InputError(f"Found no document to read in {directory.path}. {reasons[0]}")
    return assign_revision_concepts(schema.parse_history(schema.to_rows(facts)), is_complete=True)


def fit_documents(assessor: Assessor, facts: FactTable, prior: Assessor | None = None) -> PassageModel:
    """Return the passage model for the revisions in `facts`, starting from the corpus effect of `prior`."""
    model = _fit_revisions(read_revisions(facts, assessor.schema.document), assessor.complete_until, prior)
    return replace(model, root=assessor.passage_model.root)


def backtest_passages(
    revisions: Revisions, cutoff: float, end: float, *, is_log: bool, prior: Assessor | None = None
) -> tuple[Probes, dict[str, Floats]]:
    """Return probes of the passages that exist at `cutoff`, and each method's forecasts from earlier data."""
    if not is_log:  # an index that keeps only the latest revision would suggest that nothing ever changes
        revisions = {document: history for document, history in revisions.items() if len(history) > 1}
    past = _truncate_revisions(revisions, cutoff)
    model = _fit_revisions(past, cutoff if is_log else None, prior)
    start = min((history[0].time for history in past.values()), default=cutoff)
    _, training = _build_passage_probes(past, (start + cutoff) / 2, cutoff)
    passages, test = _build_passage_probes(revisions, cutoff, end)
    effects = (
        model.get_effect(past[item.document][-1].source, item.document, item.text) for item in passages
    )
    curves = map(build_curve, effects, (passage.text for passage in passages), strict=True)
    forecast = np.fromiter(map(Weibull.survival, curves, (test.end - cutoff) / DAY, strict=True), float)
    by_directory, pooled = forecast_baselines(training, test).values()
    return test, {"perishable": forecast, "one rate per directory": by_directory, "one rate": pooled}


def _fit_revisions(revisions: Revisions, log_end: float | None, prior: Assessor | None) -> PassageModel:
    effect = prior.passage_model.get_effect() if prior else PRIOR
    return fit_passage_model(PassageTracker(revisions), log_end, effect)


def _truncate_revisions(revisions: Revisions, time: float) -> Revisions:
    return {
        document: [revision for revision in history if revision.time <= time]
        for document, history in revisions.items()
        if history[0].time <= time
    }


def _build_passage_probes(
    revisions: Revisions, start: float, end: float
) -> tuple[list[PassageEpisode], Probes]:
    """Return a passage and a probe for each chunk that exists at `start`, at each of several horizons."""
    passages: list[PassageEpisode] = []
    horizons: list[float] = []
    for horizon in start + (end - start) * HORIZON_FRACTIONS:
        # Two snapshots a day apart: the tracker then tells which passages of the first are in the second.
        snapshots: Revisions = defaultdict(list)
        for day, time in enumerate((start, horizon)):
            for document, history in _truncate_revisions(revisions, time).items():
                snapshots[document].append(replace(history[-1], time=day * DAY))
        tracker = PassageTracker(snapshots)
        passages += [episode for episode in tracker.episodes if episode.start == 0]
        horizons += [horizon] * (len(passages) - len(horizons))
    if not passages:
        raise InputError("No document has a revision before the split and a history after it.", "split")
    documents = np.array([passage.document for passage in passages])
    directories = np.array([hash_directory(revisions[document][0].source) for document in documents.tolist()])
    is_same = np.array([not passage.is_changed for passage in passages])
    starts, unknown_days = np.full(len(passages), start), np.full(len(passages), np.nan)
    return passages, Probes(directories, documents, starts, np.array(horizons), is_same, unknown_days)
