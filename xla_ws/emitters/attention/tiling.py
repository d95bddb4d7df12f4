"""Which of attention's axes are tiled, and which side stays in a CTA while the other streams."""

import math
from dataclasses import dataclass

from xla_ws.emitters.ir.terms import Var
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.attention.key_range import KeyRange
from xla_ws.fusion.attention.masks import Mask
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.targets.limits import MAX_HEAD_DIMENSION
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
    key_range: KeyRange | None = None

    def key_range_for(self, consumers: int) -> KeyRange | None:
        """The range that takes the block map's place. Only a lone consumer can act on a doubt."""
        is_of_use = self.key_range and (consumers == 1 or self.key_range.doubt is None)
        return self.key_range if is_of_use else None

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
    """The width of the first tile that holds a head dimension. TMA fills the rest with zeros."""
    return min(_padded(extent(axes)), MAX_HEAD_DIMENSION)


def along_features(axes: Axes, name: str = "features") -> Side:
    """The side of a tile that holds a whole head dimension."""
    return Side(axes, 0, padded(axes), Var(name))


def in_pieces(axes: Axes) -> list[Side]:
    """The sides of the tiles that hold a head dimension. One of 576 takes 256, 256 and 64."""
    pieces = []
    for start in range(0, extent(axes), MAX_HEAD_DIMENSION):
        size = min(_padded(extent(axes) - start), MAX_HEAD_DIMENSION)
        pieces.append(Side(axes, start, size, Var("features")))
    return pieces


def depth(axes: Axes) -> int:
    """The columns of all the tiles that hold a head dimension."""
    return sum(side.size for side in in_pieces(axes))


def _padded(size: int) -> int:
    return max(2 ** math.ceil(math.log2(size)), _NARROWEST_HEAD)
