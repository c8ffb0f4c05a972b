"""Re-acquisition from local files, and the optional store update, in both frameworks."""

import pytest
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode

import perishable_langchain as lc
import perishable_llamaindex as li
from perishable import Freshness, InputError, Request
from perishable.documents import LocalFiles
from perishable_langchain.ingestion import list_items as list_documents
from perishable_llamaindex.ingestion import list_items as list_nodes
from support import langchain_apps, llamaindex_apps
from support.handbook import HOTEL_QUESTION, POLICY, make_paragraph, write_file

INDEXED = "2019-01-01"


class LangChainStore:
    def __init__(self, source):
        self.store, self.records = (
            InMemoryVectorStore(langchain_apps.BagOfWords()),
            InMemoryRecordManager("a"),
        )
        chunk = Document(
            POLICY.format(90), metadata={"source": source, "last_modified": INDEXED, "team": "hr"}
        )
        index([chunk], self.records, self.store, source_id_key="source", key_encoder="sha256")
        self.updater, self.freshness = lc.IndexUpdater(self.store, self.records), Freshness()

    def run_guard(self, reacquire):
        retriever = lc.FreshRetriever(self.store, freshness=self.freshness, k=1)
        chain = retriever | (lambda hits: hits[0].page_content if hits else "")
        return lc.guard(chain, reacquire=reacquire).invoke(HOTEL_QUESTION)

    def list_items(self):
        return list(list_documents(self.store))


class LlamaIndexStore:
    def __init__(self, source):
        node = TextNode(
            text=POLICY.format(90), metadata={"file_path": source, "last_modified": INDEXED, "team": "hr"}
        )
        self.index = VectorStoreIndex([node], embed_model=llamaindex_apps.BagOfWords())
        self.updater, self.freshness = li.IndexUpdater(self.index), Freshness()

    def run_guard(self, reacquire):
        retriever = li.FreshRetriever(self.index, freshness=self.freshness, k=1)
        engine = RetrieverQueryEngine.from_args(retriever, llm=MockLLM())  # it repeats its prompt
        return str(li.guard(engine, reacquire=reacquire).query(HOTEL_QUESTION))

    def list_items(self):
        return list(list_nodes(self.index))


@pytest.fixture
def root(tmp_path):
    write_file(tmp_path / "handbook/other.md", make_paragraph(0), INDEXED)
    return tmp_path / "handbook"


@pytest.fixture(params=[LangChainStore, LlamaIndexStore])
def store(request, root):
    return request.param(str(root / "costs.md"))


def write_new_revision(root):
    paragraphs = [make_paragraph(seed, 110) for seed in range(6)]
    write_file(root / "costs.md", "\n\n".join([*paragraphs, POLICY.format(120)]), "2021-01-01")


def test_unchanged_file_is_verified_and_not_read_again(store, root):
    write_file(root / "costs.md", POLICY.format(90), INDEXED)
    assert "90 euros" in store.run_guard(LocalFiles(root))
    assert "90 euros" in store.run_guard(None)


def test_changed_file_is_searched_and_the_store_is_untouched(store, root):
    items = store.list_items()
    write_new_revision(root)
    assert "120 euros" in store.run_guard(LocalFiles(root))
    assert "90 euros" not in store.run_guard(None)
    assert store.list_items() == items


def test_edit_that_kept_the_mtime_is_noticed(store, root):
    write_file(root / "costs.md", POLICY.format(120), INDEXED)
    assert "120 euros" in store.run_guard(LocalFiles(root))


def test_update_replaces_the_chunks_and_keeps_their_metadata(store, root):
    write_new_revision(root)
    assert "120 euros" in store.run_guard(LocalFiles(root, update=store.updater))
    texts, metadata = zip(*store.list_items(), strict=True)
    assert [text[-70:] for text in texts if "euros" in text] == [POLICY.format(120)[-70:]]
    assert {(record["team"], record["last_modified"][:10]) for record in metadata} == {("hr", "2021-01-01")}


def test_deleted_file_is_refused_and_removed(store, root):
    assert "90 euros" not in store.run_guard(LocalFiles(root, update=store.updater))
    assert store.list_items() == []


def make_request(source):
    return [
        Request(
            text="Old", source=source, document=source, document_key="source", facts=({"source": source},)
        )
    ]


def test_missing_index_file_is_deleted_unless_its_directory_has_moved(root):
    write_file(root / "hr/leave/index.md", "Leave", INDEXED)
    assert LocalFiles(root)(make_request("parking/index.md")) == "deleted"
    assert LocalFiles(root)(make_request("leave/index.md")) is None


def test_only_documents_below_the_root_are_read(root):
    write_file(root.parent / "private.md", "Private", INDEXED)
    write_file(root / "hr/nested.md", "Nested", INDEXED)
    write_file(root / "settings.yaml", "key: value", INDEXED)
    (root / "link.md").symlink_to(root.parent / "private.md")
    outside = ["../private.md", str(root.parent / "private.md"), "link.md", "https://example.com/other.md"]
    reacquire = LocalFiles(root)
    assert [reacquire(make_request(source)) for source in (*outside, "settings.yaml", "nested.md")] == [
        None
    ] * 6
    for source in ("hr/nested.md", "handbook/hr/nested.md", (root / "hr/nested.md").as_uri()):
        assert [chunk["text"] for chunk in reacquire(make_request(source))] == ["Nested"]
    with pytest.raises(InputError, match="root"):
        LocalFiles(root / "missing")


def test_load_reads_other_formats(root):
    write_file(root / "scan.pdf", b"%PDF", INDEXED)
    reacquire = LocalFiles(root, load=lambda path: [Document(path.name), TextNode(text="Page 2")])
    assert [chunk["text"] for chunk in reacquire(make_request("scan.pdf"))] == ["scan.pdf", "Page 2"]
