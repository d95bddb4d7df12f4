"""The examples in the docs and in `examples/` show what they say, and the docs' links resolve."""

import json
import re
import runpy
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import urlparse

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import ON_GPU, skip_if_the_plugin_is_foreign, spec
from xla_ws.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
LAYER = spec(8192, 512), spec(512, 2048)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def block(page, language):
    return blocks(page, language)[0]


def prose(page):
    """The text of a page without its fenced code."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub gives to a page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings)
    repeats = {f"{name}-{n}" for name, count in counts.items() for n in range(1, count)}
    return set(counts) | repeats


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if anchor and target.suffix == ".md":
        return target.exists() and anchor in anchors(target)
    return target.exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)\)", without_code)
    relative = [link for link in links if not urlparse(link).scheme]
    assert [link for link in relative if not resolves(link, page)] == []


def test_the_readmes_example(capsys):
    try:
        exec(block("README.md", "python"), {})
    finally:
        xla_ws.unregister()
    assert "1 fusion in 1 kernel" in capsys.readouterr().out


def layer(x, w):
    return jnp.tanh(x @ w)


def test_the_manuals_python(capsys):
    exec(block("docs/usage.md", "python"), {"fn": layer, "args": LAYER})
    assert "1 fusion in 1 kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "args", "kind"),
    [
        ("swiglu", (*LAYER, LAYER[1]), "matmul"),
        ("attention", (spec(4, 16, 2048, 128),) * 3, "attention"),
        ("loss", (*LAYER, jax.ShapeDtypeStruct((8192,), jnp.int32)), "cross_entropy"),
    ],
)
def test_the_manuals_example_of_each_kind_is_one_fusion(name, args, kind):
    defined = {"jax": jax, "jnp": jnp}
    exec("\n".join(blocks("docs/fusion.md", "python")), defined)
    report = xla_ws.inspect(defined[name], *args, target="h100").to_dict()
    assert [fusion["kind"] for fusion in report["fusions"]] == [kind]
    assert not report["skipped"]


@pytest.mark.skipif(jax.device_count() < 4, reason="its mesh has four devices")
def test_the_manuals_sharded_report_is_what_inspect_prints(capsys):
    exec(block("docs/sharding.md", "python"), {})
    assert block("docs/sharding.md", "text") in capsys.readouterr().out


def test_the_manual_explains_every_parameter():
    (fusion,) = xla_ws.inspect(layer, *LAYER, target="h100").to_dict()["fusions"]
    section = re.search(r"## Parameters\n(.*?)\n#", prose(ROOT / "docs/tuning.md"), re.S)[1]
    assert set(re.findall(r"^\| `(\w+)`", section, re.M)) == set(fusion["parameters"])


def test_the_manuals_entry_applies(tmp_path):
    (path := tmp_path / "configs.jsonl").write_text(
        block("docs/tuning.md", "json").replace("\n", "")
    )
    (fusion,) = xla_ws.inspect(layer, *LAYER, configs=path, target="h100").to_dict()["fusions"]
    assert fusion["origin"] == f"{path}:1"


def test_the_manuals_attribute_applies(tmp_path, capsys):
    attribute = re.search("{xla_ws.*}", block("docs/tuning.md", "mlir"))[0]
    text = jax.jit(layer).lower(*LAYER).as_text().replace(" : (tensor", f" {attribute} : (tensor")
    (path := tmp_path / "model.mlir").write_text(text)
    assert main(["inspect", str(path), "--json"]) == 0
    (fusion,) = json.loads(capsys.readouterr().out)["fusions"]
    assert "attribute" in fusion["origin"] and fusion["parameters"]["tile_n"] == 128


@pytest.mark.parametrize("page", ["README.md", "docs/report.md"])
def test_the_manuals_report_is_what_the_command_prints(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    command, *printed = block(page, "console").splitlines()
    assert main([*command.split()[2:], "--target=h100"]) == 0
    assert capsys.readouterr().out.splitlines() == printed


def test_the_manuals_details_are_what_the_command_prints(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["inspect", "examples/flax_mlp.py:example", "--details", "--target=h100"]) == 0
    assert block("docs/report.md", "text") in capsys.readouterr().out


def test_the_manual_explains_every_field_of_the_report():
    report = xla_ws.inspect(lambda x, w: layer(x, w) @ w.T, *LAYER, target="h100").to_dict()
    (fusion,), (dot,), totals = report["fusions"], report["skipped"], report["totals"]
    named = set(re.findall(r"`(\w+)`", prose(ROOT / "docs/report.md")))
    assert {*report, *fusion, *dot, *totals, *totals["left"][0]} <= named


@pytest.mark.skipif(ON_GPU, reason="on a GPU the demo is a benchmark")
def test_the_demo_says_that_it_simulates(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 fusion in 1 kernel" in printed
    assert "simulator" in printed


def test_the_architectures_listings_are_in_its_programs_dump(tmp_path):
    skip_if_the_plugin_is_foreign()
    defined = {}
    exec(block("docs/architecture.md", "python"), defined)
    with xla_ws.enabled(target="h100", dump_to=tmp_path):
        traced = jax.jit(defined["layer"]).trace(defined["x"], defined["w"])
        traced.lower(lowering_platforms=("cuda",))
    args = defined["layer"], defined["x"], defined["w"]
    xla_ws.inspect(*args, target="a100", force=True, dump_to=tmp_path)
    dumped = "".join(path.read_text() for path in tmp_path.glob("*/*"))
    lines = "".join(blocks("docs/architecture.md", "text")).splitlines()
    assert len(lines) > 30
    assert [x for x in lines if x.removesuffix("...").strip() not in dumped] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_module_that_a_page_names_exists(page):
    roots = "|".join(x.name for x in (ROOT / "xla_ws").iterdir() if x.is_dir())
    named = re.findall(rf"`((?:xla_ws|tests|{roots})/[a-z_0-9/.]+)`", prose(page))
    files = [str(path) for root in ("xla_ws", "tests") for path in (ROOT / root).rglob("*")]
    known = {form for file in files for form in (file, file + "/", file.removesuffix(".py"))}
    assert [x for x in named if not any(form.endswith("/" + x) for form in known)] == []
