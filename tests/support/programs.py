"""Ordinary JAX programs, spelled the way model code spells them.

``PROGRAMS[name](size)`` returns ``(function, args)`` for ``jax.jit(function)(*args)``.
``size`` is ``"small"`` (CPU) or ``"full"`` (one H100). ``NAME_grad`` returns the output
of ``NAME`` and the gradient of its first argument under a random cotangent.
Arguments can be built under ``jax.eval_shape`` to lower without allocating them.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import Array

from xla_ws.bench.workloads.layers import LOSS, MLP, STACKS, linen_params
from xla_ws.bench.workloads.programs import (
    ATTENTION,
    Builder,
    Dims,
    Draw,
    Program,
    Tree,
    build,
    decode_step,
)

BF16, F32 = jnp.bfloat16, jnp.float32


PROGRAMS: dict[str, Callable[[str], Program]] = {}


def forward_only(builder: Builder) -> Builder:
    PROGRAMS[builder.__name__] = functools.partial(build, builder, False)
    return builder


def program(builder: Builder) -> Builder:
    forward_only(builder)
    PROGRAMS[f"{builder.__name__}_grad"] = functools.partial(build, builder, True)
    return builder


for benchmarked in (*ATTENTION, *MLP, *LOSS, *STACKS):
    program(benchmarked)
forward_only(decode_step)


# jax.nn.dot_product_attention

_dpa = functools.partial(jax.nn.dot_product_attention, implementation="xla")


@program
def dpa_gqa(d: Dims, r: Draw) -> Program:
    return lambda qkv: _dpa(*qkv, is_causal=True), (r.qkv(grouped=True),)


@program
def dpa_lengths(d: Dims, r: Draw) -> Program:
    def fn(qkv: Tree, lengths: Array) -> Array:
        return _dpa(*qkv, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    return fn, (r.qkv(), r.lengths())


# Library attention layers


@program
def linen_mha(d: Dims, r: Draw) -> Program:
    """Float32 parameters, bf16 softmax; padded queries give fully masked rows."""
    layer, x = nn.MultiHeadDotProductAttention(d.heads, dtype=BF16), r.activations()

    def fn(primal: Tree, valid: Array) -> Array:
        mask = nn.combine_masks(nn.make_attention_mask(valid, valid), nn.make_causal_mask(valid))
        return layer.apply(*primal, mask=mask)

    return fn, ((linen_params(layer, r, x), x), jnp.arange(d.seq) < r.lengths()[:, None])


@program
def linen_dropout(d: Dims, r: Draw) -> Program:
    """Flax's default: one dropout mask shared by every batch row and head."""

    def fn(qkv: Tree, key: Array) -> Array:
        return nn.dot_product_attention(*qkv, dropout_rng=key, dropout_rate=0.1)

    return fn, (r.qkv(), jax.random.key_data(r.key()))


@program
def nnx_mha(d: Dims, r: Draw) -> Program:
    # NNX imports private parts of JAX, so it can lag behind the newest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make():
        return nnx.MultiHeadAttention(d.heads, d.model, dtype=BF16, decode=False, rngs=nnx.Rngs(0))

    graph, state = nnx.split(nnx.eval_shape(make))

    def fn(primal: Tree) -> Array:
        state, x = primal
        return nnx.merge(graph, state)(x, mask=nnx.make_causal_mask(x[..., 0]))

    return fn, ((r.like(state, d.model**-0.5), r.activations()),)


@program
def equinox_mha(d: Dims, r: Draw) -> Program:
    layer = eqx.filter_eval_shape(
        eqx.nn.MultiheadAttention, d.heads, d.model, dtype=BF16, key=r.key()
    )
    params, static = eqx.partition(layer, lambda a: isinstance(a, jax.ShapeDtypeStruct))

    def fn(primal: Tree) -> Array:
        params, x = primal
        mask = jnp.tril(jnp.ones((d.seq, d.seq), bool))
        return jax.vmap(lambda t: eqx.combine(params, static)(t, t, t, mask=mask))(x)

    return fn, ((r.like(params, d.model**-0.5), r.activations()),)


# MLPs and norms


@program
def geglu_mlp(d: Dims, r: Draw) -> Program:
    """Gate and up projections in one einsum, sliced afterwards."""

    def fn(primal: Tree) -> Array:
        x, w_in, w_out = primal
        both = jnp.einsum("btm,gmf->btgf", x, w_in)
        return (jax.nn.gelu(both[:, :, 0]) * both[:, :, 1]) @ w_out

    return fn, ((r.activations(), r.weight(2, d.model, d.hidden), r.weight(d.hidden, d.model)),)


def _norm(layer: nn.Module, r: Draw) -> Program:
    x = r.activations()
    params = jax.tree.map(lambda p: 1 + p, linen_params(layer, r, x))
    return lambda primal: layer.apply(*primal), ((params, x),)


@program
def rms_norm(d: Dims, r: Draw) -> Program:
    return _norm(nn.RMSNorm(dtype=BF16), r)


@program
def layer_norm(d: Dims, r: Draw) -> Program:
    return _norm(nn.LayerNorm(dtype=BF16), r)
