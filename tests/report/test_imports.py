"""The modules of specdec.report import each other in one direction only, also inside functions."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.tiny import ROOT

PACKAGE = "specdec.report"


def imported_names(source):
    """Yield every dotted name that `source` imports, at any depth of nesting."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), PACKAGE)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def import_order(sources):
    """Sort the modules so that each follows those that it imports. A circle raises `CycleError`."""
    graph = {name: set(imported_names(source)) & sources.keys() for name, source in sources.items()}
    return list(TopologicalSorter(graph).static_order())


@pytest.fixture
def sources():
    return {f"{PACKAGE}.{path.stem}": path.read_text("utf-8") for path in (ROOT / "specdec" / "report").glob("*.py")}


def test_no_modules_of_the_report_import_each_other_in_a_circle(sources):
    order = import_order(sources)
    assert order.index(f"{PACKAGE}.results") < order.index(f"{PACKAGE}.page") < order.index(f"{PACKAGE}.model")


@pytest.mark.parametrize(
    "statement", ["from specdec.report.model import Report", "from specdec.report import page", "from . import text"]
)
def test_a_circle_through_a_function_is_noticed(sources, statement):
    sources[f"{PACKAGE}.results"] += f"\ndef late():\n    {statement}\n"
    with pytest.raises(CycleError):
        import_order(sources)
