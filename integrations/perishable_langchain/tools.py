"""LangChain tools with which an agent searches, checks and records facts."""

from collections.abc import Mapping
from typing import Any

from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.vectorstores import VectorStore

from perishable.freshness import Freshness
from perishable.guard.hits import parse_evidence
from perishable.retrieval.coroutines import Calls, arun_calls, call_io, run_calls
from perishable.retrieval.options import RankingOptions
from perishable.tools import Toolkit, ToolSpec, format_hits, list_tool_specs
from perishable_langchain.context import get_run
from perishable_langchain.retriever import FreshRetriever


def freshness_tools(
    freshness: Freshness,
    retriever: Runnable[str, list[Document]] | VectorStore | None = None,
    *,
    allow_observe: bool = False,
    scope: Mapping[str, Any] | None = None,
) -> list[BaseTool]:
    """Return `search_facts` (if there is a retriever), `check_fact`, `list_stale_facts` and `record_fact`.

    Args:
        retriever: The retriever or store to search. If it has a filter, every tool is limited to the facts
            that it returns.
        allow_observe: Whether to include `record_fact`. A recorded value counts as confirmed now.
        scope: The values of the scope keys of `freshness`. Defaults to those in `config["configurable"]`.
    """
    source: Any = retriever
    if retriever is not None and not isinstance(retriever, RankingOptions):
        source = FreshRetriever(retriever, freshness=freshness)

    def create_tool(spec: ToolSpec) -> BaseTool:
        is_traced = spec.is_traced(freshness)
        config = None if is_traced else RunnableConfig(callbacks=[])

        def retrieve_hits(query: str, k: int | None) -> Calls[list[Document]]:
            return call_io(source.invoke, source.ainvoke, query, config, k=k)

        def generate_calls(*args: Any, **kwargs: Any) -> Calls[Any]:
            caller = ensure_config()
            values, as_of = {**caller["configurable"], **(scope or {})}, caller["metadata"].get("as_of")
            toolkit = Toolkit(freshness, values, as_of, source, retrieve_hits, _to_document)
            result = yield from spec.method(toolkit, *args, **kwargs)
            if isinstance(result, str):
                return result
            hits = [(document.page_content, document.metadata) for document in result]
            if not is_traced and (run := get_run(None)):
                evidence = [item for hit in hits if (item := parse_evidence(*hit))]
                if len(evidence) == len(hits):
                    run.record_search(freshness, evidence)
            return format_hits(hits), result

        return StructuredTool(
            name=spec.name,
            description=spec.description,
            args_schema=spec.arguments,
            func=lambda *args, **kwargs: run_calls(generate_calls(*args, **kwargs)),
            coroutine=lambda *args, **kwargs: arun_calls(generate_calls(*args, **kwargs)),
            response_format="content_and_artifact" if spec.returns_hits else "content",
        )

    return list(map(create_tool, list_tool_specs(source is not None, allow_observe)))


def _to_document(text: str, metadata: dict[str, Any]) -> Document:
    return Document(text, metadata=metadata)
