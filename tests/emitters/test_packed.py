"""Tiles that wait in 16 bits for a deferred epilogue. Each kernel has more tiles than SMs."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import BF16, F32, check, dot_in_f32, normal

ROWS, DEPTH, COLUMNS = 2300, 520, 2096


def gelu_gradient(x, w, _, h):
    (dh,) = jax.vjp(jax.nn.gelu, h)[1](x @ w)
    return dh, dh.astype(F32).sum(0)


def interleaved_gate(x, w, bias, _):
    y = x @ w + bias.astype(x.dtype)
    return jax.nn.silu(y[:, ::2]) * y[:, 1::2]


PROGRAMS = {
    "a bias": (
        lambda x, w, b, _: (y := x @ w + b.astype(x.dtype), jax.nn.gelu(y)),
        "rolled",
    ),
    "a gain after": (lambda x, w, b, _: jnp.tanh(x @ w) * b.astype(x.dtype), "rolled"),
    "a dot in f32": (
        lambda x, w, b, _: jax.nn.silu((dot_in_f32(x, w) * b).astype(x.dtype)),
        "rolled",
    ),
    "a tile and a sum": (gelu_gradient, "rolled"),
    "an interleaved gate": (interleaved_gate, "packed"),
    "never rounded": (lambda x, w, b, _: jnp.tanh(dot_in_f32(x, w) + b), "in f32"),
    "a bias and a residual": (lambda x, w, b, h: x @ w + b.astype(x.dtype) - h, "in f32"),
    "a residual": (lambda x, w, _, h: jnp.tanh(x @ w + h), "in f32"),
}


def form_of(source):
    if "to_words" not in source:
        return "in f32"
    return "rolled" if "first_subtile" in source else "packed"


@pytest.mark.parametrize(
    "name, dtype", [*((name, BF16) for name in PROGRAMS), ("a gain after", jnp.float16)]
)
def test_a_tile_waits_in_16_bits_if_the_program_rounds_it(name, dtype):
    fn, form = PROGRAMS[name]
    x, h = normal(0, ROWS, DEPTH, dtype=dtype), normal(3, ROWS, COLUMNS, dtype=dtype)
    args = x, normal(1, DEPTH, COLUMNS, scale=0.05, dtype=dtype), normal(2, COLUMNS, dtype=F32), h
    check(fn, *args)
    (fusion,) = xla_ws.inspect(fn, *args, force=True).fusions
    assert form_of(fusion.bound.kernel.source) == form


@pytest.mark.parametrize("sizes", [(900, 0, 1, 1399), (130, 1500, 0, 300)])
def test_a_waiting_tile_of_a_ragged_dot_keeps_to_its_group(sizes):
    def gate(x, w, u, sizes):
        a, b = jax.lax.ragged_dot(x, w, sizes), jax.lax.ragged_dot(x, u, sizes)
        return a, b, jax.nn.silu(a) * b

    weights = (normal(seed, len(sizes), DEPTH, COLUMNS // 2, scale=0.05) for seed in (1, 2))
    args = normal(0, ROWS, DEPTH), *weights, jnp.array(sizes)
    check(gate, *args)
    (fusion,) = xla_ws.inspect(gate, *args, force=True).fusions
    assert form_of(fusion.bound.kernel.source) != "in f32"
