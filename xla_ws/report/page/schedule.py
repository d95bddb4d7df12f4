"""Steps through the first block's partitions, to see when each slot of shared memory is in use.

Only scalars are computed, and long loops lose their middle. Slots and order are the kernel's own.
Durations, in cycles, are rough.
"""

import collections
import math
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

from xla_ws.emitters.ir import program, synchronized
from xla_ws.emitters.ir.program import Block, Loop, Statement, find
from xla_ws.emitters.ir.synchronized import Barrier, Partition
from xla_ws.emitters.ir.terms import Buffer, Call, Read, Value, Var, Window
from xla_ws.emitters.passes.partition import PART
from xla_ws.report.page.anatomy import Anatomy

_LATENCY, _BYTES_PER_CYCLE = 500, 64
_PRODUCTS_PER_CYCLE = 2048
_ARITHMETIC = 24
_UNKNOWN_TRIPS = 3
"""Of a loop whose bounds are read from memory."""
_GLUON = types.SimpleNamespace(
    program_id=lambda axis: 0, minimum=min, where=lambda test, a, b: a if test else b
)

type Slot = tuple[Buffer, int]


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    kind: str
    """`write`, `read`, `held`, `wait` or `compute`."""
    memory: Buffer | Barrier | None = None
    site: tuple[str, int] | None = None
    """A partition and a line."""


@dataclass
class Schedule:
    partitions: dict[str, list[Span]] = field(default_factory=dict)
    tensor_cores: dict[str, list[Span]] = field(default_factory=dict)
    slots: dict[Slot, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))
    is_complete: bool = True

    @property
    def end(self) -> float:
        lanes = *self.partitions.values(), *self.slots.values()
        return max((span.end for lane in lanes for span in lane), default=1)


def trace(anatomy: Anatomy) -> Schedule:
    machine = _Machine(anatomy)
    threads = [_Thread(machine, p, part) for p in anatomy.partitions for part in range(p.copies)]
    running = {thread: thread.run(thread.partition.body) for thread in threads}
    while ready := [thread for thread in running if not thread.is_blocked]:
        thread = min(ready, key=lambda thread: thread.time)
        if next(running[thread], None) is None:
            del running[thread]
    machine.schedule.is_complete = not running
    return machine.schedule


@dataclass
class _Phases:
    """One mbarrier."""

    ended: int = 0
    ended_at: float = 0
    arrivals: int = 0
    missing_bytes: int = 0
    latest: float = 0


