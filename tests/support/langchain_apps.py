"""A small store, a scripted model, and the chains that the tests guard."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from zlib import crc32

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.graph import START, MessagesState, StateGraph

from perishable import Freshness
from perishable_langchain import FreshRetriever, format_docs

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
PRICE, ON_CALL = "What is the price of Vela?", "Who is on call for ops?"
ABSTENTION = "I cannot answer that"
PROMPT = ChatPromptTemplate.from_template("Facts: {context}\nQuestion: {question}")


def make_fact(subject, predicate, value, time, **metadata):
    text = f"The {predicate} of {subject} is {value}."
    return {
        "subject": subject,
        "predicate": predicate,
        "value": value,
        "time": time,
        "text": text,
        **metadata,
    }


OLD_PRICE = make_fact("Vela", "price", "10 euros", "2024-01-01")
NEW_PRICE = make_fact("Vela", "price", "12 euros", "2026-08-25")
JON = make_fact("ops", "on call", "Jon", "2024-09-01")
MIRA = make_fact("ops", "on call", "Mira", "2026-09-01")
PLANTS = make_fact("plants", "waterer", "Tove", "2026-08-30")


def make_freshness(**options):
    half_lives = {"price": timedelta(days=60), "on call": timedelta(days=7), "waterer": timedelta(days=90)}
    return Freshness(half_lives, **{"clock": lambda: TODAY} | options)


class BagOfWords(Embeddings):
    def embed_query(self, text):
        vector = [0.0] * 256
        for word in re.findall(r"\w+", text.lower()):
            vector[crc32(word.encode()) % 256] += 1
        return vector

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


def make_document(fact):
    return Document(fact["text"], metadata={key: value for key, value in fact.items() if key != "text"})


def make_store(*facts):
    return InMemoryVectorStore.from_documents([make_document(item) for item in facts], BagOfWords())


def make_retriever(*facts, freshness=None, **options):
    facts = facts or (OLD_PRICE, NEW_PRICE, JON, PLANTS)
    return FreshRetriever(vectorstore=make_store(*facts), freshness=freshness or make_freshness(), **options)


def answer_first_value(messages):
    """Answers with the first fact of the prompt. "Surely" marks the model's own words."""
    found = re.search(r" of \w+ is ([^.]+)\.", messages[-1].text)
    return f"Surely it is {found[1]}." if found else "Surely nobody knows."


class ScriptedModel(BaseChatModel):
    """`reply` makes text or a message from the prompt. `log` gets each prompt and each streamed token."""

    reply: Callable = answer_first_value
    log: Any = None

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _message(self, messages):
        if self.log is not None:
            self.log.append(messages)
        reply = self.reply(messages)
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self._message(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        message = self._message(messages)
        for token in re.findall(r"\S+\s*", message.text):
            if self.log is not None:
                self.log.append(token)
            yield ChatGenerationChunk(message=AIMessageChunk(token))
        if message.tool_calls:
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=message.tool_calls))


def make_model(reply):
    return ScriptedModel(reply=lambda messages: reply)


def make_message_chain(retriever=None, model=None):
    inputs = {"context": (retriever or make_retriever()) | format_docs, "question": RunnablePassthrough()}
    return inputs | PROMPT | (model or ScriptedModel())


def make_text_chain(retriever=None, model=None):
    return make_message_chain(retriever, model) | StrOutputParser()


def make_graph(chain, checkpointer=None):
    """A graph whose one node answers the last message with a chain."""

    def answer_last_message(state):
        return {"messages": [chain.invoke(state["messages"][-1].text)]}

    graph = StateGraph(MessagesState).add_node("answer", answer_last_message)
    return graph.add_edge(START, "answer").compile(checkpointer)
