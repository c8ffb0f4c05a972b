import json

import pytest
from llama_index.core import PromptTemplate, get_response_synthesizer
from llama_index.core.base.llms.types import ThinkingBlock
from llama_index.core.base.response.schema import PydanticResponse, Response
from llama_index.core.indices.query.query_transform import HyDEQueryTransform
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.postprocessor import LLMRerank
from llama_index.core.query_engine import (
    CitationQueryEngine,
    CustomQueryEngine,
    SubQuestionQueryEngine,
    TransformQueryEngine,
)
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.tools import QueryEngineTool
from pydantic import BaseModel

from perishable import PerishableWarning, SetupError, Shadow, StaleEvidenceError
from perishable_llamaindex import FreshnessPostprocessor, ValidityHandler, VerdictEvent, guard
from support.llamaindex_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    CompletionLLM,
    ScriptedLLM,
    answer_top_hit,
    make_engine,
    make_freshness,
    make_index,
    make_retriever,
    make_tool_call,
)


@pytest.fixture(params=["sync", "async"])
def run_query(request):
    async def run_query(engine, question, **options):
        if request.param == "sync":
            return engine.query(question, **options)
        return await engine.aquery(question, **options)

    return run_query


@pytest.mark.parametrize("mode", ["compact", "refine", "tree_summarize", "simple_summarize"])
async def test_current_answer_passes_and_stale_answer_is_rejected(run_query, mode):
    passed = await run_query(guard(make_engine(ScriptedLLM("It is 12 euros."), response_mode=mode)), PRICE)
    assert str(passed) == "It is 12 euros."
    assert passed.metadata["verdict"]["ok"]
    assert len(passed.source_nodes) == 2  # the stale hit was shown, but not used

    rejected = await run_query(guard(make_engine(ScriptedLLM("Page Jonas."), response_mode=mode)), ON_CALL)
    assert type(rejected) is Response
    assert str(rejected).startswith(ABSTENTION) and "2024-09-01" in str(rejected)
    assert rejected.metadata["verdict"]["reacquire"][0]["predicate"] == "on_call"
    assert "Page Jonas" not in repr(rejected)


async def test_as_of_reaches_the_retriever_and_the_postprocessor(run_query):
    base_retriever = make_index().as_retriever(similarity_top_k=3)
    postprocessors = [FreshnessPostprocessor(freshness=make_freshness())]
    for engine in (
        make_engine(ScriptedLLM()),
        make_engine(ScriptedLLM(), base_retriever, node_postprocessors=postprocessors),
    ):
        assert str(await run_query(guard(engine), PRICE, as_of="2024-01-15")) == OLD_PRICE["text"]
        assert str(await run_query(guard(engine), PRICE)) == NEW_PRICE["text"]


async def test_unassessed_retriever_raises_setup_error(run_query):
    with pytest.raises(SetupError, match="FreshRetriever"):
        await run_query(guard(make_engine(ScriptedLLM(), make_index().as_retriever())), PRICE)


async def test_empty_retrieval_fails(run_query):
    response = await run_query(guard(make_engine(ScriptedLLM())), PRICE, as_of="2001-01-01")
    assert "Nothing was found" in str(response)


def test_on_stale_raises_warns_or_calls_a_function():
    engine = make_engine(ScriptedLLM())
    with pytest.raises(StaleEvidenceError) as raised:
        guard(engine, on_stale="raise").query(ON_CALL)
    assert raised.value.verdict.reacquire[0].subject == "pager"
    with pytest.warns(PerishableWarning, match="pager"):
        assert str(guard(engine, on_stale="warn").query(ON_CALL)) == JON["text"]
    replaced = guard(engine, on_stale=lambda verdict: "Ask the desk.").query(ON_CALL)
    assert replaced.response == "Ask the desk." and not replaced.metadata["verdict"]["ok"]


class Reply(BaseModel):
    """An answer."""

    answer: str


@pytest.mark.parametrize("mode", ["compact", "tree_summarize"])
async def test_pydantic_response_passes_or_raises(run_query, mode):
    def make_guarded_engine(answer):
        return guard(
            make_engine(
                ScriptedLLM(make_tool_call("Reply", answer=answer)), output_cls=Reply, response_mode=mode
            )
        )

    passed = await run_query(make_guarded_engine("12 euros"), PRICE)
    assert isinstance(passed, PydanticResponse) and passed.answer == "12 euros"
    with pytest.raises(StaleEvidenceError):
        await run_query(make_guarded_engine("Jonas"), PRICE)


