"""Answers from an index that was frozen two years ago: plain retrieval, the guard, and re-acquisition.

Usage: python tests/benchmarks/frozen_index.py REVISIONS_JSONL_XZ...

Each file has a line `{"source", "time", "content"}` for each real revision of a document. A question is 70%
of the words of a sentence in today's version of a document that the index holds. The answer quotes the most
similar sentence of the retrieved chunks, and is right if it is today's sentence. Retrieval is by TF-IDF.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from functools import cache
from pathlib import Path

import pandas as pd
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_text_splitters import MarkdownTextSplitter
from sklearn.feature_extraction.text import TfidfVectorizer

from perishable import Freshness, StaleEvidenceError
from perishable.documents import LocalFiles
from perishable.text.shingles import ShingledText
from perishable.text.tokenization import split_sentences
from perishable_langchain import FreshRetriever, guard

QUESTION_COUNT, FROZEN_DAYS, THRESHOLDS = 300, 730, (0.5, 0.8)
SPLITTER = MarkdownTextSplitter(chunk_size=800, chunk_overlap=100)


class TfidfRetriever(BaseRetriever):
    chunks: list
    vectorizer: object = None
    matrix: object = None

    @classmethod
    def from_snapshot(cls, snapshot):
        chunks = [
            Document(text, metadata={"source": row.source, "last_modified": row.time.isoformat()})
            for row in snapshot.itertuples()
            for text in SPLITTER.split_text(row.content)
        ]
        return cls(chunks=chunks)

    def apply_update(self, update):
        kept = [chunk for chunk in self.chunks if chunk.metadata["source"] != update.document]
        self.chunks = kept + [Document(text, metadata=update.metadata) for text in update.texts]
        self.matrix = self.vectorizer.transform(chunk.page_content for chunk in self.chunks)

    def _get_relevant_documents(self, query, *, run_manager):
        if self.vectorizer is None:
            self.vectorizer = TfidfVectorizer(sublinear_tf=True)
            self.matrix = self.vectorizer.fit_transform(chunk.page_content for chunk in self.chunks)
        scores = (self.matrix @ self.vectorizer.transform([query]).T).toarray().ravel()
        return [self.chunks[index] for index in (-scores).argsort()[:50]]


def split_file(path):
    return SPLITTER.split_text(path.read_text(encoding="utf-8"))


@cache
def get_sentences(text):
    return [ShingledText(sentence) for sentence in split_sentences(text)]


def quote_sentence(hits, question):
    words = set(question.split())
    sentences = (sentence for hit in hits[:4] for sentence in get_sentences(hit.page_content))
    best = max(
        sentences,
        key=lambda sentence: len(words & sentence.vocabulary) / len(words | sentence.vocabulary),
        default=None,
    )
    return best.text if best else ""


def get_snapshot(revisions, time):
    return revisions[revisions.time <= time].groupby("source").tail(1).dropna(subset="content")


def write_snapshot(snapshot, directory):
    for row in snapshot.itertuples():
        path = directory / row.source
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(row.content, encoding="utf-8")
        os.utime(path, (row.time.timestamp(), row.time.timestamp()))


def build_questions(snapshot):
    rng = random.Random(0)
    chunks = (text for content in snapshot.content for text in SPLITTER.split_text(content))
    sentences = [
        sentence.words
        for text in chunks
        for sentence in get_sentences(text)
        if 10 <= len(sentence.words) <= 40
    ]
    sample = rng.sample(sentences, min(QUESTION_COUNT, len(sentences)))
    return [(" ".join(word for word in words if rng.random() < 0.7), words) for words in sample]


def score_answers(answer, questions):
    counts = Counter(right=0, wrong=0, abstained=0)
    for question, expected in questions:
        try:
            counts["right" if ShingledText(answer(question)).words == expected else "wrong"] += 1
        except StaleEvidenceError:
            counts["abstained"] += 1
    return {name: count / len(questions) for name, count in counts.items()}


def score_guard(frozen, questions, now, threshold, local_files):
    fetched = []

    def fetch_document(requests):
        fetched.append(requests[0].document)
        return local_files(requests)

    retriever = FreshRetriever(
        retriever=frozen, freshness=Freshness(threshold=threshold, clock=lambda: now), k=4
    )
    chain = RunnableLambda(lambda question: quote_sentence(retriever.invoke(question), question))
    guarded = guard(chain, on_stale="raise", reacquire=local_files and fetch_document, cooldown=3600)
    return score_answers(guarded.invoke, questions) | {"fetches": len(fetched)}


def score_corpus(path, directory):
    revisions = pd.read_json(path, lines=True, dtype=False)
    revisions["time"] = pd.to_datetime(revisions.time, utc=True)
    now = revisions.time.max().to_pydatetime() + timedelta(days=1)
    old, new = get_snapshot(revisions, now - timedelta(days=FROZEN_DAYS)), get_snapshot(revisions, now)
    write_snapshot(new, directory)
    questions = build_questions(new[new.source.isin(old.source)])
    frozen, current = TfidfRetriever.from_snapshot(old), TfidfRetriever.from_snapshot(new)
    rows = {
        name: score_answers(
            lambda text, retriever=retriever: quote_sentence(retriever.invoke(text), text), questions
        )
        | {"fetches": fetch_count}
        for name, retriever, fetch_count in (
            ("plain retrieval", frozen, 0),
            ("re-index all", current, len(new)),
        )
    }
    local_files = LocalFiles(directory, load=split_file)
    for threshold in THRESHOLDS:
        rows[f"guard, threshold {threshold}"] = score_guard(frozen, questions, now, threshold, None)
        rows[f"reacquire, threshold {threshold}"] = score_guard(
            frozen, questions, now, threshold, local_files
        )
    updating = LocalFiles(directory, load=split_file, update=frozen.apply_update)
    rows[f"reacquire and update, threshold {threshold}"] = score_guard(
        frozen, questions, now, threshold, updating
    )
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    tables = {}
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as directory:
            tables[path.name] = score_corpus(path, Path(directory))
    table = pd.concat(tables)
    print(
        table.round(3),
        "\nMean over the corpora",
        table.groupby(level=1, sort=False).mean().round(3),
        sep="\n",
    )
