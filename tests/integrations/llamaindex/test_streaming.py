import pytest
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.query_engine import CustomQueryEngine

from perishable import SetupError, Shadow, StaleEvidenceError
from perishable_llamaindex import guard
from support.llamaindex_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    ON_CALL,
    PRICE,
    CompletionLLM,
    ScriptedLLM,
    make_engine,
    make_retriever,
)


@pytest.fixture(params=[StreamingResponse, AsyncStreamingResponse])
def stream(request):
    """Gives the response, its tokens, and how many the model had made when each one arrived."""

    async def stream(engine, question, model=None):
        tokens, token_counts = [], []

        def record_token(token):
            tokens.append(token)
            token_counts.append(model and len(model.streamed))

        if request.param is StreamingResponse:
            response = engine.query(question)
            for token in response.response_gen:
                record_token(token)
        else:
            response = await engine.aquery(question)
            async for token in response.async_response_gen():
                record_token(token)
        assert type(response) is request.param
        return response, tokens, token_counts

    return stream


async def test_tokens_are_not_buffered_when_every_hit_passes(stream):
    model, verdicts = ScriptedLLM(), []
    guarded = guard(
        make_engine(model, make_retriever([NEW_PRICE]), streaming=True), on_verdict=verdicts.append
    )
    response, tokens, token_counts = await stream(guarded, PRICE, model)
    assert "".join(tokens) == NEW_PRICE["text"]
    assert token_counts[:5] == [1, 2, 3, 4, 5]
    assert response.metadata["verdict"]["ok"]
    assert [step.text for step in verdicts[0].steps] == [NEW_PRICE["text"]]


async def test_tokens_are_buffered_when_a_hit_is_stale(stream):
    model = ScriptedLLM()
    response, tokens, token_counts = await stream(guard(make_engine(model, streaming=True)), PRICE, model)
    assert tokens[:2] == ["Vela ", "does "] and "".join(tokens) == NEW_PRICE["text"]
    assert token_counts[0] == 5
    assert response.metadata["verdict"]["ok"]


@pytest.mark.parametrize("mode", ["compact", "refine", "tree_summarize"])
@pytest.mark.parametrize(
    "model", [ScriptedLLM("Page Jonas."), CompletionLLM(reply=lambda prompt: "Page Jonas.")]
)
async def test_failing_stream_contains_only_the_abstention(stream, mode, model):
    response, tokens, _ = await stream(guard(make_engine(model, streaming=True, response_mode=mode)), ON_CALL)
    assert tokens == [response.metadata["verdict"]["message"]]
    assert tokens[0].startswith(ABSTENTION)


def test_later_stale_retrieval_resumes_buffering():
    inner = make_engine(ScriptedLLM(), make_retriever([NEW_PRICE, JON], k=1), streaming=True)

    class TwoPartEngine(CustomQueryEngine):
        def custom_query(self, query_str):
            first = inner.query(PRICE)

            def generate_tokens():
                yield from first.response_gen
                yield from inner.query(ON_CALL).response_gen

            return StreamingResponse(generate_tokens())

    text = str(guard(TwoPartEngine()).query("Both?"))
    assert text.startswith(NEW_PRICE["text"] + ABSTENTION) and "Jonas" not in text


def test_buffered_stream_converts_to_text():
    assert str(guard(make_engine(ScriptedLLM(), streaming=True)).query(PRICE)) == NEW_PRICE["text"]


async def test_only_the_second_attempt_is_streamed(stream):
    guarded = guard(make_engine(ScriptedLLM(), streaming=True), reacquire=lambda requests: [MIRA])
    assert "".join((await stream(guarded, ON_CALL))[1]) == MIRA["text"]


async def test_shadow_mode_buffers_nothing(stream):
    model, shadow = ScriptedLLM(), Shadow()
    guarded = guard(make_engine(model, make_retriever(shadow=shadow), streaming=True), shadow=shadow)
    _, tokens, token_counts = await stream(guarded, ON_CALL, model)
    assert "".join(tokens) == JON["text"] and token_counts[0] == 1
    assert shadow.counts["would_abstain"] == 1


def test_errors_are_raised_before_the_first_token():
    with pytest.raises(StaleEvidenceError):
        guard(make_engine(ScriptedLLM(), streaming=True), on_stale="raise").query(ON_CALL)
    with pytest.raises(SetupError):
        guard(make_engine(ScriptedLLM(), make_retriever().retriever, streaming=True)).query(PRICE)


@pytest.mark.parametrize(("stop_early", "calls"), [(False, 2), (True, 1)])
async def test_stop_early_skips_model_calls_after_a_failing_step(stream, stop_early, calls):
    model = ScriptedLLM()
    guarded = guard(make_engine(model, streaming=True, response_mode="refine"), stop_early=stop_early)
    assert (await stream(guarded, ON_CALL))[1][0].startswith(ABSTENTION)
    assert len(model.calls) == calls


def test_stop_early_does_not_affect_unguarded_runs():
    model = ScriptedLLM()
    engine = make_engine(model, response_mode="refine")
    assert guard(engine, stop_early=True).query(ON_CALL).response.startswith(ABSTENTION)
    assert len(model.calls) == 1
    engine.query(ON_CALL)
    assert len(model.calls) == 3


def test_early_stop_is_followed_by_reacquire():
    engine = make_engine(ScriptedLLM("It is Jonas.", "It is Mira."), response_mode="refine")
    assert (
        str(guard(engine, stop_early=True, reacquire=lambda requests: MIRA).query(ON_CALL)) == "It is Mira."
    )
