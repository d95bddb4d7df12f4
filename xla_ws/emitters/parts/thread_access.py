"""Loads and stores that each thread makes for itself, at any index and with no help from TMA."""

from collections.abc import Sequence

from xla_ws.emitters.ir.terms import Value, all_of, call
from xla_ws.emitters.parts import placement
from xla_ws.emitters.parts.addressing import Positions, linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.tile import Tile
from xla_ws.fusion.ir.indexing import row_major
from xla_ws.fusion.ir.instructions import Load, Lookup


def loaded(load: Load, arguments: Arguments, tile: Tile) -> Value:
    """Its value at each element of a tile, in the type in memory. Past the edge it is zero."""
    return _masked(arguments.pointer(load) + _offset(load, arguments, tile), load, tile)


def loaded_by_columns(load: Load, arguments: Arguments, tile: Tile) -> Value:
    """The same from a relayout copy, if neighbouring columns' values lie apart in the array."""
    columns = tuple(axis for axis in tile.columns.axes if axis in load.axes)
    if not columns or load.index.stride(columns[-1]) == 1:
        return loaded(load, arguments, tile)
    others = load.index.nested(axis for axis in load.index.axes if axis not in columns)
    pointer = arguments.relaid(load, placement.of_row_parts(others, columns))
    return _masked(pointer + linearize(row_major(others + columns), tile.positions), load, tile)


def _masked(address: Value, load: Load, tile: Tile) -> Value:
    sides = (x for x in (tile.rows, tile.columns) if not set(x.axes).isdisjoint(load.axes))
    mask = all_of(*(side.in_bounds for side in sides))
    if mask is None:
        return call("gl.load({0})", address)
    return call("gl.load({0}, {1}, other=0)", address, mask)


def _offset(load: Load, arguments: Arguments, tile: Tile) -> Value:
    if not (gather := load.gather):
        return linearize(load.index, {**tile.positions, **looked_up(load.lookups, arguments, tile)})
    row = clamped(loaded(gather.indices, arguments, tile), gather.rows)
    return row * gather.width + linearize(load.within_row, tile.positions)


def looked_up(lookups: Sequence[Lookup], arguments: Arguments, tile: Tile) -> Positions:
    """For each element of a tile, the position along each lookup's axis."""
    return {(x.axis,): clamped(loaded(x.at, arguments, tile), x.axis.size) for x in lookups}


def clamped(position: Value, size: int) -> Value:
    return call("clamped_index({0}, {1})", position, size - 1)
