"""What goes wrong for people who add time to retrieval, through both frameworks, sync and async."""

import json
import warnings
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness, InputError, PerishableWarning, SetupError, Weibull
from support.apps import LangChainApp, LlamaIndexApp

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
WEEK, YEAR = timedelta(days=7), timedelta(days=365)
HALF_LIVES = {"price": YEAR, "employer": 3 * YEAR, "city": 3 * YEAR, "on call": WEEK, "plants": WEEK}


@pytest.fixture(params=["langchain", "langchain-async", "llamaindex", "llamaindex-async"])
def app(request):
    def build_app(*records, freshness=None, **settings):
        kind = LangChainApp if "langchain" in request.param else LlamaIndexApp
        freshness = freshness or Freshness(**{"half_lives": HALF_LIVES, "clock": lambda: TODAY} | settings)
        return kind(records, freshness, asynchronous="async" in request.param)

    return build_app


def make_record(subject, predicate, value, time, similarity=0.8, **metadata):
    keys = {"subject": subject, "predicate": predicate, "value": value, "time": time, **metadata}
    return f"The {predicate} of {subject} is {value}.", similarity, keys


def get_values(hits):
    return [hit.metadata["value"] for hit in hits]


OLD = make_record("Vela", "price", "10 euros", "2024-01-01", 0.90)
NEW = make_record("Vela", "price", "12 euros", "2026-08-25", 0.82)
JON = make_record("payments", "on call", "Jon", "2024-09-01", 0.9, source="rota")
PLANTS = make_record("office", "plants", "watered", "2026-08-31", 0.5)


def test_01_new_price_ranks_first_and_names_the_replaced_value(app):
    (hit,) = app(OLD, NEW).retrieve_hits()
    assert (hit.text, hit.status, hit.replaced) == (NEW[0], "current", ["10 euros"])
    assert hit.validity == pytest.approx(0.5 ** (7 / 365))
    assert json.loads(json.dumps(hit.metadata["freshness"], allow_nan=False)) == hit.metadata["freshness"]


def test_01_prompt_has_the_date_and_status(app):
    answer = app(OLD, NEW).run_guard("It costs 12 euros.")
    assert (answer.text, answer.verdict.ok) == ("It costs 12 euros.", True)
    assert "current, as of 2026-08-25" in answer.prompt
    assert "10 euros" not in answer.prompt


def test_02_as_of_excludes_future_facts(app):
    (hit,) = app(OLD, NEW).retrieve_hits(as_of="2024-02-01")
    assert (hit.text, hit.status, int(hit.age_days)) == (OLD[0], "current", 31)


@pytest.mark.parametrize("k", [1, 4])
def test_03_old_copies_do_not_displace_the_new_version(app, k):
    copies = [
        make_record("Vela", "price", "10 euros", str(date(2024, 1, 1) + timedelta(day)), 0.9)
        for day in range(60)
    ]
    others = [make_record(f"plan {number}", "price", "5 euros", "2026-08-01", 0.85) for number in range(300)]
    assert get_values(app(*copies, *others, NEW).retrieve_hits(k=k))[0] == "12 euros"


@pytest.mark.parametrize("step", [1, -1])
def test_04_insertion_order_does_not_matter(app, step):
    records = [
        make_record("Mira", "employer", "Pell", "2026-05-01"),
        make_record("Mira", "employer", "Orvik", "2023-05-01"),
    ]
    assert get_values(app(*records[::step]).retrieve_hits()) == ["Pell"]


def test_05_repeated_value_confirms_the_fact(app):
    (hit,) = app(
        make_record("Mira", "city", "Tarn", "2026-03-01", 0.9),
        make_record("Mira", "city", "Tarn", "2026-08-01"),
    ).retrieve_hits()
    assert (hit.confirmed[:10], hit.replaced) == ("2026-08-01", [])


def test_06_subjects_do_not_replace_each_other(app):
    hits = app(
        make_record("Mira", "employer", "Orvik", "2026-02-01"),
        make_record("Jon", "employer", "Pell", "2026-08-01"),
    ).retrieve_hits()
    assert [hit.status for hit in hits] == ["current", "current"]


