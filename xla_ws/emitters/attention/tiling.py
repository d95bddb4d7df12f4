"""Which of attention's axes are tiled, and which side stays in a CTA while the other streams."""

import math
from dataclasses import dataclass

from xla_ws.emitters.ir.terms import Var
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.attention.masks import Mask
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.utils.integers import ceil_div

_NARROWEST_HEAD = 32


@dataclass(frozen=True)
class AttentionTiling:
    """`queries` and `keys` are each cut into tiles. A CTA takes one point of `outer` at a time."""

    outer: Axes
    queries: Axes
    keys: Axes
    mask: Mask | None
    keys_are_stationary: bool = False
    parts: Axes = ()
    """The outer axes along which several CTAs share out the columns of one tile of rows."""

    @property
    def m(self) -> Axes:
        """The stationary side, which gives a tile its rows."""
        return self.keys if self.keys_are_stationary else self.queries

    @property
    def n(self) -> Axes:
        """The streaming side, which gives a tile its columns."""
        return self.queries if self.keys_are_stationary else self.keys

    @property
    def map_axes(self) -> Axes:
        """The outer axes along which the block map varies."""
        return tuple(axis for axis in self.outer if self.mask and axis in self.mask.axes)

    def row_tiles(self, tile_m: int) -> int:
        """The tiles of rows in one head."""
        return ceil_div(extent(self.m), tile_m)

    def tiles(self, tile_m: int) -> int:
        return extent(self.outer) * self.row_tiles(tile_m)


def padded(axes: Axes) -> int:
    """The width of the tile that holds a head dimension. TMA fills the rest with zeros."""
    return max(2 ** math.ceil(math.log2(extent(axes))), _NARROWEST_HEAD)


def along_features(axes: Axes) -> Side:
    """The side of a tile that holds a whole head dimension."""
    return Side(axes, 0, padded(axes), Var("features"))
