"""Attention and losses keep fusing when their operands arrive in 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_ws
from tests.quantized import programs
from tests.quantized.programs import E4M3, I8, I32, drawn
from tests.support.harness import BF16, F32, check, normal
from xla_ws.fusion.attention import masks


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def scores(dtype, is_direct, q, k):
    # Without the barrier, XLA on a GPU would drop the conversions to fp8 and back.
    pairs = jax.lax.optimization_barrier([programs.quantized(x, dtype, -1) for x in (q, k)])
    (q, q_scale), (k, k_scale) = pairs
    if not is_direct:
        return (q.astype(F32) * q_scale).astype(BF16) @ (k.astype(F32) * k_scale).astype(BF16).mT
    s = jnp.matmul(q, k.mT, preferred_element_type=I32 if dtype == I8 else F32)
    return s * q_scale * k_scale.mT


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("is_direct", [True, False])
def test_attention_with_quantized_queries_and_keys(dtype, is_direct):
    def attend(q, k, v):
        return jax.nn.softmax(scores(dtype, is_direct, q, k).astype(F32) / 8).astype(BF16) @ v

    assert kinds(check(attend, *(normal(n, 2, 3, 200, 64) for n in range(3)), cap=np.inf)) == [
        "attention"
    ]


@pytest.mark.parametrize("dtype", [E4M3, I8])
@pytest.mark.parametrize("linear", [programs.scaled_after, programs.scaled_before])
def test_a_loss_with_a_quantized_head(dtype, linear):
    def loss(labels, *operands):
        log_p = jax.nn.log_softmax(linear(*operands).astype(F32))
        return jnp.take_along_axis(log_p, labels[:, None], -1)

    operands = *drawn(0, (136, 128), dtype, 1), *drawn(1, (128, 1000), dtype, 0, scale=0.2)
    assert kinds(check(loss, np.arange(136) * 7, *operands, cap=np.inf)) == ["cross_entropy"]


def matmul_in_8_bits(dtype, x, y):
    """As qwix has it: scales in bf16, which are one for a row of zeros, and a clip."""

    def quantized(x, axis):
        most = programs.largest(dtype)
        scale = abs(x).max(axis, keepdims=True) / most
        scale = jnp.where(scale < 1e-19, 1, scale)
        return programs.narrowed(jnp.clip(x / scale, -most, most), dtype), scale

    (x, x_scale), (y, y_scale) = quantized(x, -1), quantized(y, -2)
    sums = jnp.matmul(x, y, preferred_element_type=I32 if dtype == I8 else BF16)
    return sums.astype(BF16) * x_scale * y_scale


@pytest.mark.parametrize("dtype", [E4M3, I8])
def test_attention_with_quantized_probabilities(dtype):
    def attend(q, k, v):
        s = jnp.where(jnp.tri(200, dtype=bool), matmul_in_8_bits(dtype, q / 8, k.mT), -2e38)
        return matmul_in_8_bits(dtype, jax.nn.softmax(s), v)

    qkv = [normal(n, 1, 3, 200, 64) for n in range(3)]
    assert kinds(check(attend, *qkv, cap=np.inf)) == ["attention", "attention_backward"]
    fusions = xla_ws.inspect(attend, *qkv, force=True).fusions
    assert all(masks.find(x.bound.spec.expression) for x in fusions)
