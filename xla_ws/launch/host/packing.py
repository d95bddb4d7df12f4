"""The relayout copies that XLA makes around a kernel, for arrays that TMA cannot move in place."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.dtypes import FP8, NIBBLES, U8
from xla_ws.emitters.parts.arguments import Binding
from xla_ws.fusion.ir.indexing import Axes, Index
from xla_ws.fusion.ir.instructions import Patches
from xla_ws.targets.cards import ALIGNMENT


class Parts(NamedTuple):
    """A packed output, with a dimension for each axis."""

    array: Array
    axes: Axes
    """Those that the result keeps."""
    partial: tuple[int, ...]
    """The other dimensions, along which the parts of a reduction lie."""


def pack(x: Array, binding: Binding) -> Array:
    if binding.patches:
        x = jnp.moveaxis(x.reshape(binding.patches.shape), binding.patches.channel_dimension, -1)
        x = x.astype(binding.argument.dtype)
    if binding.packing is None:
        return x
    if binding.patches:
        x = _all_patches(x, binding.patches, binding.index.nesting)
    dimensions = binding.packing.dimensions
    x = x if x.dtype == binding.argument.dtype else as_rounded(x)
    x = strided(x, binding.index, tuple(axis for d in dimensions for axis in d.axes))
    if binding.part is not None:
        x = bf16_parts(x, binding.part + 1)[-1]
    x = lax.convert_element_type(x, binding.argument.dtype)
    x = resized(x.reshape([d.size for d in dimensions]), binding.packing.packed_shape[-1])
    # If all this comes to one contiguous slice, XLA would pass that in place.
    is_aligned = binding.index.offset * x.dtype.itemsize % ALIGNMENT == 0
    return x if is_aligned else lax.optimization_barrier(x)


def _all_patches(x: Array, patches: Patches, axes: Axes) -> Array:
    """With a dimension for each of `axes`, from an array that has its channels last."""
    order: Axes = ()
    x = x.reshape(*(coordinate.size for coordinate in patches.pixels), -1)
    for coordinate in (*patches.pixels, patches.channels):
        own = coordinate.at.axes
        steps = (np.arange(axis.size) * stride for axis, stride in coordinate.at.terms)
        at, between = np.divmod(sum(np.ix_(*steps), coordinate.at.offset), coordinate.dilation)
        at = np.where((coordinate.is_repeated | (between == 0)) & (at >= 0), at, coordinate.size)
        x, order = jnp.take(x, at, len(order), mode="fill", fill_value=0), order + own
    return x.transpose([order.index(axis) for axis in axes])


def as_rounded(x: Array) -> Array:
    """For an array that is to be widened, or XLA would drop the conversion that made it fp8."""
    return lax.optimization_barrier(x) if x.dtype in FP8 else x


def in_bytes(x: Array) -> Array:
    """Nibbles in pairs, as XLA keeps them, so that it makes no copy. Other arrays are unchanged."""
    return lax.bitcast_convert_type(x.reshape(-1, 2), U8) if x.dtype in NIBBLES else x


def as_tf32(x: Array) -> Array:
    """It has the exponent of f32, and the mantissa of f16."""
    return lax.reduce_precision(x, jnp.finfo(jnp.float32).nexp, jnp.finfo(jnp.float16).nmant)


def bf16_parts(x: Array, count: int) -> list[Array]:
    """f32 arrays that bf16 holds exactly, from high to low. Each adds 8 bits of `x` to their sum.

    XLA would drop a pair of conversions. The high part is clipped, or it could round to infinity.
    """
    limits = jnp.finfo(jnp.bfloat16)
    largest, x = float(limits.max), x.astype(jnp.float32)
    clipped = x.clip(-largest, largest)
    split = [lax.reduce_precision(clipped, limits.nexp, limits.nmant)]
    # This is `x`. But were that a product, the subtraction could join it in an FMA, and the parts
    # would differ from those that a backward loop makes of the saved `x`.
    rest = jnp.where(abs(x) > largest, x, clipped)
    while len(split) < count:
        rest -= split[-1]
        split.append(lax.reduce_precision(rest, limits.nexp, limits.nmant))
    return split


def unpack(y: Array, binding: Binding, shape: tuple[int, ...]) -> Array:
    """Also adds up the parts of a sum, and pads rows that the index spaces out, as logits' are."""
    if binding.packing is None:
        return y
    y, axes, partial = parts(y, binding)
    rows = laid_out(y.sum(partial) if partial else y, axes, binding.index, (*shape[:-1], -1))
    return resized(rows, math.prod(shape[-1:])).reshape(shape)


def parts(y: Array, binding: Binding) -> Parts:
    assert binding.packing
    dimensions = binding.packing.dimensions
    axes = tuple(axis for dimension in dimensions for axis in dimension.axes)
    y = resized(y, dimensions[-1].size).reshape([axis.size for axis in axes])
    partial = tuple(d for d, axis in enumerate(axes) if axis not in binding.index.axes)
    return Parts(y, tuple(axis for axis in axes if axis in binding.index.axes), partial)


def laid_out(y: Array, axes: Axes, index: Index, shape: tuple[int, ...]) -> Array:
    """The inverse of `strided`, for an index that has each element once."""
    outermost_first = sorted(range(len(axes)), key=lambda d: -index.stride(axes[d]))
    return y.transpose(outermost_first).reshape(shape)


def strided(x: Array, index: Index, axes: Axes) -> Array:
    """The elements of `x` at `index`, with a dimension for each of `axes`.

    It peels off one axis at a time with slices and reshapes.
    For the index `8 * i + j` over 2 by 3, 16 elements become [2, 8], and are then cut to [2, 3].
    """
    nested = index.nesting
    x, offset = x.reshape(math.prod(x.shape)), index.offset
    for n, axis in enumerate(nested):
        stride = index.stride(axis)
        # What a row can hold of the offset waits for it, or each row would have to be shifted.
        inner = sum(index.stride(a) * (a.size - 1) for a in nested[n + 1 :])
        later = offset % stride if offset % stride + inner < stride else 0
        x, offset = lax.slice_in_dim(x, offset - later, None, axis=-1), later
        x = resized(x, axis.size * stride).reshape(*x.shape[:-1], axis.size, stride)
    x = lax.index_in_dim(x, offset, -1, keepdims=False)
    x = x.transpose([nested.index(axis) for axis in axes if axis in nested])
    kept = [d for d, axis in enumerate(axes) if axis in nested]
    return lax.broadcast_in_dim(x, [axis.size for axis in axes], kept)


def resized(x: Array, length: int, dimension: int = -1) -> Array:
    """Cuts a dimension to `length`, or pads it with zeros."""
    if length <= x.shape[dimension]:
        return lax.slice_in_dim(x, 0, length, axis=dimension)
    edges = [(0, 0, 0)] * x.ndim
    edges[dimension] = 0, length - x.shape[dimension], 0
    return lax.pad(x, np.zeros((), x.dtype), edges)
