"""Whole layers, spelled as libraries spell them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import xla_ws
from tests.support.attentions import DIFFERENTIABLE, full_size
from tests.support.harness import BF16, check, normal
from tests.support.programs import PROGRAMS

MLPS = ["swiglu_mlp", "geglu_mlp", "gelu_mlp"]
ATTENTION_GRADIENTS = [f"{name}_grad" for name in DIFFERENTIABLE]
OTHERS = [
    name
    for name in PROGRAMS
    if name not in MLPS + ATTENTION_GRADIENTS and "stack" not in name and "entropy" not in name
]


@pytest.mark.parametrize("warp_specialize", [True, False])
@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_is_two_kernels_and_meets_the_contract(name, warp_specialize):
    fn, args = PROGRAMS[name]("small")
    report = check(fn, *args, warp_specialize=warp_specialize)
    assert len(report["fusions"]) == 2
    assert not report["skipped"]


@pytest.mark.parametrize("mean, scale", [(0.1, 1), (-0.1, 1), (0, 6)])
@pytest.mark.parametrize("name", MLPS)
def test_offset_and_peaked_inputs_meet_the_contract(name, mean, scale):
    fn, args = PROGRAMS[name]("small")
    check(fn, *jax.tree.map(lambda x: (x + mean * abs(x).max()) * scale, args))


@pytest.mark.parametrize("name", [*OTHERS, "dpa_gqa_grad", "equinox_mha_grad"])
def test_a_program_is_right_with_all_its_16_bit_dots_forced(name):
    fn, args = PROGRAMS[name]("small")
    if "dot_general" not in jax.jit(fn).lower(*args).as_text():
        assert xla_ws.inspect(fn, *args, force=True).to_dict()["fusions"] == []
    else:
        assert check(fn, *args, kinds=["matmul"])["fusions"]


@pytest.mark.parametrize("name", MLPS)
def test_at_full_size_the_activation_is_fused_by_default(name):
    fn, args = full_size(name)
    first, *_ = xla_ws.inspect(fn, *args).to_dict()["fusions"]
    assert first["sizes"] == {"batch": 1, "m": 8192, "n": 8192, "k": 2048}
    assert "tanh" in first["expression"] or "sigmoid" in first["expression"]


def test_an_equinox_mlp_under_vmap():
    mlp = eqx.nn.MLP(96, 40, 200, 2, jax.nn.gelu, dtype=BF16, key=jax.random.key(0))
    params, static = eqx.partition(mlp, eqx.is_array)
    report = check(lambda p, x: jax.vmap(eqx.combine(p, static))(x), params, normal(0, 72, 96))
    assert len(report["fusions"]) == 3
    assert not any(fusion["packed"] for fusion in report["fusions"])


def test_an_nnx_gated_mlp_with_float32_parameters_and_inputs():
    class Mlp(nnx.Module):
        def __init__(self, rngs):
            self.gate, self.up = (nnx.Linear(64, 160, dtype=BF16, rngs=rngs) for _ in range(2))

        def __call__(self, x):
            return nnx.silu(self.gate(x)) * self.up(x)

    graph, state = nnx.split(Mlp(nnx.Rngs(0)))
    x = normal(0, 3, 50, 64, dtype=jnp.float32)
    (fusion,) = check(lambda s, x: nnx.merge(graph, s)(x), state, x)["fusions"]
    assert fusion["source"].startswith(__file__)
