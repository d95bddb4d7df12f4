"""Finds the pipelines through which shared memory passes from its writer to its readers.

As in CUTLASS, a pipeline is a ring of slots with a `full` and an `empty` barrier for each. Its
state counts the slots used so far, and runs on across loops. With four slots, a state of 6 stands
for slot 6 % 4 = 2 and parity 6 // 4 & 1 = 1.

Buffers that are always written side by side share a pipeline, since one's waits imply the others'.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Loop,
    Mma,
    Role,
    Statement,
    Write,
    find,
    read_from,
    statements,
)
from xla_ws.emitters.ir.synchronized import Barrier
from xla_ws.emitters.ir.terms import Buffer, Value, Var, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.targets.mma import WARP, WARPGROUP


@dataclass(frozen=True)
class Pipeline:
    buffers: frozenset[Buffer]
    writer: Role
    state: Var
    full: Barrier
    empty: Barrier
    is_carried: bool
    """Whether a loop reads what its last iteration wrote, and then writes it again."""
    gathers: bool
    """Whether the producer's threads copy some of it, and so each of them arrives."""

    @property
    def slot(self) -> Value:
        return self.state % self.full.slots

    @property
    def parity(self) -> Value:
        return call("{0} & 1", self.state // self.full.slots)

    def is_written_by(self, statement: Statement) -> bool:
        return not self.buffers.isdisjoint(buffers_written(statement))

    def is_read_by(self, statement: Statement) -> bool:
        return not self.buffers.isdisjoint(buffers_read(statement))


@dataclass(frozen=True)
class _Site:
    """Adjacent writes by one role, and the innermost loop around them."""

    writes: tuple[Copy | Write, ...]
    loop: Loop | None

    @property
    def role(self) -> Role:
        return self.writes[0].role


def find_pipelines(body: Block, p: BlockLevelParameters) -> list[Pipeline]:
    """The pipelines of a program whose statements have their roles."""
    sites = list(_sites(body, None))
    written_at: dict[Buffer, list[int]] = collections.defaultdict(list)
    for number, site in enumerate(sites):
        for buffer in dict.fromkeys(write.window.buffer for write in site.writes):
            written_at[buffer].append(number)
    together: dict[tuple[int, ...], list[Buffer]] = collections.defaultdict(list)
    for buffer, numbers in written_at.items():
        together[tuple(numbers)].append(buffer)
    return [
        _pipeline(buffers, [sites[n] for n in numbers], p) for numbers, buffers in together.items()
    ]


def buffers_written(statement: Statement) -> list[Buffer]:
    """Those that a statement or its body writes."""
    return [s.window.buffer for s in statements((statement,)) if fills_a_pipeline(s)]


def fills_a_pipeline(statement: Statement) -> TypeGuard[Copy | Write]:
    return isinstance(statement, Copy | Write) and statement.window.buffer.has_a_pipeline


def buffers_read(statement: Statement) -> list[Buffer]:
    """Those that a statement or its body reads."""
    return [buffer for buffer in read_from(statement) if buffer.has_a_pipeline]


def _sites(block: Block, loop: Loop | None) -> Iterator[_Site]:
    for _, group in itertools.groupby(block, type):
        adjacent = tuple(group)
        if writes := tuple(filter(fills_a_pipeline, adjacent)):
            yield _Site(writes, loop)
        for statement in adjacent:
            if isinstance(statement, Loop):
                yield from _sites(statement.body, statement)
            elif isinstance(statement, If):
                yield from _sites(statement.body, loop)


def _pipeline(buffers: list[Buffer], sites: list[_Site], p: BlockLevelParameters) -> Pipeline:
    name, writer = buffers[0].name, sites[0].role
    is_carried = any(_carries(site, buffers[0]) for site in sites)
    if is_carried:
        slots = p.exchange_stages
    else:
        slots = max(_slots_for(site.loop, buffers, sites, p) for site in sites)
    all_consumers = p.consumers * p.arrivals
    copies = [x for site in sites for x in site.writes if isinstance(x, Copy)]
    copies = [x for x in copies if x.window.buffer in buffers]
    writers = _producer_arrivals(copies, p) if writer == Role.PRODUCER else all_consumers
    full = Barrier(f"{name}_full", slots, writers)
    empty = Barrier(f"{name}_empty", slots, all_consumers)
    state, gathers = Var(f"{name}_state"), any(x.gathers for x in copies)
    return Pipeline(frozenset(buffers), writer, state, full, empty, is_carried, gathers)


def _producer_arrivals(copies: Sequence[Copy], p: BlockLevelParameters) -> int:
    """One thread says how many bytes TMA will bring, and each one that gathers arrives too."""
    gathering_warps = WARPGROUP if p.warp_specialize else p.warps
    return 1 + gathering_warps * WARP if any(x.gathers for x in copies) else 1


def _carries(site: _Site, buffer: Buffer) -> bool:
    """Whether a loop of the consumers' reads the buffer before it writes it."""
    if site.loop is None or site.role != Role.CONSUMER:
        return False
    earlier = itertools.takewhile(lambda s: buffer not in buffers_written(s), site.loop.body)
    return any(buffer in buffers_read(statement) for statement in earlier)


def _slots_for(
    loop: Loop | None, buffers: Sequence[Buffer], sites: Sequence[_Site], p: BlockLevelParameters
) -> int:
    """A ring is deep for the MMAs of an innermost loop, and shallow for its other reads.

    Outside such a loop, a slot for each write is enough: the writer is a whole iteration ahead.
    It is also enough for what the consumers write, since they cannot run ahead of themselves.
    """
    if loop is None or not loop.is_innermost or sites[0].role == Role.CONSUMER:
        return sum(site.loop is loop for site in sites)
    multiplied = find(Buffer, tuple(find(Mma, loop)))
    feeds_mmas = any(x.feeds_mmas or x in multiplied for x in buffers)
    return p.stages if feeds_mmas else p.operand_stages
