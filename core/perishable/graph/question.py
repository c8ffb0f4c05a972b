"""Entity linking and predicate matching for a question."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from perishable.embedders import Embedder, embed_normalized
from perishable.facts.arrays import Array, Floats, Ints
from perishable.facts.table import FactTable
from perishable.facts.values import normalize_name, to_name
from perishable.graph.events import Events
from perishable.text.terms import extract_terms

# Scripts without spaces give a word for each character. "C", "C#" and "C++" are three names.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff_]+[+#]*")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_STEM_PREFIX_LENGTH = 5  # so that "founder" matches "founded"
_TEXT_SAMPLE_SIZE, _MIN_STEM_FREQUENCY = 30, 0.3
_MIN_COSINE = 0.35  # between a word and a predicate that it may stand for


@dataclass(frozen=True)
class Question:
    """A parsed question.

    Attributes:
        entities: The indices of the entities that it names.
        counts: The number of occurrences of each of its other stems.
        matches: By predicate and stem: 1 for a lexical match, otherwise the cosine similarity or 0.
    """

    entities: Ints
    counts: Ints
    matches: Floats

    def is_explained_by(self, predicates: list[int]) -> bool:
        """Return whether `predicates` match every occurrence of every stem."""
        return bool((self.matches[predicates].sum(axis=0) >= self.counts).all())

    def score_extensions(self, predicates: list[int]) -> Floats:
        """Return, for each possible next predicate, the stems matched by it and `predicates`."""
        is_matched = self.matches.any(axis=0)  # most stems of a long question are not
        matches, counts = self.matches[:, is_matched], self.counts[is_matched]
        # Each time that a word occurs, it counts for the one hop that matches it best.
        hops = np.stack(np.broadcast_arrays(*matches[predicates], matches), axis=1)
        counted = np.arange(len(predicates), -1, -1)[:, None] < counts
        scores: Floats = (np.sort(hops, axis=1) * counted).sum(axis=(1, 2))
        return scores

    @property
    def max_score(self) -> int:
        """The highest score that a path can reach, including the other named entities."""
        return int(self.counts.sum()) + len(self.entities) - 1


class QuestionParser:
    """Lookup tables for the entity names and the predicate stems of `facts`."""

    def __init__(self, events: Events, facts: FactTable, triples: Ints, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._names = list(events.entity_names)
        self._entities: dict[tuple[str, ...], list[int]] = {}
        for entity in np.unique(triples[:, ::2]).tolist():
            words = tuple(_WORD.findall(normalize_name(self._names[entity])))
            self._entities.setdefault(words, []).append(entity)
        self._max_name_length = max(map(len, self._entities), default=0)

        self._phrases = [""] * len(events.predicates)
        self._predicates: dict[str, list[int]] = {}
        order = triples[:, 1].argsort(kind="stable")
        present, starts = np.unique(triples[order, 1], return_index=True)
        for predicate, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=False):
            sample = facts.take(rows[:: len(rows) // _TEXT_SAMPLE_SIZE + 1])
            phrase = _CAMEL_CASE_BOUNDARY.sub(" ", to_name(sample.get_scalars("predicate")[0]))
            self._phrases[predicate] = normalize_name(phrase.replace("_", " "))
            for stem in _extract_stem_set(phrase) | _find_frequent_stems(sample):
                self._predicates.setdefault(stem, []).append(predicate)

    def get_example_names(self) -> list[str]:
        return [self._names[entities[0]] for entities in list(self._entities.values())[:3]]

    def parse(self, question: str) -> Question:
        entities, other_words = self._extract_entities(to_name(question))
        stemmed = [(stem, word) for word in other_words for stem in sorted(_extract_stem_set(word))]
        counts, words = Counter(stem for stem, _ in stemmed), dict(stemmed)
        matches = np.zeros((len(self._phrases), len(counts)))
        for column, stem in enumerate(counts):
            matches[self._predicates.get(stem, []), column] = 1
        unmatched = matches.sum(axis=0) == 0
        if self._embedder is not None and entities and unmatched.any():
            unmatched_words = list(compress(words.values(), unmatched))
            cosines = self._predicate_vectors @ embed_normalized(self._embedder, unmatched_words).T
            matches[:, unmatched] = np.where(cosines >= _MIN_COSINE, np.minimum(cosines, 1), 0)
        return Question(np.unique(np.array(entities, np.int64)), np.array(list(counts.values())), matches)

    @cached_property
    def _predicate_vectors(self) -> Array:
        assert self._embedder is not None
        return embed_normalized(self._embedder, [phrase or "-" for phrase in self._phrases])

    def _extract_entities(self, question: str) -> tuple[list[int], list[str]]:
        """Return the entities that `question` names, by longest match, and its other words."""
        words = _WORD.findall(question)
        normalized = tuple(word.casefold() for word in words)
        entities, other_words, start = [], [], 0
        while start < len(words):
            ends = range(min(start + self._max_name_length, len(words)), start, -1)
            end = next((end for end in ends if normalized[start:end] in self._entities), start)
            if resolved := self._resolve_name(words[start:end], question, is_first_word=start == 0):
                entities += resolved
                start = end
            else:
                other_words.append(words[start])
                start += 1
        return entities, other_words

    def _resolve_name(self, words: list[str], question: str, is_first_word: bool) -> list[int]:
        """Return the entities whose name is `words`, preferring the question's spelling."""
        normalized = tuple(word.casefold() for word in words)
        candidates = self._entities[normalized] if words else []
        exact = [entity for entity in candidates if self._names[entity] in question]
        if extract_terms(" ".join(normalized)):
            return exact or candidates
        # "Who" and "us" are just words, where "WHO" and "US" are names.
        spelling = " ".join(words)
        return exact if spelling.isupper() or (spelling.istitle() and not is_first_word) else []


def _extract_stem_set(text: str) -> set[str]:
    return {term[:_STEM_PREFIX_LENGTH] for term in extract_terms(text)}


def _find_frequent_stems(facts: FactTable) -> set[str]:
    """Return the stems that are frequent in one predicate's texts, such as "work" for an employer."""
    rows = zip(*(facts.get_scalars(name) for name in ("text", "subject", "value")), strict=True)
    stem_sets = [
        _extract_stem_set(to_name(text)) - _extract_stem_set(f"{subject} {value}")
        for text, subject, value in rows
        if text
    ]
    counts = Counter(stem for stems in stem_sets for stem in stems)
    return {stem for stem, count in counts.items() if count >= _MIN_STEM_FREQUENCY * len(stem_sets)}
