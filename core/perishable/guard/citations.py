"""Extracts citations from a step: by number, by ordinal, or by the name or id of a source."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from perishable.text.terms import to_lower_case

CITATION_MARK = "\0"

_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_NOUN = r"(?:source|doc(?:ument)?|passage|citation|ref(?:erence)?|evidence|context|fact|hit|snippet|chunk)"
_NUMBERS = r"\d{1,9}(?:(?: ?[,;&\u2013-] ?|,? and )\^?\d{1,9}){0,30}"
_BRACKETED = rf"[\[【] ?\^?(?:{_NOUN}s?[ :_#]{{0,2}})?(?P<bracketed>{_NUMBERS})(?:†[^】]{{0,40}})? ?[\]】]"
_FOOTNOTE = re.compile(_BRACKETED)
_CITATION = re.compile(
    rf"{_BRACKETED}|\b(?:{_NOUN}s?(?:[ _](?:ids?|numbers?|used))?[ :#]{{1,3}}(?P<named>{_NUMBERS})(?![.,]?\w)"
    rf"|(?P<ordinal>{'|'.join(_ORDINALS)}) (?:{_NOUN}|entry|note|record|result)\b)"
)
_RANGE = re.compile(r"(\d+)(?: ?[\u2013-] ?(\d+))?")
_MAX_RANGE_LENGTH = 100
_MAX_NAME_LENGTH = 300
_CITING_WORDS = re.compile(r"(?:[\[(]|\b(?:per|see|according to|in|from|sources?:?|id:?) )(?:the )?\Z")
_CONTEXT_LENGTH = 8


class CitationIndex:
    """Maps the citation `numbers`, sources and ids of `facts` to fact indices. Steps are in lower case."""

    def __init__(self, facts: Sequence[Mapping[str, Any]], numbers: Sequence[int | None]) -> None:
        self._by_number: dict[int, set[int]] = defaultdict(set)
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._texts = [str(fact.get("text") or "") for fact in facts]
        for index, (fact, number) in enumerate(zip(facts, numbers, strict=True)):
            if number is not None:
                self._by_number[number].add(index)
            for name in _list_source_names(fact):
                self._by_name[name].add(index)

    def extract_citations(self, step: str) -> tuple[str, list[set[int]]]:
        """Return `step` with `CITATION_MARK` for each citation, and the candidate fact indices per mark."""
        step = step.replace(CITATION_MARK, " ")
        spans = sorted(
            [*self._find_numbered(step), *self._find_named(step)], key=lambda span: (span[0], -span[1])
        )
        pieces: list[str] = []
        cited: list[set[int]] = []
        offset = 0
        for start, end, groups in spans:
            if start >= offset:
                pieces += step[offset:start], f" {CITATION_MARK * len(groups)} "
                cited += groups
                offset = end
        return "".join(pieces) + step[offset:], cited

    def _find_numbered(self, step: str) -> Iterator[tuple[int, int, list[set[int]]]]:
        for match in _CITATION.finditer(step):
            if self._is_quoted(match):
                numbers = []
            elif match["ordinal"]:
                numbers = [_ORDINALS.index(match["ordinal"]) + 1]
            else:
                numbers = _expand_ranges(match["bracketed"] or match["named"])
            candidates = (self._by_number.get(number) or self._by_name.get(str(number)) for number in numbers)
            groups = [group for group in candidates if group]
            # A number that no fact was shown under is a value, as in "prices: [10, 12]".
            if groups or not numbers:
                yield match.start(), match.end(), groups

    def _is_quoted(self, match: re.Match[str]) -> bool:
        """Return whether a fact has the bracketed citation itself, beside the same text."""
        before = match.string[max(0, match.start() - _CONTEXT_LENGTH) : match.end()]
        after = match.string[match.start() : match.end() + _CONTEXT_LENGTH]
        contexts = (text for text in (before, after) if len(text) == len(match[0]) + _CONTEXT_LENGTH)
        return bool(match["bracketed"]) and any(text in self._joined_text for text in contexts)

    def _find_named(self, step: str) -> Iterator[tuple[int, int, list[set[int]]]]:
        for name in filter(step.__contains__, self._by_name):
            start = -1 if name.isdigit() else step.find(name)
            while start >= 0:
                end = start + len(name)
                is_whole = not (step[start - 1 : start].isalnum() or step[end : end + 1].isalnum())
                # A source called "billing" is cited by "see billing", not by every use of the word.
                if is_whole and (not name.isalpha() or _CITING_WORDS.search(step, max(0, start - 20), start)):
                    # A name that is also part of a fact's text may be its value, so it stays in the step.
                    yield end if name in self._joined_text else start, end, [self._by_name[name]]
                start = step.find(name, end)

    @cached_property
    def _joined_text(self) -> str:
        return to_lower_case("\n".join(self._texts))


def remove_citations(text: str) -> str:
    """Return `text` without bracketed footnote marks, whose numbers are not values."""
    return _FOOTNOTE.sub(" ", text) if "[" in text else text


def _list_source_names(fact: Mapping[str, Any]) -> Iterator[str]:
    for key in ("source", "id"):
        name = "" if fact.get(key) is None else to_lower_case(str(fact[key]).strip())
        if 0 < len(name) <= _MAX_NAME_LENGTH:
            yield name
            file_name = name.replace("\\", "/").rpartition("/")[2]
            if "." in file_name:
                yield file_name


def _expand_ranges(numbers: str) -> list[int]:
    return [
        number
        for first, last in _RANGE.findall(numbers)
        for number in range(int(first), int(last or first) + 1)[:_MAX_RANGE_LENGTH]
    ]
