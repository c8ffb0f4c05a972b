"""Notes without keys, through the local models. Nothing is cached unless the row says so."""

from datetime import timedelta
from pathlib import Path

from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode

from benchmarks.speed.inputs import NOW, RNG
from benchmarks.speed.timing import Case
from perishable import Freshness
from perishable.text import TextModel
from perishable_langchain import FreshnessCompressor
from perishable_llamaindex import FreshnessPostprocessor

SIZES, UNIT = (10, 60), "notes"
STORIES = Path(__file__).parents[4] / "scripts/data/heldout.txt"
QUESTION = "What does parking cost?"


def draw_notes(count):
    """Return `count` held-out notes, dated one day apart."""
    lines = [line for line in STORIES.read_text("utf-8").splitlines() if not line.startswith("#")]
    parts = [part.split(" ", 1) for line in RNG.permutation(lines) for part in line.split(" | ")]
    texts = [text for mark, text in parts if mark != "?"][:count]
    return [
        {"text": text, "time": (NOW - timedelta(count - day)).isoformat()} for day, text in enumerate(texts)
    ]


def generate_cases(size):
    def make_rows():
        return draw_notes(size)

    def make_freshness():
        return Freshness(text=TextModel())

    def run_compressor(rows):
        hits = [Document(row["text"], metadata={"time": row["time"]}) for row in rows]
        return FreshnessCompressor(freshness=make_freshness(), top_n=4).compress_documents(hits, QUESTION)

    def run_postprocessor(rows):
        nodes = [TextNode(text=row["text"], metadata={"time": row["time"]}) for row in rows]
        hits = [NodeWithScore(node=node, score=1 / rank) for rank, node in enumerate(nodes, 1)]
        return FreshnessPostprocessor(freshness=make_freshness(), top_n=4).postprocess_nodes(
            hits, query_str=QUESTION
        )

    if size == SIZES[0]:
        yield Case("First `assess`, which loads the models", make_rows, make_freshness().assess, cold=True)
    yield Case("`assess`", make_rows, lambda rows: make_freshness().assess(rows))
    cached_rows = make_rows()
    yield Case("`assess`, cached", lambda: cached_rows, make_freshness().assess)
    yield Case("`fit`", make_rows, lambda rows: Freshness.fit(rows, text=TextModel()))
    yield Case("LangChain reranker", make_rows, run_compressor)
    yield Case("LlamaIndex reranker", make_rows, run_postprocessor)
