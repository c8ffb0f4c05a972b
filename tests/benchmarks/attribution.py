"""Accuracy of attribution on the model-labelled sets, or on real document revisions.

Usage:
    python tests/benchmarks/attribution.py tuning|held-out [--embedder]
    python tests/benchmarks/attribution.py DIRECTORY

DIRECTORY holds `*.jsonl.xz` files whose rows are document revisions: `source`, `time` and `content`.
"""

import argparse
import json
import lzma
import random
import sys
import textwrap
import time
from collections import defaultdict
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from perishable.embedders import local_embedder
from perishable.text.tokenization import split_sentences, tokenize
from support import attribution_data as data

CHUNK_LENGTH, CHUNK_COUNT = 800, 4


def report_labelled_accuracy(split, embedders):
    traces, answers = data.read_traces(split), data.read_mixed_answers(split)
    print(
        f"{len(traces)} traces, {len(answers)} mixed answers ({sum(case.is_stale for case in answers)} stale)"
    )
    for name, embedder in embedders.items():
        for with_keys in (True, False):
            precision, recall = data.score_traces(traces, embedder, with_keys)
            mixed_precision, mixed_recall = data.score_traces(traces, embedder, with_keys, "2026")
            stale_passed, fresh_rejected = data.score_mixed_answers(answers, embedder, with_keys)
            print(
                f"{name:12} {'keyed' if with_keys else 'text only':10} precision {precision:.3f}, "
                f"recall {recall:.3f} (with validity {mixed_precision:.3f}, {mixed_recall:.3f}), "
                f"stale passed {stale_passed:.1%}, fresh rejected {fresh_rejected:.1%}"
            )


def find_edits(path):
    """Yield `(old sentence, new sentence, old text, new text)` for each sentence that a revision edited."""
    with lzma.open(path, "rt") as file:
        rows = sorted(map(json.loads, file), key=lambda row: (row["source"], row["time"]))
    for old, new in pairwise(rows):
        if old["source"] == new["source"] and old["content"] and new["content"]:
            old_text, new_text = (" ".join(row["content"].split()) for row in (old, new))
            added = [
                text for text in split_sentences(new_text) if text not in old_text and 60 < len(text) < 250
            ]
            for removed in (text for text in split_sentences(old_text) if text not in new_text):
                for match in get_close_matches(removed, added, n=1, cutoff=0.7):
                    old_tokens, new_tokens = (" ".join(tokenize(text)) for text in (removed, match))
                    if old_tokens not in new_tokens and new_tokens not in old_tokens:
                        yield removed, match, old_text, new_text


def build_cases(edit, rng):
    """Yield `(kind, case)`. The current chunk passes; its old copy and other old chunks fail."""
    old_sentence, new_sentence, old_text, new_text = edit
    chunks = [
        text[max(0, text.find(sentence) - rng.randrange(500)) :][:CHUNK_LENGTH]
        for sentence, text in ((new_sentence, new_text), (old_sentence, old_text))
    ]
    others = [chunk for chunk in textwrap.wrap(old_text, CHUNK_LENGTH) if old_sentence[:30] not in chunk]
    facts = [{"text": chunk} for chunk in chunks + rng.sample(others, min(len(others), CHUNK_COUNT - 2))]
    question = " ".join(word for word in new_sentence.split() if word in old_sentence and rng.random() < 0.5)
    for sentence, is_stale in ((new_sentence, False), (old_sentence, True)):
        words = sentence.split()
        middle = len(words) // 2
        reordered = " ".join(["In short,", *words[middle:], "as explained:", *words[:middle]])
        abridged = " ".join(word for word in words if rng.random() < 0.8)
        shuffled = " ".join(rng.sample(words, len(words)))
        answers = {"quoted": sentence, "reordered": reordered, "abridged": abridged, "shuffled": shuffled}
        for kind, answer in answers.items():
            yield kind, data.MixedAnswer(question, facts, {0}, answer, is_stale)


def report_document_accuracy(directory):
    rng, results, durations = random.Random(0), defaultdict(list), []
    for path in sorted(directory.glob("*.jsonl.xz")):
        edits = list(find_edits(path))
        for edit in rng.sample(edits, min(len(edits), 150)):
            for kind, case in build_cases(edit, rng):
                start = time.process_time()
                results[kind, case.is_stale].append(data.is_rejected(case))
                durations.append(time.process_time() - start)
    for (kind, is_stale), rejections in results.items():
        label = "outdated" if is_stale else "current"
        print(f"{kind:10} {label:9} rejected {mean(rejections):.1%} of {len(rejections)}")
    print(f"median CPU time {median(durations) * 1000:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--embedder", action="store_true", help="also score with MiniLM")
    options = parser.parse_args()
    if options.data in ("tuning", "held-out"):
        report_labelled_accuracy(
            options.data, {"no embedder": None} | ({"MiniLM": local_embedder} if options.embedder else {})
        )
    else:
        report_document_accuracy(Path(options.data))
