"""Arithmetic between a program's positions along axes and offsets into arrays."""

from collections.abc import Mapping

from xla_ws.emitters.ir.terms import Value, call
from xla_ws.emitters.parts.placement import Placement
from xla_ws.fusion.ir.indexing import Axes, Index, extent, row_major, runs

type Positions = Mapping[Axes, Value]
"""The flat position that a program has reached along each of some groups of axes."""


def delinearize(position: Value, axes: Axes) -> dict[Axes, Value]:
    """Splits a flat position along `axes` into one for each axis.

    Along axes of sizes 4 and 8, `n` becomes `n // 8` and `n % 8`.
    """
    return {(axis,): _along(position, axes, (axis,)) for axis in axes}


def linearize(index: Index, positions: Positions) -> Value:
    """The value of an index at some positions. It is in 64 bits if it can outgrow 32."""
    largest = index.offset + sum(stride * (axis.size - 1) for axis, stride in index.terms)
    total: Value = index.offset
    for axes, position in positions.items():
        for run in runs(axes, [index]):
            stride = index.stride(run[-1])
            if stride == 0:
                continue
            coordinate = _along(position, axes, run)
            if largest >= 2**31:
                coordinate = call("gl.cast({0}, gl.int64)", coordinate)
            total = total + coordinate * stride
    return total


def tma_coordinates(
    placed: Placement, outer: Positions, row: Value, column: Value, end: Value | None = None
) -> tuple[Value, ...]:
    """Where TMA finds the tile that starts at `row` and `column`. A ragged one has an `end`."""
    leading = (linearize(row_major(d.axes), outer) for d in placed.dimensions[:-2])
    last_two = (column, row) if placed.transposed else (row, column)
    coordinates = (*leading, *last_two)
    at = tuple(x + d.start for x, d in zip(coordinates, placed.dimensions, strict=True))
    if not placed.is_ragged:
        return at
    assert end is not None
    return end + placed.dimensions[-2].start, *at


def _along(position: Value, axes: Axes, run: Axes) -> Value:
    """The share of a flat position along `axes` that falls to a run of adjacent ones."""
    inner = axes[axes.index(run[-1]) + 1 :]
    quotient = position // extent(inner)
    return quotient if run[0] == axes[0] else quotient % extent(run)
