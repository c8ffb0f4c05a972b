from datetime import timedelta

import pytest
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
    SimpleChatEngine,
)
from llama_index.core.memory import ChatMemoryBuffer, Memory

from perishable import SetupError, StaleEvidenceError
from perishable_llamaindex import guard
from support.llamaindex_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    FakeClock,
    ScriptedLLM,
    make_engine,
    make_fact,
    make_freshness,
    make_index,
    make_retriever,
)


@pytest.fixture(params=["chat", "achat", "stream_chat", "astream_chat"])
def send_message(request):
    async def send_message(engine, message, **options):
        response = getattr(engine, request.param)(message, **options)
        if request.param.startswith("a"):
            response = await response
        if request.param == "stream_chat":
            return "".join(response.response_gen), response
        if request.param == "astream_chat":
            return "".join([token async for token in response.async_response_gen()]), response
        return str(response), response

    return send_message


def make_chat_engine(model, retriever=None, kind=ContextChatEngine, memory=None):
    memory = memory or ChatMemoryBuffer.from_defaults()
    if kind is CondenseQuestionChatEngine:
        rewriter = ScriptedLLM(lambda prompt: ON_CALL)
        return kind.from_defaults(make_engine(model, retriever), llm=rewriter, memory=memory)
    return kind.from_defaults(retriever or make_retriever(), llm=model, memory=memory, skip_condense=True)


@pytest.mark.parametrize(
    "kind", [ContextChatEngine, CondensePlusContextChatEngine, CondenseQuestionChatEngine]
)
async def test_rejected_answer_reaches_neither_caller_nor_memory(send_message, kind):
    engine = make_chat_engine(ScriptedLLM("It is 12 euros.", "Page Jonas."), kind=kind)
    guarded = guard(engine)
    passed, response = await send_message(guarded, PRICE)
    assert passed == "It is 12 euros." and response.metadata["verdict"]["ok"]
    rejected, response = await send_message(guarded, ON_CALL)
    assert rejected.startswith(ABSTENTION) and not response.metadata["verdict"]["ok"]
    assert [item.content for item in engine.chat_history] == [PRICE, passed, ON_CALL, rejected]
    assert "Page Jonas" not in repr(response.sources)


async def test_raised_error_saves_no_message(send_message):
    guarded = guard(make_chat_engine(ScriptedLLM()), on_stale="raise")
    with pytest.raises(StaleEvidenceError):
        await send_message(guarded, ON_CALL)
    assert guarded.chat_history == []


async def test_reacquire_saves_one_exchange(send_message):
    guarded = guard(
        make_chat_engine(ScriptedLLM(), memory=Memory.from_defaults()), reacquire=lambda requests: [MIRA]
    )
    assert (await send_message(guarded, ON_CALL))[0] == MIRA["text"]
    assert [item.content for item in guarded.chat_history] == [ON_CALL, MIRA["text"]]


async def test_as_of_and_chat_history_are_forwarded(send_message):
    model, history = (
        ScriptedLLM(),
        [ChatMessage(content="Hello."), ChatMessage(role="assistant", content="Hi.")],
    )
    guarded = guard(make_chat_engine(model, make_retriever(k=1)))
    text, response = await send_message(guarded, PRICE, chat_history=history, as_of="2024-01-15")
    assert text == OLD_PRICE["text"] and response.metadata["verdict"]["ok"]
    assert [item.content for item in guarded.chat_history] == ["Hello.", "Hi.", PRICE, text]


@pytest.mark.parametrize(("days", "ok"), [(1, True), (90, False)])
async def test_previous_answer_ages_in_a_serialized_memory(send_message, days, ok):
    clock, memory = FakeClock(), ChatMemoryBuffer.from_defaults()
    box = make_fact("box", "price", "3 pounds", "2026-11-29", "A box sells for 3 pounds.")
    first = make_retriever([NEW_PRICE], make_freshness(clock))
    await send_message(guard(make_chat_engine(ScriptedLLM(), first, memory=memory)), PRICE)

    clock.now += timedelta(days=days)
    restored = ChatMemoryBuffer.from_defaults(
        [ChatMessage.model_validate_json(item.model_dump_json()) for item in memory.get_all()]
    )
    model = ScriptedLLM("A box is 3 pounds, and Vela is 12 euros.")
    second = make_retriever([box | {"time": clock.now.isoformat()}], make_freshness(clock))
    _, response = await send_message(guard(make_chat_engine(model, second, memory=restored)), "And a box?")
    assert response.metadata["verdict"]["ok"] is ok
    assert not any(item.additional_kwargs for item in model.calls[0])


def test_unread_stream_is_saved():
    guarded = guard(make_chat_engine(ScriptedLLM(), make_retriever(k=1)))
    guarded.stream_chat(PRICE).write_response_to_history_thread.join()
    assert [item.content for item in guarded.chat_history] == [PRICE, NEW_PRICE["text"]]


async def test_tokens_are_not_buffered_when_every_hit_passes():
    model = ScriptedLLM("It is 12 euros. " * 20)
    response = await guard(make_chat_engine(model, make_retriever([NEW_PRICE]))).astream_chat(PRICE)
    token_counts = [len(model.streamed) async for _ in response.async_response_gen()]
    assert token_counts[0] < 20 < token_counts[-1]


def test_unsupported_engines_raise_setup_error():
    with pytest.raises(SetupError, match="FreshRetriever"):
        guard(make_chat_engine(ScriptedLLM(), make_index([JON]).as_retriever())).chat(ON_CALL)
    with pytest.raises(SetupError, match="ContextChatEngine"):
        guard(SimpleChatEngine.from_defaults(llm=ScriptedLLM()))
    with pytest.raises(SetupError, match="CondenseQuestionChatEngine"):
        guard(guard(make_chat_engine(ScriptedLLM())))
    with pytest.raises(SetupError, match="RetrieverQueryEngine"):
        guard(make_retriever())
