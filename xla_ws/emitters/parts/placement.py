"""How TMA sees an array: in place if its strides allow that, or else through a relayout copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_ws.dtypes import DType
from xla_ws.fusion.ir.indexing import Axes, Index, extent, runs
from xla_ws.fusion.ir.instructions import Load
from xla_ws.targets.cards import ALIGNMENT, CACHE_LINE
from xla_ws.targets.limits import LEAST_ASYNC_COPY, MAX_TMA_RANK, RAGGED_EXTRA_RANK
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import round_up

_MAX_PADDING = 1.5
"""The most that rounding up to whole MMAs may multiply a tiled run by."""
_MAX_COORDINATE = 2**31 - 1
_LONG_ROW = 8 * CACHE_LINE
"""From this many bytes, a copy's rows are padded to whole cache lines."""


@dataclass(frozen=True)
class Dimension:
    axes: Axes
    """They go outermost first. With none, the dimension has size one."""
    stride: int
    start: int = 0

    @property
    def size(self) -> int:
        return extent(self.axes)


@dataclass(frozen=True)
class Placement:
    """A descriptor's dimensions. The last two are the tile's, and the very last is contiguous."""

    dimensions: tuple[Dimension, ...]
    transposed: bool
    """Whether the tile's columns come before its rows."""
    packed: bool = False
    """Whether it describes a relayout copy, which XLA makes, and not the array itself."""
    is_ragged: bool = False
    """Whether each tile says where the last dimension but one ends."""
    vector: int = 0
    """If the producer's threads copy it in TMA's place, the elements that each takes at a time."""

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """The shape of the relayout copy, with the padding of its rows."""
        *outer, _ = self.dimensions
        return (*(dimension.size for dimension in outer), outer[-1].stride)

    def straddles_lines(self, itemsize: int) -> bool:
        """Whether a tile's rows start in the middle of cache lines."""
        return self.dimensions[-2].stride * itemsize % CACHE_LINE > 0


def tiled_run(axes: Axes, indices: Sequence[Index]) -> Axes:
    """The run of `axes` that keeps every array in place, or all if that would fill tiles badly."""

    def merit(run: Axes) -> tuple[int, int]:
        contiguous = sum(index.stride(run[-1]) == 1 for index in indices)
        return contiguous, extent(run)

    best = max(runs(axes, indices), key=merit, default=())
    padded = round_up(extent(best), MMA_ROWS)
    return best if padded <= _MAX_PADDING * extent(best) else axes


def in_place(index: Index, dtype: DType, rows: Axes, columns: Axes) -> Placement | None:
    """How TMA can move tiles of an array where it lies, if it can."""
    unit = ALIGNMENT // dtype.itemsize
    if any(len(runs(axes, [index])) > 1 for axes in (rows, columns)) or index.offset % unit:
        return None
    outer = [(run, index.stride(run[-1])) for run in runs(_others(index, rows, columns), [index])]
    for transposed, major, minor in ((False, rows, columns), (True, columns, rows)):
        if minor and index.stride(minor[-1]) != 1:
            continue
        pitch = index.stride(major[-1]) if major else round_up(extent(minor), unit)
        strided = [*outer, (major, pitch)]
        are_aligned = all(stride != 0 and stride % unit == 0 for _, stride in strided)
        if len(strided) < MAX_TMA_RANK and are_aligned:
            dimensions = _with_starts([*strided, (minor, 1)], index.offset)
            in_reach = all(d.start + d.size <= _MAX_COORDINATE for d in dimensions)
            return Placement(dimensions, transposed) if in_reach else None
    return None


def of_input(index: Index, dtype: DType, wanted: DType, rows: Axes, columns: Axes) -> Placement:
    """An MMA's operand, in the type `wanted`. A copy keeps the array's contiguous side."""
    if dtype == wanted and (placement := in_place(index, dtype, rows, columns)):
        return placement
    transposed = any(index.stride(axis) == 1 for axis in rows)
    major, minor = (columns, rows) if transposed else (rows, columns)
    dimensions = _row_major(_others(index, rows, columns), major, minor, _pitch_unit(minor, wanted))
    return Placement(dimensions, transposed, packed=True)


def of_k_major(load: Load, lines: Axes, k: Axes) -> Placement:
    """For an MMA that needs its operand contiguous along the sum. It has `lines` for its rows."""
    placement = in_place(load.index, load.dtype, lines, k)
    if placement and not placement.transposed:
        return placement
    dimensions = _row_major(_others(load.index, lines, k), lines, k, _pitch_unit(k, load.dtype))
    return Placement(dimensions, transposed=False, packed=True)


def _pitch_unit(row: Axes, dtype: DType) -> int:
    """A copy's rows are padded to a multiple of this many elements."""
    is_long = extent(row) * dtype.itemsize >= _LONG_ROW
    return (CACHE_LINE if is_long else ALIGNMENT) // dtype.itemsize


