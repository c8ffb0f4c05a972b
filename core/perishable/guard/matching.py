"""Finds the statements that a span of text states explicitly, by greedy set cover of its terms."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse, pairwise

from perishable.guard.stance import Span, is_advice, is_tool_call, split_clauses
from perishable.guard.statements import (
    Statement,
    StatementIndex,
    prefer_passing,
    select_closest,
    select_maxima,
)
from perishable.text.quantities import Quantity, extract_quantities, parse_unit
from perishable.text.terms import extract_names, extract_terms, select_numeric
from perishable.text.tokenization import tokenize

_MAX_QUANTITIES = 24  # of a step; further numbers match only by their digits
_MIN_RESTATED_TERMS, _MIN_RESTATED_FRACTION, _MIN_QUOTED_FRACTION = 3, 0.7, 0.8
_MIN_COPIED_BIGRAMS = 6
_MIN_WORDING_FRACTION, _MAX_DISTINGUISHING_TERMS = 0.25, 4


@dataclass
class ParsedStep:
    """A step and its lazily computed features. It is no claim if it only plans, asks or declines.

    `quoted` are the statements of the facts that contain the step verbatim.
    """

    index: int
    text: str
    is_claim: bool
    quoted: set[Statement]

    @cached_property
    def is_explained(self) -> bool:
        """Whether a passing fact contains it verbatim, so that it depends on no other."""
        return any(statement.is_passing for statement in self.quoted)

    @cached_property
    def is_prose_claim(self) -> bool:
        return self.is_claim and not is_tool_call(self.text)

    @cached_property
    def quantities(self) -> list[Quantity]:
        return list(dict.fromkeys(extract_quantities(self.text)))[:_MAX_QUANTITIES]

    @cached_property
    def names(self) -> set[str]:
        return extract_names(self.text)

    @cached_property
    def bigrams(self) -> set[tuple[str, str]]:
        return set(pairwise(tokenize(self.text)))


@dataclass(slots=True, eq=False)
class Mention:
    """A span of a step, and the statements that it refers to.

    Attributes:
        groups: The statements of one group fit equally well, and at least one of them is meant.
        used: The statements that the span depends on.
        residual: The terms that neither the question nor any group explains.
    """

    step: ParsedStep
    span: Span
    terms: set[str]
    groups: list[set[Statement]] = field(default_factory=list)
    used: set[Statement] = field(default_factory=set)
    residual: set[str] = field(default_factory=set)


class Matcher:
    """Covers the terms of one `mention` with statements, from the strongest kind of match to the weakest."""

    def __init__(self, index: StatementIndex, mention: Mention) -> None:
        self._index, self._mention, self._step = index, mention, mention.step
        self._numbers = select_numeric(mention.terms)
        self._sources = {number: self._find_sources(number) for number in self._numbers}
        self._shared: defaultdict[Statement, set[str]] = defaultdict(set)
        for term in mention.terms:
            for statement in self._sources.get(term, index.by_term.get(term, ())):
                self._shared[statement].add(term)
        for statement in list(filter(self._is_excluded, self._shared)) if index.is_mixed else ():
            del self._shared[statement]
        self._uncovered = set(mention.terms)
        self._selected: set[Statement] = set()

    def update_mention(self, cited: Iterable[set[Statement]]) -> None:
        """Set the mention's `groups`, beginning with the `cited` ones, and its `residual`."""
        question = self._index.question_terms
        for group in cited:
            self._select_best(group)
        if self._shared:
            self._select_best(self._step.quoted.intersection(self._shared) or self._find_restated())
            while candidates := self._find_by_value(self._uncovered - question):
                self._select_best(candidates)
            while candidates := self._find_by_wording(self._uncovered - question):
                self._select_best(prefer_passing(candidates))
            if self._step.is_claim:  # "It does cost 10 euros" states a value in the question's own terms
                self._select_best(self._find_by_value(self._uncovered))
        if not self._step.is_explained:
            self._mention.groups += ({statement} for statement in self._find_old_versions())
            self._mention.residual = self._uncovered - question

    def _find_sources(self, number: str) -> list[Statement]:
        """Return the statements that give `number`, in a compatible unit, rounded or converted."""
        index = self._index
        exact = [item for item in index.by_term.get(number, ()) if number in item.numbers]
        # Parsing units is slow, and needless for a code such as B12 or if the next word is the same.
        if not number[0].isdigit() or (exact and all(self._is_quoted(number, item) for item in exact)):
            return exact
        if not (stated := [quantity for quantity in self._step.quantities if quantity.term == number]):
            return exact
        sources = [statement for statement in exact if statement.contains_quantity(stated)]
        if not index.is_mixed:  # no passing fact offers another reading, so an unknown unit may be a synonym
            sources += (item for item in exact if not _have_known_units([*stated, *item.quantities], number))
        if sources or number in index.question_terms:
            return sources
        # A passage has many small numbers, so that one would match by chance.
        candidates = (item for item in index.statements if stated[0].value >= 10 or not item.is_in_passage)
        return [item for item in candidates if item.numbers and item.contains_quantity(stated)]

    def _is_quoted(self, number: str, statement: Statement) -> bool:
        return any(first == number for first, _ in self._step.bigrams & statement.bigrams)

    def _is_excluded(self, statement: Statement) -> bool:
        """Return whether the step quotes another fact, or passing facts have all that it shares with one."""
        if self._step.quoted or statement.is_passing or not statement.is_in_passage:
            return bool(self._step.quoted) and statement not in self._step.quoted
        index, shared = self._index, self._shared[statement]
        return (
            shared - self._numbers <= index.passing_terms
            and self._step.bigrams & statement.bigrams <= index.passing_bigrams
            and all(any(item.is_passing for item in self._sources[term]) for term in shared & self._numbers)
        )

    def _find_restated(self) -> set[Statement]:
        """Return the statements that have most of the span's terms and all its numbers."""
        min_count = max(_MIN_RESTATED_TERMS, _MIN_RESTATED_FRACTION * len(self._mention.terms))
        return {
            statement
            for statement, shared in self._shared.items()
            if len(shared) >= min_count and self._numbers <= shared and statement not in self._selected
            if self._step.is_prose_claim or len(shared) >= _MIN_QUOTED_FRACTION * len(statement.terms)
        }

    def _find_by_value(self, terms: set[str]) -> set[Statement]:
        """Return the statements that have a number or their value among `terms`."""
        return {
            statement
            for statement, shared in self._shared.items()
            if (found := shared & terms)
            if found & self._numbers or (found & statement.value and not self._is_off_topic(statement))
        }

    def _is_off_topic(self, statement: Statement) -> bool:
        """Return whether passing facts compete with `statement`, and its keys are not under discussion."""
        context = self._mention.terms | self._index.question_terms
        is_other_predicate = bool(statement.attribute) and statement.predicate.isdisjoint(context)
        is_other_subject = self._index.is_other_subject(statement, context)
        return self._index.is_mixed and (is_other_predicate or is_other_subject)

    def _find_by_wording(self, terms: set[str]) -> set[Statement]:
        """Return the statements that have a name among `terms`, or more of them than chance would give."""
        index, found = self._index, set()
        for statement, shared in self._shared.items():
            is_contested = index.is_mixed and not statement.is_passing
            words = (shared & terms).difference(index.passing_terms if is_contested else ())
            if index.is_mixed or not self._step.is_prose_claim:
                words -= statement.subject  # `ResidualAnalysis` attributes a bare subject
            match = statement, words, is_contested
            if words and (self._is_named(*match) or self._is_worded(*match)):
                found.add(statement)
        return found

    def _is_named(self, statement: Statement, words: set[str], is_contested: bool) -> bool:
        names = words & statement.names & self._step.names
        if names and is_contested:  # a capital that opens both texts marks no name
            names -= _get_opening_terms(self._step.text) & _get_opening_terms(statement.text)
        return bool(names) and (self._step.is_claim or not statement.value)

    def _is_worded(self, statement: Statement, words: set[str], is_contested: bool) -> bool:
        index, terms = self._index, self._mention.terms
        span_terms, novel_terms = terms - index.question_terms, statement.terms - index.question_terms
        if is_contested and not statement.is_in_passage:  # "contact support" states nothing about support
            clauses = filterfalse(is_advice, split_clauses(self._mention.span.text))
            words = words.intersection(extract_terms(" ".join(clauses)))
        if not (words and self._step.is_claim):
            return False
        if len(words) > 1:
            return len(words) >= _MIN_WORDING_FRACTION * min(len(span_terms), len(novel_terms))
        # One word suffices if it is all that a text says, or tells two versions apart.
        if not is_contested and (len(span_terms) <= 2 or len(novel_terms) <= _MAX_DISTINGUISHING_TERMS):
            return True
        if words == span_terms or statement.is_in_passage:
            return words == span_terms
        if words <= statement.predicate <= terms | index.question_terms and not self._is_off_topic(statement):
            return True
        max_difference = len(statement.terms) // 3 if is_contested else _MAX_DISTINGUISHING_TERMS
        differences = (novel_terms - other.terms for other in index.find_alternatives(statement))
        return any(words <= difference and len(difference) <= max_difference for difference in differences)

    def _find_old_versions(self) -> set[Statement]:
        """Return old versions whose value alone is stated: "10", if a selected one says "from 10 to 12"."""
        question = self._index.question_terms
        return {
            other
            for statement in self._selected
            if not (statement.is_in_passage or statement.likely_value <= self._mention.terms | question)
            for other in self._index.find_alternatives(statement)
            if set() < other.likely_value - question <= self._shared[statement]
            if statement.raw_value is None or not other.likely_value <= statement.value
        }

    def _select_best(self, candidates: set[Statement]) -> None:
        """Add the `candidates` that cover the most terms, one group for each set of covered terms."""
        terms = self._uncovered - self._index.question_terms
        by_coverage: dict[frozenset[str], set[Statement]] = {}
        for statement in select_maxima(candidates, lambda item: len(self._shared[item] & terms)):
            by_coverage.setdefault(frozenset(self._shared[statement] & terms), set()).add(statement)
        for group in by_coverage.values():
            # A citation that nothing disambiguates may mean any of its facts.
            is_matched = len(group) > 1 and any(self._shared[statement] for statement in group)
            self._mention.groups.append(self._disambiguate(group) if is_matched else group)
            self._selected |= self._mention.groups[-1]
            self._uncovered.difference_update(*(self._shared[statement] for statement in group))

    def _disambiguate(self, group: set[Statement]) -> set[Statement]:
        """Restrict `group` to the concept that the span and the question identify, and prefer what passes."""
        context, bigrams = self._mention.terms | self._index.question_terms, self._step.bigrams
        closest = select_maxima(group, lambda item: len(item.subject & self._index.question_terms))
        closest = select_closest(closest, context)
        closest = select_maxima(closest, lambda item: bool(item.concept) and item.predicate <= context)
        if (passing := prefer_passing(closest)) == closest:
            return closest
        # Word order tells whether the step copies a passing statement or an old version of it.
        copied = {
            statement
            for statement in closest
            if 2 * len(bigrams & statement.bigrams)
            > max(_MIN_COPIED_BIGRAMS, min(len(bigrams), len(statement.bigrams)))
        }
        return prefer_passing(select_maxima(copied, lambda item: len(bigrams & item.bigrams))) or passing


def _have_known_units(quantities: list[Quantity], number: str) -> bool:
    return all(parse_unit(quantity.unit)[0] for quantity in quantities if quantity.term == number)


def _get_opening_terms(text: str) -> set[str]:
    return set(extract_terms(text[:40].partition(" ")[0]))
