"""The passage stage for document chunks: revisions, near-duplicates, and the passage survival curve."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from perishable.evidence.revisions import DocumentState, read_document_state
from perishable.facts.arrays import Ints, find_key_indices
from perishable.facts.parsing import compute_document_concepts
from perishable.facts.values import to_name, to_scalar
from perishable.history.memory import History
from perishable.survival.passages import PRIOR_SHAPE, PassageModel, build_curve
from perishable.text.duplicates import Revision
from perishable.text.passages import Passage, PassageQuery, PassageStage
from perishable.text.shingles import shingle_text
from perishable.text.sources import MIN_CHUNK_LENGTH, Origin, read_origin, strip_root
from perishable.text.successors import Link, SuccessorFinder

_NOTE = re.compile(r"[^#\n].{0,120}")  # one short line, whose wording tells more than the prior
_NEAR_TIE = 0.03  # more than the fraction of its relevance that a passage can lose for its validity


@dataclass(frozen=True)
class DocumentStage:
    """A `PassageStage` for the chunks of documents: see `read_origin`, and `Freshness(document=...)`.

    Attributes:
        complete_until: The time up to which `history` has every revision of the `logged` concepts.
        logged: None stands for all of the history's concepts.
        text_stage: A text model's stage, which runs on the chunks that remain and may rank any first.
    """

    history: History
    model: PassageModel
    document_key: str | None
    complete_until: float | None
    logged: Ints | None
    text_stage: PassageStage | None

    def __call__(self, passages: Sequence[Passage], query: PassageQuery) -> None:
        origins = self._read_origins(passages)
        finder = SuccessorFinder(passages, origins, query.question)
        records = None if not origins or self.history.is_empty() else _DocumentRecords(self, origins, query)
        set_curve = partial(self._set_curve, records, bool(query.question))
        for chunk in origins:
            if not self.text_stage:
                chunk.set_curve = set_curve
            elif chunk.document_id or not _NOTE.fullmatch(chunk.text):
                set_curve(chunk)  # now, since the text model rates whatever has no curve of its own
                chunk.has_default_curve = False
        # In a search, the passages that cannot reach the top `k` are not compared.
        k = None if self.text_stage or query.is_exhaustive else query.top_k
        links, returned_count, floor = dict[Passage, Link | None](), 0, -math.inf
        for first, relevance in [(passage, passage.relevance) for passage in passages]:
            if relevance < floor:
                break
            passage: Passage | None = first
            while passage and passage not in links:  # along the chain of successors
                link = links[passage] = _link_successor(passage, finder)
                if not (link and link.is_certain):
                    returned_count += passage.time <= passage.at
                    if records and passage in origins:
                        records.apply_state(passage)
                passage = link.successor if link else None
            if k and returned_count >= k and floor == -math.inf:
                floor = relevance - _NEAR_TIE * abs(relevance)
        if self.text_stage:
            _rerank_passages(self.text_stage, passages, query, links, finder)

    def _read_origins(self, passages: Sequence[Passage]) -> dict[Passage, Origin]:
        """Return the origin of each of `passages` that is a document's chunk."""
        origins, key = {}, self.document_key or "source"
        chunks = (passage for passage in passages if len(passage.text) >= MIN_CHUNK_LENGTH)
        sources = {str(chunk.metadata.get("source")) for chunk in chunks}
        for passage in passages:
            if passage.document_id:
                name = to_name(to_scalar(passage.metadata.get(key)))
                origins[passage] = Origin(name, name, is_unique=True)
            elif origin := read_origin(passage.metadata, passage.text, sources):
                origins[passage] = origin
        return origins

    def _set_curve(self, records: _DocumentRecords | None, is_answer: bool, passage: Passage) -> None:
        is_learned = bool(self.model.effects)
        if passage.basis is not None and not (passage.has_default_curve and is_learned):
            return
        keys = records.identify(passage) if records and is_learned else ("", -1, "")
        effect = self.model.get_effect(*keys)
        passage.curve, passage.spread = build_curve(effect, passage.text, is_answer), effect.sd / PRIOR_SHAPE
        passage.basis = "learned" if is_learned else "prior"


def _link_successor(passage: Passage, finder: SuccessorFinder) -> Link | None:
    if not (link := finder.find_successor(passage)):
        return None
    _rank_before(successor := link.successor, passage)
    if not link.is_certain:
        return link
    if link.revision.contains(passage.text):
        passage.duplicate_of, passage.confirmed = successor, max(passage.confirmed, successor.confirmed)
    else:
        passage.supersede(successor)
    return link