def of_operand(load: Load, wanted: DType, rows: Axes, columns: Axes) -> Placement:
    """As `of_input`. A converted operand has the type `wanted` already."""
    return of_input(load.index, wanted if load.is_converted else load.dtype, wanted, rows, columns)


def of_matrix(load: Load, rows: Axes, columns: Axes, contiguous: Axes = ()) -> Placement | None:
    """How TMA moves a matrix of the expression, unless the threads had better load it in place.

    Where matrices are interleaved, as the heads of `table[buckets]` are, a thread would fetch a
    whole sector for each element. So those take a relayout copy.
    """
    index = load.index
    if contiguous and set(rows + columns) <= set(index.axes):
        return contiguous_along(contiguous, index, load.dtype, rows, columns)
    if any(index.stride(axis) == 1 for axis in _others(index, rows, columns)):
        return of_input(index, load.dtype, load.dtype, rows, columns)
    return in_place(index, load.dtype, rows, columns)


def for_threads(index: Index, dtype: DType, rows: Axes, columns: Axes) -> Placement | None:
    """How `cp.async` can copy tiles of an array where it lies. It needs less alignment than TMA."""
    if any(len(runs(axes, [index])) != 1 for axes in (rows, columns)):
        return None
    transposed = index.stride(rows[-1]) == 1
    major, minor = (columns, rows) if transposed else (rows, columns)
    strides = (stride for axis, stride in index.terms if axis not in minor)
    vector = math.gcd(ALIGNMENT // dtype.itemsize, index.offset, extent(minor), *strides)
    if index.stride(minor[-1]) != 1 or vector * dtype.itemsize < LEAST_ASYNC_COPY:
        return None
    dimensions = Dimension(major, index.stride(major[-1])), Dimension(minor, 1)
    return Placement(dimensions, transposed, vector=vector)


def with_ragged_rows(
    placed: Placement, index: Index, dtype: DType, rows: Axes, columns: Axes
) -> Placement:
    """A group starts at any row, so the rows cannot be the contiguous side, even in a copy."""
    if placed.transposed or len(placed.dimensions) + RAGGED_EXTRA_RANK > MAX_TMA_RANK:
        unit = ALIGNMENT // dtype.itemsize
        dimensions = _row_major(_others(index, rows, columns), rows, columns, unit)
        placed = Placement(dimensions, transposed=False, packed=True)
    return replace(placed, is_ragged=True)


def of_output(
    index: Index, dtype: DType, rows: Axes, columns: Axes, partial: Axes = ()
) -> Placement:
    """With `partial` axes, which the index lacks, each CTA gets a place for its part of a sum."""
    unit = ALIGNMENT // dtype.itemsize
    placement = None if partial else in_place(index, dtype, rows, columns)
    # TMA writes a row on to the next unit. With several rows, their aligned pitch leaves room.
    if placement and (placement.dimensions[-2].axes or placement.dimensions[-1].size % unit == 0):
        return placement
    outer = partial + _others(index, rows, columns)
    return Placement(_row_major(outer, rows, columns, unit), transposed=False, packed=True)


def contiguous_along(
    side: Axes, index: Index, dtype: DType, rows: Axes, columns: Axes, is_copied: bool = False
) -> Placement:
    """In place only if it is contiguous along one `side`, which is its rows or its columns."""
    transposed, unit = side != columns, ALIGNMENT // dtype.itemsize
    major, minor = (columns, rows) if transposed else (rows, columns)
    placed = None if is_copied or extent(minor) % unit else in_place(index, dtype, major, minor)
    if placed is None or placed.transposed:
        dimensions = _row_major(_others(index, rows, columns), major, minor, unit)
        placed = Placement(dimensions, transposed=False, packed=True)
    return replace(placed, transposed=transposed)


def of_row_parts(parts: Axes, rows: Axes) -> Placement:
    """One value to a row for each point of `parts`, which XLA merges."""
    dimensions = Dimension(parts, extent(rows)), Dimension(rows, 1)
    return Placement(dimensions, transposed=False, packed=True)


def _others(index: Index, rows: Axes, columns: Axes) -> Axes:
    return index.nested(axis for axis in index.axes if axis not in rows + columns)


def _row_major(outer: Axes, major: Axes, minor: Axes, unit: int) -> tuple[Dimension, ...]:
    """The dimensions of a relayout copy, whose rows are padded to a multiple of `unit`."""
    pitch = round_up(extent(minor), unit)
    tile = Dimension(major, pitch), Dimension(minor, 1)
    return (Dimension(outer, extent(major) * pitch), *tile) if outer else tile


def _with_starts(strided: Sequence[tuple[Axes, int]], offset: int) -> tuple[Dimension, ...]:
    """A descriptor starts where its buffer does, so a slice's offset becomes coordinates."""
    starts = {}
    for d in sorted(range(len(strided)), key=lambda d: -strided[d][1]):
        starts[d], offset = divmod(offset, strided[d][1])
    return tuple(Dimension(axes, stride, starts[d]) for d, (axes, stride) in enumerate(strided))
