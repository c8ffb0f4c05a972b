"""Temporal embeddings, reranking and the guard, apart and together, on dated questions from a real history.

    python tests/benchmarks/temporal.py history.csv.gz [--rows 3000] [--cache DIRECTORY] [--layers | --tune]

Subjects are split in three by a hash of their names: one part trains the projection, one is for `--tune`,
and the last is reported.
"""

import argparse
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from langchain_community.vectorstores import FAISS
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import RunnableLambda

from perishable import Freshness, StaleEvidenceError
from perishable.embedders import local_embedder
from perishable_langchain import FreshRetriever, TemporalEmbeddings, guard

CANDIDATES = 20
TRUNCATIONS = (256, 128, 64)
PREDICATES_PER_SUBJECT = 6
TEMPLATES = {"Y": "in {0:%Y}", "M": "in {0:%B %Y}", "D": "on {0.day} {0:%B %Y}"}


class CachedMiniLM(Embeddings):
    def __init__(self, directory):
        self.path, self.vectors = directory and directory / "minilm.npz", {}
        if self.path and self.path.exists():
            with np.load(self.path) as saved:
                self.vectors = dict(zip(saved["texts"].tolist(), saved["vectors"], strict=True))

    def embed_documents(self, texts):
        if new := [text for text in dict.fromkeys(texts) if text not in self.vectors]:
            self.vectors.update(zip(new, local_embedder(new), strict=True))
            if self.path:
                np.savez(self.path, texts=list(self.vectors), vectors=list(self.vectors.values()))
        return np.array([self.vectors[text] for text in texts])

    def embed_query(self, text):
        return self.embed_documents([text])[0]


@dataclass
class Question:
    """`relevant`: the observations of the value that was valid at the period's end. `last` is the newest."""

    text: str
    relevant: set[int]
    last: int
    concept: set[int]


class Corpus:
    """Whole concepts of random subjects, one document per observation. A text does not contain its date."""

    def __init__(self, history, part, size):
        self.random = np.random.default_rng(part)
        partition = history[history.subject.map(lambda name: zlib.crc32(name.encode()) % 3 == part)]
        subjects, chosen = dict(list(partition.groupby("subject"))), []
        for subject in self.random.permutation(sorted(subjects)):
            predicates = self.random.permutation(sorted(set(subjects[subject].predicate)))
            chosen.append(
                subjects[subject][subjects[subject].predicate.isin(predicates[:PREDICATES_PER_SUBJECT])]
            )
            if sum(map(len, chosen)) >= size:
                break
        # Shuffled, so that equal scores favour neither old nor new rows.
        self.rows = rows = pd.concat(chosen).sample(frac=1, random_state=0).reset_index(drop=True)
        self.timestamps = pd.to_datetime(rows.time, utc=True).dt.tz_localize(None)
        self.concepts = [
            observations for _, observations in rows.sort_values("time").groupby(["subject", "predicate"])
        ]
        self.documents = [
            Document(
                f"The {row['predicate']} of {row['subject'].replace('_', ' ')} is {row['value'][:100]}.",
                metadata=row | {"row": index},
            )
            for index, row in enumerate(rows.to_dict("records"))
        ]

    def sample_at_observations(self, count):
        """Return questions about the year, month or day of a random observation of a fact that changed."""
        changing = [observations for observations in self.concepts if observations.value.nunique() > 1]
        sizes = np.array([len(observations) for observations in changing])
        sampled = [
            changing[index] for index in self.random.choice(len(changing), count, p=sizes / sizes.sum())
        ]
        return [
            self._make_question(observations, self.timestamps[self.random.choice(observations.index)])
            for observations in sampled
        ]

    def sample_at_random_times(self, count):
        """Return questions about a random fact at a random time after its first observation."""
        questions = []
        for index in self.random.integers(len(self.concepts), size=count):
            first = self.timestamps[self.concepts[index].index[0]]
            timestamp = first + (self.timestamps.max() - first) * self.random.random()
            questions.append(self._make_question(self.concepts[index], timestamp))
        return questions

    def make_undated_questions(self):
        return [self._make_question(observations, None) for observations in self.concepts]

    def _make_question(self, observations, timestamp):
        topic = f"the {observations.predicate.iloc[0]} of {observations.subject.iloc[0].replace('_', ' ')}"
        text, concept = f"What is {topic}?", set(observations.index)
        if timestamp is not None:
            precision = str(self.random.choice(list(TEMPLATES)))
            text = f"What was {topic} {TEMPLATES[precision].format(timestamp)}?"
            observations = observations[
                self.timestamps[observations.index] <= timestamp.to_period(precision).end_time
            ]
        runs = (observations.value != observations.value.shift()).cumsum()
        return Question(
            text, set(observations.index[runs == runs.iloc[-1]]), int(observations.index[-1]), concept
        )


def compute_miss_rates(embeddings, documents, questions, size=None):
    """Return the rate of no relevant candidate, and the rate of a top hit about another fact.

    The search is exact, by cosine on the first `size` dimensions.
    """
    texts = [document.page_content for document in documents]
    if isinstance(embeddings, TemporalEmbeddings):
        with embeddings.adding(documents):
            stored = np.array(embeddings.embed_documents(texts))[:, :size]
    else:
        stored = embeddings.embed_documents(texts).astype(float)[:, :size]
    stored /= np.linalg.norm(stored, axis=1, keepdims=True)
    queries = np.array([embeddings.embed_query(question.text)[:size] for question in questions], float)
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    best = (-(queries @ stored.T).round(9)).argsort(axis=1, kind="stable")[:, :CANDIDATES].tolist()
    pairs = zip(questions, best, strict=True)
    return np.mean(
        [(item.relevant.isdisjoint(rows), rows[0] not in item.concept) for item, rows in pairs], axis=0
    )


