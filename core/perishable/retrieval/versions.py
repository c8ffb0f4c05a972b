"""Selection of the version that is returned for each concept."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from perishable.evidence.candidates import Candidates
from perishable.evidence.stages import PassageLinks
from perishable.evidence.state import FUTURE, SUPERSEDED

REORDER_PROBABILITY = 0.5  # from which a probable successor is ranked before the passage that it replaces


class Selection(NamedTuple):
    """A candidate to return, the relevance that it has or inherits, and the rows that it superseded."""

    row: int
    relevance: float
    replaced_rows: Sequence[int] = ()


class VersionSelector:
    """Groups candidates by concept, newest first. Each value of a multi-valued predicate is a group."""

    def __init__(self, candidates: Candidates, relevance: Sequence[float]) -> None:
        self._candidates, self._relevance = candidates, list(relevance)
        self._times: list[float] = candidates.states["time"].tolist()
        self._at: list[float] = candidates.states["at"].tolist()
        self._replaced_passages: dict[int, list[int]] = defaultdict(list)
        hidden_rows = self._apply_links(candidates.links) if candidates.links else ()
        rows = sorted(range(len(relevance)), key=self._relevance.__getitem__, reverse=True)
        rows.sort(key=self._times.__getitem__, reverse=True)
        self._groups: dict[int, list[int]] = defaultdict(list)
        groups, statuses = candidates.groups, candidates.statuses
        for row in rows:
            if statuses[row] != FUTURE and row not in hidden_rows:
                self._groups[groups[row]].append(row)

    def select_versions(self) -> list[Selection]:
        """Return the versions to show. The first of each group inherits the group's best relevance."""
        selections, relevance, at = [], self._relevance, self._at
        statuses, versions = self._candidates.statuses, self._candidates.versions
        has_one_time = len(set(at)) == 1
        for group in self._groups.values():
            best_relevance = max(map(relevance.__getitem__, group))
            if best_relevance == -math.inf:
                continue
            if not has_one_time:
                # The versions of a past period are assessed for its end, and take precedence over later ones.
                earliest = min(map(at.__getitem__, group))
                group = [row for row in group if at[row] == earliest]
            kept, replaced = [], {}
            for row in group:
                if statuses[row] == SUPERSEDED:
                    replaced[versions[row]] = row
                else:
                    kept.append(row)
            if replaced and (not kept or self._times[kept[0]] == -math.inf):
                # The successor is not a candidate, so the newest superseded observation stays.
                old = [row for row in group if statuses[row] == SUPERSEDED]
                kept, replaced = [row for row in old if self._times[row] == self._times[old[0]]] + kept, {}
            if len(kept) > 1:
                kept = self._deduplicate(kept)
            selections.append(Selection(kept[0], best_relevance, list(replaced.values())))
            if len(kept) > 1:
                selections += [
                    Selection(row, relevance[row]) for row in kept[1:] if relevance[row] > -math.inf
                ]
        if self._replaced_passages:
            return [
                Selection(row, relevance, [*replaced_rows, *self._replaced_passages[row]])
                for row, relevance, replaced_rows in selections
            ]
        return selections

    def list_earlier_versions(self, row: int, period: tuple[float, float] | None) -> list[int]:
        """Return the first candidate of each value that the concept had before `row`, oldest first."""
        start, times = period[0] if period else -math.inf, self._times
        rows = [*self._groups[self._candidates.groups[row]], *self._replaced_passages[row]]
        earlier = sorted(
            (other for other in rows if -math.inf < times[other] < times[row]), key=times.__getitem__
        )
        firsts = [next(run) for _, run in groupby([*earlier, row], self._candidates.versions.__getitem__)]
        return [first for first, following in pairwise(firsts) if times[following] > start]

    def _apply_links(self, links: PassageLinks) -> set[int]:
        """Pass the relevance of passages to their successors. Return the rows that the successors replace."""
        relevance, statuses = self._relevance, self._candidates.statuses
        targets = {}
        for row, passage in links.passages.items():
            relevance[row] = passage.relevance
            if statuses[row] == SUPERSEDED and row in links.successors:
                targets[row] = links.successors[row]
            elif passage.duplicate_of and statuses[passage.duplicate_of.row] != FUTURE:
                targets[row] = passage.duplicate_of.row
        hidden_rows = set()
        for row, target in targets.items():
            visited = {row}
            while target in targets and target not in visited:
                visited.add(target)
                target = targets[target]
            if target not in targets and statuses[target] != FUTURE:
                hidden_rows.add(row)
                relevance[target] = max(relevance[target], relevance[row])
                if statuses[row] == SUPERSEDED and row in links.successors:
                    self._replaced_passages[target].append(row)
        for row, successor in links.successors.items():
            if links.passages[row].replacement_probability >= REORDER_PROBABILITY:
                relevance[successor] = max(relevance[successor], relevance[row])
        return hidden_rows

    def _deduplicate(self, rows: list[int]) -> list[int]:
        """Keep the newest of the most reliable observations of each value, with its distinct chunks."""
        candidates, times, versions = self._candidates, self._times, self._candidates.versions
        at, states = self._at[rows[0]], candidates.states
        if times[rows[0]] > at:
            # A value that is dated ahead within the clock skew is omitted while another is valid.
            valid_versions = {versions[row] for row in rows if -math.inf < times[row] <= at}
            rows = [row for row in rows if versions[row] in valid_versions] or rows
        get_reliability, get_until = states["reliability"].item, states["until"].item
        weights = {row: get_reliability(row) if get_until(row) > at else 0.0 for row in rows}
        best_rows: dict[int, int] = {}
        kept, texts = [], set()
        for row in sorted(rows, key=weights.__getitem__, reverse=True):
            best = best_rows.setdefault(versions[row], row)
            if row == best:
                kept.append(row)
            elif (times[row], weights[row]) == (times[best], weights[best]):
                texts.add((best, candidates.get_text(best)))
                if (key := (best, candidates.get_text(row))) not in texts:
                    texts.add(key)
                    kept.append(row)
        return kept
