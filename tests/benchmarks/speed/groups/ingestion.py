"""Observing documents during indexing, and fitting on them."""

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.frameworks import to_documents, to_nodes
from benchmarks.speed.inputs import draw_facts
from benchmarks.speed.timing import Case, make_blocking
from perishable import Freshness

SIZES, UNIT = (200, 5_000), "documents"


def generate_cases(size):
    def make_documents():
        return to_documents(draw_facts(size))

    def make_nodes():
        return to_nodes(draw_facts(size))

    def make_langchain_observer():
        return lc.FreshnessObserver(freshness=Freshness())

    def make_llamaindex_observer():
        return li.FreshnessObserver(freshness=Freshness())

    yield Case(
        "LangChain observer",
        make_documents,
        lambda items: make_langchain_observer().transform_documents(items),
    )
    yield Case(
        "LangChain observer, async",
        make_documents,
        make_blocking(lambda items: make_langchain_observer().atransform_documents(items)),
    )
    yield Case("LangChain `fit_freshness`", make_documents, lc.fit_freshness)
    yield Case("LlamaIndex observer", make_nodes, lambda items: make_llamaindex_observer()(items))
    yield Case(
        "LlamaIndex observer, async",
        make_nodes,
        make_blocking(lambda items: make_llamaindex_observer().acall(items)),
    )
    yield Case("LlamaIndex `fit_freshness`", make_nodes, li.fit_freshness)
