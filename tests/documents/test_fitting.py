"""Passage survival learned from a git repository or from revisions, and the tables built on it."""

import pytest

from perishable import Freshness, InputError, PerishableWarning, backtest
from perishable.survival.passage_episodes import PassageTracker
from perishable.text import TextModel
from perishable.text.duplicates import Revision
from support.handbook import (
    POLICY,
    commit_files,
    get_now,
    make_chunk,
    make_html_page,
    make_paragraph,
    run_git,
    write_file,
)

QUARTERS = [f"{year}-{month:02}-01" for year in range(2021, 2026) for month in (1, 4, 7, 10)]
DAY = 86_400


@pytest.fixture(scope="module")
def handbook(tmp_path_factory):
    """Each news page changes twice a year. Legal pages never do, though they are reformatted and moved."""
    directory = tmp_path_factory.mktemp("checkout") / "handbook"
    legal = {f"law/{index}.md": make_paragraph(f"law {index}") for index in range(6)}
    commit_files(
        directory, "2020-12-01", legal | {"costs.md": POLICY.format(90), "gone.md": make_paragraph(0)}
    )
    for step, time in enumerate(QUARTERS):
        news = {f"news/{index}.md": f"{make_paragraph(index + 1)} {step}" for index in range(step % 2, 6, 2)}
        commit_files(directory, time, {name: f"Issue {step}. {text}" for name, text in news.items()})
    moved = {name.replace("law", "legal"): f"> {text}" for name, text in legal.items()}
    commit_files(directory, "2025-11-01", dict.fromkeys(legal) | moved)
    commit_files(directory, "2025-12-01", {"costs.md": POLICY.format(120), "gone.md": None})
    return directory


@pytest.fixture(scope="module")
def freshness(handbook):
    return Freshness.fit(handbook, clock=get_now)


def assess_chunk(freshness, text, source, time="2021-01-01"):
    return freshness.assess(make_chunk(text, source, time))[0]


def test_a_new_document_takes_the_rate_of_its_directory(freshness):
    news, legal = (assess_chunk(freshness, POLICY, f"{name}/unseen.md") for name in ("news", "legal"))
    assert news.basis == "learned"
    assert news.half_life.days < 365 < legal.half_life.days / 3


@pytest.mark.parametrize("prefix", ["", "handbook/", "/srv/app/handbook/"])
def test_the_repository_supersedes_and_confirms_chunks_of_an_old_index(freshness, prefix):
    assert assess_chunk(freshness, POLICY.format(90), f"{prefix}costs.md").status == "superseded"
    assert assess_chunk(freshness, make_paragraph(0), f"{prefix}gone.md").validity == 0
    unchanged = assess_chunk(freshness, POLICY[: POLICY.index("A hotel")], f"{prefix}costs.md")
    assert (unchanged.status, str(unchanged.confirmed.date())) == ("current", "2025-12-01")


def test_a_renamed_document_keeps_its_past(freshness):
    old, new = (assess_chunk(freshness, make_paragraph("law 2"), f"{name}/2.md") for name in ("law", "legal"))
    assert (old.status, old.half_life, old.confirmed) == ("current", new.half_life, new.confirmed)


def test_only_edits_and_deletions_are_changes():
    a, b, c, d = (make_paragraph(seed) for seed in range(4))
    revisions = {
        1: [
            Revision("1", 0, [f"{a} {b}", c, d]),
            Revision("1", DAY, [f"# {a}", b.upper(), f"{d[:99]} no {d[99:]}"]),
        ],
        2: [Revision("2", DAY, [f"{c} {POLICY}"])],
    }
    assert [episode.text for episode in PassageTracker(revisions).episodes if episode.is_changed] == [d]


def test_saved_model_gives_the_same_evidence(freshness, tmp_path):
    freshness.save(tmp_path / "model.npz")
    loaded = Freshness.load(tmp_path / "model.npz", clock=get_now)
    chunks = [
        make_chunk(make_paragraph("law 2"), "handbook/law/2.md", "2021"),
        make_chunk("Hi", "news/9.md", "2026"),
    ]
    assert loaded.assess(chunks) == freshness.assess(chunks)


def test_stale_and_plan_refresh_list_documents(freshness):
    news = {f"news/{index}.md" for index in range(6)}
    assert sorted(freshness.stale(by="2026-12-01").source) == sorted(news)
    assert set(freshness.plan_refresh(6).source) == news
    assert "gone.md" not in set(freshness.plan_refresh(100).source)


def test_summary_has_a_row_for_each_directory(freshness):
    half_lives = freshness.summary().half_life_days
    assert half_lives["news/"] < half_lives["./"] < half_lives["legal/"]


def test_backtest_beats_one_rate_where_directories_differ(handbook):
    scores = backtest(handbook, split="2022-06-01").scores.brier
    assert scores["perishable"] < 0.7 * scores["one rate"]


