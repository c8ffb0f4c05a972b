"""The passage stage of a `TextModel`: reranking, version selection, event time and half-lives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from perishable.curves import Exponential
from perishable.facts.timestamps import DAY
from perishable.facts.values import to_scalar
from perishable.text import selection
from perishable.text.half_life import PERMANENT_DAYS
from perishable.text.model import TextModel
from perishable.text.note_rates import NoteRates
from perishable.text.passages import Passage, PassageQuery
from perishable.text.questions import ORDER_STEMS, Question, parse_question
from perishable.text.relevance import Candidate, apply_order, rank_sentences, score_candidates
from perishable.text.selection import VersionPair, find_version_pairs, orient_pair
from perishable.text.sentences import parse_text

MAX_CANDIDATES = 100
# The half-life of a note with a stated end, relative to its span: four in five notes then last to the end.
_HALF_LIVES_PER_STATED_SPAN = 3


@dataclass(frozen=True)
class TextStage:
    """A `PassageStage` that applies `model`, with the `note_rates` learned from a corpus."""

    model: TextModel
    note_rates: NoteRates

    def __call__(self, passages: Sequence[Passage], query: PassageQuery) -> None:
        question = parse_question(query.question) if query.question and query.question.strip() else None
        candidates = [
            Candidate(passage, parsed, self._get_speaker(passage), query.time_parser)
            for passage in passages
            if (parsed := parse_text(passage.text)).sentences
        ]
        if question is None:
            for candidate in candidates:
                selection.apply_event_time(candidate, None, query)
            selection.apply_comparisons(self._link_notes(candidates), None, query)
        else:
            self._rank_representatives(candidates, question, query)
        for candidate in candidates:
            if candidate.passage.curve is None or candidate.passage.has_default_curve:
                candidate.passage.set_curve = partial(self._set_curve, candidate, question)

    def _get_speaker(self, passage: Passage) -> str | None:
        names = (
            to_scalar(passage.metadata[key]) for key in self.model.speaker_keys if key in passage.metadata
        )
        return next((str(name)[:100] for name in names if name is not None), None)

    def _rank_representatives(
        self, candidates: list[Candidate], question: Question, query: PassageQuery
    ) -> None:
        """Rank the passages that can be returned. Each stands for those that an earlier stage hid."""
        representatives = {item.passage: selection.get_representative(item.passage) for item in candidates}
        for passage, representative in representatives.items():
            representative.relevance = max(representative.relevance, passage.relevance)
        visible = [
            item
            for item in sorted(candidates, key=lambda item: -item.passage.relevance)
            if representatives[item.passage] is item.passage and not item.passage.time > item.passage.at + DAY
        ]
        if hits := [item for item in visible if item.passage.relevance > -math.inf]:
            # A neighbor search also returns passages that are among the hits.
            distinct = {(item.passage.text, item.passage.time): item for item in reversed(visible)}
            neighbors = [item for item in visible[len(hits) :] if item in distinct.values()]
            self._select_versions(hits[:MAX_CANDIDATES], neighbors, question, query)
        for passage, representative in representatives.items():
            passage.relevance = min(passage.relevance, representative.relevance)

    def _select_versions(
        self, hits: list[Candidate], neighbors: list[Candidate], question: Question, query: PassageQuery
    ) -> None:
        """Order `hits` and set their status. `neighbors` were fetched only as possible successors."""
        pairs: list[VersionPair] = []
        candidates, comparator = hits + neighbors, self.model.comparator
        if _has_plausible_rival(candidates, question) or query.period or query.order:
            classifier = comparator.get_classifier(question.text, hits[0].parsed.sentences[0].text)
            score_candidates(hits, question, query.period, classifier.models if self.model.rerank else None)
            if comparator.has_custom_rules:
                pairs = self._link_notes(sorted(candidates, key=lambda item: -item.score), query.top_k)
            else:
                # A question about a past period or an earlier version asks for a state, not for an event.
                condition = question
                if query.period or query.all_versions or query.order in ("earliest", "previous"):
                    condition = question._replace(is_retrospective=False, is_past_tense=False)
                pairs = find_version_pairs(hits, condition, classifier, neighbors)
                comparisons = classifier.compare([item.sentences for item in pairs], condition)
                pairs = [
                    item._replace(comparison=comparison)
                    for item, comparison in zip(pairs, comparisons, strict=True)
                ]
        else:
            rank_sentences(hits, question)
        for candidate in candidates:
            selection.apply_event_time(candidate, question, query)
        # An ordering word that the best passage has too is content, as in "her first husband".
        is_content = ORDER_STEMS & question.stems & max(hits, key=lambda item: item.score).parsed.stems
        order = None if is_content else query.order
        if order in ("latest", "earliest", "upcoming"):
            apply_order(hits, question, order)
        if query.all_versions or order in ("earliest", "previous"):
            selection.prefer_earlier_versions(pairs, oldest_first=order != "previous")
        elif order != "upcoming":
            selection.apply_comparisons(pairs, question, query)
        selection.reassign_relevance(hits + [item for item in neighbors if item.score > -math.inf])

    def _link_notes(self, candidates: list[Candidate], anchors: int | None = None) -> list[VersionPair]:
        """Compare each speaker's passages as whole notes."""
        groups, pairs, comparator = defaultdict(list), [], self.model.comparator
        for candidate in candidates:
            if not candidate.passage.is_superseded:
                groups[candidate.speaker].append(candidate)
        for notes in groups.values():
            texts, times = [item.passage.text for item in notes], [item.passage.time for item in notes]
            for older, newer, comparison in comparator.find_links(texts, times, anchors):
                if comparator.has_custom_rules or not orient_pair(notes[older], notes[newer]).only_reorders:
                    pairs.append(VersionPair(notes[older], notes[newer], comparison))
        return pairs

    def _set_curve(self, candidate: Candidate, question: Question | None, passage: Passage) -> None:
        days, is_learned = float(PERMANENT_DAYS), False
        if not (question and question.is_retrospective):
            # The announcement of a change reads like a brief event, but lasts as long as what it replaced.
            texts = [item.get_statement() for item in (candidate, *candidate.predecessors)]
            estimate = partial(
                self.note_rates.estimate_half_life, self.model, question=question and question.text
            )
            days, is_learned = max(map(estimate, texts), key=lambda result: result[::-1])
        stated_time = passage.valid_until if passage.valid_until < math.inf else candidate.start
        if not is_learned and stated_time > passage.confirmed:
            days = max(days, _HALF_LIVES_PER_STATED_SPAN * (stated_time - passage.confirmed) / DAY)
        if not math.isnan(days):
            passage.curve, passage.basis = (
                Exponential(days / math.log(2)),
                "learned" if is_learned else "text",
            )


def _has_plausible_rival(candidates: list[Candidate], question: Question) -> bool:
    """Return whether another hit has a query term or at least half of the first hit's relevance."""
    threshold = candidates[0].passage.relevance - abs(candidates[0].passage.relevance) / 2
    return any(
        item.passage.relevance >= threshold or item.parsed.stems & question.stems for item in candidates[1:]
    )
