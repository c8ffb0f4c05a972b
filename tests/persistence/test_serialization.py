"""Saving and loading of models."""

import io
import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from perishable import Freshness, InputError, PowerLaw, SetupError
from perishable.text import TextModel


@pytest.fixture(scope="module")
def history():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "who": random.choice(["a", "b", "ü\0"], 400),
            "predicate": random.choice(["price", "city", "tag", "dose"], 400),
            "value": random.choice(["x", "y"], 400, p=[0.8, 0.2]),
            "time": pd.Timestamp("2025-01-01") + pd.to_timedelta(random.uniform(0, 500, 400), "D"),
            "tenant": random.choice([1, 2], 400),
        }
    )


@pytest.fixture(scope="module")
def fitted_freshness(history):
    return Freshness.fit(
        history,
        "2026-06-01",
        half_lives={"city": None, "dose": PowerLaw(timedelta(3), 2)},
        keys={"subject": "who"},
        scope="tenant",
        multi_valued="tag",
        threshold={"price": 0.8},
        zone="Europe/Paris",
    )


def test_loaded_model_gives_the_same_evidence(fitted_freshness, history, tmp_path):
    fitted_freshness.save(tmp_path / "model")
    loaded = Freshness.load(tmp_path / "model")
    facts = history.iloc[::9]
    assert loaded.assess(facts, "2026-09-01") == fitted_freshness.assess(facts, "2026-09-01")
    pd.testing.assert_frame_equal(loaded.stale("2027"), fitted_freshness.stale("2027"))
    pd.testing.assert_frame_equal(loaded.summary(), fitted_freshness.summary())


def make_archive(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def make_header(**fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def test_truncated_foreign_or_newer_file_is_rejected(fitted_freshness, tmp_path):
    path = tmp_path / "model.npz"
    fitted_freshness.save(path)
    content_bytes = path.read_bytes()
    foreign = (
        make_archive(x=np.zeros(1)),
        make_archive(header=np.array([object()])),
        make_archive(header=make_header(format="x")),
    )
    for content in (
        b"",
        b"subject,time\n",
        content_bytes[: len(content_bytes) // 2],
        content_bytes[:300] + bytes(99) + content_bytes[399:],
        *foreign,
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match="truncated, corrupt, or not"):
            Freshness.load(path)
    path.write_bytes(make_archive(header=make_header(format="perishable Freshness", version=99)))
    with pytest.raises(InputError, match="Upgrade"):
        Freshness.load(path)


def test_refit_keeps_the_embedder(history):
    def embed_names(names):
        return [[len(name), 1] for name in names]

    freshness = Freshness.fit(history, keys={"subject": "who"}, scope="tenant", embedder=embed_names)
    before = freshness.model.name_vectors
    freshness.refit()
    assert before.size
    assert np.array_equal(freshness.model.name_vectors, before)


def test_failed_save_keeps_the_old_file(fitted_freshness, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.npz"
    Freshness().save(path)
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        fitted_freshness.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_custom_text_model_must_be_passed_to_load(tmp_path):
    custom_model, path = TextModel(judge=lambda pairs: ["adds"] * len(pairs)), tmp_path / "notes.perishable"
    Freshness(text=custom_model).save(path)
    with pytest.raises(SetupError, match="text=TextModel"):
        Freshness.load(path)
    assert Freshness.load(path, text=custom_model).text is custom_model
