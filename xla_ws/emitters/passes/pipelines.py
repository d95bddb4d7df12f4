"""Turns each shared buffer into a ring, guarded by a `full` and an `empty` barrier.

Each write of a buffer opens a *turn*, which lasts to its last reader in the same block:

    writer:  wait(empty)  write  arrive(full)
    reader:  wait(full)   read ... read   arrive(empty)

A loop may also carry a buffer: it reads what the last iteration wrote, and then writes it again.

A counter of turns, which runs on across loops, gives the slot and the parity. Buffers that are
always written side by side share one channel, since one's waits imply the others'.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    If,
    Let,
    Loop,
    Mma,
    MmaWait,
    Role,
    Statement,
    Write,
    find,
    rewrite,
    statements,
)
from xla_ws.emitters.ir.synchronized import Arrive, Barrier, CopyIn, Expect, Fence, Wait
from xla_ws.emitters.ir.terms import Buffer, Read, Value, Var, Window, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.emitters.passes.release import Done, place_releases
from xla_ws.errors import BuildError

_WIDE = 128
"""Columns of a tile whose arithmetic leaves no register to spare."""


@dataclass(frozen=True)
class Channel:
    buffers: frozenset[Buffer]
    writer: Role
    counter: Var
    full: Barrier
    empty: Barrier
    is_carried: bool

    @property
    def slot(self) -> Value:
        return self.counter % self.full.slots

    @property
    def parity(self) -> Value:
        return call("{0} & 1", self.counter // self.full.slots)


@dataclass(frozen=True)
class _Run:
    """Adjacent writes by one role."""

    writes: tuple[Copy | Write, ...]
    loop: Loop | None


def derive_channels(body: Block, parameters: BlockLevelParameters) -> Block:
    channels = find_channels(body, parameters)
    channel_of = {buffer: channel for channel in channels for buffer in channel.buffers}
    for channel in (channel for channel in channels if channel.is_carried):
        if _is_left_open(body, channel, False):
            raise BuildError(f"nothing reads the last that is written under {channel.full.name}")
    body = place_releases(_guard(body, channel_of, frozenset(), parameters.tile_n >= _WIDE))

    def in_its_slot(node: Any) -> Any:
        if not isinstance(node, Window) or node.buffer.fill is not None:
            return node
        channel = channel_of[node.buffer]
        ring = dataclasses.replace(node.buffer, slots=channel.full.slots)
        return dataclasses.replace(node, buffer=ring, slot=channel.slot)

    counters = tuple(Let(c.counter, 0, role=c.writer | Role.CONSUMER) for c in channels)
    return counters + rewrite(body, in_its_slot)


def find_channels(body: Block, parameters: BlockLevelParameters) -> list[Channel]:
    runs = list(_runs(body, None))
    written_in: dict[Buffer, list[int]] = collections.defaultdict(list)
    for number, run in enumerate(runs):
        for buffer in find(Buffer, tuple(write.window for write in run.writes)):
            written_in[buffer].append(number)
    together: dict[tuple[int, ...], list[Buffer]] = collections.defaultdict(list)
    for buffer, numbers in written_in.items():
        together[tuple(numbers)].append(buffer)

    channels, arrivals = [], parameters.consumers * parameters.arrivals
    for sites, buffers in together.items():
        name, writer = buffers[0].name, runs[sites[0]].writes[0].role
        own = [runs[site] for site in sites]
        is_carried = any(_carries(run, buffers[0]) for run in own)
        slots = parameters.exchange_stages if is_carried else _slots(buffers, own, parameters)
        full = Barrier(f"{name}_full", slots, 1 if writer == Role.PRODUCER else arrivals)
        empty = Barrier(f"{name}_empty", slots, arrivals)
        counter = Var(f"{name}_turn")
        channels.append(Channel(frozenset(buffers), writer, counter, full, empty, is_carried))
    return channels


def _runs(block: Block, loop: Loop | None) -> Iterator[_Run]:
    for _, group in itertools.groupby(block, type):
        adjacent = tuple(group)
        if writes := tuple(s for s in adjacent if isinstance(s, Copy | Write)):
            yield _Run(writes, loop)
        for statement in adjacent:
            if isinstance(statement, Loop | If):
                yield from _runs(statement.body, statement if isinstance(statement, Loop) else loop)


def _carries(run: _Run, buffer: Buffer) -> bool:
    """Whether a loop of the consumers' reads the buffer before it writes it."""
    if run.loop is None or run.writes[0].role != Role.CONSUMER:
        return False
    earlier = itertools.takewhile(lambda s: buffer not in _written(s), run.loop.body)
    return any(buffer in _read(statement) for statement in earlier)


def _slots(buffers: list[Buffer], runs: list[_Run], parameters: BlockLevelParameters) -> int:
    """Deep for the MMAs of an innermost loop, and shallow for its other reads.

    Outside such a loop, a slot for each write is enough: the writer is a whole iteration ahead.
    So it is for what the consumers write, since they cannot run ahead of themselves.
    """

    def needed(loop: Loop | None) -> int:
        inner = [] if loop is None else list(statements(loop.body))
        is_outer = loop is None or any(isinstance(s, Loop) and not s.unrolled for s in inner)
        if is_outer or runs[0].writes[0].role == Role.CONSUMER:
            return sum(run.loop is loop for run in runs)
        is_multiplied = set(buffers) & set(find(Buffer, (*find(Mma, loop),)))
        return parameters.stages if is_multiplied else parameters.operand_stages

    return max(needed(run.loop) for run in runs)


