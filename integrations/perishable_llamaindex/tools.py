"""LlamaIndex tools with which an agent searches, checks and records facts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llama_index.core import VectorStoreIndex
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.response.schema import Response
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool, ToolMetadata

from perishable.freshness import Freshness
from perishable.retrieval.coroutines import Calls, arun_calls, call_io, run_calls
from perishable.tools import Toolkit, ToolSpec, format_hits, list_tool_specs
from perishable_llamaindex.context import AsOfRetriever, current_run
from perishable_llamaindex.retriever import FreshRetriever


def freshness_tools(
    freshness: Freshness,
    retriever: BaseRetriever | VectorStoreIndex | None = None,
    *,
    allow_observe: bool = False,
    scope: Mapping[str, Any] | None = None,
) -> list[FunctionTool]:
    """Return `search_facts` (if there is a retriever), `check_fact`, `list_stale_facts` and `record_fact`.

    Args:
        retriever: The retriever or index to search. If it has a filter, every tool is limited to the facts
            that it returns.
        allow_observe: Whether to include `record_fact`. A recorded value counts as confirmed now.
        scope: The values of the scope keys of `freshness`.
    """
    source: Any = retriever
    if retriever is not None and not isinstance(retriever, AsOfRetriever):
        source = FreshRetriever(retriever, freshness=freshness)

    def create_toolkit(as_of: Any) -> Toolkit:
        def retrieve_hits(query: str, k: int | None) -> Calls[list[NodeWithScore]]:
            return call_io(source.retrieve, source.aretrieve, query, as_of, k)

        return Toolkit(freshness, scope, as_of, source, retrieve_hits, _to_node)

    def create_tool(spec: ToolSpec) -> FunctionTool:
        @contextmanager
        def start_tool(*args: Any, **kwargs: Any) -> Iterator[Calls[Any]]:
            run = current_run.get()
            with current_run.set(run if spec.is_traced(freshness) else None):
                yield spec.method(create_toolkit(run and run.as_of), *args, **kwargs)

        def run_tool(*args: Any, **kwargs: Any) -> str | Response:
            with start_tool(*args, **kwargs) as calls:
                return _to_output(run_calls(calls))

        async def arun_tool(*args: Any, **kwargs: Any) -> str | Response:
            with start_tool(*args, **kwargs) as calls:
                return _to_output(await arun_calls(calls))

        tool = FunctionTool(run_tool, ToolMetadata(spec.description, spec.name, spec.arguments), arun_tool)
        vars(tool)["freshness"] = freshness  # `guard` reads it if it is given none
        return tool

    create_toolkit(None)  # raises for a missing scope now, not during a turn
    return list(map(create_tool, list_tool_specs(source is not None, allow_observe)))


def _to_node(text: str, metadata: dict[str, Any]) -> NodeWithScore:
    return NodeWithScore(node=TextNode(text=text, metadata=metadata))


def _to_output(result: str | list[NodeWithScore]) -> str | Response:
    if isinstance(result, str):
        return result
    return Response(format_hits([(node.get_content(), node.metadata) for node in result]), result)
