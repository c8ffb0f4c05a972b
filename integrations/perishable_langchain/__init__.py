"""Freshness for LangChain and LangGraph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perishable.errors import require_extra

with require_extra("langchain"):
    from perishable_langchain.guarded import guard
    from perishable_langchain.handlers import ValidityCallback
    from perishable_langchain.hits import document_prompt, format_docs
    from perishable_langchain.ingestion import FreshnessObserver, fit_freshness
    from perishable_langchain.reranker import FreshnessCompressor
    from perishable_langchain.retriever import FreshRetriever
    from perishable_langchain.temporal import TemporalEmbeddings
    from perishable_langchain.tools import freshness_tools

if TYPE_CHECKING:
    from perishable_langchain.agents import FreshnessMiddleware
    from perishable_langchain.graph import GraphRetriever
    from perishable_langchain.indexing import IndexUpdater, audit
    from perishable_langchain.memory import MemoryRetriever

__all__ = [
    "FreshRetriever",
    "FreshnessCompressor",
    "FreshnessMiddleware",
    "FreshnessObserver",
    "GraphRetriever",
    "IndexUpdater",
    "MemoryRetriever",
    "TemporalEmbeddings",
    "ValidityCallback",
    "audit",
    "document_prompt",
    "fit_freshness",
    "format_docs",
    "freshness_tools",
    "guard",
]

# These load LangGraph or SciPy, which a plain chain need not wait for.
_MODULE_BY_NAME = {
    "FreshnessMiddleware": "agents",
    "GraphRetriever": "graph",
    "IndexUpdater": "indexing",
    "MemoryRetriever": "memory",
    "audit": "indexing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'perishable_langchain' has no attribute {name!r}")
    with require_extra("langchain"):
        return getattr(import_module(f"perishable_langchain.{_MODULE_BY_NAME[name]}"), name)
