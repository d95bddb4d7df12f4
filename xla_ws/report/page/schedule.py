"""Steps through the first CTA's partitions, to see when each slot of shared memory is in use.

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
from xla_ws.emitters.ir.synchronized import CONSUMER_INDEX, Barrier, Partition
from xla_ws.emitters.ir.terms import Buffer, Call, Read, Value, Var, Window
from xla_ws.report.page.anatomy import Anatomy
from xla_ws.targets.mma import WARP

_LATENCY, _BYTES_PER_CYCLE = 500, 64
_FMAS_PER_CYCLE = 2048
_ARITHMETIC = 24
"""The cycles of one statement on a tile."""
_UNKNOWN_TRIPS = 3
"""How often a loop is taken to run if its bounds are read from memory."""
_GLUON = types.SimpleNamespace(
    program_id=lambda axis: 0, minimum=min, where=lambda test, a, b: a if test else b
)

type Slot = tuple[Buffer, int]
type Site = tuple[str, int]
"""A partition's name and a line's number."""


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    kind: str
    """It is one of `write`, `read`, `held`, `wait` and `compute`."""
    memory: Buffer | Barrier | None = None
    site: Site | None = None


@dataclass
class Schedule:
    partitions: dict[str, list[Span]] = field(default_factory=dict)
    tensor_cores: dict[str, list[Span]] = field(default_factory=dict)
    slots: dict[Slot, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))
    is_complete: bool = True
    """Whether every partition reached its end, which one may not without the kernel's data."""

    @property
    def end(self) -> float:
        lanes = *self.partitions.values(), *self.slots.values()
        return max((span.end for lane in lanes for span in lane), default=1)


def trace(anatomy: Anatomy) -> Schedule:
    machine = _Machine(anatomy)
    threads = [_Thread(machine, p, n) for p in anatomy.partitions for n in range(p.copies)]
    running = {thread: thread.run(thread.partition.body) for thread in threads}
    while ready := [thread for thread in running if not thread.is_blocked]:
        thread = min(ready, key=lambda thread: thread.time)
        if next(running[thread], None) is None:
            del running[thread]
    machine.schedule.is_complete = not running
    if anatomy.kernel.architecture.is_portable:
        for (buffer, _), spans in machine.schedule.slots.items():
            spans += _held_until_read(buffer, spans)
    return machine.schedule


def _held_until_read(buffer: Buffer, spans: list[Span]) -> list[Span]:
    """With no barrier to release it, a slot is held from a write to the last read after that."""
    held: list[Span] = []
    for before, span in zip([None, *spans], spans, strict=False):
        if before is None or (before.kind, span.kind) == ("read", "write"):
            held.append(Span(span.start, span.end, "held", buffer))
        else:
            held[-1] = Span(held[-1].start, max(held[-1].end, span.end), "held", buffer)
    return held


@dataclass
class _Phases:
    """The state of one mbarrier."""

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
        self._empties = {pipeline.empty for pipeline in anatomy.pipelines}

    def queue(self, unit: str, time: float, duration: float) -> tuple[float, float]:
        """When a job starts and ends on a unit that does one at a time."""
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
        """`owed` are the bytes that are now expected. Those that land count as negative."""
        state = self.phases[barrier, slot]
        state.arrivals += count
        state.missing_bytes += owed
        state.latest = max(state.latest, time)
        if state.arrivals == barrier.count and not state.missing_bytes:
            self.phases[barrier, slot] = _Phases(state.ended + 1, state.latest)
            if barrier in self._empties:
                for buffer in self.anatomy.guarded(barrier):
                    self.release((buffer, slot), state.latest)


