"""Version selection and half-lives for text that has a date but no subject or predicate."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from perishable.embedders import MINILM, Embedder, Vectors
from perishable.embedders.pretrained import ModelSource
from perishable.errors import InputError
from perishable.facts.arrays import Floats
from perishable.facts.timestamps import TimeParser
from perishable.text.custom import Extractor, Judge
from perishable.text.half_life import ExampleIds, compute_half_lives
from perishable.text.languages import (
    MULTILINGUAL_ENCODER,
    NLI_MODEL,
    RERANKER,
    Encoding,
    EnglishModels,
    MultilingualModels,
    Reranker,
    to_logits,
)
from perishable.text.linking import MAX_NOTE_LENGTH, Labels, NoteComparator, assign_labels
from perishable.text.sentences import find_stated_time, parse_text

SPEAKER_KEYS = ("speaker", "sender", "role")

_UNPUNCTUATED_QUESTION = re.compile(
    r"(?:(?:\w+ )?(?:who|whom|whose|what|which|when|where|why|how)"
    r"|is|are|was|were|do|does|did|can|has|have)\b[^.!]*$",
    re.IGNORECASE,
)


class TextModel:
    """Handles facts without keys when passed as `Freshness(text=...)`. Thread-safe; models load on first use.

    For a question, it reranks the candidates, finds the sentence of each that answers, and estimates the
    probability p that a newer passage replaces an older one. The older passage's validity is multiplied by
    1 - p. From p = 0.25, or 0.1 in a near-tie, the newer passage ranks first. From 0.9 a one-sentence note
    is superseded.

    A model argument is a Hugging Face hub name, a local directory, or a loaded sentence-transformers object.

    Args:
        embedder: Finds a note's neighbors when there is no question, in place of MiniLM.
        judge: Classifies (older, newer) pairs in place of the local models. See `judge_from`.
        extractor: Gives each note a subject, a predicate and a value. Notes with the same subject and
            predicate are versions of one fact, unless a `judge` disagrees. See `extractor_from`.
        cache_size: The number of results to cache per model.
        reranker: Any relevance cross-encoder, or a function from (question, passage) pairs to scores.
        rerank: If False, the hits' own scores are used as they are, for hits that you have already reranked.
        encoder: A copy of `sentence-transformers/all-MiniLM-L6-v2`.
        nli_model: A copy of `cross-encoder/nli-deberta-v3-xsmall`.
        multilingual_encoder: A copy of `sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2`.
        device: A PyTorch device. By default a GPU if there is one, and otherwise 8-bit ONNX Runtime.
        speaker_key: The metadata key that names the speaker; by default `speaker`, `sender` or `role`.
            Passages of different speakers never replace or confirm each other.
    """

    def __init__(
        self,
        embedder: Embedder | None = None,
        judge: Judge | None = None,
        extractor: Extractor | None = None,
        cache_size: int = 10_000,
        *,
        reranker: ModelSource | Reranker | None = None,
        rerank: bool = True,
        encoder: ModelSource | None = None,
        nli_model: ModelSource | None = None,
        multilingual_encoder: ModelSource | None = None,
        device: str | None = None,
        speaker_key: str | None = None,
    ) -> None:
        if cache_size < 0:
            raise InputError(f"cache_size must be 0 or more, got {cache_size}.")
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        self.is_custom = (
            any(part is not None for part in (embedder, judge, extractor, reranker, speaker_key))
            or not rerank
        )
        self.rerank, self.speaker_keys = rerank, (speaker_key,) if speaker_key else SPEAKER_KEYS
        score: Reranker = RERANKER.with_source(reranker, device).compute_outputs
        if callable(reranker) and not hasattr(reranker, "transformers_model"):
            score = lambda pairs: to_logits(reranker(pairs))  # noqa: E731
        self._english = EnglishModels(
            MINILM.with_source(encoder, device), score, NLI_MODEL.with_source(nli_model, device), cache_size
        )
        self._multilingual = MultilingualModels(
            MULTILINGUAL_ENCODER.with_source(multilingual_encoder, device),
            None if reranker is None else score,
            cache_size,
        )
        self.comparator = NoteComparator(
            self._english, self._multilingual, embedder, judge, extractor, cache_size
        )

    def __reduce__(self) -> tuple[Callable[[], TextModel], tuple[()]]:
        """Pickle and copy the constructor's arguments only, not the caches and their locks."""
        return partial(type(self), **self._arguments), ()

    def link(self, texts: Sequence[str], times: Sequence[float], anchors: int | None = None) -> Labels:
        """Return a concept and a value label for each note, each as the index of a representative note.

        Versions of one fact share a concept, and those that repeat one another also share a value.

        Args:
            texts: Notes of one scope.
            times: POSIX timestamps. A note whose time is NaN is linked to nothing.
            anchors: If given, only the links that are reachable from the first `anchors` notes are found.
        """
        _validate_lengths(texts, times)
        return assign_labels(times, self.comparator.find_links(texts, times, anchors))

    def half_lives(self, texts: Sequence[str], question: str | None = None) -> Floats:
        """Return the half-life in days of each statement, or of the answer to each question.

        The result is NaN for a text without letters. A `question` that they answer has 40% of the weight.
        """
        if not len(texts):
            return np.zeros(0)
        scores = np.array([encoding.half_life_scores for encoding in self._encode(texts)])
        question_scores = (
            self._encode([question.rstrip(" ?") + "?"])[0].half_life_scores if question else None
        )
        has_letters = [any(map(str.isalpha, _to_plain_note(text))) for text in texts]
        return np.where(has_letters, compute_half_lives(scores, question_scores), np.nan)

    def landmarks(self, texts: Sequence[str]) -> list[ExampleIds]:
        """Return the ids of the training examples nearest to each English text. Similar texts share most."""
        return [encoding.example_ids for encoding in self._encode(texts)]

    def valid_until(
        self, texts: Sequence[str], times: Sequence[float], calendar: TimeParser | None = None
    ) -> Floats:
        """Return the end that each text states for itself as a POSIX timestamp, or infinity."""
        _validate_lengths(texts, times)
        events = (
            find_stated_time(parse_text(text), time, calendar or TimeParser())
            for text, time in zip(texts, times, strict=True)
        )
        return np.array(
            [
                event.end.timestamp()
                if event and event.end and event.kind in ("ends", "period")
                else math.inf
                for event in events
            ]
        )

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Return a unit vector per text, from `embedder` or else from MiniLM."""
        return self.comparator.embed(texts)

    def _encode(self, texts: Sequence[str]) -> list[Encoding]:
        notes = list(map(_to_plain_note, texts))
        return [
            encoding
            if encoding.is_english or self._english.is_english(note)
            else self._multilingual.encode([note])[0]
            for note, encoding in zip(notes, self._english.encode(notes), strict=True)
        ]


def _to_plain_note(text: str) -> str:
    """Return the start of `text` without markup, and with the question mark that a question may lack."""
    note = " ".join(sentence.text for sentence in parse_text(text).sentences[:10])[:MAX_NOTE_LENGTH]
    return note.rstrip(" ?") + "?" if _UNPUNCTUATED_QUESTION.match(note) else note


def _validate_lengths(texts: Sequence[str], times: Sequence[float]) -> None:
    if len(texts) != len(times):
        raise InputError(f"Got {len(texts)} texts but {len(times)} times. Use NaN for an undated text.")
