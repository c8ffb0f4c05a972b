"""Contract tests: every private name that the store connectors use exists on the real objects."""

import ast
from operator import attrgetter
from pathlib import Path

import pytest

import perishable
from support.stores import FRAMEWORKS, make_distractors

PRIVATE_PATHS = {
    "langchain faiss": "store._normalize_L2 store.docstore._dict store._select_relevance_score_fn",
    "langchain chroma": "store._collection store._chroma_collection",
    "langchain qdrant": "store._client._client._get_collection collection._get_payload",
    "langchain postgres": "store._distance_strategy store._create_filter_clause",
    "langchain pgtable": "store._PGVectorStore__vs",
    "llamaindex memory": """retriever._vector_store retriever._index retriever._embed_model retriever._kwargs
        retriever._vector_store_query_mode retriever._node_ids retriever._doc_ids retriever._filters
        retriever._needs_embedding retriever._similarity_top_k retriever._build_vector_store_query
        retriever._retrieve retriever._aretrieve source.docstore._kvstore._collections_mappings
        source.docstore._node_collection""",
    "llamaindex faiss IDMap2,Flat": """store._faiss_index store._faiss_id_to_node_id_map
        store._node_id_to_faiss_id_map""",
    "llamaindex chroma": "store._collection store._query",
    "llamaindex qdrant": "store._client store._aclient store._build_query_filter",
    "llamaindex postgres": "store._customize_query_fn store._initialize store._table_class store._session",
}
PINNED_BY_HOSTED_STORE_TESTS = {"_store", "_metadata_field"}


@pytest.mark.parametrize("name", PRIVATE_PATHS)
def test_private_names_exist(make_app, name):
    app = make_app(name, make_distractors(1))
    app.retriever = app.make_plain_retriever()
    app.collection = app.store.client._client.collections["facts"] if app.engine == "qdrant" else None
    attrgetter(*PRIVATE_PATHS[name].split())(app)  # raises AttributeError with the missing name


def list_private_names(path):
    """Yield the private attributes that `path` reads from, or replaces on, objects other than `self`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        is_foreign_attribute = isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        name = node.attr if is_foreign_attribute else node.arg if isinstance(node, ast.keyword) else None
        if name and name.startswith("_") and not name.endswith("__"):
            yield name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_private_names_are_confined_and_listed(framework):
    directory = Path(FRAMEWORKS[framework].package.__file__).parent
    listed = set(" ".join(PRIVATE_PATHS.values()).replace(".", " ").split()) | PINNED_BY_HOSTED_STORE_TESTS
    backends = Path(perishable.__file__).parent.glob("retrieval/backends/*.py")
    for path in (directory / "internals" / "stores.py", directory / "internals" / "search.py", *backends):
        assert set(list_private_names(path)) <= listed
    for module in ("ingestion", "retriever", "tools"):
        assert list(list_private_names(directory / f"{module}.py")) == []
