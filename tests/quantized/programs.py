"""Ways to quantize an array, and to multiply the results."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.harness import BF16, F32, normal

E4M3, E5M2, I8, I32 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8, jnp.int32


def largest(dtype):
    return 127.0 if dtype == I8 else float(jnp.finfo(dtype).max)


def narrowed(x, dtype):
    return (jnp.round(x) if dtype == I8 else x).astype(dtype)


def quantized(x, dtype, axis=None):
    """The elements, and a scale in f32 that keeps the dimensions."""
    scale = jnp.abs(x).max(axis, keepdims=True).astype(F32) / largest(dtype)
    return narrowed(x / scale, dtype), scale


def delayed(x, scale, dtype):
    """With an earlier step's scale. It gives the greatest magnitude for the next."""
    clipped = jnp.clip(x / scale.astype(x.dtype), -largest(dtype), largest(dtype))
    return narrowed(clipped, dtype), jnp.abs(x).max().astype(F32)


def in_blocks(x, dtype, block=128):
    return quantized(x.reshape(*x.shape[:-1], -1, block), dtype, -1)


def drawn(seed, shape, dtype, axis=None, **distribution):
    return quantized(normal(seed, *shape, dtype=F32, **distribution), dtype, axis)


def product(x, w):
    return jnp.dot(x, w, preferred_element_type=I32 if x.dtype == I8 else F32)


def scaled_after(x, x_scale, w, w_scale):
    return (product(x, w) * x_scale * w_scale).astype(BF16)


def scaled_before(x, x_scale, w, w_scale):
    return (x.astype(BF16) * x_scale.astype(BF16)) @ (w.astype(F32) * w_scale).astype(BF16)


def by_blocks(x, x_scale, w, w_scale):
    """`x` is [rows, blocks, terms], and `w` is [groups, columns, blocks, terms]."""
    x, w = ((q.astype(F32) * scale).astype(BF16) for q, scale in ((x, x_scale), (w, w_scale)))
    return x.reshape(len(x), -1) @ w.reshape(w.shape[0] * w.shape[1], -1).T


def gate(linear, x, x_scale, w, w_scale, u, u_scale):
    return jax.nn.silu(linear(x, x_scale, w, w_scale)) * linear(x, x_scale, u, u_scale)


def with_maxima_joined(result):
    """The error of one number is luck, so the new maxima of Flax's layers count as one array."""
    y, (variables, dx) = result
    histories = jax.tree.leaves(variables["_overwrite_with_gradient"])
    return y, dx, variables["params"], np.concatenate([np.ravel(x) for x in histories])
