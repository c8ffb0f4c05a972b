"""Contract tests for the private LlamaIndex names that the guard uses."""

import inspect

import pytest
from llama_index.core.agent.workflow import BaseWorkflowAgent, FunctionAgent
from llama_index.core.chat_engine import CondensePlusContextChatEngine, ContextChatEngine
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.workflow import Context
from pydantic import BaseModel

from perishable_llamaindex.agents import _GuardMixin
from perishable_llamaindex.internals import guard as internals
from support.llamaindex_apps import ListMemory, ScriptedLLM, make_engine, make_retriever


class Reply(BaseModel):
    answer: str


def test_response_kind_and_postprocessors_are_read_from_an_engine():
    llm, postprocessors = ScriptedLLM(), [SimilarityPostprocessor()]
    engines = [
        make_engine(llm, node_postprocessors=postprocessors),
        make_engine(llm, streaming=True),
        make_engine(llm, output_cls=Reply),
        make_engine(llm.as_structured_llm(Reply)),
    ]
    assert list(map(internals.get_response_kind, engines)) == ["text", "stream", "structured", "structured"]
    assert internals.get_postprocessors(engines[0]) == postprocessors


@pytest.mark.parametrize("engine_type", [ContextChatEngine, CondensePlusContextChatEngine])
def test_chat_engine_writes_only_to_the_replaced_memory(engine_type):
    original, replacement = ListMemory(), ListMemory()
    engine = engine_type.from_defaults(make_retriever(), llm=ScriptedLLM("Hello."), memory=original)
    internals.replace_memory(engine, replacement).chat("Hi.")
    assert internals.get_memory(engine) is original
    assert (len(original.messages), len(replacement.messages)) == (0, 2)


@pytest.mark.parametrize("name", ["_init_context", "_call_tool"])
def test_overridden_agent_hook_has_the_same_parameters(name):
    original, override = (inspect.signature(getattr(base, name)) for base in (BaseWorkflowAgent, _GuardMixin))
    assert list(original.parameters) == list(override.parameters)


async def test_user_message_is_in_the_context():
    agent = FunctionAgent(llm=ScriptedLLM("Hello."))
    await agent.run("Hi.", ctx=(context := Context(agent)))
    assert await internals.get_user_message(context) == "Hi."
