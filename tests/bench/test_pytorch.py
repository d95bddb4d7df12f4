"""The models in PyTorch compute what those in JAX do. These tests need PyTorch, on any device."""

import dataclasses
import importlib

import jax
import numpy as np
import pytest

from xla_ws.bench import pytorch
from xla_ws.bench.measure import abstract
from xla_ws.bench.reference import widened
from xla_ws.bench.suites import MODELS
from xla_ws.judging import accuracy, race

torch = pytest.importorskip("torch")

CHANGES = {"mixture": {"top": 4}}
"""With fewer than all the experts, a rounding sends some token to another one."""


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """PyTorch runs where JAX does. It traces as for Inductor, but builds no kernels."""
    if jax.default_backend() == "cpu":
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        monkeypatch.setattr(pytorch, "_torch", lambda: torch)
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses gradients.
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        yield


def drawn(path, like, rng):
    """No bias is zero and no gain is one, so that a model must use each in its place."""
    name = jax.tree_util.keystr(path)
    if like.dtype == np.int32:
        return rng.integers(37, size=like.shape, dtype=np.int32)
    if name.startswith("[1]") and path[1:]:  # The optimizer's state, which hides no gradient.
        return rng.uniform(0, 1e-6, like.shape).astype(like.dtype)
    is_gain = "qk_norm" in name or (like.ndim == 1 and "bias" not in name)
    return rng.normal(is_gain, 0.1 if path[1:] else 1, like.shape).astype(like.dtype)


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_as_accurate_as_under_xla_on_every_call(name, mode):
    module = importlib.import_module(f"xla_ws.bench.models.{name}")
    config = dataclasses.replace(module.SIZES["tiny"], **CHANGES.get(name, {}))
    rng = np.random.default_rng(0)
    function, types = abstract(lambda: getattr(module, mode)(config))
    args = jax.device_put(jax.tree.map_with_path(lambda *x: drawn(*x, rng), types))
    exact = jax.jit(widened(function))(*args)
    xla = accuracy.distances(jax.jit(function, compiler_options=race.AS_WRITTEN)(*args), exact)

    contender = pytorch.model(name, mode, config, *args)  # This is its first call.
    result = contender(*args).arrays()
    verdict = accuracy.contract(accuracy.distances(result, exact), xla)
    assert verdict.holds, str(verdict)
