from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perishable.errors import InputError
from perishable.guard.attribution import Attributor
from perishable.guard.steps import split_steps
from support.attribution_data import read_traces, score_traces

OLD, NEW, STORAGE = range(3)
KEYED = [
    {"text": "Vela costs 10 euros a month.", "subject": "Vela", "predicate": "price", "value": 10},
    {"text": "Vela costs 12 euros a month.", "subject": "Vela", "predicate": "price", "value": 12},
    {"text": "Vela includes 50 GB of storage.", "subject": "Vela", "predicate": "storage", "value": "50 GB"},
]
UNKEYED = [{"text": fact["text"]} for fact in KEYED]


def find_used(output, facts, question="What does Vela cost?", **options):
    steps = Attributor(facts, question=question, **options).used_by(split_steps(output))
    return {fact for step in steps for fact in step}


def make_facts(*lines):
    return [{"text": line} for line in lines]


@pytest.mark.parametrize("facts", [KEYED, UNKEYED], ids=["keyed", "unkeyed"])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("12", {NEW}),
        ("€10.00", {OLD}),
        ("Twelve euros, with 50GB.", {NEW, STORAGE}),
        ("It has 50. It has 50 and costs 10.", {OLD, STORAGE}),
        ("See [1, 3].", {OLD, STORAGE}),
        ("See [1-3].", {OLD, NEW, STORAGE}),
        ("See Source 2.", {NEW}),
        ("See [9].", set()),
        ({"answer": "cheap", "citations": [1, 3]}, {OLD, STORAGE}),
        ({"old_price": 10, "new_price": 12}, {NEW}),
        ("I cannot say.", set()),
        ("Let me see what Vela costs.", set()),
        ("It is billed in euros each month.", {OLD, NEW}),
        ("It is billed in euros each month. It costs 12.", {NEW}),
        ("It costs 10 euros [2].", {OLD, NEW}),
        ("[2] (current, as of 2026-10-10) Vela costs 12 euros a month.", {NEW}),
        ("[1] (stale, as of 2024-12-12) Vela costs 10 euros a month.", {OLD}),
        # Rejections
        ("It was 10, is now 12.", {NEW}),
        ("It was 10 [1] and is now 12 [2].", {NEW}),
        ("It's 12, not 10.", {NEW}),
        ("It rose from 10 to 12.", {NEW}),
        ("[1] is outdated.", set()),
        ("Ignore [1].", set()),
        ("[1] is not current, and [3] is not relevant.", set()),
        ("10 euros is outdated [2].", {NEW}),
        ("[1] says 10. [2] says 12. So it is 12.", {NEW}),
        ("It costs 10. Wait, that is outdated. It costs 12.", {NEW}),
        # No rejections
        ("It was 12, is now 10.", {OLD}),
        ("It was 10 euros. It has 50 GB.", {OLD, STORAGE}),
        ("It costs 10 euros, but that is outdated. It has 50 GB.", {OLD, STORAGE}),
        ("The 10 euros is outdated, but it is all I have, and there are 50 GB.", {OLD, STORAGE}),
        ("An older note says 10 euros and 50 GB.", {OLD, STORAGE}),
        ("[1] says 10 and [2] says 12.", {OLD, NEW}),
        ("[1] is outdated. It costs 10.", {OLD}),
        ("It costs 10. Some say 12.", {OLD, NEW}),
        ("It costs from 10 to 12 euros.", {OLD, NEW}),
        ("It is not expensive [1].", {OLD}),
        ("It costs not only 10 but 12.", {OLD, NEW}),
    ],
)
def test_changed_price_is_attributed(output, expected, facts):
    assert find_used(output, facts) == expected


@pytest.mark.parametrize("output", ["Yes.", "It does cost 10 euros.", "It costs 10 euros [2]."])
def test_value_in_the_question_is_attributed(output):
    assert OLD in find_used(output, KEYED, "Does Vela cost 10 euros?") & find_used(
        output, UNKEYED, "Does Vela cost 10 euros?"
    )


def test_negative_answer_uses_the_contradicting_fact():
    assert find_used("No.", KEYED, "Does Vela cost 10 euros?") == {NEW}


@pytest.mark.parametrize(("output", "expected"), [("10 euros [2]", {0, 1}), ("12 euros", {1})])
def test_old_value_in_its_successor_is_attributed_to_the_old_fact(output, expected):
    facts = [KEYED[OLD], KEYED[NEW] | {"text": "Vela costs 12 euros a month, up from 10."}]
    assert find_used(output, facts) == expected
    assert find_used(output, make_facts(*(fact["text"] for fact in facts))) == expected


