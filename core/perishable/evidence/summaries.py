"""Tables that describe an assessor: the shelf life of each predicate, and the stale facts of its history."""

from typing import Any

import numpy as np
import pandas as pd
from rich.cells import cell_len, set_cell_size

from perishable.evidence.assessor import Assessor
from perishable.evidence.revisions import drop_old_revisions, find_document_rows
from perishable.evidence.state import FUTURE, NOT_RATED, STATUSES, SUPERSEDED
from perishable.facts.arrays import Bools, Ints, mark_run_starts
from perishable.facts.table import FactTable
from perishable.facts.timeline import argsort_by_concept_and_time
from perishable.facts.values import TOMBSTONE_ID, normalize_name, sanitize_text, to_name
from perishable.survival.passages import build_curve, hash_directory
from perishable.text.sources import get_directory

_MIN_OBSERVATIONS = 4
_MIN_MISSED_INTERVALS = 3
_MAX_CELL_LENGTH = 120


def build_summary(assessor: Assessor) -> pd.DataFrame:
    """Return the model's summary, in which hand-set curves replace learned ones."""
    columns = ["kind", "tau_days", "kappa", "half_life_days"]
    learned = assessor.model.summary() if assessor.model else pd.DataFrame(columns=columns)
    if assessor.passage_model.effects:
        directories = pd.DataFrame.from_dict(_summarize_directories(assessor), "index", columns=columns)
        learned = (pd.concat([learned, directories]) if len(learned) else directories).rename_axis(
            "predicate"
        )
    curves = assessor.settings.curves
    if not curves:
        return learned
    spellings = {normalize_name(name): name for name in learned.index}
    hand_set = pd.DataFrame(
        [("hand-set", curve.days, curve.shape, curve.days_until(0.5)) for curve in curves.values()],
        index=pd.Index([spellings.get(name, name) for name in curves], name="predicate"),
        columns=columns,
    )
    learned = learned.drop(hand_set.index, errors="ignore")
    return pd.concat([learned, hand_set]) if len(learned) else hand_set


def _summarize_directories(assessor: Assessor) -> dict[str, tuple[str, float, float, float]]:
    """Return the curve of a typical passage for each directory that has a learned effect."""
    history, effects = assessor.history.read_all(), assessor.passage_model.effects
    sources = history.get_scalars(assessor.schema.document or "source")[find_document_rows(history)]
    curves = {
        get_directory(source): build_curve(effects[key])
        for source in sorted(map(str, set(sources)))
        if (key := (0, hash_directory(source))) in effects
    }
    return {
        name: ("passages", curve.days, curve.shape, curve.days_until(0.5)) for name, curve in curves.items()
    }


def list_stale_facts(assessor: Assessor, by: Any = None) -> pd.DataFrame:
    """Return one row for each value in the history that is not superseded and fails at the time `by`.

    A document has one row, with its least valid passage as `value` and the number of failing `passages`.
    """
    now, schema = assessor.get_now(), assessor.schema
    at = now if by is None else schema.time_parser.parse_instant(by, "by")
    facts = drop_old_revisions(assessor.history.read_all(), at)
    names = list(dict.fromkeys([*schema.identity, "value", "source"]))
    if not len(facts):
        return pd.DataFrame(columns=[*names, "confirmed", "validity", "status", "vanished"])
    assessment = assessor.assess_table(facts, at, now)
    state, status = assessment.state, assessment.status
    is_failing = (assessment.validity < state.threshold) | (status == NOT_RATED)
    is_failing &= ~np.isin(status, (FUTURE, SUPERSEDED)) & (facts.get_ids("value") != TOMBSTONE_ID)
    # The last row of a value represents it, since earlier ones with another text are not confirmed.
    is_last = ~pd.Series(state.version).where(status != FUTURE).duplicated(keep="last")
    rows = np.flatnonzero(is_failing & is_last & (facts.get_numbers("deleted") == 0))
    columns = {name: facts.get_scalars(name)[rows] for name in names}
    columns["value"] = np.where(pd.isna(columns["value"]), facts.get_scalars("text")[rows], columns["value"])
    table = pd.DataFrame(columns)
    confirmed = pd.to_datetime(state.confirmed[rows].astype("datetime64[s]"), utc=True)
    table["confirmed"] = confirmed.tz_convert(schema.time_parser.zone)
    table["validity"], table["status"] = assessment.validity[rows], np.array(STATUSES)[status[rows]]
    table["vanished"] = np.isin(facts.get_ids("subject")[rows], find_vanished_subjects(assessor, facts, now))
    if (is_passage := facts.get_ids("predicate")[rows] == 0).any():
        by_document = table.validity[is_passage].groupby(facts.get_ids("concept")[rows][is_passage])
        table["passages"] = by_document.transform("size").astype("Int64")
        table = table[~is_passage | table.index.isin(by_document.idxmin())]
    return table.sort_values(["vanished", "validity", "confirmed"], kind="stable", ignore_index=True)


def find_vanished_subjects(assessor: Assessor, facts: FactTable, now: float) -> Ints:
    """Return the subjects whose last observation lags the median of their scope by several intervals."""
    # In a change log, a subject without new rows has merely not changed.
    if assessor.complete_until is not None or (assessor.model and assessor.model.log_end is not None):
        return np.zeros(0, np.int64)
    subjects, times = facts.get_ids("subject"), np.fmax(*map(facts.get_numbers, ("time", "verified_at")))
    rows = argsort_by_concept_and_time(subjects, times)
    rows = rows[times[rows] <= now]
    starts = np.flatnonzero(is_first := mark_run_starts(subjects[rows]))
    gaps = np.diff(times[rows], prepend=0) * ~is_first
    latest, gap = np.maximum.reduceat(times[rows], starts), np.maximum.reduceat(gaps, starts)
    table = pd.DataFrame({"latest": latest, "gap": np.where(gap > 0, gap, np.nan)})
    medians = table.groupby(facts.get_ids("scope")[rows[starts]]).transform("median")
    is_late = medians.latest - latest > _MIN_MISSED_INTERVALS * np.maximum(gap, medians.gap)
    is_regular: Bools = np.add.reduceat(gaps > 0, starts, dtype=int) + 1 >= _MIN_OBSERVATIONS
    is_vanished: Bools = is_late.to_numpy(bool) & is_regular
    return subjects.take(rows.take(starts[is_vanished]))


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with short text cells. Float columns are rounded, and users' values are not."""
    cells = table.astype(object)
    for name in table.select_dtypes(float):
        cells[name] = table[name].map(_format_number, na_action="ignore")
    return cells.map(_format_cell).rename(columns=lambda name: str(name).replace("_", " "))


def render_table(table: pd.DataFrame) -> str:
    """Return `format_table(table)` as left-aligned text, without the columns that are empty."""
    cells = format_table(table.dropna(axis=1, how="all") if len(table) else table)
    rows = [list(cells.columns), *cells.to_numpy().tolist()]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in rows)


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if 100 <= number < 1e9 else f"{round(number, 4):.3g}"


def _format_cell(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else ""
    text = f"{cell:%Y-%m-%d}" if isinstance(cell, pd.Timestamp) else to_name(cell)
    return sanitize_text(text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 3]}...")
