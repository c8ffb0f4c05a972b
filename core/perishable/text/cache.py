"""A least-recently-used cache for functions that take batches."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from threading import Lock

from cachetools import LRUCache

from perishable.caches import register_cache
from perishable.errors import InputError


class BatchCache[K: Hashable, V]:
    """Calls `compute` once per batch, on the keys that are not cached. `name` identifies it in errors."""

    def __init__(self, name: str, compute: Callable[[list[K]], Iterable[V]], max_size: int) -> None:
        self._name, self._compute = name, compute
        self._cache: LRUCache[K, V] = LRUCache(max_size)
        self._lock = Lock()
        register_cache(self)

    def cache_clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def __call__(self, keys: Sequence[K]) -> list[V]:
        with self._lock:
            results = {key: self._cache[key] for key in keys if key in self._cache}
        # Computed outside the lock, so that a slow model does not block cached queries.
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in results]:
            values = list(self._compute(missing_keys))
            if len(values) != len(missing_keys):
                raise InputError(
                    f"The {self._name} returned {len(values)} results for {len(missing_keys)} inputs. "
                    "It must return one result per input, in order."
                )
            results.update(zip(missing_keys, values, strict=True))
            if self._cache.maxsize:
                with self._lock:
                    self._cache.update(zip(missing_keys, values, strict=True))
        return [results[key] for key in keys]
