"""Labelled sentence pairs from the model-written examples in scripts/data."""

import re
from itertools import pairwise
from typing import NamedTuple

UNRELATED, REPLACES, REPEATS = range(3)
DAYS_PER_UNIT = {"h": 1 / 24, "d": 1, "w": 7, "m": 30, "y": 365, "never": float("inf")}

_HALF_LIFE = re.compile(r"(?:([\d.]+)([hdwmy])|never) ")
_SUBJECTS, _VALUES = re.compile(r"\[(.*?)\]"), re.compile(r"\{(.*?)\}")


class Example(NamedTuple):
    """A labelled pair. Examples of one `group` stay in one cross-validation fold."""

    older: str
    newer: str
    relation: int
    question: str | None
    source: str
    kind: str
    group: int


def read_lines(path):
    """Return the parts of each line of `path` that is not a comment."""
    return [line.split(" | ") for line in path.read_text("utf-8").splitlines() if not line.startswith("#")]


def split_half_life(text):
    """Return the half-life in days that `text` starts with, or None, and the rest of `text`."""
    if not (match := _HALF_LIFE.match(text)):
        return None, text
    return float(match[1] or 1) * DAYS_PER_UNIT[match[2] or "never"], text[match.end() :]


def read_stories(path):
    """Return per line its `days`, its `first` note, and its other parts by their marker."""
    return [
        dict(zip(("days", "first"), split_half_life(first), strict=True))
        | {marker: [part[2:] for part in parts if part[0] == marker] for marker in ">=+~?"}
        for first, *parts in read_lines(path)
    ]


def generate_story_examples(path):
    for group, story in enumerate(read_stories(path)):
        for older, newer, relation, kind, answers_question in _generate_story_pairs(story):
            question = story["?"][0] if answers_question and story["?"] else None
            yield Example(older, newer, relation, question, path.stem, kind, group)


def _generate_story_pairs(story):
    """Yield (older, newer, relation, kind, whether the older note answers the story's question)."""
    first, changes, repeats = story["first"], story[">"], story["="]
    yield from ((older, newer, REPLACES, "replaces", True) for older, newer in pairwise([first, *changes]))
    for change in changes[:1]:
        # A running count never goes back, so conversations have no reversions.
        if story["days"]:
            yield change, first, REPLACES, "reverts", True
        yield from ((repeat, change, REPLACES, "replaces", True) for repeat in repeats)
    for repeat in repeats:
        yield from [(first, repeat, REPEATS, "repeats", True), (repeat, first, REPEATS, "repeats", True)]
    for marker, kind in {"+": "adds", "~": "other subject"}.items():
        for other in story[marker]:
            yield other, first, UNRELATED, kind, False
            yield from (
                (version, other, UNRELATED, kind, True) for version in [first, *repeats, *changes[:1]]
            )
            if marker == "~":  # a change may end what was added, so those pairs have no certain label
                yield from ((other, change, UNRELATED, kind, False) for change in changes[:1])
    if not changes:
        yield from ((*pair, UNRELATED, "adds", False) for pair in pairwise(story["+"]))


def generate_swap_examples(path):
    """Yield pairs that only state another value, without saying that it changed."""
    for group, (line,) in enumerate(read_lines(path)):
        marker, template = line.split(" ", 1)
        subjects, values = (pattern.search(template)[1].split("/") for pattern in (_SUBJECTS, _VALUES))
        first, second = (
            [_VALUES.sub(value, _SUBJECTS.sub(subject, template)) for value in values] for subject in subjects
        )
        relation, kind = (REPLACES, "replaces") if marker == ">" else (UNRELATED, "adds")
        pairs = [
            (*pair, relation, kind)
            for pair in [(first[0], first[1]), (first[2], first[0]), (second[1], second[2])]
        ]
        pairs.append((first[0], second[1], UNRELATED, "other subject"))
        if marker == ">" and not template.startswith("{"):
            pairs.append((second[2], first[2], UNRELATED, "other subject"))
        for index, (older, newer, relation, kind) in enumerate(pairs):
            # A search query made of the older note's words, without its value, stands in for a question.
            query = older.replace(next(value for value in values if value in older), "").rstrip(" .")
            yield Example(older, newer, relation, query if index in (0, 3) else None, path.stem, kind, group)
