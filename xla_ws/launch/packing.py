"""The copies that XLA makes around a kernel, for arrays that TMA cannot move in place."""

import math

import numpy as np
from jax import Array, lax

from xla_ws.emitters.arguments import Binding
from xla_ws.fusion.indexing import Axes, Index


def pack(x: Array, binding: Binding) -> Array:
    if binding.packing is None:
        return x
    dimensions = binding.packing.dimensions
    x = strided(x, binding.index, tuple(axis for d in dimensions for axis in d.axes))
    x = lax.convert_element_type(x, binding.argument.dtype)
    return _resized(x.reshape([d.size for d in dimensions]), binding.packing.packed_shape[-1])


def unpack(y: Array, binding: Binding, shape: tuple[int, ...]) -> Array:
    """Also adds up the parts of a sum, which lie along the axes that the output lacks."""
    if binding.packing is None:
        return y
    dimensions = binding.packing.dimensions
    axes = tuple(axis for dimension in dimensions for axis in dimension.axes)
    y = _resized(y, dimensions[-1].size).reshape([axis.size for axis in axes])
    if partial := [d for d, axis in enumerate(axes) if axis not in binding.index.axes]:
        y = y.sum(partial)
    return laid_out(y, tuple(a for a in axes if a in binding.index.axes), binding.index, shape)


def laid_out(y: Array, axes: Axes, index: Index, shape: tuple[int, ...]) -> Array:
    """The inverse of `strided`, for an index that has each element once."""
    return y.transpose(sorted(range(len(axes)), key=lambda d: -index.stride(axes[d]))).reshape(
        shape
    )


def strided(x: Array, index: Index, axes: Axes) -> Array:
    """The elements of `x` at `index`, with a dimension for each of `axes`."""
    nested = sorted(index.axes, key=index.stride, reverse=True)
    x = lax.slice(x.reshape(math.prod(x.shape)), [index.offset], [math.prod(x.shape)])
    for axis in nested:
        stride = index.stride(axis)
        x = _resized(x, axis.size * stride).reshape(*x.shape[:-1], axis.size, stride)
    x = _resized(x, 1).reshape(x.shape[:-1])
    x = x.transpose([nested.index(axis) for axis in axes if axis in nested])
    kept = [d for d, axis in enumerate(axes) if axis in nested]
    return lax.broadcast_in_dim(x, [axis.size for axis in axes], kept)


def _resized(x: Array, length: int) -> Array:
    """Cuts the last dimension to `length`, or pads it with zeros."""
    if length <= x.shape[-1]:
        return lax.slice_in_dim(x, 0, length, axis=-1)
    edges = [(0, 0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1], 0)]
    return lax.pad(x, np.zeros((), x.dtype), edges)
