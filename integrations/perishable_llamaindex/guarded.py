"""`guard`, and the query engine that it returns."""

from typing import Any, Unpack, overload

from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.prompts.mixin import PromptMixinType
from llama_index.core.schema import NodeWithScore, QueryBundle, QueryType

from perishable.errors import SetupError
from perishable.guard.policy import GuardOptions, Policy
from perishable.guard.session import Session
from perishable_llamaindex.agents import guard_agent
from perishable_llamaindex.attempts import EngineRun
from perishable_llamaindex.chat import GuardedChatEngine
from perishable_llamaindex.outputs import StreamType, make_placeholder


@overload
def guard(engine: BaseQueryEngine, /, **options: Unpack[GuardOptions]) -> GuardedQueryEngine: ...
@overload
def guard(engine: BaseChatEngine, /, **options: Unpack[GuardOptions]) -> GuardedChatEngine: ...
@overload
def guard[Agent: BaseWorkflowAgent](engine: Agent, /, **options: Unpack[GuardOptions]) -> Agent: ...
def guard(engine: Any, /, **options: Unpack[GuardOptions]) -> Any:
    """Return an engine or agent that checks each answer, and by default abstains from a failing one.

    Args:
        engine: A query engine, a chat engine, a `FunctionAgent` or a `ReActAgent`. It is not modified.
        options: See `perishable.guard.policy.Policy`.

    Returns:
        An object of the same kind. Its calls take `as_of`, and its responses have `metadata["verdict"]`.

    Raises:
        SetupError: If a rejected answer could not be kept out of the engine's memory. In shadow mode the
            error is counted, and `engine` is returned.
    """
    policy = Policy(**options)
    with policy.suppress_in_shadow():
        if isinstance(engine, BaseQueryEngine):
            return GuardedQueryEngine(engine, policy)
        if isinstance(engine, BaseChatEngine):
            return GuardedChatEngine(engine, policy)
        if isinstance(engine, BaseWorkflowAgent):
            return guard_agent(engine, policy)
        if isinstance(engine, AgentWorkflow):
            raise SetupError(
                "From outside an AgentWorkflow, the guard cannot keep a rejected answer out of its memory. "
                "Guard each of its agents: AgentWorkflow(agents=[guard(agent), ...])."
            )
        raise SetupError(
            f"guard takes a query engine, a chat engine or an agent, got a {type(engine).__name__}. "
            "For an index or a retriever: guard(RetrieverQueryEngine.from_args(FreshRetriever(...)))."
        )
    return engine


class GuardedQueryEngine(BaseQueryEngine):
    """The query engine that `guard` returns. Concurrent runs can share it."""

    def __init__(self, query_engine: BaseQueryEngine, policy: Policy) -> None:
        super().__init__(query_engine.callback_manager)
        self.query_engine, self.policy = query_engine, policy

    def query(self, str_or_query_bundle: QueryType, as_of: Any = None) -> RESPONSE_TYPE:
        """Return the checked response. `as_of` reaches every freshness retriever and postprocessor inside."""
        run = self._create_run(str_or_query_bundle, as_of, StreamingResponse)
        return run.execute(lambda: self.query_engine.query(str_or_query_bundle))

    async def aquery(self, str_or_query_bundle: QueryType, as_of: Any = None) -> RESPONSE_TYPE:
        run = self._create_run(str_or_query_bundle, as_of, AsyncStreamingResponse)
        return await run.aexecute(lambda: self.query_engine.aquery(str_or_query_bundle))

    def retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self.query_engine.retrieve(query_bundle)

    def get_prompts(self) -> dict[str, BasePromptTemplate]:
        return self.query_engine.get_prompts()

    def update_prompts(self, prompts_dict: dict[str, BasePromptTemplate]) -> None:
        self.query_engine.update_prompts(prompts_dict)

    def _get_prompt_modules(self) -> PromptMixinType:
        return {}

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return self.query(query_bundle)

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return await self.aquery(query_bundle)

    def _create_run(self, query: QueryType, as_of: Any, stream_type: StreamType) -> EngineRun:
        session = Session(self.policy, str(query), as_of)
        return EngineRun(session, make_placeholder(self.query_engine, stream_type))
