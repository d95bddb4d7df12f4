"""Losses as model code spells them. Each takes logits and integer labels, and is per token."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

F32 = jnp.float32


def integer_labels(s, labels):
    return optax.softmax_cross_entropy_with_integer_labels(s.astype(F32), labels)


def picked_log_softmax(s, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(s.astype(F32)), labels[..., None], -1)[..., 0]


def indexed(s, labels):
    logs = jax.nn.log_softmax(s.reshape(labels.size, -1).astype(F32))
    return -logs[jnp.arange(labels.size), labels.reshape(-1)].reshape(labels.shape)


def mapped(s, labels):
    def one(row, label):
        return jax.nn.logsumexp(row) - row[label]

    return jax.vmap(jax.vmap(one))(s.astype(F32), labels)


def one_hot(s, labels):
    return optax.softmax_cross_entropy(s.astype(F32), jax.nn.one_hot(labels, s.shape[-1]))


def smoothed(s, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, s.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(s.astype(F32), targets)


def smoothed_by_a_mean(s, labels):
    mean = jax.nn.log_softmax(s.astype(F32)).mean(-1)
    return 0.9 * picked_log_softmax(s, labels) - 0.1 * mean


def ignored(s, labels):
    labels = jnp.where(labels % 5 == 0, -100, labels)
    return jnp.where(labels == -100, 0, integer_labels(s, labels))


def z_loss(s, labels):
    return integer_labels(s, labels) + 1e-2 * jax.nn.logsumexp(s.astype(F32), -1) ** 2


def capped(s, labels):
    return integer_labels(30 * jnp.tanh(s / 30), labels)


def clipped(s, labels):
    return integer_labels(jnp.clip(1.7 * s, -3, 3), labels)


def in_16_bits(s, labels):
    return optax.softmax_cross_entropy_with_integer_labels(s * 1.3, labels)


def masked_vocabulary(s, labels):
    real = jnp.arange(s.shape[-1]) < s.shape[-1] - 7
    return integer_labels(jnp.where(real, s, -jnp.inf), labels % (s.shape[-1] - 7))


def with_entropy(s, labels):
    logs = jax.nn.log_softmax(s.astype(F32))
    return integer_labels(s, labels) + 0.1 * (jnp.exp(logs) * logs).sum(-1)


def by_hand(s, labels, stop=lax.stop_gradient):
    s = s.astype(F32)
    s -= stop(s.max(-1, keepdims=True))
    return jnp.log(jnp.exp(s).sum(-1)) - jnp.take_along_axis(s, labels[..., None], -1)[..., 0]


def differentiated_maximum(s, labels):
    return by_hand(s, labels, stop=lambda m: m)


def shifted(s, labels):
    return integer_labels(s[:, :-1], labels[:, 1:])


def shifted_and_flat(s, labels):
    return one_hot(s[:, :-1].reshape(-1, s.shape[-1]), labels[:, 1:].reshape(-1))


def cut_vocabulary(s, labels):
    return picked_log_softmax(s[..., :-7], labels % (s.shape[-1] - 7))


def shifted_twice(s, labels):
    return integer_labels(s[..., :-7][:, 1:], labels[:, 1:] % (s.shape[-1] - 7))


def shifted_afterwards(s, labels):
    logs = jax.nn.log_softmax(s.astype(F32))[:, :-1]
    return -jnp.take_along_axis(logs, labels[:, 1:, None], -1)[..., 0]


LOSSES = (
    integer_labels,
    picked_log_softmax,
    indexed,
    mapped,
    one_hot,
    smoothed,
    smoothed_by_a_mean,
    ignored,
    z_loss,
    capped,
    clipped,
    in_16_bits,
    masked_vocabulary,
    with_entropy,
    by_hand,
    differentiated_maximum,
    shifted,
    shifted_and_flat,
    cut_vocabulary,
    shifted_twice,
    shifted_afterwards,
)
