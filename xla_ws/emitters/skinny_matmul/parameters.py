"""The parameters of a skinny matmul. The weights are the MMA's left operand, so the sides swap."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.emitters.parameters import BlockLevelParameters

_NARROWEST_MMA = 8


@dataclass(frozen=True)
class SkinnyParameters(BlockLevelParameters):
    """`tile_m` counts a panel's words of weights, and `tile_n` the rows of activations."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "consumers": "this kernel has one consumer, to which `warps` can give more warps",
        "alternate": "this kernel has one consumer",
    }

    def rows_for(self, rows: int) -> int:
        """The rows of activations in a tile, if there are so many in all."""
        return _NARROWEST_MMA if rows <= _NARROWEST_MMA else self.tile_n