def _guard(
    block: Block, channel_of: dict[Buffer, Channel], held: frozenset[Channel], is_wide: bool
) -> Block:
    """Opens and closes the turns that start in this block. `held` are open around it."""
    before: dict[int, list[Statement]] = collections.defaultdict(list)
    after: dict[int, list[Statement]] = collections.defaultdict(list)
    holding: dict[int, frozenset[Channel]] = collections.defaultdict(lambda: held)
    for channel, writes, readers in _turns(block, channel_of):
        if channel in held:
            raise BuildError(f"{channel.full.name} is written while an outer turn still reads it")
        if writes:
            unused, role = call("{0} ^ 1", channel.parity), channel.writer
            before[writes[0]].append(Wait(channel.empty, channel.slot, unused, role=role))
            if role == Role.PRODUCER:
                size = sum(copy.window.bytes for i in writes for copy in find(Copy, block[i]))
                before[writes[0]].append(Expect(channel.full, channel.slot, size, role=role))
            else:
                after[writes[-1]] += [Fence(), Arrive(channel.full, channel.slot)]
        if not readers:
            continue
        first = _under_mmas(block, readers[0]) if channel.is_carried and is_wide else readers[0]
        before[first].append(Wait(channel.full, channel.slot, channel.parity))

        # A consumer's write brings a fence, which serves for the loads before it.
        fenced = [i for i in range(readers[0], readers[-1]) if isinstance(block[i], Write)]
        loads = find(Read, block[max(fenced, default=readers[0]) : readers[-1] + 1])
        if any(load.window.buffer in channel.buffers for load in loads):
            after[readers[-1]].append(Fence())
        advance = Let(channel.counter, channel.counter + 1, role=channel.writer | Role.CONSUMER)
        after[readers[-1]] += [Done(channel.buffers, channel.empty, channel.counter), advance]
        for i in readers:
            holding[i] |= {channel}

    result: list[Statement] = []
    for i, statement in enumerate(block):
        if isinstance(statement, Loop | If):
            statement = dataclasses.replace(
                statement, body=_guard(statement.body, channel_of, holding[i], is_wide)
            )
        elif isinstance(statement, Copy):
            full = channel_of[statement.window.buffer].full
            statement = CopyIn(**vars(statement), barrier=full)
        elif unwritten := [b.name for b in _read(statement) if channel_of.get(b) not in holding[i]]:
            raise BuildError(
                f"{unwritten[0]} is read with no write before it in an enclosing block"
            )
        result += [*before[i], statement, *after[i]]
    return tuple(result)


def _turns(
    block: Block, channel_of: dict[Buffer, Channel]
) -> Iterator[tuple[Channel, list[int], list[int]]]:
    """Each turn's channel, and the positions of its writes and of its readers.

    Of a carried buffer's turn, the two ends come apart.
    """
    for channel in (x for x in dict.fromkeys(channel_of.values()) if x.is_carried):
        for access, places in _accesses(block, channel):
            if access == "read":
                yield channel, [], places
    for _, group in itertools.groupby(enumerate(block), lambda item: type(item[1])):
        run = {i: channel_of[s.window.buffer] for i, s in group if isinstance(s, Copy | Write)}
        for channel in dict.fromkeys(run.values()):
            readers = []
            for i in range(max(run) + 1, len(block)):
                if not channel.buffers.isdisjoint(_written(block[i])):
                    break
                if not channel.buffers.isdisjoint(_read(block[i])):
                    readers.append(i)
            if not readers and not channel.is_carried:
                raise BuildError(f"nothing reads what is written under {channel.full.name}")
            writes = [i for i in run if run[i] == channel]
            yield channel, writes, [] if channel.is_carried else readers


def _under_mmas(block: Block, reader: int) -> int:
    """Where to wait for what the last iteration wrote: before the arithmetic, while MMAs run.

    A wait is a branch, and the assembler spills a wide tile's arithmetic if one cuts it in two.
    Other tiles wait as late as they can, which lets the consumers fall further out of step.
    """
    earlier = reversed(range(reader))
    straight = itertools.takewhile(lambda i: not isinstance(block[i], Loop | If | Write), earlier)
    return min((i for i in straight if isinstance(block[i], MmaWait)), default=reader)


def _is_left_open(block: Block, channel: Channel, is_open: bool) -> bool:
    """Raises unless a carried buffer is written and read by turns, however often each loop runs."""
    for access, places in _accesses(block, channel):
        if access == "nested":
            bodies = (s.body for i in places if isinstance(s := block[i], Loop | If))
            is_in_turn = all(_is_left_open(body, channel, is_open) == is_open for body in bodies)
        elif access == "write":
            is_in_turn, is_open = not is_open, True
        elif access == "read":
            is_in_turn, is_open = is_open, False
        else:
            continue
        if not is_in_turn:
            raise BuildError(f"writes and reads do not alternate under {channel.full.name}")
    return is_open


def _accesses(block: Block, channel: Channel) -> Iterator[tuple[str | None, list[int]]]:
    """Runs of adjacent statements that use a channel alike, with their positions."""

    def access(position: int) -> str | None:
        if isinstance(statement := block[position], Loop | If):
            return "nested"
        if not channel.buffers.isdisjoint(_written(statement)):
            return "write"
        return None if channel.buffers.isdisjoint(_read(statement)) else "read"

    return ((kind, list(run)) for kind, run in itertools.groupby(range(len(block)), access))


def _written(statement: Statement) -> list[Buffer]:
    return [s.window.buffer for s in statements((statement,)) if isinstance(s, Copy | Write)]


def _read(statement: Statement) -> list[Buffer]:
    buffers = find(Buffer, (*find(Mma, statement), *find(Read, statement)))
    return [buffer for buffer in buffers if buffer.fill is None]
