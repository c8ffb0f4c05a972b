"""Conversion between documents and hits, and their format in a prompt."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from langchain_core.documents import Document
from langchain_core.prompts import PromptTemplate

from perishable.evidence.record import LABEL_KEY, METADATA_KEY, format_hit, get_text
from perishable.facts.table import Fact
from perishable.retrieval.hits import Hits, ScoreKind, to_relevance
from perishable.retrieval.options import copy_model
from perishable.retrieval.ranking import RankedHit

document_prompt = PromptTemplate.from_template(f"({{{LABEL_KEY}}}) {{page_content}}")
"""For `create_stuff_documents_chain` and `create_retriever_tool`: shows each hit's status and date."""


def format_docs(documents: Sequence[Document]) -> str:
    """Return `documents` as prompt text, numbered for citation, each with its status and date."""
    return "\n\n".join(
        format_hit(number, document.metadata.get(LABEL_KEY), document.page_content)
        for number, document in enumerate(documents, 1)
    )


def to_hits(
    documents: Sequence[Document], scores: Sequence[float | None] | None = None, kind: ScoreKind = "auto"
) -> Hits[Document]:
    """Convert `documents`. `scores` default to a reranker's `relevance_score`, then to the rank."""
    metadata = list(map(attrgetter("metadata"), documents))
    if scores is None:
        scores = _get_reranker_scores(metadata)
    return Hits(documents, metadata, to_relevance(scores, kind), attrgetter("page_content"))


def _get_reranker_scores(metadata: Sequence[Mapping[str, Any]]) -> list[float | None]:
    if metadata and "relevance_score" not in metadata[0]:
        return [None] * len(metadata)
    scores = (record.get("relevance_score") for record in metadata)
    return [score if isinstance(score, int | float) else None for score in scores]


def annotate_hit(hit: RankedHit[Document], freshness: dict[str, Any]) -> Document:
    """Return a copy of the document with `freshness` in its metadata. A store may own the original."""
    item = hit.item
    if isinstance(item, Fact):
        item = Document(get_text(item), metadata={key: value for key, value in item.items() if key != "text"})
    metadata = {**item.metadata, METADATA_KEY: freshness, LABEL_KEY: freshness["label"]}
    return copy_model(item, {"metadata": metadata})
