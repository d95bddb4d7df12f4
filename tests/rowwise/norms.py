"""Norms and rotary embeddings, as people write them."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.support.harness import F32


def rms_norm(x, gain):
    y = x.astype(F32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def layer_norm(x, gain, offset=0):
    y = x.astype(F32)
    y = (y - y.mean(-1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5)
    return (y * gain + offset).astype(x.dtype)


def fast_layer_norm(x, gain):
    """Flax's: the variance comes from the mean of the squares, and is kept from going negative."""
    y = x.astype(F32)
    mean = y.mean(-1, keepdims=True)
    variance = jnp.maximum(0, jnp.square(y).mean(-1, keepdims=True) - jnp.square(mean))
    return ((y - mean) * (lax.rsqrt(variance + 1e-6) * gain)).astype(x.dtype)


def narrow_layer_norm(x, gain):
    return jax.nn.standardize(x, algorithm="stable") * gain


def einsum_rms_norm(x, gain):
    """MaxText's."""
    return jnp.einsum("i...k,...k->i...k", rms_norm(x, 1), gain)


def power_rms_norm(x, gain):
    """Keras's."""
    y = x.astype(F32)
    return (y * lax.rsqrt(jnp.power(y, 2.0).mean(-1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def l2_norm(x, gain):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True) * gain


NORMS = (
    rms_norm,
    einsum_rms_norm,
    power_rms_norm,
    layer_norm,
    fast_layer_norm,
    narrow_layer_norm,
    l2_norm,
)


def _turns(x):
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    return jnp.cos(angle), jnp.sin(angle)


def split_rope(x):
    (a, b), (cos, sin) = jnp.split(x, 2, -1), _turns(x)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def rotate_half_rope(x):
    half = x.shape[-1] // 2
    cos, sin = (jnp.concatenate([t, t], -1).astype(x.dtype) for t in _turns(x))
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def interleaved_rope(x):
    pairs, (cos, sin) = x.reshape(*x.shape[:-1], -1, 2), _turns(x)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)


ROPES = split_rope, rotate_half_rope, interleaved_rope
