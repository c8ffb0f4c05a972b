from datetime import date, timedelta

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core.schema import TextNode

import perishable_langchain
import perishable_llamaindex
from perishable import InputError
from perishable.temporal import Projection
from support.monthly_prices import make_freshness
from temporal import test_langchain, test_llamaindex

pytest.importorskip("peft")


def make_examples(year):
    """Return a price every 40 days, and questions 30 days after each, where the next price is nearer."""
    days = [date(year, 1, 1) + timedelta(days=40 * step) for step in range(60)]
    documents = [Document("The price of Vela", metadata={"published": day.isoformat()}) for day in days]
    question_days = [day + timedelta(days=30) for day in days]
    return documents, [
        (f"The price of Vela on {day.isoformat()}?", row) for row, day in enumerate(question_days)
    ]


def make_embeddings(**options):
    return perishable_langchain.TemporalEmbeddings(test_langchain.BagOfWords(), make_freshness(), **options)


@pytest.fixture(scope="module")
def projection():
    return make_embeddings().fit(*make_examples(2001))


def test_backward_shift_generalizes_to_other_years_on_the_same_index(projection, tmp_path):
    documents, examples = make_examples(2015)
    store = InMemoryVectorStore(make_embeddings())
    make_embeddings().add_documents(store, documents, ids=list(map(str, range(len(documents)))))

    def compute_accuracy():
        return np.mean([store.similarity_search(question, 1)[0].id == str(row) for question, row in examples])

    assert compute_accuracy() < 0.1
    projection.save(tmp_path / "projection.npz")
    store.embedding = make_embeddings(projection=Projection.load(tmp_path / "projection.npz"))
    assert compute_accuracy() > 0.9


def test_undated_questions_are_unchanged(projection):
    assert make_embeddings(projection=projection).embed_query(
        "Who runs Vela?"
    ) == make_embeddings().embed_query("Who runs Vela?")


def test_both_frameworks_fit_the_same_projection(projection):
    documents, examples = make_examples(2001)
    nodes = [
        TextNode(
            text=document.page_content, metadata=document.metadata, excluded_embed_metadata_keys=["published"]
        )
        for document in documents
    ]
    embeddings = perishable_llamaindex.TemporalEmbeddings(test_llamaindex.BagOfWords(), make_freshness())
    embeddings.fit(nodes, examples)
    question = examples[0][0]
    assert np.allclose(
        embeddings.get_query_embedding(question), make_embeddings(projection=projection).embed_query(question)
    )


def test_cka_ignores_rotation_and_scale_only():
    import torch

    from perishable.temporal.training import compute_linear_cka

    random = np.random.default_rng(0)
    rows, noise = random.normal(size=(2, 200, 6))
    rotated = 3 * rows @ np.linalg.qr(random.normal(size=(6, 6)))[0] + 1
    assert compute_linear_cka(torch.tensor(rows), torch.tensor(rotated)).item() == pytest.approx(1)
    assert compute_linear_cka(torch.tensor(rows), torch.tensor(noise)).item() < 0.1


def test_invalid_examples_raise():
    documents, examples = make_examples(2001)
    with pytest.raises(InputError, match="position among the 60"):
        make_embeddings().fit(documents, [*examples, ("And in 2003?", 60)])
    with pytest.raises(InputError, match="Only 0 of 60"):
        make_embeddings().fit(documents, [("Who runs Vela?", 0)] * 60)
    with pytest.raises(InputError, match="Only 0 of 0"):
        make_embeddings().fit([], [])


def test_projection_with_another_wave_count_raises(projection):
    with pytest.raises(InputError, match="waves=16, not 8"):
        make_embeddings(projection=projection, waves=8)


def test_truncated_or_pickled_file_raises(projection, tmp_path):
    path = tmp_path / "projection.npz"
    projection.save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        Projection.load(path)
    np.savez(path, header=np.array([{}]))
    with pytest.raises(InputError, match="corrupt"):
        Projection.load(path)
