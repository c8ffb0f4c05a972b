"""Runs one framework's README snippet on a small store. With --alone, the other framework must be absent."""

import re
import sys
from datetime import date, timedelta
from importlib.util import find_spec
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"
PACKAGES = {"langchain": "langchain_core", "llamaindex": "llama_index"}
TEXTS = [
    f"The meal allowance is {euros} euros. Submit your receipts within thirty days." for euros in (40, 55)
]
METADATA = [
    {"source": source, "last_modified": str(date.today() - timedelta(age))}
    for source, age in (("travel_old.md", 400), ("travel.md", 10))
]


def build_langchain_variables():
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.language_models import ParrotFakeChatModel
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.vectorstores import InMemoryVectorStore

    return {
        "store": InMemoryVectorStore.from_texts(TEXTS, DeterministicFakeEmbedding(size=8), METADATA),
        "prompt": ChatPromptTemplate.from_template("{context}\n{question}"),
        "llm": ParrotFakeChatModel(),
    }


def build_llamaindex_variables():
    from llama_index.core import MockEmbedding, VectorStoreIndex
    from llama_index.core.llms import MockLLM
    from llama_index.core.schema import TextNode

    nodes = [TextNode(text=text, metadata=metadata) for text, metadata in zip(TEXTS, METADATA, strict=True)]
    return {"index": VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=8)), "llm": MockLLM()}


def run_snippet(framework):
    """Execute the snippet. The models repeat their prompts, so the answer shows what was retrieved."""
    snippets = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    (snippet,) = (snippet for snippet in snippets if f"perishable_{framework}" in snippet)
    variables = build_langchain_variables() if framework == "langchain" else build_llamaindex_variables()
    exec(snippet, variables)
    answer = str(getattr(variables["answer"], "content", variables["answer"]))
    assert re.findall(r"(\d+) euros", answer) == ["55"], answer


if __name__ == "__main__":
    if "--alone" in sys.argv:
        assert [name for name, package in PACKAGES.items() if find_spec(package)] == [sys.argv[1]]
    run_snippet(sys.argv[1])
    print(f"The README's {sys.argv[1]} snippet works.")
