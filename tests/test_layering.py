"""Imports go one way, in the order that `docs/architecture.md` gives."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "xla_ws").rglob("*.py")
}


def imported_by(module):
    """The modules of ours that it names, in a function or at the top."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in MODULES else node.module for name in members)
    return names & MODULES.keys()


IMPORTS = {module: imported_by(module) for module in MODULES}


def documented_order():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    return re.findall(r"\w+", re.search(r"## Imports\n.*?```\n(.*?)```", page, re.S)[1])


def layer(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_the_order_names_everything_once():
    assert sorted(documented_order()) == sorted(set(map(layer, MODULES)))


def test_nothing_imports_what_comes_after_it():
    rank = documented_order().index
    backward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if rank(layer(other)) > rank(layer(module))
    ]
    assert not backward


def test_no_modules_form_a_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()
