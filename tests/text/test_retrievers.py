"""Plain notes from the store to the verdict, through both frameworks and the packaged model."""

import math
from datetime import UTC, datetime, timedelta

import pytest

from perishable import Freshness, PerishableWarning
from perishable.text import TextModel
from perishable.text.note_rates import NoteRates
from support.apps import LangChainApp, LlamaIndexApp

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
MODEL, PYTORCH_MODEL = TextModel(), TextModel(device="cpu")
OLD, NEW = "Mira works at Orvik.", "Mira has left Orvik and joined Pell."
QUESTION = "Where does Mira work?"


@pytest.fixture(params=[LangChainApp, LlamaIndexApp])
def app(request):
    def build(*notes, freshness=None, **settings):
        freshness = freshness or Freshness(text=MODEL, clock=lambda: TODAY, **settings)
        return request.param(notes, freshness, asynchronous=False)

    return build


def make_note(text, days_ago, similarity=0.8, **keys):
    return text, similarity, {"time": (TODAY - timedelta(days=days_ago)).isoformat(), **keys}


def list_statuses(hits):
    return [(hit.text, hit.status) for hit in hits]


def test_a_note_is_replaced_by_a_less_similar_one(app):
    pipeline = app(make_note(OLD, 500, 0.9), make_note(NEW, 30, 0.6))
    [hit] = pipeline.retrieve_hits(QUESTION)
    assert (hit.text, hit.status, hit.basis, hit.replaced) == (NEW, "current", "text", [OLD])
    assert list_statuses(pipeline.retrieve_hits(QUESTION, as_of=TODAY - timedelta(days=490))) == [
        (OLD, "current")
    ]


def test_an_additive_note_leaves_the_first_current(app):
    first, second = "Mira is allergic to peanuts.", "Mira is also allergic to latex."
    hits = app(make_note(first, 500, 0.9), make_note(second, 30, 0.7)).retrieve_hits(
        "What is Mira allergic to?"
    )
    assert list_statuses(hits) == [(first, "current"), (second, "current")]


@pytest.mark.parametrize(
    ("text", "question", "days_ago", "passes"),
    [
        ("The Oslo flight leaves from gate 7.", "Which gate is the Oslo flight?", 5, False),
        ("Mira was born in Tarn.", "Where was Mira born?", 3000, True),
    ],
)
def test_the_guard_uses_the_half_life_of_the_text(app, text, question, days_ago, passes):
    assert app(make_note(text, days_ago)).run_guard(text, question).verdict.ok is passes


def test_a_stated_deadline_ends_the_note(app):
    text, question = "Mira's passport is valid until 30 August.", "Is Mira's passport valid?"
    pipeline = app(make_note(text, 4))
    assert list_statuses(pipeline.retrieve_hits(question, as_of="2026-08-29")) == [(text, "current")]
    assert list_statuses(pipeline.retrieve_hits(question)) == [(text, "expired")]
    assert not pipeline.run_guard(text, question).verdict.ok


def test_expired_note_is_not_replaced_by_a_later_one_on_another_topic(app):
    hotel = "Mira is staying at the Hotel Lumen this week."
    hits = app(make_note(hotel, 85, 0.8), make_note(NEW, 62, 0.55)).retrieve_hits("Where is Mira staying?")
    assert list_statuses(hits)[0] == (hotel, "expired")


@pytest.mark.parametrize("blank", ["", " \n"])
def test_blank_text_is_unrated_and_replaces_nothing(app, blank):
    with pytest.warns(PerishableWarning, match="shelf life"):
        hits = app(make_note(OLD, 60, 0.9), make_note(blank, 1, 0.7)).retrieve_hits(QUESTION)
    assert list_statuses(hits) == [(OLD, "current"), (blank, "unrated")]


@pytest.mark.parametrize(
    "text",
    [
        "```python\nemployer['Mira'] = 'Pell'\n```",
        "Does Mira work at Pell?",
        "If Mira works at Pell, she will need a car.",
        "Thanks!\n\n> Mira works at Pell.",
        "In 2015 Mira worked at Pell.",
        pytest.param(
            "Pell ships on 3 May 2024, 4 June 2025 and 9 July 2026. " * 20_000, id="megabyte of dates"
        ),
    ],
)
def test_text_that_asserts_no_present_value_replaces_nothing(app, text):
    hits = app(make_note(OLD, 60, 0.8), make_note(text, 1, 0.9)).retrieve_hits(QUESTION)
    assert list_statuses(hits)[0] == (OLD, "current")


