"""The guarded run and the arguments of a call. LlamaIndex passes only the query to its components."""

from contextvars import ContextVar
from typing import Any, Self

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore, QueryType

from perishable.retrieval.options import RankingOptions
from perishable.retrieval.run import Run
from perishable.retrieval.stores import copy_with

current_run: ContextVar[Run | None] = ContextVar("perishable_run", default=None)


class AsOfRetriever(BaseRetriever):
    """A retriever whose `retrieve` and `aretrieve` also accept `as_of` and `k`."""

    options: RankingOptions
    _as_of: Any = None

    def retrieve(
        self, str_or_query_bundle: QueryType, as_of: Any = None, k: int | None = None
    ) -> list[NodeWithScore]:
        return BaseRetriever.retrieve(self._bind_arguments(as_of, k), str_or_query_bundle)

    async def aretrieve(
        self, str_or_query_bundle: QueryType, as_of: Any = None, k: int | None = None
    ) -> list[NodeWithScore]:
        return await BaseRetriever.aretrieve(self._bind_arguments(as_of, k), str_or_query_bundle)

    def _bind_arguments(self, as_of: Any, k: int | None) -> Self:
        attributes = {name: value for name, value in (("_as_of", as_of), ("k", k)) if value is not None}
        return copy_with(self, **attributes) if attributes else self
