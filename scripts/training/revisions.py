"""Labelled sentence pairs that are mined from the revision histories of real documents."""

import json
import lzma
import random
import re
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import combinations, pairwise

from perishable.text.sentences import parse_text
from training.stories import REPLACES, UNRELATED, Example

EXAMPLES_PER_KIND = 70  # per document set
MIN_SIMILARITY = 0.6

_VALUE = re.compile(r"\d+(?:\.\d+)*|(?<=\w )[A-Z]\w+|\b(?:not|no|never)\b")


def generate_revision_examples(path):
    """Yield edits that changed a number, a name or a negation, and similar sentences that coexist."""
    contents, edits, siblings = defaultdict(list), {}, {}
    with lzma.open(path, "rt") as file:
        for revision in map(json.loads, file):
            contents[revision["source"]].append(revision["content"] or "")
    for group, revisions in enumerate(contents.values()):
        snapshots = list(map(_extract_sentences, [*revisions[:-1:4], revisions[-1]]))
        for before, after in pairwise(snapshots):
            for older in sorted(before - after):
                for newer in sorted(after - before):
                    older_values, newer_values = (set(_VALUE.findall(text)) for text in (older, newer))
                    if (
                        older_values - newer_values
                        and newer_values - older_values
                        and _are_similar(older, newer)
                    ):
                        edits[older] = newer, group
        for older, newer in combinations(sorted(snapshots[-1]), 2):
            if _are_similar(older, newer):
                siblings[older] = newer, group
    rng = random.Random(0)
    for pairs, relation, kind in [(edits, REPLACES, "replaces"), (siblings, UNRELATED, "other subject")]:
        for older in rng.sample(sorted(pairs), min(EXAMPLES_PER_KIND, len(pairs))):
            newer, group = pairs[older]
            # The query names the subject, which for an edit is what both versions share.
            words = [word for word in older.split() if relation == UNRELATED or word in newer.split()]
            query = " ".join(word for word in words if rng.random() < 0.8)
            yield Example(older, newer, relation, query, "revisions", kind, group)


def _extract_sentences(content):
    return {claim.text for claim in parse_text(content).claims if 6 <= len(claim.text.split()) <= 35}


def _are_similar(first, second):
    first, second = first.split(), second.split()
    if 2 * len(set(first) & set(second)) < MIN_SIMILARITY * min(len(first), len(second)):
        return False
    return SequenceMatcher(None, first, second, autojunk=False).ratio() >= MIN_SIMILARITY
