import pytest
from langchain_core.language_models import SimpleChatModel

from perishable_langchain import guard
from support.langchain_apps import (
    ABSTENTION,
    JON,
    NEW_PRICE,
    OLD_PRICE,
    ON_CALL,
    PRICE,
    make_retriever,
    make_text_chain,
)

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_real_model_passes_on_a_current_fact_and_fails_on_a_stale_one():
    generate = pytest.importorskip("transformers").pipeline("text-generation", MODEL_NAME, dtype="float32")

    class SmallModel(SimpleChatModel):
        @property
        def _llm_type(self):
            return MODEL_NAME

        def _call(self, messages, stop=None, run_manager=None, **kwargs):
            chat = [{"role": "user", "content": messages[-1].text}]
            return generate(chat, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"]

    verdicts = []
    chain = guard(
        make_text_chain(make_retriever(OLD_PRICE, NEW_PRICE, JON, k=1), SmallModel()),
        on_verdict=verdicts.append,
    )
    assert "12" in chain.invoke(PRICE)
    assert chain.invoke(ON_CALL).startswith(ABSTENTION)
    assert "12" in verdicts[0].steps[0].text and "Jon" in verdicts[1].steps[0].text
