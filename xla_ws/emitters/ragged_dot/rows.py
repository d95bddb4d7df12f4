"""The tile scheduler for ragged rows. Each group's tiles start at its own first row.

With groups of 200, 0 and 100 out of 400 rows, and tiles of 128, the rows of tiles are:

    slot    0      1        2        3
    rows    0-128  128-200  200-300  300-400
    group   0      0        2        none

TMA ends a tile at its group's end. The rows past the last group come last, and take a step of
zeros, so that the epilogue gives them what it makes of a zero.

The host makes a table from the sizes. It has the number of slots in use and of those with a group,
and then an `Entry` for each slot.
"""

import dataclasses
from typing import NamedTuple

from xla_ws.dtypes import I32
from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.scheduler import COLUMN, ROW, TILE, Depth, Naming, TileScheduler
from xla_ws.emitters.matmul.tiling import Phase, Tiling
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.scheduler import swizzled
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axis, extent
from xla_ws.utils.integers import ceil_div, round_up

TABLE = "schedule"
HEADER = 4
"""Its two numbers are padded, so that no entry straddles two sectors of the cache."""


class Entry[T](NamedTuple):
    """What a slot tells of its group."""

    matrix: T
    """The group's position among those of all the outer axes."""
    first_slot: T
    start: T
    end: T


_ENTRY = Entry(Var("matrix"), Var("first_slot"), Var("start"), Var("end"))
_TILES, _TILES_IN_GROUPS = Var("tiles"), Var("tiles_in_groups")
_SLOT, _HAS_GROUP = Var("own_slot"), Var("has_group")


def most_slots(tiling: Tiling, p: MatmulParameters) -> int:
    """Each cut between two groups can add one row of tiles."""
    assert tiling.row_groups
    rows, cuts = extent(tiling.m), extent(tiling.row_groups.axes)
    return extent(tiling.outer) * min(ceil_div(rows, p.tile_m) + cuts, rows)


class RaggedRows(TileScheduler):
    skips_tiles = True

    def __init__(self, tiling: Tiling, p: MatmulParameters, sms: int, arguments: Arguments) -> None:
        super().__init__(tiling, p, sms, arguments)
        assert tiling.row_groups
        self._outer |= {(x,): Var(f"group{n}") for n, x in enumerate(tiling.row_groups.axes)}
        self._table, columns = arguments.table(TABLE, I32), self._counts.n
        self.grid = min(most_slots(tiling, p) * columns, sms)
        self.tiles = _TILES
        self.preamble = tuple(
            Let(x, call("gl.load({0})", self._table + n) * columns)
            for n, x in enumerate((_TILES, _TILES_IN_GROUPS))
        )
        self.coordinates = ROW, COLUMN, _ENTRY.end, _SLOT, *self._outer.values()

    def locate(self) -> Block:
        """The tiles are swizzled within each group, since only those share their weights."""
        p, columns, entry = self._p, self._counts.n, _ENTRY
        address = self._table + HEADER + TILE // columns * len(entry)
        rows = (entry.end - entry.start + (p.tile_m - 1)) // p.tile_m
        swizzling, row, column = swizzled(TILE - entry.first_slot * columns, rows, columns, p.band)
        outer = delinearize(entry.matrix, tuple(axis for (axis,) in self._outer))
        return (
            *(Let(x, call("gl.load({0})", address + n)) for n, x in enumerate(entry)),
            *(Let(self._outer[axes], position) for axes, position in outer.items()),
            *swizzling,
            Let(_SLOT, entry.first_slot + row),
            Let(ROW, entry.start + row * p.tile_m),
            Let(COLUMN, column * p.tile_n),
            Let(_HAS_GROUP, call("{0} < {1}", TILE, _TILES_IN_GROUPS)),
        )

    def tile(self, named: Naming) -> Tile:
        tile = super().tile(named)
        rows = dataclasses.replace(tile.rows, end=named(_ENTRY.end))
        has_group = call("{0} < {1}", named(_SLOT) * self._counts.n, _TILES_IN_GROUPS)
        return dataclasses.replace(tile, rows=rows, has_group=has_group)

    def recorded(self, named: Naming) -> Tile:
        """Each slot counts as a matrix of its own."""
        tile, size = self.tile(named), self._p.tile_m
        slots = Axis("slots", 1, most_slots(self._tiling, self._p))
        rows = Side((Axis("rows", 1, size),), 0, size, tile.rows.indices)
        return Tile({(slots,): named(_SLOT)}, rows, tile.columns)

    def steps(self, phase: Phase) -> Value:
        fewest = max(self.deferred, 1)
        return call("gl.where({0}, {1}, {2})", _HAS_GROUP, super().steps(phase), fewest)

    def depth(self, phase: Phase, step: Value) -> Depth:
        """With no group it lies past the operands' edge, so nothing is read, not even a NaN."""
        depth, edge = super().depth(phase, step), round_up(extent(phase.k), self._p.tile_k)
        return Depth(depth.outer, call("gl.where({0}, {1}, {2})", _HAS_GROUP, depth.start, edge))
