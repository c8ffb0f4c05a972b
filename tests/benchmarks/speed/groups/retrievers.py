"""Four hits from each framework's in-memory store, whose own scan is most of the time on a large one."""

from functools import partial

from langchain_classic.retrievers import TimeWeightedVectorStoreRetriever
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.store.memory import InMemoryStore

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.frameworks import LangChainWordEmbeddings, build_index, to_documents
from benchmarks.speed.inputs import DIMENSIONS, draw_facts, draw_question, fit_freshness, format_fact
from benchmarks.speed.timing import Case, make_sync_and_async_cases

SIZES, UNIT = (200, 5_000), "facts"


class StoreWithRelevance(InMemoryVectorStore):
    """LangChain's time weighting needs a relevance function, which its own in-memory store lacks."""

    def _select_relevance_score_fn(self):
        return lambda cosine: (1 + cosine) / 2


def generate_cases(size):
    freshness, rows = fit_freshness(), draw_facts(size)
    make_question = partial(draw_question, rows)

    store = StoreWithRelevance(LangChainWordEmbeddings())
    weighted = TimeWeightedVectorStoreRetriever(vectorstore=store)
    weighted.add_documents(to_documents(rows))
    retriever = lc.FreshRetriever(vectorstore=store, freshness=freshness)
    peers = {"`TimeWeightedVectorStoreRetriever`": weighted, "plain": store.as_retriever()}
    yield from make_sync_and_async_cases("LangChain", make_question, "invoke", retriever, peers)
    yield Case("LangChain, with `as_of`", make_question, partial(retriever.invoke, as_of=rows[0]["time"]))

    index = build_index(rows)
    retriever, peers = (
        li.FreshRetriever(index, freshness=freshness),
        {"plain": index.as_retriever(similarity_top_k=4)},
    )
    yield from make_sync_and_async_cases("LlamaIndex", make_question, "retrieve", retriever, peers)
    yield Case("LlamaIndex, with `as_of`", make_question, partial(retriever.retrieve, as_of=rows[0]["time"]))

    memory = InMemoryStore(index={"embed": LangChainWordEmbeddings(), "dims": DIMENSIONS, "fields": ["text"]})
    for key, fact in enumerate(rows):
        memory.put(("mira",), str(key), fact | {"text": format_fact(fact)})
    retriever = lc.MemoryRetriever(store=memory, namespace=("mira",), freshness=freshness)
    sync, asynchronous = make_sync_and_async_cases("LangGraph's memory", make_question, "invoke", retriever)
    sync.peers["plain"] = lambda query: memory.search(("mira",), query=query, limit=4)
    yield from (sync, asynchronous)
