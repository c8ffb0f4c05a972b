"""Decides whether an expression is the time that a text is about.

Its adjacent words tell a time from an amount, a model, a name or a title. Its clause tells the time asked
about from background, as in "I joined in 2019. Who runs it?".
"""

import re
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

from perishable.focus.expressions import Context, Expression, Kind
from perishable.focus.periods import Period
from perishable.focus.vocabulary import PAST_VERB, Tense, compile_pattern, make_word_set

_TIME_PREPOSITIONS = make_word_set(
    "in during since throughout until till circa year years mid early late pre post"
)
_AMBIGUOUS_PREPOSITIONS = make_word_set("before after by for from between through thru to around over than")
_PERIOD_PARTS = make_word_set(
    "as start beginning middle end close course rest half quarter month months week weeks day days"
)
_DETERMINERS = make_word_set("the our my your its their his her")
_LABELS = make_word_set("""
    account apartment bug build case chapter code error extension flat flight form id invoice iso issue item
    line model no number order page part pin port release rfc room route rule section serial sku suite
    ticket unit v version
""")
_AMOUNT_VERBS = make_word_set("""
    add bought buy cost costs count cut decrease decreased divide divided divisible drop dropped fall fell
    go goes grew grow increase increased it less limit more multiplied multiply number numbers one paid pay
    priced raise range reduce rent rise rose score sell sells set sold something sum them up value values
    went
""")
_UNITS = make_word_set("""
    bit byte calorie cc cent character dollar dpi eur euro feet ft g gb gbp hz k kb kcal kg km lb m mah mb
    mg mhz mile ml mm ms people percent pixel pound px rpm sq square usd w watt word yen
""")
_PRODUCTS = make_word_set("model edition version series game movie film novel album song car error port form")
_EVENTS = make_word_set("""
    audit award awards campaign census championship championships class conference crash crisis cup
    earthquake election elections final finals flood games harvest meeting olympics outage pandemic prize
    recession referendum season summit survey tournament war
""")
_DATED_NOUNS = _EVENTS | make_word_set("""
    accounts budget data earnings figures forecast headcount policy population price prices profit rate
    rates report results revenue review salary sales tax
""")
_QUANTITIES = make_word_set("""
    amount balance batch capacity cube divisors factorial factors fee length log maximum minimum multiple
    multiples resolution root size square total
""")
_AMOUNT_HEADS = (_DATED_NOUNS - _EVENTS) | _AMOUNT_VERBS | _QUANTITIES
_FUNCTION_WORDS = make_word_set("""
    according across after against alone and are as at be before but by compared did do does for from had
    has have how if in inclusive instead is of on only onward onwards or per please so than that the through
    to under until versus vs was were what when where which while who why will with
""")
_AMBIGUOUS_NAMES = make_word_set("april may june august jan mar fall spring h1 h2")

_WORD = compile_pattern(r"[\w']+|[^\w\s-]")
_STREET = compile_pattern(r" (?:\w+ ){1,3}(?:st|street|ave|avenue|rd|road|blvd|boulevard|lane)\b| broadway")
_CODE_PREFIX = compile_pattern(r"(?:[$€£¥#=+*] ?|[/.]|\d[,:]|(?<!mid)(?<!pre)(?<!post)-)\Z")
_CODE_SUFFIX = compile_pattern(r"[-/.]\w| ?[%€£$+*=°]|: (?-i:[A-Z])")
_TITLE_WORD = re.compile(r"\b(?:Last|Next|This|Past|Ago|Yesterday|Today|Tonight|Tomorrow)\b")
_NON_TEMPORAL_TOPICS = make_word_set(
    "novel character protagonist villain plot lyrics tile binary hex numerals"
)
_CONTEST_WORDS = make_word_set("won winner winners hosted champion champions medal medals")
_SCALE_WORDS = make_word_set(
    "temperature temperatures degrees high highs low lows age aged score scores scored"
)
_WINDOW_LENGTH = 60
_MAX_YEARS_AHEAD = 30

