"""Stages stores through shared memory, adds up what a kernel needs, and makes it fit."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Block, Let, Statement, Store, Write, expand, find
from xla_ws.emitters.ir.synchronized import Barrier, CopyOut, CopyOutWait, Fence, Partition
from xla_ws.emitters.ir.terms import Buffer, Var, Window
from xla_ws.emitters.parameters import MMA_ROWS, WARPGROUP, BlockLevelParameters
from xla_ws.emitters.passes.partition import PART
from xla_ws.errors import BuildError
from xla_ws.utils.integers import round_up

STAGING_SLOTS = 2
_SMALLEST = 16


def stage_stores(partition: Partition) -> Partition:
    """A stored tile is live only until TMA has read it, so all stores reuse one small ring."""
    stores = find(Store, partition.body)
    if not stores:
        return partition
    largest = max(stores, key=lambda s: math.prod(s.shape) * s.tensor.dtype.itemsize)
    ring = Buffer("staging", *_as_stored(largest), STAGING_SLOTS * partition.copies)
    turn = Var("staging_turn")
    slot = turn % STAGING_SLOTS + (PART * STAGING_SLOTS if partition.copies > 1 else 0)

    def stage(statement: Statement) -> Block:
        if not isinstance(statement, Store):
            return (statement,)
        dtype, shape = _as_stored(statement)
        overlaid = (dtype, shape) != (ring.dtype, ring.shape)
        window = Window(ring, dtype, (0, 0), shape, slot=slot, overlaid=overlaid)
        return (
            CopyOutWait(STAGING_SLOTS - 1, note=statement.note),
            Write(window.T if statement.transposed else window, statement.value),
            Fence(),
            CopyOut(statement.tensor, statement.at, window, statement.adds),
            Let(turn, turn + 1),
        )

    body = (Let(turn, 0), *expand(partition.body, stage), CopyOutWait(0))
    return dataclasses.replace(partition, body=body)


def _as_stored(store: Store) -> tuple[DType, tuple[int, int]]:
    return store.tensor.dtype, store.shape[::-1] if store.transposed else store.shape


def bytes_needed(partitions: Sequence[Partition]) -> int:
    bodies = tuple(partition.body for partition in partitions)
    buffers = (buffer.slots * buffer.slot_bytes for buffer in find(Buffer, bodies))
    barriers = (round_up(8 * barrier.slots, 16) for barrier in find(Barrier, bodies))
    # Triton passes each partition its arguments through shared memory.
    arguments = 64 + sum(8 * len(p.captures) * p.copies for p in partitions)
    return sum(round_up(size, 128) for size in buffers) + sum(barriers) + arguments


def fit(
    parameters: BlockLevelParameters, limit: int, needed: Callable[[BlockLevelParameters], int]
) -> BlockLevelParameters:
    """The first parameters that fit: by smaller pieces, then fewer slots, then a smaller tile."""
    for attempt in _retreats(parameters):
        try:
            if needed(attempt) <= limit:
                return attempt
        except BuildError:
            if attempt == parameters:  # A program may have no form for a later tile on the way.
                raise
    raise BuildError(f"even the smallest tile needs more than {limit} bytes of shared memory")


def _retreats(tile: BlockLevelParameters) -> Iterator[BlockLevelParameters]:
    while True:
        rings = [(stages, tile.exchange_stages) for stages in range(tile.stages, 1, -1)]
        for stages, exchanges in dict.fromkeys((*rings, (2, 1))):
            shallow = dataclasses.replace(tile, stages=stages, exchange_stages=exchanges)
            # Below half a piece, the epilogue's waits cost more than a stage does.
            for piece in (tile.piece, tile.piece // 2, *([_SMALLEST] if stages == 2 else [])):
                yield dataclasses.replace(shallow, piece=max(piece, _SMALLEST))
        if tile.tile_n > max(tile.tile_m // 2, _SMALLEST):
            half = tile.tile_n // 2
            tile = dataclasses.replace(tile, tile_n=half, piece=min(tile.piece, half))
        elif tile.tile_m > MMA_ROWS:
            tile = dataclasses.replace(tile, tile_m=MMA_ROWS, consumers=1, warps=WARPGROUP)
        else:
            return
