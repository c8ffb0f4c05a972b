"""Conversion between nodes and hits."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from llama_index.core.schema import BaseNode, NodeWithScore, TextNode

from perishable.evidence.record import LABEL_KEY, METADATA_KEY, get_text
from perishable.facts.table import Fact
from perishable.retrieval.hits import Hits, ScoreKind, to_relevance
from perishable.retrieval.options import copy_model
from perishable.retrieval.ranking import RankedHit

_TEMPLATE = NodeWithScore(node=TextNode())


def to_hits(nodes: Sequence[NodeWithScore], kind: ScoreKind = "auto") -> Hits[NodeWithScore]:
    # One pass for each attribute lets the processor overlap the cache misses of a long list.
    metadata = list(map(attrgetter("metadata"), list(map(attrgetter("node"), nodes))))
    return Hits(nodes, metadata, to_relevance(list(map(attrgetter("score"), nodes)), kind), _get_node_text)


def _get_node_text(hit: NodeWithScore) -> str:
    return hit.node.get_content()


def annotate_hit(hit: RankedHit[NodeWithScore], freshness: dict[str, Any]) -> NodeWithScore:
    """Return a copy of the node with `freshness` in its metadata. Only the label reaches the prompt."""
    node = _to_node(hit.item) if isinstance(hit.item, Fact) else hit.item.node
    update = {
        "metadata": {**node.metadata, METADATA_KEY: freshness, LABEL_KEY: freshness["label"]},
        "excluded_llm_metadata_keys": [*node.excluded_llm_metadata_keys, METADATA_KEY],
        "excluded_embed_metadata_keys": [*node.excluded_embed_metadata_keys, METADATA_KEY, LABEL_KEY],
    }
    return copy_model(_TEMPLATE, {"node": copy_model(node, update), "score": hit.score})


def _to_node(fact: Fact) -> BaseNode:
    metadata = {key: value for key, value in fact.items() if key != "text"}
    return TextNode(text=get_text(fact), metadata=metadata, excluded_llm_metadata_keys=list(metadata))
