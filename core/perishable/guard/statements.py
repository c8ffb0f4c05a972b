"""Splits facts into statements, and indexes them by their terms."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise, product, starmap
from typing import Any

from perishable.facts.values import to_scalar
from perishable.guard.citations import remove_citations
from perishable.text.quantities import Quantity, extract_quantities, is_restatement
from perishable.text.terms import MONTH_TERMS, extract_names, extract_terms, select_numeric
from perishable.text.tokenization import split_sentences, tokenize

_NEGATION = re.compile(r"\b(?:no|non|not|never|cannot|\w+n['\u2019]t)\b", re.IGNORECASE)
_COPULA = re.compile(r" (?:is|are) ([a-z]+)\b")
_BLOCK_START = re.compile(r"\n(?=[ \t]*(?:[-*|#]|\d+\. ))")
_MAX_VALUE_TERMS, _MAX_SENTENCE_TERMS, _MIN_QUOTED_TOKENS = 3, 12, 6


class Statement:
    """A short fact, or the sentence `text` of a passage.

    Attributes:
        terms: The terms of its text and value. `topic` adds those of its subject and predicate.
        concept: Its explicit subject and predicate. A short fact without them has both inferred.
        value: The terms that identify it on their own: its explicit value, or else its numbers.
        attribute: The terms of a value such as "available", which identify it only beside `predicate`.
    """

    def __init__(self, fact: Mapping[str, Any], fact_index: int, text: str, is_passing: bool) -> None:
        self.fact_index, self.text, self.is_passing, self.is_in_passage = fact_index, text, is_passing, False
        subject, predicate = to_scalar(fact.get("subject")), to_scalar(fact.get("predicate"))
        self.raw_value = None if fact.get("value") == fact.get("text") else fact.get("value")
        self.concept = None if None in (subject, predicate) else (str(subject), str(predicate).casefold())
        self.subject, self.predicate = (set(extract_terms(key)) for key in self.concept or ("", ""))
        value = set() if self.raw_value is None else set(extract_terms(str(self.raw_value)))
        self.terms = value.union(extract_terms(text))
        if len(self.predicate) > 1 and len(words := tokenize(str(predicate))) > 2:
            self.terms.add("".join(word[0] for word in words))  # the predicate's acronym
        self.topic = self.terms | self.subject | self.predicate
        self.numbers = select_numeric(self.terms) - (self.predicate - value)
        self.value = value if 0 < len(value) <= _MAX_VALUE_TERMS else self.numbers
        self.attribute: set[str] = set()
        if not value.isdisjoint(self.numbers):
            self.value = value & (self.numbers | MONTH_TERMS)
        elif str(self.raw_value).islower() and not self.predicate.isdisjoint(self.terms):
            self.attribute = value

    def infer_keys(self, subjects: set[str]) -> None:
        """Read "<predicate> is <attribute>" from the text. Its first run of `subjects` is the subject."""
        runs = (run for is_lower, run in groupby(self.text.split(), str.islower) if not is_lower)
        self.subject = next(filter(None, (subjects & extract_names(" ".join(run)) for run in runs)), set())
        self.predicate = self.terms - self.subject - self.numbers
        copula = _COPULA.search(self.text)
        if copula and (predicate := self.predicate.intersection(extract_terms(self.text[: copula.start()]))):
            self.predicate, self.attribute = predicate, set(extract_terms(copula[1])) - self.numbers

    @cached_property
    def names(self) -> set[str]:
        return extract_names(self.text)

    @property
    def likely_value(self) -> set[str]:
        """`value`, or else its names."""
        return self.value or self.names

    @cached_property
    def bigrams(self) -> set[tuple[str, str]]:
        return set(pairwise(tokenize(self.text)))

    @cached_property
    def quantities(self) -> list[Quantity]:
        quantities = [quantity for quantity in extract_quantities(self.text) if quantity.term in self.numbers]
        if self.numbers & self.value <= {quantity.term for quantity in quantities} or self.raw_value is None:
            return quantities
        return quantities + extract_quantities(str(self.raw_value))

    @cached_property
    def is_negative(self) -> bool:
        return not self.raw_value if isinstance(self.raw_value, bool) else bool(_NEGATION.search(self.text))

    def contains_quantity(self, stated: Sequence[Quantity]) -> bool:
        """Return whether one of `stated`, which have the same digits, restates one of its numbers."""
        is_unparsed = stated[0].term in self.numbers - {quantity.term for quantity in self.quantities}
        return is_unparsed or any(starmap(is_restatement, product(stated, self.quantities)))

    def contains_cue(self, cue: str) -> bool:
        """Return whether the text has the stance `cue` itself, so that a span with it may be a quotation."""
        is_shared_negation = _NEGATION.search(cue) and self.is_negative
        return bool(is_shared_negation or re.search(rf"\b{re.escape(cue)}\b", self.text, re.IGNORECASE))

    def may_be_alternative(self, other: Statement) -> bool:
        """Return whether nothing rules out that `other` gives a different value for the same concept."""
        is_same = self.terms == other.terms and self.is_negative == other.is_negative
        if is_same or self.fact_index == other.fact_index:
            return False
        if self.concept and other.concept:
            return self.concept == other.concept
        return not self.terms.isdisjoint(other.terms)

    def is_alternative(self, other: Statement) -> bool:
        """Return whether `other` gives a different value for the same concept, by keys or else by terms."""
        if not self.may_be_alternative(other):
            return False
        if self.concept and other.concept:
            return True
        words, other_words = self.terms - self.numbers, other.terms - other.numbers
        shared = words & other_words
        if 2 * len(shared) < min(len(words), len(other_words)):
            return False
        if len(shared) < 2 and bool(self.numbers) != bool(other.numbers):
            return False
        # "Lyon holds 120" and "Porto holds 75" have different subjects.
        if self.names - shared and other.names - shared and self.numbers != other.numbers:
            return False
        # "Sam is vegetarian" and "Sam cycles" share only their subject.
        return words == other_words or not shared <= self.names & other.names


class StatementIndex:
    """The statements of `facts`. `Attributor` defines the arguments.

    Attributes:
        by_term: The statements that have each term.
        passing_terms: The terms of all passing facts.
        is_mixed: Whether some facts pass and others fail.
        subjects: The terms that distinguish the subjects from one another.
    """

    def __init__(
        self,
        facts: Sequence[Mapping[str, Any]],
        question: str,
        passing: Collection[int],
        versions: Collection[tuple[int, int]],
    ) -> None:
        self.question, self.question_terms = question, set(extract_terms(question))
        self.by_fact = [_split_fact(fact, index, index in passing) for index, fact in enumerate(facts)]
        self.statements = [statement for statements in self.by_fact for statement in statements]
        self.failing = {statement for statement in self.statements if not statement.is_passing}
        self._fact_terms = [set().union(*(item.topic for item in items)) for items in self.by_fact]
        self.passing_terms = self.collect_terms(item for item in self.statements if item.is_passing)
        self.is_mixed = bool(self.failing and self.passing_terms)
        self.by_term: defaultdict[str, list[Statement]] = defaultdict(list)
        for statement in self.statements:
            for term in statement.terms:
                self.by_term[term].append(statement)
        self._versions = {*versions, *((second, first) for first, second in versions)}
        self._alternatives: dict[Statement, set[Statement]] = {}
        self._infer_keys()
        subjects = {frozenset(statement.subject) for statement in self.statements}
        counts = Counter(term for subject in subjects for term in subject)
        rarest = (select_maxima(subject, lambda term: -counts[term]) for subject in subjects)
        self.subjects: set[str] = set().union(*rarest)

    @cached_property
    def question_quantities(self) -> list[Quantity]:
        return extract_quantities(self.question)

    @cached_property
    def _token_strings(self) -> list[str]:
        return [_join_tokens(tokenize(" ".join(item.text for item in items))) for items in self.by_fact]

    @cached_property
    def passing_bigrams(self) -> set[tuple[str, str]]:
        return set(pairwise(tokenize(" ".join(item.text for item in self.statements if item.is_passing))))

    def find_quoted(self, text: str) -> set[Statement]:
        """Return the statements of the facts that contain `text` verbatim, preferring the passing ones."""
        if len(tokens := tokenize(text)) < _MIN_QUOTED_TOKENS:
            return set()
        quotation = _join_tokens(tokens)
        if not (
            indices := [index for index, string in enumerate(self._token_strings) if quotation in string]
        ):
            return set()
        numbers = select_numeric(set(extract_terms(text)))  # the tokens of "500,000" contain those of "500"
        quoted = {
            item for index in indices if numbers <= self._fact_terms[index] for item in self.by_fact[index]
        }
        failing, passing = quoted & self.failing, quoted - self.failing
        if not (failing and passing):
            return quoted
        if extract_names(self.question) & self.collect_terms(failing) - self.collect_terms(passing):
            return failing  # the passing fact says the same of another subject
        # A longer sentence can reverse the one that it contains: "No employees may bring dogs."
        equal = {statement for statement in quoted if tokenize(statement.text) == tokens}
        if not equal or not equal <= failing:
            return passing
        containing = (item for item in passing if quotation in _join_tokens(tokenize(item.text)))
        is_reversed = {item.is_negative for item in containing}.isdisjoint(item.is_negative for item in equal)
        return failing if is_reversed else set()

    def are_alternatives(self, first: Statement, second: Statement) -> bool:
        """Return whether the statements give different values for one concept."""
        is_known = not second.is_in_passage and (first.fact_index, second.fact_index) in self._versions
        return is_known or first.is_alternative(second)

    def find_alternatives(self, statement: Statement) -> set[Statement]:
        """Return the statements that give another value for the concept of `statement`."""
        if statement not in self._alternatives:
            others = (other for other in self.statements if self.are_alternatives(statement, other))
            self._alternatives[statement] = set(others)
        return self._alternatives[statement]

    def collect_terms(self, statements: Iterable[Statement]) -> set[str]:
        """Return the terms of the whole facts that `statements` belong to."""
        return set().union(*(self._fact_terms[index] for index in {item.fact_index for item in statements}))

    def is_other_subject(self, statement: Statement, terms: set[str]) -> bool:
        """Return whether `terms` name a subject, and `statement` is about another."""
        named = terms & self.subjects
        return bool(named and statement.subject) and named.isdisjoint(statement.topic)

    def _infer_keys(self) -> None:
        """A subject is a name that several facts have, or a fact and the question."""
        if notes := [item for item in self.statements if not (item.concept or item.is_in_passage)]:
            counts = Counter(name for note in notes for name in note.names)
            repeated = {name for name, count in counts.items() if count > 1 or name in self.question_terms}
            for note in notes:
                note.infer_keys(repeated)


def _split_fact(fact: Mapping[str, Any], fact_index: int, is_passing: bool) -> list[Statement]:
    keys = (str(fact[key]) for key in ("subject", "predicate", "value") if fact.get(key) is not None)
    text = remove_citations(str(fact.get("text") or " ".join(keys)))
    whole = Statement(fact, fact_index, text, is_passing)
    if len(whole.terms) <= _MAX_SENTENCE_TERMS or whole.raw_value is not None:
        return [whole]
    sentences = (sentence for block in _BLOCK_START.split(text) for sentence in split_sentences(block))
    statements = [Statement(fact, fact_index, sentence, is_passing) for sentence in dict.fromkeys(sentences)]
    for statement in statements:
        statement.is_in_passage = len(statements) > 1 or len(whole.terms) > 2 * _MAX_SENTENCE_TERMS
    return statements


def _join_tokens(tokens: list[str]) -> str:
    return f" {' '.join(tokens)} "  # so that a substring search respects token boundaries


def prefer_passing(statements: set[Statement]) -> set[Statement]:
    """Return the passing `statements`, or all of them if none passes."""
    return {statement for statement in statements if statement.is_passing} or statements


def select_closest(statements: Iterable[Statement], *contexts: set[str]) -> set[Statement]:
    """Return the `statements` that have the most terms of the first context. Later ones break ties."""
    return select_maxima(statements, lambda statement: [len(statement.topic & terms) for terms in contexts])


def select_maxima[T](items: Iterable[T], get_score: Callable[[T], Any]) -> set[T]:
    """Return all `items` that have the maximum score."""
    if len(items := set(items)) < 2:
        return items
    scores = {item: get_score(item) for item in items}
    maximum = max(scores.values())
    return {item for item, score in scores.items() if score == maximum}