def _rerank_passages(
    stage: PassageStage,
    passages: Sequence[Passage],
    query: PassageQuery,
    links: Mapping[Passage, Link | None],
    finder: SuccessorFinder,
) -> None:
    """Run `stage`, and undo what contradicts the comparison of the chunks.

    It may not let a sibling replace a chunk, nor promote one above its link or in a partly replaced revision.
    """
    replaced = {finder.get_revision(passage) for passage, link in links.items() if link and link.is_certain}
    limits = {chunk: chunk.relevance for revision in replaced for chunk in finder.chunks[revision]}
    standing = [passage for passage in passages if not passage.is_superseded]
    stage(sorted(passages, key=lambda passage: -passage.relevance), query)
    for passage in standing:
        if passage.successor and finder.are_siblings(passage, passage.successor):
            passage.successor, passage.is_superseded, passage.replacement_probability = None, False, 0.0
    is_present = not (query.period or query.all_versions or query.order in ("earliest", "previous"))
    for passage in sorted(passages, key=lambda passage: max(-math.inf, passage.time)):
        if (link := links.get(passage)) and (is_present or link.is_named):
            _rank_before(link.successor, passage)
        elif is_present and passage in limits:
            passage.relevance = min(passage.relevance, limits[passage])


def _rank_before(successor: Passage, passage: Passage) -> None:
    if passage.relevance > -math.inf:
        successor.relevance = max(successor.relevance, math.nextafter(passage.relevance, math.inf))


class _DocumentRecords:
    """The history's rows for the documents of some passages, each read when it is first needed."""

    def __init__(self, stage: DocumentStage, origins: Mapping[Passage, Origin], query: PassageQuery) -> None:
        self._stage, self._origins = stage, origins
        paths = {source: strip_root(source, stage.model.root) for source, *_ in origins.values()}
        scopes = np.full(2 * len(paths), query.facts.get_ids("scope")[next(iter(origins)).row])
        own, relative = compute_document_concepts(scopes, [*paths, *paths.values()]).reshape(2, -1).tolist()
        self._paths, self._concepts = paths, dict(zip(paths, zip(own, relative, strict=True), strict=True))
        self._states: dict[tuple[tuple[int, ...], float], DocumentState] = {}

    def apply_state(self, passage: Passage) -> None:
        """Supersede or confirm `passage` by its document's latest revision, verification and deletion."""
        state, time = self._get_state(passage), max(-math.inf, passage.time)
        passage.history_id = self._get_concepts(passage)[-1]
        revision, confirmations = state.revision, [passage.confirmed]
        own_revision = Revision("", time, [passage.text])
        if revision and revision.contains(passage.text):
            time = max(time, revision.time)
            confirmations += [revision.time, self._get_log_end(passage)]
        elif revision and own_revision.is_replaced_by(revision.texts, revision.time - time):
            passage.is_superseded = not math.isnan(passage.time)
            return
        passage.is_superseded = state.deleted > -math.inf and not passage.confirmed > state.deleted
        confirmed = max(state.get_verified_time(time), *confirmations)  # NaN is never the maximum
        passage.confirmed = confirmed if confirmed > -math.inf else math.nan

    def identify(self, passage: Passage) -> tuple[str, int, str]:
        """Return the path, the concept id and the closest chunk under which the model knows `passage`."""
        revision, text = self._get_state(passage).revision, passage.text
        if revision and text not in revision.texts:
            closest = revision.find_closest(shingle_text(text))
            text = text if closest is None else revision.texts[closest]
        return self._paths[self._origins[passage].source], self._get_concepts(passage)[-1], text

    def _get_concepts(self, passage: Passage) -> tuple[int, ...]:
        """Return the concept ids of the document: by its own name, then by its current path in the model."""
        own, relative = self._concepts[self._origins[passage].source]
        concepts = (passage.document_id or own, relative if relative != own else passage.document_id or own)
        return tuple(dict.fromkeys(self._stage.model.renames.get(concept, concept) for concept in concepts))

    def _get_state(self, passage: Passage) -> DocumentState:
        if (key := (self._get_concepts(passage), passage.at)) not in self._states:
            self._states[key] = read_document_state(self._stage.history, *key)
        return self._states[key]

    def _get_log_end(self, passage: Passage) -> float:
        end, logged = self._stage.complete_until, self._stage.logged
        is_logged = logged is None or find_key_indices(logged, np.array(self._get_concepts(passage)))[1].any()
        return min(end, passage.at) if end is not None and is_logged else -math.inf
