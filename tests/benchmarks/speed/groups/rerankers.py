"""The best ten hits with a fitted model. The peers apply a fixed decay, and compare no versions."""

from datetime import datetime
from functools import partial

import numpy as np
from llama_index.core.postprocessor import TimeWeightedPostprocessor
from llama_index.core.schema import NodeWithScore

from benchmarks.speed import peers
from benchmarks.speed.frameworks import to_documents, to_nodes
from benchmarks.speed.inputs import RNG, draw_facts, fit_freshness
from benchmarks.speed.timing import make_sync_and_async_cases
from perishable_langchain import FreshnessCompressor
from perishable_llamaindex import FreshnessPostprocessor

SIZES, UNIT = (100, 1_000, 10_000), "hits"
TOP_N, QUESTION = 10, "What is the p3 of s1?"


def generate_cases(size):
    freshness, scores = fit_freshness(), np.sort(RNG.random(size))[::-1].tolist()
    freshness.observe(history := draw_facts(50_000))
    chronofy = peers.as_chronofy_peer(
        lambda hits: peers.rank_facts([hit.metadata for hit in hits], scores, TOP_N)
    )
    history.sort(key=lambda fact: (fact["subject"], fact["predicate"]))

    def draw_observed_facts():
        start = RNG.integers(len(history) - size)
        return [history[index] for index in start + RNG.permutation(size)]

    def make_documents(draw):
        return to_documents(draw())

    def make_nodes(draw):
        rows = [fact | {"seconds": datetime.fromisoformat(fact["time"]).timestamp()} for fact in draw()]
        return [
            NodeWithScore(node=node, score=score) for node, score in zip(to_nodes(rows), scores, strict=True)
        ]

    compressor = FreshnessCompressor(freshness=freshness, top_n=TOP_N)
    postprocessor = FreshnessPostprocessor(freshness=freshness, top_n=TOP_N)
    weighted = TimeWeightedPostprocessor(last_accessed_key="seconds", time_access_refresh=False, top_k=TOP_N)
    for label, draw in (("observed hits", draw_observed_facts), ("new hits", partial(draw_facts, size))):
        langchain = make_sync_and_async_cases(
            f"LangChain, {label}",
            partial(make_documents, draw),
            "compress_documents",
            compressor,
            query=QUESTION,
        )
        llamaindex = make_sync_and_async_cases(
            f"LlamaIndex, {label}",
            partial(make_nodes, draw),
            "postprocess_nodes",
            postprocessor,
            {"`TimeWeightedPostprocessor`": weighted},
            query_str=QUESTION,
        )
        for sync_case, async_case in (langchain, llamaindex):
            sync_case.peers |= chronofy
            yield from (sync_case, async_case)
