"""One CTA on one SM: its partitions, its asynchronous units, and their scheduler."""

import collections
import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xla_ws.simulator import tensor_cores
from xla_ws.simulator.faults import Deadlock, SimulationError
from xla_ws.simulator.global_memory import Descriptor, Pointer
from xla_ws.simulator.registers import Tensor, values
from xla_ws.simulator.shared_memory import Access, Clock, Mbarrier, View
from xla_ws.targets.mma import WARP

type Coroutine = Generator[Any, None, None]


@dataclass(frozen=True)
class Waiting:
    """What a partition yields to sleep until a barrier's phase has completed."""

    barrier: Mbarrier
    parity: int


@dataclass(frozen=True)
class _InFlight:
    """An MMA or a TMA store. It reads shared memory until a wait completes it."""

    reads: Sequence[Access]
    complete: Callable[[], None]


@dataclass(eq=False)
class _Partition:
    name: str
    code: Coroutine
    warps: int
    clock: Clock = field(default_factory=Clock)
    waiting: Waiting | None = None
    mmas: collections.deque[_InFlight] = field(default_factory=collections.deque)
    stores: collections.deque[_InFlight] = field(default_factory=collections.deque)
    unfenced: list[Access] = field(default_factory=list)
    """Its threads' loads and stores since its last fence."""
    gathers: list[tuple[Access, Callable[[], None]]] = field(default_factory=list)
    """Its threads' copies that no arrival waits for yet, each with what lands it."""

    def __post_init__(self) -> None:
        self.clock[self] = 1

    @property
    def can_run(self) -> bool:
        return self.waiting is None or self.waiting.barrier.has_completed(self.waiting.parity)


