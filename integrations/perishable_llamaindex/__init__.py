"""Freshness for LlamaIndex."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perishable.errors import require_extra

with require_extra("llamaindex"):
    from perishable_llamaindex.guarded import guard
    from perishable_llamaindex.handlers import ValidityHandler, VerdictEvent
    from perishable_llamaindex.ingestion import FreshnessObserver, fit_freshness
    from perishable_llamaindex.reranker import FreshnessPostprocessor
    from perishable_llamaindex.retriever import FreshRetriever
    from perishable_llamaindex.temporal import TemporalEmbeddings
    from perishable_llamaindex.tools import freshness_tools

if TYPE_CHECKING:
    from perishable_llamaindex.graph import GraphRetriever
    from perishable_llamaindex.indexing import IndexUpdater, audit

__all__ = [
    "FreshRetriever",
    "FreshnessObserver",
    "FreshnessPostprocessor",
    "GraphRetriever",
    "IndexUpdater",
    "TemporalEmbeddings",
    "ValidityHandler",
    "VerdictEvent",
    "audit",
    "fit_freshness",
    "freshness_tools",
    "guard",
]

# These load SciPy, which a plain engine need not wait for.
_MODULE_BY_NAME = {"GraphRetriever": "graph", "IndexUpdater": "indexing", "audit": "indexing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'perishable_llamaindex' has no attribute {name!r}")
    return getattr(import_module(f"perishable_llamaindex.{_MODULE_BY_NAME[name]}"), name)
