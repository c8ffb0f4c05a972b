"""Write the format 1 fixtures in this directory, and the results that their writer computed from them.

Run it against the last commit that wrote format 1:

    git worktree add ../format1 549ebf3
    PYTHONPATH=../format1/core python tests/persistence/format1/generate.py
"""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from perishable import EventGraph, Freshness
from perishable.temporal.projection import Projection
from perishable.text import TextModel

DIRECTORY = Path(__file__).parent
NOW = datetime(2026, 9, 1, 9, tzinfo=UTC)
SUBJECTS = ["Vela", "O\u2019Neil", "Zoë", "ACME\u200b Corp", "aB3xK", "Ab3Xk", "north\u2013south", "plain"]
OPTIONS = {
    "half_lives": {"lease": timedelta(days=400), "allergy": None},
    "default_half_life": timedelta(days=200),
    "threshold": {"price": 0.6},
    "multi_valued": "allergy",
    "tolerances": {"weight": 0.5},
    "keys": {"time": "published"},
    "scope": "tenant",
    "document": "url",
    "zone": "Europe/Paris",
    "clock": lambda: NOW,
}


def make_fact(subject, predicate, value, published, **fields):
    fact = {"subject": subject, "predicate": predicate, "value": value, "published": published}
    return fact | {"tenant": "acme"} | fields


def format_days_ago(day_count):
    return (NOW - timedelta(days=day_count)).isoformat()


def make_history():
    random = np.random.default_rng(0)
    prices = [
        make_fact(
            subject, "price", f"Tier {tier}", format_days_ago(10 * (17 - step)), context=f"Shop {index % 2}"
        )
        for index, subject in enumerate(SUBJECTS)
        for step, tier in enumerate((random.random(16) < 0.1 + 0.1 * index).cumsum())
    ]
    return [
        *prices,
        make_fact("Vela", "price", "Tier 0", "2026-01-01", tenant="Globex", source="feed"),
        make_fact("Zoë", "allergy", "latex", "2020"),
        make_fact("Zoë", "allergy", "peanuts", "2026-03"),
        make_fact("Zoë", "weight", 60.1, "2026-01-01"),
        make_fact("Zoë", "weight", "60,3", "2026-06-01", reliability=0.8),
        make_fact("Vela", "version", "3.1", "2026-01-01"),
        make_fact("Vela", "version", "3.10", "2026-06-01"),
        make_fact("Office", "lease", "Pell", "2026-01-01", until="2026-07-01", text="Pell lets the office."),
        {"url": "Terms.md", "text": "Refunds take 30 days.", "published": "2026-02-01", "tenant": "acme"},
        {"url": "Terms.md", "text": "Refunds take 14 days.", "published": "2026-08-01", "tenant": "acme"},
        {"url": "bio", "subject": "Mira", "text": "Mira edits.", "published": "2026-08-01", "tenant": "acme"},
    ]


def write_models():
    history = make_history()
    freshness = Freshness.fit(history, "2026-08-20T00:00:00Z", **OPTIONS)
    freshness.save(DIRECTORY / "model.npz")
    (DIRECTORY / "facts.db").unlink(missing_ok=True)
    Freshness.load(DIRECTORY / "model.npz", database=DIRECTORY / "facts.db").save(
        DIRECTORY / "database_model.npz"
    )
    evidence = freshness.assess(history)
    return {
        "history": history,
        "records": freshness.history.everything().records(),
        "statuses": [item.status for item in evidence],
        "validities": [item.validity for item in evidence],
        "forecasts": [item.forecast for item in evidence],
        "half_life_days": freshness.summary().half_life_days["price"],
    }


def write_text_model():
    notes = [
        {"text": f"A Vela licence costs {10 + step} euros.", "time": format_days_ago(7 * (21 - step))}
        for step in range(20)
    ]
    freshness = Freshness.fit(notes, text=TextModel(), clock=lambda: NOW)
    freshness.save(DIRECTORY / "text_model.npz")
    [evidence] = freshness.assess(notes[-1])
    return {"note": notes[-1], "basis": evidence.basis, "validity": evidence.validity}


def write_graph():
    random = np.random.default_rng(0)
    events = [
        {
            "subject": SUBJECTS[head],
            "predicate": predicate,
            "value": SUBJECTS[tail],
            "time": format_days_ago(day),
        }
        for start in range(60, 0, -2)
        for first, second in [random.choice(len(SUBJECTS), 2, replace=False)]
        for head, predicate, tail, day in [
            (first, "Calls", second, start),
            (second, "visits", first, start - 1),
        ]
    ]
    graph = EventGraph.fit(events, min_weight=0.01)
    graph.save(DIRECTORY / "graph.npz")
    queries = [{"subject": subject, "predicate": "visits"} for subject in SUBJECTS[:3]]
    scores = graph.scores(queries).tolist()
    return {
        "entities": graph.entities,
        "rule_count": len(graph.rules()),
        "queries": queries,
        "scores": scores,
    }


def write_projection():
    random = np.random.default_rng(0)
    projection = Projection(random.normal(size=(3, 4)), random.normal(size=(8, 3)))
    projection.save(DIRECTORY / "projection.npz")
    return {"projected": projection(np.full(4, 0.5 + 0.5j)).view(float).tolist()}


if __name__ == "__main__":
    expected = {
        "model": write_models(),
        "text": write_text_model(),
        "graph": write_graph(),
        "projection": write_projection(),
    }
    (DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
