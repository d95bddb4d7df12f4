"""How TMA sees an array: in place where its strides allow that, else as a copy that XLA packs."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_ws.dtypes import DType
from xla_ws.fusion.ir.indexing import Axes, Index, extent
from xla_ws.targets.cards import ALIGNMENT, CACHE_LINE
from xla_ws.targets.mma import MMA_ROWS
from xla_ws.utils.integers import round_up

_MOST_PADDING = 1.5
_MAX_RANK = 5
_MAX_COORDINATE = 2**31 - 1


@dataclass(frozen=True)
class Dimension:
    axes: Axes
    """Outermost first. With none, the dimension has size one."""
    stride: int
    start: int = 0

    @property
    def size(self) -> int:
        return extent(self.axes)


@dataclass(frozen=True)
class Placement:
    """The last two dimensions are the tile's, and the very last is contiguous."""

    dimensions: tuple[Dimension, ...]
    transposed: bool
    """The tile's columns come before its rows."""
    packed: bool = False

    @property
    def packed_shape(self) -> tuple[int, ...]:
        *outer, _ = self.dimensions
        return (*(dimension.size for dimension in outer), outer[-1].stride)

    def straddles_lines(self, itemsize: int) -> bool:
        """Whether a tile's rows start in the middle of cache lines."""
        return self.dimensions[-2].stride * itemsize % CACHE_LINE > 0


def runs(axes: Axes, indices: Iterable[Index]) -> list[Axes]:
    """Cuts `axes` into the longest runs that are one strided dimension under all the `indices`."""
    indices = list(indices)
    result: list[Axes] = []
    for axis in axes:
        if result and all(i.stride(result[-1][-1]) == i.stride(axis) * axis.size for i in indices):
            result[-1] += (axis,)
        else:
            result.append((axis,))
    return result


def tiled_run(axes: Axes, indices: list[Index]) -> Axes:
    """The run of `axes` that keeps every array in place; or all, if that fills tiles badly."""

    def merit(run: Axes) -> tuple[int, int]:
        return sum(index.stride(run[-1]) == 1 for index in indices), extent(run)

    best = max(runs(axes, indices), key=merit, default=())
    padded = round_up(extent(best), MMA_ROWS)
    return best if padded <= _MOST_PADDING * extent(best) else axes


def in_place(index: Index, dtype: DType, rows: Axes, columns: Axes) -> Placement | None:
    unit = ALIGNMENT // dtype.itemsize
    if any(len(runs(axes, [index])) > 1 for axes in (rows, columns)) or index.offset % unit:
        return None
    outer = [(run, index.stride(run[-1])) for run in runs(_others(index, rows, columns), [index])]
    for transposed, (slow, fast) in enumerate(itertools.permutations((rows, columns))):
        if fast and index.stride(fast[-1]) != 1:
            continue
        strided = [*outer, (slow, index.stride(slow[-1]) if slow else round_up(extent(fast), unit))]
        if len(strided) < _MAX_RANK and all(s and s % unit == 0 for _, s in strided):
            dimensions = _with_starts([*strided, (fast, 1)], index.offset)
            in_reach = all(d.start + d.size <= _MAX_COORDINATE for d in dimensions)
            return Placement(dimensions, bool(transposed)) if in_reach else None
    return None


def of_input(index: Index, dtype: DType, wanted: DType, rows: Axes, columns: Axes) -> Placement:
    if dtype == wanted and (placement := in_place(index, dtype, rows, columns)):
        return placement
    transposed = any(index.stride(axis) == 1 for axis in rows)
    slow, fast = (columns, rows) if transposed else (rows, columns)
    is_long = extent(fast) * wanted.itemsize >= 8 * CACHE_LINE
    unit = (CACHE_LINE if is_long else ALIGNMENT) // wanted.itemsize
    return Placement(_packed(_others(index, rows, columns), slow, fast, unit), transposed, True)


def of_output(
    index: Index, dtype: DType, rows: Axes, columns: Axes, partial: Axes = ()
) -> Placement:
    """With `partial` axes, which the index lacks, each block gets a place for its part of a sum."""
    unit = ALIGNMENT // dtype.itemsize
    placement = None if partial else in_place(index, dtype, rows, columns)
    # Aligned rows of another length are padded, so there is room to write on to the next unit.
    if placement and (placement.dimensions[-2].axes or placement.dimensions[-1].size % unit == 0):
        return placement
    outer = partial + _others(index, rows, columns)
    return Placement(_packed(outer, rows, columns, unit), False, True)


def of_row_parts(parts: Axes, rows: Axes) -> Placement:
    """A value to a row for each point of `parts`, which XLA puts together."""
    return Placement((Dimension(parts, extent(rows)), Dimension(rows, 1)), False, packed=True)


def _others(index: Index, rows: Axes, columns: Axes) -> Axes:
    others = (axis for axis in index.axes if axis not in rows + columns)
    return index.nested(others)


def _packed(outer: Axes, slow: Axes, fast: Axes, unit: int) -> tuple[Dimension, ...]:
    pitch = round_up(extent(fast), unit)
    tile = Dimension(slow, pitch), Dimension(fast, 1)
    return (Dimension(outer, extent(slow) * pitch), *tile) if outer else tile


def _with_starts(strided: Sequence[tuple[Axes, int]], offset: int) -> tuple[Dimension, ...]:
    """A descriptor starts where its buffer does, so a slice's offset becomes coordinates."""
    starts = {}
    for d in sorted(range(len(strided)), key=lambda d: -strided[d][1]):
        starts[d], offset = divmod(offset, strided[d][1])
    return tuple(Dimension(axes, stride, starts[d]) for d, (axes, stride) in enumerate(strided))
