"""Document chunks without a model: version selection among 50 candidates, and the audit of a collection."""

import random
from datetime import date, timedelta
from itertools import count

from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.timing import Case
from perishable import Freshness, audit

SIZES, UNIT = (10_000, 100_000), "chunks"
CANDIDATE_COUNT, CHUNKS_PER_DOCUMENT = 50, 10
WORDS = ["".join(random.Random(seed).choices("etaoinshrdlu", k=2 + seed % 7)) for seed in range(20_000)]


def make_chunk(document, index, revision, source=None):
    """Return a chunk of about 750 characters. Each revision edits a third of a document's chunks."""
    rng = random.Random(document * CHUNKS_PER_DOCUMENT + index)
    words = rng.choices(WORDS, k=120)
    words[60] = f"{(revision + index) // 3}."
    modified = date(2026, 1, 1) - timedelta(days=document % 300 + 2_000 - 10 * revision)
    source = source or f"team{document % 20}/page{document}.md"
    return {"text": " ".join(words), "source": source, "last_modified": modified.isoformat()}


def make_collection(size):
    """Return chunks of which a tenth belong to older copies, and a tenth are one boilerplate footer."""
    chunks = []
    for document in range(size // CHUNKS_PER_DOCUMENT):
        copy = (document - 1, 0, f"archive/page{document - 1}.md")
        original, revision, source = copy if document % 10 == 9 else (document, 1, None)
        chunks += [make_chunk(original, index, revision, source) for index in range(CHUNKS_PER_DOCUMENT)]
        chunks[-1]["text"] = " ".join(WORDS[:100])
    return chunks


def make_candidates(first_document):
    """Return three revisions of each passage, oldest first, and a question about the first passage."""
    chunks = [make_chunk(first_document + rank // 3, 2, rank % 3) for rank in range(CANDIDATE_COUNT)]
    return [(chunk.pop("text"), chunk) for chunk in chunks]


def build_query_cases(label, freshness, get_first_document):
    compressor = lc.FreshnessCompressor(freshness=freshness, top_n=4)
    postprocessor = li.FreshnessPostprocessor(freshness=freshness, top_n=4)

    def create_documents():
        return [Document(text, metadata=metadata) for text, metadata in make_candidates(get_first_document())]

    def create_nodes():
        nodes = [
            TextNode(text=document.page_content, metadata=document.metadata)
            for document in create_documents()
        ]
        return [NodeWithScore(node=node, score=0.9 - 0.01 * rank) for rank, node in enumerate(nodes)]

    yield Case(
        f"LangChain, 50 candidates, {label}",
        create_documents,
        lambda documents: compressor.compress_documents(documents, documents[0].page_content[:60]),
    )
    yield Case(
        f"LlamaIndex, 50 candidates, {label}",
        create_nodes,
        lambda nodes: postprocessor.postprocess_nodes(nodes, query_str=nodes[0].text[:60]),
    )


def generate_cases(size):
    yield from build_query_cases("seen before", Freshness(), lambda: 0)
    yield from build_query_cases("never seen", Freshness(), count(0, CANDIDATE_COUNT).__next__)
    freshness = Freshness(document="source")
    revisions = [(document, revision) for document in range(50) for revision in range(size // 500)]
    freshness.observe(
        make_chunk(document, index, revision)
        for document, revision in revisions
        for index in range(CHUNKS_PER_DOCUMENT)
    )
    yield from build_query_cases("every chunk in the history", freshness, lambda: 0)
    yield Case("`audit`", lambda: make_collection(size), audit, cold=True)
