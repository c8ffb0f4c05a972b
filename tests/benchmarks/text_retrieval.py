"""How often a relevant, current passage ranks first on public benchmarks, and what a query costs.

Usage: python tests/benchmarks/text_retrieval.py [--speed] CORPUS_JSONL_XZ ...

Each line of a file is a corpus with `documents` (id, text, time) and `questions` (question, asked_at,
relevant_ids, outdated_ids). Every method reorders the 50 passages that MiniLM finds. The decay rate is
chosen per file on its answers. With --speed, only the first 40 queries of each file are timed.
"""

import json
import lzma
import sys
import time
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from langchain_core.documents import Document

from perishable import Freshness
from perishable.embedders import embed_normalized, local_embedder
from perishable.text import TextModel
from perishable.text.languages import RERANKER
from perishable_langchain import FreshnessCompressor

FETCH_COUNT, RERANKED_COUNT, TIMED_COUNT = 50, 10, 40
DECAY_RATES = np.append(0, np.geomspace(1e-5, 20, 46))  # per day


class Search(NamedTuple):
    question: str
    asked_at: datetime
    hits: list[Document]
    relevant_ids: list[str]
    outdated_ids: list[str]


def parse_time(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def generate_searches(path):
    vectors = {}
    with lzma.open(path, "rt") as file:
        for corpus in map(json.loads, file):
            documents, questions = corpus["documents"], corpus["questions"]
            texts = [item["text"] for item in documents] + [item["question"] for item in questions]
            missing_texts = list(set(texts) - vectors.keys())
            vectors.update(zip(missing_texts, embed_normalized(local_embedder, missing_texts), strict=True))
            matrix = np.array([vectors[item["text"]] for item in documents])
            for item in questions:
                similarities = (matrix @ vectors[item["question"]]).tolist()
                ranked = sorted(zip(similarities, documents, strict=True), key=lambda pair: -pair[0])
                hits = [
                    Document(
                        row["text"], id=row["id"], metadata={"time": row["time"], "relevance_score": score}
                    )
                    for score, row in ranked[:FETCH_COUNT]
                ]
                yield Search(
                    item["question"],
                    parse_time(item["asked_at"]),
                    hits,
                    item["relevant_ids"],
                    item["outdated_ids"],
                )


def rank_hits(search, model):
    freshness = Freshness(text=model, clock=lambda: search.asked_at)
    return FreshnessCompressor(freshness=freshness, top_n=5).compress_documents(search.hits, search.question)


def score_search(search, model):
    """Return per method whether its first hit is relevant, and the status errors of `perishable`."""
    is_relevant = np.array([hit.id in search.relevant_ids for hit in search.hits])
    similarities = np.array([hit.metadata["relevance_score"] for hit in search.hits])
    ages = [search.asked_at - parse_time(hit.metadata["time"]) for hit in search.hits]
    age_days = np.array([age.total_seconds() / 86_400 for age in ages])
    decayed = np.log(similarities.clip(1e-9)) - DECAY_RATES[:, None] * age_days
    logits = RERANKER.compute_outputs(
        [(search.question, hit.page_content) for hit in search.hits[:RERANKED_COUNT]]
    )
    first = rank_hits(search, model)[0]
    is_right, is_current = first.id in search.relevant_ids, first.metadata["freshness"]["status"] == "current"
    return {
        "plain": is_relevant[0],
        "decay": is_relevant[decayed.argmax(axis=1)],
        "cross-encoder": is_relevant[logits.argmax()],
        "perishable": is_right,
        "right but not current": not is_current if is_right else np.nan,
        "outdated and current": is_current and first.id in search.outdated_ids
        if search.outdated_ids
        else np.nan,
    }


def score_file(path):
    model = TextModel()
    table = pd.DataFrame(score_search(search, model) for search in generate_searches(path))
    table["decay"] = np.vstack(table.decay).mean(axis=0).max()
    return {"questions": len(table), **(100 * table.astype(float).mean())}


def time_file(path):
    """Return the median milliseconds of a query with nothing cached, and of its repetition."""
    rows = []
    for search in islice(generate_searches(path), TIMED_COUNT):
        model, row = TextModel(), {}
        for name in ("uncached", "cached"):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            rank_hits(search, model)
            row |= {name: time.perf_counter() - wall_start, f"{name} CPU": time.process_time() - cpu_start}
        rows.append(row)
    return 1000 * pd.DataFrame(rows).median()


if __name__ == "__main__":
    measure = time_file if "--speed" in sys.argv else score_file
    paths = [Path(argument) for argument in sys.argv[1:] if argument != "--speed"]
    results = pd.DataFrame({path.name.split(".")[0]: measure(path) for path in paths}).T
    results.loc["mean"] = results.mean()
    print(results.round(1).to_string())
