"""The audit of a collection of documents: which are probably outdated, and which are older copies."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from perishable.documents.copies import OlderCopy, compare_revisions, find_copies
from perishable.errors import InputError
from perishable.evidence.assessor import Assessor
from perishable.evidence.revisions import assign_revision_concepts, read_revisions
from perishable.evidence.state import Status
from perishable.evidence.summaries import render_table
from perishable.facts.schema import FactsLike, Schema
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY
from perishable.facts.values import sanitize_text
from perishable.history.files import DocumentDirectory
from perishable.inference.documents import parse_directory
from perishable.survival.passage_episodes import PassageTracker
from perishable.survival.passage_fitting import fit_passage_model
from perishable.survival.passages import PassageModel, build_curve
from perishable.text.duplicates import Revision


@dataclass(frozen=True)
class DocumentReport:
    """The audit's finding for one document.

    Attributes:
        status: `superseded` for an older copy, else `stale` or `current`.
        validity: The probability that a typical passage of it still holds. It is 0 if it is superseded.
        modified: The last change to its content. A rename or a formatting edit is not one.
        half_life_days: That of the passages in its directory, or `default_half_life`.
    """

    source: str
    status: Status
    validity: float
    modified: datetime
    half_life_days: float
    chunk_count: int


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. It prints as a report of what is outdated.

    Attributes:
        at: The time that it was made for.
        documents: Every document, lowest validity first.
        copies: The older copies of other documents, and the old revisions that a store still holds.
        similar: Similar documents whose names or dates do not tell whether one replaces the other.
        skipped: The reason for each source that was left out.
        is_learned: Whether the half-lives were learned from the collection's revisions.
    """

    at: datetime
    documents: list[DocumentReport]
    copies: list[OlderCopy]
    similar: list[OlderCopy]
    skipped: dict[str, str]
    is_learned: bool

    def __repr__(self) -> str:
        outdated = self.to_frame().query("status != 'current'")
        blocks = [self.format_summary(), render_table(outdated)] if len(outdated) else [self.format_summary()]
        sections: dict[str, list[Iterable[str]]] = {
            "Older copies": [item.format_comparison("is an older copy of") for item in self.copies],
            "Similar documents, which may both be current": [
                item.format_comparison("resembles") for item in self.similar
            ],
            "Skipped": [[reason] for reason in self.skipped.values()],
        }
        for title, items in sections.items():
            blocks += ["\n  ".join([title, *map(sanitize_text, chain(*items))])] if items else []
        return "\n\n".join(blocks)

    def format_summary(self) -> str:
        """Return a sentence with the number of outdated documents."""
        count = sum(report.status != "current" for report in self.documents)
        basis = "this collection's revisions" if self.is_learned else "the prior for documents"
        return f"{count:,} of {len(self.documents):,} documents are probably outdated, by {basis}."

    def to_frame(self) -> pd.DataFrame:
        """Return `documents` as a table."""
        return pd.DataFrame(map(vars, self.documents), columns=list(DocumentReport.__dataclass_fields__))

    def to_json(self) -> dict[str, Any]:
        """Return the audit as plain values, with times in ISO 8601 and each difference as `[old, new]`."""
        return asdict(self, dict_factory=lambda fields: {name: _to_json(value) for name, value in fields})


