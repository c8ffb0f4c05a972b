"""Replays a history's later checks as questions to a guarded chain: stale answers against abstentions.

Usage: python guard_replay.py CASE_DIRECTORY ... [--probes N]

A directory holds history.csv.gz, probes.csv.gz (facts with the columns `at` and `still_true`) and
case.json (`complete_until`, or null). Each question retrieves its fact and up to three others about the
same subject, and a scripted model answers with the first.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
from langchain_core.documents import Document
from langchain_core.language_models import SimpleChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough

from perishable import Freshness
from perishable_langchain import FreshRetriever, format_docs, guard

CONCEPT_KEYS = ["subject", "predicate"]
ANSWERED_FRACTIONS = (0.25, 0.5, 0.75)
PROMPT = ChatPromptTemplate.from_template("{context}\n\n{question}")


class FirstHitModel(SimpleChatModel):
    @property
    def _llm_type(self):
        return "parrot"

    def _call(self, messages, stop=None, run_manager=None, **kwargs):
        return re.match(r"\[1\] \(.*?\) (.*)", messages[0].text)[1]


def make_document(fact):
    text = f"The {fact['predicate']} of {fact['subject']} is {fact['value']}."
    return Document(text, metadata={key: fact[key] for key in fact.keys() - {"at", "still_true"}})


class Replay:
    def __init__(self, directory, probe_count):
        history, probes = (
            pd.read_csv(directory / f"{name}.csv.gz", dtype=str, keep_default_na=False)
            for name in ("history", "probes")
        )
        # One question a concept, so that a fetch for one does not answer another.
        self.probes = probes.sample(frac=1, random_state=0).drop_duplicates(CONCEPT_KEYS).head(probe_count)
        self.is_stale = (self.probes.still_true == "0").to_numpy()
        self.complete_until = json.loads((directory / "case.json").read_text())["complete_until"]
        self.others = {
            subject: list(map(make_document, rows.head(4).to_dict("records")))
            for subject, rows in probes.drop_duplicates(CONCEPT_KEYS).groupby("subject")
        }
        self.probe = {"at": probes["at"].min()}
        self.freshness = Freshness.fit(history, self.complete_until, clock=self.get_now)

    def get_now(self):
        return pd.Timestamp(self.probe["at"]).to_pydatetime()

    def search(self, question):
        others = self.others[self.probe["subject"]]
        others = [item for item in others if item.metadata["predicate"] != self.probe["predicate"]]
        return [make_document(self.probe), *others[:3]]

    def fetch_fact(self, requests):
        """The probes say only whether a value changed, so a changed one gets a synthetic successor."""
        self.fetches += len(requests)
        value = self.probe["value"] if self.probe["still_true"] == "1" else "something new"
        return make_document(self.probe).metadata | {"value": value, "time": self.probe["at"]}

    def run(self, **options):
        """Each question's answer and verdict."""
        search = RunnableLambda(self.search)
        retriever = FreshRetriever(retriever=search, freshness=self.freshness, focus=False)
        inputs = {"context": retriever | format_docs, "question": RunnablePassthrough()}
        answers, verdicts, self.fetches = [], [], 0
        chain = guard(
            inputs | PROMPT | FirstHitModel() | StrOutputParser(), on_verdict=verdicts.append, **options
        )
        for probe in self.probes.to_dict("records"):
            self.probe = probe
            answers.append(chain.invoke("What is the {predicate} of {subject}?".format(**probe)))
        return np.array(answers), verdicts

    def count_stale_answers(self, confidence):
        """Return the stale answers that pass at each answered fraction, averaged over tie orders."""
        rng = np.random.default_rng(0)
        orders = [np.lexsort((rng.random(len(confidence)), -np.asarray(confidence))) for _ in range(50)]
        return [
            np.mean([self.is_stale[order[: int(fraction * len(order))]].sum() for order in orders])
            for fraction in ANSWERED_FRACTIONS
        ]

    def evaluate_time_to_live(self):
        """With hindsight, the better of counting from the last change and from the end of the log."""
        at = pd.to_datetime(self.probes["at"], utc=True)
        starts = [self.probes.time, *filter(None, [self.complete_until])]
        ages = [(at - pd.to_datetime(start, utc=True)) / pd.Timedelta(days=1) for start in starts]
        return np.min([self.count_stale_answers(-age) for age in ages], axis=0)


def report_case(directory, probe_count):
    replay = Replay(directory, probe_count)
    _, verdicts = replay.run()
    passed, validity = np.array([item.ok for item in verdicts]), [item.confidence_bound for item in verdicts]
    forecast = [min(fact.forecast for step in item.steps for fact in step.evidence) for item in verdicts]
    table = pd.DataFrame(
        {
            "no guard, at random": [fraction * replay.is_stale.sum() for fraction in ANSWERED_FRACTIONS],
            "best time-to-live": replay.evaluate_time_to_live(),
            "guard, on validity": replay.count_stale_answers(validity),
            "guard, on forecast": replay.count_stale_answers(forecast),
        },
        index=[f"{fraction:.0%} answered" for fraction in ANSWERED_FRACTIONS],
    ).T
    print(f"{directory.name}: {len(passed)} questions, {replay.is_stale.sum()} stale answers without a guard")
    print(table.round(1))
    print(f"threshold 0.5: {(~passed).sum()} abstentions, {replay.is_stale[passed].sum()} stale answers")

    threshold = float(np.median(validity))
    answers, verdicts = replay.run(threshold=threshold, reacquire=replay.fetch_fact, cooldown=0)
    passed, is_new = np.array([item.ok for item in verdicts]), np.char.find(answers, "something new") >= 0
    print(
        f"reacquire at threshold {threshold:.3f}: {replay.fetches} fetches, {(~passed).sum()} abstentions, "
        f"{replay.is_stale[passed & ~is_new].sum()} stale answers\n"
    )
    half = table["50% answered"]
    return half["guard, on validity"] / half["best time-to-live"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--probes", type=int, default=2000)
    arguments = parser.parse_args()
    ratios = [report_case(directory, arguments.probes) for directory in arguments.directories]
    print(f"Stale answers at half answered, relative to the time-to-live: {np.mean(ratios):.2f} on average")
