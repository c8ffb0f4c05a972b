"""Removes the statements that an output mentions and then rejects.

Missing a stale fact is the worse error, so a value counts as rejected only if the output offers another value
for the same concept: "10 euros, though that may be outdated" still depends on the 10 euros.
"""

import re
from collections import defaultdict

from perishable.guard.citations import CITATION_MARK
from perishable.guard.matching import Mention
from perishable.guard.stance import Stance
from perishable.guard.statements import Statement, StatementIndex
from perishable.text.terms import extract_terms

_ADDITIVE = re.compile(r"\b(?:also|as well|both|in addition|additionally)\b")


class RejectionFilter:
    """Scans `mentions` in reverse, so that each is evaluated against the ones that follow it."""

    def __init__(self, index: StatementIndex, mentions: list[Mention]) -> None:
        self._index, self._mentions = index, mentions
        self._offered_by_step: dict[int, set[Statement]] = defaultdict(set)
        for mention in filter(_offers_value, mentions):
            self._offered_by_step[mention.step.index] |= mention.used
        self._offered: set[Statement] = set().union(*self._offered_by_step.values())
        self._asserted_later: set[Statement] = set()
        self._rejected_later: set[Statement] = set()

    def update_mentions(self) -> None:
        """Remove the rejected statements from each `mention.used`."""
        is_rejected_next = False
        for mention in reversed(self._mentions):
            stance = mention.span.stance
            if is_rejected_next:
                self._rejected_later |= mention.used
            rejected = {statement for statement in mention.used if self._is_rejected(mention, statement)}
            if stance in (Stance.OUTDATED, Stance.IRRELEVANT):
                self._rejected_later |= rejected
            if stance is Stance.ASSERTED and _offers_value(mention):
                self._asserted_later |= mention.used - self._rejected_later
            # "That is outdated" refers to the statements that were mentioned last.
            is_rejected_next = not mention.used and (is_rejected_next or stance is Stance.OUTDATED)
            mention.used -= rejected

    def _is_rejected(self, mention: Mention, statement: Statement) -> bool:
        (text, stance, cue), value = mention.span, statement.value
        if cue and stance is not Stance.REPORTED and statement.contains_cue(cue):
            stance = Stance.ASSERTED
        is_bare_citation = CITATION_MARK in text and mention.terms.isdisjoint(statement.terms)

        def has_alternative(others: set[Statement]) -> bool:
            return any(self._index.are_alternatives(statement, other) for other in others)

        match stance:
            case Stance.ASSERTED | Stance.REPORTED if statement in self._asserted_later:
                return False
            case Stance.ASSERTED if statement in self._rejected_later:
                return has_alternative(self._asserted_later)
            case Stance.ASSERTED:  # "[1] and [2] disagree" only lists the candidates
                return is_bare_citation and all(map(has_alternative, (self._asserted_later, mention.used)))
            case Stance.REPORTED if statement not in self._rejected_later:
                return has_alternative(self._asserted_later)
            case Stance.REPORTED | Stance.PAST:
                return has_alternative(self._offered)
            case Stance.IRRELEVANT:
                return True
            case Stance.OUTDATED if is_bare_citation or (value and value.isdisjoint(mention.terms)):
                return True
            case Stance.OUTDATED | Stance.CONTRASTED:
                return has_alternative(self._offered) or self._has_successor(statement, mention)

    def _has_successor(self, statement: Statement, mention: Mention) -> bool:
        """Return whether a differently worded statement is offered in the same step, or on the same topic."""
        common_nouns = extract_terms(" ".join(filter(str.islower, statement.text.split())))
        topic = self._index.question_terms.intersection(common_nouns)
        return any(
            statement.may_be_alternative(other)
            and (other in self._offered_by_step[mention.step.index] or topic & other.terms)
            for other in self._offered
        )


def _offers_value(mention: Mention) -> bool:
    """Return whether the mention can replace another value. "She also speaks Dutch" cannot."""
    text, stance, _ = mention.span
    return bool(mention.used) and stance in (Stance.ASSERTED, Stance.REPORTED) and not _ADDITIVE.search(text)
