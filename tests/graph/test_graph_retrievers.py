"""Every case runs through both frameworks. Only the language model is scripted."""

import json
import random
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest
from langchain_core.language_models import FakeListLLM
from langchain_core.prompts import PromptTemplate
from langchain_core.runnables import RunnablePassthrough
from llama_index.core import MockEmbedding, PropertyGraphIndex
from llama_index.core.graph_stores import SimplePropertyGraphStore
from llama_index.core.graph_stores.types import EntityNode, PropertyGraphStore, Relation
from llama_index.core.llms import CompletionResponse, MockLLM
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import Document
from pydantic import ValidationError

import perishable_langchain
import perishable_llamaindex
from perishable import EventGraph, Freshness, InputError, PerishableWarning, SetupError, verify
from perishable_langchain.graph import GraphRetriever as LangChainRetriever
from perishable_llamaindex.graph import GraphRetriever as LlamaIndexRetriever

TODAY = datetime(2026, 9, 1, tzinfo=UTC)
FRESH, OLD = "2026-08-25", "2020-01-01"
WHERE = "Where is Mira's employer based?"
SENTENCES = {"employer": "{} works at {}.", "headquarters": "{} is based in {}."}


def make_fact(subject, predicate, value, time=FRESH, **metadata):
    text = SENTENCES.get(predicate, f"The {predicate} of {{}} is {{}}.").format(subject, value)
    return {
        "subject": subject,
        "predicate": predicate,
        "value": value,
        "time": time,
        "text": text,
        **metadata,
    }


def make_events(employer=FRESH, headquarters=FRESH):
    return [
        make_fact("Mira", "employer", "Orvik", "2018-01-01"),
        make_fact("Mira", "employer", "Pell", employer),
        make_fact("Mira", "pet", "Biscuit"),
        make_fact("Jon", "employer", "Orvik"),
        make_fact("Orvik", "headquarters", "Lund", "2018-01-01"),
        make_fact("Pell", "headquarters", "Tarn", headquarters),
        make_fact("Tarn", "mayor", "Ada Quill"),
    ]


def make_freshness(**options):
    return Freshness(**{"default_half_life": timedelta(days=365), "clock": lambda: TODAY} | options)


class ScriptedLLM(MockLLM):
    reply: Any = None

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        return CompletionResponse(text=self.reply(prompt))


def make_llm(reply):
    llm = ScriptedLLM()
    llm.reply = reply
    return llm


class LangChain:
    def __init__(self, events, freshness=None, **options):
        self.graph = events if isinstance(events, EventGraph) else EventGraph(events)
        self.retriever = self.make_retriever(self.graph, freshness or make_freshness(), options)

    def make_retriever(self, graph, freshness, options):
        return LangChainRetriever(graph=graph, freshness=freshness, **options)

    def get_hits(self, question=WHERE, **options):
        return [
            {**hit.metadata, "text": hit.page_content} for hit in self.retriever.invoke(question, **options)
        ]

    async def aget_texts(self, question, **options):
        return [hit.page_content for hit in await self.retriever.ainvoke(question, **options)]

    def get_texts(self, question=WHERE, **options):
        return [hit["text"] for hit in self.get_hits(question, **options)]

    def get_verdict(self, answer, question=WHERE, as_of=None, **options):
        verdicts = []
        self.make_guarded_call(answer, {"on_verdict": verdicts.append, **options})(question, as_of=as_of)
        return verdicts[-1]

    def make_guarded_call(self, answer, options):
        inputs = {"facts": self.retriever | perishable_langchain.format_docs, "asked": RunnablePassthrough()}
        chain = inputs | PromptTemplate.from_template("{facts}\n{asked}") | FakeListLLM(responses=[answer])
        return perishable_langchain.guard(chain, **options).invoke


