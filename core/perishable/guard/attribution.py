"""Finds the facts that each step of a model's output depends on."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from perishable.embedders import Embedder
from perishable.errors import InputError
from perishable.guard.citations import CITATION_MARK, CitationIndex
from perishable.guard.matching import Matcher, Mention, ParsedStep
from perishable.guard.paraphrase import ParaphraseIndex
from perishable.guard.rejection import RejectionFilter
from perishable.guard.residuals import ResidualAnalysis
from perishable.guard.stance import Stance, is_claim, split_spans
from perishable.guard.statements import Statement, StatementIndex, select_closest
from perishable.text.terms import extract_terms, to_lower_case

_POLAR_ANSWER = re.compile(r"\W*(?:[\w ]{1,30}: )?(?:(?P<yes>yes\b.*|true|correct)|no|false)\s*(?:[^\w\s]|$)")


class Attributor:
    """Attributes the steps of a model's output to the facts that the model was shown.

    A step uses a fact that it cites, quotes or states the value of, unless the output rejects that fact.
    Content that those facts do not explain is attributed to the fact that it can be computed from, or that
    the question asks for.

    Args:
        facts: Mappings with any of `text`, `subject`, `predicate`, `value`, `source` and `id`.
        numbers: The citation number of each fact, 1 to n by default. Facts may share a number.
        question: The user's question. Its terms alone are no evidence that a fact was used.
        embedder: Enables the matching of paraphrases that share no term with their fact.
        passing: The indices of the facts that are known to be valid. What they explain is attributed to no
            other fact.
        versions: The index pairs of unkeyed facts that are known to be versions of one another.

    Raises:
        InputError: If `numbers` and `facts` differ in length.
    """

    def __init__(
        self,
        facts: Sequence[Mapping[str, Any]],
        *,
        numbers: Sequence[int | None] | None = None,
        question: str = "",
        embedder: Embedder | None = None,
        passing: Collection[int] = (),
        versions: Collection[tuple[int, int]] = (),
    ) -> None:
        if numbers is not None and len(numbers) != len(facts):
            raise InputError(
                f"numbers must have one entry per fact, got {len(numbers)} for {len(facts)} facts."
            )
        self._citations = CitationIndex(facts, range(1, len(facts) + 1) if numbers is None else numbers)
        self._index = StatementIndex(facts, question, set(passing), versions)
        self._paraphrases = embedder and ParaphraseIndex(embedder, self._index)

    def used_by(self, steps: Sequence[str]) -> list[list[int]]:
        """Return, for each of `steps`, the sorted indices of the facts that it depends on.

        Pass all steps of an output in one call, since a later step can reject what an earlier one reports.
        """
        mentions = list(self._match_steps(steps))
        if self._paraphrases and self._index.failing:  # the embedder is slow
            self._paraphrases.update_mentions(mentions)
        self._resolve_groups(mentions)
        RejectionFilter(self._index, mentions).update_mentions()
        if self._index.failing:
            ResidualAnalysis(self._index, mentions).update_mentions()
        used: list[set[int]] = [set() for _ in steps]
        for mention in mentions:
            used[mention.step.index].update(statement.fact_index for statement in mention.used)
        return [sorted(indices) for indices in used]

    def _match_steps(self, steps: Sequence[str]) -> Iterator[Mention]:
        by_fact = self._index.by_fact
        for step_index, step in enumerate(steps):
            text, cited = self._citations.extract_citations(to_lower_case(step))
            groups = ({statement for index in indices for statement in by_fact[index]} for indices in cited)
            quoted = self._index.find_quoted(step) if self._index.is_mixed else set()
            parsed = ParsedStep(step_index, step, is_claim(text), quoted)
            for span in split_spans(text):
                mention = Mention(parsed, span, set(extract_terms(span.text)))
                Matcher(self._index, mention).update_mention(islice(groups, span.text.count(CITATION_MARK)))
                yield mention

    def _resolve_groups(self, mentions: list[Mention]) -> None:
        """Restrict each group to its statements that are asserted unambiguously elsewhere, if it has any."""
        assertions = (mention for mention in mentions if mention.span.stance is Stance.ASSERTED)
        asserted = {
            item for mention in assertions for group in mention.groups if len(group) == 1 for item in group
        }
        for mention in mentions:
            if not mention.step.is_explained and (answer := _POLAR_ANSWER.match(mention.span.text)):
                mention.groups.append(self._match_polar_answer(bool(answer["yes"]), asserted))
            for group in mention.groups:
                mention.used |= group & asserted or group

    def _match_polar_answer(self, is_affirmative: bool, asserted: set[Statement]) -> set[Statement]:
        """Return the statements behind "yes" or "no": the most relevant ones with the matching polarity."""
        question = self._index.question_terms
        related = {statement for statement in self._index.statements if statement.topic & question}
        closest = select_closest(related, question)
        if (passing := closest - self._index.failing) and all(item.is_in_passage for item in passing):
            return passing
        versions = closest.union(*map(self._index.find_alternatives, closest))
        affirming = {statement for statement in closest if not statement.is_negative}
        if is_affirmative:
            return versions & asserted or affirming or versions
        return versions & asserted or related & asserted or versions - affirming or versions
