"""What the history knows of documents: their revisions, verifications and deletions."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, starmap
from weakref import WeakKeyDictionary

import numpy as np

from perishable.facts.arrays import Ints, mark_run_starts
from perishable.facts.parsing import compute_document_concepts, hash_names
from perishable.facts.table import FactTable
from perishable.facts.values import combine_ids, to_name
from perishable.history.memory import History, MemoryHistory
from perishable.text.duplicates import RUN_GAP, Revision, is_near_duplicate, split_revisions
from perishable.text.shingles import ShingledText
from perishable.text.sources import is_document_source

_MAX_CACHED_STATES = 256

type _States = dict[tuple[int, ...], tuple[float, DocumentState]]


class _StateCache(WeakKeyDictionary[History, tuple[object, _States]]):
    """For each in-memory history, its runs, and each document's state with the time of its last row."""

    def cache_clear(self) -> None:
        self.clear()


_STATE_CACHE = _StateCache()


@dataclass(frozen=True)
class DocumentState:
    """A document at one time.

    Attributes:
        revision: The latest one, or None if the history has only verifications or deletions.
        deleted: The time of the latest deletion, unless a revision followed it.
        verifications: The `(time, verified_at)` of the rows that verified a revision.
    """

    revision: Revision | None = None
    deleted: float = -math.inf
    verifications: tuple[tuple[float, float], ...] = ()

    @classmethod
    def from_rows(cls, rows: FactTable, at: float) -> DocumentState:
        """Return the state at the time `at`, from the history's `rows` of one document."""
        times, verified = rows.get_numbers("time"), rows.get_numbers("verified_at")
        is_known = times <= at
        is_verified = is_known & (verified <= at)
        verifications = {*zip(times[is_verified].tolist(), verified[is_verified].tolist(), strict=True)}
        deleted = times[is_known & (rows.get_numbers("deleted") != 0)].max(initial=-math.inf)
        if not len(rows := drop_old_revisions(rows.take(times > deleted), at)):
            return cls(None, deleted, tuple(verifications))
        chunks = zip(rows.get_numbers("time").tolist(), map(str, rows.get_scalars("text")), strict=True)
        return cls(_get_last_revision(tuple(chunks)), verifications=tuple(verifications))

    def get_verified_time(self, modified: float) -> float:
        """Return when the revision dated `modified` was last verified, or minus infinity.

        A row that is dated at its own verification names no revision, and so verifies any.
        """
        return max(
            (verified for time, verified in self.verifications if not modified + RUN_GAP < time < verified),
            default=-math.inf,
        )


def read_document_state(history: History, concepts: tuple[int, ...], at: float) -> DocumentState:
    """Return the state at the time `at` of the document that `history` knows under `concepts`.

    The latest state is cached until an in-memory history changes, so its cost does not grow with revisions.
    """
    runs, states = _STATE_CACHE.get(history, (None, {}))
    if not isinstance(history, MemoryHistory) or history.runs is not runs or len(states) > _MAX_CACHED_STATES:
        states = {}
        if isinstance(history, MemoryHistory):
            _STATE_CACHE[history] = history.runs, states
    if (cached := states.get(concepts)) and cached[0] <= at:
        return cached[1]
    rows = history.get_observations(np.sort(concepts), scalars=True)
    state = DocumentState.from_rows(rows, at)
    if (last_time := np.fmax(rows.get_numbers("time"), rows.get_numbers("verified_at")).max(initial=0)) <= at:
        states[concepts] = last_time, state
    return state


@lru_cache(maxsize=128)
def _get_last_revision(chunks: tuple[tuple[float, str], ...]) -> Revision:
    """Cached, so that the queries about one document share its shingle index."""
    return split_revisions("", chunks)[-1]


def find_document_rows(facts: FactTable) -> Ints:
    """Return the indices of the rows that are a document's chunks, verifications or deletions."""
    return np.flatnonzero((facts.get_ids("concept") != 0) & (facts.get_ids("predicate") == 0))


def drop_old_revisions(history: FactTable, at: float) -> FactTable:
    """Return the sorted `history` with only the last revision of each document that exists at `at`."""
    if (is_kept := history.get_ids("predicate") != 0).all():
        return history
    times, is_deletion = history.get_numbers("time"), history.get_numbers("deleted") != 0
    rows = np.flatnonzero(~is_kept & ((history.get_ids("text") != 0) | is_deletion) & (times <= at))
    starts_document = mark_run_starts(history.get_ids("concept")[rows])
    runs = np.cumsum(starts_document | is_deletion[rows] | (np.diff(times[rows], prepend=0) > RUN_GAP))
    is_kept[rows] = np.isin(runs, runs[np.roll(starts_document, -1)]) & ~is_deletion[rows]
    return history.take(is_kept)


def read_revisions(facts: FactTable, document_key: str | None) -> dict[int, list[Revision]]:
    """Return each document's revisions by concept id, oldest first. A deletion is one without texts."""
    facts = facts.take(find_document_rows(facts))
    chunks, deletions, names = defaultdict(list), defaultdict(list), dict[int, str]()
    numbers = (facts.get_ids("concept"), facts.get_numbers("time"), facts.get_numbers("deleted"))
    scalars = map(facts.get_scalars, (document_key or "source", "text"))
    for document, time, is_deletion, name, text in zip(
        *map(np.ndarray.tolist, numbers), *scalars, strict=True
    ):
        if is_deletion:
            deletions[document].append(Revision(names.setdefault(document, str(name)), time, []))
        elif text is not None:
            names[document] = str(name)
            chunks[document].append((time, str(text)))
    return {
        document: sorted(
            split_revisions(name, chunks[document]) + deletions[document], key=lambda revision: revision.time
        )
        for document, name in names.items()
    }


def assign_revision_concepts(facts: FactTable, *, is_complete: bool = False) -> FactTable:
    """Return `facts` with the chunks of files and URLs filed under their source, as `document=` would do.

    Unless `is_complete`, a source whose later chunks do not repeat its earlier ones is left alone: they may
    be the dated entries of a journal, and not revisions.
    """
    sources, concepts, scopes = facts.get_scalars("source"), facts.get_ids("concept"), facts.get_ids("scope")
    unkeyed = np.flatnonzero(
        (concepts == 0) & (facts.get_ids("predicate") == 0) & (facts.get_ids("text") != 0)
    )
    rows = unkeyed[[is_complete or is_document_source(to_name(source)) for source in sources[unkeyed]]]
    if not len(rows):
        return facts
    ids = facts.ids | {"concept": concepts.copy(), "subject": facts.get_ids("subject").copy()}
    ids["concept"][rows] = compute_document_concepts(scopes[rows], sources[rows])
    assigned = replace(facts, ids=ids)
    if not is_complete:
        revisions = read_revisions(assigned.take(rows), None)
        journals = [document for document, history in revisions.items() if _is_journal(history)]
        ids["concept"][rows[np.isin(ids["concept"][rows], journals)]] = 0
        rows = rows[ids["concept"][rows] != 0]
    ids["subject"][rows] = combine_ids(scopes[rows], hash_names(map(to_name, sources[rows])))
    return assigned


def _is_journal(revisions: list[Revision]) -> bool:
    contents = [ShingledText("\n".join(revision.texts)) for revision in revisions[-5:] if len(revisions) > 1]
    return 2 * sum(starmap(is_near_duplicate, pairwise(contents))) < len(contents) - 1
