"""Counts allocated memory blocks over many guarded runs, to detect a leak.

Usage: python tests/benchmarks/guard_memory.py [--runs N]

In equal parts, the runs pass, abstain, raise an error, are abandoned in mid-stream, and are cancelled.
"""

import argparse
import asyncio
import gc
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from llama_index.core.query_engine import RetrieverQueryEngine

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.answers import Scenario
from support.llamaindex_apps import ScriptedLLM

OUTCOME_COUNT = 5
QUESTION = "What do the products cost?"


async def run_each_outcome(scenario, run, start_stream):
    await run(QUESTION)
    await run(QUESTION, as_of="2100-01-01")
    start_stream(QUESTION)
    task = asyncio.ensure_future(run(QUESTION))
    await asyncio.sleep(0)
    assert task.cancel()
    await asyncio.wait([task])
    answer, scenario.answer = scenario.answer, None
    with suppress(ConnectionError):
        await run(QUESTION)
    scenario.answer = answer


class FailingScenario(Scenario):
    def get_answer(self, prompt):
        if self.answer is None:
            raise ConnectionError
        return self.answer


async def report_memory(run_count):
    scenario = FailingScenario(step_count=2)
    scenario.create_question()  # once, so that bounded caches of parsed text do not look like a leak
    chain, llm = lc.guard(scenario.build_chain()), ScriptedLLM(scenario.get_answer)
    retriever = scenario.build_llamaindex_retriever()
    engine, streaming_engine = (
        li.guard(RetrieverQueryEngine.from_args(retriever, llm, streaming=streaming))
        for streaming in (False, True)
    )
    for name, run, start_stream in [
        ("LangChain", chain.ainvoke, lambda question: next(chain.stream(question))),
        ("LlamaIndex", engine.aquery, lambda question: next(streaming_engine.query(question).response_gen)),
    ]:
        for quarter in range(1, 5):
            for _ in range(run_count // OUTCOME_COUNT // 4):
                await run_each_outcome(scenario, run, start_stream)
            llm.calls.clear()
            llm.streamed.clear()
            gc.collect()
            print(f"{name}, {quarter * run_count // 4:,} runs: {sys.getallocatedblocks():,} blocks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    asyncio.run(report_memory(parser.parse_args().runs))
