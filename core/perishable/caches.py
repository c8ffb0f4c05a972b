"""Clearing of the caches that hold users' text, so that an erased subject does not stay in the process.

A cache is an object with a `cache_clear` method. Those at module level are found without registration.
"""

import sys
from inspect import getattr_static
from typing import Protocol
from weakref import WeakValueDictionary


class Cache(Protocol):
    def cache_clear(self) -> None: ...


_registered_caches: WeakValueDictionary[int, Cache] = WeakValueDictionary()


def register_cache(cache: Cache) -> None:
    """Include `cache`, which an instance owns, in `clear_caches` for as long as it is alive."""
    _registered_caches[id(cache)] = cache


def clear_caches() -> None:
    """Clear the registered caches, and the bounded module-level caches of the three packages."""
    caches = list(_registered_caches.copy().values())
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in ("perishable", "perishable_langchain", "perishable_llamaindex"):
            caches += filter(_is_bounded_cache, list(vars(module).values()))
    for cache in caches:
        cache.cache_clear()


def _is_bounded_cache(value: object) -> bool:
    """Return False for a `functools.cache`, which holds models and tables that are slow to load again."""
    # Static lookups, since proxies such as SQLAlchemy's `func` claim to have every attribute.
    if isinstance(value, type) or getattr_static(value, "cache_clear", None) is None:
        return False
    get_parameters = getattr_static(value, "cache_parameters", None)
    return get_parameters is None or get_parameters()["maxsize"] is not None
