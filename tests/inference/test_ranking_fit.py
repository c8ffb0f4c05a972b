import numpy as np
import pandas as pd
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import FakeListChatModel
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core.schema import NodeWithScore, TextNode
from scipy.special import expit

from perishable import Freshness, InputError, StaleEvidenceError
from perishable.inference.queries import ndcg
from perishable.inference.ranking import RankedHits, SmoothLoss
from perishable.planted import planted_history
from perishable.survival.methods import Inference
from perishable_langchain import FreshRetriever, format_docs, guard
from perishable_llamaindex import FreshnessPostprocessor
from support.ranking_queries import AGELESS, DISAGREE, simulate_queries

PLANTED = planted_history(subjects=12, days=500)
TRAINING = simulate_queries(PLANTED, DISAGREE, 120, seed=1)
NOW = TRAINING[0]["at"]
STALE = {"subject": "Vela", "predicate": "fleeting 1", "value": "red", "time": "2021-01-01"}
FRESH = {"subject": "Pell", "predicate": "seasonal 1", "value": "blue", "time": NOW.isoformat()}


def fit_model(**options):
    return Freshness.fit(PLANTED.history, clock=lambda: NOW, **options)


@pytest.fixture(scope="module")
def default():
    return fit_model()


@pytest.fixture(scope="module")
def tuned():
    return fit_model(method="ranking", queries=TRAINING)


def test_held_out_ndcg_exceeds_the_default_and_the_exponents_alone(default, tuned):
    held_out, exponents_only = simulate_queries(PLANTED, DISAGREE, 150, seed=2), fit_model()
    exponents_only.inference = tuned.inference
    tuned_ndcg = ndcg(tuned, held_out)
    assert tuned_ndcg > ndcg(default, held_out) + 0.05
    assert tuned_ndcg > ndcg(exponents_only, held_out) + 0.02
    assert tuned.inference.diagnostics["ndcg_after"] > tuned.inference.diagnostics["ndcg_before"]


def test_only_the_kind_with_short_lived_labels_is_shortened(default, tuned):
    ratio = (tuned.summary().half_life_days / default.summary().half_life_days).groupby(PLANTED.truth.kind)
    assert ratio.max()["lasting"] < 0.3 < ratio.min()["fleeting"]


def test_age_independent_labels_lower_beta_and_raise_no_validity(default, tuned):
    ageless = fit_model(method="ranking", queries=simulate_queries(PLANTED, AGELESS, 60, seed=3))
    assert ageless.inference.beta < tuned.inference.beta / 10
    facts = pd.concat([PLANTED.history, PLANTED.history.assign(predicate="unheard of").head(20)])
    for freshness in (ageless, tuned):
        for at in (PLANTED.end, NOW):
            assert (freshness.validity(facts, at) <= default.validity(facts, at) + 1e-12).all()


def test_decay_is_learned_where_the_map_fit_has_almost_none(default):
    rng, queries = np.random.default_rng(0), []
    for ages, scores in zip(rng.integers(1, 24 * 12, (90, 8)), rng.uniform(0.6, 0.9, (90, 8)), strict=True):
        hits = [
            {
                "subject": f"shop {n}",
                "predicate": "lasting 1",
                "value": "x",
                "time": NOW - pd.Timedelta(age, "h"),
            }
            for n, age in enumerate(ages)
        ]
        queries.append({"hits": hits, "scores": scores, "labels": (ages < 72) & (scores > 0.7)})
    tuned = fit_model(method="ranking", queries=queries[:60])
    assert ndcg(tuned, queries[60:]) > ndcg(default, queries[60:]) + 0.1


def test_smooth_loss_matches_its_definition_on_queries_of_unequal_length():
    rng = np.random.default_rng(0)
    columns = [(rng.integers(3, size=6), -rng.random(6), *rng.random((2, 6))) for _ in range(9)]
    queries = [
        RankedHits(*item, item[-1] * rng.uniform(1, 5, 6), rng.integers(2, size=6) / 3) for item in columns
    ]
    queries[3] = queries[3].take(np.arange(4))
    loss = SmoothLoss(queries, np.array([0, 1, 1]))
    point = rng.random(len(loss.start))
    (alpha, beta), shifts = loss.unpack_parameters(point)
    expected = (((point - loss.start) / loss.sd) ** 2).sum() / 2
    for hits in queries:
        hazard = np.minimum(hits.hazard * np.exp(shifts[hits.predicate_index]), hits.max_hazard)
        scores = alpha * hits.log_relevance + beta * (hits.log_initial_validity - hazard)
        ranks = 0.5 + expit(scores - scores[:, None]).sum(axis=1)
        expected -= (hits.gain / np.log2(1 + ranks)).sum()
    assert loss.evaluate_loss(point) == pytest.approx(expected)


def test_ndcg_of_a_known_order(default):
    query = {"hits": [STALE, FRESH], "scores": [0.9, 0.8], "labels": [1, 2]}
    assert ndcg(default, [query]) == pytest.approx((1 + 3 / np.log2(3)) / (3 + 1 / np.log2(3)))