class LlamaIndex(LangChain):
    def make_retriever(self, graph, freshness, options):
        return LlamaIndexRetriever(graph, freshness=freshness, **options)

    def get_hits(self, question=WHERE, **options):
        return [{**hit.metadata, "text": hit.text} for hit in self.retriever.retrieve(question, **options)]

    async def aget_texts(self, question, **options):
        return [hit.text for hit in await self.retriever.aretrieve(question, **options)]

    def make_guarded_call(self, answer, options):
        engine = RetrieverQueryEngine.from_args(self.retriever, llm=make_llm(lambda _: answer))
        return perishable_llamaindex.guard(engine, **options).query


class PropertyGraph(LlamaIndex):
    def __init__(self, graph, freshness=None, **options):
        self.retriever = self.make_retriever(graph, freshness or make_freshness(), options)


@pytest.fixture(params=[LangChain, LlamaIndex])
def app(request):
    return request.param


def get_requested_keys(verdict):
    return [(request.subject, request.predicate) for request in verdict.reacquire]


def test_the_answer_comes_first_with_its_path(app):
    hits = app(make_events()).get_hits()
    assert [hit["text"] for hit in hits[:2]] == ["Pell is based in Tarn.", "Mira works at Pell."]
    path = json.loads(json.dumps(hits[0]["freshness"]))["path"]
    assert [(hop["subject"], hop["value"], hop["status"]) for hop in path] == [
        ("Mira", "Pell", "current"),
        ("Pell", "Tarn", "current"),
    ]
    assert hits[1]["freshness"]["replaced"] == ["Orvik"]
    assert not any("Orvik" in hit["text"] or "Lund" in hit["text"] for hit in hits)


@pytest.mark.parametrize(
    ("question", "first"),
    [
        ("Who is the mayor where mira's employer is based?", "The mayor of Tarn is Ada Quill."),
        ("Who works at the firm based in Tarn?", "Mira works at Pell."),
        ("Who works at Orvik?", "Jon works at Orvik."),
        ("Where is Ada  Quill the mayor?", "The mayor of Tarn is Ada Quill."),
        ("Where was Mira's employer based in 2019?", "Orvik is based in Lund."),
    ],
)
def test_question_selects_the_path(app, question, first):
    assert app(make_events()).get_texts(question)[0] == first


def test_superseded_hop_is_not_traversed_inversely(app):
    assert "Mira works at Orvik." not in app(make_events()).get_texts("Who works at Orvik?")


def test_a_path_joins_two_named_entities(app):
    path = app(make_events()).get_hits("How are Mira and Ada Quill connected?")[0]["freshness"]["path"]
    assert [hop["predicate"] for hop in path] == ["employer", "headquarters", "mayor"]


def test_repeated_word_matches_two_hops(app):
    chain = app(
        [
            make_fact("Mira", "manager", "Jon"),
            make_fact("Jon", "manager", "Ada"),
            make_fact("Ada", "manager", "Bo"),
        ]
    )
    assert chain.get_hits("Who is Mira's manager?")[0]["value"] == "Jon"
    assert chain.get_hits("Who is Mira's manager's manager?")[0]["value"] == "Ada"


async def test_as_of_takes_the_path_of_that_time(app):
    chain = app(make_events())
    then = ["Orvik is based in Lund.", "Mira works at Orvik."]
    assert chain.get_texts(as_of="2018-02-01") == await chain.aget_texts(WHERE, as_of="2018-02-01") == then


def test_k_and_max_hops_bound_the_hits_but_the_best_path_is_whole(app):
    assert len(app(make_events(), k=3).get_hits()) == 3
    assert len(app(make_events(), k=1).get_hits()) == 2
    assert app(make_events(), max_hops=1).get_texts() == [
        "Mira works at Pell.",
        "The pet of Mira is Biscuit.",
    ]


def test_hub_does_not_displace_the_answer(app):
    hub_events = [make_fact(f"P{number}", "employer", "Pell", "2026-08-31") for number in range(2_000)]
    assert (
        app(make_events() + hub_events).get_hits("Who is the mayor where Mira's employer is based?")[0][
            "value"
        ]
        == "Ada Quill"
    )


