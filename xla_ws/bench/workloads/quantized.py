"""Layers that multiply in fp8 or in int8."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from xla_ws.bench import pytorch
from xla_ws.bench.case import Case
from xla_ws.bench.workloads.programs import BF16, F32, Program, normal

FP8 = jnp.float8_e4m3fn
BLOCK = 128

type Quantized = tuple[Array, Array]
"""The elements, and scales in f32 that broadcast to them."""


def quantize(x: Array, axis: int | tuple[int, ...], dtype: type = FP8) -> Quantized:
    """Each scale covers the elements along `axis`."""
    is_integer = dtype == jnp.int8
    scale = jnp.abs(x).max(axis, keepdims=True).astype(F32) / (127 if is_integer else 448)
    return (jnp.round(x / scale) if is_integer else x / scale).astype(dtype), scale


def by_rows(x: Array, weights: Quantized) -> Array:
    """The weights have a scale for each column. Each row of `x` gets one as it comes."""
    w, w_scale = weights
    x8, x_scale = quantize(x, -1, w.dtype)
    y = jnp.dot(x8, w, preferred_element_type=jnp.int32 if w.dtype == jnp.int8 else F32)
    return (y * x_scale * w_scale).astype(x.dtype)


def by_blocks(x: Quantized, w: Quantized) -> Array:
    """`x` is [rows, blocks, terms], and `w` is [groups, columns, blocks, terms]."""
    lhs, rhs = ((elements.astype(F32) * scale).astype(BF16) for elements, scale in (x, w))
    lhs = lhs.reshape(len(lhs), -1)
    return lhs @ rhs.reshape(-1, lhs.shape[1]).T


def _in_blocks(x: Array) -> Quantized:
    return quantize(x.reshape(len(x), -1, BLOCK), -1)


def _in_squares(w: Array) -> Quantized:
    return quantize(w.T.reshape(w.shape[1] // BLOCK, BLOCK, -1, BLOCK), (1, 3))


def _gated_mlp(
    name: str,
    sizes: tuple[int, int, int],
    linear: Callable[[Array, Quantized], Array],
    stored: Callable[[Array], Quantized],
    races_torch: bool = False,
) -> Case:
    tokens, width, hidden = sizes

    def mlp(x: Array, gate: Quantized, up: Quantized, down: Quantized) -> Array:
        return linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)

    def program() -> Program:
        up, down = ((width, hidden), width**-0.5), ((hidden, width), hidden**-0.5)
        x, *weights = normal(((tokens, width), 1), up, up, down)
        return mlp, (x, *map(stored, weights))

    foreign = {"torch": pytorch.fp8_mlp} if races_torch else {}
    return Case(name, sizes, program, flops=6 * tokens * width * hidden, foreign=foreign)


def _block_scaled(m: int, n: int, k: int) -> Case:
    def program() -> Program:
        x, w = normal(((m, k), 1), ((k, n), k**-0.5))
        return by_blocks, (_in_blocks(x), _in_squares(w))

    return Case("fp8 dot, scaled by blocks", (m, n, k), program, flops=2 * m * n * k)


def _scaled_dot(m: int, n: int, k: int) -> Case:
    def dot(x: Array, x_scale: Array, w: Array, w_scale: Array) -> Array:
        return jax.lax.scaled_dot(
            x, w.T, lhs_scale=x_scale, rhs_scale=w_scale.T, preferred_element_type=BF16
        )

    def program() -> Program:
        operands = map(_in_blocks, normal(((m, k), 1), ((n, k), k**-0.5)))
        return dot, tuple(x.reshape(len(x), -1) for operand in operands for x in operand)

    return Case("scaled_dot", (m, n, k), program, flops=2 * m * n * k)


def _attention(shape: tuple[int, ...]) -> Case:
    """Both of its dots quantize their operands, so it rounds the probabilities too."""

    def matmul(x: Array, y: Array) -> Array:
        (x, x_scale), (y, y_scale) = quantize(x, -1), quantize(y, -2)
        return (jnp.matmul(x, y, preferred_element_type=F32) * x_scale * y_scale).astype(BF16)

    def attend(q: Array, k: Array, v: Array) -> Array:
        scores = matmul(q * shape[-1] ** -0.5, k.mT)
        return matmul(
            jax.nn.softmax(jnp.where(jnp.tri(shape[-2], dtype=bool), scores, -jnp.inf)), v
        )

    return Case("causal attention in fp8", shape, lambda: (attend, normal(*[(shape, 1)] * 3)))


def _plain(name: str, size: int, dtype: type, result: type) -> Case:
    """Both operands are contiguous along the sum, as the tensor cores need them."""

    def program(precision: str | None = None) -> Program:
        def dot(x: Array, w: Array) -> Array:
            return jnp.dot(x, w.T, precision=precision, preferred_element_type=result)

        return dot, tuple(quantize(x, -1, dtype)[0] for x in normal(*[((size, size), 1)] * 2))

    # Only at that precision does XLA add up fp8 as accurately as a kernel does.
    peers = {"highest": functools.partial(program, "highest")} if dtype == FP8 else {}
    return Case(name, (size, size, size), program, flops=2 * size**3, force=True, peers=peers)


def cases(size: str = "full") -> tuple[Case, ...]:
    """At the size "tiny" they run on the simulator."""
    is_full = size == "full"
    mlp, side = ((8192, 4096, 14336), 8192) if is_full else ((128, 128, 256), 128)
    product = (8192, 7168, 4096) if is_full else (128, 128, 256)
    in_fp8, in_int8 = (functools.partial(quantize, axis=0, dtype=x) for x in (FP8, jnp.int8))
    return (
        _gated_mlp("fp8 MLP, scaled by rows", mlp, by_rows, in_fp8, races_torch=True),
        _gated_mlp("int8 MLP, scaled by rows", mlp, by_rows, in_int8),
        _gated_mlp(
            "fp8 MLP, scaled by blocks", mlp, lambda x, w: by_blocks(_in_blocks(x), w), _in_squares
        ),
        _block_scaled(*product),
        _plain("fp8 dot, forced", side, FP8, BF16),
        _plain("int8 dot, forced", side, jnp.int8, jnp.int32),
        _scaled_dot(*product),
        _attention((4, 16, 2048, 128) if is_full else (1, 2, 128, 64)),
    )
