"""A softmax in f32 that is computed again, from the logsumexp of an earlier copy of its scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_ws
from tests.support.harness import (
    BF16,
    F32,
    dot_in_f32,
    fused,
    kernel_of,
    normal,
    spec,
    with_gradients,
)
from xla_ws.fusion.ir.instructions import Pointwise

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


def test_a_batched_loss_is_not_taken_for_attention():
    """Its scores have heads, and go on into the dots of its gradient."""
    loss = lambda x, w: jnp.square(jax.vmap(probabilities)(x, w)).sum()
    args = spec(2, *X.shape, dtype=F32), spec(2, *W.shape, dtype=F32)
    report = xla_ws.inspect(jax.grad(loss, (0, 1)), *args, force=True)
    assert report.skipped and all("computed twice" in dot.reason for dot in report.skipped)


def test_two_passes_of_attention_fuse():
    def twice(q, k, v):
        s = jnp.einsum("bqd,bkd->bqk", q, k)
        total = jax.nn.logsumexp(s, -1, keepdims=True)
        again = jnp.einsum("bqd,bkd->bqk", lax.optimization_barrier(q), k)
        return jnp.exp(s - total) @ v, jnp.exp(again - total) @ k

    assert kinds(twice, *[spec(2, 256, 64, dtype=F32)] * 3) == ["attention"] * 2


def test_two_passes_stay_with_xla_if_only_one_can_be_attention():
    def twice(q, k, v):
        s = jnp.einsum("bqd,bkd->bqk", q, k)
        total = jax.nn.logsumexp(s, -1, keepdims=True)
        p = jnp.exp(jnp.einsum("bqd,bkd->bqk", lax.optimization_barrier(q), k) - total)
        return jnp.exp(s - total) @ v, p @ k, jnp.sort(p)

    report = xla_ws.inspect(twice, *[spec(2, 256, 64, dtype=F32)] * 3, force=True)
    assert sum("computed twice" in dot.reason for dot in report.skipped) >= 2
    assert "attention" not in [x.bound.spec.kind for x in report.fusions]


def test_a_second_pass_at_the_highest_precision_is_not_attention_alone():
    def twice(q, k):
        total = jax.nn.logsumexp(q @ k.mT, -1, keepdims=True)
        return jnp.exp(lax.optimization_barrier(q) @ k.mT - total) @ k

    fn = jax.default_matmul_precision("highest")(twice)
    report = xla_ws.inspect(fn, *[spec(2, 256, 64, dtype=F32)] * 2, force=True)
    assert not report.fusions and any("computed twice" in dot.reason for dot in report.skipped)


def test_both_passes_of_attention_compute_a_temperature_alike():
    def attend(q, k, v, t):
        return jax.nn.softmax(dot_in_f32(q, k.T) * jax.nn.silu(t)).astype(BF16) @ v

    q, k, v = normal(0, 64, 16, scale=1e12), normal(1, 64, 16), normal(2, 64, 16)
    (_, (_, _, dv)), _ = fused(with_gradients(attend), q, k, v, normal(3, 64, 1, dtype=F32))
    assert np.isfinite(dv).all()


TOKENS, TABLE = spec(8192, 1024, dtype=F32), spec(32768, 1024, dtype=F32)
TOTAL = spec(8192, 1, dtype=F32)


def first_jit(x, w):
    return jax.nn.logsumexp(x @ w.T, -1, keepdims=True)


def second_jit(x, w, total):
    return jnp.exp(x @ w.T - total)


@pytest.mark.parametrize(
    "fn, args", [(first_jit, (TOKENS, TABLE)), (second_jit, (TOKENS, TABLE, TOTAL))]
)
def test_scores_stay_with_xla_if_their_logsumexp_passes_between_jits(fn, args):
    report = xla_ws.inspect(fn, *args, target="h100")
    assert not report.fusions and "passes between programs" in report.skipped[0].reason


PRIVATE = {
    "a loss for each token": lambda x, w: -jax.nn.log_softmax(x @ w.T)[:, 0],
    "a mean logsumexp": lambda x, w: first_jit(x, w).mean(),
    "widened operands": lambda x, w: first_jit(*(y.astype(BF16).astype(F32) for y in (x, w))),
}


@pytest.mark.parametrize("name", PRIVATE)
def test_other_losses_fuse(name):
    assert xla_ws.inspect(PRIVATE[name], TOKENS, TABLE, target="h100").fusions


def test_two_jits_of_attention_fuse_and_agree_on_huge_scores():
    def forward(q, k, v):
        total = jax.nn.logsumexp(s := q @ k.mT, -1, keepdims=True)
        return jnp.exp(s - total) @ v, total

    def again(q, k, v, total):
        return jnp.exp(q @ k.mT - total) @ v

    large = [spec(32, 4096, 64, dtype=F32)] * 3
    assert xla_ws.inspect(forward, *large, target="h100").fusions
    assert xla_ws.inspect(again, *large, spec(32, 4096, 1, dtype=F32), target="h100").fusions
    q, k, v = (normal(seed, 2, 256, 64, dtype=F32) for seed in range(3))
    (first, total), _ = fused(forward, q * 1e9, k, v)
    np.testing.assert_allclose(fused(again, q * 1e9, k, v, total)[0], first, atol=1e-2)


@pytest.mark.parametrize(
    "scores", [lambda x, b: x / 3, lambda x, b: x * 0.3 + b], ids=["divided", "with a bias"]
)
def test_a_conversion_does_not_compute_scores_whose_maximum_is_xlas(scores):
    def fn(x, b, w):
        s = scores(x, b)
        return jnp.exp(s - s.max(-1, keepdims=True)) @ w

    (prologue,) = kernel_of(fn, spec(256, 520, dtype=F32), spec(520, dtype=F32), W).spec.prologues
    assert [x.op for x in prologue.expression.of_type(Pointwise).values()] == ["exponential"]


def test_nor_does_it_if_their_distance_from_the_maximum_is_scaled():
    def fn(x, w):
        s = x / 3
        return jnp.exp2(s - s.max(-1, keepdims=True)) @ w

    (prologue,) = kernel_of(fn, spec(256, 520, dtype=F32), W).spec.prologues
    assert "subtract" not in [x.op for x in prologue.expression.of_type(Pointwise).values()]
