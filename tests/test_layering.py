"""Imports go one way, in the order that `docs/architecture.md` gives."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

from xla_ws.launch.kinds import KINDS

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


def strings_in(module):
    nodes = ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8")))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_kinds_folders_and_the_registry_name_a_kind(kind):
    """Nothing else imports from those folders, or holds the name of the kind or of its families.

    The benchmarks are users' programs, and version 1 of the configs is a closed format. Any kind
    may build on the matmul's loop over tiles, and so do the passes of scaled f16. Attention's row
    term is a row-wise kernel. The graph names its operations, of which one shares a kind's name.
    """
    names = {kind, *(family.spec_type.kind for family in KINDS[kind].families)}
    built_on_it = {"matmul": (*KINDS, "scaled"), "rowwise": ("row_term",)}.get(kind, ())
    exempt = {kind, *built_on_it, "bench", "version_1", "kinds"}
    others = [module for module in MODULES if exempt.isdisjoint(module.split("."))]
    assert [x for x in others if any(kind in other.split(".") for other in IMPORTS[x])] == []
    operations = ["xla_ws.hlo.graph"] if kind == "convolution" else []
    assert [x for x in others if names & strings_in(x)] == operations


def test_no_folder_is_crowded():
    files = (path for root in ("xla_ws", "tests") for path in (ROOT / root).rglob("[!_]*.py"))
    counts = collections.Counter(path.parent for path in files)
    assert not [folder for folder, count in counts.items() if count > 15]
