"""Attention whose operands are in f32, and are split into parts in bf16."""

import jax.numpy as jnp
import pytest
from jax.nn import softmax

from tests.support.attentions import attention, causal, qkv
from tests.support.harness import BF16, F16, F32, check, with_gradients

BOTH_PASSES = ["attention", "attention_backward"]


def causal_attention(q, k, v):
    return attention(lambda s: softmax(jnp.where(causal(s), s, -jnp.inf)), "bsh", q, k, v)


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def test_both_passes_fuse():
    assert kinds(check(with_gradients(causal_attention), *qkv(dtype=F32))) == BOTH_PASSES


@pytest.mark.parametrize(
    "types",
    [(F32, F32, BF16), (BF16, BF16, F32), (F32, F16, F16), (F16, F16, F32), (F32, F16, BF16)],
    ids=lambda types: "-".join(x.__name__ for x in types),
)
def test_any_mixture_of_types_fuses(types):
    args = [x.astype(dtype) for x, dtype in zip(qkv(128, 128, dtype=F32), types, strict=True)]
    assert kinds(check(with_gradients(causal_attention), *args)) == BOTH_PASSES
