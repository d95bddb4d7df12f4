"""The order in which CTAs take attention's tiles of rows.

Under a causal mask the last queries and the first keys have the most to do, so those tiles come
first. With one tile to a CTA, a group of heads start their longest tiles together, and the short
ones fill the last wave. A persistent CTA takes tiles in pairs, a long one with a short one: of a
head's eight, the longest and the shortest, then the second and the seventh, and so on.
"""

from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.attention.tiling import AttentionTiling
from xla_ws.emitters.ir.program import Block, Let, Loop
from xla_ws.emitters.ir.terms import Value, Var, call
from xla_ws.emitters.parts.addressing import delinearize
from xla_ws.emitters.parts.scheduler import CTA, persistent_grid, swizzled
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.utils.integers import ceil_div

ROW, ROW_TILE = Var("row"), Var("row_tile")
"""A tile's first row, and its number within its head."""

_TILE, _PAIR = Var("tile"), Var("pair")


class TileScheduler:
    def __init__(self, tiling: AttentionTiling, p: AttentionParameters, sms: int) -> None:
        self._tiling, self._p, self._sms = tiling, p, sms
        self._tiles = tiling.tiles(p.tile_m)
        self._is_paired = p.persistent and tiling.mask is not None and self._tiles > sms
        self.outer: dict[Axes, Var] = {
            (axis,): Var(f"batch{n}") for n, axis in enumerate(tiling.outer)
        }

    def over_tiles(self, one_tile: Block) -> tuple[Block, int]:
        """A CTA's whole program, and the size of the grid."""
        body, tiles = (*self._locate_tile(), *one_tile), self._tiles
        if self._is_paired:
            grid = min(ceil_div(tiles, 2), self._sms)
            pair = Loop(_TILE, _PAIR, call("gl.minimum({0}, {1})", _PAIR + 2, tiles), 1, body)
            return (Loop(_PAIR, CTA * 2, tiles, 2 * grid, (pair,)),), grid
        if self._p.persistent:
            grid = persistent_grid(tiles, self._sms)
            return (Loop(_TILE, CTA, tiles, grid, body),), grid
        return body, tiles

    def _locate_tile(self) -> Block:
        tiling, p = self._tiling, self._p
        row_tiles = tiling.row_tiles(p.tile_m)
        swizzling, head, rank = self._head_and_rank(row_tiles)
        positions = delinearize(head, tiling.outer)
        return (
            *swizzling,
            *(Let(self.outer[axes], position) for axes, position in positions.items()),
            Let(ROW_TILE, rank if tiling.keys_are_stationary else row_tiles - 1 - rank),
            Let(ROW, ROW_TILE * p.tile_m),
        )

    def _head_and_rank(self, row_tiles: int) -> tuple[Block, Value, Value]:
        """A tile's head, and its rank there from the longest, after the statements they need."""
        tiling, p = self._tiling, self._p
        tile = _TILE if p.persistent else CTA
        if tiling.mask and not p.persistent and p.band > 1:
            return swizzled(tile, extent(tiling.outer), row_tiles, p.band)
        rank = tile % row_tiles
        if self._is_paired:
            rank = call("gl.where({0} % 2 == 0, {0} // 2, {1} - {0} // 2)", rank, row_tiles - 1)
        return (), tile // row_tiles, rank
