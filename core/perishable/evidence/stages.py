"""Runs the passage stages on the unkeyed rows of a table, and writes their results into its states."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from perishable.curves import FAMILIES, Curve
from perishable.evidence.state import (
    BASES,
    CURRENT,
    HAND_SET,
    NOT_RATED,
    SUPERSEDED,
    UNDATED,
    FactState,
    compute_status,
)
from perishable.facts.arrays import Array, Floats
from perishable.text.passages import Passage, PassageQuery, PassageStage


@dataclass(frozen=True, slots=True)
class PassageLinks:
    """The `passages` by row, after the stages, and the `successors` that have taken effect."""

    passages: dict[int, Passage]
    successors: dict[int, int] = field(default_factory=dict)

    def load_curve(self, row: int, states: Array) -> None:
        """Compute the curve of `row` if a stage deferred it, and write it into the structured `states`."""
        if (passage := self.passages.get(row)) and passage.set_curve:
            passage.set_curve(passage)
            passage.set_curve = None
            _write_curve(passage, states)
            if passage.curve and states["status"][row] == NOT_RATED:
                states["status"][row] = UNDATED if math.isnan(passage.confirmed) else CURRENT


def run_passage_stages(
    stages: Sequence[PassageStage],
    query: PassageQuery,
    state: FactState,
    horizon: Floats,
    records: Sequence[Mapping[str, Any]] | None,
    relevance: Sequence[float] | None,
) -> PassageLinks | None:
    """Update `state` in place. Return None if no row is a passage. Only a search may defer curves."""
    passages = _create_passages(query, state, records, relevance) if stages else []
    if not passages:
        return None
    scopes, by_scope = query.facts.get_ids("scope").tolist(), defaultdict[int, list[Passage]](list)
    for passage in passages:
        by_scope[scopes[passage.row]].append(passage)
    for group in by_scope.values():
        for stage in stages:
            stage(sorted(group, key=lambda passage: -passage.relevance), query)

    links = PassageLinks({passage.row: passage for passage in passages})
    columns = state._asdict()
    for passage in passages:
        if passage.successor and passage.can_be_replaced_by(passage.successor):
            links.successors[passage.row] = passage.successor.row
            state.replacement_probability[passage.row] = passage.replacement_probability
        elif passage.successor:
            passage.is_superseded = bool(state.status[passage.row] == SUPERSEDED)
        if passage.set_curve and query.top_k is None:
            passage.set_curve(passage)
            passage.set_curve = None
        if not passage.set_curve:
            _write_curve(passage, columns)
    rows = np.fromiter(links.passages, np.int64)
    valid_from, until, confirmed, is_superseded = np.array(
        [(item.valid_from, item.valid_until, item.confirmed, item.is_superseded) for item in passages]
    ).T
    is_confirmed = ~np.isnan(confirmed)
    state.precision[rows] *= confirmed == state.confirmed[rows]
    state.confirmed[rows[is_confirmed]] = confirmed[is_confirmed]
    state.time[rows], state.until[rows] = np.fmax(valid_from, -np.inf), until
    is_future, state.is_confirmed[rows] = valid_from > horizon[rows], is_confirmed
    state.status[rows] = compute_status(is_future, is_superseded, state.basis[rows], is_confirmed)
    return links


def _create_passages(
    query: PassageQuery,
    state: FactState,
    records: Sequence[Mapping[str, Any]] | None,
    relevance: Sequence[float] | None,
) -> list[Passage]:
    facts = query.facts
    if "text" not in facts.scalars:
        return []
    predicates = facts.get_ids("predicate")
    rows = np.flatnonzero(facts.scalars["text"].astype(bool) & ((predicates == 0) | (state.concept == 0)))
    if not len(rows):
        return []
    times, has_predicate = facts.get_numbers("time").tolist(), (predicates != 0).tolist()
    scores = relevance or [0.0] * len(facts)
    columns = FactState(*(column.tolist() for column in state))
    curves = dict[tuple[int, float, float], Curve]()
    passages = []
    for row in rows.tolist():
        basis, key = columns.basis[row], (columns.family[row], columns.scale_days[row], columns.shape[row])
        if key not in curves:
            curves[key] = FAMILIES[key[0]](*key[1:])
        passage = Passage(
            row=row,
            text=str(facts.scalars["text"][row]),
            metadata=records[row] if records else {name: cells[row] for name, cells in facts.scalars.items()},
            time=times[row],
            at=columns.at[row],
            document_id=columns.concept[row],
            relevance=scores[row],
            valid_from=times[row],
            valid_until=columns.until[row],
            confirmed=columns.confirmed[row] if columns.is_confirmed[row] else math.nan,
            is_superseded=columns.status[row] == SUPERSEDED,
            curve=curves[key] if basis else None,
            basis=BASES[basis],
            spread=columns.spread[row],
            has_default_curve=basis == HAND_SET and not has_predicate[row],
        )
        passages.append(passage)
    return passages


def _write_curve(passage: Passage, columns: Array | Mapping[str, Array]) -> None:
    if curve := passage.curve:
        row, family = passage.row, FAMILIES.index(type(curve))
        columns["basis"][row], columns["family"][row] = BASES.index(passage.basis), family
        columns["scale_days"][row], columns["shape"][row] = curve.days, curve.shape
        columns["spread"][row] = passage.spread
