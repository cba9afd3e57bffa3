"""Who may import what. All but train/ must work where torch is absent or the GPU is sick."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"run": set(), "train": {"run"}, "launch": {"run"}, "report": {"run"}}
HEAVY = {"torch", "megatron", "transformer_engine"}


def imports_of(path):
    package = ".".join(["outlast", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", [*MAY_IMPORT, "cli"])
def test_a_package_imports_only_what_it_may(package):
    names = [
        name.split(".") for path in (ROOT / package).rglob("*.py") for name in imports_of(path)
    ]
    assert names
    if package != "cli":
        assert {name[1] for name in names if name[0] == "outlast"} <= {
            package,
            *MAY_IMPORT[package],
        }
    if package != "train":
        assert not HEAVY & {name[0] for name in names}


@pytest.mark.slow
def test_the_supervisor_and_the_agent_load_no_torch():
    modules = "cli.main cli.train launch.supervisor.main launch.agent.agent report.summary"
    code = "".join(f"import outlast.{module};" for module in modules.split())
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code} import sys; print(*sys.modules)"], text=True
    )
    assert not HEAVY & set(loaded.split())


def import_graph():
    """Each module, and the modules of Outlast that it imports, inside functions too."""
    paths = {
        tuple(
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ): path
        for package in [*MAY_IMPORT, "cli"]
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = [
            tuple(name.split(".")[1:]) for name in imports_of(path) if name.startswith("outlast.")
        ]
        graph[module] = {name if name in paths else name[:-1] for name in names}
    return graph


def find_cycle(graph, depth):
    """Gives a cycle among the modules, or among their packages once names are cut to `depth`."""
    sorter = TopologicalSorter()
    for module, imported in graph.items():
        others = {name[:depth] for name in imported} - {module[:depth]}
        sorter.add(".".join(module[:depth]), *map(".".join, others))
    try:
        sorter.prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [2, 3, None], ids=["sub-packages", "their parts", "modules"])
def test_there_is_no_import_cycle(depth):
    assert find_cycle(import_graph(), depth) is None


def test_a_cycle_between_sub_packages_is_found_where_no_modules_form_one():
    graph = {("run", "a", "x"): {("run", "b", "x")}, ("run", "b", "y"): {("run", "a", "y")}}
    assert find_cycle(graph, None) is None
    assert set(find_cycle(graph, 2)) == {"run.a", "run.b"}


def test_every_module_and_public_class_has_a_docstring():
    missing = []
    for package in [*MAY_IMPORT, "cli"]:
        for path in (ROOT / package).rglob("*.py"):
            module = ast.parse(path.read_text())
            classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
            missing += [
                f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 1)}"
                for node in [module, *(each for each in classes if not each.name.startswith("_"))]
                if not ast.get_docstring(node)
            ]
    assert missing == []
