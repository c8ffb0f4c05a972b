"""A later turn that repeats an earlier answer is checked against the current validity of its facts."""

import json
from operator import itemgetter

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import HumanMessage, messages_from_dict, messages_to_dict
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel, RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory

from perishable import SetupError
from perishable_langchain import format_docs, guard
from support.langchain_apps import (
    ABSTENTION,
    NEW_PRICE,
    PLANTS,
    PRICE,
    make_model,
    make_retriever,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PROMPT = ChatPromptTemplate([("system", "{context}"), ("placeholder", "{history}"), ("human", "{question}")])
WATERER, BOTH = "Who is the waterer of plants?", "Tove does, and Vela is 12 euros."
SOON, LATER = "2026-09-02", "2026-11-15"  # by then the price is stale, and the waterer is not
PARSERS = {
    "message": RunnablePassthrough(),
    "text": StrOutputParser(),
    "dict": RunnableParallel(output=StrOutputParser()),
}


def make_chain(reply, retriever=None):
    context = itemgetter("question") | (retriever or make_retriever(NEW_PRICE, PLANTS, k=1)) | format_docs
    return RunnablePassthrough.assign(context=context) | PROMPT | make_model(reply)


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    ("reply", "as_of", "passes"), [(BOTH, SOON, True), (BOTH, LATER, False), ("Tove does.", LATER, True)]
)
def test_serialized_history_preserves_evidence(invoke, stream, parser, reply, as_of, passes):
    history = InMemoryChatMessageHistory()

    def make_chat(reply):
        keys = {"input_messages_key": "question", "history_messages_key": "history"}
        return RunnableWithMessageHistory(guard(make_chain(reply) | PARSERS[parser]), lambda: history, **keys)

    for run in (invoke, stream):
        history.clear()
        run(make_chat("It is 12 euros."), {"question": PRICE})
        history.messages = messages_from_dict(json.loads(json.dumps(messages_to_dict(history.messages))))
        run(make_chat(reply), {"question": WATERER}, {"metadata": {"as_of": as_of}})
        assert len(history.messages) == 4
        assert history.messages[-1].text.startswith(reply if passes else ABSTENTION)


def test_message_list_preserves_evidence(invoke):
    first = invoke(guard(make_chain("It is 12 euros.")), {"question": PRICE})
    run_input = {"question": WATERER, "history": [HumanMessage(PRICE), first]}
    assert invoke(guard(make_chain(BOTH)), run_input, as_of=SOON).text == BOTH
    rejected = invoke(guard(make_chain(BOTH)), run_input, as_of=LATER)
    assert "The price of Vela was last confirmed on 2026-08-25" in rejected.text
    assert "12 euros" not in repr(rejected)


def test_history_that_is_built_during_the_run_saves_nothing(invoke):
    history = InMemoryChatMessageHistory()

    def build_chat(inputs):
        keys = {"input_messages_key": "question", "history_messages_key": "history"}
        return RunnableWithMessageHistory(make_chain("It is 12 euros."), lambda: history, **keys)

    with pytest.raises(SetupError, match="guard inside"):
        invoke(guard(build_chat), {"question": PRICE}, as_of=LATER)
    assert history.messages == []
