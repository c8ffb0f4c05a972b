"""Version selection: which passages compete, and the status, validity and order that follow."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from perishable.text.pairs import Comparison, PairClassifier
from perishable.text.passages import Passage, PassageQuery
from perishable.text.questions import Question
from perishable.text.relevance import Candidate, promote_candidates, rank_sentences

CLOSE_MARGIN = 5.0  # logits below the best passage
MAX_CLOSE_COUNT = 6  # besides the two newest
TOP_COUNT = 3  # of the reranker's and of the store's order, which are rivals at any margin
MAX_PAIRS = 5  # per query, besides each rival's pair with its newest related rival

MIN_PROBABILITY = 0.1  # a lower replacement probability is ignored
REORDER_PROBABILITY = 0.25  # a wrong reordering loses no passage, so suspicion suffices
TIE_MARGIN = 3.0  # logits, within which `MIN_PROBABILITY` suffices for a question about the present
CONFIRM_PROBABILITY = 0.5
SUPERSEDE_PROBABILITY = 0.9

_CORRECTION = re.compile(
    r"\b(?:correction|erratum|typo|misspoke|by mistake|(?:was|were) always)\b", re.IGNORECASE
)
_EFFECTIVE_CLAUSE = re.compile(r"^(?:from|as of|starting|beginning)\b|\beffect(?:ive)?\b", re.IGNORECASE)


class VersionPair(NamedTuple):
    """A comparison of two passages. If `only_reorders`, `older` loses no validity."""

    older: Candidate
    newer: Candidate
    comparison: Comparison = Comparison()
    only_reorders: bool = False

    @property
    def sentences(self) -> tuple[str, str]:
        return self.older.sentence.text, self.newer.sentence.text


def find_version_pairs(
    candidates: Sequence[Candidate],
    question: Question,
    classifier: PairClassifier,
    neighbors: Sequence[Candidate] = (),
) -> list[VersionPair]:
    """Return the pairs among the best `candidates` that are worth comparing, and select their sentences."""
    dated = [item for item in candidates if not math.isnan(item.passage.time)]
    ranked = sorted(dated, key=lambda item: -item.score)
    close = [item for item in ranked if item.score >= ranked[0].score - CLOSE_MARGIN]
    # Among many versions of one fact, the current one need not be among the best matches.
    close[MAX_CLOSE_COUNT:] = sorted(close[MAX_CLOSE_COUNT:], key=lambda item: item.passage.time)[-2:]
    # An update that is worded differently can score far below the passage that it replaces.
    updates = [item for item in neighbors if close and item.passage.time > close[0].passage.time]
    updates = [item for item in updates if item.parsed.stems & close[0].sentence.stems][:TOP_COUNT]
    rank_sentences(updates, question)
    rivals = dict.fromkeys([*close, *ranked[:TOP_COUNT], *dated[:TOP_COUNT], *updates])
    by_time = [
        sorted((first, second), key=lambda item: item.passage.time)
        for first, second in combinations(rivals, 2)
        if first in close and first.passage.time != second.passage.time and first.speaker == second.speaker
    ]
    _select_sentences(list(dict.fromkeys(item for pair in by_time for item in pair)), question, classifier)
    pairs = [orient_pair(*pair, asks_for_state=not question.is_past_tense) for pair in by_time]
    pairs = [item for item in pairs if item.newer.sentence.is_assertion or not item.newer.parsed.claims]
    scores = classifier.score_relatedness([pair.sentences for pair in pairs])
    # The filter misses one update in ten, so the two best passages may still change their order.
    top_pair = set() if question.is_past_tense else set(close[:2])
    related = [
        item._replace(only_reorders=item.only_reorders or score <= 0)
        for item, score in zip(pairs, scores, strict=True)
        if score > 0 or {item.older, item.newer} == top_pair
    ]
    newest = {item.older: item for item in sorted(related, key=lambda item: item.newer.passage.time)}
    return list(dict.fromkeys([*related[:MAX_PAIRS], *newest.values()]))


def orient_pair(earlier: Candidate, later: Candidate, *, asks_for_state: bool = True) -> VersionPair:
    """Return the pair in the order of the information it gives, which may not be the recording order.

    A question or a quotation is not newer than an assertion. If `asks_for_state`, neither is a statement
    about a time before `earlier` was recorded.
    """
    is_historical = later.has_event("past") and later.end <= earlier.passage.time and earlier.event is None
    if earlier.sentence.is_assertion > later.sentence.is_assertion or (is_historical and asks_for_state):
        return VersionPair(later, earlier, only_reorders=True)
    return VersionPair(earlier, later, only_reorders=is_historical or not earlier.sentence.is_assertion)


def _select_sentences(rivals: list[Candidate], question: Question, classifier: PairClassifier) -> None:
    """Let the reranker choose each rival's answering sentence, where shared terms leave two options."""
    options = {item: item.ranked_sentences[:2] for item in rivals if _has_two_answers(item, question)}
    pairs = [(question.text, sentence.text) for sentences in options.values() for sentence in sentences]
    scores = dict(zip(pairs, classifier.models.score_relevance(pairs), strict=True))
    for rival, sentences in options.items():
        sentences.sort(key=lambda sentence: -scores[question.text, sentence.text] - 2 * sentence.is_assertion)
        rival.ranked_sentences[:2] = sentences
        vars(rival).pop("event", None)


