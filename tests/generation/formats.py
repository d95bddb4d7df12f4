"""Ways in which people store quantized weights, each with the plain JAX that widens them."""

import jax.numpy as jnp
import numpy as np

from tests.support.harness import BF16, F32

FORMATS = {}
"""Each takes a matrix `[k, n]` in f32. It gives a function, and the arrays that it restores."""


def stored(make):
    FORMATS[make.__name__.replace("_", " ")] = make
    return make


def symmetric(w, largest, axis, dtype):
    scale = abs(w).max(axis, keepdims=True) / largest
    levels = w / scale if jnp.issubdtype(dtype, jnp.floating) else np.round(w / scale)
    return jnp.asarray(levels.astype(dtype)), jnp.asarray(scale, BF16)


def affine(w, top, group):
    """Levels from zero to `top`, with a scale and a zero point for each group of rows."""
    groups = w.reshape(-1, group, w.shape[1])
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    scale = (high - low) / top
    zero = np.round(-low / scale)
    levels = np.clip(np.round(groups / scale) + zero, 0, top).astype(np.uint8)
    return levels.reshape(w.shape), jnp.asarray(scale, BF16), jnp.asarray(zero, BF16)


def from_groups(levels, scale, zero):
    groups = levels.astype(BF16).reshape(len(scale), -1, levels.shape[1])
    return ((groups - zero) * scale).reshape(levels.shape)


@stored
def f32_cast(w):
    return lambda w: w.astype(BF16), [jnp.asarray(w, F32)]


@stored
def int8_by_tensor(w):
    return lambda q, s: q.astype(BF16) * s, symmetric(w, 127, None, np.int8)


@stored
def int8_by_channel(w):
    return lambda q, s: q.astype(BF16) * s, symmetric(w, 127, 0, np.int8)


@stored
def int8_transposed_with_f32_scales(w):
    q, s = symmetric(w.T, 127, 1, np.int8)
    return lambda q, s: (q * s).astype(BF16).T, [q, s.astype(F32)]


@stored
def int8_divided(w):
    q, s = symmetric(w, 127, 0, np.int8)
    return lambda q, s: q.astype(BF16) / s, [q, 1 / s]


@stored
def uint8_with_zero_points(w):
    return from_groups, affine(w, 255, 64)


@stored
def e4m3_by_channel(w):
    return lambda q, s: q.astype(BF16) * s, symmetric(w, 448, 0, jnp.float8_e4m3fn)


@stored
def e5m2_transposed(w):
    return lambda q: q.T.astype(BF16), [jnp.asarray(w.T.astype(jnp.float8_e5m2))]


@stored
def e4m3_by_block(w):
    k, n = w.shape
    q, s = symmetric(w.reshape(k // 64, 64, n // 64, 64), 448, (1, 3), jnp.float8_e4m3fn)
    return lambda q, s: (q.astype(BF16) * s).reshape(k, n), [q, s]


@stored
def int4_by_group(w):
    arrays = symmetric(w.reshape(-1, 64, w.shape[1]), 7, 1, jnp.int4)
    return lambda q, s: (q.astype(BF16) * s).reshape(w.shape), arrays


@stored
def int4_transposed_by_small_groups(w):
    arrays = symmetric(w.T.reshape(w.shape[1], -1, 32), 7, 2, jnp.int4)
    return lambda q, s: (q.astype(BF16) * s).reshape(w.T.shape).T, arrays


@stored
def uint4_with_repeated_scales(w):
    levels, scale, zero = affine(w, 15, 64)

    def restore(q, s, z):
        return (q.astype(BF16) - jnp.repeat(z.astype(BF16), 64, 0)) * jnp.repeat(s, 64, 0)

    return restore, [levels.astype(jnp.uint4), scale[:, 0], zero[:, 0].astype(jnp.uint4)]


@stored
def nibbles_stacked_along_rows(w):
    levels, *rest = affine(w, 15, 64)
    restore = lambda p, *rest: from_groups(jnp.stack([p & 15, p >> 4], 1).reshape(w.shape), *rest)
    return restore, [levels[::2] | levels[1::2] << 4, *rest]


@stored
def nibbles_stacked_along_columns(w):
    levels, *rest = affine(w, 15, 64)
    restore = lambda p, *rest: from_groups(jnp.stack([p & 15, p >> 4], 2).reshape(w.shape), *rest)
    return restore, [levels[:, ::2] | levels[:, 1::2] << 4, *rest]


@stored
def signed_nibbles_in_halves(w):
    q, s = symmetric(w, 7, 0, np.int8)
    low, high = jnp.split(q, 2)
    restore = lambda p, s: jnp.concatenate([p << 4 >> 4, p >> 4]).astype(BF16) * s
    return restore, [low & 15 | high << 4, s]


def in_words(levels, axis):
    """Eight nibbles to an int32, which runs along `axis`."""
    moved = np.moveaxis(levels.astype(np.uint32), axis, -1)
    words = (moved.reshape(len(moved), -1, 8) << 4 * np.arange(8, dtype=np.uint32)).sum(-1)
    return np.moveaxis(words.astype(np.uint32).view(np.int32), -1, axis).copy()


@stored
def gptq(w):
    levels, *rest = affine(w, 15, 64)

    def restore(p, *rest):
        return from_groups(
            (p[:, None] >> jnp.arange(0, 32, 4)[:, None] & 15).reshape(w.shape), *rest
        )

    return restore, [in_words(levels, 0), *rest]


@stored
def awq(w):
    levels, *rest = affine(w, 15, 64)

    def restore(p, *rest):
        return from_groups((p[..., None] >> jnp.arange(8) * 4 & 15).reshape(w.shape), *rest)

    return restore, [in_words(levels, 1), *rest]
