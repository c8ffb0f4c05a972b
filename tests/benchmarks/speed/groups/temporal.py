"""Temporal embeddings, beside the almost free embedder that they wrap. The first training loads PyTorch."""

from functools import partial

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.frameworks import (
    LangChainWordEmbeddings,
    LlamaIndexWordEmbedding,
    to_documents,
    to_nodes,
)
from benchmarks.speed.inputs import draw_facts, draw_question, fit_freshness
from benchmarks.speed.timing import Case, make_blocking, make_sync_and_async_cases

SIZES, UNIT = (100, 2_000), "documents"


def make_dated_question(fact):
    return f"{draw_question([fact]).removesuffix('?')} on {fact['time'][:10]}?"


def embed_documents(embeddings, batch):
    return embeddings.embed_documents([document.page_content for document in batch])


def generate_cases(size):
    freshness, lc_plain, li_plain = fit_freshness(), LangChainWordEmbeddings(), LlamaIndexWordEmbedding()
    lc_temporal, li_temporal = (
        lc.TemporalEmbeddings(lc_plain, freshness),
        li.TemporalEmbeddings(li_plain, freshness),
    )

    def generate_documents():
        return to_documents(draw_facts(size))

    def generate_nodes():
        return to_nodes(draw_facts(size))

    def generate_question():
        return make_dated_question(draw_facts(5)[0])

    def embed_dated_documents(batch):
        with lc_temporal.adding(batch):
            return embed_documents(lc_temporal, batch)

    def train_projection(rows):
        examples = [(make_dated_question(fact), index) for index, fact in enumerate(rows[: size // 2])]
        return lc_temporal.fit(to_documents(rows), examples)

    yield Case(
        "LangChain documents",
        generate_documents,
        embed_dated_documents,
        {"plain": partial(embed_documents, lc_plain)},
    )
    yield Case("LlamaIndex nodes", generate_nodes, li_temporal, {"plain": li_plain})
    yield Case(
        "LlamaIndex nodes, async",
        generate_nodes,
        make_blocking(li_temporal.acall),
        {"plain": make_blocking(li_plain.acall)},
    )
    if size == SIZES[0]:
        yield from make_sync_and_async_cases(
            "LangChain question", generate_question, "embed_query", lc_temporal, {"plain": lc_plain}
        )
        yield from make_sync_and_async_cases(
            "LlamaIndex question", generate_question, "get_query_embedding", li_temporal, {"plain": li_plain}
        )
    yield Case(
        "Training, on a question for every two", partial(draw_facts, size), train_projection, cold=True
    )
