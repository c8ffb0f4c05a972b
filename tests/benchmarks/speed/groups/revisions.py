"""Four hits from a FAISS store that holds every revision of 20 documents of 20 chunks each."""

from datetime import UTC, datetime, timedelta

import numpy as np
from langchain_community.vectorstores import FAISS

import perishable_langchain as lc
from benchmarks.speed.frameworks import LangChainWordEmbeddings
from benchmarks.speed.timing import Case
from perishable import Freshness

SIZES, UNIT = (4, 40), "revisions"
DOCUMENT_COUNT, CHUNK_COUNT, WORD_COUNT, EDIT_PROBABILITY = 20, 20, 100, 0.1


def generate_cases(size):
    rng, texts, metadata = np.random.default_rng(size), [], []
    vocabulary = np.array(["".join(letters) for letters in rng.choice(list("bcdfgklmnprstvz"), (5_000, 6))])
    words = rng.integers(5_000, size=(DOCUMENT_COUNT, CHUNK_COUNT, WORD_COUNT))
    for revision in range(size):
        time = (datetime.now(UTC) - timedelta(weeks=size - revision)).isoformat()
        for document, chunk in np.ndindex(DOCUMENT_COUNT, CHUNK_COUNT):
            if rng.random() < EDIT_PROBABILITY:
                words[document, chunk, rng.integers(WORD_COUNT)] = rng.integers(5_000)
            texts.append(" ".join(vocabulary[words[document, chunk]]))
            metadata.append({"source": f"docs/{document}.md", "time": time})
    store = FAISS.from_texts(texts, LangChainWordEmbeddings(), metadata)

    def make_question():
        return " ".join(texts[rng.integers(len(texts))].split()[:30])

    for name, options in {"no settings": {}, "`document=`": {"document": "source"}}.items():
        retriever = lc.FreshRetriever(store, freshness=Freshness(**options))
        yield Case(
            f"LangChain, {name}", make_question, retriever.invoke, {"plain": store.as_retriever().invoke}
        )