def test_an_update_inside_a_chat_turn_is_found_and_named(app):
    update = "I now own nine fountain pens."
    old = "Could you suggest an ink for cheap paper? I own six fountain pens. They all bleed through."
    new = f"I'm tidying my desk this weekend. {update} What is a good way to store them?"
    first, second = app(make_note(old, 90, 0.9), make_note(new, 10, 0.7)).retrieve_hits(
        "How many fountain pens do I own?"
    )
    assert (first.text, first.status) == (new, "current")
    assert (second.text, second.status, second.replaced_by) == (old, "stale", update)
    assert second.validity <= 1 - second.replacement_probability


def test_the_newest_of_many_versions_is_first(app):
    notes = [make_note(f"Rack 7 draws {400 + 13 * age} watts.", age, 0.7 + age / 100) for age in range(1, 16)]
    assert app(*notes).retrieve_hits("How many watts does rack 7 draw?")[0].text == "Rack 7 draws 413 watts."


@pytest.mark.parametrize(("speaker", "is_replaced"), [("Ada", True), ("Jon", False)])
def test_only_the_same_speaker_replaces_a_note(app, speaker, is_replaced):
    notes = (
        make_note("I live in Tarn.", 90, speaker="Ada"),
        make_note("I live in Oslo now.", 5, speaker=speaker),
    )
    first = app(*notes).retrieve_hits("Where does Ada live?")[0]
    assert (first.text, first.status) == (
        "I live in Oslo now." if is_replaced else "I live in Tarn.",
        "current",
    )


def test_a_future_effective_statement_waits(app):
    old, new = "Parking costs 3 euros.", "From 1 October 2026, parking costs 4 euros."
    pipeline = app(make_note(old, 100), make_note(new, 10, 0.9))
    assert list_statuses(pipeline.retrieve_hits("What does parking cost?")) == [(old, "current")]
    assert pipeline.retrieve_hits("What will parking cost?")[0].text == new
    assert list_statuses(pipeline.retrieve_hits("What does parking cost?", as_of="2026-10-05"))[0] == (
        new,
        "current",
    )


def test_an_elapsed_plan_expires_but_still_answers_a_question_about_the_past(app):
    pipeline = app(make_note("Jon has a dental appointment tomorrow.", 9))
    assert pipeline.retrieve_hits("Does Jon have an appointment?")[0].status == "expired"
    assert pipeline.retrieve_hits("When was Jon's dental appointment?")[0].status == "current"


@pytest.mark.parametrize(
    ("change", "is_backdated"),
    [
        ("Mira has worked at Pell since March 2026.", True),
        ("Correction: Mira works at Pell, not at Orvik.", True),
        ("Mira works at Pell.", False),
    ],
)
def test_a_backdated_change_applies_to_the_past(app, change, is_backdated):
    hits = app(make_note(OLD, 400, 0.9), make_note(change, 10)).retrieve_hits(
        "Where did Mira work in April 2026?"
    )
    assert hits[0].text == (change if is_backdated else OLD)


@pytest.mark.parametrize(
    ("question", "expected_city"),
    [
        ("Where does Jon live?", "Oslo"),
        ("Where did Jon live initially?", "Tarn"),
        ("Where did Jon previously live?", "Bergen"),
    ],
)
def test_ordering_words_select_a_version(app, question, expected_city):
    ages = {"Tarn": 900, "Bergen": 500, "Oslo": 20}
    first = app(*(make_note(f"Jon lives in {city}.", age) for city, age in ages.items())).retrieve_hits(
        question
    )[0]
    assert (first.text, first.status) == (f"Jon lives in {expected_city}.", "current")


@pytest.mark.parametrize(
    ("question", "expected_index"),
    [("What is Jon's next exam?", 1), ("What was Jon's latest trip?", 4), ("What did Jon do yesterday?", 5)],
)
def test_times_in_a_question_order_the_hits(app, question, expected_index):
    notes = [
        make_note("Jon's law exam is on 20 October 2026.", 3, 0.9),
        make_note("Jon's tax exam is on 8 September 2026.", 20),
        make_note("Jon's ethics exam is on 10 August 2026.", 40),
        make_note("Jon took a trip to Rome.", 200, 0.9),
        make_note("Jon is back from a short trip to the coast with his brother.", 12),
        make_note("Jon fixed the fence.", 0.5, 0.6),
    ]
    assert app(*notes).retrieve_hits(question)[0].text == notes[expected_index][0]


