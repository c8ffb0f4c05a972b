import asyncio
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import RetrieverTool

from perishable import StaleEvidenceError
from perishable.guard.trace import Trace
from perishable_llamaindex import FreshRetriever, guard
from support.llamaindex_apps import (
    ABSTENTION,
    MIRA,
    ON_CALL,
    CompletionLLM,
    ScriptedLLM,
    make_engine,
    make_freshness,
    make_tool_call,
)

RUN_COUNT = 200


class ItemRetriever(BaseRetriever):
    """Item n costs n euros, and the odd prices are stale."""

    def _retrieve(self, query_bundle):
        number = parse_item_number(query_bundle.query_str)
        time = "2020-01-01" if number % 2 else "2026-08-31"
        metadata = {"subject": f"item{number}", "predicate": "price", "value": number, "time": time}
        return [NodeWithScore(node=TextNode(text=f"item{number} costs {number} euros.", metadata=metadata))]


def parse_item_number(text):
    return int(re.search(r"item(\d+)", text)[1])


def answer_price(prompt):
    return f"It is {parse_item_number(prompt)} euros."


def make_item_retriever():
    return FreshRetriever(retriever=ItemRetriever(), freshness=make_freshness())


def assert_isolated(answers, verdicts):
    for number, answer in enumerate(answers):
        if number % 2:
            assert answer.startswith(ABSTENTION) and re.findall(r"item\d+", answer) == [f"item{number}"]
        else:
            assert answer == f"It is {number} euros."
    used_values = [
        [item.fact["value"] for step in verdict.steps for item in step.evidence] for verdict in verdicts
    ]
    assert sorted(used_values) == [[number] for number in range(len(answers))]


@pytest.mark.parametrize("streaming", [False, True])
def test_threads_do_not_share_evidence(streaming):
    barrier, verdicts = threading.Barrier(RUN_COUNT, timeout=60), []

    def answer_after_barrier(prompt):
        barrier.wait()
        return answer_price(prompt)

    engine = guard(
        make_engine(CompletionLLM(reply=answer_after_barrier), make_item_retriever(), streaming=streaming),
        on_verdict=verdicts.append,
    )
    with ThreadPoolExecutor(RUN_COUNT) as pool:
        answers = list(pool.map(lambda number: str(engine.query(f"item{number}?")), range(RUN_COUNT)))
    assert_isolated(answers, verdicts)


@pytest.mark.parametrize("streaming", [False, True])
async def test_tasks_do_not_share_evidence(streaming):
    verdicts = []
    engine = guard(
        make_engine(ScriptedLLM(answer_price), make_item_retriever(), streaming=streaming),
        on_verdict=verdicts.append,
    )
    responses = await asyncio.gather(*(engine.aquery(f"item{number}?") for number in range(RUN_COUNT)))
    if streaming:
        responses = await asyncio.gather(*(item.get_response() for item in responses))
    assert_isolated(list(map(str, responses)), verdicts)


async def test_agent_runs_do_not_share_evidence():
    def generate_reply(prompt):
        return answer_price(prompt) if "costs" in prompt else [make_tool_call("look", input=prompt)]

    verdicts, tools = [], [RetrieverTool.from_defaults(make_item_retriever(), name="look")]
    agent = guard(
        FunctionAgent(llm=ScriptedLLM(generate_reply), tools=tools, streaming=False),
        on_verdict=verdicts.append,
    )
    outputs = await asyncio.gather(*(agent.run(f"item{number}?") for number in range(40)))
    assert_isolated(list(map(str, outputs)), verdicts)


async def test_runs_with_the_same_failing_hit_share_one_fetch():
    fetches = []

    async def fetch_facts(requests):
        fetches.append(requests)
        await asyncio.sleep(0.05)
        return [MIRA]

    engine = guard(make_engine(ScriptedLLM()), reacquire=fetch_facts)
    responses = await asyncio.gather(*(engine.aquery(ON_CALL) for _ in range(20)))
    assert set(map(str, responses)) == {MIRA["text"]} and len(fetches) == 1


async def test_finished_failed_cancelled_and_abandoned_runs_leak_no_trace():
    def count_traces():
        gc.collect()
        return sum(type(item) is Trace for item in gc.get_objects())

    before = count_traces()
    raising = guard(make_engine(ScriptedLLM(answer_price), make_item_retriever()), on_stale="raise")
    failing = guard(make_engine(ScriptedLLM(lambda prompt: 1 / 0), make_item_retriever()))
    streaming = guard(make_engine(ScriptedLLM(answer_price), make_item_retriever(), streaming=True))
    for number in range(4):
        question = f"item{number}?"
        with suppress(StaleEvidenceError):
            raising.query(question)
        with pytest.raises(ZeroDivisionError):
            await failing.aquery(question)
        next(streaming.query(question).response_gen)
        cancelled = asyncio.ensure_future(raising.aquery(question))
        await asyncio.sleep(0)
        assert cancelled.cancel()
        await asyncio.wait([cancelled])
    del cancelled
    await asyncio.sleep(0)
    assert count_traces() <= before
