"""A softmax in f32 that is computed again, from the logsumexp of an earlier copy of its scores."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xla_ws
from tests.support.harness import F32, fused, normal, spec

X, W = spec(256, 64, dtype=F32), spec(520, 64, dtype=F32)


def probabilities(x, w):
    total = jax.nn.logsumexp(x @ w.T, -1, keepdims=True)
    return jnp.exp(lax.optimization_barrier(x) @ w.T - total)


def kinds(fn, *args, **options):
    report = xla_ws.inspect(fn, *args, force=True, **options).to_dict()
    return sorted(fusion["kind"] for fusion in report["fusions"])


def test_both_copies_stay_with_xla_and_huge_scores_give_a_softmax():
    channels = np.logspace(0, 9, 64, dtype=np.float32)
    x, w = normal(0, *X.shape, dtype=F32), normal(1, *W.shape, dtype=F32) * channels
    p, report = fused(probabilities, x, w)
    assert not report["fusions"]
    assert all("computed twice" in dot["reason"] for dot in report["skipped"])
    np.testing.assert_array_equal(p.max(-1), 1)


def test_narrowed_copies_fuse():
    assert kinds(probabilities, X, W, narrow_float32=True) == ["cross_entropy", "matmul"]


def test_a_checkpointed_loss_fuses():
    loss = jax.checkpoint(lambda x, w: jax.nn.logsumexp(x @ w.T, -1).sum())
    assert "cross_entropy" in kinds(jax.value_and_grad(loss, (0, 1)), X, W)


def test_two_passes_of_attention_fuse():
    def twice(q, k, v):
        s = jnp.einsum("bqd,bkd->bqk", q, k)
        total = jax.nn.logsumexp(s, -1, keepdims=True)
        again = jnp.einsum("bqd,bkd->bqk", lax.optimization_barrier(q), k)
        return jnp.exp(s - total) @ v, jnp.exp(again - total) @ k

    assert kinds(twice, *[spec(2, 256, 64, dtype=F32)] * 3) == ["attention"] * 2
