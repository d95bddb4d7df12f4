"""The parameters of a row-wise kernel. They follow from its shape, and no config stores them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from xla_ws.emitters.parameters import BlockLevelParameters


@dataclass(frozen=True, kw_only=True)
class RowwiseParameters(BlockLevelParameters):
    """A CTA takes `tile_m` whole rows at a time, each as one or more subtiles of `tile_n`."""

    warp_specialize: bool = False
    row_threads: int
    """The threads that share a row."""
    vector: int
    """The adjacent columns that one of them holds."""
    ctas_per_sm: int
    """How many CTAs the registers must have room for. Each hides the others' waits for memory."""

    def __post_init__(self) -> None:
        """The limits of an MMA's tile do not apply."""

    def to_dict(self) -> dict[str, Any]:
        names = "tile_m", "tile_n", "warps", "row_threads", "vector", "ctas_per_sm"
        return {name: getattr(self, name) for name in names}

    def with_fewer_registers(self) -> Self | None:
        """It is the other way round here: with fewer CTAs, each thread has more."""
        if self.ctas_per_sm == 1:
            return None
        return dataclasses.replace(self, ctas_per_sm=self.ctas_per_sm * 3 // 4)