def _to_json(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value


def audit(
    documents: FactsLike, *, at: Any = None, progress: Callable[[str], None] | None = None, **options: Any
) -> Audit:
    """List the documents that are probably outdated, and those that are older copies of others.

    A document is stale if the passages in its directory are usually edited sooner than it last was. No model
    is called and nothing is written.

    Args:
        documents: A directory, which may be in a git checkout, or chunks with `text`, a source and a date.
            For a vector store, call `audit` of `perishable_langchain` or `perishable_llamaindex`.
        at: The time to audit for, by default now. Later revisions are ignored.
        progress: Called with a description of each stage.
        options: Those of `Freshness`, such as `threshold`, `default_half_life`, `keys` and `document`.

    Raises:
        InputError: If there is no document with text and a date.
    """
    assessor, report_progress = Assessor(**options), progress or (lambda _: None)
    schema, directory = assessor.schema, None
    time = assessor.get_now() if at is None else schema.time_parser.parse_as_of(at)
    report_progress("Reading the documents")
    if isinstance(documents, str | os.PathLike):
        directory = DocumentDirectory(Path(documents), progress)
        facts, skipped = parse_directory(directory, schema), directory.skipped
    else:
        facts, skipped = _parse_chunks(documents, schema)
    facts = facts.take(facts.get_numbers("time") <= time + (DAY if at is None else 0))
    revisions = read_revisions(facts, schema.document)

    report_progress(f"Fitting passage survival to {len(revisions):,} documents")
    tracker = PassageTracker(revisions)
    log_end = directory and directory.complete_until
    model = fit_passage_model(tracker, min(log_end, time) if log_end else None)
    latest = _get_latest_revisions(tracker)

    report_progress(f"Comparing {sum(len(revision.texts) for revision in latest.values()):,} chunks")
    columns = {"scope": facts.get_ids("scope"), "verified": facts.get_numbers("verified_at")}
    table = pd.DataFrame(columns, facts.get_ids("concept"))
    verified = table.verified[table.verified <= time].groupby(level=0).max().to_dict()
    scopes = (filter(None, map(latest.get, rows.index.unique())) for _, rows in table.groupby("scope"))
    matches = list(chain.from_iterable(map(find_copies, scopes)))
    copies = {revision: copy for revision, copy, is_certain in matches if is_certain}
    if directory is None:  # a store serves every revision that it holds
        held = ([revision for revision in history if revision.texts] for history in revisions.values())
        copies |= {history[-2]: compare_revisions(*history[-2:]) for history in held if len(history) > 1}
    ages = {revision: time - max(revision.time, verified.get(key, 0)) for key, revision in latest.items()}
    reports = [_build_report(assessor, model, item, age, item in copies) for item, age in ages.items()]
    reports.sort(key=lambda report: (report.validity, report.source))
    similar = [copy for _, copy, is_certain in matches if not is_certain]
    at = schema.time_parser.to_local(time)
    return Audit(at, reports, list(copies.values()), similar, skipped, bool(model.effects))


def audit_source(
    source: Any,
    list_items: Callable[[Any], Iterable[tuple[str, Mapping[str, Any]]]],
    options: Mapping[str, Any],
) -> Audit:
    """Return the `audit` of a directory, or else of the texts and metadata that `list_items` yields."""
    if not isinstance(source, str | os.PathLike):
        source = ({**metadata, "text": text} for text, metadata in list_items(source))
    return audit(source, **options)


def _parse_chunks(chunks: FactsLike, schema: Schema) -> tuple[FactTable, dict[str, str]]:
    """Return the dated chunks of documents, and the reason for each source that has other rows."""
    rows = schema.to_rows(chunks)
    facts = schema.parse(rows)
    is_dated, sources = ~np.isnan(facts.get_numbers("time")), facts.get_scalars(schema.document or "source")
    if len(facts) and not is_dated.any():
        raise schema.make_undated_error(rows)
    facts = assign_revision_concepts(facts.take(is_dated))
    is_chunk = (facts.get_ids("concept") != 0) & (facts.get_ids("predicate") == 0)
    if not is_chunk.any():
        raise InputError("No chunk has a file or URL as its source. Name its document's key: document='id'.")
    skipped = {str(name): f"{name} has chunks without a date." for name in sources[~is_dated]}
    skipped |= {str(name): f"{name} is not a revised document." for name in sources[is_dated][~is_chunk]}
    return facts.take(is_chunk), skipped


def _get_latest_revisions(tracker: PassageTracker) -> dict[int, Revision]:
    """Return the latest revision of each existing document, dated at the last change to its content."""
    modified: dict[int, float] = {}
    for episode in tracker.episodes:
        if episode.is_changed or episode.end == np.inf:
            time = episode.end if episode.is_changed else episode.written
            document = tracker.get_document(episode)
            modified[document] = max(modified.get(document, time), time)
    return {
        document: replace(history[-1], time=modified.get(document, history[-1].time))
        for document, history in tracker.revisions.items()
        if history[-1].texts
    }


def _build_report(
    assessor: Assessor, model: PassageModel, revision: Revision, age: float, is_copy: bool
) -> DocumentReport:
    # The document's own effect is left out, or a forgotten document would count as a stable one.
    effect, default = model.get_effect(revision.source), assessor.settings.default_curve
    curves = [default or build_curve(effect, text) for text in revision.texts]
    validity = 0.0 if is_copy else fmean(curve.survival(max(age, 0) / DAY) for curve in curves)
    is_stale = validity < assessor.settings.thresholds.get_array(np.zeros(1, np.int64))[0]
    return DocumentReport(
        revision.source,
        "superseded" if is_copy else "stale" if is_stale else "current",
        validity,
        assessor.schema.time_parser.to_local(revision.time),
        fmean(curve.days_until(0.5) for curve in curves),
        len(revision.texts),
    )
