"""Graph forecasts on a directory of events, and multi-hop retrieval on a generated company graph.

Usage:
    python tests/benchmarks/graph.py forecast DIRECTORY [valid|test]    reads {train,valid,test}.tsv.gz
    python tests/benchmarks/graph.py paths [--embedder]
    python tests/benchmarks/graph.py guard
"""

import csv
import random
import sys
import time
import warnings
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from langchain_community.retrievers import TFIDFRetriever
from langchain_core.runnables import RunnableLambda

from perishable import EventGraph, Freshness, PerishableWarning
from perishable.embedders import local_embedder
from perishable_langchain import FreshRetriever, guard
from perishable_langchain.graph import GraphRetriever

TRIPLE = ["subject", "predicate", "value"]
TODAY = datetime(2026, 9, 1, tzinfo=UTC)
SENTENCES = {
    "employer": "{} works at {}.",
    "home": "{} lives in {}.",
    "manager": "{} reports to {}.",
    "headquarters": "{} is based in {}.",
    "chief": "{} is led by {}.",
    "supplier": "{} buys parts from {}.",
    "mayor": "The mayor of {} is {}.",
}
# The predicates to traverse, a question in the graph's words, and one in others.
QUESTIONS = [
    ("employer", "Who is {}'s employer?", "Which firm pays {}?"),
    ("home", "Where does {} live?", "In which town does {} reside?"),
    ("employer headquarters", "Where is {}'s employer based?", "Where is the main office of {}'s company?"),
    ("employer supplier", "Who is the supplier of {}'s employer?", "Which vendor does {}'s firm use?"),
    ("manager home", "Where does {}'s manager live?", "In which town does {}'s boss reside?"),
    ("manager manager", "Who is {}'s manager's manager?", "Who is the boss of {}'s boss?"),
    (
        "employer headquarters mayor",
        "Who is the mayor where {}'s employer is based?",
        "Who governs the town that has the main office of {}'s company?",
    ),
    (
        "employer chief home",
        "Where does the chief of {}'s employer live?",
        "In which town does the CEO of {}'s firm reside?",
    ),
]


def read_events(path):
    names = [*TRIPLE, "time"]
    return pd.read_csv(path, sep="\t", names=names, dtype=str, keep_default_na=False, quoting=csv.QUOTE_NONE)


def compute_ranks(graph, events):
    """Return the filtered rank of each event in both directions, one day ahead. Ties get their mean rank."""
    results = []
    for day, today in events.groupby("time"):
        answers = defaultdict(list)
        for subject, predicate, value in today[TRIPLE].itertuples(index=False):
            answers[subject, predicate, None].append(value)
            answers[None, predicate, value].append(subject)
        scores = graph.scores(pd.DataFrame(list(answers), columns=TRIPLE), at=day)
        columns = {name: column for column, name in enumerate(graph.entities)}
        known_triples = set(map(tuple, graph.events.triples.tolist()))
        for (query, true_names), row in zip(answers.items(), scores, strict=True):
            other_scores = np.delete(row, [columns[name] for name in true_names if name in columns])
            for name in true_names:
                score = row[columns[name]] if name in columns else None
                rank = (
                    np.inf
                    if score is None
                    else 1 + (other_scores > score).sum() + (other_scores == score).sum() / 2
                )
                subject, value = (columns.get(end or name) for end in query[::2])
                results.append(
                    (
                        rank,
                        (subject, graph.events.predicates.get(query[1].casefold()), value) in known_triples,
                    )
                )
        graph.add(today)
    return pd.DataFrame(results, columns=["rank", "repeat"])


def evaluate_forecasts(directory, part="valid"):
    known = pd.concat(
        read_events(Path(directory) / f"{name}.tsv.gz") for name in ["train", "valid"][: 1 + (part == "test")]
    )
    test_events = read_events(Path(directory) / f"{part}.tsv.gz")
    for label, events, combine in [
        ("default", known, True),
        ("combine=False", known, False),
        ("fitted on the last 2,000 events", known.tail(2_000), True),
    ]:
        start_time = time.process_time()
        graph = EventGraph.fit(events, combine=combine)
        fit_time = time.process_time()
        graph.add(known)
        results = compute_ranks(graph, test_events)
        reciprocal = 1 / results["rank"]
        print(
            f"{label}: MRR {reciprocal.mean():.3f}, hits@1 {(reciprocal == 1).mean():.3f}, "
            f"hits@10 {(reciprocal >= 0.1).mean():.3f}; {results.repeat.mean():.0%} are repeats, with MRR "
            f"{reciprocal[results.repeat].mean():.3f} against {reciprocal[~results.repeat].mean():.3f}; "
            f"{len(graph.rules())} rules; "
            f"CPU {fit_time - start_time:.0f} s + {time.process_time() - fit_time:.0f} s"
        )


