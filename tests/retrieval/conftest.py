import warnings

import pytest

from perishable import PerishableWarning
from support.postgres import postgres_url  # noqa: F401
from support.stores import FRAMEWORKS, TableEmbeddings


@pytest.fixture
def make_app(request):
    """Return a factory for a populated store, named as in "langchain chroma cosine"."""

    def create_app(name, items, length=1.0):
        framework, engine, metric = [*name.split(), None][:3]
        url = request.getfixturevalue("postgres_url") if engine in ("postgres", "pgtable") else None
        app = FRAMEWORKS[framework](engine, metric, TableEmbeddings(length), url)
        app.url, app.ids = url, app.add_items(items)
        return app

    # A rejected lookup only warns, so warnings are errors here.
    with warnings.catch_warnings():
        warnings.simplefilter("error", PerishableWarning)
        yield create_app