def test_a_passage_that_states_the_period_is_first(app):
    notes = [
        make_note(f"Ada played for {club} from {year} to {year + 3}.", 30)
        for club, year in [("Tarn", 1990), ("Brede", 1995), ("Pell", 2001)]
    ]
    assert "Brede" in app(*notes).retrieve_hits("Which club did Ada play for in 1996?")[0].text


def test_an_update_in_another_language_is_first(app):
    old, new = "Lena vit à Rouen.", "Lena a déménagé à Dijon."
    first, *others = app(make_note(old, 100, 0.9), make_note(new, 2)).retrieve_hits("Où vit Lena ?")
    assert (first.text, first.status) == (new, "current")
    assert all(hit.status != "current" for hit in others)


def test_a_custom_reranker_or_its_scores_set_the_order(app):
    notes = make_note("Mira has a cat.", 5, 0.9), make_note(OLD, 5, 0.6)

    def get_first_text(model):
        return (
            app(*notes, freshness=Freshness(text=model, clock=lambda: TODAY)).retrieve_hits(QUESTION)[0].text
        )

    assert get_first_text(MODEL) == OLD
    assert get_first_text(TextModel(rerank=False)) == "Mira has a cat."
    assert (
        get_first_text(TextModel(reranker=lambda pairs: [9 * ("cat" in text) for _, text in pairs]))
        == "Mira has a cat."
    )


def test_a_hit_without_a_plausible_rival_is_not_reranked(app):
    model = TextModel(reranker=lambda pairs: pytest.fail("the reranker was called"))
    pipeline = app(
        make_note(OLD, 5, 0.9),
        make_note("The boiler is new.", 2, 0.1),
        freshness=Freshness(text=model, clock=lambda: TODAY),
    )
    assert pipeline.retrieve_hits(QUESTION)[0].text == OLD


def test_a_judge_decides_in_a_search(app):
    model = TextModel(judge=lambda pairs: ["adds"] * len(pairs))
    hits = app(
        make_note(OLD, 60, 0.9), make_note(NEW, 30), freshness=Freshness(text=model, clock=lambda: TODAY)
    ).retrieve_hits(QUESTION)
    assert dict(list_statuses(hits)) == {OLD: "current", NEW: "current"}


def test_a_repetition_confirms_an_old_note(app):
    hits = app(make_note(OLD, 4000, 0.9), make_note("Mira still works at Orvik.", 10)).retrieve_hits(QUESTION)
    assert {hit.status for hit in hits} == {"current"}


def test_pytorch_ranks_as_the_default_backend_does(app):
    notes = (
        make_note(OLD, 500, 0.9),
        make_note(NEW, 30, 0.6),
        make_note("Mira has a cat.", 9, 0.7),
        make_note("Jon works at Pell.", 4),
    )
    default, pytorch = (
        app(*notes, freshness=Freshness(text=model, clock=lambda: TODAY)).retrieve_hits(QUESTION)
        for model in (MODEL, PYTORCH_MODEL)
    )
    assert list_statuses(pytorch) == list_statuses(default)
    assert [hit.validity for hit in pytorch] == pytest.approx([hit.validity for hit in default], abs=0.05)


@pytest.mark.parametrize(("tenant", "expected_texts"), [("a", [NEW]), ("b", [OLD, NEW])])
def test_a_note_replaces_only_within_its_scope(app, tenant, expected_texts):
    pipeline = app(
        make_note(OLD, 60, 0.9, tenant="a"), make_note(NEW, 30, 0.6, tenant=tenant), scope="tenant"
    )
    assert list_statuses(pipeline.retrieve_hits(QUESTION)) == [(text, "current") for text in expected_texts]


def make_chat_log(prices, days_apart):
    return [
        {"text": f"A Vela licence costs {price} euros.", "time": TODAY - timedelta(days=ago * days_apart)}
        for ago, price in enumerate(prices, start=1)
    ]