_AUXILIARY = (
    r"(?:(?P<past>was|were|did|had)|(?P<future>will|won't)"
    r"|is|are|am|do|does|has|have|can|could|should|would|(?:what|who|where|how)'s)(?:n't)?\b"
)
_QUESTION_WORD = (
    r"(?:what|which|who|whom|whose|where|when(?! (?:i|we)\b)|why|how|please|tell|show|list|give"
    r"|is|are|am|do|does|did|was|were|has|have|can|could|should|would|will)(?:n't)?\b"
)
_CLAUSE_BOUNDARY = compile_pattern(
    r"(?<!\bvs)(?<!\b[dm]r)(?<!\binc)(?<!\b[a-z])[.?!;:] (?!\d)|, (?!\d)| -+ "
    rf"| (?:and|but|so) (?={_QUESTION_WORD})| (?=because |(?:that|which|i|we|you|he|she|they) {PAST_VERB})"
    r"|(?<=\d) (?=what |how )"
)
_INTERROGATIVE = compile_pattern(rf"(?:(?:and|but|so|now) )?{_QUESTION_WORD}")
_POLITE_PREFIX = compile_pattern(
    r"\b(?:can|could|would|do) you (?:please )?(?:tell|know|remember|recall|remind|check)\b"
)
_FIRST_AUXILIARY = compile_pattern(rf"\b{_AUXILIARY}")
_ANY_PAST_VERB = compile_pattern(rf"\b{PAST_VERB}")
_PRESENT_WORD = compile_pattern(
    r"\b(?:still|current(?:ly)?|any ?more|any longer|nowadays|these days|at (?:present|the moment)|outdated"
    r"|(?:out of|up to) date|(?<=.)(?<!from )(?<!until )(?<!till )(?<!to )(?<!ago )(?:now|today))\b"
)
_TIME_ANAPHORA = compile_pattern(
    r"\b(?:then|at the time|that (?:time|day|week|month|quarter|year|period|date))\b"
)
_ADVERBIAL_PREFIX = compile_pattern(
    r"(?:(?:and|as|of|in|on|at|for|by|from|since|during|before|after|until|between|back|the|early|mid|late"
    r"|start|end|according|to) )*"
)
_ADVERBIAL_SUFFIX = compile_pattern(r"(?: \w+)?(?:[,:?] ?)?")
# "What is the total [we spent in 2024]?" asks for the content of the clause. "What is the price of the plan
# [I bought in 2024]?" and "What is the plan [I bought in 2024] worth?" ask about something else.
_COUNT_OF = r"(?:total )?(?:number|amount|total|sum|names?|list) of "
_FUNCTION_WORD = (
    "of|for|on|in|at|to|with|from|about|and|but|if|when|where|while|since|after|before|because|given"
)
_NOUN_PHRASE = rf"(?:the|all|my|our) (?:{_COUNT_OF})?(?:(?!(?:{_FUNCTION_WORD}) )[\w'-]+ ){{1,3}}"
_REQUEST_PREFIX = compile_pattern(
    r"\b(?:(?:me|us|know|remember|recall|check) (?:wh\w+|how|if) (?:\w+ )?"
    rf"|(?:(?:what|which|who)(?: is| are|'s)|list|(?:show|give|tell) (?:me|us)) {_NOUN_PHRASE}"
    r"|how much is the (?:total|amount|sum) )(?:that |which )?\Z"
)
_NO_PREDICATE = compile_pattern(r"\W*$|[.?!]| (?:on|in|at|to|for|from|with|by|per|across) ")
_OBJECT_PRONOUN = compile_pattern(r"\b(?:it|them|one) ")
COMPARISON_WITH_NOW = compile_pattern(
    r"\b(?:and|or|versus|vs\.?|than|compared? (?:to|with))(?: \w+){0,5}? (?:now|today|currently)\W*$"
)


class _Window(NamedTuple):
    """An expression's text and surroundings. The word lists are lowercase, nearest first and padded."""

    text: str
    suffix: str
    previous: list[str]
    following: list[str]


