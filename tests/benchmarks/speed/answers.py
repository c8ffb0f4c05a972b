"""Ten current hits and scripted models that reason over them, for the groups that time a guard."""

from datetime import timedelta
from itertools import cycle, islice

from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore

import perishable_langchain as lc
import perishable_llamaindex as li
from benchmarks.speed.frameworks import to_documents, to_nodes
from benchmarks.speed.inputs import NOW, RNG
from perishable import Freshness
from support.langchain_apps import PROMPT, ScriptedModel

PRODUCTS = ["Vela", "Orvik", "Pell", "Tarn", "Brisa", "Corvo", "Dalen", "Ekko", "Faro", "Gilda"]


class Scenario:
    """`create_question` generates new prices, and an answer of `step_count` steps."""

    def __init__(self, step_count):
        self.step_count, self.verdict = step_count, None
        self.freshness = Freshness({"price": timedelta(days=30)})

    def create_question(self):
        order, time = RNG.integers(100, 10**6), (NOW - timedelta(days=2)).isoformat()
        self.facts = [
            {"subject": name, "predicate": "price", "value": f"{price} euros", "time": time}
            for price, name in enumerate(PRODUCTS, order)
        ]
        self.answer = "\n".join(
            f"For order A{order}x{step}, the list gives {fact['value']} for {fact['subject']}."
            for step, fact in enumerate(islice(cycle(self.facts), self.step_count))
        )
        return "What do the products cost?"

    def get_answer(self, prompt):
        return self.answer

    def record_verdict(self, verdict):
        self.verdict = verdict

    def verify_cases(self, *cases, ok=True):
        """Yield `cases`, asserting that each checked every step: skipping steps would look fast."""
        for case in cases:
            self.verdict = None
            yield case
            assert self.verdict.ok == ok and len(self.verdict.steps) == self.step_count, (
                case.name,
                self.verdict,
            )

    def build_langchain_retriever(self):
        search = RunnableLambda(lambda _: to_documents(self.facts))
        return lc.FreshRetriever(retriever=search, freshness=self.freshness, k=len(PRODUCTS))

    def build_llamaindex_retriever(self):
        return li.FreshRetriever(retriever=CatalogRetriever(self), freshness=self.freshness, k=len(PRODUCTS))

    def build_chain(self):
        inputs = {
            "context": self.build_langchain_retriever() | lc.format_docs,
            "question": RunnablePassthrough(),
        }
        return inputs | PROMPT | ScriptedModel(reply=self.get_answer) | StrOutputParser()


class CatalogRetriever(BaseRetriever):
    def __init__(self, scenario):
        super().__init__(Settings.callback_manager)
        self.scenario = scenario

    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=node, score=0.8) for node in to_nodes(self.scenario.facts)]
