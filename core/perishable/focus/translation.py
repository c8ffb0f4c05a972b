"""Rewrites temporal expressions of other languages in English, using dateparser's locale data."""

import calendar
import re
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from perishable.focus.intervals import extract_tokens
from perishable.focus.rules import FOUR_DIGITS
from perishable.focus.vocabulary import MONTHS, make_word_set

_BOUNDS = ("since", "until", "before", "after", "in")
# The locale data has no prepositions. The fields follow `_BOUNDS`; "~" marks a postposition.
_PREPOSITIONS = {
    "cs": "od; do; před; po; v|ve",
    "da": "siden|fra; indtil|til; før; efter; i",
    "de": "seit|ab; bis; vor; nach; in|im|am",
    "es": "desde|a partir del?; hasta; antes del?; después del?; en",
    "fr": "depuis|dès|à partir d[eu]; jusqu'(?:à|au|en); avant; après; en",
    "it": "dal?|dall'; fino al?|entro; prima del; dopo; in|nel|a",
    "ja": "~から|~以降|~より; ~まで; ~以前; ~以後; ~に",
    "ko": "~부터; ~까지; ~이전; ~이후; ~에",
    "nb": "siden|fra; inntil|til; før; etter; i",
    "nl": "sinds|vanaf|per; tot; vóór; na; in|op",
    "pl": "od; do; przed; po; we?",
    "pt": "desde|a partir de; até; antes de; depois de; em|no",
    "ru": "со?; до|по; ранее; после; в",  # noqa: RUF001
    "sv": "sedan|från; tills?; före; efter; i|under",
    "uk": "з|від; до; перед; після; у|в",  # noqa: RUF001
    "zh": "自从?|从|~起|~开始|~以来; 截至|直到|~为止; ~之前|~以前; ~之后|~以后; 在",
}
_ENGLISH_WORDS = make_word_set("the what which who when where why how did does and with were this that you")
_WORD = re.compile(r"[^\W\d]+")
_IDEOGRAPH = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")
_IDEOGRAPHIC_LANGUAGES = ("ja", "ko", "zh")
_IDEOGRAPHIC_DATE = (
    r"(?=\d{4} ?[年년]|\d\d? ?[月월])(?:(?P<year>\d{4}) ?[年년] ?)?"
    r"(?:(?P<month>1[0-2]|0?[1-9]) ?[月월](?: ?(?P<day>\d\d?) ?[日号일])?)?"
)
_CALENDAR_OFFSET = re.compile(r"(?:in )?(?P<count>\d+) (?P<unit>day|week|month|year)(?P<past> ago)?")
_MONTH_KEYS = [name.lower() for name in calendar.month_name[1:]]


def translate_expressions(text: str) -> tuple[str, set[str], bool]:
    """Return `text` with its temporal expressions in English, its tokens, and whether it was changed."""
    tokens = extract_tokens(text)
    if _ENGLISH_WORDS.isdisjoint(tokens) and (translation := _translate_text(text, FOUR_DIGITS in tokens)):
        return translation, extract_tokens(translation), True
    return text, tokens, False


@lru_cache(maxsize=1024)
def _translate_text(text: str, has_year: bool) -> str | None:
    # The language identifier takes most of a second to load, so it is asked only if there is a candidate.
    if has_year or _IDEOGRAPH.search(text) or not _load_triggers().isdisjoint(_WORD.findall(text.lower())):
        language = _load_identifier().classify(text)[0].replace("no", "nb")
        if language in _PREPOSITIONS:
            return _load_translator(language).translate_text(text)
    return None


def _load_locale(language: str) -> dict[str, Any]:
    locale: dict[str, Any] = import_module(f"dateparser.data.date_translation_data.{language}").info
    return locale


@cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(["en", *(language.replace("nb", "no") for language in _PREPOSITIONS)])
    return identifier


@cache
def _load_triggers() -> frozenset[str]:
    """Return words of which every alphabetic expression without a year has one, except English ones."""
    triggers: set[str] = set()
    for locale in map(_load_locale, _PREPOSITIONS):
        phrases = [phrase for key in (*_MONTH_KEYS, "day", "week", "month", "year") for phrase in locale[key]]
        phrases += [phrase for phrases in locale["relative-type"].values() for phrase in phrases]
        triggers.update(max(_WORD.findall(phrase.lower()), key=len, default="") for phrase in phrases)
    return frozenset(trigger for trigger in triggers if len(trigger) > 2) - MONTHS.keys()


