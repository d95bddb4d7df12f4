"""What the passes add to a tile program. No emitter imports this."""

from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, Copy, Statement, find
from xla_ws.emitters.ir.terms import Buffer, Pointer, Rows, Tensor, Value, Var, Window

CONSUMER_INDEX = Var("CONSUMER")
"""Which of the consumers this is. It is a compile-time constant."""


@dataclass(frozen=True)
class Barrier:
    """A ring of mbarriers. Each completes a phase after `count` arrivals."""

    name: str
    slots: int
    count: int


type _Memory = Tensor | Pointer | Buffer | Barrier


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
    evicts_first: bool = False


@dataclass(frozen=True)
class GatherIn(Statement):
    """Each of the partition's threads starts its share of a copy, with `cp.async`."""

    rows: Rows
    column: Value
    window: Window


@dataclass(frozen=True)
class ArriveAfterGathers(Statement):
    """Each of the partition's threads arrives, once all that it has gathered has landed."""

    barrier: Barrier
    slot: Value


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
class Prefetch(Statement):
    """A copy for a later iteration, which a ring's own wait covers."""

    copy: Copy


@dataclass(frozen=True)
class TileIn(Statement):
    """Each of the CTA's threads starts its share of a tile's copy, with `cp.async`."""

    source: tuple[Value, ...]
    """The leading arguments of `copy_tile`, in the portable prelude."""
    window: Window


@dataclass(frozen=True)
class CommitCopies(Statement):
    """Closes a group of the copies that each thread has started. It may be empty."""


@dataclass(frozen=True)
class WaitForCopies(Statement):
    """Each thread waits until at most `pending` of its own groups are in flight."""

    pending: int


@dataclass(frozen=True)
class SyncThreads(Statement):
    """All the CTA's threads meet, and each then sees what the others have written."""


@dataclass(frozen=True)
class WarpMma(Statement):
    """`target = lhs @ rhs + addend` with `mma.sync`, which is done by the next statement."""

    target: Var
    lhs: Window | Var
    rhs: Window
    addend: Value


@dataclass(frozen=True)
class Partition:
    """The warps that share one role, and their program."""

    name: str
    body: Block
    warps: int
    registers: int | None
    """The count for each thread. None leaves the one that the kernel starts with."""
    copies: int = 1
    """How many run side by side. Each knows its number as `CONSUMER_INDEX`."""
    by_warp: bool = False
    """Each warp waits and arrives for itself, so that none waits for its neighbours."""

    @property
    def captures(self) -> list[str]:
        """The names of the memory that it uses."""
        kinds: tuple[type[_Memory], ...] = Tensor, Pointer, Buffer, Barrier
        memories = find(kinds, self.body)
        return [x.name for kind in kinds for x in memories if isinstance(x, kind)]