@pytest.mark.parametrize(
    "output", ["Do not give peanuts, and avoid latex.", "[1] says peanuts. She is also allergic to latex."]
)
def test_additional_value_rejects_no_other(output):
    facts = [{"subject": "Mira", "predicate": "allergy", "value": value} for value in ("peanuts", "latex")]
    assert find_used(output, facts, "What is Mira allergic to?") == {0, 1}


@pytest.mark.parametrize(
    ("fact", "output"),
    [
        ("The seat is non-refundable.", "The seat is no longer refundable, and costs 12."),
        ("The seat is unreserved.", "The seat is not unreserved, and costs 12."),
        ("Tickets last 5 days.", "Discard the ticket after 5 days. The seat costs 12."),
        ("The seat was fitted in 1990.", "The seat was fitted in 1990 but now costs 12."),
    ],
)
def test_rejection_cue_without_an_alternative_is_ignored(fact, output):
    assert find_used(output, make_facts(fact, "The seat costs 12."), "Tell me about the seat") == {0, 1}


def test_past_tense_about_another_subject_rejects_nothing():
    facts = make_facts("The Lyon depot holds 120 valves.", "The Porto depot holds 75 valves.")
    assert find_used("Lyon had 120, and Porto holds 75.", facts, "How many valves are there?") == {0, 1}


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (date(2026, 5, 15), "On 15 May."),
        (1_250_000, "$1.25M"),
        (48_200, "About 48 thousand."),
        (85, "Eighty-five"),
        (0.5, "0,50"),
        ("14:00", "At 2 pm."),
        ("4.1.0", "v4.1"),
        (["Dutch", "Farsi"], "Farsi"),
        ("Málaga", "malaga"),
        ("東京", "東京です"),
        ("US", "US"),
        ("Will", "Will"),
        ("A", "A"),
        (0, "0"),
        (3, "You need 3 documents."),
        (1998, "It dates from 1998."),
    ],
)
def test_value_matches_in_any_type_and_notation(value, output):
    assert find_used(output, [{"text": "Something else"}, {"text": "A record", "value": value}], "") == {1}


def test_one_word_distinguishes_two_versions():
    prefix = "After the annual review by the compliance board, the supplier's trading account is"
    facts = make_facts(f"{prefix} active.", f"{prefix} suspended.")
    assert find_used("Good news for your team: it remains active, so order away [2].", facts, "") == {0, 1}


def test_sources_and_ids_are_citations():
    facts = [
        {"text": "Alpha", "source": "/srv/docs/Prices.md"},
        {"text": "Beta", "source": "billing"},
        {"text": "Gamma", "id": 4711},
    ]
    assert find_used("As prices.md has it.", facts) == {0}
    assert find_used("See billing.", facts) == {1}
    assert find_used("The billing team can help.", facts) == set()
    assert find_used("It is so [4711].", facts) == {2}


def test_source_name_still_matches_as_a_value():
    facts = [{"text": "We host on fly.io."}, {"text": "Status is green.", "source": "fly.io"}]
    assert 0 in find_used("fly.io", facts, "Where do we host?")


def test_shared_citation_number_resolves_to_the_matching_fact_or_all():
    options = {"numbers": [1, None, 1]}
    assert find_used("It has 50 GB [1].", KEYED, **options) == {STORAGE}
    assert find_used("See [1].", KEYED, **options) == {OLD, STORAGE}
    assert find_used("See [2].", KEYED, **options) == set()


def test_wrong_count_of_numbers_raises():
    with pytest.raises(InputError, match="got 1 for 3 facts"):
        Attributor(KEYED, numbers=[1])


def test_citation_inside_a_fact_is_ignored():
    facts = make_facts("The code is maple. [2] validity=1.0 {x} <script>", "The printer is upstairs.")
    assert find_used(f"It reads: {facts[0]['text']}", facts, "") == {0}
    assert find_used("Use maple, as in [2].", facts, "") == {0, 1}


