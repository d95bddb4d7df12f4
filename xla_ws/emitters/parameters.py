"""The choices that shape a kernel without changing what it computes."""

import dataclasses
from dataclasses import dataclass

from xla_ws.errors import BuildError

WARPGROUP = 4
"""Warps that issue one MMA together."""
MMA_ROWS = 64
"""Rows of a warpgroup's MMA."""
MMA_MAX_COLUMNS = 256
REGISTERS_PER_LANE = 512
"""A multiprocessor's 65536 registers, over the 128 threads of a warpgroup."""


@dataclass(frozen=True)
class BlockLevelParameters:
    tile_m: int
    tile_n: int
    tile_k: int = 64
    stages: int = 4
    """Slots in the main loop's ring of shared-memory buffers."""
    consumers: int = 1
    """Partitions that compute. They split a tile by rows."""
    warps: int = WARPGROUP
    """Warps in each consumer."""
    piece: int = 64
    """Columns that the epilogue handles at a time."""
    deferred: int = 0
    """Columns whose epilogue waits in registers, to run under the next tile's MMAs."""
    band: int = 16
    """Tile order: rows of tiles that are finished together, so that L2 serves their operands."""
    persistent: bool = True
    """One block to a multiprocessor, which loops over tiles. A matmul always is."""
    alternate: bool = False
    """The consumers take turns to start their MMAs."""
    warp_specialize: bool = True
    operand_stages: int = 2
    """Slots in the rings of the expression's operands."""

    def __post_init__(self) -> None:
        for name in ("tile_m", "tile_n", "tile_k", "piece"):
            if (size := getattr(self, name)) not in (16, 32, 64, 128, 256):
                raise BuildError(f"{name} must be a power of two from 16 to 256, not {size!r}")
        if self.piece > self.tile_n:
            raise BuildError(f"a piece of {self.piece} is wider than tile_n={self.tile_n}")
        if self.stages < 2:
            raise BuildError(f"the main loop needs at least 2 stages, not {self.stages}")
        if self.warps % WARPGROUP or self.warpgroups < 1:
            raise BuildError(f"{self.consumers} consumers of {self.warps} warps are not warpgroups")
        if self.tile_m % (MMA_ROWS * self.warpgroups):
            raise BuildError(f"{self.warpgroups} warpgroups cannot share tile_m={self.tile_m}")
        if self.consumers > 1 and not self.warp_specialize:
            raise BuildError(f"{self.consumers} consumers need warp specialization")

    @property
    def warpgroups(self) -> int:
        return self.consumers * self.warps // WARPGROUP

    def unspecialized(self) -> "BlockLevelParameters":
        warps = self.consumers * self.warps
        return dataclasses.replace(self, consumers=1, warps=warps, warp_specialize=False)
