"""The `perishable` command, on the real embedder."""

import csv
import io
import json
import os
import time
from datetime import date, timedelta

import pytest

from perishable import Freshness
from perishable.cli import cache, main
from perishable.cli.notes import read_notes

HISTORY = """Who;Predicate;Value;Seen
Mira Holt;office;Room 713;2012-11-29
Mira Holt;birthday;1952-11-09;2012-11-29
Mira Holt;office;Room 503;2019-01-31
=Jon Pell;office;Room 12;2016-05-05
"""
KEYS = ["--key", "subject=who", "--key", "time=seen"]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / "cache")

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured

    return run


@pytest.fixture
def history(tmp_path):
    (tmp_path / "history.csv").write_text(HISTORY)
    return tmp_path / "history.csv"


def test_demo_shows_outdated_answers_current_answers_and_abstentions(run):
    blocks = [block.splitlines() for block in run("demo").out.split("\n\n")]
    allowance, vpn, price, on_call, founding = (lines[1:] for lines in blocks if lines[0].endswith("?"))
    assert ("40 euros" in allowance[0], "55 euros" in allowance[1]) == (True, True)
    assert ("10 euros" in price[0], "12 euros" in price[1]) == (True, True)
    assert ["Abstains" in lines[1] for lines in (vpn, on_call, founding)] == [True, True, False]


def test_ask_answers_as_of_a_date_and_embeds_the_file_once(run, history):
    question = ["ask", history, "What is Mira Holt's office?", *KEYS]
    first = run(*question, "--as-of", "2015-01-01")
    assert first.out.startswith("1. The office of Mira Holt is Room 713.")
    second = run(*question, "--as-of", "2020-01-01", "--complete-until", "2021-01-01", "--json")
    answer = json.loads(second.out)
    assert (answer["evidence"][0]["fact"]["value"], answer["verdict"]["ok"]) == ("Room 503", True)
    assert ("Embedding" in first.err, "Embedding" in second.err) == (True, False)
    history.write_text(HISTORY + "Mira Holt;office;Room 9;2022-02-02\n")
    third = run(*question, "--half-life", "office=30")
    assert "Embedding 1 texts" in third.err
    assert ("Room 9" in third.out.splitlines()[0], "ABSTAIN" in third.out) == (True, True)


def test_ask_reads_a_directory_of_notes(run, tmp_path):
    directory, recently = tmp_path / "notes", date.today() - timedelta(2)
    directory.mkdir()
    (directory / "2021-03-01.txt").write_text("Mira works at Orvik.\n\nThe canteen serves soup on Fridays.")
    (directory / "update.md").write_text(
        f"---\ndate: {recently}\n---\nMira has left Orvik and now works at Pell.\n"
    )
    best = json.loads(run("ask", directory, "Where does Mira work?", "--json").out)["evidence"][0]
    assert (best["fact"]["source"], best["replaced"]) == ("update.md", ["Mira works at Orvik."])


def test_ask_fits_again_only_for_other_facts_or_settings(run, history, tmp_path):
    def ask(*options):
        answer = json.loads(run("ask", history, "Mira's office?", "--json", *KEYS, *options).out)
        [model] = (tmp_path / "cache").glob("*.model.npz")
        return answer["evidence"][0]["half_life_days"], model.stat().st_mtime_ns

    first = ask()
    assert ask() == first
    history.write_text(HISTORY + "Mira Holt;office;Room 9;2019-02-02\n")
    changed = ask()
    assert first[0] != changed[0] != ask("--complete-until", "2026-01-01")[0]
    for cache_path in (tmp_path / "cache").iterdir():
        cache_path.write_bytes(cache_path.read_bytes()[:100])
    assert ask()[0] == changed[0]


