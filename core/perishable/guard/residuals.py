"""Attributes an answer's residual: what neither the question nor the statements that it states explain."""

import re
from itertools import combinations, dropwhile, permutations, product

from perishable.guard.matching import Mention
from perishable.guard.stance import Stance, is_disclaimer, is_interrogative, mentions_staleness, split_clauses
from perishable.guard.statements import Statement, StatementIndex, prefer_passing, select_closest
from perishable.guard.steps import ReasoningStep
from perishable.text import quantities
from perishable.text.quantities import Quantity, is_derivable, parse_unit
from perishable.text.terms import extract_terms

_PERIOD = re.compile(r"\b(minute|hour|day|week|month|year)(?:s|ly)?\b")
_MAX_OPERANDS = 6  # from the facts and from the step; with more, some pair gives any result by chance
_MIN_LARGE_COUNT, _MAX_ESTIMATE_ERROR = 1_000, 0.25


class ResidualAnalysis:
    """Adds to `mention.used` the statements that its residual is computed from, compares or answers from."""

    def __init__(self, index: StatementIndex, mentions: list[Mention]) -> None:
        self._index, self._mentions, self._question = index, mentions, index.question_terms
        self._answer = [mention for mention in mentions if not isinstance(mention.step.text, ReasoningStep)]
        self._claims = [
            mention
            for mention in self._answer or mentions
            if mention.step.is_prose_claim and not mention.step.is_explained
            if mention.span.stance not in (Stance.OUTDATED, Stance.IRRELEVANT)
        ]
        self._clauses = list(filter(extract_terms, split_clauses(index.question)))

    def update_mentions(self) -> None:
        """Add the statements that are used implicitly, and remove those that reasoning only surveys."""
        self._discard_surveyed()
        self._attribute_quantities()
        self._attribute_comparisons()
        for clause in self._clauses:
            self._attribute_question(clause)

    def _collect_used(self) -> set[Statement]:
        return set().union(*(mention.used for mention in self._mentions))

    def _discard_surveyed(self) -> None:
        """Drop the failing statements that reasoning only lists, if passing ones explain the answer."""
        used: set[Statement] = set().union(*(mention.used for mention in self._answer))
        if len(self._answer) == len(self._mentions) or not used or used & self._index.failing:
            return
        explained = self._index.collect_terms(used)
        covers_question = self._question <= explained
        covers_answer = all(claim.residual <= explained for claim in self._claims)
        surveys = {mention.step.index for mention in self._mentions if mention.used & used}
        for mention in self._mentions:
            is_survey = mention.span.stance is Stance.REPORTED or mention.step.index in surveys
            is_flagged = (covers_question or covers_answer) and mentions_staleness(mention.step.text)
            if is_flagged or (is_survey and covers_answer):
                mention.used -= self._index.failing

    def _attribute_quantities(self) -> None:
        """Attribute each number that no statement gives to those from which it can be computed."""
        used = sorted(self._collect_used(), key=lambda item: (item.fact_index, item.text))
        unused = {statement for statement in self._index.statements if statement.numbers}.difference(used)
        for mention in self._mentions:
            context = mention.terms | self._question
            for result in _list_unexplained(mention):
                related = {item for item in unused if len(context & item.topic) > item.is_in_passage}
                known = self._collect_operands(result, mention, used)
                pairs = list(combinations(known, 2))
                if is_derivable(result, pairs):
                    mention.used.update(item for item in used if _is_input(item, result, known, mention))
                    mention.residual.discard(result.term)
                elif inputs := {item for item in related if _is_input(item, result, known, mention)}:
                    mention.used |= prefer_passing(select_closest(inputs, context))
                elif is_derivable(result, pairs, rounded=True):
                    mention.residual.discard(result.term)
                elif mention.step.is_prose_claim:
                    named = (item for item in related if item.subject & context & self._index.subjects)
                    similar = (statement for statement in named if _is_similar(statement, result))
                    mention.used |= select_closest(similar, context) & self._index.failing

    def _collect_operands(self, result: Quantity, mention: Mention, used: list[Statement]) -> set[Quantity]:
        """Return the quantities of the question, of the `used` statements and of the rest of the step."""
        given = [*self._index.question_quantities, *(item for source in used for item in source.quantities)]
        stated = [quantity for quantity in mention.step.quantities if quantity.term != result.term]
        ratios = _find_period_ratios(" ".join([mention.span.text, *(source.text for source in used)]))
        return ratios.union(given[:_MAX_OPERANDS], stated[:_MAX_OPERANDS])

    def _attribute_comparisons(self) -> None:
        """Attribute a claim about another subject to that subject's value of a predicate in use."""
        index, used = self._index, self._collect_used()
        explained = self._index.collect_terms(used)
        predicates: set[str] = set().union(*(statement.predicate for statement in used))
        comparable = {item for item in index.statements if item.predicate & predicates or not item.concept}
        # "Which is larger?" compares all subjects without naming them.
        is_selection = index.question.lower().startswith("which") and not self._question & index.subjects
        for claim in self._claims:
            is_comparison = " than " in claim.span.text
            names = index.subjects if is_selection and claim.used else claim.terms & index.subjects
            for name in names - explained if is_comparison or index.is_mixed else ():
                named = {statement for statement in index.statements if name in statement.subject}
                candidates = named & comparable or (named if is_comparison else ())
                closest = select_closest(candidates, explained | claim.terms | self._question)
                claim.used |= (closest if is_comparison else prefer_passing(closest)) & index.failing

    def _attribute_question(self, clause: str) -> None:
        """Attribute the residual to what a `clause` of the question asks for, if nothing used covers it."""
        index, used, terms = self._index, self._collect_used(), set(extract_terms(clause))
        explained = self._index.collect_terms(used)
        if not (gap := terms - explained) or not (used or index.is_mixed):
            return
        # Without keys, a similar statement is another version, unless a separate clause asks for it.
        versioned = (statement for statement in used if statement.concept or len(self._clauses) == 1)
        unused = {item for item in index.statements if not index.is_other_subject(item, self._question)}
        unused = unused.difference(used, *map(index.find_alternatives, versioned))
        matching = (statement for statement in unused if gap & statement.topic)
        closest = prefer_passing(select_closest(matching, terms, self._question, explained))
        requested = {statement for statement in closest if self._is_requested(statement, terms, gap, used)}
        asking = list(dropwhile(lambda text: not is_interrogative(text), self._clauses))
        if not requested and is_interrogative(clause) and 0 < len(used) < len(asking):
            # The clause is worded unlike any fact, so it may ask for any other one about its subject.
            requested = {statement for statement in unused if statement.subject & self._question}
        for statement in requested & index.failing:
            if claim := self._find_claim(statement, gap, explained):
                claim.used.add(statement)

    def _is_requested(
        self, statement: Statement, terms: set[str], gap: set[str], used: set[Statement]
    ) -> bool:
        """Return whether the `gap` names a key of `statement`, or it matches `terms` better than `used`."""
        if gap & statement.subject or (statement.concept and gap & statement.predicate):
            return True
        coverage = max((len(self._index.collect_terms([item]) & terms) for item in used), default=0)
        advantage = len(statement.topic & terms) - coverage
        # Shared words alone do not override the retriever's order.
        is_outranked = any(item.fact_index < statement.fact_index for item in used)
        if is_outranked and len(self._clauses) == 1 and not statement.concept:
            return False
        return advantage >= (max(2, len(terms) / 3) if statement.is_in_passage else 1)

    def _find_claim(self, statement: Statement, gap: set[str], explained: set[str]) -> Mention | None:
        """Return the claim, if any, that most likely answers the `gap` in the question from `statement`."""
        claims = self._claims
        if any(map(is_disclaimer, {mention.step.text for mention in self._answer})):
            # Once part of the question is declined, only an unexplained number can still answer it.
            return next(filter(_list_unexplained, claims), None)
        cues = (gap & statement.topic) | (statement.likely_value - self._question)
        candidates = [
            *(claim for claim in claims if claim.terms & cues),
            *filter(_is_elliptical, claims),
            *(claim for claim in claims if claim.residual - explained or " than " in claim.span.text),
            # "Who is heavier, A or B?" cannot be answered without B, even if the answer names only A.
            *(claims if gap & statement.subject and self._question - self._index.by_term.keys() else ()),
        ]
        return next(iter(candidates), None)


