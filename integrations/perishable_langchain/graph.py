"""A retriever that answers multi-hop questions from a graph of dated events."""

import asyncio
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from pydantic import Field

from perishable.graph import EventGraph
from perishable.graph.retrieval import DEFAULT_HOP_COUNT, PathOptions
from perishable_langchain.context import get_as_of, get_run
from perishable_langchain.hits import annotate_hit


class GraphRetriever(BaseRetriever, PathOptions):
    """Returns the hops of the paths that start at the entities in a question.

    Each document has the lowest validity on its path, which is in `metadata["freshness"]["path"]`.
    `invoke` takes `as_of` and `k`. The other options are those of `PathOptions`.
    """

    graph: EventGraph = Field(exclude=True)
    k: int = Field(DEFAULT_HOP_COUNT, ge=1)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return self._retrieve_hops(query, run_manager, **kwargs)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return await asyncio.to_thread(self._retrieve_hops, query, run_manager, **kwargs)

    def _retrieve_hops(
        self, query: str, run_manager: Any, *, k: int | None = None, as_of: Any = None, verbose: bool = False
    ) -> list[Document]:
        k, as_of = self.k if k is None else k, as_of or get_as_of(run_manager)
        hops = self.find_hops(self.graph, query, k=k, run=get_run(run_manager), as_of=as_of)
        return [annotate_hit(*hop) for hop in hops]
