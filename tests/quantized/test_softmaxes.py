"""Attention and losses keep fusing when their operands arrive in 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.quantized import programs
from tests.quantized.programs import E4M3, I8, I32, drawn
from tests.support.harness import BF16, F32, check, normal


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def scores(dtype, is_direct, q, k):
    (q, q_scale), (k, k_scale) = (programs.quantized(x, dtype, -1) for x in (q, k))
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