def is_temporal(expression: Expression, context: Context) -> bool:
    """Return whether `expression` denotes one time in its context."""
    start, end, (period, kind, _) = expression
    prefix, text = context.text[max(0, start - _WINDOW_LENGTH) : start], context.text[start:end]
    suffix = context.text[end : end + _WINDOW_LENGTH]
    previous = [*reversed(_WORD.findall(prefix.lower().removesuffix("'"))), "", ""]
    window = _Window(text, suffix, previous, [*_WORD.findall(suffix.lower()), ""])
    if kind is Kind.RELATIVE:
        return not _is_title(window, context)
    if kind is Kind.RECURRING:
        return _is_single_occurrence(window, context)
    if kind is Kind.DATE and any(map(str.isalpha, text)):
        return True
    if previous[0] in _LABELS or _CODE_PREFIX.search(prefix[-6:]) or _CODE_SUFFIX.match(suffix):
        return False
    if kind is not Kind.NUMBER:
        return kind is Kind.DATE
    return _is_decade(window, context) if text[-1] in "sS" else _is_year(window, context, period)


def _is_title(window: _Window, context: Context) -> bool:
    """True for "Who wrote Yesterday?". Capitals do not count at a sentence start or in title case."""
    starts_sentence = window.previous[0] in ("", ".", "?", "!", ":")
    return not context.text.istitle() and bool(_TITLE_WORD.search(window.text, int(starts_sentence)))


def _is_single_occurrence(window: _Window, context: Context) -> bool:
    """True for "Who called in May?"; False for "Who is May?", "Is it cold in May?" and "in May's report"."""
    text, suffix, previous, following = window
    continues_name = suffix[1:2].isupper() and suffix[0] == " " and following[0] != "i" and text.isalpha()
    if suffix.startswith("'s") or continues_name or following[0] in _UNITS:
        return False
    if following[0] == "of" or following[0] in _EVENTS or context.tense is Tense.PRESENT:
        return False  # "The first quarter of the match", "the winter olympics".
    preposition = previous[1] if previous[0] == "the" else previous[0]
    is_period_part = previous[0] == "of" and previous[1] in _PERIOD_PARTS
    if preposition in _TIME_PREPOSITIONS or preposition in ("on", "between") or is_period_part:
        return True
    if text.lower() in _AMBIGUOUS_NAMES:
        return False
    return preposition in _AMBIGUOUS_PREPOSITIONS or following[0] in _DATED_NOUNS


def _is_decade(window: _Window, context: Context) -> bool:
    """True for "the 90s"; False for "in her 90s", "two RTX 2080s" and "temperatures in the 90s"."""
    previous = window.previous
    if window.text[:4].isdigit():
        return previous[0] == "the" or previous[0] in _TIME_PREPOSITIONS
    determiner = previous[1] if previous[0] in ("early", "mid", "late") else previous[0]
    return determiner == "the" and context.tokens.isdisjoint(_SCALE_WORDS)


def _is_year(window: _Window, context: Context, period: Period) -> bool:
    _, suffix, previous, (next_word, *_) = window
    year, current_year = period.start.year, context.now.year
    if next_word.removesuffix("s") in _UNITS or next_word in _UNITS or _STREET.match(suffix):
        return False
    if context.tokens & _NON_TEMPORAL_TOPICS and context.tense is Tense.PRESENT:
        return False
    ends_phrase = not next_word[:1].isalnum() or next_word in _FUNCTION_WORDS
    if previous[0] in _TIME_PREPOSITIONS or (previous[0] == "of" and previous[1] in _PERIOD_PARTS):
        is_count = next_word.endswith("s") and next_word not in _DATED_NOUNS and suffix[1].islower()
        return ends_phrase or not is_count or (1900 < year <= current_year and year != 2000)
    if period.end.year > current_year + _MAX_YEARS_AHEAD or (year < 1950 and year % 50 == 0):
        return False
    if context.tokens & _CONTEST_WORDS and year % 50:
        return True
    return _is_phrase_final_year(window, period) if ends_phrase else _is_attributive_year(window, context)


def _is_phrase_final_year(window: _Window, period: Period) -> bool:
    """True for "before 2019" and "the census of 2011"; False for "divided by 2000" and "a budget of 2000"."""
    preposition, head = window.previous[:2]
    is_range = period.end.year - period.start.year > 1
    if preposition == "of":
        return head in _EVENTS or (period.start.year % 50 > 0 and head not in _AMOUNT_HEADS)
    if (head, preposition) == ("up", "to"):
        return period.start.year % 50 > 0
    if preposition in _AMBIGUOUS_PREPOSITIONS:
        has_unround_end = is_range and bool(period.start.year % 50 or (period.end.year - 1) % 50)
        return head not in _AMOUNT_VERBS or preposition in ("before", "after") or has_unround_end
    return preposition in _DATED_NOUNS or (is_range and preposition in ("", ",", "(", "period"))


