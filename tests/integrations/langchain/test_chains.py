import json
from operator import itemgetter

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser, StrOutputParser
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableBranch, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from perishable import PerishableWarning, SetupError, Shadow, StaleEvidenceError
from perishable_langchain import FreshnessCompressor, FreshRetriever, ValidityCallback, format_docs, guard
from support.langchain_apps import (
    ABSTENTION,
    JON,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PLANTS,
    PRICE,
    PROMPT,
    ScriptedModel,
    make_freshness,
    make_graph,
    make_message_chain,
    make_model,
    make_retriever,
    make_store,
    make_text_chain,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(RunnableWithMessageHistory|InMemoryChatMessageHistory)")


def raise_connection_error(_):
    raise ConnectionError("down")


def test_unused_stale_hit_does_not_block_the_answer(invoke):
    assert invoke(guard(make_text_chain()), PRICE) == "Surely it is 12 euros."


def test_abstention_has_the_date_and_the_verdict_has_the_request(invoke):
    verdicts = []
    answer = invoke(guard(make_text_chain(), on_verdict=verdicts.append), ON_CALL)
    assert answer.startswith(ABSTENTION) and "2024-09-01" in answer and "Jon" not in answer
    assert [(item.subject, item.predicate) for item in verdicts[0].reacquire] == [("ops", "on call")]


def test_unattributed_answer_is_checked_against_the_best_match(invoke):
    assert invoke(guard(make_text_chain(model=make_model("Hard to tell."))), ON_CALL).startswith(ABSTENTION)


def test_on_stale_raises_warns_or_calls_a_function(invoke):
    with pytest.raises(StaleEvidenceError):
        invoke(guard(make_text_chain(), on_stale="raise"), ON_CALL)
    with pytest.warns(PerishableWarning):
        assert invoke(guard(make_text_chain(), on_stale="warn"), ON_CALL) == "Surely it is Jon."
    assert (
        invoke(guard(make_text_chain(), on_stale=lambda verdict: verdict.reacquire[0].subject), ON_CALL)
        == "ops"
    )


def test_message_metadata_has_the_verdict_but_no_rejected_text(invoke):
    passed, rejected = (invoke(guard(make_message_chain()), question) for question in (PRICE, ON_CALL))
    assert passed.response_metadata["verdict"]["ok"]
    assert json.loads(json.dumps(rejected.response_metadata))["verdict"]["ok"] is False
    assert isinstance(rejected, AIMessage) and "Jon" not in repr(rejected)


def test_dict_abstention_clears_values_derived_from_the_answer(invoke):
    answer = RunnablePassthrough.assign(context=lambda x: format_docs(x["docs"])) | PROMPT | ScriptedModel()
    chain = (
        RunnableParallel(docs=make_retriever(), question=RunnablePassthrough())
        .assign(answer=answer | StrOutputParser())
        .assign(shouted=lambda x: x["answer"].upper())
    )
    output = invoke(guard(chain), ON_CALL)
    assert output["answer"].startswith(ABSTENTION) and output["shouted"] is None
    assert output["question"] == ON_CALL and output["docs"][0].page_content == JON["text"]


def test_messages_state_keeps_history_that_the_answer_repeats(invoke):
    history = [HumanMessage(ON_CALL), AIMessage("Surely it is Jon."), HumanMessage(ON_CALL)]
    messages = invoke(guard(make_graph(make_message_chain())), {"messages": history})["messages"]
    assert [item.text[:20] for item in messages] == [*(item.text[:20] for item in history), ABSTENTION]


def test_rejected_structured_output_raises(invoke):
    class Schedule(BaseModel):
        name: str

    for parser in (PydanticOutputParser(pydantic_object=Schedule), JsonOutputParser()):
        with pytest.raises(StaleEvidenceError):
            invoke(guard(make_message_chain(model=make_model('{"name": "Jon"}')) | parser), ON_CALL)


@pytest.mark.parametrize(
    "message",
    [
        AIMessage(
            [{"type": "reasoning", "reasoning": "Jon is on call."}, {"type": "text", "text": "12 euros"}]
        ),
        AIMessage("<think>Jon is on call.</think> 12 euros"),
        AIMessage("12 euros", tool_calls=[{"name": "page", "args": {"who": "Jon"}, "id": "1"}]),
    ],
)
def test_reasoning_and_tool_calls_are_steps(message):
    assert guard(make_text_chain(model=make_model(message))).invoke(PRICE).startswith(ABSTENTION)


def test_completion_model_output_is_checked():
    chain = guard(
        make_text_chain(model=FakeListLLM(responses=["It is 12 euros.", "It is 12 euros. Ask Jon."]))
    )
    assert [chain.invoke(PRICE).startswith(ABSTENTION) for _ in range(2)] == [False, True]


def test_guard_preserves_schemas_and_coerces_runnables():
    chain = PROMPT | ScriptedModel() | StrOutputParser()
    assert guard(chain).get_input_jsonschema() == chain.get_input_jsonschema()
    assert guard(chain).get_output_jsonschema() == chain.get_output_jsonschema()
    assert guard({"answer": make_text_chain()}).invoke(ON_CALL)["answer"].startswith(ABSTENTION)
    assert guard(lambda question: make_text_chain().invoke(question)).invoke(ON_CALL).startswith(ABSTENTION)


async def test_batch_checks_each_run_separately():
    chain = itemgetter("question") | guard(make_text_chain())
    questions = [{"question": item} for item in (PRICE, ON_CALL, PRICE)]
    for answers in (chain.batch(questions), await chain.abatch(questions)):
        assert [item.startswith(ABSTENTION) for item in answers] == [False, True, False]


def make_compressing_retriever(*facts):
    unguarded, compressor = make_store(*facts).as_retriever(), FreshnessCompressor(freshness=make_freshness())
    return RunnableLambda(
        lambda question: compressor.compress_documents(unguarded.invoke(question), question)
    )


@pytest.mark.parametrize("source", [make_retriever, make_compressing_retriever])
def test_as_of_reaches_the_search(invoke, source):
    chain = guard(make_text_chain(source(OLD_PRICE, NEW_PRICE)))
    assert invoke(chain, PRICE, as_of="2024-02-01") == "Surely it is 10 euros."
    assert invoke(chain, PRICE, {"metadata": {"as_of": "2024-02-01"}}) == "Surely it is 10 euros."
    assert invoke(chain, PRICE) == "Surely it is 12 euros."


def test_compressor_hits_replace_the_unassessed_hits(invoke):
    for facts in ((OLD_PRICE, NEW_PRICE, JON), (NEW_PRICE, OLD_PRICE, JON)):
        for reply in ("See [1].", "Hard to tell."):
            chain = guard(make_text_chain(make_compressing_retriever(*facts), make_model(reply)))
            assert invoke(chain, PRICE) == reply
            assert invoke(chain, ON_CALL).startswith(ABSTENTION)


def test_citation_numbers_follow_the_prompt_after_a_reranker(invoke):
    reranked = make_retriever(NEW_PRICE, JON) | (lambda documents: documents[::-1])
    assert invoke(guard(make_text_chain(reranked, make_model("See [2]."))), PRICE) == "See [2]."
    assert invoke(guard(make_text_chain(reranked, make_model("See [1]."))), PRICE).startswith(ABSTENTION)


@pytest.mark.parametrize("is_freshness_first", [True, False])
def test_compressor_pipeline_works_in_either_order(invoke, is_freshness_first):
    retrievers = pytest.importorskip("langchain_classic.retrievers")
    compressors = pytest.importorskip("langchain_classic.retrievers.document_compressors")

    class JonFirstReranker(BaseDocumentCompressor):
        def compress_documents(self, documents, query, callbacks=None):
            return sorted(documents, key=lambda item: "Jon" not in item.page_content)

    steps = [FreshnessCompressor(freshness=make_freshness()), JonFirstReranker()]
    pipeline = compressors.DocumentCompressorPipeline(
        transformers=steps if is_freshness_first else steps[::-1]
    )
    retriever = retrievers.ContextualCompressionRetriever(
        base_compressor=pipeline, base_retriever=make_store(OLD_PRICE, NEW_PRICE, JON).as_retriever()
    )
    assert invoke(guard(make_text_chain(retriever, make_model("12 euros."))), PRICE) == "12 euros."
    assert invoke(guard(make_text_chain(retriever, make_model("See [1]."))), PRICE).startswith(ABSTENTION)


def test_model_inside_a_retriever_adds_no_step(invoke):
    inner = make_retriever()

    class RewritingRetriever(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            config = {"callbacks": run_manager.get_child()}
            inner.invoke(ON_CALL, config)
            make_model("Jon is on call.").invoke(query, config)
            return inner.invoke(query, config)

    assert invoke(guard(make_text_chain(RewritingRetriever())), PRICE) == "Surely it is 12 euros."


def test_truncated_hit_keeps_its_assessment_time():
    inner = make_retriever(OLD_PRICE, as_of="2024-02-01")

    class ExtractingRetriever(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            found = inner.invoke(query, {"callbacks": run_manager.get_child()})
            return [item.model_copy(update={"page_content": item.page_content[4:]}) for item in found]

    assert guard(make_text_chain(ExtractingRetriever())).invoke(PRICE) == "Surely it is 10 euros."


def test_assessed_documents_in_the_input_are_evidence(invoke):
    answer = RunnablePassthrough.assign(context=lambda x: format_docs(x["docs"])) | PROMPT | ScriptedModel()
    chain = {"docs": make_retriever(), "question": RunnablePassthrough()} | guard(answer | StrOutputParser())
    assert invoke(chain, PRICE) == "Surely it is 12 euros."
    assert invoke(chain, ON_CALL).startswith(ABSTENTION)


def test_chat_history_is_evidence_only_if_used():
    history = [HumanMessage(ON_CALL), ToolMessage(json.dumps(JON), tool_call_id="1"), AIMessage("Jon.")]
    for reply, passes in (("Hard to tell.", True), ("12 euros, says Jon on call.", False)):
        chain = itemgetter("question") | make_text_chain(make_retriever(NEW_PRICE), make_model(reply))
        answer = guard(chain, freshness=make_freshness()).invoke({"question": PRICE, "history": history})
        assert (answer == reply) is passes


def test_cyclic_input_is_accepted():
    run_input = {"question": PRICE}
    run_input.update(dict.fromkeys("abcdef", run_input))
    assert guard(itemgetter("question") | make_text_chain()).invoke(run_input) == "Surely it is 12 euros."


def test_warn_returns_the_answer_despite_stop_early():
    chain = guard(
        make_text_chain() | make_model("Jon."), on_stale="warn", stop_early=True, reacquire=lambda _: None
    )
    with pytest.warns(PerishableWarning):
        assert chain.invoke(ON_CALL).text == "Jon."


def test_chain_without_assessed_hits_raises_setup_error(invoke):
    store = make_store(NEW_PRICE)
    for source in (store.as_retriever(), RunnableLambda(lambda question: store.similarity_search(question))):
        with pytest.raises(SetupError, match="FreshRetriever"):
            invoke(guard(make_text_chain(source)), PRICE)


def test_empty_retrieval_fails(invoke):
    empty = FreshRetriever(vectorstore=make_store(), freshness=make_freshness())
    assert "Nothing was found" in invoke(guard(make_text_chain(empty)), PRICE)


def test_fallbacks_and_retries_do_not_bypass_the_guard(invoke):
    ungrounded = make_model("It is 99 euros.") | StrOutputParser()
    for chain, question in [
        (make_text_chain().with_fallbacks([ungrounded]), ON_CALL),
        (make_text_chain().with_retry(), ON_CALL),
        (
            make_text_chain(
                make_retriever(NEW_PRICE), ScriptedModel(reply=raise_connection_error)
            ).with_fallbacks([ungrounded]),
            PRICE,
        ),
    ]:
        assert invoke(guard(chain), question).startswith(ABSTENTION)
    for chain in (
        make_text_chain(model=ScriptedModel(reply=raise_connection_error).with_fallbacks([ScriptedModel()])),
        make_text_chain(model=ScriptedModel(reply=raise_connection_error)).with_fallbacks(
            [make_text_chain()]
        ),
    ):
        assert invoke(guard(chain), PRICE) == "Surely it is 12 euros."


def test_stop_early_is_not_caught_by_retries_or_fallbacks(invoke):
    later_prompts = []
    rewriter = (
        (ScriptedModel(log=later_prompts) | StrOutputParser())
        .with_retry()
        .with_fallbacks([ScriptedModel(log=later_prompts)])
    )
    assert invoke(guard(make_text_chain() | rewriter, stop_early=True), ON_CALL).startswith(ABSTENTION)
    assert not later_prompts
    assert not invoke(guard(make_text_chain() | rewriter, stop_early=True), PRICE).startswith(ABSTENTION)
    assert len(later_prompts) == 1


def test_nested_guards_both_apply(invoke):
    assert invoke(guard(guard(make_text_chain())), PRICE) == "Surely it is 12 euros."
    assert invoke(guard(guard(make_text_chain()), threshold=0.99), PRICE).startswith(ABSTENTION)


def add_history(chain, history):
    return RunnableWithMessageHistory((lambda messages: messages[-1].text) | chain, lambda: history)


def test_nested_history_or_checkpointer_raises_setup_error():
    checkpointed_graph = make_graph(make_message_chain(), InMemorySaver())
    history_chain = add_history(make_text_chain(), InMemoryChatMessageHistory())
    for saver, hint in ((checkpointed_graph, "FreshnessMiddleware"), (history_chain, "guard inside")):
        outer = StateGraph(MessagesState).add_node("inner", saver).add_edge(START, "inner").compile()
        for chain in (
            saver,
            saver.with_retry() | str,
            RunnableBranch((bool, make_text_chain()), {"answer": make_text_chain().with_fallbacks([saver])}),
            make_caller(saver),
            outer,
        ):
            with pytest.raises(SetupError, match=hint):
                guard(chain)
        guard(saver, shadow=Shadow())


def make_caller(saver):
    def call(run_input):
        return saver.invoke(run_input)

    return call


def test_outer_history_and_checkpointer_save_only_the_abstention(invoke):
    history = InMemoryChatMessageHistory()
    invoke(add_history(guard(make_text_chain()), history), ON_CALL)
    assert history.messages[-1].text.startswith(ABSTENTION)

    subgraph = guard(make_graph(make_message_chain()))
    builder = StateGraph(MessagesState).add_node("inner", subgraph).add_edge(START, "inner")
    saver = InMemorySaver()
    invoke(builder.compile(saver), {"messages": [ON_CALL]}, {"configurable": {"thread_id": "1"}})
    assert ABSTENTION in repr(list(saver.list(None))) and "Surely" not in repr(list(saver.list(None)))


def test_callback_gives_the_verdict_without_changing_the_answer(invoke):
    callback = ValidityCallback()
    assert invoke(make_text_chain(), ON_CALL, {"callbacks": [callback]}) == "Surely it is Jon."
    assert not callback.verdict.ok and callback.verdict.steps[0].text == "Surely it is Jon."
    invoke(make_text_chain(), PRICE, {"callbacks": [callback]})
    assert callback.verdict.ok and len(callback.verdict.steps) == 1


def test_callback_returns_the_verdict_of_a_guard(invoke):
    callback = ValidityCallback()
    with pytest.raises(StaleEvidenceError) as raised:
        invoke(
            guard(make_text_chain(), threshold=0.99, on_stale="raise") | str, PRICE, {"callbacks": [callback]}
        )
    assert callback.verdict is raised.value.verdict


def test_callback_on_the_model_alone_raises_setup_error():
    callback = ValidityCallback()
    make_text_chain(model=ScriptedModel(callbacks=[callback])).invoke(PRICE)
    with pytest.raises(SetupError):
        print(callback.verdict)


def test_shadow_mode_counts_without_changing_answers(invoke):
    shadow, facts = Shadow(), (OLD_PRICE, JON, PLANTS)
    chain = guard(make_message_chain(make_retriever(*facts, shadow=shadow)), shadow=shadow)
    for question in (ON_CALL, PLANTS["text"]):
        answer, baseline = (
            invoke(chain, question),
            invoke(make_message_chain(make_store(*facts).as_retriever()), question),
        )
        assert (answer.content, answer.response_metadata) == (baseline.content, baseline.response_metadata)
    assert (
        invoke(guard(make_text_chain(make_store(JON).as_retriever()), shadow=shadow), ON_CALL)
        == "Surely it is Jon."
    )
    assert [shadow.counts[name] for name in ("answers", "would_abstain", "errors")] == [3, 1, 1]


@pytest.mark.parametrize("greeting", ["Hi", "Hello there, how are you?", "OK, thanks a lot! That's all."])
def test_greeting_passes_unless_the_reply_uses_a_stale_hit(greeting):
    def reply(question, answer):
        return guard(make_text_chain(make_retriever(JON), make_model(answer))).invoke(question)

    assert reply(greeting, "Good day!") == "Good day!"
    assert ABSTENTION in reply(greeting, "Good day! Jon is on call.")
    assert ABSTENTION in reply(f"{greeting} Who has the pager?", "Jonathan.")


def test_abstention_clears_a_model_generated_context(invoke):
    answer_step = RunnablePassthrough.assign(answer=PROMPT | make_model("Jon.") | StrOutputParser())
    summarized = {
        "context": make_text_chain(make_retriever(JON)),
        "question": RunnablePassthrough(),
    } | answer_step
    output = invoke(guard(summarized), ON_CALL)
    assert output["question"] == ON_CALL
    assert "Jon" not in repr(output)

    retrieved = {
        "context": make_retriever(JON) | format_docs,
        "question": RunnablePassthrough(),
    } | answer_step
    assert JON["text"] in invoke(guard(retrieved), ON_CALL)["context"]
