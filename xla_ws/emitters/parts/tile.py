"""Where a tile lies in a fusion's tile space."""

from dataclasses import dataclass

from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.emitters.parts.addressing import Positions
from xla_ws.fusion.ir.indexing import Axes, Index, extent


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a tile: `size` positions along `axes`, from `start`."""

    axes: Axes
    start: Value
    size: int
    indices: Var
    """The variable that holds those positions, spread over the threads."""
    end: Value | None = None
    """Where its group ends, if the axes are ragged."""

    def is_in(self, index: Index) -> bool:
        """Whether an index varies along this side."""
        return not set(self.axes).isdisjoint(index.axes)

    @property
    def in_bounds(self) -> Value | None:
        """Which of the `indices` are short of the edge, or None if all of them always are."""
        if self.end is not None:
            return call("{0} < {1}", self.indices, self.end)
        if extent(self.axes) % self.size == 0:
            return None
        return call("{0} < {1}", self.indices, extent(self.axes))

    def in_bounds_at(self, local: Value) -> Value | None:
        """As `in_bounds`, by positions within the tile, most of which the compiler can settle."""
        remainder = extent(self.axes) % self.size
        if remainder == 0:
            return None
        last_start = extent(self.axes) - remainder
        return call("({0} < {1}) | ({2} < {3})", local, remainder, self.start, last_start)


@dataclass(frozen=True)
class Tile:
    outer: Positions
    """The position along each axis that is not cut into tiles, such as a batch or a head."""
    rows: Side
    columns: Side
    has_group: Value | None = None
    """Whether its rows belong to a group, if they are ragged."""
    contiguous: Axes = ()
    """If it is set, the side along which a whole matrix must be contiguous, or else be copied."""

    def in_group(self, value: Value) -> Value:
        """Zero if its rows have no group."""
        if self.has_group is None:
            return value
        return call("gl.where({0}, {1}, 0.0)", self.has_group, value)

    @property
    def positions(self) -> Positions:
        """Those of each of its elements."""
        return {**self.outer, **{side.axes: side.indices for side in (self.rows, self.columns)}}

    @property
    def corner(self) -> Positions:
        """Those of its first element."""
        return {**self.outer, **{side.axes: side.start for side in (self.rows, self.columns)}}
