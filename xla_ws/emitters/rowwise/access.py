"""The loads and stores of one subtile of a row-wise kernel, which each thread makes in vectors.

An interleaved rotary embedding treats the even and the odd columns as two tiles. Those are moved
together, as one tile of twice the width, and taken apart in registers.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from xla_ws.emitters.ir.program import Let, Put
from xla_ws.emitters.ir.terms import Arange, Fragment, Pointer, Value, Var, all_of, call
from xla_ws.emitters.parts import thread_access
from xla_ws.emitters.parts.addressing import linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axis, Index, row_major
from xla_ws.fusion.ir.instructions import Load
from xla_ws.fusion.rowwise.spec import RowwiseSpec

_PAIR = Axis("pair", 1, 2)


class Access:
    def __init__(
        self, spec: RowwiseSpec, arguments: Arguments, tile: Tile, fragment: Fragment
    ) -> None:
        self.tile, self._spec, self._arguments = tile, spec, arguments
        self._fragment = fragment
        self._wide = dataclasses.replace(
            fragment, columns=2 * fragment.columns, vector=2 * fragment.vector
        )
        own, indices = tile.columns, Var(f"paired_{tile.columns.indices.name}")
        self._pairs = Side((*own.axes, _PAIR), 2 * own.start, 2 * own.size, indices)

    def columns(self) -> Iterator[Let]:
        for side, fragment in (self.tile.columns, self._fragment), (self._pairs, self._wide):
            yield Let(side.indices, side.start + Arange(fragment, 1))

    def rows(self, first: Value) -> Iterator[Let]:
        """Sets the rows that the next loads and stores are for."""
        for tile, fragment in (self.tile, self._fragment), (self._paired_tile, self._wide):
            yield Let(tile.rows.indices, first + Arange(fragment, 0))

    def in_memory(self, load: Load) -> Load:
        """What is read for a load. Those of the even and the odd columns get the same."""
        if not self._spec.is_interleaved(load.index):
            return load
        return dataclasses.replace(load, index=_paired(load.index))

    def read(self, load: Load) -> Value:
        """It takes what `in_memory` gives."""
        tile = self._paired_tile if _PAIR in load.index.axes else self.tile
        return thread_access.loaded(load, self._arguments, tile)

    def picked(self, load: Load, value: Value) -> Value:
        """A load's own part of what has been read."""
        if not self._spec.is_interleaved(load.index):
            return value
        return call(f"deinterleaved({{0}}, {load.index.offset % 2}, {{1}})", value, self._fragment)

    def written(self, pointer: Pointer, values: Mapping[Index, Value]) -> Iterator[Put]:
        """The stores of all the parts of one output."""
        for index, value in values.items():
            if not self._spec.is_interleaved(index):
                yield _put(pointer, index, value, self.tile)
            elif index.offset % 2 == 0:
                both = call(
                    "interleaved({0}, {1}, {2})", value, values[index + Index(1)], self._wide
                )
                yield _put(pointer, _paired(index), both, self._paired_tile)

    @property
    def _paired_tile(self) -> Tile:
        rows = dataclasses.replace(self.tile.rows, indices=Var("paired_rows"))
        return Tile(self.tile.outer, rows, self._pairs)


def _paired(index: Index) -> Index:
    return Index(index.offset // 2 * 2, index.terms) + row_major((_PAIR,))


def _put(pointer: Pointer, index: Index, value: Value, tile: Tile) -> Put:
    mask = all_of(*(side.in_bounds for side in (tile.rows, tile.columns) if side.is_in(index)))
    return Put(pointer + linearize(index, tile.positions), value, mask)
