"""The examples in the README, the manual and `examples/` run, and show what they say."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from harness import ON_GPU

import xla_ws
from xla_ws.cli.main import main

ROOT = Path(__file__).parents[1]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


def test_the_readmes_example(capsys):
    try:
        exec(block("README.md", "python"), {})
    finally:
        xla_ws.unregister()
    assert "1 fusion in 1 kernel" in capsys.readouterr().out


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
