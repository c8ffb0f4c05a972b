"""Version selection among document chunks, in both frameworks, sync and async."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest

from perishable import Freshness
from support.apps import LangChainApp, LlamaIndexApp
from support.handbook import HOTEL_QUESTION, POLICY, get_now, make_chunk, make_html_page, make_paragraph

OLD, NEW = "2025-10-01", "2026-07-01"
OLD_POLICY, NEW_POLICY = POLICY.format(90), POLICY.format(120)


def build_app(app_class, is_async, *chunks, **options):
    """Return an app whose store ranks `chunks` in the order given."""
    notes = [(chunk.pop("text"), 0.9 - 0.05 * index, chunk) for index, chunk in enumerate(map(dict, chunks))]
    return app_class(notes, Freshness(clock=get_now, **options), is_async)


@pytest.fixture(
    params=[(LangChainApp, False), (LangChainApp, True), (LlamaIndexApp, False), (LlamaIndexApp, True)],
    ids=["langchain", "langchain-async", "llamaindex", "llamaindex-async"],
)
def make_app(request):
    return partial(build_app, *request.param)


def get_texts(app, question=HOTEL_QUESTION, **options):
    return [hit.text for hit in app.retrieve_hits(question, **options)]


def get_statuses(*chunks, **options):
    return [evidence.status for evidence in Freshness(clock=get_now, **options).assess(chunks)]


@pytest.mark.parametrize(
    ("old_source", "new_source"),
    [
        ("expenses.md", "expenses.md"),
        ("expenses_final.pdf", "expenses_v2.pdf"),
        ("archive/2025/costs.md", "costs.md"),
        ("expense.md", "policies/money.md"),
        ("costs.md", "docs/costs.md"),
        ("/tmp/tmpk3_x9abq.pdf", "/tmp/tmpzzqwert1.pdf"),
        ("upload-9f3c2ab41d.md", "upload-77120934.md"),
        ("upload-17", "upload-42"),
        ("uploads/17/costs.pdf", "uploads/42/costs.pdf"),
        ("costs (1).pdf", "costs (2).pdf"),
        ("costs_2025-10-01.pdf", "costs_2026-07-01.pdf"),
        ("costs-v1.9.pdf", "costs-v1.10.pdf"),
        ("costs-9f3c2ab41d.md", "costs-1782864000.md"),
    ],
)
def test_newer_copy_replaces_the_older(make_app, old_source, new_source):
    chunks = make_chunk(OLD_POLICY, old_source, OLD), make_chunk(NEW_POLICY, new_source, NEW)
    app = make_app(*chunks, default_half_life=timedelta(days=900))
    assert get_texts(app) == get_texts(app, "Is a hotel night 90 euros?") == [NEW_POLICY]
    assert get_texts(app, as_of="2026-01-01") == [OLD_POLICY]


@pytest.mark.parametrize(
    "template",
    [
        "差旅规定。五小时以内的行程优先乘坐火车。每晚住宿费上限为{}欧元。报销款随下月工资发放。",
        "Правила расходов. Ночь в гостинице может стоить {} евро. Выплата приходит с зарплатой.",  # noqa: RUF001
    ],
)
def test_supersession_works_in_any_script(make_app, template):
    app = make_app(
        make_chunk(template.format(90), "a_v1.md", OLD), make_chunk(template.format(120), "a_v2.md", NEW)
    )
    assert get_texts(app, template[:25]) == [template.format(120)]


def test_successor_across_shifted_boundaries_is_the_chunk_that_answers(make_app):
    first, second, third = (make_paragraph(seed) for seed in range(3))
    old = make_chunk(f"{first} A hotel night may cost 90 euros.", "a.md", OLD)
    new = [f"{third} {first}", f"A hotel night may cost 120 euros. {second}"]
    assert get_texts(make_app(old, *(make_chunk(text, "a.md", NEW) for text in new))) == new[::-1]


@pytest.mark.parametrize("question", [HOTEL_QUESTION, "What may a hotel night cost in Tarn?"])
@pytest.mark.parametrize("sources", [("tarn/costs.md", "pell/costs.md"), ("upload-1.md", "upload-2.md")])
def test_siblings_from_one_template_both_stand(make_app, question, sources):
    texts = [f"Tarn branch. {OLD_POLICY}", f"Pell branch. {NEW_POLICY}"]
    hits = make_app(*map(make_chunk, texts, sources, [OLD, NEW], strict=True)).retrieve_hits(question)
    assert [(hit.text, hit.status) for hit in hits] == [(text, "current") for text in texts]


@pytest.mark.parametrize(
    "sources",
    [
        ("costs.md", "contractors/costs.md"),
        ("costs-interns.md", "costs.md"),
        ("costs.us.md", "costs.uk.md"),
        ("section-4.1.md", "section-4.2.md"),
    ],
)
def test_a_document_and_its_variant_both_stand(sources):
    assert (
        get_statuses(*map(make_chunk, (OLD_POLICY, NEW_POLICY), sources, (OLD, NEW), strict=True))
        == ["current"] * 2
    )


@pytest.mark.parametrize("amount", ["500,000", "500.50"])
def test_a_longer_number_does_not_confirm_its_prefix(amount):
    texts = [f"The maximum budget for a team event is {number}." for number in (500, amount)]
    assert get_statuses(*map(make_chunk, texts, ["budget.md"] * 2, (OLD, NEW), strict=True)) == [
        "superseded",
        "current",
    ]


@pytest.mark.parametrize(
    "chunk",
    [
        make_chunk("How do I book leave? Use the portal.", "Leave", NEW, title="Leave"),
        make_chunk("Use the portal.", "confluence", NEW, page_id=12, role="admin"),
        make_chunk(NEW_POLICY * 2, "hr/expenses", NEW),
    ],
)
def test_page_that_resembles_a_message_is_rated(chunk):
    assert get_statuses(chunk) == ["current"]


def test_siblings_that_only_their_paths_name_both_stand(make_app):
    app = make_app(make_chunk(OLD_POLICY, "tarn/costs.md", OLD), make_chunk(NEW_POLICY, "pell/costs.md", NEW))
    assert get_texts(app) == [NEW_POLICY, OLD_POLICY]
    assert get_texts(app, "What may a hotel night cost in Tarn?") == [OLD_POLICY, NEW_POLICY]


@pytest.mark.parametrize(
    ("sources", "question"),
    [
        (("tarn/costs.md", "pell/costs.md"), "What may a hotel night cost in Tarn?"),
        (("reports/2024.md", "reports/2025.md"), "What could a hotel night cost in 2024?"),
    ],
)
def test_the_sibling_whose_path_the_question_names_is_first(make_app, sources, question):
    app = make_app(make_chunk(NEW_POLICY, sources[1], NEW), make_chunk(OLD_POLICY, sources[0], NEW))
    assert get_texts(app, question) == [OLD_POLICY, NEW_POLICY]


def test_a_text_model_cannot_let_one_issue_replace_another(make_app):
    def supersede_oldest(passages, query):
        old, new = sorted(passages, key=lambda passage: passage.time)
        old.supersede(new)

    app = make_app(
        make_chunk(OLD_POLICY, "reports/2024.md", OLD), make_chunk(NEW_POLICY, "reports/2025.md", NEW)
    )
    [stage] = app.freshness.get_passage_stages()
    app.freshness.get_passage_stages = lambda: [replace(stage, text_stage=supersede_oldest)]
    assert [hit.status for hit in app.retrieve_hits(HOTEL_QUESTION)] == ["current", "current"]


@pytest.mark.parametrize(
    "render", [make_html_page, lambda amount: f"[Costs](https://x.example/r{amount}) {POLICY.format(amount)}"]
)
def test_markup_in_the_opening_does_not_make_siblings(render):
    old, new = make_chunk(render(90), "a_old.html", OLD), make_chunk(render(120), "a.html", NEW)
    assert get_statuses(old, new) == ["superseded", "current"]


def test_a_possible_successor_precedes_the_last_of_a_chain_of_revisions(make_app):
    first, second = (make_chunk(POLICY.format(year), "tarn/a.md", f"{year}-01-01") for year in (2024, 2025))
    other = make_chunk(make_paragraph(1), "b.md", NEW)
    app = make_app(first, other, make_chunk(NEW_POLICY, "pell/a.md", NEW), second)
    assert get_texts(app) == [NEW_POLICY, second["text"], other["text"]]


def test_a_text_model_cannot_promote_a_chunk_above_its_possible_successor(make_app):
    def prefer_oldest(passages, query):
        min(passages, key=lambda passage: passage.time).relevance = 2.0

    app = make_app(make_chunk(NEW_POLICY, "pell/a.md", NEW), make_chunk(OLD_POLICY, "tarn/a.md", OLD))
    [stage] = app.freshness.get_passage_stages()
    app.freshness.get_passage_stages = lambda: [replace(stage, text_stage=prefer_oldest)]
    assert get_texts(app) == [NEW_POLICY, OLD_POLICY]


def test_prior_passes_a_recent_chunk_and_fails_an_old_one(make_app):
    answer = "A hotel night may cost 90 euros."
    assert make_app(make_chunk(OLD_POLICY, "a.md", OLD)).run_guard(answer, HOTEL_QUESTION).text == answer
    assert (
        not make_app(make_chunk(OLD_POLICY, "a.md", "2019-01-01"))
        .run_guard(answer, HOTEL_QUESTION)
        .verdict.ok
    )


def test_reformatted_copy_confirms_the_old_chunk(make_app):
    bold = OLD_POLICY.replace("hotel night", "**hotel night**")
    [hit] = make_app(
        make_chunk(OLD_POLICY, "a.md", "2019-01-01"), make_chunk(bold, "a.md", NEW)
    ).retrieve_hits(HOTEL_QUESTION)
    assert (hit.text, hit.status, hit.replaced) == (bold, "current", [])


def test_one_ingestion_run_is_one_revision(make_app):
    chunks = [make_chunk(f"Rule {index}.", "a.md", f"{NEW}T10:00:{index * 7:02}") for index in range(4)]
    assert get_texts(make_app(*chunks, document="source")) == [chunk["text"] for chunk in chunks]


def test_model_numbers_in_paths_and_texts_make_siblings():
    texts = [f"{make_paragraph(1)} The R{model} lasts a day." for model in (100, 200)]
    chunks = make_chunk(texts[0], "manual-r100.pdf", OLD), make_chunk(texts[1], "manual-r200.pdf", NEW)
    assert get_statuses(*chunks) == ["current", "current"]


@pytest.mark.parametrize(
    ("opening", "old_status"),
    [
        ("# Rules of the {} branch\n", "current"),
        ("Employees of the {} branch follow these rules when they travel for the company.", "current"),
        ("The insurer is {}.", "superseded"),
    ],
)
def test_a_name_in_the_opening_is_a_subject_unless_it_is_a_value(opening, old_status):
    old = make_chunk(f"{opening.format('Tarn')} {OLD_POLICY}", "upload-1.md", OLD)
    new = make_chunk(f"{opening.format('Pell')} {NEW_POLICY}", "upload-2.md", NEW)
    assert get_statuses(old, new) == [old_status, "current"]


@pytest.mark.parametrize("title", ["# {} branch\n", "# Annual report {}\n"])
def test_titles_keep_all_chunks_of_siblings_apart(title):
    names = ("Tarn", "Pell") if "branch" in title else (2024, 2025)
    chunks = [
        make_chunk(text, source, time)
        for name, policy, source, time in (
            (names[0], OLD_POLICY, "upload-1.md", OLD),
            (names[1], NEW_POLICY, "upload-2.md", NEW),
        )
        for text in (title.format(name) + make_paragraph(1), policy)
    ]
    assert get_statuses(*chunks) == ["current"] * 4


def test_a_retitled_copy_is_first_unless_the_question_names_the_old_title(make_app):
    old, new = (make_chunk(OLD_POLICY, "upload-1.md", OLD), make_chunk(NEW_POLICY, "upload-2.md", NEW))
    titles = (f"# {name} branch\n{make_paragraph(1)}" for name in ("Tarn", "Pell"))
    app = make_app(
        old, new, *(chunk | {"text": text} for chunk, text in zip((old, new), titles, strict=True))
    )
    assert get_texts(app)[:2] == [NEW_POLICY, OLD_POLICY]
    assert get_texts(app, "What may a hotel night cost in Tarn?")[:2] == [OLD_POLICY, NEW_POLICY]


def test_a_shared_chunk_does_not_supersede_the_one_that_names_another_subject():
    chunks = [
        make_chunk(text, source, time)
        for name, source, time in (("Tarn", "upload-1.pdf", OLD), ("Pell", "upload-2.pdf", NEW))
        for text in (f"{name} branch\n{OLD_POLICY}", make_paragraph(1))
    ]
    assert get_statuses(*chunks)[0] == "current"


def test_a_hard_wrapped_first_line_is_not_a_title():
    opening = "Staff who travel for work should first ask the {} desk whether they have\nto book a hotel. "
    old = make_chunk(opening.format("front") + OLD_POLICY, "upload-1.md", OLD)
    new = make_chunk(opening.format("booking") + NEW_POLICY, "upload-2.md", NEW)
    assert get_statuses(old, new) == ["superseded", "current"]


def test_a_shared_footer_does_not_supersede_the_rest_of_a_document():
    texts = [make_paragraph(1), make_paragraph(2), POLICY]
    old = [make_chunk(text, "upload-1.md", OLD) for text in texts]
    assert get_statuses(*old, make_chunk(POLICY, "upload-2.md", NEW)) == ["current"] * 4


def test_a_rewritten_passage_follows_its_revision():
    old = [make_chunk(text, "a.md", OLD) for text in (make_paragraph(1), OLD_POLICY)]
    new = [make_chunk(text, "a.md", NEW) for text in (make_paragraph(2), NEW_POLICY)]
    assert get_statuses(*old, *new) == ["superseded"] * 2 + ["current"] * 2


def test_ingestion_order_does_not_make_one_file_replace_another():
    new = make_chunk(NEW_POLICY, "upload-1.md", f"{NEW}T10:00")
    assert get_statuses(new, make_chunk(OLD_POLICY, "upload-2.md", f"{NEW}T10:05")) == ["current", "current"]


@pytest.mark.parametrize(
    ("old_source", "new_source"),
    [
        ("costs_v1.md", "costs_v2_final.md"),
        ("costs-1.9.pdf", "costs-1.10.pdf"),
        ("docs/2.0/costs.md", "docs/2.1/costs.md"),
        ("costs (1).pdf", "costs (2).pdf"),
        ("costs_2024.md", "costs_2025.md"),
        ("costs_20250901.md", "costs_20251001.md"),
    ],
)
def test_names_order_copies_that_have_one_date(old_source, new_source):
    new = make_chunk(NEW_POLICY, new_source, f"{NEW}T10:00")
    assert get_statuses(new, make_chunk(OLD_POLICY, old_source, f"{NEW}T10:05")) == ["current", "superseded"]


@pytest.mark.parametrize(
    "sources",
    [("costs.md", "costs_final.md"), ("costs.md", "costs_v2.md"), ("Copy of costs.md", "costs.md")],
)
def test_a_probable_later_copy_with_the_same_date_is_first(make_app, sources):
    app = make_app(*map(make_chunk, [OLD_POLICY, NEW_POLICY], sources, [NEW, NEW], strict=True))
    assert get_texts(app) == [NEW_POLICY, OLD_POLICY]


def test_a_day_first_date_in_a_name_is_not_a_version():
    old = make_chunk(OLD_POLICY, "costs_01.10.2025.pdf", OLD)
    assert get_statuses(old, make_chunk(NEW_POLICY, "costs_01.07.2026.pdf", NEW))[0] == "superseded"


@pytest.mark.parametrize(
    ("source", "heading", "periods", "old_status"),
    [
        ("reports/{}/costs.md", "", (2024, 2025), "current"),
        ("minutes-2025-{}-01.md", "", ("03", "04"), "current"),
        ("team/2025-{}-01.md", "", ("03", "04"), "current"),
        ("results-q{}.pdf", "", (1, 2), "current"),
        ("newsletter-{}.pdf", "", ("march", "april"), "current"),
        ("releases/v1.{}.md", "", (2, 3), "current"),
        ("Jahresbericht_{}.pdf", "", (2024, 2025), "current"),
        ("年度报告{}.pdf", "", (2024, 2025), "current"),
        ("upload-77{}.pdf", "# Annual report {}\n", (2024, 2025), "current"),
        ("kulut-{}.pdf", "Vuonna {} matkustimme paljon. ", (2024, 2025), "current"),
        ("reports/costs_v{}.md", "", (1, 2), "superseded"),
        ("costs-{}.pdf", "", (2024, 2025), "superseded"),
        ("travel-policy-{}.pdf", "# Travel policy {}\n", (2024, 2025), "superseded"),
    ],
)
def test_issues_for_different_periods_both_stand(source, heading, periods, old_status):
    chunks = [
        make_chunk(heading.format(period) + text, source.format(period), time)
        for period, text, time in zip(periods, [OLD_POLICY, NEW_POLICY], [OLD, NEW], strict=True)
    ]
    assert get_statuses(*chunks) == [old_status, "current"]


def test_the_latest_report_is_first_unless_the_question_names_another(make_app):
    texts = [OLD_POLICY, f"{NEW_POLICY} That is more than in 2024."]
    app = make_app(*map(make_chunk, texts, ["reports/2024.md", "reports/2025.md"], [OLD, NEW], strict=True))
    assert get_texts(app) == texts[::-1]
    assert get_texts(app, "What could a hotel night cost in 2024?")[0] == texts[0]


@pytest.mark.parametrize(
    "metadata",
    [
        {"source": "confluence"},
        {"source": "Employee Handbook"},
        {"source": "Trips abroad"},
        {"source": 98311},
        {"source": "orvik", "title": "Costs"},
        {"source": None, "page_id": "98311"},
    ],
)
def test_chunks_without_a_path_are_rated_and_superseded(make_app, metadata):
    old, new = make_chunk(OLD_POLICY, "", OLD) | metadata, make_chunk(NEW_POLICY, "", NEW) | metadata
    app, answer = make_app(old, new), "A hotel night may cost 120 euros."
    assert get_texts(app) == [NEW_POLICY]
    assert app.run_guard(answer, HOTEL_QUESTION).text == answer


def test_a_shared_source_does_not_join_its_pages():
    texts = [OLD_POLICY, make_paragraph(1), f"# Tarn branch\n{make_paragraph(2)}"]
    old = [make_chunk(text, "confluence", OLD) for text in texts]
    new = [make_chunk(text, "confluence", NEW) for text in (NEW_POLICY, texts[2].replace("Tarn", "Pell"))]
    assert get_statuses(*old, *new) == ["superseded"] + ["current"] * 4


def test_pages_with_different_ids_both_stand():
    old = make_chunk(OLD_POLICY, "confluence", OLD, page_id=1001)
    assert get_statuses(old, make_chunk(NEW_POLICY, "confluence", NEW, page_id=1002)) == ["current"] * 2


def test_a_short_chunk_is_rated_with_the_long_ones_of_its_source():
    chunks = [make_chunk(text, "Onboarding", NEW) for text in (make_paragraph(1), "Ask Jon.")]
    assert get_statuses(*chunks) == ["current", "current"]


@pytest.mark.filterwarnings("ignore:.*no shelf life")
def test_messages_and_notes_do_not_take_the_prior_for_documents():
    long_text = make_paragraph(1)
    facts = [
        *(make_chunk("My gate is B12.", source, OLD) for source in ("crm", "a81f-77", "8812", None)),
        *(make_chunk(long_text, source, OLD) for source in ("chat", "slack/docs", "a81f-77", "crm", None)),
        make_chunk(long_text, "jon@example.com", OLD),
        make_chunk(f"I am at the airport. {long_text}", "Jon Pell", OLD),
        make_chunk(long_text, "support", OLD, role="user", title="Flight"),
        make_chunk(long_text, "a81f", OLD, session_id="a81f"),
    ]
    assert get_statuses(*facts) == ["unrated"] * len(facts)


def test_an_answer_lasts_longer_than_its_whole_chunk(make_app):
    app = make_app(chunk := make_chunk(f"{OLD_POLICY} {make_paragraph(1)}", "a.md", "2023-01-01"))
    assert get_statuses(chunk) == ["stale"]
    assert [hit.status for hit in app.retrieve_hits(HOTEL_QUESTION)] == ["current"]


@pytest.mark.parametrize("time", [OLD, NEW], ids=["same-date", "later-date"])
@pytest.mark.parametrize("source", ["costs_old.md", "archive/costs.md", "drafts/costs_draft.md"])
def test_archived_copy_or_draft_is_replaced_whatever_its_date(make_app, source, time):
    app = make_app(make_chunk(OLD_POLICY, source, time), make_chunk(NEW_POLICY, "costs.md", OLD))
    assert get_texts(app) == [NEW_POLICY]


def test_question_about_the_draft_returns_the_draft(make_app):
    app = make_app(make_chunk(NEW_POLICY, "costs_draft.md", NEW), make_chunk(OLD_POLICY, "costs.md", OLD))
    assert get_texts(app, "What may a hotel night cost in the draft?") == [NEW_POLICY, OLD_POLICY]


def test_revisions_of_an_archived_file_are_ordered_by_date():
    chunks = make_chunk(OLD_POLICY, "archive/a.md", OLD), make_chunk(NEW_POLICY, "archive/a.md", NEW)
    assert get_statuses(*chunks) == ["superseded", "current"]


def test_lower_version_with_a_later_date_replaces_nothing():
    chunks = make_chunk(NEW_POLICY, "a_v10.md", OLD), make_chunk(OLD_POLICY, "a_v9.md", NEW)
    assert get_statuses(*chunks) == ["current", "current"]


@pytest.mark.parametrize(
    "sources",
    [
        ("contracts/10231.pdf", "contracts/10232.pdf"),
        ("INV-2025-001.pdf", "INV-2025-002.pdf"),
        ("stores/store-12/costs.md", "stores/store-47/costs.md"),
        ("customers/3f2a9c1e77/costs.md", "customers/9b2a9c1e05/costs.md"),
        ("https://example.com/kb?id=12", "https://example.com/kb?id=15"),
    ],
)
def test_documents_with_different_record_ids_both_stand(sources):
    chunks = map(make_chunk, [OLD_POLICY, NEW_POLICY], sources, [OLD, NEW], strict=True)
    assert get_statuses(*chunks) == ["current", "current"]


def test_similar_messages_and_other_tenants_stand():
    messages = make_chunk(OLD_POLICY, "chat", OLD), make_chunk(NEW_POLICY, "chat", NEW)
    assert get_statuses(*messages, default_half_life=timedelta(days=900)) == ["current", "current"]
    chunks = make_chunk(OLD_POLICY, "a.md", OLD, tenant="a"), make_chunk(NEW_POLICY, "a.md", NEW, tenant="b")
    assert get_statuses(*chunks) == get_statuses(*chunks, scope="tenant") == ["current", "current"]


def test_many_chunks_are_assessed_like_a_few():
    old = [make_chunk(f"{make_paragraph(index)} It is 1.", f"{index}.md", OLD) for index in range(300)]
    new = [make_chunk(f"{make_paragraph(index)} It is 2.", f"{index}.md", NEW) for index in range(150)]
    boilerplate = [make_chunk(POLICY, f"{index}.md", OLD) for index in range(3000)]
    assert get_statuses(*old, *new, *boilerplate)[:450] == ["superseded"] * 150 + ["current"] * 300


@pytest.mark.parametrize("options", [{}, {"document": "source"}], ids=["default", "document"])
def test_verification_and_deletion_are_separate_events(options):
    freshness, chunk = Freshness(clock=get_now, **options), make_chunk(OLD_POLICY, "a.md", "2019-01-01")
    freshness.observe({"source": "a.md", "time": "2019-01-01", "verified_at": "2026-08-01"})
    freshness.observe({"source": "a.md", "time": "2026-08-20", "deleted": True})
    statuses = [freshness.assess(chunk, at=at)[0].status for at in ("2026-07-01", "2026-08-10", None)]
    assert statuses == ["stale", "current", "superseded"]
    assert freshness.assess(chunk | {"time": "2026-08-25"})[0].status == "current"


def test_verifying_a_new_revision_does_not_verify_an_old_one():
    freshness = Freshness(clock=get_now)
    freshness.observe({"source": "a.md", "time": NEW, "verified_at": "2026-08-30"})
    assert freshness.assess(make_chunk(OLD_POLICY, "a.md", "2019-01-01"))[0].status == "stale"