def _has_two_answers(candidate: Candidate, question: Question) -> bool:
    """Return whether the second of the ranked sentences is an assertion that shares a query term."""
    return any(item.is_assertion and item.stems & question.stems for item in candidate.ranked_sentences[1:2])


def apply_event_time(candidate: Candidate, question: Question | None, query: PassageQuery) -> None:
    """Set the interval in which a passage holds from the time that its answering sentence states."""
    passage = candidate.passage
    if (question and question.is_retrospective) or candidate.event is None:
        return
    if candidate.has_event("ends", "period", "planned"):
        passage.valid_until = min(passage.valid_until, candidate.end)
    if candidate.has_event("starts", "period") and candidate.start > passage.time:
        passage.confirmed = max(passage.confirmed, min(candidate.start, passage.at))
        if question is None or _EFFECTIVE_CLAUSE.search(candidate.sentence.text):
            _defer_passage(candidate, question, query)


def apply_comparisons(pairs: Sequence[VersionPair], question: Question | None, query: PassageQuery) -> None:
    """Set the successor, the confirmation time and the score of the passages in `pairs`."""
    # Newest first, so that a confirmation propagates through repetitions.
    for older, newer, comparison, only_reorders in sorted(pairs, key=lambda item: -item.older.passage.time):
        is_confirmed = comparison.repeats >= CONFIRM_PROBABILITY and len(older.parsed.claims) == 1
        if is_confirmed and not only_reorders and not newer.has_event("planned"):
            times = (
                time for time in (newer.passage.confirmed, newer.passage.time) if time <= older.passage.at
            )
            older.passage.confirmed = max(older.passage.confirmed, *times, -math.inf)
    is_about_present = question is not None and not question.is_past_tense
    # Oldest first, so that the newest of several versions ends up with the highest score.
    for pair in sorted(pairs, key=lambda item: (item.older.passage.time, item.newer.passage.time)):
        older, newer, (probability, _), only_reorders = pair
        # Chunks of documents have been matched by their wording, which is more reliable. A temporary state
        # and a lasting one, such as a week in a hotel and a job, rarely replace each other.
        had_ended = older.passage.valid_until <= newer.passage.time and newer.event is None
        is_temporary = newer.start <= older.passage.at < newer.passage.valid_until < math.inf
        needs_certainty = older.passage.basis == "prior" or had_ended or (is_temporary and not older.event)
        if probability < (SUPERSEDE_PROBABILITY if needs_certainty else MIN_PROBABILITY):
            continue
        # An expired note makes the guard abstain, so it yields only to one that has its query terms.
        if (
            had_ended
            and question
            and probability < 1
            and question.stems & older.sentence.stems - newer.sentence.stems
        ):
            continue
        start = older.passage.time if _CORRECTION.search(newer.passage.text[:1000]) else newer.start
        first, second = newer, older
        if start <= older.passage.at:
            if not only_reorders:
                _set_successor(older, newer, probability, start, is_whole_note=question is None)
        elif probability >= REORDER_PROBABILITY and not _asks_about_future(newer, question, query):
            first, second = older, newer
            if newer.has_event("starts", "period"):
                _defer_passage(newer, question, query)
        is_tie = first is newer and is_about_present and older.score - newer.score < TIE_MARGIN
        if (probability >= REORDER_PROBABILITY or is_tie) and first.score <= second.score:
            promote_candidates([first], second.score)


