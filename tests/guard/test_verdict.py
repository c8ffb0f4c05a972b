"""Verdicts on steps of evidence."""

import logging
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from perishable import Freshness, InputError, StaleEvidenceError, verify

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
FRESHNESS = Freshness(default_half_life=timedelta(days=10), clock=lambda: TODAY)


def make_evidence(days_old, subject="Vela", predicate="price", **metadata):
    fact = {
        "subject": subject,
        "predicate": predicate,
        "value": 1,
        "time": TODAY - timedelta(days_old),
        **metadata,
    }
    return FRESHNESS.assess([fact])[0]


@pytest.mark.parametrize("seed", range(50))
def test_robustness_is_the_minimum_margin_and_confidence_the_minimum_validity(seed):
    rng = random.Random(seed)
    facts = [(rng.uniform(0, 15), rng.uniform(0.6, 1)) for _ in range(6)]
    uses = [rng.sample(facts, rng.randrange(step == 0, 3)) for step in range(rng.randrange(1, 6))]
    threshold = rng.random()
    verdict = verify(
        [[make_evidence(age, reliability=reliability) for age, reliability in step] for step in uses],
        threshold,
    )
    signal = [min(reliability * 0.5 ** (age / 10) for age, reliability in step) for step in uses if step]
    assert verdict.signal == pytest.approx(signal)
    assert verdict.robustness == pytest.approx(min(signal) - threshold)
    assert verdict.confidence_bound == pytest.approx(min(signal))
    assert verdict.ok == (min(signal) >= threshold) == (not verdict.reacquire)


@pytest.mark.parametrize(
    "steps", [[], [[]], [[replace(make_evidence(0), validity=float("nan"))], [make_evidence(0)]]]
)
def test_empty_or_nan_evidence_fails(steps):
    verdict = verify(steps)
    assert (verdict.ok, verdict.confidence_bound, len(verdict.reacquire)) == (False, 0, 1)


@pytest.mark.parametrize(
    ("formula", "ages", "robustness"),
    [
        ("always(age <= 30)", [20, 25], 5),
        ("eventually(validity >= 0.9)", [10, 0], 0.1),
        ("always[0,1](validity >= threshold)", [0, 10, 20], 0),
        ("always[0,5](validity >= threshold)", [20], -0.25),
        ("always(0.25 <= forecast and reliability >= 0.9)", [10], 0.1),
        ("(validity >= 0.2) until (validity >= 0.9)", [20, 0], 0.05),
    ],
)
def test_formula_is_evaluated_over_each_signal(formula, ages, robustness):
    verdict = verify([[make_evidence(age)] for age in ages], formula=formula)
    assert (verdict.robustness, verdict.ok) == (pytest.approx(robustness), robustness >= 0)


@pytest.mark.parametrize(
    "formula",
    [
        "always(validity ≥ 0.5)",
        "always(time > 1)",
        "always(validity >=",
        "",
        "1 > 0",
        "age < 1; age > 0",
        "always[0,99999999](age < 1)",
    ],
)
def test_invalid_formula_raises_without_adding_log_handlers(formula):
    handlers = list(logging.root.handlers)
    with pytest.raises(InputError, match="formula"):
        verify([[make_evidence(0)]], formula=formula)
    assert logging.root.handlers == handlers


def test_each_fact_is_compared_with_its_own_threshold():
    verdict = verify([[make_evidence(9), make_evidence(5, predicate="dose")]], {"dose": 0.9})
    assert verdict.robustness == pytest.approx(0.5**0.5 - 0.9)
    assert [request.predicate for request in verdict.reacquire] == ["dose"]


def test_one_request_per_concept_states_the_required_observation():
    steps = [
        [make_evidence(20), make_evidence(30)],
        [make_evidence(0, "Orvik", reliability=0.4), make_evidence(1, "Pell")],
    ]
    old, weak = verify(steps).reacquire
    assert (old.subject, old.validity, old.needed_since) == (
        "Vela",
        pytest.approx(0.125),
        TODAY - timedelta(10),
    )
    assert (weak.subject, weak.needs_better_source, weak.needed_since) == ("Orvik", True, None)
    assert "more reliable source" in str(weak)


def test_threads_do_not_share_a_specification():
    ages = list(range(1, 200))
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda age: verify([[make_evidence(age)]] * (1 + age % 7)).robustness, ages)
    assert list(found) == pytest.approx([0.5 ** (age / 10) - 0.5 for age in ages])


def test_verdict_prints_plots_and_pickles():
    verdict = verify([[make_evidence(0)], [make_evidence(20, text="\x1b[2J old")]])
    title, _, first, second, *_ = str(verdict).splitlines()
    assert (title[:4], first.split()[:2], second.split()[:2]) == ("FAIL", ["1", "+0.50"], ["2", "-0.25"])
    assert "\x1b" not in str(verdict)
    assert list(verdict.plot().lines[0].get_ydata()) == pytest.approx([1, 0.25])
    assert pickle.loads(pickle.dumps(StaleEvidenceError(verdict))).verdict == verdict


@pytest.mark.parametrize(
    ("half_life", "days_old", "confirmed", "needed"),
    [
        (10.3, 40.2, "2026-07-22", "2026-08-22"),
        (0.3001, 40.2, "2026-07-22", "2026-08-31 16:48 UTC"),
        (0.25, 0.5, "2026-08-31 12:00 UTC", "2026-08-31 18:00 UTC"),
    ],
)
def test_request_includes_the_time_of_day_only_near_as_of(half_life, days_old, confirmed, needed):
    freshness = Freshness(default_half_life=timedelta(half_life), clock=lambda: TODAY)
    message = verify([freshness.assess({"text": "x", "time": TODAY - timedelta(days_old)})]).details
    assert f"last confirmed {confirmed}," in message and f"as of {needed} or later" in message
    assert verify([freshness.assess({"text": "x", "time": needed.removesuffix(" UTC")})]).ok


def test_superseded_fact_has_no_needed_since():
    observations = [("Ada", "2020-01-01"), ("Bo", "2026-08-01")]
    facts = [
        {"subject": "Orvik", "predicate": "ceo", "value": value, "time": time} for value, time in observations
    ]
    old, _ = Freshness({"ceo": timedelta(days=1000)}).assess(facts, at="2026-09-01")
    assert verify([[old]]).reacquire[0].needed_since is None


def test_capped_evidence_fails_under_any_formula():
    capped = replace(make_evidence(0), capped=True)
    for formula in (None, "always(age <= 30)"):
        verdict = verify([[capped]], formula=formula)
        assert (verdict.ok, verdict.reason) == (False, "capped")
    assert "could not check for a newer version" in verdict.message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hr/leave.md", "hr/leave.md"),
        ("/srv/app/docs/leave.md", "leave.md"),
        ("C:\\Users\\mira\\leave.pdf", "leave.pdf"),
        ("https://user:secret@wiki.example/leave?token=secret#top", "wiki.example/leave"),
    ],
)
def test_message_omits_directories_and_credentials_of_the_source(source, expected):
    assert (
        f"The price of Vela from {expected} was last" in verify([[make_evidence(30, source=source)]]).message
    )


def test_message_keeps_the_precision_of_the_date():
    assert "last confirmed in 2024," in verify([FRESHNESS.assess({"text": "x", "time": "2024"})]).message


def test_message_length_is_bounded():
    verdict = verify([[make_evidence(30, f"item {number}") for number in range(50)]])
    assert len(verdict.reacquire) == 50 and verdict.message.count("last confirmed") == 3
