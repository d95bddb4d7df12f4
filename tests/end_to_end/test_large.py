"""Arrays of more than 2^31 elements.

In each program the arrays whose first dimension is `count` long are independent along it. So its
two ends can be checked against the same program on those ends alone.
"""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support import losses
from tests.support.harness import BF16, F32, ON_GPU, assert_contract, fused, kernel_of, normal, spec
from xla_ws import backend
from xla_ws.judging.race import UNTUNED

ATTEND = jax.nn.dot_product_attention


def masked_layer(x, w, keep):
    """The mask's rows are unaligned, so it is read through a pointer."""
    return jnp.where(keep[:, 1:], jnp.tanh(x @ w), 0) + x


def row_sums(x, w):
    """Each tile stores its part through a pointer."""
    return jnp.square((x @ w).astype(F32)).sum(1)


def biased(q, k, v, bias):
    out, pullback = jax.vjp(ATTEND, q, k, v, bias)
    return out, pullback(q)


def masked(q, k, v, keep):
    """XLA works out the block map."""
    out, pullback = jax.vjp(lambda *xs: ATTEND(*xs, mask=keep), q, k, v)
    return out, pullback(q)


def long_keys(q, k):
    out, pullback = jax.vjp(lambda q, keys: ATTEND(q, keys, k), q, k)
    return out, pullback(q)


def loss_at_the_ends(x, w, labels):
    """Only the ends count, so that the weights' gradient too can be had from them."""
    row = jnp.arange(len(x))
    each, pullback = jax.vjp(lambda x, w: losses.integer_labels(x @ w, labels), x, w)
    return each, pullback(((row < 64) | (row >= len(x) - 64)).astype(F32))


def loss_and_logits(x, w, labels):
    logits = x @ w
    return losses.integer_labels(logits, labels), logits


class Large(NamedTuple):
    fn: object
    count: int
    end: int
    types: object
    kinds: list[str]


def heads(n, length, width):
    return spec(n, length, 1, width)


def with_scores(dtype, n):
    return *[heads(n, 1024, 32)] * 3, spec(n, 1, 1024, 1024, dtype=dtype)


BOTH, LOSS = ["attention", "attention_backward"], ["cross_entropy"]
TOKENS = lambda n: (spec(n, 64), spec(64, 2**16), spec(n, dtype=jnp.int32))
LARGE = {
    "matmul": Large(
        masked_layer,
        2**21 + 200,
        64,
        lambda n: (spec(n, 1024), spec(1024, 1024), spec(n, 1025, dtype=bool)),
        ["matmul"],
    ),
    "sums": Large(row_sums, 2**21 + 4000, 16, lambda n: (spec(n, 16), spec(16, 2**18)), ["matmul"]),
    "queries": Large(
        lambda q: ATTEND(q, q, q, scale=0.02, is_causal=True),
        2**15 + 2,
        2,
        lambda n: (heads(n, 512, 128),),
        ["attention"],
    ),
    "keys": Large(long_keys, 2**15 + 2, 2, lambda n: (heads(n, 16, 128), heads(n, 512, 128)), BOTH),
    "bias": Large(biased, 2**11 + 2, 2, functools.partial(with_scores, BF16), BOTH),
    "mask": Large(masked, 2**11 + 2, 2, functools.partial(with_scores, bool), BOTH),
    "loss": Large(loss_at_the_ends, 2**15 + 200, 64, TOKENS, 2 * LOSS),
    "logits": Large(loss_and_logits, 2**15 + 200, 64, TOKENS, LOSS),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=UNTUNED)
def filled(shape, dtype, scale, seed):
    """Noise that one loop can write, with no temporary of its size."""
    bits = seed.astype(jnp.uint32)
    for d in range(len(shape)):
        bits = (bits + lax.broadcasted_iota(jnp.uint32, shape, d)) * np.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    bits >>= 16
    if dtype == jnp.int32:
        return bits.astype(dtype)
    if dtype == jnp.bool_:  # Whole blocks are dead, and they differ along the first dimension.
        first, last = (lax.broadcasted_iota(jnp.int32, shape, d) for d in (0, len(shape) - 1))
        return (bits % 4 > 0) & (last < 300 + first % 3 * 300)
    return (scale * (bits.astype(F32) / 2**14 - 2)).astype(dtype)


def check_ends(case, count):
    def ends(x):
        if len(x) != count:
            return x
        parts = (lax.slice_in_dim(x, start, start + case.end) for start in (0, count - case.end))
        return np.concatenate([np.asarray(part) for part in parts])

    args = [
        filled(x.shape, x.dtype, 1 if x.shape[0] == count else x.shape[0] ** -0.5, np.uint32(seed))
        for seed, x in enumerate(case.types(count))
    ]
    with xla_ws.enabled(simulate=not ON_GPU, force=True, strict=True), backend.recording() as seen:
        result = jax.jit(case.fn, compiler_options=UNTUNED)(*args)
    args, result = jax.tree.map(ends, (args, result))
    assert [x.bound.spec.kind for x in seen[0].fusions] == case.kinds
    assert_contract(result, case.fn, *args)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="takes up to 20 GB: run it alone")
@pytest.mark.parametrize("name", LARGE)
def test_both_ends_are_right(name):
    check_ends(LARGE[name], LARGE[name].count)


@pytest.mark.parametrize("name", ["matmul", "sums"])
def test_pointers_are_offset_in_64_bits_only_where_they_must_be(name):
    case = LARGE[name]
    large, small = (kernel_of(case.fn, *case.types(n)).kernel for n in (case.count, 2**20))
    assert "gl.int64" in large.source and "gl.int64" not in small.source


def test_a_slice_beyond_tmas_reach_is_packed():
    bound = kernel_of(lambda x, w: x[:, 2**31 :][:, :64] @ w, spec(2, 2**32), spec(64, 64))
    assert [bool(binding.packing) for binding in bound.inputs] == [True, False]


def numbered(x, w, dtype):
    """The last of 2^32 - 64 numbers."""
    numbers = lax.iota(dtype, 2**32 - 64).reshape(-1, 64)[-len(x) :]
    return (x @ w > 1e9) + numbers


def test_an_iota_past_32_bits():
    x = normal(0, 64, 64)
    result, report = fused(functools.partial(numbered, dtype=jnp.uint32), x, x)
    assert len(report["fusions"][0]["inputs"]) == 2
    np.testing.assert_array_equal(result.reshape(-1), np.arange(2**32 - 65 * 64, 2**32 - 64))

    in_floats = xla_ws.inspect(functools.partial(numbered, dtype=F32), x, x, force=True)
    assert len(in_floats.to_dict()["fusions"][0]["inputs"]) == 3
