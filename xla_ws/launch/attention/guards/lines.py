"""The sizes of the rows and the channels of an operand in scaled f16, head by head."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major
from xla_ws.fusion.spec import KernelSpec
from xla_ws.launch.host.packing import strided
from xla_ws.launch.scaled.guard import reduced_together

_LEAST_LINE = 2.0**-12
"""A line with this root mean square loses less to the lack of range than to rounding."""
_MOST_ABOVE_LEAST_ROW = 16
_SLABS = 16
_SAMPLED_ROWS = 16
_TINY = 2.0**-18
"""An element is tiny at this share of its channel's root mean square."""
_BEYOND_CHANCE = 2
"""Among thousands of channels with a mean, some have one tiny element in their sample by chance."""


class Lines:
    """Each of its arrays has a first dimension for the heads."""

    def __init__(self, spec: KernelSpec, x: Array, index: Index, side: Axes = ()) -> None:
        """`x` at `index` lies along one side of the spec's tiles, and along some features.

        The index does not show which `side` that is, if `x` is broadcast along it.
        """
        self._heads = spec.batch
        self._nesting = (*(axis for axis in spec.batch if axis not in index.axes), *index.nesting)
        self._side = side or (spec.columns if set(spec.columns) & set(index.axes) else spec.rows)
        self._features = tuple(a for a in index.nesting if a not in spec.batch + self._side)
        self._x = strided(x, index, self._nesting).astype(F32)
        self.width = extent(self._features)

    def row_squares(self, factor: Array | None = None) -> Array:
        """Each row's sum of squares, after its head's `factor`."""
        x = self._x
        if factor is not None:
            x *= strided(factor, row_major(self._heads), self._nesting)
        return self._summed(x * x, self._side)

    @functools.cached_property
    def channel_squares(self) -> Array:
        """Each channel's mean square."""
        return self._channel_means(self._x * self._x)

    @property
    def mean_row_squares(self) -> Array:
        return self.channel_squares.sum(1, keepdims=True)

    @property
    def capped_row_squares(self) -> Array:
        """As `mean_row_squares`, but never far above the least row, which alone may count."""
        cap = _MOST_ABOVE_LEAST_ROW**2 * _least_nonzero(self.row_squares())
        return jnp.minimum(self.mean_row_squares, cap)

    @property
    def mean_row_norm(self) -> Array:
        """The norm of the mean of the rows."""
        mean = self._channel_means(self._x)
        return jnp.sqrt((mean * mean).sum(1, keepdims=True))

    def has_channels_in_range(self) -> Array:
        return (_least_nonzero(self.channel_squares) >= _LEAST_LINE**2).all(1)

    def is_in_range(self) -> Array:
        """Where the least row meets the least channel, the elements are smaller than in either."""
        row, channel = _least_nonzero(self.row_squares()), _least_nonzero(self.channel_squares)
        is_in_range = row * channel >= _LEAST_LINE**2 * self.mean_row_squares
        return is_in_range.all(1) & self.has_channels_in_range()

    def has_both_signs(self) -> Array:
        """Whether a head does, and each of its channels that comes near zero, by some of its rows.

        Sums of values of one sign, such as one-hot labels, do not cancel. TF32 then gets even the
        least element of the output right, and the program may take its logarithm. A head or a
        channel that is all zeros loses nothing.
        """
        sample, squares = self._sample(), self.channel_squares
        is_tiny = sample**2 <= jnp.maximum(_TINY**2 * squares[:, None], _LEAST_LINE**2)
        conditions = sample > _LEAST_LINE, sample < -_LEAST_LINE, is_tiny
        positive, negative, tiny = reduced_together(jnp.add, 1, [x.astype(F32) for x in conditions])
        one_signed_tiny = jnp.where((squares > 0) & (positive * negative == 0), tiny, 0)
        by_channel = [positive, negative, squares, one_signed_tiny, sample.shape[1] - tiny]
        positive, negative, squares, most, rows = reduced_together(jnp.maximum, 1, by_channel)

        # A row of padding is tiny in every channel, so the fullest channel counts the other rows.
        padding = sample.shape[1] - rows
        is_by_chance = most - padding < jnp.clip(rows / 2, 1, _BEYOND_CHANCE)
        return (positive * negative > 0) & is_by_chance | (squares == 0)

    def _sample(self) -> Array:
        """Evenly spaced rows, as `[heads, rows, channels]`."""
        steps = [math.ceil(a.size / _SAMPLED_ROWS) if a in self._side else 1 for a in self._nesting]
        sample = lax.slice(self._x, [0] * len(steps), self._x.shape, steps)
        axes = self._heads + self._side + self._features
        in_order = sample.transpose([self._nesting.index(a) for a in axes if a in self._nesting])
        return in_order.reshape(extent(self._heads), -1, self.width)

    def _channel_means(self, x: Array) -> Array:
        """XLA is slow at a long sum down few columns, so a first loop adds up slabs of rows."""
        sides = [d for d, axis in enumerate(self._nesting) if axis in self._side]
        length = math.prod(x.shape[d] for d in sides)
        if sides:
            longest = max(sides, key=lambda d: x.shape[d])
            slabs = jnp.split(x, math.gcd(x.shape[longest], _SLABS), longest)
            x = lax.optimization_barrier(functools.reduce(jnp.add, slabs))
        return self._summed(x, self._features) / length

    def _summed(self, x: Array, line: Axes) -> Array:
        """Keeps the heads and the axes `line`, as two dimensions."""
        kept = tuple(axis for axis in self._nesting if axis in self._heads + line)
        total = x.sum([d for d, axis in enumerate(self._nesting) if axis not in kept])
        return strided(total, row_major(kept), self._heads + line).reshape(extent(self._heads), -1)


def _least_nonzero(squares: Array) -> Array:
    return jnp.where(squares == 0, jnp.inf, squares).min(1, keepdims=True)
