"""The records of a trace: the contexts that a model was shown, and its outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b

from perishable.evidence.record import LABEL_KEY, METADATA_KEY, Evidence
from perishable.guard.hits import Hit, serialize_evidence
from perishable.guard.steps import split_steps

_CITATION_PREFIX = re.compile(r"\[(\d{1,9})\] (?:\([^()\n]*\) )?\Z")
_MAX_LABEL_LENGTH = 80
_FINGERPRINT_KEY = "freshness_fingerprint"


@dataclass(eq=False)
class Context:
    """One list of hits, in descending relevance order.

    Attributes:
        ids: The store's id of each hit, where the framework provides them.
        recorded: The evidence that each hit came with, if any.
        is_searched: For each hit, whether a search of this run assessed it.
        evidence: The current assessment of each hit.
        excluded_from: From this output index on, a hit counts only if the model's prompt contains it.
    """

    hits: Sequence[Hit]
    ids: Sequence[str | None]
    from_previous_turn: bool
    recorded: list[Evidence | None]
    is_searched: list[bool]
    evidence: list[Evidence] = field(default_factory=list)
    excluded_from: int | None = None

    @property
    def is_active(self) -> bool:
        """Whether its best match stands for an answer that cannot be attributed."""
        return not self.from_previous_turn and self.excluded_from is None

    def update_evidence(self, assessed: Sequence[Evidence], has_as_of: bool) -> None:
        """Set `evidence` from `assessed`, except where the recorded evidence has more information."""
        self.evidence = []
        for old, is_searched, new in zip(self.recorded, self.is_searched, assessed, strict=True):
            if old is None:
                self.evidence.append(new)
                continue
            is_confirmed = new.confirmed != old.confirmed and new.validity > old.validity
            is_superseded = new.status == "superseded"
            if old.present and (old.status == "superseded" or (old.capped and not is_confirmed)):
                is_update = False  # its successor may be absent from these hits
            elif is_searched or old.replacement_probability > new.replacement_probability:
                is_update = old.present and (is_superseded or is_confirmed)
            else:
                is_update = old.present or self.from_previous_turn or has_as_of
            if (old.replaced or old.conflicts) and not is_superseded:  # known only to the search
                conflicts = new.conflicts if is_confirmed else old.conflicts or new.conflicts
                new = replace(new, replaced=old.replaced or new.replaced, conflicts=conflicts)
            self.evidence.append(new if is_update else old)

    def find_visible_hits(self, prompt: str, output_index: int) -> list[tuple[int, int | None]]:
        """Return the index and citation number of each hit that the output for `prompt` can have used.

        A reranker may have changed the order, so the numbers in `prompt` take precedence.
        """
        numbers = [_find_citation_numbers(prompt, text) for text, _ in self.hits]
        indices: Sequence[int] = range(len(self.hits))
        if self.excluded_from is not None and output_index >= self.excluded_from:
            indices = [index for index in indices if self.hits[index][0] in prompt]
        elif not any(numbers):
            return [(index, index + 1) for index in indices]
        return [(index, number) for index in indices for number in numbers[index] or (None,)]

    def find_best_matches(self, prompt: str) -> list[Evidence]:
        """Return the evidence of the first hit that reached `prompt`, and of the hit that it numbers 1."""
        visible = [index for index, (text, _) in enumerate(self.hits) if text in prompt]
        first = [index for index in visible if 1 in _find_citation_numbers(prompt, self.hits[index][0])]
        indices = dict.fromkeys((visible[:1] or [0]) + first)
        return [self.evidence[index] for index in indices] if self.hits else []

    def compute_fingerprint(self, index: int) -> str | None:
        """Return a digest of a hit's text, id and metadata, or None if only its evidence was saved."""
        text, metadata = self.hits[index]
        if _FINGERPRINT_KEY in metadata:
            fingerprint: str | None = metadata[_FINGERPRINT_KEY]
            return fingerprint
        fields = sorted(repr(item) for item in metadata.items() if item[0] not in (METADATA_KEY, LABEL_KEY))
        content = repr((text, self.ids[index : index + 1], fields))
        return blake2b(content.encode(), digest_size=16).hexdigest() if fields else None

    def serialize_hits(self) -> list[Hit]:
        """Return the assessed hits as JSON values, with their fingerprints."""
        return [
            (text, {**metadata, _FINGERPRINT_KEY: self.compute_fingerprint(index)})
            for index, (text, metadata) in enumerate(map(serialize_evidence, self.evidence))
        ]


@dataclass(eq=False)
class ModelOutput:
    """What a model emitted for `prompt` after the first `context_count` contexts.

    Attributes:
        attributions: A cache of the evidence that each step used.
    """

    parts: list[object]
    prompt: str
    context_count: int
    attributions: list[list[Evidence]] | None = None

    @cached_property
    def steps(self) -> list[str]:
        """The reasoning steps of all parts, in order."""
        return [step for part in self.parts for step in split_steps(part)]


def _find_citation_numbers(prompt: str, text: str) -> list[int]:
    numbers = []
    start = prompt.find(text) if text else -1
    while start >= 0:
        if match := _CITATION_PREFIX.search(prompt, max(0, start - _MAX_LABEL_LENGTH), start):
            numbers.append(int(match[1]))
        start = prompt.find(text, start + len(text))
    return numbers
