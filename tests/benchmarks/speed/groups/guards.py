"""A whole run with ten hits and a scripted model. Every step of the answer uses a fact."""

from datetime import timedelta

from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.query_engine import RetrieverQueryEngine

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.answers import Scenario
from benchmarks.speed.inputs import NOW, format_fact
from benchmarks.speed.timing import Case, make_sync_and_async_cases
from perishable.guard.attribution import Attributor
from perishable.guard.steps import split_steps
from support.llamaindex_apps import CompletionLLM

SIZES, UNIT = (10, 1_000), "steps"


def generate_cases(size):
    scenario = Scenario(size)
    llm, retriever = CompletionLLM(reply=scenario.get_answer), scenario.build_llamaindex_retriever()
    chain, engine = scenario.build_chain(), RetrieverQueryEngine.from_args(retriever, llm=llm)
    for name, guard, unguarded, method in [
        ("LangChain chain", lc.guard, chain, "invoke"),
        ("LlamaIndex query engine", li.guard, engine, "query"),
    ]:
        guarded = guard(unguarded, on_verdict=scenario.record_verdict)
        yield from scenario.verify_cases(
            *make_sync_and_async_cases(
                name, scenario.create_question, method, guarded, {"no guard": unguarded}
            )
        )
        stale, _ = make_sync_and_async_cases(
            f"{name}, abstaining", scenario.create_question, method, guarded, as_of=NOW + timedelta(365)
        )
        yield from scenario.verify_cases(stale, ok=False)

    def run_with_callback(question):
        callback = lc.ValidityCallback()
        chain.invoke(question, {"callbacks": [callback]})
        scenario.record_verdict(callback.verdict)

    def run_with_handler(question):
        with li.ValidityHandler() as handler:
            engine.query(question)
        scenario.record_verdict(handler.verdict)

    def attribute_steps(question, passing):
        hits = [fact | {"text": format_fact(fact)} for fact in scenario.facts]
        return Attributor(hits, question=question, passing=passing).used_by(split_steps(scenario.answer))

    def reset_chats():
        chat.reset()
        unguarded_chat.reset()
        return scenario.create_question()

    chat = li.guard(ContextChatEngine.from_defaults(retriever, llm=llm), on_verdict=scenario.record_verdict)
    unguarded_chat = ContextChatEngine.from_defaults(retriever, llm=llm)
    yield from scenario.verify_cases(
        *make_sync_and_async_cases(
            "LlamaIndex chat engine", reset_chats, "chat", chat, {"no guard": unguarded_chat}
        ),
        Case("`ValidityCallback`", scenario.create_question, run_with_callback, {"no guard": chain.invoke}),
        Case("`ValidityHandler`", scenario.create_question, run_with_handler, {"no guard": engine.query}),
    )
    yield Case(
        "Attribution alone", scenario.create_question, lambda question: attribute_steps(question, range(10))
    )
    yield Case(
        "Attribution, half failing",
        scenario.create_question,
        lambda question: attribute_steps(question, range(5)),
    )