JOURNAL = """---
Created: "2020-01-01" # a comment
---
Mira
====
Works at
Orvik.

## 2026-03-04 standup
- Left Orvik.
- Joined Pell.

# Jon
Has a cat.
Lives in Tarn.
```
# no heading
```
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_markdown_is_read_by_its_items_and_dated_headings(tmp_path, encoding, newline):
    (tmp_path / "journal.md").write_text(JOURNAL, encoding, newline=newline)
    assert [(note["text"], note["time"]) for note in read_notes(tmp_path / "journal.md")] == [
        ("Mira: Works at Orvik.", "2020-01-01"),
        ("standup: Left Orvik.", "2026-03-04"),
        ("standup: Joined Pell.", "2026-03-04"),
        ("Jon: Has a cat.", "2020-01-01"),
        ("Jon: Lives in Tarn.", "2020-01-01"),
        ("Jon: # no heading", "2020-01-01"),
    ]


def test_copied_file_supersedes_no_note(run, tmp_path):
    def get_statuses():
        evidence = json.loads(run("ask", tmp_path, "Where does Mira work?", "--json").out)["evidence"]
        return {item["text"]: (item["status"] == "undated", item.get("replaced", [])) for item in evidence}

    pell, orvik = "Mira has left Orvik and joined Pell.", "Mira works at Orvik."
    for second, (name, text) in enumerate({"a.md": pell, "b.md": orvik}.items()):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 1_700_000_000 + second))
    assert get_statuses() == {pell: (False, []), orvik: (False, [])}
    (tmp_path / "a.md").rename(tmp_path / "2020-01-01.md")
    assert get_statuses() == {pell: (False, []), orvik: (True, [])}


def test_fit_saves_a_model_that_stale_and_report_read(run, history, tmp_path):
    model = tmp_path / "model.npz"
    fitted = json.loads(run("fit", history, "-o", model, "--json", *KEYS).out)
    assert {row["predicate"] for row in fitted} == {"office", "birthday"}
    listing = run(
        "stale", model, "--half-life", "office=30", "--half-life", "birthday=never", "--format", "csv"
    )
    assert [row["subject"] for row in csv.DictReader(io.StringIO(listing.out))] == ["'=Jon Pell", "Mira Holt"]
    run("report", model, "-o", tmp_path / "page.html")
    assert "birthday" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_output_is_utf_8_whatever_the_locale(history, monkeypatch):
    history.write_text(HISTORY.replace("Mira", "Zoë"), "utf-8")
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit):
        main(["stale", str(history), *KEYS, "--half-life", "office=1"])
    assert "Zoë".encode() in stdout.buffer.getvalue()


def test_stale_reads_a_database(run, history, tmp_path):
    database, model = tmp_path / "facts.db", tmp_path / "model.npz"
    freshness = Freshness(
        default_half_life=timedelta(30), keys={"subject": "who", "time": "seen"}, database=database
    )
    freshness.save(model)
    freshness.observe(history)
    assert len(json.loads(run("stale", model, "--database", database, "--format", "json").out)) == 3
    assert "--database" in run("stale", model, status=2).err


def test_backtest_scores_three_methods(run, history):
    rows = [f"s{n % 7};office;r{n // 30};{date(2020, 1, 1) + timedelta(n)}" for n in range(400)]
    history.write_text("\n".join([HISTORY, *rows]))
    assert len(json.loads(run("backtest", history, "--json", *KEYS).out)["scores"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "missing.csv", "Who?"], "Cannot read missing.csv"),
        (["ask", "HISTORY", "Who?"], "--key FIELD=YOUR_KEY"),
        (["ask", "HISTORY", "Who?", *KEYS, "--as-of", "soon"], "--as-of DATE"),
        (["ask", "HISTORY", " ", *KEYS], "question is empty"),
        (["fit", "HISTORY", "--key", "seen"], "has no '='"),
        (["fit", "HISTORY", *KEYS, "-o", "HISTORY"], "does not end in .npz"),
        (["report", "other.csv", "-o", "HISTORY"], "does not end in .html"),
        (["ask", "model.npz", "Who?"], "the history itself"),
        (["ask", "HISTORY", "Who?", *KEYS, "--half-life", "ofice=7"], "predicates are birthday, office"),
        (["stale", "HISTORY", *KEYS, "--half-life", "office=long"], "number of days"),
        (["audit", "HISTORY"], "is not a directory"),
        (["audit", ".", "-o", "HISTORY"], "does not end in .html"),
    ],
)
def test_invalid_input_prints_one_line(run, history, arguments, message):
    captured = run(*(history if item == "HISTORY" else item for item in arguments), status=2)
    (line,) = captured.err.splitlines()
    assert (message in line, captured.out, history.read_text()) == (True, "", HISTORY)


@pytest.mark.parametrize(
    ("markdown", "text", "day"),
    [
        ("## March 4, 2025\nIt rains.", "It rains.", "2025-03-04"),
        ("## Tuesday, 4th Mar 2025\nIt rains.", "It rains.", "2025-03-04"),
        ("## 25/03/2025\nIt rains.", "It rains.", "2025-03-25"),
        ("## 20250304\nIt rains.", "It rains.", "2025-03-04"),
        ("## 2025-03-04 Vela\nIt is 10.", "Vela: It is 10.", "2025-03-04"),
        ("# Log\n## Vela (2025-03-04)\nIt is 10.", "Vela: It is 10.", "2025-03-04"),
        ("## 2021-01-01\n- 2025-03-04: It rains.", "It rains.", "2025-03-04"),
        ("- **4 March 2025** It rains.", "It rains.", "2025-03-04"),
        ("- [2025-03-04] It rains.", "It rains.", "2025-03-04"),
        ("## Fair on 2099-03-15\nIt is in Oslo.", "Fair on 2099-03-15: It is in Oslo.", "2020-01-01"),
        ("## Invoice 20240115\nIt is unpaid.", "Invoice 20240115: It is unpaid.", "2020-01-01"),
        ("March 4, 2025 was a Tuesday.", "March 4, 2025 was a Tuesday.", "2020-01-01"),
    ],
)
def test_a_note_has_the_date_on_which_it_was_written(tmp_path, markdown, text, day):
    (tmp_path / "2020-01-01.md").write_text(markdown)
    [note] = read_notes(tmp_path)
    [evidence] = Freshness(default_half_life=timedelta(1)).assess(note)
    assert (note["text"], str(evidence.confirmed.date())) == (text, day)


def test_mistyped_predicate_is_rejected_for_a_saved_model(run, history, tmp_path, capsys):
    run("fit", history, "-o", tmp_path / "model.npz", *KEYS)
    with pytest.raises(SystemExit):
        main(["stale", str(tmp_path / "model.npz"), "--half-life", "ofice=7"])
    assert "--half-life names 'ofice'" in capsys.readouterr().err


def test_refresh_follows_the_budget_and_the_demand(run, history, tmp_path):
    arguments = ["refresh", history, *KEYS, "--half-life", "office=3000", "--half-life", "birthday=never"]
    assert len(json.loads(run(*arguments, "--budget", "5", "--format", "json").out)) == 2
    (tmp_path / "demand.csv").write_text("who,predicate,demand\nMira Holt,office,100\n=Jon Pell,office,1\n")
    plan = json.loads(
        run(*arguments, "--budget", "1", "--demand", tmp_path / "demand.csv", "--format", "json").out
    )
    assert [(row["subject"], row["predicate"]) for row in plan] == [("Mira Holt", "office")]
    assert (
        "Cannot read missing.csv" in run(*arguments, "--budget", "1", "--demand", "missing.csv", status=2).err
    )


def test_entries_of_one_journal_are_not_revisions_of_each_other(run, tmp_path):
    entries = [(20, "Mira keeps bees on the roof."), (2, "The canteen serves soup on Fridays.")]
    (tmp_path / "journal.md").write_text(
        "".join(f"## {date.today() - timedelta(age)}\n{text}\n" for age, text in entries)
    )
    best = json.loads(run("ask", tmp_path, "What does Mira keep?", "--json").out)["evidence"][0]
    assert (best["text"], best["status"]) == (entries[0][1], "current")


POLICY = (
    "# Travel\n\nThe daily meal allowance is {} euros. Receipts are due within thirty days of <b>return</b>."
)


@pytest.fixture
def handbook(tmp_path):
    directory = tmp_path / "handbook"
    directory.mkdir()
    files = {
        "travel_final.md": (400, POLICY.format(40)),
        "travel_v2.md": (10, POLICY.format(55)),
        "vpn.md": (3500, "Connect to the server vpn1 to work from home."),
    }
    for name, (age, text) in files.items():
        (directory / name).write_text(text)
        os.utime(directory / name, (0, time.time() - age * 86_400))
    (directory / "scan.pdf").write_bytes(b"%PDF")
    return directory


def test_audit_prints_outdated_documents_and_differing_sentences(run, handbook, tmp_path):
    table = run("audit", handbook, "-o", tmp_path / "audit.html").out
    assert table.startswith("2 of 3 documents are probably outdated")
    assert (
        "    - The daily meal allowance is 40 euros.\n    + The daily meal allowance is 55 euros.\n" in table
    )
    assert "scan.pdf is not a text file" in table
    result = json.loads(run("audit", handbook, "--json").out)
    assert {row["source"]: row["status"] for row in result["documents"]} == {
        "travel_final.md": "superseded",
        "travel_v2.md": "current",
        "vpn.md": "stale",
    }
    assert "<del>The daily meal allowance is 40 euros.</del>" in (tmp_path / "audit.html").read_text()


def test_report_of_a_directory_has_the_audit_and_escapes_its_text(run, handbook, tmp_path):
    (handbook / "travel_v2.md").write_text(POLICY.format("<script>55</script>"))
    run("report", handbook, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("Document audit" in page, "Refresh first" in page, "<script>" in page) == (True, True, False)


def test_ask_and_stale_take_a_directory_of_documents(run, handbook):
    answer = json.loads(run("ask", handbook, "What is the meal allowance?", "--json").out)
    assert (answer["evidence"][0]["fact"]["source"], answer["verdict"]["ok"]) == ("travel_v2.md", True)
    assert "ABSTAIN" in run("ask", handbook, "How do I connect from home?").out
    assert "vpn.md" in [row["source"] for row in json.loads(run("stale", handbook, "--format", "json").out)]