def test_multi_valued_predicate_returns_every_value_newest_first(app):
    events = [make_fact("Mira", "allergy", "nuts", "2026-01-01"), make_fact("Mira", "allergy", "latex")]
    hits = app(EventGraph.fit(events), make_freshness(multi_valued="allergy")).get_hits("Mira's allergy?")
    assert [hit["value"] for hit in hits] == ["latex", "nuts"]


def test_an_embedder_matches_other_words(app):
    def embed_texts(texts):
        return [[text in ("pet", "dog"), text not in ("pet", "dog")] for text in texts]

    events = [make_fact("Mira", "pet", "Biscuit", "2026-01-01"), make_fact("Mira", "employer", "Pell")]
    assert app(events).get_hits("Who is Mira's dog?")[0]["value"] == "Pell"
    assert app(events, embedder=embed_texts).get_hits("Who is Mira's dog?")[0]["value"] == "Biscuit"


def test_added_event_is_retrieved_and_an_event_without_text_is_formatted_as_a_triple(app):
    chain = app(make_events())
    chain.get_hits()
    chain.graph.add({"subject": "Pell", "predicate": "headquarters", "value": "Voss", "time": "2026-08-30"})
    assert chain.get_texts()[0] == "Pell -> headquarters -> Voss"


def test_a_name_that_is_also_a_word_needs_its_spelling(app):
    chain = app(
        [
            *make_events(),
            make_fact("WHO", "chief", "Tove"),
            make_fact("C++", "chief", "Bo"),
            make_fact("C", "chief", "Al"),
        ]
    )
    assert "Tove" not in [hit["value"] for hit in chain.get_hits("Who is Mira's employer?")]
    assert chain.get_hits("Who is the chief of the WHO?")[0]["value"] == "Tove"
    assert [hit["value"] for hit in chain.get_hits("Who is the chief of C++?")] == ["Bo"]


@pytest.mark.parametrize("min_validity", [0.0, 0.5])
def test_a_fresh_path_passes(app, min_validity):
    assert app(make_events(), min_validity=min_validity).get_verdict("Tarn.").ok


@pytest.mark.parametrize("answer", ["Tarn.", "It is based in Tarn [1].", "Somewhere up north."])
@pytest.mark.parametrize("min_validity", [0.0, 0.5])
@pytest.mark.parametrize(("subject", "predicate"), [("Mira", "employer"), ("Pell", "headquarters")])
def test_one_stale_hop_fails_the_answer_even_if_pruned(app, subject, predicate, min_validity, answer):
    chain = app(make_events(**{predicate: OLD}), min_validity=min_validity)
    assert ("Pell is based in Tarn." in chain.get_texts()) == (not min_validity)
    verdict = chain.get_verdict(answer)
    assert not verdict.ok
    assert get_requested_keys(verdict) == [(subject, predicate)]


def test_a_pruned_hop_fails_a_question_in_other_words(app):
    chain = app(make_events(headquarters=OLD), min_validity=0.5)
    assert not chain.get_verdict("Mira works at Pell, in Oslo.", "In which town is Mira's employer?").ok


@pytest.mark.parametrize("min_validity", [0.0, 0.5])
def test_a_stale_hop_that_is_not_needed_does_not_block(app, min_validity):
    chain = app(make_events(headquarters=OLD), min_validity=min_validity)
    assert chain.get_verdict("Mira works at Pell.", "Who is Mira's employer?").ok


def test_a_stale_hop_fails_an_answer_from_a_path_that_is_not_the_best(app):
    verdict = app(make_events(employer=OLD)).get_verdict(
        "Her pet is Biscuit, kept in Tarn.", "What is Mira's pet?"
    )
    assert get_requested_keys(verdict) == [("Mira", "employer")]


def test_an_unrated_hop_fails_the_answer(app):
    freshness = make_freshness(default_half_life=None, half_lives={"headquarters": timedelta(days=999)})
    with pytest.warns(PerishableWarning):
        assert get_requested_keys(app(make_events(), freshness).get_verdict("Tarn.")) == [
            ("Mira", "employer")
        ]


