import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import tool

from perishable_langchain import FreshRetriever, format_docs, guard
from support.langchain_apps import (
    ABSTENTION,
    JON,
    MIRA,
    ON_CALL,
    PRICE,
    PROMPT,
    ScriptedModel,
    make_fact,
    make_freshness,
    make_retriever,
    make_store,
    make_text_chain,
)


async def fetch_mira(requests):
    return [MIRA]


@pytest.mark.parametrize("reacquire", [fetch_mira, lambda requests: [MIRA], lambda requests: MIRA])
def test_answer_is_regenerated_from_the_fetched_fact(invoke, stream, reacquire):
    assert invoke(guard(make_text_chain(), reacquire=reacquire), ON_CALL) == "Surely it is Mira."
    assert "".join(stream(guard(make_text_chain(), reacquire=reacquire), ON_CALL)) == "Surely it is Mira."


async def test_events_contain_only_the_second_answer():
    events = [item async for item in guard(make_text_chain(), reacquire=fetch_mira).astream_events(ON_CALL)]
    tokens = [item["data"]["chunk"].text for item in events if item["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "Surely it is Mira."


def test_confirmation_is_stored_and_prevents_further_fetches(invoke):
    calls = []
    chain = guard(
        make_text_chain(),
        reacquire=lambda requests: calls.append(requests) or JON | {"time": "2026-09-01"},
        cooldown=0,
    )
    assert [invoke(chain, item) for item in (PRICE, ON_CALL, ON_CALL)][1:] == ["Surely it is Jon."] * 2
    assert len(calls) == 1


def test_input_documents_are_refreshed(invoke):
    freshness = make_freshness()
    answer = RunnablePassthrough.assign(context=lambda x: format_docs(x["docs"])) | PROMPT | ScriptedModel()
    chain = guard(answer | StrOutputParser(), freshness=freshness, reacquire=fetch_mira)
    run_input = {"docs": make_retriever(freshness=freshness).invoke(ON_CALL), "question": ON_CALL}
    assert invoke(chain, run_input) == "Surely it is Mira."
    assert run_input["docs"][0].page_content == JON["text"]


def test_unkeyed_hit_is_replaced(invoke):
    old, new = ({"text": item["text"], "time": item["time"]} for item in (JON, MIRA))
    retriever = make_retriever(old, freshness=make_freshness(default_half_life=timedelta(7)))
    assert (
        invoke(guard(make_text_chain(retriever), reacquire=lambda requests: new), ON_CALL)
        == "Surely it is Mira."
    )


def raise_connection_error(requests):
    raise ConnectionError("https://rota.example/?key=secret")


async def sleep_past_timeout(requests):
    await asyncio.sleep(30)


@pytest.mark.parametrize(
    "reacquire",
    [
        raise_connection_error,
        sleep_past_timeout,
        lambda requests: time.sleep(1),
        lambda requests: None,
        lambda requests: "Mira",
        lambda requests: MIRA | {"time": "2025-01-01"},
        lambda requests: MIRA | {"subject": "sales"},
    ],
)
def test_unsuccessful_fetch_ends_in_an_abstention(invoke, reacquire):
    answer = invoke(guard(make_text_chain(), reacquire=reacquire, timeout=0.1), ON_CALL)
    assert answer.startswith(ABSTENTION) and "secret" not in answer


def test_retries_stop_at_max_retries(invoke):
    log, days = [], iter(range(10, 30))

    def fetch_stale_fact(requests):
        return JON | {"time": f"2025-01-{next(days)}"}

    chain = guard(
        make_text_chain(model=ScriptedModel(log=log)), reacquire=fetch_stale_fact, max_retries=2, cooldown=0
    )
    assert invoke(chain, ON_CALL).startswith(ABSTENTION) and len(log) == 3


def test_chain_that_ran_a_tool_is_not_retried(invoke):
    pages = []

    @tool
    def page(text: str) -> str:
        """Page somebody."""
        pages.append(text)
        return text

    verdicts = []
    invoke(guard(page | make_text_chain(), reacquire=fetch_mira, on_verdict=verdicts.append), ON_CALL)
    assert "cannot be repeated" in verdicts[0].details
    assert len(pages) == 1


async def test_threads_and_tasks_share_one_fetch():
    calls, release_event = [], threading.Event()

    def fetch_slowly(requests):
        calls.append(requests)
        release_event.wait(10)
        return MIRA

    chain = guard(make_text_chain(), reacquire=fetch_slowly)
    with ThreadPoolExecutor(5) as pool:
        runs = [asyncio.wrap_future(pool.submit(chain.invoke, ON_CALL)) for _ in range(5)]
        runs += [asyncio.create_task(chain.ainvoke(ON_CALL)) for _ in range(6)]
        await asyncio.sleep(0.2)
        runs.pop().cancel()
        release_event.set()
        assert await asyncio.gather(*runs) == ["Surely it is Mira."] * 10
    assert len(calls) == 1


def test_failed_fetch_is_cached_during_the_cooldown():
    calls = []
    chain = guard(make_text_chain(), reacquire=lambda requests: calls.append(1) or 1 / 0)
    assert all(chain.invoke(ON_CALL).startswith(ABSTENTION) for _ in range(3)) and len(calls) == 1


@pytest.mark.parametrize("stored", [[], [JON | {"tenant": "a"}, JON | {"tenant": "b"}]])
def test_scopes_do_not_share_a_fetch(stored):
    retriever = FreshRetriever(vectorstore=make_store(*stored), freshness=make_freshness(scope="tenant"))

    def search_facts(question):
        return retriever.invoke(question, filter=lambda item: item.metadata["tenant"] == tenant)

    def fetch_facts(requests):
        return make_fact("ops", "on call", f"Mira {tenant}", "2026-09-01", tenant=tenant)

    chain = guard(make_text_chain(RunnablePassthrough() | search_facts), reacquire=fetch_facts)
    for tenant in "ab":
        assert chain.invoke(ON_CALL) == f"Surely it is Mira {tenant}."
