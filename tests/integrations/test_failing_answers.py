"""What the caller gets for a failing answer, through every interface."""

import logging
import pickle
import traceback
from datetime import timedelta

import pytest
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.runnables import RunnableGenerator, RunnableParallel, RunnablePassthrough
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.tools import RetrieverTool

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import Shadow, StaleEvidenceError
from support import llamaindex_apps
from support.guarded_runs import INTERFACES, GuardedApp
from support.langchain_apps import (
    ABSTENTION,
    JON,
    MIRA,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    make_freshness,
    make_graph,
    make_message_chain,
    make_model,
    make_retriever,
)

pytestmark = pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")

CHUNK = {"text": "## Pager\n\n**Jon** is on call for ops.", "time": "2024-09-01", "source": "ops/rota.md"}
EXPLANATION = "The information from ops/rota.md was last confirmed on 2024-09-01, and may have changed since."
CAVEAT = "\n\nNote: this answer may be out of date. "
every_interface = pytest.mark.parametrize("interface", INTERFACES)


def make_app(interface, fact, reply="It is Jon.", **options):
    return GuardedApp(interface, [fact], make_freshness(default_half_life=timedelta(7)), [reply], options)


@every_interface
async def test_abstention_gives_source_and_date_and_the_log_gives_the_details(interface, caplog):
    app = make_app(interface, CHUNK)
    with caplog.at_level(logging.INFO, "perishable.guard.policy"):
        answer = await app.run(ON_CALL)
    assert answer == f"I cannot answer that from facts that are known to be current. {EXPLANATION}"
    [verdict] = app.verdicts
    assert "validity 0.00" in verdict.details and verdict.details in caplog.text
    assert (
        "Jon"
        not in f"{verdict!r} {verdict.reacquire} {verdict.to_json(steps=False)} {app.streamed} {caplog.text}"
    )


@every_interface
async def test_caveat_follows_a_failing_answer_only(interface):
    app = make_app(interface, CHUNK, on_stale="caveat")
    answer = await app.run(ON_CALL)
    assert answer == f"It is Jon.{CAVEAT}{EXPLANATION}" and not app.verdicts[0].ok
    assert app.streamed is None or (app.streamed.endswith(answer) and app.streamed.count("Jon") == 1)
    assert await make_app(interface, MIRA, "It is Mira.", on_stale="caveat").run(ON_CALL) == "It is Mira."


@every_interface
async def test_caveat_is_omitted_after_a_successful_fetch(interface):
    options = {"on_stale": "caveat", "reacquire": lambda requests: MIRA}
    app = GuardedApp(interface, [JON], make_freshness(), ["It is Jon.", "It is Mira."], options)
    assert await app.run(ON_CALL) == "It is Mira."


@every_interface
async def test_replaced_value_is_not_streamed(interface):
    app = GuardedApp(interface, [OLD_PRICE, NEW_PRICE], make_freshness(), ["It is 10 euros."])
    assert "10 euros" not in f"{await app.run(PRICE)} {app.streamed}"


def test_caveat_keeps_the_type_of_a_langchain_output():
    message_chain = make_message_chain(make_retriever(JON), make_model("It is Jon."))
    dict_chain = RunnableParallel(answer=message_chain | StrOutputParser(), question=RunnablePassthrough())
    for chain, run_input, get_text in [
        (message_chain, ON_CALL, lambda output: output.text),
        (dict_chain, ON_CALL, lambda output: output["answer"]),
    ]:
        guarded = lc.guard(chain, on_stale="caveat")
        first, *rest = guarded.stream(run_input)
        for output in (guarded.invoke(run_input), sum(rest, first)):
            assert get_text(output).startswith(f"It is Jon.{CAVEAT}The on call of ops")
    state = lc.guard(make_graph(message_chain), on_stale="caveat").invoke({"messages": [ON_CALL]})
    assert [CAVEAT in message.text for message in state["messages"]] == [False, True]
    node_graph = make_graph(lc.guard(message_chain, on_stale="caveat"))
    streamed = "".join(
        chunk.text for chunk, _ in node_graph.stream({"messages": [ON_CALL]}, stream_mode="messages")
    )
    assert streamed == state["messages"][-1].text


def test_caveat_raises_for_structured_output():
    chain = make_message_chain(make_retriever(JON), make_model('{"name": "Jon"}')) | JsonOutputParser()
    with pytest.raises(StaleEvidenceError):
        lc.guard(chain, on_stale="caveat").invoke(ON_CALL)


def reject_first_chunk(chunks):
    raise OutputParserException(f"Cannot parse {next(chunks).text!r}")
    yield


@pytest.mark.parametrize("reply", ["Jon has it.", "Nobody knows."])
@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_parser_error_is_replaced_if_the_answer_fails(method, reply):
    guarded = lc.guard(make_message_chain(make_retriever(JON), make_model(reply)) | JsonOutputParser())
    with pytest.raises(StaleEvidenceError) as raised:
        await guarded.ainvoke(ON_CALL) if method == "ainvoke" else guarded.invoke(ON_CALL)
    error = raised.value
    assert (
        error.__context__ is None
        and reply not in f"{error!r} {error.args} {traceback.format_exception(error)}"
    )
    assert "OutputParserException" in str(error) and error.verdict.reacquire[0].subject == "ops"


