"""Versions of one fact among whole notes, by the local models or by the user's judge and extractor."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, pairwise

import numpy as np

from perishable.embedders import Embedder, Vectors, embed_normalized
from perishable.errors import InputError
from perishable.facts.values import normalize_name
from perishable.text.cache import BatchCache
from perishable.text.custom import Extractor, Judge, Key
from perishable.text.languages import EnglishModels, MultilingualModels, Pair
from perishable.text.pairs import Comparison, PairClassifier
from perishable.text.sentences import parse_text

MAX_NOTE_LENGTH = 400  # characters; a longer text has too many facts to be replaced as a whole
MAX_NOTE_CLAIMS = 3
MAX_CUSTOM_LENGTH = 2_000  # characters of a text that a judge or an extractor is given
NEIGHBOR_COUNT = 8
COMPARED_COUNT = 3  # of a note's neighbors, besides the newest
MIN_COSINE = 0.25
MIN_LINK_PROBABILITY = 0.5

type Labels = tuple[list[int], list[int]]
type Link = tuple[int, int, Comparison]
"""The index of an older note, the index of a newer one, and their comparison."""
type Occurrences = Mapping[str, list[tuple[float, int]]]
"""Per distinct text, the time and index of each note that has it, oldest first."""

_COMPARISONS = {
    "replaces": Comparison(replaces=1.0),
    "repeats": Comparison(repeats=1.0),
    "adds": Comparison(),
    "unrelated": Comparison(),
}


class NoteComparator:
    """Finds and compares the versions among notes. See `TextModel` for the arguments."""

    def __init__(
        self,
        english: EnglishModels,
        multilingual: MultilingualModels,
        embedder: Embedder | None,
        judge: Judge | None,
        extractor: Extractor | None,
        cache_size: int,
    ) -> None:
        self.has_custom_rules = judge is not None or extractor is not None
        self.english = PairClassifier(english, cache_size)
        self.multilingual = PairClassifier(multilingual, cache_size)
        self._is_english = english.is_english
        self._embed = embedder and BatchCache("embedder", partial(_embed_rows, embedder), cache_size)
        self._judge = judge and BatchCache("judge", partial(_call_judge, judge), cache_size)
        self._extract = extractor and BatchCache("extractor", partial(_extract_keys, extractor), cache_size)

    def get_classifier(self, *texts: str) -> PairClassifier:
        """Return the English classifier if all `texts` are English, and otherwise the multilingual one."""
        return self.english if all(map(self._is_english, texts)) else self.multilingual

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Return a unit vector per text, from the user's embedder or else from MiniLM."""
        return np.array(
            self._embed(texts) if self._embed else [item.vector for item in self.english.models.encode(texts)]
        )

    def find_links(self, texts: Sequence[str], times: Sequence[float], anchors: int | None) -> list[Link]:
        """Return the compared pairs of notes. With `anchors`, only those reachable from the first notes."""
        occurrences = _group_occurrences(texts, times)
        notes = {text: rows for text, rows in occurrences.items() if self._is_comparable(text)}
        if len({time for rows in notes.values() for time, _ in rows}) < 2:
            return list(_expand_links(occurrences, {}))
        compare = self._judge or self._compare_notes
        if self._extract:
            keys = {text: key for text, key in zip(notes, self._extract(list(notes)), strict=True) if key}
            pairs = _find_key_pairs(notes, keys)
            compare = self._judge or partial(_compare_keys, keys)
        elif self._judge:
            pairs = _find_neighbor_pairs(notes, self.embed(list(notes)), lambda pairs: [1] * len(pairs))
        else:
            pairs = _find_neighbor_pairs(notes, self.embed(list(map(_join_claims, notes))), self._score_notes)
        distinct_pairs = [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]
        comparisons = _compare_reachable_pairs(distinct_pairs, set(texts[:anchors]), compare)
        return list(_expand_links(occurrences, comparisons))

    def _is_comparable(self, text: str) -> bool:
        if self.has_custom_rules:
            return len(text) <= MAX_CUSTOM_LENGTH
        return (
            0 < len(parse_text(text).claims) <= MAX_NOTE_CLAIMS and len(_join_claims(text)) <= MAX_NOTE_LENGTH
        )

    def _score_notes(self, pairs: list[Pair]) -> list[float]:
        plain_pairs = ((_join_claims(older), _join_claims(newer)) for older, newer in pairs)
        return [self.get_classifier(*pair).score_relatedness([pair])[0] for pair in plain_pairs]

    def _compare_notes(self, pairs: list[Pair]) -> list[Comparison]:
        """Compare each claim of the older note with the newer note. The least affected claim decides."""
        groups = [
            [(claim.text, _join_claims(newer)) for claim in parse_text(older).claims]
            for older, newer in pairs
        ]
        results: dict[Pair, Comparison] = {}
        for classifier in (self.english, self.multilingual):
            batch = [pair for group in groups for pair in group if self.get_classifier(*pair) is classifier]
            results.update(zip(batch, classifier.compare(batch), strict=True))
        comparisons = []
        for (older, newer), group in zip(pairs, groups, strict=True):
            linked = min(sum(results[pair]) for pair in group)
            repeats = min(results[pair].repeats for pair in group)
            # Notes that differ only in markup may differ in a link target, so the newer confirms nothing.
            repeats *= _join_claims(older) != _join_claims(newer)
            comparisons.append(Comparison(linked - repeats, repeats))
        return comparisons


