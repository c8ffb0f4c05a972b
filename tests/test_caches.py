"""An erased subject's text does not stay in the process's caches."""

import gc
import re
import uuid

import pytest

from perishable.text import TextModel
from perishable_langchain import guard
from support.stores import FRAMEWORKS, Item, TableEmbeddings, format_past_time, make_fact, make_freshness

MARKER = "qzxmarker"
MARKED_WORD = re.compile(MARKER + "[a-p]{20}", re.IGNORECASE)


def find_marked_strings():
    """Return the strings on the heap that contain a word that `query_about_subject` generated."""
    gc.collect()
    objects, seen, strings = gc.get_objects(), set(), set()
    while objects:
        for referent in gc.get_referents(objects.pop()):
            if type(referent) is str and MARKED_WORD.search(referent):
                strings.add(referent)
            elif type(referent) in (dict, tuple) and not gc.is_tracked(referent) and id(referent) not in seen:
                seen.add(id(referent))
                objects.append(referent)
    return strings


def query_about_subject(framework, freshness):
    """Observe, retrieve and check facts, chunks and notes that name a new subject. Return its name."""
    name = f"{MARKER.title()}{uuid.uuid4().hex.translate(str.maketrans('0123456789', 'ghijklmnop'))}"
    items = [
        make_fact(name, f"{name} lane", 7, 0.9, "city"),
        *(
            Item(
                f"{name} has lived in {city} since May 2020 and pays 40 euros.",
                0.8,
                {"time": format_past_time(age)} | source,
            )
            for city, age in (("Tarn", 300), ("Oslo", 3))
            for source in ({}, {"source": f"people/{name}.md"})
        ),
    ]
    app = FRAMEWORKS[framework]("faiss", None, TableEmbeddings(), None)
    app.add_items(items)
    freshness.observe([items[0].metadata])
    question = f"Where did {name} live last year?"
    app.retrieve(app.make_retriever(freshness=freshness, k=2, fetch_k=4), question=question)
    app.retrieve(app.make_retriever(freshness=freshness), question=f"Where does {name} live?")
    if framework == "langchain":
        chain = app.make_retriever(freshness=freshness) | (lambda hits: hits[-1].page_content)
        guard(chain).invoke(f"What does {name} pay?")
    return name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_erase_clears_the_subject_from_every_cache(framework):
    freshness = make_freshness(text=TextModel())
    name = query_about_subject(framework, freshness)
    assert find_marked_strings() - {name}
    assert freshness.erase(name) == 1
    del name
    assert find_marked_strings() == set()