def test_saved_exponents_apply_unless_overridden(default, tuned, tmp_path):
    tuned.save(tmp_path / "model")
    loaded = Freshness.load(tmp_path / "model", clock=lambda: NOW)
    assert loaded.inference == tuned.inference
    assert (loaded.validity(TRAINING[0]["hits"]) == tuned.validity(TRAINING[0]["hits"])).all()

    def get_top_text(freshness, **options):
        nodes = [
            NodeWithScore(node=TextNode(text=fact["value"], metadata=fact), score=score)
            for fact, score in ((STALE, 0.8), (FRESH, 0.75))
        ]
        return FreshnessPostprocessor(freshness=freshness, **options).postprocess_nodes(nodes)[0].text

    assert (get_top_text(default), get_top_text(loaded), get_top_text(loaded, beta=0)) == (
        "red",
        "blue",
        "red",
    )


class ColorEmbeddings(Embeddings):
    def embed_query(self, text):
        return [1.0, 0.3] if "blue" in text else [1.0, 0.0]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("answer", ["It is blue.", "Hard to say."])
def test_guard_fails_when_a_fresh_hit_displaces_the_stale_best_match(tuned, k, answer):
    def invoke_chain(*facts, **options):
        documents = [Document(f"{item['subject']} is {item['value']}.", metadata=item) for item in facts]
        store = InMemoryVectorStore.from_documents(documents, ColorEmbeddings())
        retriever = FreshRetriever(vectorstore=store, freshness=tuned, k=k, **options)
        inputs = {"context": retriever | format_docs, "question": RunnablePassthrough()}
        prompt = ChatPromptTemplate.from_template("{context} {question}")
        chain = guard(inputs | prompt | FakeListChatModel(responses=[answer]), on_stale="raise")
        return chain.invoke("What colour is Vela?").text

    with pytest.raises(StaleEvidenceError, match="Vela"):
        invoke_chain(STALE, FRESH)
    if k == 1:  # with k=2 the stale hit is in the context, so attribution decides
        assert invoke_chain(STALE, FRESH, beta=1) == answer
    assert invoke_chain(STALE | {"time": FRESH["time"]}, FRESH) == answer


def test_refit_requires_the_queries_or_an_explicit_method():
    freshness = fit_model(method="ranking", queries=iter(TRAINING[:40]))
    with pytest.raises(InputError, match="require each other"):
        freshness.refit()
    freshness.refit(method="map")
    assert freshness.inference == Inference()


def test_irregular_hits_are_fitted():
    hits = [
        STALE,
        STALE | {"value": "green", "time": "2021-02-01"},
        FRESH | {"time": "2030-01-01"},
        FRESH | {"subject": "Jon", "time": None},
        FRESH | {"subject": "Mira", "predicate": "unheard of", "reliability": 0},
        FRESH | {"subject": "Tove", "until": "2021-01-01"},
    ]
    queries = [
        {"hits": hits, "scores": [4, 0, -3, -1, 2, 1], "labels": [1, 2, 1, 0, 1, 1]},
        {"hits": hits[2:3], "scores": [1], "labels": [1]},
        {"hits": [], "scores": [], "labels": []},
    ]
    inference = fit_model(method="ranking", queries=queries * 10).inference
    assert inference.diagnostics["queries"] == 20
    assert 0 < inference.beta < 1 and 0 < inference.diagnostics["ndcg_after"] < 1


VALID_QUERY = {"hits": [STALE, FRESH], "scores": [0.9, 0.8], "labels": [0, 1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mcmc"}, "one of map, nuts, vi, ranking"),
        ({"method": "ranking"}, "require each other"),
        ({"queries": TRAINING}, "require each other"),
        ({"iterations": 100}, "iterations requires"),
        ({"method": "ranking", "queries": [VALID_QUERY] * 5}, "At least 20 queries"),
        ({"method": "ranking", "queries": [VALID_QUERY | {"labels": [0, 0]}] * 30}, "above 0, got 0"),
        (
            {"method": "ranking", "queries": [VALID_QUERY, VALID_QUERY | {"labels": [1]}]},
            "query 2: 'labels' must be 2",
        ),
        ({"method": "ranking", "queries": [VALID_QUERY | {"scores": [1, None]}]}, "'scores' must be 2"),
        ({"method": "ranking", "queries": [VALID_QUERY | {"labels": [-1, 1]}]}, "'labels' must be in"),
        ({"method": "ranking", "queries": [VALID_QUERY | {"time": "2020"}]}, "expected a mapping"),
        ({"method": "ranking", "queries": [VALID_QUERY | {"at": "soon"}]}, "query 1: at="),
        ({"method": "ranking", "queries": [VALID_QUERY | {"hits": [STALE] * 201}]}, "201 hits"),
        ({"method": "ranking", "queries": [VALID_QUERY | {"hits": None}]}, "'hits' must be"),
        (
            {"method": "ranking", "queries": [VALID_QUERY | {"hits": [{"text": "a"}] * 2}]},
            "query 1: No fact has a",
        ),
    ],
)
def test_invalid_input_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fit_model(**options)
