"""The relevance of passages to a question, from a cross-encoder, shared terms and times."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perishable.facts.arrays import Bools, Floats
from perishable.facts.timestamps import DAY, TimeParser
from perishable.text.event_time import EventTime, find_periods
from perishable.text.languages import LanguageModels, to_logits
from perishable.text.passages import Passage
from perishable.text.questions import Question
from perishable.text.sentences import ParsedText, Sentence, find_stated_time
from perishable.text.weights import apply_linear_model

MAX_EXCERPT_LENGTH = 420
RERANKED_CHARACTERS = 2_500  # per query; the cross-encoder's cost is linear in it
_QUESTION_OVERHEAD = 60  # characters
MIN_PLAUSIBLE_FRACTION = 0.6  # of the best similarity or term coverage, or of a full match of the period
# The following are in logits of the reranker.
PERIOD_WEIGHT = 5.0  # for a passage that was recorded in the question's period, or mentions it
ORDER_MARGIN = 2.0  # below the best passage, within which time decides a "latest" or "first" question

type Period = tuple[float, float]


@dataclass(eq=False)
class Candidate:
    """Wraps a `passage` that has at least one sentence.

    Attributes:
        ranked_sentences: Its sentences, ordered by the query terms they have.
        predecessors: The passages that it probably replaces.
        score: Its relevance in logits, or minus infinity if it was not reranked.
    """

    passage: Passage
    parsed: ParsedText
    speaker: str | None
    time_parser: TimeParser
    score: float = -math.inf
    ranked_sentences: list[Sentence] = field(default_factory=list)
    predecessors: list[Candidate] = field(default_factory=list)

    @property
    def sentence(self) -> Sentence:
        """The sentence that answers the question, or the first claim if there is no question."""
        return (self.ranked_sentences or self.parsed.claims or self.parsed.sentences)[0]

    @cached_property
    def event(self) -> EventTime | None:
        """The time that `sentence` states. Read it only after the sentences are ranked."""
        sentence = self.sentence if self.ranked_sentences else None
        return find_stated_time(self.parsed, self.passage.time, self.time_parser, sentence)

    @property
    def start(self) -> float:
        """The timestamp from which `sentence` holds: the stated one, or else the recording time."""
        return self.event.start.timestamp() if self.event and self.event.start else self.passage.time

    @property
    def end(self) -> float:
        """The stated end of `event`, or infinity."""
        return self.event.end.timestamp() if self.event and self.event.end else math.inf

    def has_event(self, *kinds: str) -> bool:
        """Return whether `event` is of one of `kinds`; see `EventTime.kind`."""
        return self.event is not None and self.event.kind in kinds

    def get_statement(self) -> str:
        """Return the text whose half-life applies: the answering sentence, or all without a question."""
        return self.sentence.text if self.ranked_sentences else self.passage.text

    def get_excerpt(self, max_length: int) -> str:
        """Return the most relevant sentences that fit in `max_length` characters, in text order."""
        selected: set[str] = set()
        for sentence in self.ranked_sentences:
            if (max_length := max_length - len(sentence.text)) < 0 and selected:
                break
            selected.add(sentence.text)
        return " ".join(dict.fromkeys(item.text for item in self.parsed.sentences if item.text in selected))

    def find_intervals(self) -> list[tuple[float, float]]:
        """Return the first and last timestamp of each time that the passage mentions."""
        if math.isnan(self.passage.time):
            return []
        intervals = find_periods(self.passage.text, self.time_parser.to_local(self.passage.time))
        bounds = (
            [bound.timestamp() for bound in item[:2] if bound] for item in (*intervals, self.event) if item
        )
        return [(times[0], times[-1]) for times in bounds if times]


def rank_sentences(candidates: Sequence[Candidate], question: Question) -> Floats:
    """Order each candidate's sentences by the query terms they have.

    Return per candidate the fraction of the query terms in the passage and in its best sentence, with
    terms weighted by their inverse document frequency among `candidates`.
    """
    counts = Counter(stem for candidate in candidates for stem in candidate.parsed.stems & question.stems)
    weights = {stem: math.log((len(candidates) + 1) / (counts[stem] + 0.5)) for stem in question.stems}
    total_weight = math.fsum(weights.values()) or 1.0

    def get_coverage(stems: frozenset[str]) -> float:
        return math.fsum(map(weights.__getitem__, stems & question.stems)) / total_weight

    for candidate in candidates:
        candidate.ranked_sentences = sorted(
            candidate.parsed.sentences,
            key=lambda sentence: (-get_coverage(sentence.stems), not sentence.is_assertion),
        )
    return np.array(
        [(get_coverage(item.parsed.stems), get_coverage(item.sentence.stems)) for item in candidates]
    )


def compute_prior_features(
    candidates: Sequence[Candidate], question: Question, period: Period | None
) -> tuple[Floats, Floats]:
    """Return the features that need no model, and how well each candidate matches `period`, from 0 to 1.

    The features are the standardized similarity, two term coverages and `_match_stated_times`. The last
    apply in place of the match if the recording times say nothing, as for an encyclopedia's articles.
    """
    similarities = np.array([item.passage.relevance for item in candidates])
    z_scores = (similarities - similarities.max()) / (similarities.std() or 1)
    stated, matches = np.zeros((len(candidates), 3)), np.zeros(len(candidates))
    if period:
        stated = np.array([_match_stated_times(item, period) for item in candidates], np.float64)
        recorded = np.array([_match_recording_time(item, period) for item in candidates])
        if np.ptp(recorded) > 0.1:
            stated, matches = np.zeros_like(stated), np.maximum(recorded, stated[:, 0] * stated[:, 1])
    return np.column_stack([z_scores, rank_sentences(candidates, question), stated]), matches


def score_candidates(
    candidates: Sequence[Candidate], question: Question, period: Period | None, models: LanguageModels | None
) -> None:
    """Set the `score` of the most promising `candidates`, in logits. The others keep minus infinity.

    Without `models`, the passages' own relevance is taken as a reranker's score.
    """
    features, matches = compute_prior_features(candidates, question, period)
    similarities = np.array([item.passage.relevance for item in candidates])
    if models is None:
        features[:, :3] = 0
        logits = dict(enumerate(to_logits(similarities)))
    else:
        priors = apply_linear_model("shortlist", features) + PERIOD_WEIGHT / 2 * matches
        is_plausible = _is_near_maximum(similarities) | _is_near_maximum(features[:, 1])
        is_plausible |= (matches >= MIN_PLAUSIBLE_FRACTION) | (features[:, 3] > 0)
        indices = [index for index in np.argsort(-priors, kind="stable") if is_plausible[index]]
        shortlist = [candidates[index] for index in indices]
        logits = dict(zip(indices, _rerank_excerpts(shortlist, question, models), strict=False))
    scores = apply_linear_model("relevance", features) + PERIOD_WEIGHT * matches
    for index, logit in logits.items():
        candidates[index].score = logit + scores[index]


def _is_near_maximum(values: Floats) -> Bools:
    return np.asarray(values >= values.max() - (1 - MIN_PLAUSIBLE_FRACTION) * abs(values.max()))


def _rerank_excerpts(
    candidates: Sequence[Candidate], question: Question, models: LanguageModels
) -> list[float]:
    """Return the logits of the first `candidates`, as many as fit in `RERANKED_CHARACTERS`."""
    pairs, remaining_characters = [], RERANKED_CHARACTERS
    for candidate in candidates:
        excerpt = candidate.get_excerpt(MAX_EXCERPT_LENGTH)
        # With the speaker's name, "I" matches a question that names the speaker.
        pairs.append((question.text, f"{candidate.speaker}: {excerpt}" if candidate.speaker else excerpt))
        if (remaining_characters := remaining_characters - len(excerpt) - _QUESTION_OVERHEAD) < 0:
            break
    return models.score_relevance(pairs)


def _match_stated_times(candidate: Candidate, period: Period) -> tuple[float, float, float]:
    """Return whether the dates in a passage span `period`, and their proximity to its start and its end."""
    intervals = candidate.find_intervals()
    if not intervals:
        return 0, 0, 0
    (start, end), (starts, ends) = period, zip(*intervals, strict=True)
    scale = min(max(end - start, DAY), 365 * DAY)
    start, end = (start if start > -math.inf else end - scale), (end if end < math.inf else start + scale)
    return (
        min(starts) <= end and max(ends) > start,
        math.exp(-min(abs(time - start) for time in starts) / scale),
        math.exp(-min(abs(time - end) for time in ends) / scale),
    )


def _match_recording_time(candidate: Candidate, period: Period) -> float:
    """Return 1 for a passage recorded within `period`, decaying to 0 on either side."""
    if math.isnan(time := candidate.passage.time):
        return 0.0
    start, end = period
    return math.exp(-max(start - time, time - end, 0) / min(max(end - start, DAY) / 4, 7 * DAY))


def apply_order(candidates: Sequence[Candidate], question: Question, order: str) -> None:
    """Raise the scores of the passages on the question's topic above the others, in chronological `order`."""
    top = max(candidates, key=lambda item: item.score)
    # The best passage may lack a minority of the topic's terms; the subject's name alone is no topic.
    topic = question.topic_stems & top.parsed.stems
    topic = topic if 2 * len(topic) > len(question.topic_stems) else question.topic_stems
    # An empty topic matches every passage, as it should for "What did we discuss most recently?".
    matches = [
        item
        for item in candidates
        if not math.isnan(item.start)
        and (item.score >= top.score - ORDER_MARGIN or (order != "earliest" and topic <= item.parsed.stems))
    ]
    if order == "upcoming":
        matches = [
            item
            for item in matches
            if item.has_event("planned", "starts") and item.end > item.passage.at < item.start + DAY
        ]
        matches.sort(key=lambda item: item.start)
    else:
        sign = -1 if order == "latest" else 1
        matches.sort(key=lambda item: (sign * min(item.end, item.passage.time), -item.score))
    promote_candidates(matches, top.score)


def promote_candidates(candidates: Sequence[Candidate], score: float) -> None:
    """Give `candidates` scores slightly above `score`, descending in the given order."""
    for index, candidate in enumerate(reversed(candidates), start=1):
        candidate.score = score + index * 1e-6
