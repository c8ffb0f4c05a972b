"""The on-disk cache of `ask`, so that a second question neither embeds nor fits again."""

from contextlib import suppress
from itertools import batched
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track
from xxhash import xxh3_128

from perishable.embedders import MINILM, embed_normalized, local_embedder
from perishable.errors import InputError, require_extra
from perishable.facts.arrays import Array, find_key_indices
from perishable.facts.values import hash_name
from perishable.freshness import Freshness
from perishable.history.archive import Archive, read_archive, write_archive
from perishable.survival import ShelfLifeModel

with require_extra("local"):
    from platformdirs import user_cache_path

_BATCH_SIZE = 256


class Cache:
    """The cached files of one source. A file that cannot be read or written is a cache miss."""

    def __init__(self, source: Path) -> None:
        name = xxh3_128(bytes(source.resolve()) + repr(MINILM).encode()).hexdigest()
        self._stem = user_cache_path("perishable") / name

    def embed_texts(self, texts: list[str]) -> Array:
        """Return the unit vector of each text. The cache then holds exactly these, keyed by hash."""
        ids = np.array([hash_name(text) for text in texts], np.int64)
        cached = self._read_arrays("vectors")
        indices, is_cached = find_key_indices(cached.get("ids", ids[:0]), ids)
        if is_cached.all():
            return cached["vectors"][indices]
        missing = [texts[index] for index in np.flatnonzero(~is_cached)]
        batches = list(batched(missing, _BATCH_SIZE, strict=False))
        progress = track(batches, f"Embedding {len(missing):,} texts", console=Console(stderr=True))
        new_vectors = np.concatenate([embed_normalized(local_embedder, list(batch)) for batch in progress])
        vectors = np.empty((len(texts), new_vectors.shape[1]), np.float32)
        vectors[~is_cached] = new_vectors
        vectors[is_cached] = cached.get("vectors", new_vectors)[indices[is_cached]]
        self._write_arrays("vectors", {"ids": np.sort(ids), "vectors": vectors[ids.argsort()]})
        return vectors

    def fit_model(self, freshness: Freshness) -> None:
        """Refit `freshness`, or load the model that the same code fitted to the same facts and settings."""
        cached, fingerprint = self._read_arrays("model"), _compute_fingerprint(freshness)
        if str(cached.get("fingerprint")) == fingerprint:
            freshness.set_model(ShelfLifeModel.from_arrays(cached))
        else:
            freshness.refit()
            arrays = freshness.get_fitted_model().to_arrays()
            self._write_arrays("model", arrays | {"fingerprint": np.array(fingerprint)})

    def _read_arrays(self, kind: str) -> dict[str, Array]:
        with suppress(InputError):
            return read_archive(f"{self._stem}.{kind}.npz", "Cache").model
        return {}

    def _write_arrays(self, kind: str, arrays: dict[str, Array]) -> None:
        with suppress(InputError, OSError):
            self._stem.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_archive(f"{self._stem}.{kind}.npz", "Cache", Archive(model=arrays))


def _compute_fingerprint(freshness: Freshness) -> str:
    code_mtime = max(path.stat().st_mtime for path in Path(__file__).parents[1].rglob("*.py"))
    digest = xxh3_128(ascii((code_mtime, freshness.settings.to_json(), freshness.complete_until)).encode())
    facts = freshness.history.read_all()
    for name, column in (*facts.ids.items(), *facts.numbers.items()):
        digest.update(ascii(name).encode() + column.tobytes())
    return digest.hexdigest()
