"""Reads and scores the model-labelled attribution data. Each file in data/ begins with its format."""

import re
from pathlib import Path
from typing import NamedTuple

from perishable.guard.attribution import Attributor
from perishable.guard.steps import split_steps

DATA_DIRECTORY = Path(__file__).parent / "data"


class Trace(NamedTuple):
    question: str
    facts: list
    steps: list
    labels: list


class MixedAnswer(NamedTuple):
    question: str
    facts: list
    passing: set
    answer: str
    is_stale: bool


def read_traces(split):
    """Return the traces of the "tuning" or the "held-out" split."""
    blocks = read_blocks("traces.txt", "?")
    blocks = blocks[0::2] + read_blocks("more_tuning.txt", "?") if split == "tuning" else blocks[1::2]
    return [trace for block in blocks for trace in parse_traces(block)]


def read_mixed_answers(split):
    """Return the answers of the "tuning" or the "held-out" split."""
    blocks = read_blocks("mixed_answers.txt" if split == "tuning" else "mixed_answers_held_out.txt", "=")
    return [answer for block in blocks for answer in parse_mixed_answers(block)]


def read_blocks(file_name, marker):
    return (DATA_DIRECTORY / file_name).read_text(encoding="utf-8").split(f"\n{marker} ")[1:]


def parse_traces(block):
    question, *lines = block.strip().splitlines()
    facts = [parse_fact(line[2:]) for line in lines if line.startswith("+ ")]
    for line in lines[len(facts) :]:
        pairs = re.findall(r"(.+?) «([\d ]*)» ?", line[2:])
        labels = [{int(number) - 1 for number in numbers.split()} for _, numbers in pairs]
        yield Trace(question, facts, [step for step, _ in pairs], labels)


def parse_fact(line):
    text, time, keys, source = [*map(str.strip, line.split("|")), "", "", ""][:4]
    fact = {"text": text, "time": time, "source": source}
    if keys:
        subject, predicate, value = keys.split("/")
        fact |= {"subject": subject, "predicate": predicate}
        fact["value"] = {"True": True, "False": False}.get(value, value)
    return {key: value for key, value in fact.items() if value != ""}


def parse_mixed_answers(block):
    facts, passing, question = [], set(), ""
    for marker, text in (line.split(" ", 1) for line in block.strip().splitlines()[1:]):
        if marker == "+":
            passing.add(len(facts))
        if marker in "+-":
            facts.append(dict(zip(("text", "subject", "predicate", "value"), text.split(" | "), strict=True)))
        elif marker == "?":
            question = text
        else:
            yield MixedAnswer(question, facts, passing, text.replace("\\n", "\n"), marker == "stale:")


def remove_keys(facts):
    return [{key: fact[key] for key in ("text", "time", "source") if key in fact} for fact in facts]


def score_traces(traces, embedder=None, with_keys=True, passing_since=None):
    """Return `(precision, recall)` over pairs of a step and a fact. Facts dated `passing_since` pass."""
    true_positive_count = predicted_count = expected_count = 0
    for question, facts, steps, labels in traces:
        passing = [
            index
            for index, fact in enumerate(facts)
            if passing_since and fact.get("time", "") >= passing_since
        ]
        facts = facts if with_keys else remove_keys(facts)
        used = Attributor(facts, question=question, embedder=embedder, passing=passing).used_by(steps)
        true_positive_count += sum(
            len(label & set(indices)) for label, indices in zip(labels, used, strict=True)
        )
        predicted_count += sum(map(len, used))
        expected_count += sum(map(len, labels))
    return true_positive_count / predicted_count, true_positive_count / expected_count


def is_rejected(case, embedder=None, with_keys=True):
    """Return whether the answer of `case` is attributed to a fact that does not pass."""
    facts = case.facts if with_keys else remove_keys(case.facts)
    attributor = Attributor(facts, question=case.question, embedder=embedder, passing=case.passing)
    return not all(
        case.passing.issuperset(indices) for indices in attributor.used_by(split_steps(case.answer))
    )


def score_mixed_answers(cases, embedder=None, with_keys=True):
    """Return the fraction of stale answers that pass, and of fresh answers that are rejected."""
    stale, fresh = ([case for case in cases if case.is_stale == is_stale] for is_stale in (True, False))
    return (
        sum(not is_rejected(case, embedder, with_keys) for case in stale) / len(stale),
        sum(is_rejected(case, embedder, with_keys) for case in fresh) / len(fresh),
    )
