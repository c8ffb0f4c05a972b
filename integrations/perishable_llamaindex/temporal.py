"""Embeddings with time in their leading dimensions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llama_index.core import VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.schema import BaseNode, MetadataMode
from llama_index.core.vector_stores.types import VectorStoreQuery
from pydantic import Field, InstanceOf

from perishable.errors import SetupError
from perishable.facts.arrays import Floats
from perishable.freshness import Freshness
from perishable.temporal import Projection, TemporalEncoder


class TemporalEmbeddings(BaseEmbedding):
    """Wraps any embedding model, so that an index finds hits near the time that a question names.

    It sees a node's date only as a transformation: call it on the nodes, or list it in `transformations`.

    Args:
        options: Those of `TemporalEncoder`: `weight`, `waves`, `dimensions` and `projection`.
    """

    embeddings: BaseEmbedding = Field(exclude=True, repr=False)
    encoder: InstanceOf[TemporalEncoder] = Field(exclude=True)

    def __init__(self, embeddings: BaseEmbedding, freshness: Freshness, **options: Any) -> None:
        encoder, schema = TemporalEncoder(freshness, **options), freshness.schema
        # An ingestion pipeline's cache is keyed by `model_name`, so it includes every option of the vector.
        vector_options = encoder.weight, encoder.waves, encoder.dimensions
        cache_key = (*vector_options, schema.keys.get("time"), schema.time_parser)
        name = f"{embeddings.class_name()} {embeddings.model_name} {cache_key}"
        fields: dict[str, Any] = {"embeddings": embeddings, "encoder": encoder}
        super().__init__(model_name=name, **fields)

    @classmethod
    def class_name(cls) -> str:
        return "TemporalEmbeddings"

    def __call__(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        times = self.encoder.parse_times([node.metadata for node in nodes])
        embeddings = self.embeddings.get_text_embedding_batch(_get_texts(nodes), **kwargs)
        return self._set_embeddings(nodes, times, embeddings)

    async def acall(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        times = self.encoder.parse_times([node.metadata for node in nodes])
        embeddings = await self.embeddings.aget_text_embedding_batch(_get_texts(nodes), **kwargs)
        return self._set_embeddings(nodes, times, embeddings)

    def check(self, index: VectorStoreIndex) -> None:
        """Raise `SetupError` if the index was built with another embedding size."""
        self.encoder.check_index(
            lambda vector: index.vector_store.query(VectorStoreQuery(vector, similarity_top_k=1)),
            self.embeddings.get_query_embedding("size"),
        )

    def fit(
        self, nodes: Sequence[BaseNode], examples: Sequence[tuple[str, int]], seed: int = 0
    ) -> Projection:
        """Train, apply and return a projection from (question, index in `nodes`) `examples`."""
        from perishable.temporal.training import fit_projection

        embedders = self.embeddings.get_text_embedding_batch, self.embeddings.get_query_embedding
        projection = fit_projection(
            self.encoder, _get_texts(nodes), [node.metadata for node in nodes], examples, *embedders, seed
        )
        self.encoder = replace(self.encoder, projection=projection)
        return projection

    def _set_embeddings(
        self, nodes: Sequence[BaseNode], times: Floats, plain: list[list[float]]
    ) -> Sequence[BaseNode]:
        for node, vector in zip(nodes, self.encoder.encode_documents(times, plain).tolist(), strict=True):
            node.embedding = vector
        return nodes

    def _get_query_embedding(self, query: str) -> list[float]:
        return self.encoder.encode_question(query, self.embeddings.get_query_embedding(query))

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self.encoder.encode_question(query, await self.embeddings.aget_query_embedding(query))

    def _get_text_embedding(self, text: str) -> list[float]:
        raise SetupError(
            f"The date of {text!r:.80} is not known, since an index passes on only the text. Embed the nodes "
            "first, as in VectorStoreIndex(embeddings(nodes), embed_model=embeddings), or put the embeddings "
            "last in transformations=[...]."
        )


def _get_texts(nodes: Sequence[BaseNode]) -> list[str]:
    return [node.get_content(MetadataMode.EMBED) for node in nodes]