def test_parser_error_in_mid_stream_is_replaced():
    chain = make_message_chain(make_retriever(JON), make_model("Jon has it.")) | RunnableGenerator(
        reject_first_chunk
    )
    with pytest.raises(StaleEvidenceError):
        list(lc.guard(chain).stream(ON_CALL))


@pytest.mark.parametrize("reply", ["Mira has it.", "Nobody knows."])
def test_parser_error_propagates_if_the_answer_passes(reply):
    with pytest.raises(OutputParserException):
        lc.guard(make_message_chain(make_retriever(MIRA), make_model(reply)) | JsonOutputParser()).invoke(
            ON_CALL
        )


@every_interface
async def test_model_error_propagates_beside_a_stale_hit(interface):
    with pytest.raises(ZeroDivisionError):
        await make_app(interface, JON, lambda prompt: 1 / 0).run(ON_CALL)


def test_llamaindex_parser_error_is_replaced_if_the_answer_fails():
    retriever = llamaindex_apps.make_retriever([JON], make_freshness())

    class ParsingEngine(CustomQueryEngine):
        def custom_query(self, query_str):
            context = retriever.retrieve(query_str)[0].text
            return str(int(llamaindex_apps.ScriptedLLM("Jon has it.").complete(context).text))

    assert str(li.guard(ParsingEngine()).query(ON_CALL)).startswith(ABSTENTION)


async def test_react_parser_error_does_not_quote_a_failing_step():
    search = 'Thought: Search.\nAction: search\nAction Input: {"input": "ops"}'
    llm = llamaindex_apps.ScriptedLLM(
        search, "Thought: Surely Jon is on call.", "Thought: Done.\nAnswer: Unknown."
    )
    tool = RetrieverTool.from_defaults(llamaindex_apps.make_retriever([JON], make_freshness()), name="search")
    handler = li.guard(ReActAgent(llm=llm, tools=[tool])).run(ON_CALL)
    assert "Surely" not in repr([event async for event in handler.stream_events()])
    assert len(llm.calls) == 3


@every_interface
@pytest.mark.parametrize("failing_component", ["attribution", "on_verdict"])
async def test_shadow_mode_counts_errors_instead_of_raising(interface, failing_component, monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError

    shadow = Shadow()
    options = {"on_verdict": raise_error} if failing_component == "on_verdict" else {}
    if failing_component == "attribution":
        monkeypatch.setattr("perishable.guard.contexts.split_steps", raise_error)
    app = make_app(interface, JON, shadow=shadow, reacquire=raise_error, stop_early=True, **options)
    assert await app.run(ON_CALL) == "It is Jon." and shadow.counts["errors"] >= 1


def test_shadow_mode_tolerates_malformed_saved_evidence():
    shadow, history = Shadow(), [AIMessage("Hello.", response_metadata={"freshness": "high"})]
    chain = (lambda inputs: inputs["question"]) | make_message_chain(make_retriever(JON), make_model("Jon."))
    assert lc.guard(chain, shadow=shadow).invoke({"question": ON_CALL, "history": history}).text == "Jon."
    assert shadow.counts["errors"] == 1


def test_shadow_mode_returns_an_unsupported_engine_unchanged():
    shadow, workflow = Shadow(), AgentWorkflow([FunctionAgent(llm=llamaindex_apps.ScriptedLLM())])
    assert li.guard(workflow, shadow=shadow) is workflow and shadow.counts["errors"] == 1


@pytest.mark.parametrize("interface", ["invoke", "astream", "query", "chat", "middleware", "FunctionAgent"])
@pytest.mark.parametrize(
    ("question", "reply", "is_passed"),
    [
        ("Danke schön!", "Immer wieder gern.", True),
        ("谢谢", "不客气", True),
        (ON_CALL, "Hello! Which team do you mean?", True),
        (ON_CALL, "Hello! Is it not Jon?", False),
        (ON_CALL, "Ja!", False),
        ("Merci", "Jon reste de garde.", False),
    ],
)
async def test_reply_that_states_nothing_passes_beside_a_stale_hit(interface, question, reply, is_passed):
    app = make_app(interface, JON, reply)
    assert (await app.run(question) == reply) == is_passed


def test_string_answer_from_passing_hits_is_attributed_only_when_the_verdict_is_read(monkeypatch):
    calls, verdicts = [], []
    monkeypatch.setattr(
        "perishable.guard.contexts.split_steps", lambda text: calls.append(text) or [str(text)]
    )
    chain = make_retriever(NEW_PRICE, MIRA) | lc.format_docs | make_model("It is Mira.") | StrOutputParser()
    assert lc.guard(chain, on_verdict=verdicts.append).invoke(ON_CALL) == "It is Mira."
    [verdict] = verdicts
    assert verdict.ok and not calls
    [[evidence]] = [step.evidence for step in verdict.steps]
    assert evidence.fact["value"] == "Mira" and len(calls) == 1
    assert verdict.confidence_bound == evidence.validity
    assert pickle.loads(pickle.dumps(verdict)) == verdict


def test_callback_checks_the_answer_once():
    callback = lc.ValidityCallback()
    make_message_chain(make_retriever(JON), make_model("It is Jon.")).invoke(
        ON_CALL, {"callbacks": [callback]}
    )
    assert callback.verdict is callback.verdict and not callback.verdict.ok
