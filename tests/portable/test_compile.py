"""Each kind of kernel compiles for each architecture, within its shared memory and registers."""

import jax
import jax.numpy as jnp
import pytest

import xla_ws
from tests.support.harness import F32, lowered_for_h100, spec, with_gradients
from xla_ws.launch import build
from xla_ws.targets.cards import CARDS

I8, I32, E4M3 = jnp.int8, jnp.int32, jnp.float8_e4m3fn
TARGETS = {"a100": 80, "a10": 86, "l4": 89, "b200": 100, "rtx5090": 120}
SPILL = 512
"""Bytes of spill stores. With a head of 128, values that outlive the main loops wait in memory."""


def gated(x, w, u):
    return jax.nn.silu(x @ w) * (x @ u)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def loss(x, w, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax((x @ w).astype(F32)), labels[:, None], -1).sum()


def experts(x, w, rows, sizes):
    return jax.lax.ragged_dot(x[rows], w, sizes)


def convolution(x, w):
    layout = "NHWC", "HWIO", "NHWC"
    return jnp.tanh(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout))


def dequantized(x, w, scale):
    return x @ (w.astype(x.dtype) * scale)


def norm(x, residual, gain):
    y = (x + residual).astype(F32)
    return y, (y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * gain


def in_8_bits(x, w):
    product = jnp.dot(x, w.T, preferred_element_type=I32 if x.dtype == I8 else F32)
    return (product * 0.01).astype(jnp.bfloat16)


X, W = spec(4096, 1024), spec(1024, 4096)
PROGRAMS = {
    "matmul": (gated, X, W, W),
    "attention": (with_gradients(attention), *[spec(2, 1024, 8, 128)] * 3),
    "cross_entropy": (loss, X, W, spec(4096, dtype=I32)),
    "ragged_dot": (experts, X, spec(8, 1024, 1024), spec(8192, dtype=I32), spec(8, dtype=I32)),
    "convolution": (convolution, spec(16, 32, 32, 128), spec(3, 3, 128, 128)),
    "skinny_matmul": (dequantized, spec(16, 1024), spec(1024, 4096, dtype=I8), spec(4096)),
    "rowwise": (lambda x, r, g, w: (y := norm(x, r, g))[0] + y[1] @ w @ w.T, X, X, spec(1024), W),
}


def assert_compiles(target, kind, fn, *args):
    card = CARDS[target]
    report = xla_ws.inspect(fn, *args, target=target, force=True, strict=True, kinds=kind)
    assert report.fusions
    for choice in (x.choice for x in report.fusions):
        bound, binary = build.compiled(choice.launched.spec, choice.parameters, card)
        assert bound.kernel.architecture.capability == TARGETS[target]
        assert binary.shared_memory <= bound.kernel.shared_memory <= card.shared_memory
        assert binary.spilled_bytes <= (SPILL if kind == "attention" else 0)
        assert not binary.warnings
        assert f".target sm_{card.architecture.ptx}\n" in binary.ptx
        for instruction in ("mma.sync", "cp.async.cg"):
            assert (instruction in binary.ptx) == bool(bound.spec.dots)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", PROGRAMS)
def test_each_kind(kind, target):
    assert_compiles(target, kind, *PROGRAMS[kind])


@pytest.mark.parametrize("target", TARGETS)
def test_the_8_bit_type_of_each_card(target):
    dtype = I8 if CARDS[target].architecture.missing_types else E4M3
    assert_compiles(target, "matmul", in_8_bits, *[spec(4096, 1024, dtype=dtype)] * 2)


def test_f32_lowers_to_custom_calls_with_its_conversions_and_its_fallback():
    args = spec(512, 256, dtype=F32), spec(256, 384, dtype=F32)
    text = lowered_for_h100(lambda x, w: jnp.tanh(x @ w), *args, target="a10", force=True).as_text()
    assert "triton_kernel_call_ffi" in text and "dot_general" not in text
