import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain_core.runnables import RunnableLambda

from perishable import StaleEvidenceError
from perishable.guard.trace import Trace
from perishable_langchain import FreshRetriever, ValidityCallback, format_docs, guard
from support.langchain_apps import (
    ABSTENTION,
    ON_CALL,
    PRICE,
    ScriptedModel,
    make_document,
    make_fact,
    make_freshness,
    make_text_chain,
)

RUN_COUNT = 200


def make_shared_guard(wait_at_barrier, verdicts):
    """Each run retrieves its own fact, and waits for the others before it answers. Odd ones are stale."""

    def search_item(number):
        time = "2020-01-01" if int(number) % 2 else "2026-08-30"
        return [make_document(make_fact(f"item{number}", "price", f"{number} euros", time))]

    retriever = FreshRetriever(retriever=RunnableLambda(search_item), freshness=make_freshness(), focus=False)
    chain = retriever | format_docs | wait_at_barrier | ScriptedModel(reply=lambda messages: "See [1].")
    return guard(chain, on_verdict=verdicts.append)


def assert_isolated(answers, verdicts):
    assert [item.text.startswith(ABSTENTION) for item in answers] == [False, True] * (RUN_COUNT // 2)
    assert all(f"item{number} " in answers[number].text for number in range(1, RUN_COUNT, 2))
    used_subjects = [
        [item.fact["subject"] for step in verdict.steps for item in step.evidence] for verdict in verdicts
    ]
    assert sorted(used_subjects) == sorted([f"item{number}"] for number in range(RUN_COUNT))


def test_threads_do_not_share_evidence():
    barrier, verdicts = threading.Barrier(RUN_COUNT, timeout=60), []
    chain = make_shared_guard(lambda context: (barrier.wait(), context)[1], verdicts)
    with ThreadPoolExecutor(RUN_COUNT) as pool:
        assert_isolated(list(pool.map(chain.invoke, map(str, range(RUN_COUNT)))), verdicts)


async def test_tasks_do_not_share_evidence():
    barrier, verdicts = asyncio.Barrier(RUN_COUNT), []

    async def wait_at_barrier(context):
        await barrier.wait()
        return context

    assert_isolated(
        await make_shared_guard(wait_at_barrier, verdicts).abatch(list(map(str, range(RUN_COUNT)))), verdicts
    )


@pytest.mark.parametrize("guarded", [True, False])
async def test_finished_failed_cancelled_and_abandoned_runs_leak_no_trace(guarded):
    started = asyncio.Event()

    async def fail_or_block(answer, config):
        if config["metadata"]["kind"] == "fails":
            raise ConnectionError
        if config["metadata"]["kind"] == "is cancelled":
            started.set()
            await asyncio.sleep(10)
        return answer

    def count_traces():
        gc.collect()
        return sum(type(item) is Trace for item in gc.get_objects())

    wrap, callback, before = guard if guarded else lambda chain: chain, ValidityCallback(), count_traces()
    chain, streaming = wrap(make_text_chain() | fail_or_block), wrap(make_text_chain())
    for question in (PRICE, ON_CALL) * 3:
        for kind in ("passes", "fails", "is cancelled"):
            config = {"metadata": {"kind": kind}, "callbacks": [callback]}
            task = asyncio.create_task(chain.ainvoke(question, config))
            if kind == "is cancelled":
                await started.wait()
                started.clear()
                task.cancel()
            with suppress(ConnectionError, StaleEvidenceError, asyncio.CancelledError):
                await task
        next(streaming.stream(question, {"callbacks": [callback]}))
    del task
    await asyncio.sleep(0)
    assert count_traces() - before <= 1  # the callback keeps the last, for its verdict