def prefer_earlier_versions(pairs: Sequence[VersionPair], *, oldest_first: bool) -> None:
    """Rank replaced passages before their successors, for a question about what a fact used to be."""
    # The question presupposes a change, so little evidence of one suffices.
    versions = [item for item in pairs if item.comparison.replaces >= MIN_PROBABILITY]
    if versions:
        replaced = sorted(
            {item.older for item in versions},
            key=lambda item: (item.passage.time, item.passage.row),
            reverse=not oldest_first,
        )
        promote_candidates(replaced, max(candidate.score for item in versions for candidate in item[:2]))


def get_representative(passage: Passage) -> Passage:
    """Return the passage that an earlier stage has chosen to be returned in place of `passage`."""
    visited = {passage}
    while (
        target := passage.duplicate_of or (passage.is_superseded and passage.successor)
    ) and target not in visited:
        visited.add(passage := target)
    return passage


def reassign_relevance(candidates: Sequence[Candidate]) -> None:
    """Permute the passages' relevance into the order of their scores, which keeps the store's scale."""
    lowest = min(item.passage.relevance for item in candidates if item.passage.relevance > -math.inf)
    values = sorted((max(item.passage.relevance, lowest) for item in candidates), reverse=True)
    upper_bound = math.inf
    for candidate, value in zip(sorted(candidates, key=lambda item: -item.score), values, strict=True):
        candidate.passage.relevance = upper_bound = min(value, math.nextafter(upper_bound, -math.inf))
        candidate.passage.is_ranked = True


def _set_successor(
    older: Candidate, newer: Candidate, probability: float, start: float, *, is_whole_note: bool
) -> None:
    passage = older.passage
    if probability < passage.replacement_probability and probability < SUPERSEDE_PROBABILITY:
        return
    if probability >= 0.5:
        newer.predecessors.append(older)
    if newer.passage.time > passage.at:  # a backdated change or a correction
        newer.passage.valid_from = start
    sentence = (
        newer.passage.text if len(newer.parsed.sentences) == 1 or is_whole_note else newer.sentence.text
    )
    # Other claims of the passage, and a dated past event, remain true. A plan may not have been carried out.
    can_supersede = (
        (is_whole_note or len(older.parsed.claims) == 1)
        and not older.has_event("past")
        and not newer.has_event("planned")
    )
    if probability == 1 or (probability >= SUPERSEDE_PROBABILITY and can_supersede):
        passage.supersede(newer.passage, sentence)
    elif not passage.is_superseded:
        passage.successor, passage.replacing_sentence = newer.passage, sentence
        passage.replacement_probability = probability


def _defer_passage(candidate: Candidate, question: Question | None, query: PassageQuery) -> None:
    """Make a note `future` until its stated start, unless the question is about that time."""
    if len(candidate.parsed.claims) == 1 and not _asks_about_future(candidate, question, query):
        candidate.passage.valid_from = max(candidate.passage.valid_from, candidate.start)


def _asks_about_future(candidate: Candidate, question: Question | None, query: PassageQuery) -> bool:
    if query.period:
        return query.period[1] >= candidate.start
    return question is not None and question.is_prospective
