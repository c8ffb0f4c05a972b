"""The methods of `TextModel`, with the packaged weights and the real pretrained models."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from perishable.text import TextModel

OLD, NEW = "A Vela licence costs 10 euros.", "The price of a Vela licence has gone up to 12 euros."


@pytest.fixture(scope="module")
def model():
    return TextModel()


@pytest.mark.parametrize(
    ("older", "newer", "relation"),
    [
        (OLD, NEW, "replaces"),
        ("Mira works at Orvik.", "Mira has left Orvik and joined Pell.", "replaces"),
        ("Jon lives in Tarn.", "Jon lives in Oslo.", "replaces"),
        ("Jon works at Orvik.", "Jon works at Pell.", "replaces"),
        ("Mira is staying at the Hotel Lumen.", "Mira is staying at the Harbour Inn.", "replaces"),
        ("Ada speaks French.", "Ada speaks German.", "unrelated"),
        ("Ada is allergic to peanuts.", "Ada is allergic to latex.", "unrelated"),
        ("Vela runs on version 3.2.", "Vela runs on version 4.1.", "replaces"),
        ("Mira lives in Tarn.", "Mira still lives in Tarn.", "repeats"),
        (
            "Mira has left Orvik and joined Pell.",
            "Mira is staying at the Harbour Inn this week.",
            "unrelated",
        ),
        ("Jon lives in Tarn.", "Jon is in Oslo until Friday.", "unrelated"),
        ("Mira founded Orvik in 1998.", "Mira has stepped down as the head of Orvik.", "unrelated"),
        ("Orvik was founded in 1987.", "Orvik went public in 2004.", "unrelated"),
        ("Mira works at Orvik.", "Jon works at Pell.", "unrelated"),
        ("Mira is allergic to peanuts.", "Mira is also allergic to latex.", "unrelated"),
        ("Mira works at Orvik.", "Mira has a cat.", "unrelated"),
        (f"{OLD} The office is in Tarn.", NEW, "unrelated"),
        ("MIRA IS ALLERGIC TO PEANUTS.", "MIRA IS ALSO ALLERGIC TO LATEX.", "unrelated"),
        ("Mira uses [this form](wiki/a) for leave.", "Mira uses [this form](wiki/b) for leave.", "replaces"),
        ("<p></p>", "<br>", "unrelated"),
        ("", "", "unrelated"),
        ("10", "12", "unrelated"),
        ("Mira works at Orvik.", "Does Mira work at Pell?", "unrelated"),
        ("Mira works at Orvik.", "If Mira works at Pell, she needs a car.", "unrelated"),
        ("Mira works at Orvik.", "> Mira works at Pell.", "unrelated"),
        ("```\ntimeout = 30\n```", "```\ntimeout = 60\n```", "unrelated"),
        ("Mira arbeitet bei Orvik.", "Mira arbeitet jetzt bei Pell.", "replaces"),
        ("Mira arbeitet bei Orvik.", "Jon arbeitet bei Pell.", "unrelated"),
        ("Mira es alérgica al maní.", "Mira es alérgica al látex.", "unrelated"),
        ("米拉对花生过敏。", "米拉对乳胶过敏。", "unrelated"),
        ("米拉对花生过敏。", "米拉对花生过敏。", "repeats"),
        pytest.param(f"{OLD} " * 40_000, NEW, "unrelated", id="megabyte"),
    ],
)
def test_relation(model, older, newer, relation):
    concepts, values = model.link([older, newer], [1, 2])
    assert {(1, 2): "replaces", (1, 1): "repeats", (2, 2): "unrelated"}[
        len({*concepts}), len({*values})
    ] == relation


@pytest.mark.parametrize(
    "form", ["**{}** {}", "- [{}](https://wiki.example/7) {}", "<p><b>{}</b>&nbsp;{}</p>", "# `{}` {}"]
)
def test_markup_is_ignored(model, form):
    notes = ["Mira works at Orvik.", "Mira has left Orvik and joined Pell.", "Mira is on call until Friday."]
    marked, times = [form.format(*note.split(" ", 1)) for note in notes], [1, 2, 3]
    assert model.link(marked, times) == ([1, 1, 2], [0, 1, 2])
    assert np.array_equal(model.half_lives(marked), model.half_lives(notes))
    assert np.array_equal(model.valid_until(marked, times), model.valid_until(notes, times))


def test_many_copies_do_not_hide_the_change(model):
    concepts, values = model.link([OLD] * 60 + [NEW], range(61), anchors=4)
    assert (len(set(concepts)), len(set(values))) == (1, 2)


def test_half_lives_depend_on_the_text(model):
    gate, price, birth = model.half_lives(
        ["The Oslo flight leaves from gate 7.", OLD, "Mira was born in Tarn."]
    )
    assert gate < 1
    assert 60 < price < 3650 < birth


def test_half_lives_depend_on_the_question(model):
    fact = ["Mira is in Tarn."]
    assert model.half_lives(fact, "Where is Mira right now") < model.half_lives(fact, "Where was Mira born?")


def test_question_that_reads_as_permanent_does_not_prolong_a_volatile_note(model):
    note, question = (
        "The snow on Mount Tarn is 40 cm deep this morning.",
        "How deep is the snow on Mount Tarn?",
    )
    assert model.half_lives([question]) > 3650
    assert model.half_lives([note], question) < 8


def test_a_text_without_letters_has_no_half_life(model):
    assert np.isnan(model.half_lives(["", " ", "12"])).all()
    assert math.isfinite(model.half_lives([OLD * 40_000])[0])
    assert model.half_lives([], "Why?").shape == (0,)


def test_threads_get_the_same_result():
    uncached = TextModel(cache_size=0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: uncached.link([OLD, NEW], [1, 2]), range(4))) == [([1, 1], [0, 1])] * 4


def test_half_lives_carry_over_to_other_languages(model):
    platform, birthplace = model.half_lives(
        ["Der Zug fährt heute von Gleis 3 ab.", "Mira wurde in Tarn geboren."]
    )
    assert platform < 30 and birthplace > 3650


def test_a_used_model_can_be_pickled():
    model = TextModel(speaker_key="user")
    labels = model.link([OLD, NEW], [1, 2])
    restored = pickle.loads(pickle.dumps(model))
    assert (restored.speaker_keys, restored.link([OLD, NEW], [1, 2])) == (("user",), labels)