def train_embeddings(plain, freshness, training, examples, **options):
    embeddings = TemporalEmbeddings(plain, freshness, **options)
    embeddings.fit(training.documents, [(question.text, question.last) for question in examples])
    return embeddings


def evaluate_layers(embeddings, freshness, documents, questions):
    """Yield for each reranking: the rates of a relevant top hit, a pass, and a right and a wrong pass."""
    if isinstance(embeddings, TemporalEmbeddings):
        with embeddings.adding(documents):
            store = FAISS.from_documents(documents, embeddings)
    else:
        store = FAISS.from_documents(documents, embeddings)

    def make_retriever(count):
        fixed = RunnableLambda(lambda question: store.similarity_search(question, count))
        return FreshRetriever(retriever=fixed, freshness=freshness, k=1)

    retrievers = {
        "none": make_retriever(1),
        f"{CANDIDATES} candidates": make_retriever(CANDIDATES),
        "whole store": FreshRetriever(vectorstore=store, freshness=freshness, k=1),
    }
    for name, retriever in retrievers.items():
        chain = guard(retriever | (lambda hits: hits[0].page_content), on_stale="raise")
        relevant = np.array(
            [retriever.invoke(item.text)[0].metadata["row"] in item.relevant for item in questions]
        )
        passed = np.array([is_passed(chain, item.text) for item in questions])
        yield name, relevant.mean(), passed.mean(), (passed & relevant).mean(), (passed & ~relevant).mean()


def is_passed(chain, question):
    try:
        chain.invoke(question)
    except StaleEvidenceError:
        return False
    return True


def print_row(label, rates):
    print(f"{label:34}", *(f"{rate:8.1%}" for rate in rates), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", type=Path)
    parser.add_argument("--rows", type=int, default=3_000)
    parser.add_argument("--questions", type=int, default=600)
    parser.add_argument("--cache", type=Path, help="a directory that keeps MiniLM's vectors between runs")
    parser.add_argument("--tune", action="store_true", help="sweep the options on the tuning subjects")
    parser.add_argument("--layers", action="store_true", help="add reranking and the guard: some minutes")
    arguments = parser.parse_args()

    history = pd.read_csv(arguments.history, dtype=str).dropna(
        subset=["subject", "predicate", "value", "time"]
    )
    training, corpus = (Corpus(history, part, arguments.rows) for part in (0, 1 if arguments.tune else 2))
    count, plain, documents = arguments.questions, CachedMiniLM(arguments.cache), corpus.documents
    examples = training.sample_at_observations(count) + training.sample_at_random_times(count)
    sets = {
        "at observations": corpus.sample_at_observations(count),
        "any time": corpus.sample_at_random_times(count),
        "undated": corpus.make_undated_questions(),
    }
    plain.embed_documents([item.text for questions in (examples, *sets.values()) for item in questions])
    plain.embed_documents([item.page_content for item in training.documents + documents])
    freshness = Freshness.fit(corpus.rows)
    print(f"{len(documents)} rows, {corpus.rows.subject.nunique()} subjects, {len(corpus.concepts)} concepts")

    def print_miss_rates(label, embeddings, documents=documents):
        print_row(
            label,
            np.ravel([compute_miss_rates(embeddings, documents, item) for item in sets.values()], order="F"),
        )

    print(f"\nNo right hit among {CANDIDATES}, then first hit about another fact:", ", ".join(sets))
    print_miss_rates("plain", plain)
    if arguments.tune:
        for options in [{"weight": w} for w in (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)] + [
            {"waves": waves} for waves in (2, 4, 8, 32)
        ]:
            print_miss_rates(f"sinusoidal {options}", TemporalEmbeddings(plain, freshness, **options))
        print_miss_rates("trained", train_embeddings(plain, freshness, training, examples))
        return

    print_miss_rates(
        "date in the text",
        plain,
        [Document(f"{d.metadata['time'][:10]}: {d.page_content}") for d in documents],
    )
    started = time.process_time()
    variants = {
        "plain": plain,
        "sinusoidal": TemporalEmbeddings(plain, freshness),
        "trained": train_embeddings(plain, freshness, training, examples),
    }
    seconds = time.process_time() - started
    for name in ("sinusoidal", "trained"):
        print_miss_rates(name, variants[name])
    print(f"Training on {len(examples)} questions took {seconds:.1f} s of CPU")

    print("\nNo right hit at observations, with vectors cut to", *TRUNCATIONS)
    for name, embeddings in variants.items():
        print_row(
            name,
            [
                compute_miss_rates(embeddings, documents, sets["at observations"], size)[0]
                for size in TRUNCATIONS
            ],
        )
    for name, projection in (("sinusoidal", None), ("trained", variants["trained"].encoder.projection)):
        sized = [
            TemporalEmbeddings(plain, freshness, dimensions=size, projection=projection)
            for size in TRUNCATIONS
        ]
        print_row(
            f"{name}, by dimensions=",
            [compute_miss_rates(item, documents, sets["at observations"])[0] for item in sized],
        )

    for kind in ("at observations", "any time") if arguments.layers else ():
        print(f"\nLayers, {kind}: top hit right, guard passes, passes and right, passes and wrong")
        for name, embeddings in variants.items():
            for reranking, *rates in evaluate_layers(embeddings, freshness, documents, sets[kind]):
                print_row(f"{name}, rerank {reranking}", rates)


if __name__ == "__main__":
    main()