def test_the_history_confirms_and_supersedes_hops(app):
    freshness = make_freshness()
    chain = app(make_events(employer=OLD), freshness)
    freshness.observe(make_fact("Mira", "employer", "Pell"))
    assert chain.get_verdict("Tarn.").ok
    freshness.observe(make_fact("Mira", "employer", "Secret Ltd", "2026-08-31"))
    assert chain.get_verdict("Tarn.").reacquire[0].status == "superseded"
    assert "Secret" not in repr(chain.get_hits())


def test_a_fetched_fact_reroutes_the_path(app):
    chain = app([*make_events(employer=OLD), make_fact("Voss", "headquarters", "Eik")])
    verdict = chain.get_verdict(
        "Tarn or Eik.", reacquire=lambda _: make_fact("Mira", "employer", "Voss", "2026-09-01")
    )
    assert verdict.ok
    assert verdict.steps[0].evidence[0].fact["text"] == "Voss is based in Eik."


def test_the_guards_as_of_reaches_the_retriever(app):
    assert app(make_events(OLD, OLD)).get_verdict("Tarn.", as_of="2020-02-01").ok


@pytest.mark.parametrize("seed", range(10))
def test_a_hit_is_as_valid_as_the_weakest_hop_of_a_connected_path(seed):
    rng, freshness = random.Random(seed), make_freshness()
    events = [
        make_fact(
            f"N{rng.randrange(8)}",
            rng.choice(["likes", "owes"]),
            f"N{rng.randrange(8)}",
            TODAY - timedelta(age),
        )
        for age in rng.sample(range(900), 30)
    ]
    validity = {}
    for event, event_validity in zip(events, freshness.validity(events), strict=True):
        validity[event["text"]] = max(event_validity, validity.get(event["text"], 0))
    hits = LangChain(events, freshness).get_hits("Who likes or owes N1 or N2?")
    assert hits
    for hit in hits:
        path = hit["freshness"]["path"]
        texts = [make_fact(hop["subject"], hop["predicate"], hop["value"])["text"] for hop in path]
        assert texts[-1] == hit["text"]
        assert 0 < hit["freshness"]["validity"] == pytest.approx(min(map(validity.get, texts)))
        reached = {"N1", "N2"}
        for ends in ({hop["subject"], hop["value"]} for hop in path):
            assert ends & reached
            reached = ends


def test_a_path_stays_within_the_filter_and_the_scope(app):
    events = [event | {"Tenant": "a"} for event in make_events()] + [
        make_fact("Mira", "employer", "Pell", Tenant="b"),
        make_fact("Pell", "headquarters", "Voss", "2026-08-31", Tenant="b"),
    ]
    freshness = make_freshness(scope="tenant")
    assert app(events, freshness, filter={"tenant": "b"}).get_texts() == [
        "Pell is based in Voss.",
        "Mira works at Pell.",
    ]
    hits = app(events, freshness, filter={"tenant": "a"}).get_hits()
    assert (hits[0]["value"], hits[0]["freshness"]["status"]) == ("Tarn", "current")
    assert "Voss" not in repr(hits)
    with pytest.raises(SetupError, match="within one tenant"):
        app(events, freshness).get_hits()
    with pytest.warns(PerishableWarning, match="No event passes the filter"):
        assert app(events, freshness, filter={"tenant": "c"}).get_hits() == []


def test_question_without_an_entity_warns_and_fails_the_guard(app):
    with pytest.warns(PerishableWarning, match="names no entity of the graph.*'Mira'"):
        verdict = app(make_events()).get_verdict("Tarn.", "Where does Zed work?")
    assert "Nothing was found" in verdict.message


def test_invalid_options_raise(app):
    with pytest.raises(InputError, match="The graph is empty"):
        app([]).get_hits()
    with pytest.raises(InputError, match="filter names 'team'"):
        app(make_events(), filter={"team": 1}).get_hits()
    for option in ({"max_hops": 0}, {"max_hop": 2}, {"scores": "distance"}):
        with pytest.raises(ValidationError, match=next(iter(option))):
            app(make_events(), **option)


