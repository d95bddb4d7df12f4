"""Stores the backward pass's results, of which a CTA may hold only a part of the sum.

Parts are added to zeros in f32, in any order. Or, for the same bits on every run, each gets a
place of its own, and XLA adds them up.
"""

import dataclasses
from typing import NamedTuple

from xla_ws.dtypes import F32
from xla_ws.emitters.attention.kv_loop import KvLoop
from xla_ws.emitters.ir.program import Block, Let, Loop, Store
from xla_ws.emitters.ir.register_tiles import split_columns, subtile_of
from xla_ws.emitters.ir.terms import Fragment, Tensor, Value, Var, call
from xla_ws.emitters.parts import placement, pointwise
from xla_ws.emitters.parts.addressing import Positions, linearize, tma_coordinates
from xla_ws.emitters.parts.epilogue import put_rows
from xla_ws.emitters.parts.evaluator import SUBTILE
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.spec import Result
from xla_ws.targets.cards import ALIGNMENT

type _Layout = tuple[tuple[tuple[int, int], ...], bool]
"""The size and the stride of each dimension, and whether tiles are transposed."""


class _Target(NamedTuple):
    tensor: Tensor
    placed: placement.Placement
    outer: Positions


class GradientStores:
    def __init__(self, spec: AttentionBackwardSpec, loop: KvLoop, subtile_width: int) -> None:
        self._spec, self._loop, self._subtile_width = spec, loop, subtile_width
        self._tensors: dict[Result, Tensor] = {}
        self._shared: tuple[Tensor, _Layout] | None = None
        """The concatenation, with the layout that its first part gave it."""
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
        summed = _summed(y, self._loop.tiling.outer)
        kept_apart = summed if self._spec.deterministic else ()
        adds = is_partial or summed != kept_apart
        dtype = F32 if adds or kept_apart else y.dtype
        zeroed = adds or (may_skip and self._loop.tiling.mask is not None)
        target = None if zeroed or kept_apart else self._in_concatenation(y, rows, columns)
        if target is None:
            placed = placement.of_output(y.index, dtype, rows.axes, columns.axes, kept_apart)
            if is_transposed and placed.packed:
                upright = placement.of_output(y.index, dtype, columns.axes, rows.axes, kept_apart)
                placed = dataclasses.replace(upright, transposed=not upright.transposed)
            if y not in self._tensors:
                self._tensors[y] = self._loop.arguments.output(y, placed, dtype, zeroed)
            target = _Target(self._tensors[y], placed, self._loop.tile.outer)
        if y in self.scales:
            value = call("{0} * (1.0 / {1})", value, self.scales[y])

        width = min(self._subtile_width, columns.size)
        subtiles, count = Var(f"y{y.output}_subtiles"), columns.size // width
        subtile = subtile_of(subtiles, SUBTILE, Fragment(rows.size, width))
        tensor, placed, outer = target
        at = tma_coordinates(placed, outer, rows.start, columns.start + SUBTILE * width)
        narrow = pointwise.narrowed(subtile, dtype)
        store = Store(tensor, at, narrow, (rows.size, width), placed.transposed, adds)
        split = Let(subtiles, split_columns(value, count))
        return split, Loop(SUBTILE, 0, count, 1, (store,), unrolled=True)

    def _in_concatenation(self, y: Result, rows: Side, columns: Side) -> _Target | None:
        """Claims a result's place in the concatenation, if TMA can write it there.

        A call has one argument for each array, so all parts must fit the first one's descriptor.
        TMA would write on from a row that ends unaligned, into the next part.
        """
        whole = self._spec.concatenation
        if whole is None or y.output not in whole.outputs:
            return None
        part = whole.outputs.index(y.output)
        y = dataclasses.replace(y, index=whole.indices[part])
        placed = placement.of_output(y.index, y.dtype, rows.axes, columns.axes)
        if placed.packed or placed.dimensions[-1].size * y.dtype.itemsize % ALIGNMENT:
            return None
        layout = tuple((x.size, x.stride) for x in placed.dimensions), placed.transposed
        if self._shared is None:
            self._shared = self._loop.arguments.shared_output(y, placed, whole.array.shape), layout
        tensor, its_layout = self._shared
        outer = {**self._loop.tile.outer, (whole.part_axis,): part}
        return _Target(tensor, placed, outer) if layout == its_layout else None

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