def assign_labels(times: Sequence[float], links: Sequence[Link]) -> Labels:
    """Return a concept and a value label per note. Each note joins the concept of its earliest successor."""
    concepts, values = list(range(len(times))), list(range(len(times)))
    links = sorted(
        (link for link in links if sum(link[2]) >= MIN_LINK_PROBABILITY), key=lambda link: times[link[1]]
    )
    successors = {older: newer for older, newer, _ in reversed(links)}
    for older in sorted(successors, key=times.__getitem__, reverse=True):
        concepts[older] = concepts[successors[older]]
    for older, newer, comparison in links:
        if concepts[older] == concepts[newer] and comparison.repeats > 2 * comparison.replaces:
            values[newer] = values[older]
    return concepts, values


def _group_occurrences(texts: Sequence[str], times: Sequence[float]) -> Occurrences:
    """Return the occurrences of the texts that are dated and not blank."""
    occurrences = defaultdict(list)
    for time, index in sorted((time, index) for index, time in enumerate(times) if not math.isnan(time)):
        if texts[index].strip():
            occurrences[texts[index]].append((time, index))
    return dict(occurrences)


def _find_neighbor_pairs(
    occurrences: Occurrences, vectors: Vectors, score_pairs: Callable[[list[Pair]], Sequence[float]]
) -> Iterator[Pair]:
    """Yield each text with the most related of its nearest later neighbors, and with the newest of them.

    `vectors` has a unit row per text. Pairs to which `score_pairs` gives no positive score are omitted.
    """
    texts = list(occurrences)
    first_times, last_times = np.array([(rows[0][0], rows[-1][0]) for rows in occurrences.values()]).T
    for batch in map(list, batched(range(len(texts)), 256, strict=False)):
        cosines = np.where(last_times > first_times[batch, None], vectors[batch] @ vectors.T, -1)
        cosines[range(len(batch)), batch] = -1
        for index, row in zip(batch, cosines, strict=True):
            similar = np.flatnonzero(row >= MIN_COSINE)
            nearest = similar[np.argsort(-row[similar], kind="stable")[:NEIGHBOR_COUNT]]
            pairs = [(texts[index], texts[neighbor]) for neighbor in nearest]
            scores = {pair: score for pair, score in zip(pairs, score_pairs(pairs), strict=True) if score > 0}
            related = sorted(scores, key=lambda pair: -scores[pair])
            yield from related[:COMPARED_COUNT]
            yield from sorted(related, key=lambda pair: occurrences[pair[1]][-1])[-1:]


def _find_key_pairs(occurrences: Occurrences, keys: Mapping[str, Key]) -> Iterator[Pair]:
    """Yield each text with the next and the newest text that has its subject and predicate."""
    versions = defaultdict(list)
    for _, text in sorted((time, note) for note in keys for time, _ in occurrences[note]):
        versions[keys[text][:2]].append(text)
    for texts in versions.values():
        for older, newer in pairwise(texts):
            yield from [(older, newer), (older, texts[-1])]


def _compare_reachable_pairs(
    pairs: Sequence[Pair], anchors: set[str], compare: Callable[[list[Pair]], list[Comparison]]
) -> dict[Pair, Comparison]:
    """Compare the `pairs` that include one of `anchors`, or a text that is linked to one."""
    comparisons: dict[Pair, Comparison] = {}
    while batch := [pair for pair in pairs if pair not in comparisons and not anchors.isdisjoint(pair)]:
        comparisons.update(zip(batch, compare(batch), strict=True))
        anchors = {text for pair in batch if sum(comparisons[pair]) >= MIN_LINK_PROBABILITY for text in pair}
    return comparisons


def _expand_links(occurrences: Occurrences, comparisons: Mapping[Pair, Comparison]) -> Iterator[Link]:
    """Yield a link from each note to the next occurrence of its own text and of each compared text."""
    repetitions = {(text, text): Comparison(repeats=1.0) for text in occurrences}
    for (older, newer), comparison in {**comparisons, **repetitions}.items():
        for time, index in occurrences[older]:
            position = bisect_right(occurrences[newer], (time, math.inf))
            if position < len(occurrences[newer]):
                yield index, occurrences[newer][position][1], comparison


def _join_claims(text: str) -> str:
    return " ".join(claim.text for claim in parse_text(text).claims)


def _extract_keys(extractor: Extractor, texts: list[str]) -> list[Key | None]:
    """Return the normalized key of each text, or None if it has none or one of its fields is blank."""
    keys = (
        key and (key[0].strip(), normalize_name(key[1]), normalize_name(str(key[2])))
        for key in extractor(texts)
    )
    return [key if key and all(key) else None for key in keys]


def _compare_keys(keys: dict[str, Key], pairs: list[Pair]) -> list[Comparison]:
    return [_COMPARISONS["repeats" if keys[older] == keys[newer] else "replaces"] for older, newer in pairs]


def _call_judge(judge: Judge, pairs: list[Pair]) -> list[Comparison]:
    relations = list(judge(pairs))
    for relation in relations:
        if str(relation) not in _COMPARISONS:
            raise InputError(
                f"The judge returned {relation!r:.80}; expected one of {', '.join(_COMPARISONS)}."
            )
    return [_COMPARISONS[relation] for relation in relations]


def _embed_rows(embedder: Embedder, texts: list[str]) -> list[Vectors]:
    # A cached view would keep its whole batch in memory.
    return [row.copy() for row in embed_normalized(embedder, texts)]
