"""The benchmark's models, and the examples that run one."""

import dataclasses
import importlib
import os
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support.harness import check
from xla_ws.bench.measure import abstract
from xla_ws.bench.models import common

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALLER = {"gemma": {"layers": 1}, "vit": {"image": 20}, "mixture": {"top": 4}}
"""Over more patches, XLA's own bf16 sum for a bias's gradient misses the CPU's capped bound. With
fewer than all the experts, a rounding sends some token to another one, in XLA's version too."""


def drawn(path, like, rng):
    """NumPy is quicker than compiling an initializer, and leaves no bias at zero."""
    if path[0].idx == 1:  # The optimizer's state.
        return np.zeros(like.shape, like.dtype)
    if like.dtype == np.int32:
        return rng.integers(37, size=like.shape, dtype=np.int32)
    name = jax.tree_util.keystr(path)
    is_scale = like.ndim == 1 and "bias" not in name
    spread = 0.1 if path[0].idx == 0 else 1
    return rng.normal(is_scale, spread, like.shape).astype(like.dtype)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma", "vit", "mixture"])
def test_a_training_step_meets_the_contract(name):
    if name == "gemma":  # NNX imports private parts of JAX, so it can lag behind a release.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = importlib.import_module(f"xla_ws.bench.models.{name}")
    config = dataclasses.replace(module.SIZES["tiny"], **SMALLER.get(name, {}))
    rng = np.random.default_rng(0)
    step, types = abstract(lambda: module.training(config))
    args = jax.tree.map_with_path(lambda path, like: drawn(path, like, rng), types)
    # The mean's error can be small by luck, and the update adds nothing to the gradient's.
    report = check(lambda *xs: step(*xs) | {"loss": None, "params": None}, *args)
    kinds = {fusion["kind"] for fusion in report["fusions"]} - {"skinny_matmul"}
    mlp = "ragged_dot" if name == "mixture" else "matmul"
    assert kinds == {"matmul", mlp, "attention", "attention_backward", "cross_entropy", "rowwise"}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generation_meets_the_contract(name, monkeypatch):
    monkeypatch.setattr(common, "NEW_TOKENS", 2)
    module = importlib.import_module(f"xla_ws.bench.models.{name}")
    generate, args = module.generation(dataclasses.replace(module.SIZES["tiny"], seq=2048))
    (fusion,) = check(generate, *args, kinds=["attention"])["fusions"]
    assert fusion["parameters"]["split_k"] > 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_training_with_the_backend_follows_plain_jax(dtype, capsys, monkeypatch, tmp_path):
    curves = tmp_path / "curves.csv"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--dtype", dtype, "--save", str(curves)])
    runpy.run_path(str(EXAMPLES / "train_gpt.py"), run_name="__main__")
    assert "no more than a seed does" in capsys.readouterr().out
    assert curves.read_text().splitlines()[-1].startswith("300,")


@pytest.mark.skipif(not os.environ.get("XLA_WS_TEST_DOWNLOADS"), reason="set XLA_WS_TEST_DOWNLOADS")
def test_trained_weights_meet_the_contract(capsys):
    runpy.run_path(str(EXAMPLES / "distilgpt2.py"), run_name="__main__")
    assert "within the numerics contract" in capsys.readouterr().out


@pytest.mark.skipif(not os.environ.get("XLA_WS_TEST_DOWNLOADS"), reason="set XLA_WS_TEST_DOWNLOADS")
def test_trained_weights_generate_text(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py", "Hi", "--tokens", "2"])
    runpy.run_path(str(EXAMPLES / "generate.py"), run_name="__main__")
    assert "within the numerics contract" in capsys.readouterr().out
