"""The top k equals an independent brute-force ranking of the corpus."""

from datetime import datetime

import numpy as np
import pytest

from support.stores import (
    HALF_LIVES,
    NOW,
    QUESTION,
    STORES,
    format_past_time,
    make_fact,
    make_freshness,
    make_passage,
)


def make_corpus(rng):
    items = []
    for number in range(30):
        subject, predicate = f"s{number // 2}", ("price", "city")[number % 2]
        centre, versions = rng.uniform(0.1, 0.9), rng.choice([1, 2, 3, 12], p=[0.3, 0.3, 0.3, 0.1])
        for age in rng.choice(np.arange(3, 600), versions, replace=False).tolist():
            cosine = centre + rng.uniform(-0.05, 0.05) if rng.random() < 0.6 else rng.uniform(-0.5, 0.95)
            tenant = str(rng.choice(["a", "b"]))
            items.append(
                make_fact(subject, f"v{rng.integers(3)}", age, float(cosine), predicate, tenant=tenant)
            )
    for number in range(30):
        items.append(
            make_passage(
                f"note {number}", int(rng.integers(3, 300)), rng.uniform(0, 0.9), tenant="ab"[number % 2]
            )
        )
    return [items[index] for index in rng.permutation(len(items))]


def rank_by_brute_force(items, day_offset, k, alpha=None, beta=None, min_validity=0):
    def get_age(item):
        return (NOW - datetime.fromisoformat(item.metadata["time"])).days - day_offset

    concepts = {}
    for item in items:
        if get_age(item) >= 0:
            concepts.setdefault(
                (item.metadata.get("subject", item.text), item.metadata["predicate"]), []
            ).append(item)
    scored = []
    for (_, predicate), versions in concepts.items():
        newest, relevance = min(versions, key=get_age), max(version.cosine for version in versions)
        validity = 0.5 ** (get_age(newest) / HALF_LIVES[predicate])
        if alpha is not None:
            score = max(relevance, 0) ** alpha * validity**beta
        else:
            score = relevance - (predicate == "note") * 0.02 * abs(relevance) * (1 - validity)
        if validity >= min_validity:
            scored.append((score, validity, newest.text))
    return [text for *_, text in sorted(scored, reverse=True)[:k]]


@pytest.mark.parametrize("name", [*STORES, "langchain faiss dot", "llamaindex faiss IDMap2,Flat"])
def test_top_k_equals_brute_force_ranking(make_app, monkeypatch, name):
    rng = np.random.default_rng(list(name.encode()))
    items = make_corpus(rng)
    app = make_app(name, items)
    if name.endswith(("dot", "Flat")):  # as a large index is searched
        monkeypatch.setattr("perishable.retrieval.backends.faiss.SCAN_FRACTION", 1)
        monkeypatch.setattr("perishable.retrieval.backends.faiss.MAX_SCAN_COUNT", 30)
    for _ in range(16):
        k, day_offset = int(rng.integers(1, 7)), rng.choice([0, 0, 100.5, 400.5])
        options = [{}, {}, {"alpha": 1, "beta": 1}, {"alpha": 2, "beta": 0.3}, {"min_validity": 0.45}][
            rng.integers(5)
        ]
        tenant = None if name.startswith("llamaindex faiss") else rng.choice([None, "a"])
        arguments = app.make_filter(tenant) if tenant else {}
        retriever = app.make_retriever(
            freshness=make_freshness(scope=()),
            k=k,
            fetch_k=int(rng.integers(1, 12)),
            search_kwargs=arguments,
            **options,
        )
        hits = app.retrieve(retriever, as_of=format_past_time(day_offset) if day_offset else None)
        visible = [item for item in items if tenant in (None, item.metadata["tenant"])]
        assert [hit.text for hit in hits] == rank_by_brute_force(visible, day_offset, k, **options), (
            k,
            day_offset,
            options,
            tenant,
        )
        assert not any(hit.capped for hit in hits)


@pytest.mark.parametrize("name", ["langchain faiss", "langchain chroma", "llamaindex qdrant"])
@pytest.mark.parametrize("keeps_passages", [False, True])
def test_results_do_not_depend_on_earlier_queries(make_app, name, keeps_passages):
    rng = np.random.default_rng(list(name.encode()))
    items = [item for item in make_corpus(rng) if keeps_passages or "subject" in item.metadata]
    app, freshness = make_app(name, items), make_freshness(scope=())
    retriever, reduced_count = app.make_retriever(freshness=freshness), 0
    for _ in range(25):
        app.table.vectors[QUESTION] = app.table.vectors[items[rng.integers(len(items))].text]
        options = {"k": int(rng.integers(1, 4)), "as_of": rng.choice([None, None, format_past_time(200.5)])}
        reduced_count += retriever._cache.needs_few_hits
        expected = app.retrieve(app.make_retriever(freshness=freshness), **options)
        assert [hit.metadata for hit in app.retrieve(retriever, **options)] == [
            hit.metadata for hit in expected
        ]
    assert keeps_passages or reduced_count > 10
