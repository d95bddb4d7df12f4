"""Statements that compute a tile of an MMA's operand from the arrays that its prologue reads.

The largest of those may come by TMA, and threads load the others. An array with one value for
several adjacent columns, as a byte of two nibbles or a group's scale has, is read as a thinner tile
and repeated in registers.
"""

import dataclasses
import math
from collections.abc import Mapping

from xla_ws.dtypes import F32, HALVES, DType
from xla_ws.emitters.ir.program import Block, Copy, Let
from xla_ws.emitters.ir.terms import (
    Arange,
    Buffer,
    Fragment,
    Read,
    Value,
    Var,
    Window,
    Zeros,
    call,
)
from xla_ws.emitters.parts import placement, pointwise, thread_access
from xla_ws.emitters.parts.addressing import Positions, linearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.emitters.parts.placement import Placement
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, extent, row_major, runs
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise


def constant_along(load: Load, axes: Axes) -> Axes:
    """The innermost of `axes`, as far as the load does not vary along them."""
    varying = max((n for n, axis in enumerate(axes) if axis in load.axes), default=-1)
    return axes[varying + 1 :]


def innermost_run(source: Load, axes: Axes) -> Axes:
    """The innermost of `axes` that the source varies along, as far as they are one dimension."""
    varying = axes[: len(axes) - len(constant_along(source, axes))]
    return runs(varying, [source.index])[-1] if varying else ()


def placement_of(source: Load, rows: Axes, columns: Axes) -> Placement | None:
    """How TMA can move tiles of it, within the innermost run of each side."""
    sides = (innermost_run(source, side) for side in (rows, columns))
    return placement.in_place(source.index, source.dtype, *sides)


def repeats(load: Load, columns: Side) -> int:
    """How many adjacent columns of a tile share each of a load's values."""
    return math.gcd(extent(constant_along(load, columns.axes)), columns.size)


class SourceTile:
    """A tile of the large array behind an operand, which TMA brings to shared memory."""

    def __init__(
        self, name: str, source: Load, arguments: Arguments, tile: Tile, pieces: int = 1
    ) -> None:
        """The rows are copied in `pieces`, each of which may lie somewhere else, as pages do."""
        placed = placement_of(source, tile.rows.axes, tile.columns.axes)
        assert placed
        self._repeats = repeats(source, tile.columns)
        shape = tile.rows.size, tile.columns.size // self._repeats
        stored = (shape[1], shape[0]) if placed.transposed else shape
        tensor = arguments.tensor(
            source, source.dtype, placed, f"{shape[0] // pieces} by {shape[1]}"
        )
        buffer = Buffer(name, tensor.dtype, stored, feeds_mmas=True).whole
        self.window: Window = buffer.T if placed.transposed else buffer

        copies = []
        for n in range(pieces):
            corner = {**tile.corner, tile.rows.axes: _start_of_piece(tile.rows, n, pieces)}
            at = _coordinates(placed, {**corner, **_looked_up(source, arguments, corner)})
            part = self.window.part(0, n, pieces)
            copies.append(Copy(tensor, at, part.T if placed.transposed else part))
        self.copies = tuple(copies)

    def read(self, fragment: Fragment) -> Value:
        return Read(self.window, fragment.thinned(self._repeats))


def _start_of_piece(rows: Side, number: int, pieces: int) -> Value:
    """A piece past the edge has no entry in a table, so it repeats the last one."""
    size = rows.size // pieces
    start = rows.start + number * size
    if number == 0 or rows.in_bounds is None:
        return start
    return call("gl.minimum({0}, {1})", start, extent(rows.axes) - size)


def _looked_up(source: Load, arguments: Arguments, corner: Positions) -> Positions:
    def position(at: Load) -> Value:
        return call("gl.load({0})", arguments.pointer(at) + linearize(at.index, corner))

    return {(x.axis,): thread_access.clamped(position(x.at), x.axis.size) for x in source.lookups}


def _coordinates(placed: Placement, positions: Positions) -> tuple[Value, ...]:
    return tuple(linearize(row_major(d.axes), positions) + d.start for d in placed.dimensions)


def fetched(load: Load, name: Var, arguments: Arguments, tile: Tile, fragment: Fragment) -> Block:
    """Has the threads load their values into `name`, one for all the columns that share it."""
    is_vector = set(tile.columns.axes).isdisjoint(load.axes)
    step = 1 if is_vector else repeats(load, tile.columns)
    thin = fragment.thinned(step)
    rows = dataclasses.replace(tile.rows, indices=Var(f"{name.name}_rows"))
    columns = dataclasses.replace(tile.columns, indices=Var(f"{name.name}_columns"))
    return (
        Let(rows.indices, rows.start + Arange(thin, 0)),
        Let(columns.indices, columns.start + Arange(thin, 1) * step),
        Let(name, thread_access.loaded(load, arguments, Tile(tile.outer, rows, columns))),
    )


class PrologueEvaluator(Evaluator):
    """Evaluates a prologue on a whole tile, from the values that its loads have there."""

    def __init__(
        self,
        operand: Load,
        loaded: Mapping[Load, Value],
        arguments: Arguments,
        tile: Tile,
        prefix: str,
        vector: int = 0,
    ) -> None:
        """`loaded` are as `fetched` or `SourceTile.read` gives them. It makes any other load."""
        rows = dataclasses.replace(tile.rows, indices=Var(f"{prefix}rows"))
        columns = dataclasses.replace(tile.columns, indices=Var(f"{prefix}columns"))
        expression, tile = Expression.of_prologue(operand), Tile(tile.outer, rows, columns)
        super().__init__(expression, arguments, tile, columns.size, prefix, vector, by_tma=False)
        self._loaded = loaded

    def _computed(self, i: Id) -> Value:
        load = self.expression[i]
        if (wide := self._before_rounding(i)) is not None:
            return pointwise.rounded(self.value(wide), load.dtype)
        if not isinstance(load, Load) or load not in self._loaded:
            return super()._computed(i)
        value, columns = self._loaded[load], self.tile.columns
        times = repeats(load, columns)
        if times > 1 and not set(columns.axes).isdisjoint(load.axes):
            value = call(
                "repeated({0}, {1}, {2}, {3})", value, self.fragment.rows, times, self.fragment
            )
        return pointwise.widened(value, load.dtype)

    def _before_rounding(self, i: Id) -> Id | None:
        """The float that an instruction converts to 16 bits. A plain conversion is slow."""
        x = self.expression[i]
        if not isinstance(x, Pointwise) or x.op != "convert" or x.dtype not in HALVES:
            return None
        return x.args[0] if self.expression[x.args[0]].dtype in (*HALVES, F32) else None

    def result_for(self, dtype: DType) -> Id:
        """The instruction that gives the operand, once it is narrowed to `dtype`."""
        (result,) = self.expression.results
        wide = self._before_rounding(result)
        return wide if wide is not None and self.expression[result].dtype == dtype else result

    def whole(self, i: Id, in_bounds: Value | None, fill: str = "0.0") -> Value:
        """A float in the tile's whole shape, with `fill` where it is not `in_bounds`."""
        value = self.value(i)
        sides = self.tile.rows, self.tile.columns
        if any(self.expression.axes[i].isdisjoint(side.axes) for side in sides):
            value = value + Zeros(self.fragment)
        if in_bounds is None:
            return value
        return call(f"gl.where({{0}}, {{1}}, {fill})", in_bounds, value)

    @property
    def statements(self) -> Block:
        return (*self.preamble, *self.per_subtile)
