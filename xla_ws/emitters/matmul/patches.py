"""How a kernel reads the patches of an array where it lies, with its channels last.

A tile has some pixels by some channels, all under one tap. So it is the array's own rows, shifted
by that tap, with zeros for the padding. If its pixels form a box of the array, TMA copies it.
Otherwise the producer's threads do, and find each row for themselves.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.terms import Value, all_of, call
from xla_ws.emitters.parts.addressing import Positions, linearize
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, row_major, row_major_strides
from xla_ws.fusion.ir.instructions import Coordinate, Patches
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.targets.limits import LEAST_ASYNC_COPY, MAX_TMA_RANK
from xla_ws.utils.integers import ceil_div


def vector_of(patches: Patches, dtype: DType) -> int:
    """How many channels a thread copies at a time, or zero if it cannot copy any."""
    vector = math.gcd(ALIGNMENT // dtype.itemsize, patches.channels.size)
    return vector if vector * dtype.itemsize >= LEAST_ASYNC_COPY else 0


@dataclass(frozen=True)
class Polyphase:
    """In a transposed convolution, only every `dilation`th tap meets an element of the input.

    Which taps those are depends on the result's position modulo `dilation`, which `axes` count.
    After an upsampling every tap meets one, and that position says which.
    """

    coordinate: Coordinate
    axes: Axes
    tap: Axis


def polyphases_of(patches: Patches, summed: Axes) -> list[Polyphase] | None:
    """One for each dilated dimension, or None if some tile would mix elements with zeros."""
    phases = []
    for x in (x for x in patches.pixels if x.dilation > 1):
        taps = [axis for axis in x.at.axes if axis in summed]
        if len(taps) != 1 or abs(x.at.stride(taps[0])) != 1 or taps[0].size < x.dilation:
            return None
        axes = tuple(a for a in x.at.nesting if a not in taps and x.at.stride(a) % x.dilation)
        if extent(axes) > x.dilation:
            return None
        phases.append(Polyphase(x, axes, taps[0]))
    return phases


def box(patches: Patches, pixels: Axes, count: int, are_summed: bool) -> tuple[int, ...] | None:
    """The box of the array that any `count` of the `pixels` form, if they do.

    A tile may reach past the last pixel. If it is summed, it must find zeros there.
    """
    along = [_along(x.at, pixels) for x in patches.pixels]
    are_adjacent = all(
        at == row_major(at.nesting) * x.dilation
        for x, at in zip(patches.pixels, along, strict=True)
    )
    is_in_order = sum((at.nesting for at in along), ()) == pixels
    if not (pixels and are_adjacent and is_in_order) or len(patches.coordinates) > MAX_TMA_RANK:
        return None
    sizes = []
    for x, at in reversed(list(zip(patches.pixels, along, strict=True))):
        length, is_outermost = extent(at.axes), pixels[0] in at.axes
        ends_with_the_array = x.at == at and length == x.size
        if length % count == 0 or (is_outermost and (ends_with_the_array or not are_summed)):
            sizes.append(count)
        elif count % length == 0 and not is_outermost:
            sizes.append(length)
        else:
            return None
        count //= sizes[-1]
    return tuple(reversed(sizes))


def corner(patches: Patches, outer: Positions, pixels: Axes, first: Value) -> list[Value]:
    """The coordinates of a tile's `first` pixel. They can be negative."""
    return [_of_pixels(x, pixels, first) + _shift(x, outer) for x in patches.pixels]


def row_starts(
    patches: Patches, outer: Positions, pixels: Axes, numbers: Value, vector: int
) -> tuple[Value, Value | None]:
    """Where the pixels with some `numbers` start, in vectors, and which of them are no padding.

    What depends on the tap is kept apart, so that a compiler hoists the rest out of the main loop.
    """
    pitches = row_major_strides(
        [*(x.size for x in patches.pixels), patches.channels.size // vector]
    )
    start: Value = 0
    shift: Value = 0
    are_inside = []
    for x, pitch in zip(patches.pixels, pitches, strict=False):
        own, shared = _of_pixels(x, pixels, numbers), _shift(x, outer)
        start, shift = start + own * pitch, shift + shared * pitch
        if x.can_miss:
            are_inside.append(call("is_within({0}, {1})", own + shared, x.size))
    return start + shift, all_of(*are_inside)


def _of_pixels(x: Coordinate, pixels: Axes, number: Value) -> Value:
    terms = tuple((axis, stride // x.dilation) for axis, stride in _along(x.at, pixels).terms)
    return linearize(Index(0, terms), {pixels: number})


def _shift(x: Coordinate, outer: Positions) -> Value:
    """It rounds down. A kernel's own division would round a negative number up."""
    ahead = ceil_div(max(-x.least, 0), x.dilation) if x.dilation > 1 else 0
    return linearize(x.at + Index(ahead * x.dilation), outer) // x.dilation - ahead


def _along(index: Index, axes: Iterable[Axis]) -> Index:
    return Index(0, tuple(term for term in index.terms if term[0] in axes))