def generate_companies(size, seed):
    """Return events with one to three versions per concept, the people, and the current values."""
    rng = random.Random(seed)
    people, firms, towns = (
        [f"{kind}{number}" for number in range(size // divisor)]
        for kind, divisor in [("Person", 1), ("Firm", 20), ("Town", 100)]
    )
    ends = [(people, firms), (people, towns), (people, people), (firms, towns), (firms, people)]
    ends += [(firms, firms), (towns, people)]
    events, current_values = [], {}
    for (predicate, sentence), (subjects, values) in zip(SENTENCES.items(), ends, strict=True):
        for subject in subjects:
            for age in sorted(rng.sample(range(1, 900), rng.randint(1, 3)), reverse=True):
                value = current_values[subject, predicate] = rng.choice(values)
                event = {"subject": subject, "predicate": predicate, "value": value}
                events.append(
                    event | {"time": TODAY - timedelta(age), "text": sentence.format(subject, value)}
                )
    return events, people, current_values


def generate_questions(people, current_values):
    for predicates, same, other in QUESTIONS:
        for person in random.Random(predicates).sample(people, 25):
            hops, entity = [], person
            for predicate in predicates.split():
                hops.append((entity, predicate, entity := current_values[entity, predicate]))
            yield hops, "same", same.format(person)
            yield hops, "other", other.format(person)


def evaluate_paths(embedder=None):
    events, people, current_values = generate_companies(2_000, seed=1)
    freshness, graph = Freshness(default_half_life=timedelta(365), clock=lambda: TODAY), EventGraph(events)
    flat = TFIDFRetriever.from_texts(
        [f"{event['text']} {event['predicate']}" for event in events], events, k=50
    )
    retrievers = {
        "flat": FreshRetriever(retriever=flat, freshness=freshness, k=8),
        "graph": GraphRetriever(graph=graph, freshness=freshness),
    }
    if embedder:
        retrievers["graph + MiniLM"] = GraphRetriever(
            graph=graph, freshness=freshness, embedder=local_embedder
        )
    rows = []
    for hops, phrasing, question in generate_questions(people, current_values):
        for name, retriever in retrievers.items():
            results = [tuple(hit.metadata[key] for key in TRIPLE) for hit in retriever.invoke(question)]
            rows.append((name, phrasing, len(hops), set(hops) <= set(results), results[:1] == hops[-1:]))
    table = pd.DataFrame(rows, columns=["retriever", "words", "hops", "whole path returned", "answer first"])
    print(f"{len(events)} events\n{table.groupby(['retriever', 'words', 'hops']).mean().unstack().round(2)}")


def evaluate_guard():
    """The scripted answer is the true end of the path, so it should pass just when every hop is current."""
    events, people, current_values = generate_companies(2_000, seed=1)
    freshness, graph = Freshness(default_half_life=timedelta(500), clock=lambda: TODAY), EventGraph(events)
    evidence = freshness.assess(events)
    current = {(hop.fact["subject"], hop.fact["predicate"]) for hop in evidence if hop.status == "current"}
    rows, verdicts = [], []
    plain, pruning = (GraphRetriever(graph=graph, freshness=freshness, min_validity=v) for v in (0.0, 0.5))
    for hops, phrasing, question in generate_questions(people, current_values):
        results = {tuple(hit.metadata[key] for key in TRIPLE) for hit in plain.invoke(question)}
        answer = RunnableLambda(lambda _, end=hops[-1][2]: f"It is {end}.")
        for retriever in (plain, pruning):
            guard(retriever | answer, on_verdict=verdicts.append).invoke(question)
        kind = phrasing, set(hops) <= results, all(hop[:2] in current for hop in hops)
        rows.append((*kind, 1, verdicts[-2].ok, verdicts[-1].ok))
    kinds = ["words", "path found", "every hop current"]
    table = pd.DataFrame(rows, columns=[*kinds, "questions", "passed", "passed with min_validity=0.5"])
    print(table.groupby(kinds).sum().to_string())


if __name__ == "__main__":
    warnings.simplefilter("ignore", PerishableWarning)
    {"forecast": evaluate_forecasts, "paths": evaluate_paths, "guard": evaluate_guard}[sys.argv[1]](
        *sys.argv[2:]
    )