async def test_structured_llm_passes_or_raises(run_query):
    def make_guarded_engine(answer):
        return guard(
            make_engine(ScriptedLLM(make_tool_call("Reply", answer=answer)).as_structured_llm(Reply))
        )

    assert (await run_query(make_guarded_engine("12 euros"), PRICE)).response == Reply(answer="12 euros")
    with pytest.raises(StaleEvidenceError):
        await run_query(make_guarded_engine("Jonas"), PRICE)


async def test_thinking_block_is_a_step(run_query):
    model = ScriptedLLM([ThinkingBlock(content="Jonas is on call, so he set it."), "It is 12 euros."])
    assert str(await run_query(guard(make_engine(model)), PRICE)).startswith(ABSTENTION)


async def test_output_reported_twice_is_one_step(run_query):
    verdicts = []
    await run_query(guard(make_engine(CompletionLLM(is_chat_model=True)), on_verdict=verdicts.append), PRICE)
    assert [step.text for step in verdicts[0].steps] == [NEW_PRICE["text"]]


@pytest.mark.parametrize(("answer", "ok"), [("See [1].", True), ("See [2].", False)])
async def test_citation_numbers_are_attributed(run_query, answer, ok):
    engine = CitationQueryEngine(make_retriever(), llm=ScriptedLLM(answer))
    assert (await run_query(guard(engine), PRICE)).metadata["verdict"]["ok"] is ok


async def test_citation_chunks_keep_their_assessment_time(run_query):
    long = OLD_PRICE | {"text": OLD_PRICE["text"] + " It ships in a small brown box." * 30}
    retriever = make_retriever([long, NEW_PRICE], as_of="2024-01-15")
    engine = CitationQueryEngine(retriever, llm=ScriptedLLM("10 euros [1]."), citation_chunk_size=64)
    assert str(await run_query(guard(engine), PRICE)) == "10 euros [1]."


@pytest.mark.parametrize("is_freshness_first", [True, False])
async def test_llm_reranker_adds_no_step_and_sets_citation_numbers(run_query, is_freshness_first):
    def rank_stale_first(prompt):
        number = 2 if prompt.index("Vela does") < prompt.index("Jonas is") else 1
        return f"Doc: {number}, Relevance: 9\nDoc: {3 - number}, Relevance: 1\nJonas is on call."

    both = [FreshnessPostprocessor(freshness=make_freshness()), LLMRerank(llm=ScriptedLLM(rank_stale_first))]
    base_retriever = make_index([NEW_PRICE, JON]).as_retriever()

    async def is_passing(answer):
        engine = make_engine(
            ScriptedLLM(answer),
            base_retriever,
            node_postprocessors=both if is_freshness_first else both[::-1],
        )
        return (await run_query(guard(engine), PRICE)).metadata["verdict"]["ok"]

    assert [await is_passing(item) for item in ("It is 12 euros.", "See [2].", "See [1].")] == [
        True,
        True,
        False,
    ]


def make_sub_question_engine(questions, inner, final, **options):
    requested = json.dumps({"items": [{"sub_question": item, "tool_name": "facts"} for item in questions]})
    return SubQuestionQueryEngine(
        LLMQuestionGenerator.from_defaults(llm=ScriptedLLM(requested)),
        get_response_synthesizer(llm=final, **options),
        [QueryEngineTool.from_defaults(inner, name="facts")],
        verbose=False,
    )


async def test_query_rewriter_adds_no_step(run_query):
    hyde = HyDEQueryTransform(llm=ScriptedLLM("Jonas is on call. Vela does cost what Vela does cost."))
    inner = TransformQueryEngine(make_engine(ScriptedLLM("It is 12 euros.")), hyde)
    response = await run_query(
        guard(make_sub_question_engine([PRICE, PRICE], inner, ScriptedLLM("12 euros."))), "Price?"
    )
    assert str(response) == "12 euros."


@pytest.mark.parametrize("guard_inner", [False, True])
async def test_sub_question_answers_are_checked(run_query, guard_inner):
    inner = guard(make_engine(ScriptedLLM())) if guard_inner else make_engine(ScriptedLLM())
    prices = guard(make_sub_question_engine([PRICE], inner, ScriptedLLM(answer_top_hit)))
    assert str(await run_query(prices, "Tell me the price.")) == NEW_PRICE["text"]
    assert str(await run_query(prices, "Tell me the price.", as_of="2024-01-15")) == OLD_PRICE["text"]

    both = guard(make_sub_question_engine([PRICE, ON_CALL], inner, ScriptedLLM("12 euros, and page Jonas.")))
    rejected = await run_query(both, "Tell me both.")
    assert str(rejected).startswith(ABSTENTION)
    assert not any("Response:" in item.text for item in rejected.source_nodes)


