"""The audit of directories, checkouts and stores."""

import json

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.schema import TextNode

import perishable_langchain
import perishable_llamaindex
from perishable import InputError, audit
from perishable.history.files import MAX_FILE_SIZE
from support.handbook import (
    POLICY,
    commit_files,
    get_now,
    make_chunk,
    make_html_page,
    make_paragraph,
    write_file,
)

EDIT = ("A hotel night may cost 90 euros.", "A hotel night may cost 120 euros.")


def get_statuses(result):
    return {report.source: report.status for report in result.documents}


def test_directory_audit_lists_copies_and_old_documents(tmp_path):
    write_file(tmp_path / "costs_final.md", POLICY.format(90), "2025-10-01")
    write_file(tmp_path / "costs_v2.md", POLICY.format(120).replace("Trains", "*Trains*"), "2026-07-01")
    write_file(
        tmp_path / "api.md", f"---\ntitle: API\ndate: 2019-03-01\n---\n{make_paragraph(1)}", "2026-08-01"
    )
    result = audit(tmp_path, clock=get_now)
    assert list(get_statuses(result).items()) == [
        ("costs_final.md", "superseded"),
        ("api.md", "stale"),
        ("costs_v2.md", "current"),
    ]
    [copy] = json.loads(json.dumps(result.to_json()))["copies"]
    assert (copy["newer_source"], copy["differences"]) == ("costs_v2.md", [list(EDIT)])


def test_archived_copy_with_a_later_date_is_the_older_copy(tmp_path):
    write_file(tmp_path / "costs.md", POLICY.format(120), "2025-10-01")
    write_file(tmp_path / "archive/costs.md", POLICY.format(90), "2026-07-01")
    [copy] = audit(tmp_path, clock=get_now).copies
    assert (copy.source, copy.newer_source, copy.differences) == ("archive/costs.md", "costs.md", [EDIT])


def test_siblings_are_not_copies(tmp_path):
    write_file(tmp_path / "tarn.md", f"# Tarn branch\n{POLICY.format(90)}", "2025-10-01")
    write_file(tmp_path / "pell.md", f"# Pell branch\n{POLICY.format(120)}", "2026-07-01")
    write_file(tmp_path / "north/rules.md", f"{make_paragraph(1)} It is 1.", "2025-10-01")
    write_file(tmp_path / "south/rules.md", f"{make_paragraph(1)} It is 2.", "2026-07-01")
    result = audit(tmp_path, clock=get_now)
    assert (set(get_statuses(result).values()), result.copies) == ({"current"}, [])
    assert [copy.source for copy in result.similar] == ["north/rules.md"]