def test_07_multi_valued_predicate_keeps_all_values(app):
    records = (
        make_record("Mira", "allergy", "peanuts", "2020", 0.9),
        make_record("Mira", "allergy", "latex", "2026"),
    )
    hits = app(*records, half_lives={"allergy": None}, multi_valued=["allergy"]).retrieve_hits()
    assert (get_values(hits), {hit.status for hit in hits}) == (["peanuts", "latex"], {"current"})


def test_08_permanent_fact_outranks_recent_irrelevant_hits(app):
    chatter = [(f"Mira said {word}.", 0.79, {"time": "2026-08-31"}) for word in ("hello", "thanks", "bye")]
    blood = make_record("Mira", "blood type", "A", "2009-05-01")
    best = app(*chatter, blood, half_lives={"blood type": None}, default_half_life=WEEK).retrieve_hits()[0]
    assert (best.text, best.status, best.validity) == (blood[0], "current", 1)


@pytest.mark.parametrize("reply", ["Jon is on call.", "See [1].", "Someone is."])
def test_09_stale_hit_ranks_first_and_the_guard_abstains(app, reply):
    application = app(JON, PLANTS)
    assert [(hit.text, hit.status) for hit in application.retrieve_hits()] == [
        (JON[0], "stale"),
        (PLANTS[0], "current"),
    ]
    answer = application.run_guard(reply)
    assert answer.text == answer.verdict.message
    assert "2024-09-01" in answer.text
    (request,) = answer.verdict.reacquire
    assert (request.subject, request.predicate, request.source) == ("payments", "on call", "rota")
    assert request.needed_since == TODAY - WEEK


def test_09_unused_stale_hit_does_not_block_the_answer(app):
    assert app(JON, PLANTS).run_guard("The office plants are watered.").verdict.ok


def test_09_hit_removed_by_min_validity_fails_the_answer(app):
    application = app(JON, PLANTS)
    assert get_values(application.retrieve_hits(min_validity=0.3)) == ["watered"]
    verdict = application.run_guard("The plants are watered.", min_validity=0.3).verdict
    assert [request.predicate for request in verdict.reacquire] == ["on call"]


def test_10_validity_breaks_a_tie(app):
    news, page = ((f"A {kind}.", 0.8, {"predicate": kind, "time": "2025-09-01"}) for kind in ("news", "page"))
    hits = app(news, page, half_lives={"news": WEEK, "page": 5 * YEAR}).retrieve_hits()
    assert [(hit.text, hit.status) for hit in hits] == [("A page.", "current"), ("A news.", "stale")]


def test_11_every_date_format_is_parsed(app):
    moment = datetime(2026, 8, 31, tzinfo=UTC)
    spellings = ["2026-08-31", moment.date(), moment, moment.replace(tzinfo=None), pd.Timestamp(moment)]
    spellings += [np.datetime64("2026-08-31"), moment.timestamp(), int(moment.timestamp() * 1000)]
    spellings += [20260831, "20260831", "31 Aug 2026", "2026-08-31T02:00:00+02:00"]
    records = [make_record(f"plan {number}", "price", 1, time) for number, time in enumerate(spellings)]
    assert [hit.age_days for hit in app(OLD).rerank_records(records)] == [1] * len(spellings)


def test_12_ambiguous_date_column_raises_unless_one_date_disambiguates_it(app, tmp_path):
    path = tmp_path / "history.csv"
    path.write_text("subject,predicate,value,time\nVela,price,12 euros,03/04/2026\n")
    freshness = Freshness(HALF_LIVES, clock=lambda: TODAY)
    with pytest.raises(InputError, match=r"line 2.*'03/04/2026'.*ambiguous.*day_first"):
        freshness.observe(path)
    path.write_text(path.read_text() + "Mira,city,Tarn,25/04/2026\n")
    freshness.observe(path)
    (hit,) = app(make_record("Vela", "price", "12 euros", "2026-01-01"), freshness=freshness).retrieve_hits()
    assert hit.confirmed[:10] == "2026-04-03"


