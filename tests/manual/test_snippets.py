"""The Python in the README and the manual runs, top to bottom within a page."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from manual import readme_app

PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)  # indented inside tabs
PAGES = {
    page.name: [textwrap.dedent(code) for _, code in blocks]
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    if (blocks := PYTHON_BLOCK.findall(page.read_text(encoding="utf-8")))
}

pytestmark = pytest.mark.filterwarnings("ignore::perishable.PerishableWarning")


@pytest.mark.parametrize("framework", readme_app.PACKAGES)
def test_readme(framework):
    readme_app.run_snippet(framework)


@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("snippets")
    monkeypatch.setitem(sys.modules, "snippets", module)
    exec(compile("\n".join(PAGES[page]), page, "exec"), vars(module))
