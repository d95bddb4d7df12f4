"""Stand-ins for shared memory and mbarriers, with a check of every access against the others.

The check uses vector clocks, so it does not depend on the schedule: an access is safe only if the
barriers that its partition has waited on *prove* that the conflicting ones have finished.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xla_ws.simulator.faults import EarlyRead, Overwrite, SimulationError
from xla_ws.simulator.registers import Type

type Box = tuple[range, range]


class Clock(dict[Hashable, int]):
    """For each partition and barrier, how much of its history is known to be over."""

    def join(self, other: "Clock") -> None:
        for owner, time in other.items():
            if time > self.get(owner, 0):
                self[owner] = time


@dataclass(eq=False)
class Access:
    box: Box
    is_write: bool
    is_async: bool
    """Whether TMA or an MMA makes it. A fence must part it from the threads' own accesses."""
    owner: Hashable
    """The partition that makes it, or the barrier to which a TMA load reports."""
    finished: int | None = None
    """The owner's time at its end."""
    fenced: bool = False

    def precedes(self, clock: Clock) -> bool:
        return self.finished is not None and clock.get(self.owner, 0) >= self.finished


def _area(box: Box) -> int:
    return len(box[0]) * len(box[1])


def _overlap(a: Box, b: Box) -> int:
    """How many elements two boxes share."""
    return _area(a) if a == b else _shared(a[0], b[0]) * _shared(a[1], b[1])


def _shared(a: range, b: range) -> int:
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0)


@dataclass(eq=False)
class Slot:
    name: str
    data: np.ndarray
    accesses: list[Access] = field(default_factory=list)
    """Those that no later write has covered."""

    def begin(self, access: Access, clock: Clock) -> None:
        """Records an access by a partition that knows `clock`. It raises if that is a race."""
        conflicts = [
            other
            for other in self.accesses
            if (access.is_write or other.is_write) and _overlap(other.box, access.box)
        ]
        for other in conflicts:
            self._check_order(other, access, clock)
        if access.is_write:
            covered = [x for x in conflicts if _overlap(x.box, access.box) == _area(x.box)]
            self.accesses = [other for other in self.accesses if other not in covered]
        elif sum(_overlap(x.box, access.box) for x in conflicts) < _area(access.box):
            raise EarlyRead(f"{self.name} is read before anything has been written there")
        self.accesses.append(access)

    def _check_order(self, earlier: Access, later: Access, clock: Clock) -> None:
        fault, what = (Overwrite, "written") if later.is_write else (EarlyRead, "read")
        doing = "write" if earlier.is_write else "read"
        if not earlier.precedes(clock):
            raise fault(f"{self.name} is {what} with no wait for an earlier {doing} to end")
        if later.is_async and not (earlier.is_async or earlier.fenced):
            raise fault(f"{self.name} is {what} asynchronously with no fence after a {doing}")


@dataclass(frozen=True)
class View:
    """A rectangle of a slot, with the methods of Gluon's shared memory descriptors."""

    slot: Slot
    box: Box
    array: np.ndarray
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> Type:
        return Type(self.array.dtype)

    def slice(self, start: int, length: int, dim: int) -> "View":
        if start + length > self.array.shape[dim]:
            raise SimulationError(f"no such slice of {self.slot.name}")
        (rows, columns), part = self.box, slice(start, start + length)
        cuts_stored_rows = (dim == 0) != self.transposed
        box = (rows[part], columns) if cuts_stored_rows else (rows, columns[part])
        array = self.array[part] if dim == 0 else self.array[:, part]
        return dataclasses.replace(self, box=box, array=array)

    def permute(self, order: Sequence[int]) -> "View":
        return dataclasses.replace(self, array=self.array.transpose(order), transposed=True)

    def reinterpret(self, dtype: Type, shape: Sequence[int], layout: Any) -> "View":
        elements = self.slot.data.reshape(-1).view(dtype.numpy)
        return dataclasses.replace(self, array=elements[: np.prod(shape)].reshape(shape))


class Mbarrier:
    def __init__(self, name: str) -> None:
        self.name = name
        self.phase = 0
        """How many phases have completed."""
        self.released = Clock()
        """What a partition learns by seeing the last of them complete."""
        self._count: int | None = None
        self._arrivals = self._bytes = 0
        self._gathered = Clock()

    def init(self, count: int) -> None:
        self._count = count

    def has_completed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def arrive(self, clock: Clock, expected_bytes: int = 0) -> None:
        if self._count is None or self._arrivals == self._count:
            raise SimulationError(f"{self.name} gets more arrivals than it was initialized for")
        self._arrivals += 1
        self._gathered.join(clock)
        self.land(-expected_bytes)

    def land(self, size: int) -> None:
        """Counts bytes that have come. A phase ends when all arrivals and all bytes are in."""
        self._bytes += size
        if self._arrivals == self._count and self._bytes == 0:
            self.phase += 1
            self._arrivals = 0
            self.released = Clock({**self._gathered, self: self.phase})

    def __str__(self) -> str:
        arrived = f"{self._arrivals} of {self._count} arrivals"
        return f"{self.name} (phase {self.phase}, {arrived}, {-self._bytes} bytes to come)"


class Ring[T]:
    """An allocation of several slots or barriers."""

    def __init__(self, name: str, items: Sequence[T]) -> None:
        self._name, self._items = name, items

    def index(self, i: Any) -> T:
        if not 0 <= int(i) < len(self._items):
            raise SimulationError(f"{self._name} has no slot {int(i)}")
        return self._items[int(i)]