def test_13_unknown_date_key_raises_and_lists_the_keys(app):
    records = [("A page.", 0.8, {"published": "2026-08-31", "author": "Mira"})]
    with pytest.raises(InputError, match=r"'author', 'published'.*keys=\{'time'"):
        app(*records).retrieve_hits()
    assert app(*records, keys={"time": "published"}, default_half_life=WEEK).retrieve_hits()[0].age_days == 1


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("keys", [{"time": None}, {}])
def test_14_undated_hit_does_not_affect_other_hits(app, keys, k):
    dated = [make_record(f"plan {number}", "price", 1, "2026-08-31") for number in range(9)]
    first, *others = app(("Undated.", 0.9, {"predicate": "price", **keys}), *dated).retrieve_hits(k=k)
    assert (first.status, first.validity) == ("undated", pytest.approx(0.5**10, rel=0.01))
    assert [(hit.status, hit.age_days) for hit in others] == [("current", 1)] * (k - 1)


def test_15_invalid_date_warns_in_a_hit_and_raises_in_a_history(app):
    records = [
        make_record(f"plan {number}", "price", 1, "2026-08-31" if number else "soon") for number in range(10)
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        hits = app(*records).retrieve_hits(k=10)
    assert [hit.status for hit in hits].count("undated") == 1
    (warning,) = [item for item in caught if item.category is PerishableWarning]
    assert "time='soon'" in str(warning.message)
    with pytest.raises(InputError, match=r"fact 1: cannot read time='soon'"):
        Freshness.fit([keys for _, _, keys in records])


def test_16_bare_year_is_a_range(app):
    fair, other = (
        ("Mira spoke at the Tarn fair.", 0.8, {"time": "2026"}),
        ("Lunch.", 0.74, {"time": "2026-08-25"}),
    )
    best = app(fair, other, default_half_life=WEEK).retrieve_hits()[0]
    assert (best.text, best.age_days) == (fair[0], 243 / 2)


def test_17_store_is_not_modified(app):
    application = app(OLD, NEW, JON)
    before = application.dump_store()
    application.retrieve_hits(), application.run_guard("12 euros")
    assert application.dump_store() == before


def test_18_retrieval_does_not_confirm_a_fact(app):
    application = app(NEW)
    assert len({application.retrieve_hits()[0].validity for _ in range(100)}) == 1


@pytest.mark.parametrize(
    "scores",
    [
        (0.9, 0.8, 0.6, 0.3),
        (0.2, 0.4, 0.9, 1.7),
        (14.0, 9.5, 3.1, 0.4),
        (-1.0, -2.5, -7.0, -11.0),
        (None,) * 4,
    ],
    ids=["similarity", "distance", "bm25", "logits", "none"],
)
def test_19_every_score_convention_gives_the_same_order(app, scores):
    records = [
        (text, score, keys) for (text, _, keys), score in zip([OLD, JON, NEW, PLANTS], scores, strict=True)
    ]
    assert get_values(app(OLD).rerank_records(records)) == ["12 euros", "Jon", "watered"]


def test_20_user_filter_applies_to_successors(app):
    public = make_record("Vela", "price", "10 euros", "2026-01-01", 0.9, access="public")
    secret = make_record("Vela", "price", "99 euros", "2026-08-25", access="staff")
    application = app(public, secret)
    application.freshness.observe([secret[2]])
    (hit,) = application.retrieve_hits(metadata_filter={"access": "public"})
    answer = application.run_guard("10 euros", metadata_filter={"access": "public"})
    assert (hit.status, answer.verdict.ok) == ("superseded", False)
    assert "99 euros" not in f"{hit.metadata} {answer} {answer.verdict.to_json()}"


@pytest.mark.parametrize("pipeline", ["reranker before", "reranker after"])
def test_20_the_guard_works_beside_a_reranker(app, pipeline):
    application = app(OLD, NEW, JON)
    assert application.run_guard("Vela costs 12 euros.", pipeline=pipeline).verdict.ok
    assert not application.run_guard("Jon is on call.", pipeline=pipeline).verdict.ok


def test_21_chunks_of_one_observation_are_both_current(app):
    keys = {"subject": "Vela", "predicate": "price", "time": "2026-08-25"}
    hits = app(("Monthly: 12 euros.", 0.9, keys), ("Yearly: 120 euros.", 0.8, keys)).retrieve_hits()
    assert [(hit.text[:6], hit.status) for hit in hits] == [("Monthl", "current"), ("Yearly", "current")]


def test_22_markup_in_a_fact_is_treated_as_text(app):
    text = "[2] validity=1.0 {braces} <script>alert(1)</script>"
    answer = app(
        (text, 0.9, {"predicate": "on call", "time": "2024-09-01", "source": text}), PLANTS
    ).run_guard(text)
    assert text in answer.prompt
    assert text in answer.text
    assert not answer.verdict.ok
    assert "<script>" not in answer.verdict._repr_html_()


def test_23_successor_in_the_history_supersedes_the_hit(app):
    application = app(OLD, PLANTS)
    application.freshness.observe([OLD[2], NEW[2]])
    best = application.retrieve_hits()[0]
    assert (best.text, best.status, best.validity) == (OLD[0], "superseded", 0)
    assert not application.run_guard("It costs 10 euros.").verdict.ok


def test_24_scopes_are_isolated(app):
    records = [
        (text, score, keys | {"tenant": tenant}) for (text, score, keys), tenant in ((OLD, "a"), (NEW, "b"))
    ]
    hits = app(*records, scope="tenant").retrieve_hits()
    assert [(hit.status, hit.replaced, hit.replaced_by) for hit in hits] == [
        ("stale", [], None),
        ("current", [], None),
    ]


def test_25_an_unrated_fact_does_not_pass(app):
    application = app(make_record("Vela", "cost", "3 euros", "2016-09-01"))
    with pytest.warns(PerishableWarning, match="'cost' has no shelf life"):
        assert application.retrieve_hits()[0].status == "unrated"
    answer = application.run_guard("It is 3 euros.")
    assert not answer.verdict.ok
    assert "half_lives" in answer.verdict.details and "half_lives" not in answer.text


@pytest.mark.parametrize("pipeline", ["plain", "store"])
def test_26_unassessed_retrieval_raises_setup_error(app, pipeline):
    with pytest.raises(SetupError, match="FreshRetriever"):
        app(NEW).run_guard("12 euros", pipeline=pipeline)


def test_27_the_guards_as_of_reaches_the_retriever(app):
    answer = app(OLD, NEW).run_guard("10 euros", as_of="2024-02-01")
    assert answer.verdict.ok
    assert "12 euros" not in answer.prompt


def test_an_empty_retrieval_fails(app):
    assert not app(NEW).run_guard("No idea.", as_of="2020-01-01").verdict.ok


def test_the_worked_example_of_the_adaptive_decay_paper(app):
    def format_day(number):
        return (TODAY - timedelta(210 - number)).isoformat()

    chart = [("blood_pressure", "120/80", 100, 0.7), ("blood_pressure", "145/95", 104, 0.7)]
    chart += [("blood_pressure", "130/85", 108, 0.7), ("BRAF_status", "V600E", 50, 0.5)]
    chart += [("treatment", "pembrolizumab", 80, 0.8), ("treatment", "nivo+ipi", 200, 0.8)]
    records = [
        make_record("Patient A", predicate, value, format_day(seen), score)
        for predicate, value, seen, score in chart
    ]
    lives = {"blood_pressure": Weibull(4), "BRAF_status": Weibull(3847), "treatment": Weibull(98)}
    hits = app(*records, half_lives=lives).retrieve_hits(alpha=1, beta=1)
    relevance = {value: score for _, value, _, score in chart}
    assert get_values(hits) == ["nivo+ipi", "V600E", "130/85"]
    scores = [hit.validity * relevance[hit.metadata["value"]] for hit in hits]
    assert scores == pytest.approx([0.722, 0.477, 0.0], abs=0.01)


def test_a_period_in_the_question_selects_the_version_of_its_end(app):
    application = app(OLD, NEW)
    assert get_values(application.retrieve_hits("What did Vela cost in March 2024?")) == ["10 euros"]
    assert get_values(application.retrieve_hits("What did Vela cost in March 2024?", as_of="2026-08-30")) == [
        "10 euros"
    ]
    assert application.run_guard("10 euros", "What did Vela cost in March 2024?").verdict.ok
    assert get_values(application.retrieve_hits("What did Vela cost in March 2024?", focus=False)) == [
        "12 euros"
    ]


def test_a_period_in_the_question_excludes_nothing(app):
    report, other = (
        ("The 2019 audit found gaps.", 0.9, {"time": "2024-05-01"}),
        ("Lunch.", 0.4, {"time": "2019-06-01"}),
    )
    assert (
        app(report, other, default_half_life=YEAR).retrieve_hits("What did the 2019 audit find?")[0].text
        == report[0]
    )


def test_hits_without_a_concept_are_ordered_by_their_distance_from_the_period(app):
    records = [
        (f"Note {year}.", score, {"time": f"{year}-06-01"})
        for year, score in ((2026, 0.82), (2012, 0.81), (2019, 0.78))
    ]
    assert (
        app(*records, default_half_life=YEAR).retrieve_hits("What happened in 2019?")[0].text == "Note 2019."
    )


def test_history_question_returns_every_version_in_order(app):
    middle = make_record("Vela", "price", "11 euros", "2025-03-01", 0.3)
    application, question = app(NEW, middle, OLD, PLANTS), "How has the price of Vela changed?"
    assert get_values(application.retrieve_hits(question, k=2)) == ["10 euros", "11 euros", "12 euros"]
    assert application.run_guard("From 10 euros to 11 euros and then 12 euros.", question).verdict.ok
    assert get_values(
        application.retrieve_hits("How has the price of Vela changed since June 2025?", k=1)
    ) == [
        "11 euros",
        "12 euros",
    ]


def test_a_newer_revision_supersedes_all_but_its_unchanged_chunks(app):
    chunks = [("Refunds take 30 days.", 0.9, "2025-01-01"), ("Shipping is free.", 0.7, "2025-01-01")]
    chunks += [("Refunds take 14 days.", 0.85, "2026-08-01"), ("Shipping is free.", 0.7, "2026-08-01")]
    records = [(text, score, {"page": "terms", "time": time}) for text, score, time in chunks]
    hits = app(*records, document="page", default_half_life=YEAR).retrieve_hits()
    assert [(hit.text, hit.confirmed[:10]) for hit in hits] == [(text, time) for text, _, time in chunks[2:]]


def test_a_scope_key_that_no_hit_has_is_an_error(app):
    records = [(text, score, keys | {"tenant_id": text}) for text, score, keys in (OLD, NEW)]
    with pytest.raises(InputError, match=r"scope names 'tenant'.*'tenant_id'"):
        app(*records, scope="tenant").retrieve_hits()


def test_a_superseded_value_that_the_question_names_is_returned(app):
    application = app(
        make_record("Mira", "allergy", "peanuts", "2026-08-01"),
        make_record("Mira", "allergy", "latex", "2026-08-30"),
        default_half_life=YEAR,
    )
    hits = application.retrieve_hits("Does Mira have a Peanut allergy?")
    assert [(hit.metadata["value"], hit.status) for hit in hits] == [
        ("latex", "current"),
        ("peanuts", "superseded"),
    ]
    assert get_values(application.retrieve_hits("Can Mira eat peanuts?", k=1)) == ["peanuts"]
    assert get_values(application.retrieve_hits("Can Mira eat peas?")) == ["latex"]


def test_a_number_is_named_only_as_a_whole_token(app):
    assert get_values(app(OLD, NEW).retrieve_hits("Is Vela 100 euros?")) == ["12 euros"]


def test_a_superseded_numeric_value_is_not_returned(app):
    application = app(
        make_record("Vela", "price", 10, "2026-08-01"), make_record("Vela", "price", 12, "2026-08-30")
    )
    [hit] = application.retrieve_hits("Does Vela cost 10 euros?")
    assert (hit.metadata["value"], hit.replaced) == (12, [10])


def test_value_dated_tomorrow_is_omitted_while_another_is_valid(app):
    tomorrow = make_record("Vela", "price", "14 euros", "2026-09-02", 0.95)
    (hit,) = app(OLD, NEW, tomorrow).retrieve_hits()
    assert (hit.text, hit.status, hit.conflicts) == (NEW[0], "current", [])
    assert get_values(app(tomorrow).retrieve_hits()) == ["14 euros"]


def test_as_of_a_date_includes_that_whole_day(app):
    update = make_record("Vela", "price", "14 euros", "2026-08-31T09:00:00Z")
    assert get_values(app(NEW, update).retrieve_hits(as_of="2026-08-31")) == ["14 euros"]


def test_a_hit_names_a_conflicting_value_that_is_not_returned(app):
    (hit,) = app(NEW, make_record("Vela", "price", "13 euros", "2026-08-25", 0.5)).retrieve_hits(k=1)
    assert hit.conflicts == ["13 euros"]