class _Thread:
    """One copy of a partition."""

    def __init__(self, machine: _Machine, partition: Partition, index: int) -> None:
        self.partition, self.time = partition, 0.0
        self._machine = machine
        self._lines = {id(x): n for n, x in machine.anatomy.statements(partition)}
        self._scalars: dict[Var, int | None] = {CONSUMER_INDEX: index}
        self._awaited: tuple[tuple[Barrier, int], int] | None = None
        self._mmas: list[float] = []  # When each one ends.
        self._stores: list[float] = []
        self._groups: list[float] = []
        self._gathered = 0.0  # When the last gather lands.
        name = f"{partition.name} {index}" if partition.copies > 1 else partition.name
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
                if self._scalar(s.condition) != 0:  # A condition that is not known counts as true.
                    yield from self.run(s.body)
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
            case program.Mma() | synchronized.WarpMma():
                rows = s.lhs.rows if isinstance(s.lhs, Window) else 16 * self.partition.warps
                cycles = rows * math.prod(s.rhs.shape) / _FMAS_PER_CYCLE
                start, end = machine.queue("tensor cores", self.time, cycles)
                self._mmas.append(end)
                self._mma_lane.append(Span(start, end, "read", s.rhs.buffer, site))
                for window in find(Window, (s.lhs, s.rhs)):
                    self._use(window, start, end, "read", site)
                if isinstance(s, synchronized.WarpMma):
                    self.time = end
            case program.MmaWait():
                self._wait_for_all_but(s.pending, self._mmas)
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
            case synchronized.GatherIn() | synchronized.TileIn():
                _, self._gathered = machine.queue(
                    "loads", self.time + _LATENCY, _transfer(s.window)
                )
                self._use(s.window, self.time, self._gathered, "write", site)
            case synchronized.ArriveAfterGathers():
                threads = self.partition.warps * WARP
                machine.arrive(s.barrier, self._number(s.slot), self._gathered, threads)
            case synchronized.CopyOut():
                _, end = machine.queue("stores", self.time, _transfer(s.window))
                self._stores.append(end)
                self._use(s.window, self.time, end, "read", site)
                machine.release(self._slot(s.window), end)
            case synchronized.CopyOutWait():
                self._wait_for_all_but(s.pending, self._stores)
            case synchronized.CommitCopies():
                self._groups.append(self._gathered)
            case synchronized.WaitForCopies():
                start = self.time
                self._wait_for_all_but(s.pending, self._groups)
                if self.time > start:
                    self._lane.append(Span(start, self.time, "wait", site=site))

    def _wait_for_all_but(self, pending: int, ends: list[float]) -> None:
        retired = max(len(ends) - pending, 0)
        self.time = max([self.time, *ends[:retired]])

    def _compute(self, s: Statement, site: Site) -> None:
        start, self.time = self.time, self.time + _ARITHMETIC
        for read in find(Read, s):
            self._use(read.window, start, self.time, "read", site)
        last = self._lane[-1] if self._lane else None
        if last and (last.kind, last.end) == ("compute", start):
            self._lane[-1] = Span(last.start, self.time, "compute", site=last.site)
        else:
            self._lane.append(Span(start, self.time, "compute", site=site))

    def _use(self, at: Window, start: float, end: float, kind: str, site: Site) -> None:
        self._machine.use(self._slot(at), Span(start, end, kind, at.buffer, site))

    def _slot(self, window: Window) -> Slot:
        """A slot that follows no counter is zero, and only keeps the compiler from hoisting."""
        return window.buffer, self._scalar(window.slot) or 0

    def _iterations(self, loop: Loop) -> list[int | None]:
        """The first and the last few, which are those that a condition can single out."""
        start, stop = self._scalar(loop.start), self._scalar(loop.stop)
        if start is None:
            return [None] * _UNKNOWN_TRIPS
        if stop is None:
            stop = start + loop.step * self._machine.trips.get(loop.variable, _UNKNOWN_TRIPS)
        every = range(start, stop, loop.step)
        dropped = len(every) - self._machine.trips.get(loop.variable, len(every))
        if self._machine.anatomy.kernel.architecture.is_portable:  # Its slots follow the variable.
            dropped -= dropped % math.lcm(*(x.slots for x in self._machine.anatomy.buffers))
        return [*every[:1], *every[1 + max(dropped, 0) :]]

    def _number(self, value: Value) -> int:
        number = self._scalar(value)
        assert number is not None, "slots and parities follow from counters alone"
        return number

    def _scalar(self, value: Value) -> int | None:
        """A value as a number. It is None for a tile, and for what depends on memory."""
        match value:
            case int():
                return value
            case Var():
                return self._scalars.get(value)
            case Call():
                return _evaluated(value.template, [self._scalar(arg) for arg in value.args])
        return None


def _evaluated(template: str, args: list[int | None]) -> int | None:
    """A template's value, if it is integer arithmetic on known arguments."""
    if None in args:
        return None
    code = template.format(*(f"({arg})" for arg in args))
    try:
        result = eval(code, {"__builtins__": {}, "gl": _GLUON})
    except (AttributeError, NameError, TypeError, ZeroDivisionError):
        return None
    return result if isinstance(result, int) else None


def _trips(anatomy: Anatomy) -> dict[Var, int]:
    """How often each loop is run: enough to wrap around the deepest ring, and for two tiles."""
    rings = anatomy.barriers or anatomy.buffers
    deepest = max((x.slots for x in rings), default=1)
    trips = {}
    for loop in _rolled_loops(anatomy.kernel.program.body):
        if loop.is_innermost:
            trips[loop.variable] = deepest + 2
        elif all(inner.is_innermost for inner in _rolled_loops(loop.body)):
            trips[loop.variable] = 2
        else:
            trips[loop.variable] = 1
    return trips


def _rolled_loops(block: Block) -> Iterator[Loop]:
    return (s for s in program.statements(block) if isinstance(s, Loop) and not s.unrolled)


def _transfer(window: Window) -> float:
    return window.bytes / _BYTES_PER_CYCLE