async def test_custom_engine_without_a_synthesizer_is_checked(run_query):
    retriever, model = make_retriever(), ScriptedLLM()

    class HandWrittenEngine(CustomQueryEngine):
        def custom_query(self, query_str):
            return str(model.complete(" ".join(item.text for item in retriever.retrieve(query_str))))

    assert str(await run_query(guard(HandWrittenEngine()), PRICE)) == NEW_PRICE["text"]
    assert str(await run_query(guard(HandWrittenEngine()), ON_CALL)).startswith(ABSTENTION)


def test_prompts_are_delegated_to_the_wrapped_engine():
    model = ScriptedLLM()
    guarded = guard(make_engine(model))
    key = "response_synthesizer:text_qa_template"
    assert key in guarded.get_prompts()
    guarded.update_prompts({key: PromptTemplate("Be brief. {context_str} {query_str}")})
    guarded.query(PRICE)
    assert model.calls[0][0].content.startswith("Be brief.")


async def test_answer_is_regenerated_from_the_fetched_fact(run_query):
    requested, verdicts = [], []

    def fetch_facts(requests):
        requested.extend(requests)
        return [MIRA]

    response = await run_query(
        guard(make_engine(ScriptedLLM()), reacquire=fetch_facts, on_verdict=verdicts.append), ON_CALL
    )
    assert str(response) == response.source_nodes[0].text == MIRA["text"]
    assert [item.subject for item in requested] == ["pager"]
    assert [item.ok for item in verdicts] == [True]


@pytest.mark.parametrize("fetch", [lambda requests: [JON], lambda requests: [], lambda requests: 1 / 0])
async def test_unsuccessful_fetch_ends_in_an_abstention(run_query, fetch):
    model = ScriptedLLM()
    assert str(await run_query(guard(make_engine(model), reacquire=fetch), ON_CALL)).startswith(ABSTENTION)
    assert len(model.calls) <= 2


async def test_shadow_mode_changes_no_answer(run_query):
    shadow = Shadow()
    guarded = guard(make_engine(ScriptedLLM(), make_retriever(shadow=shadow)), shadow=shadow)
    assert str(await run_query(guarded, ON_CALL)) == JON["text"]
    assert (shadow.counts["answers"], shadow.counts["would_abstain"], shadow.counts["errors"]) == (1, 1, 0)


def test_verdict_event_contains_no_rejected_text(monkeypatch):
    events = []

    class EventCollector(BaseEventHandler):
        def handle(self, event, **kwargs):
            events.append(event)

    root = get_dispatcher()
    monkeypatch.setattr(root, "event_handlers", [*root.event_handlers, EventCollector()])
    guard(make_engine(ScriptedLLM("Page Jonas."))).query(ON_CALL)
    (event,) = [item for item in events if isinstance(item, VerdictEvent)]
    assert not event.verdict["ok"] and event.span_id
    assert "Page Jonas" not in event.model_dump_json()


async def test_handler_gives_the_verdict_without_changing_the_answer(run_query):
    engine = make_engine(ScriptedLLM())
    with ValidityHandler() as handler:
        assert str(await run_query(engine, ON_CALL)) == JON["text"]
    await run_query(engine, PRICE)
    assert not handler.verdict.ok
    assert [step.text for step in handler.verdict.steps] == [JON["text"]]
    with handler:
        await run_query(engine, PRICE)
    assert handler.verdict.ok


def test_handler_records_the_question():
    with ValidityHandler() as handler:
        make_engine(ScriptedLLM("No idea."), make_retriever([])).query(PRICE)
    assert handler.verdict.reacquire[0].text == PRICE


def test_handler_records_a_stream_read_after_its_block():
    with ValidityHandler() as handler:
        response = make_engine(ScriptedLLM("Ask Jonas."), streaming=True).query(PRICE)
    assert str(response) == "Ask Jonas."
    assert not handler.verdict.ok


def test_handler_misuse_raises_setup_error():
    handler = ValidityHandler()
    with pytest.raises(SetupError, match="with ValidityHandler"):
        _ = handler.verdict
    with handler, pytest.raises(SetupError, match="its own"), handler:
        pass
