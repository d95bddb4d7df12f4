"""Turns each shared buffer into its pipeline's ring, and guards every use of it with barriers.

A write of a buffer begins a use of one slot, which lasts to its last reader in the same block:

    writer:  wait(empty)  write  arrive(full)
    reader:  wait(full)   read ... read   arrive(empty)   state += 1

If a loop carries the buffer, the write and its readers lie in different iterations, and each end is
guarded by itself. The last arrival is the release, which `release.py` places.
"""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xla_ws.emitters.hopper.pipelines import (
    Pipeline,
    buffers_read,
    fills_a_pipeline,
    find_pipelines,
)
from xla_ws.emitters.hopper.release import LastRead, place_releases
from xla_ws.emitters.ir.program import (
    Block,
    Copy,
    Fence,
    If,
    Let,
    Loop,
    MmaWait,
    Role,
    Statement,
    Write,
    find,
    rewrite,
)
from xla_ws.emitters.ir.synchronized import (
    Arrive,
    ArriveAfterGathers,
    CopyIn,
    Expect,
    GatherIn,
    Wait,
)
from xla_ws.emitters.ir.terms import Buffer, Read, Rows, Window, call
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import BuildError

_WIDE = 128
"""From this many columns, a tile's arithmetic leaves no register to spare."""


@dataclass(frozen=True)
class _Use:
    """The positions in a block of the statements that write one slot, and of those that read it."""

    pipeline: Pipeline
    writes: list[int]
    reads: list[int]


class _Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    NESTED = enum.auto()
    """A loop or a branch whose body reads or writes."""


def insert_barriers(body: Block, p: BlockLevelParameters) -> Block:
    pipelines = find_pipelines(body, p)
    pipeline_of = {buffer: pipeline for pipeline in pipelines for buffer in pipeline.buffers}
    for pipeline in pipelines:
        if pipeline.is_carried and _ends_full(body, pipeline, is_full=False):
            raise BuildError(f"nothing reads the last that is written under {pipeline.full.name}")
    guarded = _guard(body, pipeline_of, held=frozenset(), is_wide=p.tile_n >= _WIDE)

    def in_its_slot(node: object) -> object:
        if not isinstance(node, Window) or not node.buffer.has_a_pipeline:
            return node
        pipeline = pipeline_of[node.buffer]
        ring = dataclasses.replace(node.buffer, slots=pipeline.full.slots)
        return dataclasses.replace(node, buffer=ring, slot=pipeline.slot + node.slot)

    states = tuple(Let(x.state, 0, role=x.writer | Role.CONSUMER) for x in pipelines)
    return states + rewrite(place_releases(guarded), in_its_slot)


def _guard(
    block: Block, pipeline_of: Mapping[Buffer, Pipeline], held: frozenset[Pipeline], is_wide: bool
) -> Block:
    """Guards the uses that begin in a block. Enclosing blocks hold a slot of each of `held`."""
    uses = list(_uses(block, pipeline_of))
    before: dict[int, list[Statement]] = collections.defaultdict(list)
    after: dict[int, list[Statement]] = collections.defaultdict(list)
    for use in uses:
        pipeline = use.pipeline
        if pipeline in held:
            raise BuildError(f"{pipeline.full.name} is written while an outer block still reads it")
        if use.writes:
            before[use.writes[0]] += _acquire(use, block)
            after[use.writes[-1]] += _commit(pipeline)
        if use.reads:
            wait = Wait(pipeline.full, pipeline.slot, pipeline.parity)
            before[_where_to_wait(use, block, is_wide)].append(wait)
            after[use.reads[-1]] += _release(use, block)

    result: list[Statement] = []
    for i, statement in enumerate(block):
        readable = held.union(use.pipeline for use in uses if i in use.reads)
        if isinstance(statement, Loop | If):
            body = _guard(statement.body, pipeline_of, readable, is_wide)
            statement = dataclasses.replace(statement, body=body)
        elif isinstance(statement, Copy):
            statement = _started(statement, pipeline_of[statement.window.buffer])
        else:
            _check_reads(statement, readable)
        result += [*before[i], statement, *after[i]]
    return tuple(result)


def _started(copy: Copy, pipeline: Pipeline) -> Statement:
    if isinstance(copy.tensor, Rows):
        return GatherIn(copy.tensor, copy.at[0], copy.window, role=copy.role, note=copy.note)
    return CopyIn(**vars(copy), barrier=pipeline.full)


def _acquire(use: _Use, block: Block) -> Block:
    """The writer waits for a free slot. The producer also says how many bytes will fill it."""
    pipeline, role = use.pipeline, use.pipeline.writer
    # With the opposite parity, the wait passes at once in the first lap around the ring.
    wait = Wait(pipeline.empty, pipeline.slot, call("{0} ^ 1", pipeline.parity), role=role)
    if role != Role.PRODUCER:
        return (wait,)
    copies = (copy for i in use.writes for copy in find(Copy, block[i]))
    size = sum(copy.window.bytes for copy in copies if not copy.gathers)
    return wait, Expect(pipeline.full, pipeline.slot, size, role=role)


