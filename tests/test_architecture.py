"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

SOURCES = sorted((Path(__file__).parents[1] / "swift").rglob("*.py"))


def test_no_folder_has_more_than_16_modules():
    assert {folder: n for folder, n in Counter(path.parent for path in SOURCES).items() if n > 16} == {}


def test_no_public_class_name_is_used_twice():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and imports of types count too."""
    graph = grimp.build_graph("swift", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES)
