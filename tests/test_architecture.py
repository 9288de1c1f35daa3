import ast
import graphlib
import re
from pathlib import Path

import pytest

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
MODULE_PATHS = sorted((REPOSITORY_DIRECTORY / "kagglekit").glob("*.py"))
LAST_LAYER_WITHOUT_TORCH = 2


def read_layers():
    text = (REPOSITORY_DIRECTORY / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| (\d) \|.*\| (`.*) \|$", text, re.MULTILINE)
    return {name: int(layer) for layer, row in rows for name in re.findall(r"`(\w+)`", row)}


def iterate_imports(node):
    """Yield the import statements that can run, which excludes those under `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(child)


def list_package_imports(path):
    names = set()
    for node in iterate_imports(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            names.update(node.module or alias.name for alias in node.names)
    return names - {"__version__"}


def test_layer_table_lists_every_module():
    assert set(read_layers()) == {path.stem for path in MODULE_PATHS}


@pytest.mark.parametrize("path", MODULE_PATHS, ids=lambda path: path.stem)
def test_module_imports_no_higher_layer(path):
    layers = read_layers()
    assert [name for name in list_package_imports(path) if layers[name] > layers[path.stem]] == []
    if layers[path.stem] <= LAST_LAYER_WITHOUT_TORCH:
        statements = [ast.unparse(node) for node in iterate_imports(ast.parse(path.read_text()))]
        assert [statement for statement in statements if re.match(r"(import|from) torch\b", statement)] == []


def test_import_graph_has_no_cycle():
    graph = {path.stem: list_package_imports(path) for path in MODULE_PATHS}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