def _commit(pipeline: Pipeline) -> Block:
    """A consumer says that it has written its rows. TMA says so by itself."""
    if pipeline.gathers:
        return (ArriveAfterGathers(pipeline.full, pipeline.slot, role=Role.PRODUCER),)
    if pipeline.writer == Role.PRODUCER:
        return ()
    return Fence(), Arrive(pipeline.full, pipeline.slot)


def _where_to_wait(use: _Use, block: Block, is_wide: bool) -> int:
    """A reader waits as late as it can, which lets the consumers fall further out of step.

    But a wait is a branch, and the assembler spills a wide tile's arithmetic if one cuts it in two.
    So a wide tile waits for what the last iteration wrote before its arithmetic, while MMAs run.
    """
    position = use.reads[0]
    if use.pipeline.is_carried and is_wide:
        for i in reversed(range(use.reads[0])):
            if isinstance(block[i], Loop | If | Write):
                break
            if isinstance(block[i], MmaWait):
                position = i
    return position


def _release(use: _Use, block: Block) -> Block:
    """The readers are done with the slot, and the pipeline moves on to the next."""
    pipeline = use.pipeline
    last_read = LastRead(pipeline.buffers, pipeline.empty, pipeline.state)
    advance = Let(pipeline.state, pipeline.state + 1, role=pipeline.writer | Role.CONSUMER)
    if _has_unfenced_load(use, block):
        return Fence(), last_read, advance
    return last_read, advance


def _has_unfenced_load(use: _Use, block: Block) -> bool:
    """Whether threads load from the slot, and no fence yet orders that before its next write."""
    first, last = use.reads[0], use.reads[-1]
    # A consumer's write brings a fence, which serves for the loads before it.
    fenced = max((i for i in range(first, last) if isinstance(block[i], Write)), default=first)
    loads = find(Read, block[fenced : last + 1])
    return any(load.window.buffer in use.pipeline.buffers for load in loads)


def _check_reads(statement: Statement, readable: frozenset[Pipeline]) -> None:
    for buffer in buffers_read(statement):
        if not any(buffer in pipeline.buffers for pipeline in readable):
            raise BuildError(f"{buffer.name} is read with no write before it in an enclosing block")


def _uses(block: Block, pipeline_of: Mapping[Buffer, Pipeline]) -> Iterator[_Use]:
    """The uses that begin in a block. A carried buffer's have only reads, or only writes."""
    for pipeline in dict.fromkeys(pipeline_of.values()):
        if pipeline.is_carried:
            for access, positions in _accesses(block, pipeline):
                if access == _Access.READ:
                    yield _Use(pipeline, writes=[], reads=positions)

    for _, adjacent in itertools.groupby(enumerate(block), lambda item: type(item[1])):
        site = {i: pipeline_of[s.window.buffer] for i, s in adjacent if fills_a_pipeline(s)}
        for pipeline in dict.fromkeys(site.values()):
            writes = [i for i in site if site[i] == pipeline]
            reads = [] if pipeline.is_carried else _readers(block, pipeline, after=max(site))
            yield _Use(pipeline, writes, reads)


def _readers(block: Block, pipeline: Pipeline, after: int) -> list[int]:
    """The positions of the statements that read a pipeline, up to its next write."""
    readers = []
    for i in range(after + 1, len(block)):
        if pipeline.is_written_by(block[i]):
            break
        if pipeline.is_read_by(block[i]):
            readers.append(i)
    if not readers:
        raise BuildError(f"nothing reads what is written under {pipeline.full.name}")
    return readers


def _ends_full(block: Block, pipeline: Pipeline, is_full: bool) -> bool:
    """Whether a block leaves a carried buffer written and not yet read.

    It raises unless writes and reads alternate, however often each loop runs.
    """
    for access, positions in _accesses(block, pipeline):
        match access:
            case _Access.WRITE:
                is_one_write = positions[-1] - positions[0] < len(positions)
                alternates, is_full = is_one_write and not is_full, True
            case _Access.READ:
                alternates, is_full = is_full, False
            case _Access.NESTED:
                nested = (block[i] for i in positions)
                bodies = (x.body for x in nested if isinstance(x, Loop | If))
                alternates = all(_ends_full(x, pipeline, is_full) == is_full for x in bodies)
        if not alternates:
            raise BuildError(f"writes and reads do not alternate under {pipeline.full.name}")
    return is_full


def _accesses(block: Block, pipeline: Pipeline) -> Iterator[tuple[_Access, list[int]]]:
    """Runs of the statements that use a pipeline, in which all do so alike, and their positions."""

    def access_at(position: int) -> _Access:
        statement = block[position]
        if isinstance(statement, Loop | If):
            return _Access.NESTED
        return _Access.WRITE if pipeline.is_written_by(statement) else _Access.READ

    using = (i for i, x in enumerate(block) if pipeline.is_written_by(x) or pipeline.is_read_by(x))
    for access, positions in itertools.groupby(using, access_at):
        yield access, list(positions)
