"""Splits a step into spans by their stance toward the facts that they mention, using English cue phrases."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from perishable.focus.vocabulary import DAY_OF_MONTH, MONTH_NAME
from perishable.guard.steps import ReasoningStep


class Stance(Enum):
    ASSERTED = auto()
    REPORTED = auto()  # "[1] says 10": attributed to a source, not asserted
    PAST = auto()  # "It was 10": a rejection, or only narrative tense
    CONTRASTED = auto()  # "12 rather than 10"
    OUTDATED = auto()  # "10 is out of date", "ignore [1]"
    IRRELEVANT = auto()  # "The note on plants is irrelevant"


class Span(NamedTuple):
    text: str
    stance: Stance
    cue: str = ""


_ADVERBS = r"(?: (?:now|also|since|been|clearly|too|probably|marked|flagged|as|the|an?)){0,3}"
_IS = rf"(?:is|are|was|were|been|looks|seems|s){_ADVERBS}"
_IS_NOT = r"(?:(?:(?:is|s|does) )?not|no longer|(?:is|are|does|do)n.t)"
_SMALL_COUNT = r"(?:\d|one|two|three|four|five)"
_STALE = r"out-?dated|out[ -]of[ -]date|stale|superseded|obsolete|expired"
_CUES = {
    # Cues whose scope is the preceding text.
    "outdated": rf"{_IS} (?:{_STALE}|replaced"
    r"|discontinued|deprecated|withdrawn|overridden|wrong|incorrect|old(?:er)?)|predates"
    rf"|{_IS_NOT} (?:valid|current|correct|accurate|true|right|appl(?:y|ies|icable)|holds?|the case)",
    "irrelevant": rf"{_IS} (?:irrelevant|unrelated|(?:about|for) (?:a different|another))|{_IS_NOT} relevant",
    "changed": r"(?:was|were|been) (?:extended|moved|changed|raised|lowered|updated|postponed) to"
    r"|no longer(?: (?:does|is|do|are))?(?=\W*$)",
    # Cues whose scope is the following text.
    "ignored": r"(?:ignor|discard|disregard)(?:e|ed|ing)?",
    "origin": r"(?:changed|moved|went|gone|rose|risen|fell|fallen|dropped|grew|grown|jumped|(?:in|de)creased"
    r"|raised|lowered|reduced|cut|switched|migrated|updated|upgraded|extended|renamed"
    r"|transferred|relocated|shifted|postponed|rescheduled|revised|promoted|climbed|declined)"
    r"(?: \w+){0,4}? from|(?:left|swapped|traded)(?=.{1,60}? for\b)",
    "contrasted": r"(?:not|don.t|doesn.t)(?=.{1,60}? any ?(?:more|longer))"
    r"|no longer|rather than|instead of|used to|former(?:ly)?|(?:up|down|away|over) from"
    r"|(?:newer|more recent) than|replac(?:es|ed|ing)|supersed(?:es|ing)|succeed(?:s|ed|ing)|overrides"
    r"|(?:(?<![a-z] )|(?<=and ))not(?! only| just)",
    "distanced": r"(?:is|s|was|does)(?: not|n.t)(?! only| just)|previous(?:ly)?|original(?:ly)?"
    r"|earlier|prior|old(?:er)?|outdated|stale|superseded|stopped|left|quit",
    # Cues whose scope is the whole clause.
    "past": r"was|were|had|would have"
    r"|(?:belonged|served|worked|lived|chaired|led|held|ran)(?=.{1,40}? until)",
    "reported": r"says?|said|state[sd]|list(?:s|ed)|mention(?:s|ed)?|show(?:s|ed)?|gives|claims|reports"
    r"|indicates|suggests|according to|(?<=\0  )has",
}
_CUE = re.compile(rf"\b(?=[a-z])(?:{'|'.join(f'(?:{cue})(?P<{kind}>)' for kind, cue in _CUES.items())})\b")
_BACKWARD_CUES = {"outdated": Stance.OUTDATED, "irrelevant": Stance.IRRELEVANT, "changed": Stance.CONTRASTED}
_FORWARD_CUES = {"ignored": Stance.OUTDATED, "contrasted": Stance.CONTRASTED, "distanced": Stance.PAST}
_CLAUSE_CUES = {"past": Stance.PAST, "reported": Stance.REPORTED}

_BOUNDARY = re.compile(
    r";|\(|\)|\u2014|,(?= )|\.(?= )|!(?= )|\?(?= )"
    r"| (?:-(?= )|(?:but|however|though|although|while|whereas|so|because|and|which)\b"
    r"|(?=is now\b|is currently\b|now\b|currently\b)(?<! is ))"
)
_DESTINATION = re.compile(r"\b(?:to|for)\b|$")
_BUT_NOW = re.compile(r"\bbut\b[^.;]{0,40}?\b(?:now|since|currently|today|these days)\b")
_CONCESSION = re.compile(
    r"\b(?:anyway|nevertheless|nonetheless|best|all (?:i|we) have|last known|the only)\b"
)
_DATE = rf"(?:(?:{DAY_OF_MONTH} )?(?i:{MONTH_NAME})\.? (?:{DAY_OF_MONTH},? )?)?\d{{4}}(?:-\d\d-\d\d)?"
_SOURCE_METADATA = re.compile(
    r"\((?:current|stale|superseded|expired|unrated|undated), as of[^()]{0,60}\)"
    rf"|\b(?:(?:as of|dated|last (?:updated|confirmed|verified|checked)(?: on| in)?) {_DATE}"
    r"|(?:based on|according to|from|in) the (?:(?:available|provided|given|retrieved) )?"
    r"(?:information|context)(?: available| provided)?|for (?:more|further) (?:information|details)"
    r"|step \d+|confidence: [\d.]+"
    rf"|(?:i (?:found|see)|here are) {_SMALL_COUNT}(?= \w+s\b)|{_SMALL_COUNT} (?:of them|sources?|passages?)"
    r"|(?:the|this|that|which|no) (?:\w+ )?one(?![ -](?:day|week|month|year|hour)))\b"
)
_COURTESIES = (
    r"hi|hello|hey|good (?:morning|afternoon|evening|night)|how are you|thanks|thank you|cheers|(?:good)?bye"
    r"|that(?:.s| is) all|you(?:.re| are) welcome|hallo|guten (?:morgen|tag)|(?:vielen )?danke?|tschüss"
    r"|gern geschehen|bonjour|salut|merci|au revoir|de rien|hola|buenos días|(?:muchas )?gracias|adiós"
    r"|de nada|ciao|buongiorno|grazie|olá|obrigad[oa]|bedankt|tack|dziękuję"
    r"|привет|спасибо|こんにちは|ありがとう|你好|谢谢"
)
_INTENSIFIERS = "there|again|a lot|(?:so|very) much|for now|for (?:the|your) help|schön|sehr|beaucoup|mille"
_SMALL_TALK = re.compile(
    rf"\W*+(?:(?:ok(?:ay)?|great|perfect|super)\W++)?(?:(?:{_COURTESIES})(?: (?:{_INTENSIFIERS}))?\b\W*+)++"
)
_INABILITY = (
    r"(?:i|we)(?: could not| couldn.t| do not| don.t| cannot| can.t| won.t|.m unable| have no|.ve left)"
)
_STALENESS = re.compile(rf"\b(?:{_STALE}|old)\b")
_DISCLAIMER = re.compile(rf"\b(?:{_INABILITY}|{_IS} (?:{_STALE}))\b")
_NON_CLAIM = re.compile(
    r"\b(?:let me|let.s|i(?: will| would| first|.ll)? (?:need|look|check|search)|user (?:is )?(?:ask|want)\w*"
    rf"|the question|whether|{_INABILITY}"
    r"|feel free|you.re welcome|you are welcome|(?:glad|happy) to help|hope (?:this|that) helps)\b"
    r"|\?$|^\w{0,40}(?:search|lookup|retriev|get|find|query|fetch|refresh|check|read)\w{0,40}\("
)
_ADVICE = re.compile(r"^\W*\w+(?<!s) (?:the|an?)\b|\b(?:if|should|please|your)\b")
_INTERROGATIVE = re.compile(
    r"\W*(?:wh(?:at|en|ere|ich|o|y)|how|is|are|do|does|can|has|will)\b", re.IGNORECASE
)
_TOOL_CALL = re.compile(r"[\w.-]+\(.*\)", re.DOTALL)


def is_small_talk(text: str) -> bool:
    """Return whether `text` is only a greeting, thanks or a farewell, in one of the commonest languages."""
    return _SMALL_TALK.fullmatch(text.lower()) is not None


def states_nothing(steps: list[str]) -> bool:
    """Return whether a reply, apart from its private reasoning, consists of small talk and questions."""
    reply = [step for step in steps if not isinstance(step, ReasoningStep)]
    return bool(reply) and all(step.endswith(("?", "\uff1f")) or is_small_talk(step) for step in reply)


def is_claim(step: str) -> bool:
    """Return False if the lower-case `step` is a plan, a question, a refusal, a courtesy or a lookup call."""
    return _NON_CLAIM.search(step) is None


def is_advice(clause: str) -> bool:
    """Return whether the lower-case `clause` is an instruction or a condition rather than a statement."""
    return _ADVICE.search(clause) is not None


def is_interrogative(clause: str) -> bool:
    """Return whether `clause` begins like an English question."""
    return _INTERROGATIVE.match(clause) is not None


def is_disclaimer(step: str) -> bool:
    """Return whether `step` says that the model lacks current information."""
    return _DISCLAIMER.search(step.lower()) is not None


def mentions_staleness(step: str) -> bool:
    return _STALENESS.search(step.lower()) is not None


def is_tool_call(step: str) -> bool:
    return _TOOL_CALL.fullmatch(step) is not None


def split_clauses(text: str) -> list[str]:
    """Split `text` at punctuation and at English conjunctions."""
    return _BOUNDARY.split(text)


def split_spans(step: str) -> list[Span]:
    """Return the spans of a lower-case `step` in order, without dates and counts that describe sources."""
    step = _SOURCE_METADATA.sub(" ", step.replace("_", " "))
    if not _CUE.search(step):
        return [Span(step, Stance.ASSERTED)]
    spans = [span for clause in split_clauses(step) for span in _split_clause(clause)]
    if "but" in step and _BUT_NOW.search(step):
        spans = _replace_stance(spans, Stance.PAST, Stance.CONTRASTED)
    if _CONCESSION.search(step):
        # "10 is out of date, but it is all I have" gives 10 as the answer.
        spans = _replace_stance(spans, Stance.OUTDATED, Stance.REPORTED)
    return [span for span in spans if span.text.strip() or span.stance is Stance.OUTDATED]


def _replace_stance(spans: list[Span], old: Stance, new: Stance) -> list[Span]:
    return [span._replace(stance=new) if span.stance is old else span for span in spans]


def _split_clause(clause: str) -> Iterator[Span]:
    start, stance, last_cue = 0, Stance.ASSERTED, ""
    for cue in _CUE.finditer(clause):
        kind = cue.lastgroup
        if cue.start() < start:
            continue
        if kind in _CLAUSE_CUES:
            if stance is Stance.ASSERTED:
                stance, last_cue = _CLAUSE_CUES[kind], cue[0]
            continue
        before, start = clause[start : cue.start()], cue.end()
        if kind in _BACKWARD_CUES:
            yield Span(before, _BACKWARD_CUES[kind], cue[0])
            stance = Stance.ASSERTED
            continue
        yield Span(before, stance, last_cue)
        if kind in _FORWARD_CUES:
            stance, last_cue = _FORWARD_CUES[kind], cue[0]
        elif destination := _DESTINATION.search(clause, start):
            yield Span(clause[start : destination.start()], Stance.CONTRASTED)
            start, stance = destination.end(), Stance.ASSERTED
    yield Span(clause[start:], stance, last_cue)