@pytest.mark.parametrize("options", [{}, {"document": "source"}], ids=["default", "document"])
def test_revisions_in_a_store_shorten_the_half_life(options):
    chunks = [
        make_chunk(f"Issue {step}. {make_paragraph(index)}", f"{index}.md", time)
        for step, time in enumerate(QUARTERS)
        for index in range(5)
    ]
    assert assess_chunk(Freshness.fit(chunks, **options), POLICY, "other.md").half_life.days < 120


def test_a_prior_gives_its_rate_to_a_corpus_without_revisions(freshness):
    fitted = Freshness.fit([make_chunk(POLICY, "a.md", "2026-01-01")], prior=freshness)
    expected = assess_chunk(freshness, POLICY, "unseen/b.md").half_life
    assert assess_chunk(fitted, POLICY, "b.md").half_life == expected
    assert expected != assess_chunk(Freshness(), POLICY, "b.md").half_life


def test_a_store_without_old_revisions_keeps_the_prior():
    chunks = [make_chunk(make_paragraph(time), f"{time}.md", time) for time in QUARTERS]
    assert assess_chunk(Freshness.fit(chunks), POLICY, "other.md").basis == "prior"


def test_dated_entries_of_one_file_are_not_revisions():
    entries = [make_chunk(make_paragraph(time), "journal.md", time) for time in QUARTERS[-3:]]
    with pytest.warns(PerishableWarning):
        freshness = Freshness.fit([*entries, make_chunk(POLICY, "a.md", "2026-01-01")], clock=get_now)
    assert [evidence.status for evidence in freshness.assess(entries)] == ["current"] * 3


def test_shallow_clone_and_plain_directory_name_the_cause(handbook, tmp_path):
    run_git(tmp_path, "clone", "--depth=1", handbook.as_uri(), "shallow")
    with pytest.warns(PerishableWarning, match="shallow clone"):
        assert assess_chunk(Freshness.fit(tmp_path / "shallow"), POLICY, "news/9.md").basis == "prior"
    write_file(tmp_path / "plain/a.md", POLICY, "2026-01-01")
    with pytest.warns(PerishableWarning, match="no git history"):
        Freshness.fit(tmp_path / "plain")
    write_file(tmp_path / "binary/a.md", bytes(range(256)) * 9, "2026-01-01")
    with pytest.raises(InputError, match="binary"):
        Freshness.fit(tmp_path / "binary")


def test_erasing_a_document_removes_its_rows_and_effects(handbook):
    freshness = Freshness.fit(handbook, clock=get_now)
    effect_count = len(freshness.passage_model.effects)
    assert freshness.erase("costs.md") == 2
    assert len(freshness.passage_model.effects) == effect_count - 2


def test_a_text_model_rates_short_notes_and_leaves_chunks_to_the_prior():
    pytest.importorskip("tokenizers")
    facts = [
        make_chunk(POLICY, "a.md", "2026-08-01"),
        make_chunk("Jon is on call.", "notes.md", "2026-08-01"),
    ]
    assert [evidence.basis for evidence in Freshness(text=TextModel(), clock=get_now).assess(facts)] == [
        "prior",
        "text",
    ]


def test_a_document_that_was_moved_to_an_archive_confirms_nothing(tmp_path):
    commit_files(tmp_path, "2020-01-01", {"costs.md": POLICY.format(90)})
    commit_files(tmp_path, "2026-01-01", {"costs.md": None, "archive/costs.md": POLICY.format(90)})
    freshness = Freshness.fit(tmp_path, clock=get_now)
    assert assess_chunk(freshness, POLICY.format(90), "costs.md").status == "superseded"


@pytest.mark.parametrize("render", [POLICY.format, make_html_page], ids=["extracted", "raw"])
def test_an_html_file_confirms_its_chunks_however_they_were_loaded(tmp_path, render):
    commit_files(tmp_path, "2026-01-01", {"a.html": make_html_page(120)})
    freshness = Freshness.fit(tmp_path, clock=get_now)
    statuses = [assess_chunk(freshness, render(amount), "a.html").status for amount in (90, 120)]
    assert statuses == ["superseded", "current"]


def test_a_changed_link_target_supersedes_the_indexed_chunk(tmp_path):
    old, new = (f"{POLICY} Use [the form](forms/{name}.pdf)." for name in ("2020", "2026"))
    commit_files(tmp_path, "2020-01-01", {"a.md": old})
    commit_files(tmp_path, "2026-01-01", {"a.md": new})
    assert assess_chunk(Freshness.fit(tmp_path, clock=get_now), old, "a.md").status == "superseded"


def test_backtest_needs_a_history_of_revisions():
    chunks = [make_chunk(make_paragraph(time), f"{time}.md", time) for time in QUARTERS]
    with pytest.raises(InputError, match="No document has"):
        backtest(chunks)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"document": "page"}], ids=["default", "document"])
def test_refresh_plan_of_documents_does_not_warn(handbook, tmp_path, options):
    freshness = Freshness.fit(handbook, clock=get_now, **options)
    freshness.save(tmp_path / "model.npz")
    assert len(freshness.plan_refresh(3)) == 3
    assert len(Freshness.load(tmp_path / "model.npz", clock=get_now).plan_refresh(3)) == 3
