"""Stores the backward pass's results, of which a CTA may hold only a part of the sum.

Parts are added to zeros in f32, in any order. Or, for the same bits on every run, each gets a
place of its own, and XLA adds them up.
"""

import dataclasses

from xla_ws.dtypes import F32
from xla_ws.emitters.attention.kv_loop import KvLoop
from xla_ws.emitters.hopper.register_tiles import split_columns, subtile_of
from xla_ws.emitters.ir.program import Block, Let, Loop, Store
from xla_ws.emitters.ir.terms import Fragment, Tensor, Value, Var, call
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.addressing import linearize, tma_coordinates
from xla_ws.emitters.parts.epilogue import put_rows
from xla_ws.emitters.parts.evaluator import SUBTILE
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.spec import Result


class GradientStores:
    def __init__(self, loop: KvLoop, subtile_width: int, deterministic: bool) -> None:
        self._loop, self._subtile_width, self._deterministic = loop, subtile_width, deterministic
        self._tensors: dict[Result, Tensor] = {}
        self.scales: dict[Result, Value] = {}
        """What a result's tile was multiplied by, to suit f16. It is divided out at the store."""

    def store(
        self,
        y: Result,
        value: Value,
        rows: Side,
        columns: Side,
        is_partial: bool = False,
        may_skip: bool = False,
        is_transposed: bool = False,
    ) -> Block:
        """Stores a tile of a result, one subtile at a time.

        It `is_partial` if other tiles of the same head add to the same elements. `may_skip` says
        that it is not stored at all for the blocks that the mask skips. If it `is_transposed`, a
        relayout copy of it is not, so that kernels with any tiles lay the result out alike.
        """
        loop = self._loop
        summed = _summed(y, loop.tiling.outer)
        kept_apart = summed if self._deterministic else ()
        adds = is_partial or summed != kept_apart
        dtype = F32 if adds or kept_apart else y.dtype
        placed = placement.of_output(y.index, dtype, rows.axes, columns.axes, kept_apart)
        if is_transposed and placed.packed:
            upright = placement.of_output(y.index, dtype, columns.axes, rows.axes, kept_apart)
            placed = dataclasses.replace(upright, transposed=not upright.transposed)
        if y not in self._tensors:
            zeroed = adds or (may_skip and loop.tiling.mask is not None)
            self._tensors[y] = loop.arguments.output(y, placed, dtype, zeroed)
        if y in self.scales:
            value = call("{0} * (1.0 / {1})", value, self.scales[y])

        width = min(self._subtile_width, columns.size)
        subtiles, count = Var(f"y{y.output}_subtiles"), columns.size // width
        subtile = subtile_of(subtiles, SUBTILE, Fragment(rows.size, width))
        at = tma_coordinates(placed, loop.tile.outer, rows.start, columns.start + SUBTILE * width)
        narrow = pointwise.narrowed(subtile, dtype)
        store = Store(self._tensors[y], at, narrow, (rows.size, width), placed.transposed, adds)
        split = Let(subtiles, split_columns(value, count))
        return split, Loop(SUBTILE, 0, count, 1, (store,), unrolled=True)

    def store_rows(self, y: Result, value: Value) -> Block:
        """Stores one value for each row. That is so little that parts always go to XLA."""
        loop = self._loop
        outer, rows = loop.tiling.outer, loop.rows
        if _summed(y, outer + rows.axes):
            pointer = loop.arguments.output_pointer(y, placement.of_row_parts(outer, rows.axes))
            index = row_major(outer + rows.axes)
        else:
            pointer, index = loop.arguments.output_pointer(y), y.index
            value = pointwise.narrowed(value, y.dtype)
        offset = linearize(index, {**loop.tile.outer, rows.axes: rows.indices})
        return (put_rows(pointer + offset, value, rows),)


def _summed(y: Result, axes: Axes) -> Axes:
    """Those of `axes` over which a result is a sum."""
    return tuple(axis for axis in axes if axis not in y.index.axes)
