"""Callback handlers that write LangChain's events into a trace."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from perishable.evidence.assessor import Assessor
from perishable.evidence.record import Evidence
from perishable.guard.contexts import Context
from perishable.guard.trace import Trace
from perishable.guard.verdict import Verdict
from perishable.retrieval.run import Run
from perishable_langchain.context import RunHandler
from perishable_langchain.turns import record_tool_result


@dataclass(eq=False)
class RunNode:
    """One LangChain run within a trace. `contexts` are those that it and its descendants retrieved."""

    trace: Trace
    parent: RunNode | None = None
    in_retriever: bool = False
    prompt: str = ""
    contexts: list[Context] = field(default_factory=list)
    guard_verdict: Verdict | None = None

    @property
    def root(self) -> RunNode:
        return self.parent.root if self.parent else self

    def add_context(self, context: Context | None) -> None:
        """Add `context` to this node and its ancestors."""
        node: RunNode | None = self
        while node and context:
            node.contexts.append(context)
            node = node.parent


class _DirectSearch:
    """The `Run` of a search outside any retriever, such as a compressor's, whose hits no event reports."""

    def __init__(self, node: RunNode) -> None:
        self._node, self.as_of, self.refreshed = node, node.trace.as_of, node.trace.refreshed
        self.live_evidence = node.trace.live_evidence

    def record_search(
        self,
        freshness: Assessor,
        evidence: Sequence[Evidence],
        withheld: Sequence[Evidence] = (),
        annotations: Sequence[object] = (),
    ) -> None:
        self._node.trace.record_search(freshness, evidence, withheld, annotations)
        self._node.add_context(self._node.trace.record_reranked(evidence))


class Recorder(RunHandler):
    """Records the outermost retrievals, the tools' results, and the models that run outside retrievers.

    Runs whose parent is unknown belong to `trace`, unless a subclass overrides `_create_root`.
    """

    run_inline = True

    def __init__(self, trace: Trace | None = None) -> None:
        self._root = None if trace is None else RunNode(trace)
        self._nodes: dict[UUID, RunNode] = {}

    def merge_guarded_run(self, run_id: UUID | None, trace: Trace, verdict: Verdict) -> None:
        """Take over the record of the guard that ran as `run_id`, which hides its events from recorders."""
        if (node := self._get_node(run_id)) and not node.in_retriever:
            node.trace.merge(trace)

    def get_run(self, run_id: UUID | None) -> Run | None:
        if (node := self._get_node(run_id)) is None:
            return None
        return node.trace if node.in_retriever else _DirectSearch(node)

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        self._start_node(inputs, event)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **event: Any) -> None:
        self._end_node(run_id, outputs)

    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> None:
        node = self._start_node(query, event)
        node.in_retriever = True
        if isinstance(query, str):
            node.trace.question = node.trace.question or query

    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **event: Any) -> None:
        if (node := self._get_node(run_id)) and node.parent and not node.parent.in_retriever:
            hits = [(document.page_content, document.metadata) for document in documents]
            node.add_context(node.trace.record_hits(hits, [document.id for document in documents]))
        self._end_node(run_id)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **event: Any) -> None:
        self.on_llm_start(serialized, ["\n".join(message.text for message in messages[0])], **event)

    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> None:
        node = self._start_node(None, event)
        node.prompt = prompts[0]
        if not node.in_retriever:
            self._before_model()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **event: Any) -> None:
        if (node := self._get_node(run_id)) and not node.in_retriever:
            for generations in response.generations:
                for generation in generations:
                    node.trace.record_output(getattr(generation, "message", generation.text), node.prompt)
        self._end_node(run_id)

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        self._start_node(input_str, event)
        self._before_tool((serialized or {}).get("name", "tool"), event.get("inputs") or input_str)

    def on_tool_end(self, output: Any, *, run_id: UUID, **event: Any) -> None:
        if (node := self._get_node(run_id)) and not node.in_retriever and not node.contexts:
            node.add_context(record_tool_result(node.trace, output))
        self._end_node(run_id)

    def _on_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        if node := self._nodes.get(run_id):
            node.trace.exclude_contexts(node.contexts)  # or a fallback's answer could pass on their account
        self._end_node(run_id)

    on_chain_error = on_retriever_error = on_llm_error = on_tool_error = _on_error

    def _before_model(self) -> None:
        """Hook that runs before each model outside a retriever."""

    def _before_tool(self, name: str, arguments: object) -> None:
        """Hook that runs before each tool."""

    def _create_root(self, run_input: object, metadata: dict[str, Any]) -> RunNode:
        raise NotImplementedError

    def _get_node(self, run_id: UUID | None) -> RunNode | None:
        return self._nodes.get(run_id, self._root) if run_id else self._root

    def _start_node(self, run_input: object, event: dict[str, Any]) -> RunNode:
        parent = self._get_node(event.get("parent_run_id"))
        parent = parent or self._create_root(run_input, event.get("metadata") or {})
        node = self._nodes[event["run_id"]] = RunNode(parent.trace, parent, parent.in_retriever)
        return node

    def _end_node(self, run_id: UUID, output: object = None) -> None:
        self._nodes.pop(run_id, None)
