"""A pretrained transformer that loads on first use, on the fastest backend available."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from xxhash import xxh3_64_hexdigest

from perishable.embedders.vectors import Vectors
from perishable.errors import require_extra

if TYPE_CHECKING:
    from perishable.embedders.pytorch import PyTorchBackend
    from perishable.embedders.runtime import OnnxBackend

type ModelSource = str | os.PathLike[str] | Any
"""A Hugging Face hub name, a local directory, or a loaded `SentenceTransformer` or `CrossEncoder`."""
type ModelInput = str | tuple[str, str]

MAX_TOKENS = 256
MAX_CHARACTERS = 16 * MAX_TOKENS  # a tokenizer processes the whole text before it truncates
EXPORT_VERSION = 2  # increment when the exported graph changes, to invalidate cached files

_LOAD_LOCK = Lock()


@dataclass(frozen=True)
class PretrainedModel:
    """A sentence encoder or a cross-encoder.

    Attributes:
        source: Where the model comes from. A loaded object runs as it is, on its own device.
        revision: The hub commit to load, or None for the latest.
        layers: The hidden layers whose token means are part of the output, counted from 1.
        is_cross_encoder: Whether the inputs are text pairs, and the output starts with the logits.
        device: A PyTorch device. None selects a GPU if there is one, and otherwise 8-bit ONNX Runtime.
    """

    source: ModelSource
    revision: str | None = None
    layers: tuple[int, ...] = ()
    is_cross_encoder: bool = False
    device: str | None = None

    def with_source(self, source: ModelSource | None, device: str | None) -> Self:
        """Return this model loaded from `source` on `device`. Without either, the loaded model is shared."""
        if source is not None:
            return replace(self, source=source, revision=None, device=device)
        return self if device is None else replace(self, device=device)

    def compute_outputs(self, inputs: Sequence[ModelInput]) -> Vectors:
        """Return one row per input. See `pytorch.PooledModel` for its columns."""
        if not inputs:
            return np.zeros(0, np.float32)
        with _LOAD_LOCK:
            backend = self._backend
        return backend.compute_outputs(
            [
                _clean_text(item) if isinstance(item, str) else (_clean_text(item[0]), _clean_text(item[1]))
                for item in inputs
            ]
        )

    @cached_property
    def _backend(self) -> OnnxBackend | PyTorchBackend:
        is_loaded = not isinstance(self.source, str | os.PathLike)
        if is_loaded or self.device is not None or find_spec("onnxruntime") is None:
            return self._load_pytorch()
        # ONNX Runtime sends telemetry unless this is set before it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        with require_extra("local"):
            from perishable.embedders.runtime import OnnxBackend

            directory = self._get_cache_directory()
        if not directory.exists() and not (backend := self._load_pytorch()).export_onnx(directory):
            return backend
        return OnnxBackend(directory)

    def _load_pytorch(self) -> PyTorchBackend:
        with require_extra("local"):
            from perishable.embedders.pytorch import PyTorchBackend, load_model

        model = load_model(self.source, self.revision, self.is_cross_encoder, self.device)
        return PyTorchBackend(model, self.layers, self.is_cross_encoder, MAX_TOKENS)

    def _get_cache_directory(self) -> Path:
        """Return the directory of the ONNX export. Changing a local model's files changes the directory."""
        from platformdirs import user_cache_path

        path = Path(self.source)
        files = sorted((str(file), file.stat().st_mtime_ns) for file in path.resolve().glob("*"))
        key = repr((str(path), self.revision, files, self.layers, EXPORT_VERSION))
        return user_cache_path("perishable") / "models" / f"{path.name}-{xxh3_64_hexdigest(key.encode())}"


def _clean_text(text: str) -> str:
    """Return `text` truncated, and without the lone surrogates that tokenizers reject."""
    return text[:MAX_CHARACTERS].encode(errors="replace").decode()


# The last layer encodes the topic. Tense and temporal words, which the half-life model needs, are in 3 and 4.
MINILM = PretrainedModel(
    "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", layers=(6, 3, 4)
)
EMBEDDING_SIZE = 384


def local_embedder(texts: list[str]) -> Vectors:
    """Return one all-MiniLM-L6-v2 embedding per text. The model is downloaded and loaded on first use."""
    return MINILM.compute_outputs(texts)[..., :EMBEDDING_SIZE].copy()
