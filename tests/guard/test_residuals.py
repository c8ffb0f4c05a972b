"""Answers that use a passing fact and may also depend, implicitly, on a failing one."""

import pytest

from perishable.guard.attribution import Attributor
from perishable.guard.steps import split_steps
from support.attribution_data import read_mixed_answers, score_mixed_answers

ROWS = [
    ("The Aria headset costs 120 dollars a month.", "Aria", "price", "120 dollars"),
    ("The Bolt mouse weighs 95 g.", "Bolt", "weight", "95 g"),
    ("The Bolt mouse costs 34.95 dollars a month.", "Bolt", "price", "34.95 dollars"),
    ("The rebate on the Aria headset is 20%.", "Aria", "rebate", "20%"),
    ("Gift wrapping is offered for the Bolt mouse.", "Bolt", "gift wrapping", "offered"),
    ("Repairs for the Bolt mouse are done on Mondays.", "Bolt", "repair days", "Mondays"),
]
FACTS = [dict(zip(("text", "subject", "predicate", "value"), row, strict=True)) for row in ROWS]
PASSING = {0, 1}
BOLT_PRICE, REBATE, WRAPPING, REPAIRS = range(2, 6)
PRICE_QUESTION, WEIGHT_QUESTION = "What does the Aria cost?", "What does the Bolt weigh?"


def find_failing(question, output, facts=FACTS, passing=PASSING):
    attributions = Attributor(facts, question=question, passing=passing).used_by(split_steps(output))
    return set().union(*attributions) - passing


@pytest.mark.parametrize(
    ("question", "output", "expected"),
    [
        (PRICE_QUESTION, "$120, which is $85.05 more.", BOLT_PRICE),
        (PRICE_QUESTION, "It lists at $120, so you pay $96.", REBATE),
        (PRICE_QUESTION, "$120, and you get a fifth back.", REBATE),
        (PRICE_QUESTION, "$120, far more than the Bolt.", BOLT_PRICE),
        (WEIGHT_QUESTION, {"weight_g": 95, "price_cents": 3495}, BOLT_PRICE),
        (WEIGHT_QUESTION, "95 g, for about $35.", BOLT_PRICE),
        (WEIGHT_QUESTION, "95 g, for £27 or so.", BOLT_PRICE),
        (WEIGHT_QUESTION, "95 g. Repairs happen early in the week.", REPAIRS),
        ("Which is cheaper, Aria or Bolt?", "The other one, since Aria is $120.", BOLT_PRICE),
        ("What does the Bolt weigh, and when are repairs done?", "95 g; los lunes.", REPAIRS),
        ("Is there gift wrapping for the Bolt, and what does it weigh?", "Gift wrapping ✅, 95 g", WRAPPING),
        ("Can I afford the Bolt?", "<think>It is 34.95, so yes.</think>Buy it, it weighs 95 g.", BOLT_PRICE),
    ],
)
def test_unexplained_content_is_attributed_to_the_failing_fact(question, output, expected):
    assert expected in find_failing(question, output)


@pytest.mark.parametrize(
    ("question", "output"),
    [
        (PRICE_QUESTION, "$120 a month, or $1,440 a year."),
        (PRICE_QUESTION, "$120, so $360 for 3 people."),
        (PRICE_QUESTION, "$120. The rebate I found is outdated, so I have left it out."),
        (WEIGHT_QUESTION, "95 g, or 0.095 kg. It lasts 35 hours."),
        (WEIGHT_QUESTION, "95 g. A lighter cable is offered too."),
        (WEIGHT_QUESTION, "95 g. It makes a good gift. Do you want to know what it costs a month?"),
        (WEIGHT_QUESTION, "<think>The price, 34.95, is stale.</think>The Bolt weighs 95 g."),
        ("What does the Bolt weigh, and when are repairs done?", "95 g. Sorry, I cannot confirm the rest."),
    ],
)
def test_answer_that_passing_facts_explain_uses_no_failing_fact(question, output):
    assert find_failing(question, output) == set()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("charge(dollars: 34.95)", {BOLT_PRICE}),
        ("charge(cents: 3495)", {BOLT_PRICE}),
        ("charge(dollars: 154.95; items: 120)", {BOLT_PRICE}),
        ("get_price(product: Bolt)", set()),
        ("search(query: price of the Bolt mouse; k: 5)", set()),
        ("update(subject: Bolt; predicate: price)", set()),
    ],
)
def test_tool_call_depends_on_a_value_but_not_on_its_keys(call, expected):
    assert find_failing("Charge me the price of the Bolt.", call) == expected


