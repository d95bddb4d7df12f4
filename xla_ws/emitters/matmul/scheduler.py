"""The tile scheduler of a dense matmul, whose tiles and steps are all known beforehand."""

from collections.abc import Callable
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Value, Var
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.matmul.tiling import Counts, Phase, Tiling
from xla_ws.emitters.parts.addressing import Positions, delinearize
from xla_ws.emitters.parts.arguments import Arguments
from xla_ws.emitters.parts.scheduler import persistent_grid, swizzled
from xla_ws.emitters.parts.tile import Side, Tile
from xla_ws.fusion.ir.indexing import Axes, extent

TILE, ROW, COLUMN = Var("tile"), Var("row"), Var("column")

type Naming = Callable[[Var], Var]
"""Gives the variable that holds a coordinate, of this tile or of the one before."""


@dataclass(frozen=True)
class Depth:
    """The terms that one step of a main loop multiplies."""

    outer: Positions
    start: Value
    end: Value | None = None
    """Where the sum ends, if it is ragged."""


class TileScheduler:
    """Says which tiles a CTA takes, where each of them lies, and what its main loops sum."""

    skips_tiles = False
    """Whether the data can leave some of the `recorded` tiles out."""

    def __init__(self, tiling: Tiling, p: MatmulParameters, sms: int, arguments: Arguments) -> None:
        self._tiling, self._p, self._arguments = tiling, p, arguments
        self._counts = Counts.of(tiling, p)
        self._outer: dict[Axes, Var] = {
            (axis,): Var(f"batch{n}") for n, axis in enumerate(tiling.outer)
        }
        self.grid = persistent_grid(self._counts.tiles, sms)
        self.deferred = self._counts.deferred_subtiles(p, sms)
        """How many subtiles wait for the next tile. Its first main loop has that many steps."""
        self.tiles: Value = self._counts.tiles
        self.preamble: Block = ()
        """What comes before the first tile."""
        self.coordinates = ROW, COLUMN, *self._outer.values()
        """The variables that `locate` sets and that `tile` reads."""

    def locate(self) -> Block:
        """Sets the coordinates of the tile with the number `TILE`."""
        counts, p = self._counts, self._p
        per_matrix = counts.m * counts.n
        batch = delinearize(TILE // per_matrix, self._tiling.outer)
        in_matrix = TILE % per_matrix if batch else TILE
        swizzling, row, column = swizzled(in_matrix, counts.m, counts.n, p.band)
        return (
            *(Let(self._outer[axes], position) for axes, position in batch.items()),
            *swizzling,
            Let(ROW, row * p.tile_m),
            Let(COLUMN, column * p.tile_n),
        )

    def tile(self, named: Naming) -> Tile:
        rows = Side(self._tiling.m, named(ROW), self._p.tile_m, Var("rows"))
        columns = Side(self._tiling.n, named(COLUMN), self._p.tile_n, Var("columns"))
        outer = {axes: named(x) for axes, x in self._outer.items()}
        return Tile(outer, rows, columns, contiguous=self._tiling.contiguous)

    def recorded(self, named: Naming) -> Tile:
        """The tile's place in arrays with an entry for each tile, such as a fallback's flags."""
        return self.tile(named)

    def steps(self, phase: Phase) -> Value:
        """There is always at least one."""
        return phase.steps(self._p)

    def depth(self, phase: Phase, step: Value) -> Depth:
        inner_steps = phase.steps(self._p) // extent(phase.outer_k)
        outer = delinearize(step // inner_steps, phase.outer_k)
        return Depth(outer, (step % inner_steps if phase.outer_k else step) * self._p.tile_k)
