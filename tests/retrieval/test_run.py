"""Merging fetched facts into a search's hits."""

from perishable.facts.schema import Schema
from perishable.facts.table import Fact
from perishable.retrieval.run import Refresh, merge_refreshed, select_facts

OLD = "Staff accrue 18 days of annual leave."
TEXTS = [
    *(f"Section {number} covers parking." for number in range(9)),
    "Staff accrue 20 days of annual leave.",
]
REFRESH = Refresh(
    tuple(Fact({"text": text}) for text in TEXTS), (OLD,), document={"source": "a.md", "team": "x"}
)


def test_revision_of_the_failing_chunk_ranks_first_without_shared_question_terms():
    assert select_facts(REFRESH, [OLD], "How much vacation do I get?")[0]["text"] == TEXTS[-1]


def test_new_chunk_that_matches_the_question_ranks_first_without_a_predecessor():
    assert select_facts(REFRESH, ["Something unrelated."], "What is in section 7?")[0]["text"] == TEXTS[7]


def test_embedder_ranks_the_chunks_if_there_is_one():
    selected = select_facts(
        REFRESH, [OLD], "What is in section 7?", lambda texts: [3, 9, 1, 8, 7, 0, 0, 2, 0, 0]
    )
    assert [fact["text"] for fact in selected] == [TEXTS[index] for index in (1, 3, 4, 0)]


def test_only_hits_of_the_same_document_and_scope_are_replaced():
    metadata = [
        {"source": "b.md", "team": "x"},
        {"source": "a.md", "team": "x"},
        {"source": "a.md", "team": "y"},
    ]
    facts, relevance, indices = merge_refreshed([OLD] * 3, metadata, [0.9, 0.8, 0.7], [REFRESH], Schema(), "")
    assert (facts[0]["text"], set(relevance), indices) == (TEXTS[-1], {0.8}, [0, 2])
    assert merge_refreshed([OLD], metadata[2:], [0.7], [REFRESH], Schema(), "") == ([], [], [0])
