"""Model loading, and the agreement of both backends with sentence-transformers."""

import logging
import subprocess
import sys

import numpy as np
import pytest

from perishable.embedders import MINILM, embed_normalized, local_embedder
from perishable.errors import MissingExtraError
from perishable.text.languages import NLI_MODEL, RERANKER

NOTES = ["A Vela licence costs 10 euros.", "Zoë's flight KR218 now leaves from gate B14!", "Mira left."]
PAIRS = [("What does Vela cost?", note) for note in NOTES]

EMBEDDING_PROGRAM = """
import os, sys
from perishable.embedders import local_embedder

def check_import(event, arguments):
    if event == "import":
        assert arguments[0] != "torch"
        assert arguments[0] != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"

sys.addaudithook(check_import)
local_embedder(["a"])
"""


@pytest.fixture(scope="module")
def sentence_transformer():
    from perishable.embedders.pytorch import load_model

    return load_model(MINILM.source, MINILM.revision, False, None)


def test_embeddings_agree_with_sentence_transformers(sentence_transformer):
    texts = [*NOTES, " ".join(NOTES * 6)]
    expected = sentence_transformer.encode(texts, normalize_embeddings=True)
    assert np.vecdot(embed_normalized(local_embedder, texts), expected).min() > 0.995


def test_cosines_between_single_words_agree_with_sentence_transformers(sentence_transformer):
    words = ["based", "employer", "headquartered", "price", "cost", "city", "lives", "owner", "manager"]
    actual = embed_normalized(local_embedder, words)
    expected = sentence_transformer.encode(words, normalize_embeddings=True)
    assert actual @ actual.T == pytest.approx(expected @ expected.T, abs=0.025)


@pytest.mark.parametrize("model", [RERANKER, NLI_MODEL], ids=["reranker", "nli"])
def test_both_backends_agree_with_the_cross_encoder(model):
    import torch

    from perishable.embedders.pytorch import load_model

    cross_encoder = load_model(model.source, model.revision, True, None)
    expected = cross_encoder.predict(PAIRS, activation_fn=torch.nn.Identity()).reshape(len(PAIRS), -1)
    logit_count = expected.shape[1]
    pytorch_outputs = model.with_source(cross_encoder, None).compute_outputs(PAIRS)
    assert pytorch_outputs[:, :logit_count] == pytest.approx(expected, abs=1e-3)
    assert model.compute_outputs(PAIRS)[:, :logit_count] == pytest.approx(expected, abs=0.6)


def test_a_local_directory_is_exported_once_without_configuring_logging(
    sentence_transformer, tmp_path, monkeypatch
):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("logging.root.handlers", [])
    sentence_transformer.save(str(tmp_path / "model"), create_model_card=False)
    outputs = MINILM.with_source(tmp_path / "model", None).compute_outputs(NOTES)
    assert outputs == pytest.approx(MINILM.compute_outputs(NOTES), abs=1e-4)
    assert logging.root.handlers == []
    monkeypatch.setitem(sys.modules, "perishable.embedders.pytorch", None)
    assert np.array_equal(MINILM.with_source(tmp_path / "model", None).compute_outputs(NOTES), outputs)


def test_a_cached_model_loads_without_a_request(sentence_transformer, monkeypatch):
    requests = []
    monkeypatch.setattr("httpx2.Client.send", lambda _, request, **options: requests.append(request))
    assert len(MINILM.with_source(None, "cpu").compute_outputs(NOTES)) == len(NOTES)
    assert requests == []


def test_an_unwritable_cache_falls_back_to_pytorch(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    outputs = MINILM.with_source(MINILM.source, None).compute_outputs(NOTES)
    assert np.isfinite(outputs).all() and len(outputs) == len(NOTES)


def test_an_embedding_does_not_depend_on_its_batch():
    embeddings = local_embedder([*NOTES, "", "\ud800", "word " * 1_000_000])
    assert np.isfinite(embeddings).all()
    assert embeddings[:3] == pytest.approx(
        np.concatenate([local_embedder([note]) for note in NOTES]), abs=1e-4
    )


def test_a_later_start_is_silent_and_imports_neither_torch_nor_telemetry(monkeypatch):
    pytest.importorskip("onnxruntime")
    local_embedder(NOTES)  # exports the model, if it is not cached
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    result = subprocess.run([sys.executable, "-c", EMBEDDING_PROGRAM], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_a_missing_model_names_the_download_command(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(MissingExtraError, match="Run: hf download example/missing-model"):
        RERANKER.with_source("example/missing-model", None).compute_outputs(PAIRS)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "perishable.embedders.pytorch", raising=False)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(MissingExtraError, match=r"\[local\]"):
        MINILM.with_source(None, "cpu").compute_outputs(NOTES)