class Machine:
    """Loads land at random later times. MMAs and stores complete only when they are waited for."""

    def __init__(self, seed: int, warps: int, grid: int) -> None:
        """`warps` are those of a consumer."""
        self.cta, self.grid, self._warps = 0, grid, warps
        self._random = random.Random(seed)
        self._partitions: list[_Partition] = []
        self._loads: list[Callable[[], None]] = []
        self._current: _Partition

    def run(self, cta: int, kernel: Coroutine) -> None:
        self.cta = cta
        self._partitions = [_Partition("kernel", kernel, self._warps)]
        while self._partitions:
            self._advance()
        if self._loads:
            raise SimulationError(f"CTA {cta} ends with a load in flight")

    def _advance(self) -> None:
        """At random, steps one of the partitions that can run, or lets one load land."""
        ready = [partition for partition in self._partitions if partition.can_run]
        if not ready and not self._loads:
            stuck = (f"{p.name} on {p.waiting.barrier}" for p in self._partitions if p.waiting)
            raise Deadlock(f"CTA {self.cta} waits for ever: {'; '.join(stuck)}")
        choice = self._random.randrange(len(ready) + 1 if self._loads else len(ready))
        if choice < len(ready):
            self._step(ready[choice])
        else:
            land = self._loads.pop(self._random.randrange(len(self._loads)))
            land()

    def _step(self, partition: _Partition) -> None:
        """Runs a partition up to its next effect."""
        self._current = partition
        if partition.waiting:
            partition.clock.join(partition.waiting.barrier.released)
        try:
            request = next(partition.code)
            partition.waiting = request if isinstance(request, Waiting) else None
        except StopIteration:
            if partition.mmas or partition.stores or partition.gathers:
                raise SimulationError(f"{partition.name} ends with work in flight") from None
            self._partitions.remove(partition)
        except SimulationError as fault:
            raise type(fault)(f"CTA {self.cta}, {partition.name}: {fault}") from None

    def warp_specialize(
        self,
        partitions: Sequence[tuple[Callable[..., Coroutine], Any]],
        worker_num_warps: Sequence[int],
        **_: Any,
    ) -> None:
        warps = self._warps, *worker_num_warps
        for number, (function, arguments) in enumerate(partitions):
            name, clock = f"partition {number} ({function.__name__})", Clock(self._current.clock)
            self._partitions.append(_Partition(name, function(*arguments), warps[number], clock))

    def arrive(self, barrier: Mbarrier, expected_bytes: int = 0, pred: Any = True) -> None:
        if pred:
            barrier.arrive(self._current.clock, expected_bytes)
            self._current.clock[self._current] += 1

    def inline_asm(
        self, text: Any, constraints: object, args: Sequence[Any], result: object = None
    ) -> Waiting | Tensor | None:
        """A vote, a wait or an arrival by each warp. Here a partition's warps run as one."""
        if callable(text):
            return Tensor(values(*args).any())
        if "mbarrier.try_wait" in text:
            return Waiting(*args)
        if "pmevent" in text:  # It only orders the compiler's instructions.
            return None
        barrier, pred = args
        for _ in range(self._current.warps):
            self.arrive(barrier, pred=pred)
        return None

    def barrier(self) -> None:
        """A partition's warps run as one."""

    def fence(self) -> None:
        while self._current.unfenced:
            access = self._current.unfenced.pop()
            access.fenced, access.finished = True, self._current.clock[self._current]

    def read(self, view: View) -> Tensor:
        self._finish([self._begin(view, is_write=False, is_async=False)])
        return Tensor(view.array.copy())

    def write(self, view: View, value: Tensor) -> None:
        if (value.shape, value.dtype.numpy) != (view.array.shape, view.array.dtype):
            given = f"{value.dtype.numpy}{value.shape}"
            raise SimulationError(f"a {given} does not fit {view.slot.name}")
        self._finish([self._begin(view, is_write=True, is_async=False)])
        view.array[...] = values(value)

    def load(self, tensor: Descriptor, at: Sequence[Any], barrier: Mbarrier, view: View) -> None:
        access = Access(view.box, is_write=True, is_async=True, owner=barrier)
        view.slot.begin(access, self._current.clock)

        def land() -> None:
            tensor.read(at, view.array)
            access.finished = barrier.phase + 1
            barrier.land(view.array.nbytes)

        self._loads.append(land)

    def gather(self, view: View, pointer: Pointer, mask: Tensor, cache_modifier: str) -> None:
        """A copy by `cp.async`, which reports to no barrier by itself."""
        access = Access(view.box, is_write=True, is_async=True, owner=None)
        view.slot.begin(access, self._current.clock)
        loaded = values(pointer.load(mask))
        self._current.gathers.append((access, lambda: np.copyto(view.array, loaded, "no")))

    def arrive_after_gathers(self, barrier: Mbarrier, increment_count: bool) -> None:
        partition, clock = self._current, Clock(self._current.clock)
        gathers, partition.gathers = partition.gathers, []

        def land() -> None:
            for access, write in gathers:
                write()
                access.owner, access.finished = barrier, barrier.phase + 1
            for _ in range(0 if increment_count else partition.warps * WARP):
                barrier.arrive(clock)

        self._loads.append(land)

    def store(self, tensor: Descriptor, at: Sequence[Any], view: View, adds: bool = False) -> None:
        reads = [self._begin(view, is_write=False, is_async=True)]
        self._current.stores.append(_InFlight(reads, lambda: tensor.write(at, view.array, adds)))

    def store_wait(self, pending: int) -> None:
        self._retire(self._current.stores, pending)

    def mma(
        self, a: View | Tensor, b: View, addend: Tensor, *, is_async: bool, use_acc: Any = True
    ) -> Tensor:
        views = [x for x in (a, b) if isinstance(x, View)]
        reads = [self._begin(view, is_write=False, is_async=True) for view in views]
        result = Tensor(None)

        def complete() -> None:
            lhs, rhs = (x.array if isinstance(x, View) else values(x) for x in (a, b))
            if (shape := (lhs.shape[0], rhs.shape[1])) != addend.shape:
                raise SimulationError(f"an MMA of shape {shape} adds to {addend.shape}")
            result.array = tensor_cores.multiplied(lhs, rhs, values(addend), use_acc)

        self._current.mmas.append(_InFlight(reads, complete))
        return result if is_async else self.mma_wait(0, [result])

    def mma_wait(self, pending: int, deps: Sequence[Tensor]) -> Any:
        self._retire(self._current.mmas, pending)
        return deps[0] if len(deps) == 1 else tuple(deps)

    def _retire(self, queue: collections.deque[_InFlight], pending: int) -> None:
        while len(queue) > pending:
            oldest = queue.popleft()
            oldest.complete()
            self._finish(oldest.reads)

    def _begin(self, view: View, is_write: bool, is_async: bool) -> Access:
        access = Access(view.box, is_write, is_async, self._current)
        if not is_async:
            self._current.unfenced.append(access)
        view.slot.begin(access, self._current.clock)
        return access

    def _finish(self, accesses: Sequence[Access]) -> None:
        for access in accesses:
            access.finished = self._current.clock[self._current]
