"""The choices that shape a kernel without changing what it computes."""

import dataclasses
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_ws.errors import ParameterError

WARPGROUP = 4
"""Warps that issue one MMA together."""
MMA_ROWS = 64
"""Rows of a warpgroup's MMA."""
MMA_MAX_COLUMNS = 256
MOST_BAND = 1024
REGISTERS_PER_LANE = 512
"""A multiprocessor's 65536 registers, over the 128 threads of a warpgroup."""

_SIZES = "tile_m", "tile_n", "tile_k", "piece"
_SWITCHES = "persistent", "alternate", "resident", "warp_specialize"
_RANGES = {
    **dict.fromkeys(_SIZES, (16, 256)),
    "stages": (2, 16),
    "operand_stages": (2, 16),
    "exchange_stages": (1, 2),
    "consumers": (1, 4),
    "warps": (1, 16),
    "deferred": (0, 256),
    "band": (1, MOST_BAND),
    "split_k": (1, 256),
}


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
    """Tile order: a matmul's rows of tiles, or attention's heads, that are finished together."""
    persistent: bool = True
    """One block to a multiprocessor, which loops over tiles. A matmul always is."""
    alternate: bool = False
    """The consumers take turns to start their MMAs."""
    warp_specialize: bool = True
    operand_stages: int = 2
    """Slots in the rings of the expression's operands."""
    split_k: int = 1
    """Blocks that share a tile's sum. XLA adds their parts, and applies the epilogue."""
    resident: bool = False
    """Attention's queries stay in registers, so that each step reads less shared memory."""
    exchange_stages: int = 2
    """Slots for what consumers write for each other's next step. With one, they keep in step."""

    def __post_init__(self) -> None:
        check(vars(self))

    @property
    def warpgroups(self) -> int:
        return self.consumers * self.warps // WARPGROUP

    @property
    def arrivals(self) -> int:
        """Of one consumer at a barrier. See `Partition.by_warp`."""
        return self.warps if self.warp_specialize else 1

    def unspecialized(self) -> "BlockLevelParameters":
        warps = self.consumers * self.warps
        return dataclasses.replace(self, consumers=1, warps=warps, warp_specialize=False)


def check(given: Mapping[str, Any]) -> None:
    """Raises if no kernel could have these fields, whatever the others are."""
    for name, value in given.items():
        if fault := _fault(name, value):
            raise ParameterError(name, f"{fault}, not {reprlib.repr(value)}")
    consumers, warps = given.get("consumers", 1), given.get("warps", WARPGROUP)
    warpgroups, tile_m = consumers * warps // WARPGROUP, given.get("tile_m", 256)
    if (piece := given.get("piece", 0)) > (tile_n := given.get("tile_n", 256)):
        raise ParameterError("piece", f"a piece of {piece} is wider than tile_n={tile_n}")
    if warps % WARPGROUP:
        raise ParameterError("warps", f"{consumers} consumers of {warps} warps are not warpgroups")
    if tile_m < MMA_ROWS:
        raise ParameterError("tile_m", f"an MMA has {MMA_ROWS} rows, more than tile_m={tile_m}")
    if tile_m % (MMA_ROWS * warpgroups):
        name = "consumers" if consumers > 1 else "warps"
        raise ParameterError(name, f"{warpgroups} warpgroups cannot share tile_m={tile_m}")
    if consumers > 1 and not given.get("warp_specialize", True):
        raise ParameterError("consumers", f"{consumers} consumers need warp specialization")


def _fault(name: str, value: Any) -> str | None:
    if name in _SWITCHES:
        return None if isinstance(value, bool) else f"{name} must be true or false"
    least, most = _RANGES[name]
    if type(value) is not int:
        return f"{name} must be an integer"
    if name in _SIZES and not (least <= value <= most and value.bit_count() == 1):
        return f"{name} must be a power of two from {least} to {most}"
    if name == "stages" and value < least:
        return f"the main loop needs at least {least} stages"
    return None if least <= value <= most else f"{name} must be from {least} to {most}"