def _is_attributive_year(window: _Window, context: Context) -> bool:
    """True for "the 2019 audit"; False for "the 2019 Honda Civic" and "Office 2019 licence"."""
    _, suffix, (previous, *_), following = window
    is_determiner = previous in _DETERMINERS or previous.endswith("'s")
    starts_phrase = not previous or is_determiner or previous in _AMBIGUOUS_PREPOSITIONS
    if not starts_phrase or not _PRODUCTS.isdisjoint(following[:2]):
        return False
    if following[0] in _DATED_NOUNS or not (_EVENTS | {"report"}).isdisjoint(following[:4]):
        return True
    return suffix[1].islower() and not following[0].endswith("s") and context.tense is Tense.PAST


class _Clause(NamedTuple):
    """A span of the question. `question_tense` is None for a declarative clause."""

    start: int
    end: int
    question_tense: Tense | None


def is_background(expression: Expression, context: Context) -> bool:
    """Return whether `expression` dates something other than what the question asks for."""
    question = context.text
    clauses, tenses, has_present_adverb = _split_clauses(question)
    first, last = (
        clauses[bisect_right(clauses, offset, key=lambda clause: clause.start) - 1]
        for offset in (expression.start, expression.end - 1)
    )
    prefix, suffix = question[first.start : expression.start], question[expression.end : last.end]
    has_begun = expression.interpretation.period.start <= context.now
    if first.question_tense:  # "Is the 2024 price still valid?", but not "Is it still valid next week?"
        is_about_now = _PRESENT_WORD.search(f"{prefix}_{suffix}") and not COMPARISON_WITH_NOW.search(question)
        return first.question_tense is Tense.PRESENT and bool(is_about_now) and has_begun
    if not tenses or Tense.PAST in tenses:
        return False
    # An adverbial, as in "For 2027, what is the budget?"
    is_adverbial = _ADVERBIAL_PREFIX.fullmatch(prefix) and _ADVERBIAL_SUFFIX.fullmatch(suffix)
    is_requested = _NO_PREDICATE.match(suffix) and _REQUEST_PREFIX.search(question, 0, first.start)
    if is_adverbial or (is_requested and not _OBJECT_PRONOUN.search(prefix)):
        return has_present_adverb and has_begun
    return has_begun or Tense.FUTURE not in tenses


@lru_cache(maxsize=1)
def _split_clauses(question: str) -> tuple[list[_Clause], set[Tense], bool]:
    """Return the clauses, the tenses of the interrogative ones, and whether one has a word like "now"."""
    starts = [0, *(match.end() for match in _CLAUSE_BOUNDARY.finditer(question))]
    clauses = [
        _Clause(start, end, _detect_clause_tense(question[start:end], question[max(0, start - 2) : start]))
        for start, end in zip(starts, [*starts[1:], len(question)], strict=True)
    ]
    has_present_adverb = any(
        tense and _PRESENT_WORD.search(question[start:end]) for start, end, tense in clauses
    )
    return clauses, {tense for _, _, tense in clauses if tense}, has_present_adverb


def _detect_clause_tense(clause: str, separator: str) -> Tense | None:
    """Return the tense of the first auxiliary verb (by default the present), or None for a declarative."""
    starts_sentence = not separator or not separator[0].isalnum()
    is_relative = not starts_sentence and clause.startswith("which") and _ANY_PAST_VERB.match(clause, 6)
    if is_relative or not (
        _INTERROGATIVE.match(clause) or (starts_sentence and clause.rstrip().endswith("?"))
    ):
        return None
    if _TIME_ANAPHORA.search(clause):
        return Tense.PAST
    if auxiliary := _FIRST_AUXILIARY.search(_POLITE_PREFIX.sub("", clause)):
        return Tense.PAST if auxiliary["past"] else Tense.FUTURE if auxiliary["future"] else Tense.PRESENT
    return Tense.PAST if _ANY_PAST_VERB.search(clause) else Tense.PRESENT
