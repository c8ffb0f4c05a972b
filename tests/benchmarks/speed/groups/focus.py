"""`parse_focus`. The question is repeated to fill the length."""

from functools import partial

from benchmarks.speed.inputs import NOW, RNG
from benchmarks.speed.timing import Case
from perishable import parse_focus
from perishable.focus.parser import MAX_QUESTION_LENGTH

SIZES, UNIT = (50, MAX_QUESTION_LENGTH), "characters"
QUESTIONS = {
    "Names no time": "Who is on call for the payments team at firm {letter}? ",
    "Has a non-temporal number": "How do I install Office {year} on my laptop {letter}? ",
    "Names a time": "What did plan {letter} cost in March {year}, with tax? ",
    "Nothing but dates": "in May {year}, ",
}


def make_question(template, size):
    text = template.format(letter=chr(RNG.integers(65, 91)), year=RNG.integers(1990, 2025))
    return (text * max(1, size // len(text)))[:size]


def generate_cases(size):
    for kind, template in QUESTIONS.items():
        yield Case(kind, partial(make_question, template, size), lambda text: parse_focus(text, NOW))
