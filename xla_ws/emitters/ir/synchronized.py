"""What the passes add to a tile program. No emitter imports this."""

from dataclasses import dataclass
from typing import Any

from xla_ws.emitters.ir.program import Block, Statement, find
from xla_ws.emitters.ir.terms import Buffer, Pointer, Tensor, Value, Window


@dataclass(frozen=True)
class Barrier:
    """A ring of mbarriers. Each completes a phase after `count` arrivals."""

    name: str
    slots: int
    count: int


@dataclass(frozen=True)
class Wait(Statement):
    """Blocks until the phase of this parity has completed. At the start, parity 1 has."""

    barrier: Barrier
    slot: Value
    parity: Value


@dataclass(frozen=True)
class Arrive(Statement):
    barrier: Barrier
    slot: Value
    when: Value | None = None


@dataclass(frozen=True)
class Expect(Statement):
    """An arrival that also holds the phase open until `bytes` have landed."""

    barrier: Barrier
    slot: Value
    bytes: int


@dataclass(frozen=True)
class CopyIn(Statement):
    """A TMA load that reports to a barrier."""

    tensor: Tensor
    at: tuple[Value, ...]
    window: Window
    barrier: Barrier


@dataclass(frozen=True)
class CopyOut(Statement):
    """A TMA store."""

    tensor: Tensor
    at: tuple[Value, ...]
    window: Window
    adds: bool = False


@dataclass(frozen=True)
class CopyOutWait(Statement):
    """Waits until at most `pending` TMA stores still read shared memory."""

    pending: int


@dataclass(frozen=True)
class Fence(Statement):
    """Orders this partition's loads and stores of shared memory with TMA's and the MMAs'."""


@dataclass(frozen=True)
class Partition:
    name: str
    body: Block
    warps: int
    registers: int | None
    """For each thread. None leaves the count that the kernel starts with."""
    copies: int = 1
    """How many run side by side. Each knows its number as `PART`."""
    by_warp: bool = False
    """Each warp waits and arrives for itself, so that none waits for its neighbours."""

    @property
    def captures(self) -> list[str]:
        """The names of the memory that it uses."""
        kinds: tuple[Any, ...] = Tensor, Pointer, Buffer, Barrier
        return [memory.name for kind in kinds for memory in find(kind, self.body)]
