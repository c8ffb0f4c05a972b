"""The public names, the layer order, and the absence of import cycles."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import perishable
import perishable_langchain
import perishable_llamaindex
from perishable.errors import MissingExtraError, require_extra

LAYERS = [
    "caches errors",
    "facts",
    "curves embedders planted",
    "history",
    "focus",
    "text",
    "survival",
    "evidence",
    "telemetry",
    "shadow",
    "retrieval",
    "guard",
    "inference persistence",
    "freshness",
    "backtesting cli documents graph ingestion reporting temporal tools",
]
LAYER_INDICES = {f"perishable.{name}": index for index, names in enumerate(LAYERS) for name in names.split()}
FRAMEWORK_PREFIXES = {
    "perishable": ("langchain", "langgraph", "llama_index", "perishable_"),
    "perishable_langchain": ("llama_index", "perishable_llamaindex"),
    "perishable_llamaindex": ("langchain", "langgraph", "perishable_langchain"),
}


def find_module_paths():
    paths = {}
    for package in (perishable, perishable_langchain, perishable_llamaindex):
        package_directory = Path(package.__file__).parent
        for path in package_directory.rglob("*.py"):
            parts = path.relative_to(package_directory.parent).with_suffix("").parts
            paths[".".join(parts).removesuffix(".__init__")] = path
    return paths


MODULE_PATHS = find_module_paths()


def find_imports(path):
    """Yield every imported module, including imports inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


IMPORTS = {module: set(find_imports(path)) for module, path in MODULE_PATHS.items()}


def get_layer_index(module):
    if module == "perishable" or module.startswith("perishable_"):
        return len(LAYERS)
    return LAYER_INDICES[".".join(module.split(".")[:2])]


def test_no_module_imports_from_a_later_layer():
    violations = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports & MODULE_PATHS.keys()
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert violations == []


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "subpackages"])
def test_imports_have_no_cycle(depth):
    graph = {}
    for module, imports in IMPORTS.items():
        node, *dependencies = (".".join(name.split(".")[:depth]) for name in (module, *imports))
        graph.setdefault(node, set()).update(set(dependencies) - {node})
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()  # raises CycleError with the cycle


def test_no_package_imports_another_framework():
    violations = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if imported.startswith(FRAMEWORK_PREFIXES[module.split(".")[0]])
    ]
    assert violations == []


def test_public_names_are_unchanged():
    core = """Audit audit
    Backtest ConvergenceError Curve DatabaseError EventGraph Evidence Exponential Focus Freshness
    InputError Linear PerishableError PerishableWarning PowerLaw Request SetupError Shadow
    StaleEvidenceError TimeToLive Verdict Weibull backtest parse_focus report verify"""
    both = """FreshRetriever FreshnessObserver GraphRetriever TemporalEmbeddings fit_freshness
    freshness_tools guard IndexUpdater audit"""
    langchain = (
        "FreshnessCompressor FreshnessMiddleware MemoryRetriever ValidityCallback document_prompt format_docs"
    )
    llamaindex = "FreshnessPostprocessor ValidityHandler VerdictEvent"
    for package, names in (
        (perishable, core),
        (perishable_langchain, f"{both} {langchain}"),
        (perishable_llamaindex, f"{both} {llamaindex}"),
    ):
        assert sorted(package.__all__) == sorted(names.split())
        assert all(getattr(package, name) for name in package.__all__)


def test_assessing_loads_nothing_heavy():
    program = """
import datetime, sys
from perishable import Freshness, verify
verify([Freshness(default_half_life=datetime.timedelta(1)).assess([{"time": "2020-01-01"}])])
print(sorted({"pandas", "scipy", "sklearn", "torch", "pydantic"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_missing_extra_gives_the_command_that_installs_it():
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[local\]'"), require_extra("local"):
        import no_such_package  # noqa: F401