def build_property_index(employer=FRESH):
    """Return an index of the triples that a scripted model extracts from dated documents."""
    triples = {"Mira has joined": "(Mira, works at, Pell)", "Pell has moved": "(Pell, based in, Tarn)"}
    llm = make_llm(lambda prompt: "\n".join(triple for cue, triple in triples.items() if cue in prompt))
    documents = [
        Document(text="Mira has joined Pell.", metadata={"published": employer, "subject": "Re: news"}),
        Document(text="Pell has moved to Tarn.", metadata={"published": FRESH}),
    ]
    return PropertyGraphIndex.from_documents(
        documents, llm=llm, embed_model=MockEmbedding(embed_dim=4), use_async=False
    )


@pytest.mark.parametrize("min_validity", [0.0, 0.5])
@pytest.mark.parametrize(("employer", "ok"), [(FRESH, True), (OLD, False)])
def test_property_graph_index_is_guarded(employer, ok, min_validity):
    freshness = make_freshness(keys={"time": "published"})
    chain = PropertyGraph(build_property_index(employer), freshness, min_validity=min_validity)
    question = "Where is the firm based that Mira works at?"
    if not min_validity:
        assert chain.get_texts(question) == ["Pell -> Based in -> Tarn", "Mira -> Works at -> Pell"]
    assert chain.get_verdict("Tarn.", question).ok == ok


def make_relation(subject, label, value, **properties):
    return Relation(label=label, source_id=subject, target_id=value, properties=properties)


def test_property_graph_is_reread_and_never_written():
    store = SimplePropertyGraphStore()
    store.upsert_relations(
        [make_relation("Mira", "EMPLOYER", "Orvik", time=OLD), make_relation("Pell", "basedIn", "Tarn")]
    )
    chain = PropertyGraph(store)
    assert chain.get_texts() == ["Mira -> EMPLOYER -> Orvik"]
    store.upsert_relations([make_relation("Mira", "EMPLOYER", "Pell", time=FRESH)])
    saved = store.to_dict()
    first = chain.get_hits()[0]
    assert (first["value"], first["freshness"]["status"]) == ("Tarn", "undated")
    assert store.to_dict() == saved


def test_a_property_graph_keeps_a_triples_first_date_until_the_history_confirms_it():
    store, freshness = SimplePropertyGraphStore(), make_freshness()
    for time in (OLD, FRESH):
        store.upsert_relations([make_relation("Mira", "employer", "Pell", time=time)])
    assert PropertyGraph(store, freshness).get_hits()[0]["freshness"]["status"] == "stale"
    freshness.observe(make_fact("Mira", "employer", "Pell"))
    assert PropertyGraph(store, freshness).get_hits()[0]["freshness"]["status"] == "current"


def test_any_store_is_read_through_the_common_interface():
    inner = SimplePropertyGraphStore()
    inner.upsert_nodes([EntityNode(name="Mira")])
    inner.upsert_relations([make_relation("Mira", "employer", "Pell", time=FRESH)])
    methods = {name: getattr(inner, name) for name in PropertyGraphStore.__abstractmethods__}
    store = type("Store", (PropertyGraphStore,), methods)()
    assert PropertyGraph(store).get_texts() == ["Mira -> employer -> Pell"]


def test_empty_or_undated_property_graph_raises():
    with pytest.raises(InputError, match="The graph is empty"):
        PropertyGraph(SimplePropertyGraphStore()).get_hits()
    with pytest.raises(InputError, match=r"No fact has a date.*'published'"):
        PropertyGraph(build_property_index()).get_hits()
    with pytest.raises(InputError, match="graph is a list"):
        PropertyGraph(make_events())


def test_every_hop_is_checked_against_the_guards_own_thresholds(app):
    verdict = app(make_events(employer=OLD, headquarters=OLD)).get_verdict("Tarn.")
    assert sorted(get_requested_keys(verdict)) == [("Mira", "employer"), ("Pell", "headquarters")]
    (hops,) = (step.evidence for step in app(make_events()).get_verdict("Tarn.").steps)
    for predicate in ("employer", "headquarters"):
        assert [request.predicate for request in verify([hops], {predicate: 1.0}).reacquire] == [predicate]