def test_checkout_dates_a_document_by_its_last_change_of_content(tmp_path):
    commit_files(tmp_path, "2015-01-01", {"a.md": make_paragraph(1), "costs.md": POLICY.format(90)})
    commit_files(
        tmp_path, "2026-07-01", {"a.md": None, "b.md": f"> {make_paragraph(1)}", ".gitignore": "site"}
    )
    commit_files(tmp_path, "2026-08-01", {"costs.md": POLICY.format(120), "costs_old.md": POLICY.format(90)})
    write_file(tmp_path / "site/costs.html", POLICY.format(120), "2026-08-20")
    result = audit(tmp_path, clock=get_now)
    years = {report.source: report.modified.year for report in result.documents}
    assert years == {"b.md": 2015, "costs_old.md": 2015, "costs.md": 2026}
    assert [(copy.source, copy.differences) for copy in result.copies] == [("costs_old.md", [EDIT])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_endings_give_the_same_text(tmp_path, encoding):
    text = f"Café rules\n\n{POLICY}"
    write_file(tmp_path / "a_old.txt", text.replace("\n", "\r\n").encode(encoding), "2025-10-01")
    write_file(tmp_path / "a.txt", text, "2026-07-01")
    assert [(copy.overlap, copy.differences) for copy in audit(tmp_path).copies] == [(1, [])]


def test_front_matter_is_read_with_any_line_ending(tmp_path):
    write_file(tmp_path / "a.md", f"---\rdate: 2019-03-01\r---\r{POLICY}", "2026-07-01")
    assert audit(tmp_path).documents[0].modified.year == 2019


def test_unreadable_files_are_listed_with_the_cause(tmp_path):
    files = {"a.md": POLICY, "empty.md": "", "binary.md": bytes(range(256)) * 9, "scan.pdf": "%PDF"}
    for name, content in (files | {"huge.txt": "x" * (MAX_FILE_SIZE + 1)}).items():
        write_file(tmp_path / name, content, "2026-07-01")
    result = audit(tmp_path, clock=get_now)
    assert get_statuses(result) == {"a.md": "current"}
    causes = {"binary.md": "binary", "huge.txt": "larger than", "scan.pdf": "loader", "empty.md": "empty"}
    assert {name: cause for name, cause in causes.items() if cause in result.skipped[name]} == causes
    with pytest.raises(InputError, match="not a directory"):
        audit(tmp_path / "missing")


def test_a_file_name_that_is_not_utf8_is_skipped(tmp_path):
    commit_files(tmp_path, "2026-07-01", {"a.md": POLICY, "b\udcff.md": POLICY})
    [reason] = audit(tmp_path, document="page").skipped.values()
    assert "not UTF-8" in reason


def test_shared_boilerplate_does_not_make_copies():
    chunks = [
        make_chunk(text, f"{index}.md", f"2026-0{index % 8 + 1}-01")
        for index in range(1000)
        for text in (POLICY, make_paragraph(index))
    ]
    messages = []
    result = audit(chunks, clock=get_now, progress=messages.append)
    assert (len(result.documents), result.copies, result.similar) == (1000, [], [])
    assert "Comparing 2,000 chunks" in messages


@pytest.mark.parametrize("framework", [perishable_langchain, perishable_llamaindex])
def test_store_audit_finds_old_revisions(framework):
    items = [
        (POLICY.format(90), {"file_path": "costs.md", "last_modified": "2025-10-01"}),
        (POLICY.format(120), {"file_path": "costs.md", "last_modified": "2026-07-01"}),
    ]
    if framework is perishable_langchain:
        documents = [Document(text, metadata=metadata) for text, metadata in items]
        store = InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=4))
    else:
        nodes = [TextNode(text=text, metadata=metadata) for text, metadata in items]
        store = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=4))
    [copy] = framework.audit(store, clock=get_now).copies
    assert (copy.source, copy.newer_source, copy.differences) == ("costs.md", "costs.md", [EDIT])


def test_audit_prints_as_a_report(tmp_path):
    write_file(tmp_path / "costs_old.md", POLICY.format(90), "2025-10-01")
    write_file(tmp_path / "costs.md", POLICY.format(120), "2026-07-01")
    write_file(tmp_path / "\x1b[2J.md", "", "2026-07-01")
    text = str(audit(tmp_path, clock=get_now))
    assert text.startswith("1 of 2 documents are probably outdated, by the prior for documents.\n")
    assert f"costs.md (2026-07-01)\n    - {EDIT[0]}\n    + {EDIT[1]}\n" in text
    assert ("is empty" in text, "\x1b" in text) == (True, False)


def test_html_is_compared_by_its_text(tmp_path):
    for name, amount, time in (("costs_old.html", 90, "2025-10-01"), ("costs.html", 120, "2026-07-01")):
        write_file(tmp_path / name, make_html_page(amount), time)
    write_file(tmp_path / "deep.html", "<div>" * 5000 + "Text", "2026-07-01")
    result = audit(tmp_path, clock=get_now)
    assert [copy.differences for copy in result.copies] == [[EDIT]]
    assert "nested too deeply" in result.skipped["deep.html"]


def test_periodic_reports_are_not_copies_and_versions_with_one_date_are(tmp_path):
    for name, amount in {"reports/2024.md": 90, "reports/2025.md": 120}.items():
        write_file(tmp_path / name, POLICY.format(amount), f"{name[8:12]}-12-01")
    for version in (9, 10):
        write_file(tmp_path / f"terms_v{version}.md", f"{make_paragraph(1)} It is {version}.", "2026-07-01")
    result = audit(tmp_path, clock=get_now)
    assert ([copy.source for copy in result.copies], result.similar) == (["terms_v9.md"], [])


def test_a_fragment_in_overlapping_chunks_is_no_difference():
    new_texts = [POLICY.format(120), "cost 120 euros. Claims are paid with the next salary."]
    chunks = [make_chunk(text, "a.md", "2026-07-01") for text in new_texts]
    [copy] = audit([make_chunk(POLICY.format(90), "a.md", "2025-10-01"), *chunks], clock=get_now).copies
    assert copy.differences == [EDIT]