@cache
def _load_translator(language: str) -> _Translator:
    return _Translator(language)


class _Translator:
    """One pattern for the dates and relative expressions of a language, with their prepositions."""

    def __init__(self, language: str) -> None:
        locale, is_ideographic = _load_locale(language), language in _IDEOGRAPHIC_LANGUAGES
        self._months = {name.lower(): key for key in _MONTH_KEYS for name in locale[key]}
        if language == "ru":  # the locale data lacks the prepositional case
            self._months |= {f"{name[:-1]}\u0435": key for name, key in self._months.items() if len(name) > 3}
        self._numerals = {
            word: digits
            for entry in locale.get("simplifications", ())
            for word, digits in entry.items()
            if word.isalpha() and str(digits).isdigit() and not is_ideographic
        }
        self._offsets = {
            re.compile(phrase if key.endswith("regex") else re.escape(phrase), re.IGNORECASE): english
            for key in ("relative-type", "relative-type-regex")
            for english, phrases in locale[key].items()
            for phrase in phrases
            if _CALENDAR_OFFSET.fullmatch(english.replace("\\1", "1")) and english != "0 day ago"
        }
        fields = [field.strip().split("|") for field in _PREPOSITIONS[language].split(";")]
        prefixes, suffixes = [], []
        for bound, words in zip(_BOUNDS, fields, strict=True):
            prefixes.append(f"(?P<{bound}>{'|'.join(word for word in words if word[0] != '~') or '(?!)'})")
            suffixes.append(
                f"(?P<{bound}_>{'|'.join(word[1:] for word in words if word[0] == '~') or '(?!)'})"
            )
        offset = "|".join(sorted((pattern.pattern for pattern in self._offsets), key=len, reverse=True))
        month = "|".join(map(re.escape, sorted(self._months, key=len, reverse=True)))
        date = (
            _IDEOGRAPHIC_DATE
            if is_ideographic
            else (
                rf"(?:(?P<day>[0-3]?\d)(?:\.|er|º)? (?:de )?)?(?P<month>{month})"
                rf"(?:\.?,? (?:del? )?(?P<year>\d{{4}}))?"
                rf"|(?P<numeric>\d\d?[./]\d\d?[./]\d{{4}})"
                rf"|(?P<year_word>(?:{'|'.join(locale['year'])}) )?(?P<bare_year>\d{{4}})(?![-/]|[.,]\d)"
            )
        )
        boundary, article = ("", " ?") if is_ideographic else (r"\b", r" ?(?:(?<= )[^\W\d]{1,3} ){0,2}?")
        self._pattern = re.compile(
            rf"{boundary}(?:(?:{'|'.join(prefixes)}){article})??(?:(?P<offset>{offset})|{date}){boundary}"
            rf"(?: ?(?:{'|'.join(suffixes)}))?",
            re.IGNORECASE,
        )

    def translate_text(self, text: str) -> str | None:
        """Return `text` with its expressions in English, or None if it has none."""
        source = _WORD.sub(lambda word: str(self._numerals.get(word[0].lower(), word[0])), text)
        translation = self._pattern.sub(self._translate_match, source.replace("\u2019", "'"))
        return None if translation == source else translation

    def _translate_match(self, match: re.Match[str]) -> str:
        groups = match.groupdict()
        bound = next((bound for bound in _BOUNDS if groups[bound] or groups[f"{bound}_"]), "")
        if phrase := groups["offset"]:
            return f" {'' if bound == 'in' else bound} {self._translate_offset(phrase)} "
        if numeric := groups.get("numeric"):
            day, month, year = re.split("[./]", numeric)
            return f" {bound} {year}-{month:0>2}-{day:0>2} "
        day, month, year = groups["day"], groups["month"], groups["year"] or groups.get("bare_year")
        if month:
            month = _MONTH_KEYS[int(month) - 1] if month.isdigit() else self._months.get(month.lower())
        # A lone month name or number may be another word or an amount.
        if not (bound or groups.get("year_word") or groups["year"] or day):
            return match[0]
        return f" {bound or 'in'} {' '.join(filter(None, (day, month, year)))} "

    def _translate_offset(self, phrase: str) -> str:
        """Return an English phrase for the relative expression `phrase`."""
        english: str = next(
            match.expand(english)
            for pattern, english in self._offsets.items()
            if (match := pattern.fullmatch(phrase))
        )
        offset = _CALENDAR_OFFSET.fullmatch(english)
        if offset is None or offset["past"]:
            return english
        return f"{offset['count']} {offset['unit']} from now"
