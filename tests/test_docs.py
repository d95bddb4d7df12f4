"""The examples in the README, the manual and `examples/` run, and show what they say."""

import json
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import ON_GPU, spec
from xla_ws.cli.main import main

ROOT = Path(__file__).parents[1]
LAYER = spec(8192, 512), spec(512, 2048)


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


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


def test_the_manuals_report_is_what_the_command_prints(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    command, *printed = block("docs/usage.md", "console").splitlines()
    assert main([*command.split()[2:], "--target=h100"]) == 0
    assert capsys.readouterr().out.splitlines() == printed


@pytest.mark.skipif(ON_GPU, reason="on a GPU the demo is a benchmark")
def test_the_demo_says_that_it_simulates(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 fusion in 1 kernel" in printed
    assert "simulator" in printed