def test_a_rate_learned_from_a_chat_log_is_saved(app, tmp_path):
    fitted = Freshness.fit(make_chat_log(range(10, 22), 2), text=MODEL, clock=lambda: TODAY)
    fitted.save(tmp_path / "saved")
    loaded = Freshness.load(tmp_path / "saved", clock=lambda: TODAY)
    notes = make_note("A Vela licence costs 9 euros.", 40, 0.9), make_note(OLD, 40, 0.5)
    unfitted, learned, restored = (
        app(*notes, freshness=freshness).retrieve_hits("What does a Vela licence cost?")
        for freshness in (None, fitted, loaded)
    )
    assert [(hit.basis, hit.status) for hit in unfitted] == [("text", "current")] * 2
    assert [(hit.basis, hit.status) for hit in learned] == [("learned", "stale"), ("text", "current")]
    assert learned[1].validity == unfitted[1].validity
    assert [hit.validity for hit in restored] == pytest.approx([hit.validity for hit in learned])


def fit_half_life(log, **options):
    [evidence] = Freshness.fit(log, text=MODEL, **options).assess(log[:1], at=TODAY)
    return evidence.half_life / timedelta(days=1)


def test_the_learned_rate_approaches_the_rate_of_the_log():
    assert fit_half_life(make_chat_log(range(10, 22), 2)) == pytest.approx(2 * math.log(2), rel=0.5)


def test_repetitions_and_complete_until_add_exposure():
    prior_days = fit_half_life(make_chat_log([10], 2))
    assert prior_days == pytest.approx(MODEL.half_lives(["A Vela licence costs 10 euros."])[0])
    assert fit_half_life(make_chat_log([10] * 6, 800)) > 2 * prior_days
    assert fit_half_life(make_chat_log([10], 4000), complete_until=TODAY) > 2 * prior_days


def test_no_rates_are_learned_from_other_languages():
    log = [{"text": "Der Zug fährt heute von Gleis 3 ab.", "time": f"202{year}-01-01"} for year in range(3)]
    assert Freshness.fit(log, text=MODEL).note_rates == NoteRates()


def test_an_ordering_word_that_the_passage_has_too_selects_no_earlier_version(app):
    old, new = "The first intake had 11 students.", "The first intake had 14 students."
    pipeline = app(make_note(old, 90, 0.9), make_note(new, 5))
    assert pipeline.retrieve_hits("How many students were in the first intake?")[0].text == new


def test_a_recency_word_promotes_no_passage_that_only_names_the_subject(app):
    painting = "Mira finished a watercolour of a harbour at dawn."
    notes = make_note(painting, 40, 0.8), make_note("Thanks, Mira!", 1, 0.3), make_note("Hi, Mira!", 2, 0.3)
    model = TextModel(reranker=lambda pairs: [3 if text == painting else -5 for _, text in pairs])
    pipeline = app(*notes, freshness=Freshness(text=model, clock=lambda: TODAY))
    assert pipeline.retrieve_hits("What has Mira painted recently?")[0].text == painting


@pytest.mark.parametrize(
    ("old", "new", "question"),
    [
        (
            "The Brede viaduct was built in about 1870.",
            "The Brede viaduct was built in 1878.",
            "In what year was the Brede viaduct built?",
        ),
        (
            '"The depot has 14 loading bays."',
            '"The depot has 18 loading bays."',
            "How many bays has the depot?",
        ),
    ],
    ids=["past event", "both quoted"],
)
def test_a_revised_sentence_is_first(app, old, new, question):
    assert app(make_note(old, 90, 0.9), make_note(new, 60)).retrieve_hits(question)[0].text == new


def test_only_plausible_hits_are_reranked(app):
    reranked_texts = []
    model = TextModel(reranker=lambda pairs: [reranked_texts.append(text) or 2 for _, text in pairs])
    notes = make_note(OLD, 5, 0.9), make_note(NEW, 5, 0.7), make_note("The boiler is new.", 5, 0.2)
    app(*notes, freshness=Freshness(text=model, clock=lambda: TODAY)).retrieve_hits(QUESTION)
    assert set(reranked_texts) == {OLD, NEW}


def test_an_update_that_is_mentioned_in_passing_is_first(app):
    old = "I have been to two concerts of the chamber orchestra this season."
    new = "After seven concerts of the chamber orchestra I know most of the players by sight."
    pipeline = app(make_note(old, 60, 0.85), make_note(new, 10))
    assert pipeline.retrieve_hits("How many concerts of the chamber orchestra have I been to?")[0].text == new
