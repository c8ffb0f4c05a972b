"""A guarded answer read to its end, a word at a time. A step has ten words."""

from functools import partial

from llama_index.core.query_engine import RetrieverQueryEngine

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.answers import Scenario
from benchmarks.speed.timing import Case, make_blocking
from support.llamaindex_apps import ScriptedLLM

SIZES, UNIT = (10, 200), "steps"


def read_chain_stream(chain, question):
    return list(chain.stream(question))


async def aread_chain_stream(chain, question):
    return [chunk async for chunk in chain.astream(question)]


def read_engine_stream(engine, question):
    return list(engine.query(question).response_gen)


async def aread_engine_stream(engine, question):
    return [chunk async for chunk in (await engine.aquery(question)).async_response_gen()]


def generate_cases(size):
    scenario = Scenario(size)
    engine = RetrieverQueryEngine.from_args(
        scenario.build_llamaindex_retriever(), ScriptedLLM(scenario.get_answer), streaming=True
    )
    for name, guard, unguarded, read, aread in [
        ("LangChain", lc.guard, scenario.build_chain(), read_chain_stream, aread_chain_stream),
        ("LlamaIndex", li.guard, engine, read_engine_stream, aread_engine_stream),
    ]:
        guarded = guard(unguarded, on_verdict=scenario.record_verdict)
        guarded_call, unguarded_call = (
            make_blocking(partial(aread, target)) for target in (guarded, unguarded)
        )
        yield from scenario.verify_cases(
            Case(
                name, scenario.create_question, partial(read, guarded), {"no guard": partial(read, unguarded)}
            ),
            Case(f"{name}, async", scenario.create_question, guarded_call, {"no guard": unguarded_call}),
        )
