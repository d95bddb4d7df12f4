"""The choices that shape a kernel without changing what it computes.

Each kernel family has a parameter type of its own, derived from `BlockLevelParameters`. Config
files and reports use one stored form for all of them, which has every name in `STORED`.
"""

import dataclasses
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from xla_ws.errors import ParameterError
from xla_ws.targets.mma import MMA_MAX_COLUMNS, MMA_ROWS, WARPGROUP

MAX_BAND = 1024
FEWEST_STAGES = 2
"""Only the portable lowering can do with one, where each step waits for its own copies."""
TOO_FEW_STAGES = f"the main loop needs at least {FEWEST_STAGES} stages"

type StoredParameters = Mapping[str, Any]
"""Some or all of the parameters in `STORED`, by name."""


@dataclass(frozen=True)
class _Switch:
    default: bool

    def fault(self, name: str, value: object) -> str | None:
        return None if isinstance(value, bool) else f"{name} must be true or false"


@dataclass(frozen=True)
class _Integer:
    default: int
    least: int
    most: int
    is_power_of_two: bool = False

    def fault(self, name: str, value: object) -> str | None:
        if type(value) is not int:
            return f"{name} must be an integer"
        is_in_range = self.least <= value <= self.most
        if self.is_power_of_two and not (is_in_range and value.bit_count() == 1):
            return f"{name} must be a power of two from {self.least} to {self.most}"
        return None if is_in_range else f"{name} must be from {self.least} to {self.most}"


STORED: dict[str, _Integer | _Switch] = {
    "tile_m": _Integer(256, 16, 256, is_power_of_two=True),
    "tile_n": _Integer(MMA_MAX_COLUMNS, 16, MMA_MAX_COLUMNS, is_power_of_two=True),
    "tile_k": _Integer(64, 16, 256, is_power_of_two=True),
    "stages": _Integer(4, 1, 16),
    "consumers": _Integer(1, 1, 4),
    "warps": _Integer(WARPGROUP, 1, 16),
    "piece": _Integer(64, 16, 256, is_power_of_two=True),
    "deferred": _Integer(0, 0, 256),
    "band": _Integer(16, 1, MAX_BAND),
    "persistent": _Switch(True),
    "alternate": _Switch(False),
    "warp_specialize": _Switch(True),
    "operand_stages": _Integer(2, 2, 16),
    "split_k": _Integer(1, 1, 256),
    "resident": _Switch(False),
    "exchange_stages": _Integer(2, 1, 2),
}
"""In the order of files and reports. A family that lacks a parameter stores its default."""


@dataclass(frozen=True)
class BlockLevelParameters:
    """The parameters that every family has: those that the passes and the shared parts read."""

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
    """The epilogue subtile: the columns that the epilogue handles at a time."""
    band: int = 16
    """The swizzle group: how many rows of tiles, or heads, are finished together."""
    alternate: bool = False
    """Ping-pong: the consumers take turns to start their MMAs."""
    warp_specialize: bool = True
    """The copies have a partition of their own."""
    operand_stages: int = 2
    """Slots in the ring of each matrix that the expression reads."""
    split_k: int = 1
    """CTAs that share a tile's sum. XLA adds their parts, and applies the epilogue."""
    exchange_stages: int = 2
    """Slots for what consumers write for each other's next step. With one, they run in lockstep."""

    UNSUPPORTED: ClassVar[Mapping[str, str]] = {}
    """Stored parameters that must keep their defaults, each with what a user is told otherwise."""

    def __post_init__(self) -> None:
        check(vars(self))

    @classmethod
    def from_dict(cls, stored: StoredParameters) -> Self:
        """Raises `ParameterError` if it sets a parameter that this family does not have."""
        check(stored)
        own = {field.name for field in dataclasses.fields(cls)}
        changed = [name for name, value in stored.items() if value != STORED[name].default]
        for name in (*cls.UNSUPPORTED, *(name for name in STORED if name not in own)):
            if name in changed:
                reason = cls.UNSUPPORTED.get(name, f"this kind of kernel has no {name}")
                raise ParameterError(name, reason)
        return cls(**{name: value for name, value in stored.items() if name in own})

    def to_dict(self) -> dict[str, Any]:
        return with_defaults(vars(self))

    @property
    def warpgroups(self) -> int:
        return self.consumers * self.warps // WARPGROUP

    @property
    def arrivals(self) -> int:
        """How often one consumer arrives at a barrier. See `Partition.by_warp`."""
        return self.warps if self.warp_specialize else 1

    def unspecialized(self) -> Self:
        """The same tile and the same warps, in one partition that also issues the copies."""
        warps = self.consumers * self.warps
        return dataclasses.replace(self, consumers=1, warps=warps, warp_specialize=False)

    def with_fewer_registers(self) -> Self | None:
        """What to compile instead if the kernel spills or ptxas mishandles it, if anything."""
        return None


def with_defaults(given: StoredParameters) -> dict[str, Any]:
    """All the stored parameters, in order."""
    return {name: given.get(name, knob.default) for name, knob in STORED.items()}


def check(given: StoredParameters) -> None:
    """Raises `ParameterError` if no kernel could have these values, whatever the others are."""
    for name, value in given.items():
        if fault := STORED[name].fault(name, value):
            raise ParameterError(name, f"{fault}, not {reprlib.repr(value)}")
    # The default tile is the largest, and the default consumer the smallest, so they fit with any.
    whole = with_defaults(given)
    tile_m, tile_n = whole["tile_m"], whole["tile_n"]
    consumers, warps = whole["consumers"], whole["warps"]
    if (piece := given.get("piece", 0)) > tile_n:
        raise ParameterError("piece", f"a piece of {piece} is wider than tile_n={tile_n}")
    if warps % WARPGROUP:
        raise ParameterError("warps", f"{consumers} consumers of {warps} warps are not warpgroups")
    if tile_m < MMA_ROWS:
        raise ParameterError("tile_m", f"an MMA has {MMA_ROWS} rows, more than tile_m={tile_m}")
    warpgroups = consumers * warps // WARPGROUP
    if tile_m % (MMA_ROWS * warpgroups):
        name = "consumers" if consumers > 1 else "warps"
        raise ParameterError(name, f"{warpgroups} warpgroups cannot share tile_m={tile_m}")
    if whole["stages"] < FEWEST_STAGES and whole["warp_specialize"]:
        raise ParameterError("stages", f"with warp_specialize, {TOO_FEW_STAGES}")
    if consumers > 1 and not whole["warp_specialize"]:
        raise ParameterError("consumers", f"{consumers} consumers need warp specialization")