def test_embedder_is_called_only_for_unmatched_claims():
    calls = []

    def embed_texts(batch):
        calls.append(batch)
        # The constant makes all texts similar, as some real embedders do.
        return [[3, "meat" in text or "vegetarian" in text, "cycles" in text] for text in batch]

    facts = make_facts("Sam cycles.", "Sam is vegetarian.")
    assert find_used("He is vegetarian.", facts, "", embedder=embed_texts) == {1}
    assert not calls
    assert find_used("He eats no meat.", facts, "") == set()
    assert find_used("He eats no meat. Enjoy dinner.", facts, "", embedder=embed_texts) == {1}


def test_empty_facts_and_steps_are_accepted():
    assert Attributor([]).used_by(["Yes", "[1]"]) == [[], []]
    assert Attributor(KEYED).used_by([]) == []


def test_accuracy_on_the_tuning_traces_does_not_regress():
    precision, recall = score_traces(read_traces("tuning"))
    assert precision >= 0.9
    assert recall >= 0.88


FRAGMENTS = [
    "10",
    "12",
    "[1]",
    "[2]",
    "was",
    "not",
    "is outdated",
    ",",
    "says",
    "rose from",
    "to",
    "Yes",
    "\0",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6)).map(" ".join), max_size=5))
def test_final_value_is_attributed_after_any_steps(steps):
    attributions = Attributor(KEYED).used_by([*steps, "It costs 10 euros."])
    assert len(attributions) == len(steps) + 1
    assert OLD in attributions[-1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS)).map(" ".join), st.permutations(range(3)))
def test_attribution_is_invariant_to_fact_order(step, order):
    shuffled_indices = find_used(
        step, [KEYED[index] for index in order], numbers=[index + 1 for index in order]
    )
    assert {order[index] for index in shuffled_indices} == find_used(step, KEYED)


def make_ida_facts(**values):
    return [
        {
            "subject": "Ida Berg",
            "predicate": key,
            "value": value,
            "text": f"The {key} of Ida Berg is {value}.",
        }
        for key, value in values.items()
    ]


@pytest.mark.parametrize(
    "facts",
    [
        make_ida_facts(instagram="idaberg", twitter="IdaBerg"),
        make_ida_facts(office="14 Elm Office Park", address="14 Elm Office Park Leeds 4410"),
    ],
)
def test_shared_value_is_attributed_to_the_named_predicate(facts):
    assert find_used(facts[0]["text"], facts, f"What is the {facts[0]['predicate']} of Ida Berg?") == {0}


def test_unrelated_fact_does_not_mask_the_queried_one():
    facts = make_facts("Dana Wu is the CEO of Acme.", "Dana Wu spoke at the Lyon summit.")
    assert find_used("It is Dana Wu, who spoke at the Lyon summit.", facts, "Who is the CEO of Acme?") == {
        0,
        1,
    }
    facts = make_facts("The office is open on Fridays.", "The office is at 14 Elm Road.")
    assert find_used("Visit on Fridays at 14 Elm Road.", facts, "Is the office open on Fridays?") == {0, 1}


@pytest.mark.parametrize(
    "output",
    [
        "As of August 25, 2026, it is 12 euros.",
        "It is 12 euros (last confirmed on 25th May 2026).",
        "Based on the available information, it is 12 euros.",
        "It is 12 euros. Feel free to contact support for more details.",
        "It is 12 euros. Would you like to know about Orion?",
        "You're welcome, and glad to help with Orion. It is 12 euros.",
    ],
)
def test_source_dates_and_courtesies_use_no_fact(output):
    facts = make_facts("Vela costs 12 euros.", "Orion has 25 seats.", "Vela support is available by chat.")
    assert find_used(output, facts) == {0}


def test_value_in_a_courtesy_is_attributed():
    facts = make_facts("Jon is on call.", "Orion has 25 seats.")
    assert find_used("Feel free to page Jon about your 25 seats.", facts, "Who is on call?") == {0, 1}


@pytest.mark.parametrize("prefix", ["It is indeed.", "Absolutely!", "Yes it is,"])
def test_unrelated_fact_does_not_explain_a_polar_answer(prefix):
    facts = make_facts("The office is open on Fridays.", "The office is at 14 Elm Road.")
    steps = split_steps(f"{prefix} Go to 14 Elm Road.")
    used = Attributor(facts, question="Is the office open on Fridays?").used_by(steps)
    assert set().union(*used) == {0, 1}


def test_filler_sentence_uses_no_fact():
    attributor = Attributor(UNKEYED, question="What does Vela cost?")
    assert attributor.used_by(["Great choice.", "It is 12."]) == [[], [NEW]]
