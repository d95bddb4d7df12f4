"""Losses with more than a projection and integer labels, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot, softmax

from tests.support.harness import BF16, F32, normal
from tests.support.losses import integer_labels

TOKENS, WIDTH, VOCABULARY = (2, 36), 40, 304
PADDING = -100


def projection(seed, width=WIDTH, vocabulary=VOCABULARY, dtype=BF16):
    """Its logits lie around 20, where bf16 has steps of an eighth."""
    x = normal(seed, *TOKENS, width, dtype=dtype).at[..., 0].set(4)
    w = normal(seed + 1, width, vocabulary, scale=3 * width**-0.5, dtype=dtype)
    return x, w.at[0].set(5)


def padded_labels(vocabulary=VOCABULARY):
    labels = np.random.default_rng(0).integers(0, vocabulary, TOKENS)
    return jnp.asarray(labels).at[0, -9:].set(PADDING)


def training(each, count):
    """The gradients of the first `count` arguments, and the loss of each token."""

    def mean(*args):
        return (terms := each(*args)).astype(F32).mean(), terms

    return jax.grad(mean, tuple(range(count)), has_aux=True)


def kinds(report):
    return [fusion["kind"] for fusion in report["fusions"]]


def unpadded(loss, labels):
    return jnp.where(labels == PADDING, 0, loss)


# Labels that a dot applies. Each takes logits and labels.


def by_an_einsum(s, labels):
    return -jnp.einsum("btv,btv->bt", log_softmax(s.astype(F32)), one_hot(labels, s.shape[-1]))


def from_the_normalizer(s, labels):
    chosen = jnp.einsum("vbt,btv->tb", one_hot(labels, s.shape[-1], dtype=s.dtype, axis=0), s)
    return unpadded(logsumexp(s.astype(F32), -1) - chosen.T, labels)


def by_mapped_dots(s, labels):
    targets = optax.smooth_labels(one_hot(labels, s.shape[-1]), 0.1)
    return -jax.vmap(jax.vmap(jnp.dot))(targets, log_softmax(s.astype(F32)))


def with_weights_in_the_einsum(s, labels):
    operands = one_hot(labels, s.shape[-1]), log_softmax(s.astype(F32)), (labels % 3).astype(F32)
    return -jnp.einsum("btv,btv,bt->bt", *operands)


# A vocabulary that the axis "v" shares out. Each takes one shard of the logits.


def _label_logit(s, labels):
    at = labels - lax.axis_index("v") * s.shape[-1]
    chosen = jnp.take_along_axis(s, jnp.clip(at, 0, s.shape[-1] - 1)[..., None], -1)[..., 0]
    return lax.psum(jnp.where((at >= 0) & (at < s.shape[-1]), chosen, 0), "v")


def _greatest(s):
    return lax.pmax(lax.stop_gradient(s).max(-1, keepdims=True), "v")


def adding_the_maximum_back(s, labels):
    top = _greatest(s)
    total = lax.psum(jnp.exp(s - top).sum(-1), "v")
    return unpadded(jnp.log(total) + top[..., 0] - _label_logit(s, labels), labels)


def shifting_first(s, labels):
    s -= _greatest(s)
    total = lax.psum(jnp.exp(s).sum(-1), "v")
    return unpadded(jnp.log(total) - _label_logit(s, labels), labels)


def smoothed_with_an_entropy(s, labels):
    s -= _greatest(s)
    logs = s - jnp.log(lax.psum(jnp.exp(s).sum(-1, keepdims=True), "v"))
    targets = 0.9 * one_hot(labels - lax.axis_index("v") * s.shape[-1], s.shape[-1]) + 1e-4
    return lax.psum((0.1 * jnp.exp(logs) * logs - targets * logs).sum(-1), "v")


# Distillation. Each takes the student's logits, the teacher's and the labels.


def forward_kl(s, t, labels):
    s, t = s.astype(F32) / 2, t.astype(F32) / 2
    return unpadded(optax.losses.kl_divergence(log_softmax(s), softmax(t)), labels)


def reverse_kl(s, t, labels):
    s, t = log_softmax(s.astype(F32)), log_softmax(t.astype(F32))
    return (jnp.exp(s) * (s - t)).sum(-1)


def with_hard_labels(s, t, labels):
    soft = optax.softmax_cross_entropy(s.astype(F32) / 3, softmax(t.astype(F32) / 3))
    return 4.5 * soft + 0.5 * unpadded(integer_labels(s, labels), labels)


def capped_in_16_bits(s, t, labels):
    s, t = ((30 * jnp.tanh(x / 32)).astype(F32) for x in (s, t))
    return -jnp.einsum("btv,btv->bt", softmax(t), log_softmax(s))


def distilling(loss):
    return lambda x, w, xt, wt, labels: loss(x @ w, lax.stop_gradient(xt @ wt), labels)


# Heads with a low-rank term. Each gives the logits.


def scaled_after(x, a, b, w):
    return x @ w + (x @ a @ b * 1.5).astype(x.dtype)


def after_a_bias(x, a, b, w):
    return x @ w + w[1] + x @ a @ b * 1.5


def term_first(x, a, b, w):
    return (x @ a * 2) @ b + x @ w


def with_a_head(head):
    return lambda x, a, b, w, labels: unpadded(integer_labels(head(x, a, b, w), labels), labels)


def low_rank(dtype=BF16, vocabulary=VOCABULARY, width=WIDTH):
    x, w = projection(0, width, vocabulary)
    a = normal(4, width, 8, scale=width**-0.5, dtype=dtype)
    b = normal(5, 8, vocabulary, scale=0.3, dtype=dtype)
    return x, a, b, w, padded_labels(vocabulary)