POLICY = (
    "Travel policy. Employees may book economy fares without approval. The daily meal allowance is {} euros. "
    "Receipts {} be submitted within 40 days. Managers approve claims. Hotels are booked by the travel desk."
)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Employees may book economy fares without approval.", set()),
        ("You can book an economy fare, and the travel desk handles hotels.", set()),
        ("Yes.", set()),
        (POLICY.format(55, "must"), set()),
        ("You get 55 euros a day for meals.", set()),
        ("You get 40 euros a day for meals.", {0}),
        ("Receipts must be submitted within 40 days.", set()),
        ("Receipts may be submitted within 40 days.", {0}),
        ("Within 40 days is when receipts may be submitted.", {0}),
        ("Within 40 days is when receipts must be submitted.", set()),
        ("Hand in your receipts no later than 40 days afterwards.", set()),
    ],
)
def test_current_chunk_explains_what_it_shares_with_an_old_copy(output, expected):
    chunks = [{"text": POLICY.format(40, "may")}, {"text": POLICY.format(55, "must")}]
    assert find_failing("What is the travel policy?", output, chunks, {1}) == expected


def test_accuracy_on_the_tuning_answers_does_not_regress():
    stale_passed, fresh_rejected = score_mixed_answers(read_mixed_answers("tuning"))
    assert stale_passed <= 0.02
    assert fresh_rejected <= 0.05


def test_numbers_in_unrelated_sentences_of_a_passage_are_not_operands():
    passage = (
        "Book all trips through the travel portal at least two weeks ahead. The daily meal allowance is 55 "
        "euros. Alcohol is not reimbursed. Submit receipts after your return, using the expense tool. "
        "Fly economy class unless your director approves an upgrade in writing."
    )
    facts = [{"text": passage}, {"text": "The basement garage costs 30 euros per month."}]
    question = "What is the meal allowance?"
    assert find_failing(question, "It is €55 (about $60).", facts, {0}) == set()
    assert find_failing(question, "It is €55, so €85 with the car.", facts, {0}) == {1}


@pytest.mark.parametrize("prefix", ["", POLICY.format(55, "must")])
def test_quotation_of_the_current_chunk_is_not_attributed_to_a_longer_old_sentence(prefix):
    sentence = "The file has a {}link to a page, but the target is not found among the documents."
    chunks = [{"text": f"{prefix} {sentence.format(word)}"} for word in ("relative ", "")]
    assert find_failing("What does the warning say?", sentence.format(""), chunks, {1}) == set()
    assert find_failing("What does the warning say?", sentence.format("relative "), chunks, {1}) == {0}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("The daily meal allowance is 40.", "The daily meal allowance is 40.50."),
        ("Employees may bring dogs on Fridays.", "No employees may bring dogs on Fridays."),
    ],
)
def test_old_sentence_inside_a_different_current_one_is_attributed(old, new):
    facts = [{"text": old}, {"text": new}]
    assert find_failing("What is the rule?", old, facts, {1}) == {0}
    assert find_failing("What is the rule?", new, facts, {1}) == set()


def test_sentence_about_another_subject_does_not_vouch_for_a_quotation():
    sentence = "The daily meal allowance is 40 euros."
    facts = [{"text": f"{city} office. {sentence}"} for city in ("Oslo", "Lisbon")]
    assert find_failing("What is the allowance in Oslo?", sentence, facts, {1}) == {0}
    assert find_failing("What is the allowance in Lisbon?", sentence, facts, {1}) == set()


def test_temperature_on_another_scale_is_attributed():
    facts = [{"text": "The Lido pool is 25 m long."}, {"text": "The Lido pool is heated to 28°C."}]
    assert find_failing("How long is the Lido pool?", "25 m, and a pleasant 82°F.", facts, {0}) == {1}


def test_quotation_of_a_passing_note_depends_on_no_other():
    texts = ["Ivo and his wife, Una, have two children.", "Ivo Rask, the mayor of Tarn, has three children."]
    facts = [{"text": text} for text in texts]
    assert find_failing("How many children does the mayor, Ivo Rask, have?", texts[0], facts, {0}) == set()
