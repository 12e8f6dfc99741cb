"""The package has no import cycle, and no crowded directory."""

from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import bmxjax


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("bmxjax", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_directory_has_more_than_fifteen_modules():
    directories = {path.parent for path in Path(bmxjax.__file__).parent.rglob("*.py")}
    assert max(len(list(directory.glob("*.py"))) for directory in directories) <= 15