class _Machine:
    """What the partitions share."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.schedule = anatomy, Schedule()
        self.phases: dict[tuple[Barrier, int], _Phases] = collections.defaultdict(_Phases)
        self.trips = _trips(anatomy)
        self._free_at: dict[str, float] = collections.defaultdict(float)
        self._taken_at: dict[Slot, float] = {}
        self._empties = {channel.empty for channel in anatomy.channels}

    def queue(self, unit: str, time: float, duration: float) -> tuple[float, float]:
        start = max(time, self._free_at[unit])
        self._free_at[unit] = start + duration
        return start, start + duration

    def use(self, slot: Slot, span: Span) -> None:
        self._taken_at.setdefault(slot, span.start)
        self.schedule.slots[slot].append(span)

    def release(self, slot: Slot, time: float) -> None:
        if (start := self._taken_at.pop(slot, None)) is not None:
            self.schedule.slots[slot].append(Span(start, time, "held", slot[0]))

    def arrive(self, barrier: Barrier, slot: int, time: float, count: int, owed: int = 0) -> None:
        state = self.phases[barrier, slot]
        state.arrivals += count
        state.missing_bytes += owed
        state.latest = max(state.latest, time)
        if state.arrivals == barrier.count and not state.missing_bytes:
            self.phases[barrier, slot] = _Phases(state.ended + 1, state.latest)
            for buffer in self.anatomy.guarded(barrier) if barrier in self._empties else ():
                self.release((buffer, slot), state.latest)


class _Thread:
    """One copy of a partition."""

    def __init__(self, machine: _Machine, partition: Partition, part: int) -> None:
        self.partition, self.time = partition, 0.0
        self._machine = machine
        self._lines = {id(x): n for n, x in machine.anatomy.statements(partition)}
        self._scalars: dict[Var, int | None] = {PART: part}
        self._awaited: tuple[tuple[Barrier, int], int] | None = None
        self._mmas: list[float] = []
        self._stores: list[float] = []
        name = f"{partition.name} {part}" if partition.copies > 1 else partition.name
        self._lane = machine.schedule.partitions[name] = []
        self._mma_lane = machine.schedule.tensor_cores[name] = []

    @property
    def is_blocked(self) -> bool:
        if self._awaited is None:
            return False
        barrier, parity = self._awaited
        return self._machine.phases[barrier].ended % 2 == parity

    def run(self, block: Block) -> Iterator[Statement]:
        """Pauses before each statement, so that the thread that is furthest behind goes next."""
        for s in block:
            if isinstance(s, synchronized.Wait):
                self._awaited = (s.barrier, self._number(s.slot)), self._number(s.parity)
            yield s
            if isinstance(s, Loop):
                for value in self._iterations(s):
                    self._scalars[s.variable] = value
                    yield from self.run(s.body)
            elif isinstance(s, program.If):
                yield from self.run(s.body if self._scalar(s.condition) != 0 else ())
            else:
                self._execute(s)

    def _execute(self, s: Statement) -> None:
        machine, site = self._machine, (self.partition.name, self._lines[id(s)])
        match s:
            case program.Let():
                self._scalars[s.target] = value = self._scalar(s.value)
                if value is None and self.partition.name != "producer":
                    self._compute(s, site)
            case program.Put():
                self._compute(s, site)
            case program.Write():
                self._compute(s, site)
                self._use(s.window, self.time - _ARITHMETIC, self.time, "write", site)
            case program.Mma():
                rows = s.lhs.rows if isinstance(s.lhs, Window) else 16 * self.partition.warps
                cycles = rows * math.prod(s.rhs.shape) / _PRODUCTS_PER_CYCLE
                start, end = machine.queue("tensor cores", self.time, cycles)
                self._mmas.append(end)
                self._mma_lane.append(Span(start, end, "read", s.rhs.buffer, site))
                for window in find(Window, (s.lhs, s.rhs)):
                    self._use(window, start, end, "read", site)
            case program.MmaWait():
                self.time = max([self.time, *self._mmas[: -s.pending or None]])
            case synchronized.Wait():
                end = machine.phases[s.barrier, self._number(s.slot)].ended_at
                if end > self.time:
                    self._lane.append(Span(self.time, end, "wait", s.barrier, site))
                self.time, self._awaited = max(self.time, end), None
            case synchronized.Arrive() if s.when is None or self._scalar(s.when):
                arrivals = self.partition.warps if self.partition.by_warp else 1
                machine.arrive(s.barrier, self._number(s.slot), self.time, arrivals)
            case synchronized.Expect():
                machine.arrive(s.barrier, self._number(s.slot), self.time, 1, s.bytes)
            case synchronized.CopyIn():
                _, end = machine.queue("loads", self.time + _LATENCY, _transfer(s.window))
                self._use(s.window, self.time, end, "write", site)
                machine.arrive(s.barrier, self._number(s.window.slot), end, 0, -s.window.bytes)
            case synchronized.CopyOut():
                _, end = machine.queue("stores", self.time, _transfer(s.window))
                self._stores.append(end)
                self._use(s.window, self.time, end, "read", site)
                machine.release(self._slot(s.window), end)
            case synchronized.CopyOutWait():
                self.time = max([self.time, *self._stores[: -s.pending or None]])

    def _compute(self, s: Statement, site: tuple[str, int]) -> None:
        start, self.time = self.time, self.time + _ARITHMETIC
        for read in find(Read, s):
            self._use(read.window, start, self.time, "read", site)
        last = self._lane[-1] if self._lane else None
        if last and (last.kind, last.end) == ("compute", start):
            self._lane[-1] = Span(last.start, self.time, "compute", site=last.site)
        else:
            self._lane.append(Span(start, self.time, "compute", site=site))

    def _use(self, at: Window, start: float, end: float, kind: str, site: tuple[str, int]) -> None:
        self._machine.use(self._slot(at), Span(start, end, kind, at.buffer, site))

    def _slot(self, window: Window) -> Slot:
        return window.buffer, self._number(window.slot)

    def _iterations(self, loop: Loop) -> list[int | None]:
        """The first and the last few, which are those that a condition can single out."""
        start, stop = self._scalar(loop.start), self._scalar(loop.stop)
        if start is None or stop is None:
            return [None] * _UNKNOWN_TRIPS
        every = range(start, stop, loop.step)
        dropped = len(every) - self._machine.trips.get(loop.variable, len(every))
        return [*every[:1], *every[1 + max(dropped, 0) :]]

    def _number(self, value: Value) -> int:
        number = self._scalar(value)
        assert number is not None, "slots and parities follow from counters alone"
        return number

    def _scalar(self, value: Value) -> int | None:
        """None for a tile, and for what depends on memory."""
        match value:
            case int():
                return value
            case Var():
                return self._scalars.get(value)
            case Call() if None not in (args := list(map(self._scalar, value.args))):
                code = value.template.format(*(f"({x})" for x in args))
                try:
                    result = eval(code, {"__builtins__": {}, "gl": _GLUON})
                except (AttributeError, NameError, TypeError, ZeroDivisionError):
                    return None
                return result if isinstance(result, int) else None
        return None


def _trips(anatomy: Anatomy) -> dict[Var, int]:
    """Enough to wrap around the deepest ring, and to go from one tile to the next."""

    def height(loop: Loop) -> int:
        inner = (x for x in program.statements(loop.body) if isinstance(x, Loop))
        return max((height(x) + 1 for x in inner if not x.unrolled), default=0)

    deepest = max((x.slots for x in anatomy.barriers), default=1)
    loops = (x for x in program.statements(anatomy.kernel.program.body) if isinstance(x, Loop))
    return {x.variable: {0: deepest + 2, 1: 2}.get(height(x), 1) for x in loops if not x.unrolled}


def _transfer(window: Window) -> float:
    return window.bytes / _BYTES_PER_CYCLE
