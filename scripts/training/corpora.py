"""Searches over public benchmark corpora, as the text stage receives them."""

import json
import lzma
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from perishable.embedders import embed_normalized, local_embedder
from perishable.facts.timestamps import TimeParser
from perishable.focus import parse_focus
from perishable.text.passages import Passage
from perishable.text.questions import Question, parse_question
from perishable.text.relevance import Candidate
from perishable.text.sentences import parse_text

FETCH_COUNT = 50


class Search(NamedTuple):
    """A question with its candidates in the order of MiniLM's similarity, and their labels."""

    source: str
    group: int
    question: Question
    period: tuple[float, float] | None
    candidates: list[Candidate]
    relevant: set[Candidate]
    outdated: set[Candidate]


def read_searches(path, max_count):
    """Return the first `max_count` searches of a file with one corpus per line."""
    searches = []
    with lzma.open(path, "rt") as file:
        for corpus in map(json.loads, file):
            vectors = embed_normalized(local_embedder, [document["text"] for document in corpus["documents"]])
            for question in corpus["questions"]:
                searches.append(
                    _build_search(path.name.split(".")[0], len(searches), corpus, vectors, question)
                )
            if len(searches) >= max_count:
                break
    return searches[:max_count]


def _build_search(source, group, corpus, vectors, question):
    asked_at = _parse_time(question["asked_at"])
    similarities = vectors @ embed_normalized(local_embedder, [question["question"]])[0]
    candidates = {}
    for row in np.argsort(-similarities)[:FETCH_COUNT]:
        document = corpus["documents"][row]
        time = _parse_time(document["time"]).timestamp()
        passage = Passage(row=row, text=document["text"], metadata={}, time=time, at=asked_at.timestamp())
        passage.relevance = float(similarities[row])
        if (parsed := parse_text(passage.text)).sentences:
            candidates[document["id"]] = Candidate(passage, parsed, None, TimeParser())
    focus = parse_focus(question["question"], asked_at)
    period = (
        focus.start.timestamp() if focus.start else -np.inf,
        focus.end.timestamp() if focus.end else np.inf,
    )
    relevant, outdated = (
        {candidates[key] for key in question[field] if key in candidates}
        for field in ("relevant_ids", "outdated_ids")
    )
    parsed_question = parse_question(question["question"])
    return Search(
        source,
        group,
        parsed_question,
        period if focus.start or focus.end else None,
        list(candidates.values()),
        relevant,
        outdated,
    )


def _parse_time(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)