def _list_unexplained(mention: Mention) -> list[Quantity]:
    stated = mention.step.quantities if any(term[0].isdigit() for term in mention.residual) else ()
    return [quantity for quantity in stated if quantity.term in mention.residual]


def _is_elliptical(mention: Mention) -> bool:
    """Return whether the first clause has no terms, so that it can only affirm the question: "It does"."""
    return not extract_terms(split_clauses(mention.span.text)[0])


def _is_input(statement: Statement, result: Quantity, known: set[Quantity], mention: Mention) -> bool:
    """Return whether one operation on a quantity of `statement` and a `known` one gives `result`."""
    partners = known | _find_period_ratios(f"{mention.span.text} {statement.text}")
    inputs = (quantity for quantity in statement.quantities if quantity.term != result.term)
    return is_derivable(result, product(inputs, partners))


def _is_similar(statement: Statement, result: Quantity) -> bool:
    """Return whether `statement` has a quantity of the same kind as `result`."""
    dimension = parse_unit(result.unit)[0]
    values = [item.value for item in statement.quantities if parse_unit(item.unit)[0] == dimension]
    if dimension in (quantities.CURRENCY, quantities.PERCENT) or result.unit == "degrees":  # not converted
        return bool(values)
    errors = (abs(result.value / value - 1) for value in values if value >= _MIN_LARGE_COUNT)
    return any(error < _MAX_ESTIMATE_ERROR for error in errors)


def _find_period_ratios(text: str) -> set[Quantity]:
    """Return the ratios of the time units in `text`, such as 12 for "a month" and "a year"."""
    periods = set(_PERIOD.findall(text.lower()))
    ratios = (round(quantities.get_conversion_factor(*pair) or 0) for pair in permutations(periods, 2))
    return {Quantity(str(ratio), ratio, "") for ratio in ratios if ratio > 1}
