"""A fictional company's handbook and facts, retrieved without and with freshness."""

import random
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer

from perishable.cli.corpus import Corpus, Record
from perishable.evidence.record import get_text
from perishable.facts.arrays import Array
from perishable.facts.timestamps import get_utc_now
from perishable.freshness import Freshness
from perishable.retrieval.coroutines import run_calls
from perishable.retrieval.stores import SearchRequest

_TRAVEL = "The daily meal allowance is {} euros. Receipts are due within thirty days."
_CHUNKS = (  # age in days, source, text
    (430, "travel_final.md", _TRAVEL.format(40)),
    (35, "travel_v2.md", _TRAVEL.format(55) + " Managers approve claims."),
    (3100, "it/vpn.md", "To work from home, connect to the VPN server vpn1.orvik.example."),
    (200, "leave.md", "Employees have 28 days of paid vacation a year."),
)
_DOCUMENT_QUESTIONS = ("What is the daily meal allowance?", "Which VPN server do I connect to?")
_FACTS = (  # age in days, subject, predicate, value, text
    (640, "Vela", "price", "10 euros", "Vela costs 10 euros."),
    (9, "Vela", "price", "12 euros", "We raised the monthly price of the Vela plan to 12 euros."),
    (75, "payments", "on-call engineer", "Jon", "Jon is on call for payments."),
    (1, "office", "plants", "watered", "The office plants were watered."),
    (3300, "Orvik", "founding place", "Tarn", "Orvik was founded in Tarn."),
)
_FACT_QUESTIONS = ("What does Vela cost?", "Who is on call for payments?", "Where was Orvik founded?")
_MEAN_LIFETIME_DAYS = {"price": 400, "on-call engineer": 9, "plants": 5, "founding place": 1e9}


def print_demo() -> None:
    """Print each question with the top hit of plain retrieval, and with this library's result."""
    now = get_utc_now().replace(hour=0, minute=0, second=0, microsecond=0)
    print("DOCUMENTS: chunks with a path and a date, and no settings")
    chunks = [{"time": now - timedelta(age), "source": source, "text": text} for age, source, text in _CHUNKS]
    _print_answers(Freshness(), chunks, _DOCUMENT_QUESTIONS)

    freshness = Freshness.fit(_generate_history(now))
    print("\nKEYED FACTS: half-lives learned from a synthetic history")
    for predicate, days in freshness.summary().half_life_days.items():
        print(f"  {predicate}: {f'{days:,.0f} days' if days < 3650 else 'over ten years'}")
    names = ("subject", "predicate", "value", "text")
    facts = [dict(zip(names, values, strict=True), time=now - timedelta(age)) for age, *values in _FACTS]
    _print_answers(freshness, facts, _FACT_QUESTIONS)


def _print_answers(freshness: Freshness, records: Sequence[Record], questions: Sequence[str]) -> None:
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4)).fit(map(get_text, records))

    def embed_texts(texts: list[str]) -> Array:
        vectors: Array = vectorizer.transform(texts).toarray()
        return vectors

    corpus = Corpus(records, embed_texts, embed_texts)
    for question in questions:
        (best, *_), verdict = corpus.check_question(freshness, question, k=1)
        answer = f"{best.fact['text']} ({best.label}; validity {best.validity:.2f})"
        if not verdict.ok:
            answer = f"Abstains. {verdict.reacquire[0].format_explanation()}"
        plain_hits = run_calls(corpus.fetch(SearchRequest(question, 1))).hits
        print(f"\n{question}\n  plain retrieval: {plain_hits.get_text(0)}")
        print(f"  perishable:      {answer}")


def _generate_history(now: datetime) -> Iterator[dict[str, Any]]:
    """Yield five years of observations of twelve subjects per predicate."""
    rng = random.Random(0)
    for predicate, lifetime in _MEAN_LIFETIME_DAYS.items():
        for index in range(12):
            age, version = 1825.0, 0
            while age > 0:
                keys = {"subject": f"{predicate} {index}", "predicate": predicate}
                yield keys | {"value": f"value {version}", "time": now - timedelta(age)}
                gap = rng.expovariate(1 / min(lifetime / 2, 60))
                age, version = age - gap, version + (rng.expovariate(1 / lifetime) < gap)
