"""The package's modules import each other in no circle."""

import ast
import graphlib
import importlib.util

from registry_process import SOURCE


def imports():
    """Returns the modules that each module imports as it loads, those for type checks included."""
    paths = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.glob("kvregistry/**/*.py")}
    modules = {name.removesuffix(".__init__") for name in paths}
    graph = {}
    for name, path in paths.items():
        found = graph[name.removesuffix(".__init__")] = set()
        top_level = [node for node in ast.parse(path.read_text()).body if not isinstance(node, ast.FunctionDef)]
        for node in (inner for outer in top_level for inner in ast.walk(outer)):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {f"{source}.{a.name}" if f"{source}.{a.name}" in modules else source for a in node.names}
            elif isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
        found &= modules
    return graph


def test_no_import_circle():
    graph = imports()
    assert "kvregistry._holds" in graph["kvregistry.peers"] & graph["kvregistry.plugins.core.peers"]
    graphlib.TopologicalSorter(graph).prepare()
