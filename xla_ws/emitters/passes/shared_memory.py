"""Adds up the shared memory that a kernel needs, and makes it fit."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from xla_ws.emitters.ir.program import (
    Effect,
    find,
)
from xla_ws.emitters.ir.synchronized import (
    Barrier,
    Partition,
)
from xla_ws.emitters.ir.terms import Buffer, Call
from xla_ws.emitters.parameters import FEWEST_STAGES, BlockLevelParameters
from xla_ws.errors import BuildError, SharedMemoryError
from xla_ws.targets.mma import MMA_ROWS, WARPGROUP
from xla_ws.utils.integers import round_up

_FEWEST_COLUMNS = 16
_SCRATCH = 256
"""Through this, Triton tells all threads the result of an atomic operation or a reduction."""


def bytes_needed(partitions: Sequence[Partition]) -> int:
    """What Triton will allocate at most, but for the scratch memory of a sum over many warps."""
    used = find((Buffer, Barrier, Effect, Call), tuple(p.body for p in partitions))
    buffers = (x.slots * x.slot_bytes for x in used if isinstance(x, Buffer))
    barriers = (round_up(8 * x.slots, 16) for x in used if isinstance(x, Barrier))
    # Triton passes each partition its arguments through shared memory.
    arguments = 64 + sum(8 * len(p.captures) * p.copies for p in partitions)
    has_scratch = any(
        isinstance(x, Effect) or (isinstance(x, Call) and "gl.max(" in x.template) for x in used
    )
    scratch = _SCRATCH if has_scratch else 0
    return sum(round_up(size, 128) for size in buffers) + sum(barriers) + arguments + scratch


def fit[P: BlockLevelParameters](parameters: P, limit: int, needed: Callable[[P], int]) -> P:
    """The first parameters that fit, by narrower subtiles, fewer slots and then smaller tiles."""
    for tile in _smaller_tiles(parameters):
        for attempt in _leaner_rings(tile):
            try:
                if needed(attempt) <= limit:
                    return attempt
            except BuildError:
                if attempt == parameters:  # A program may have no form for a later tile on the way.
                    raise
    message = f"even the smallest tile needs more than {limit} bytes of shared memory"
    raise SharedMemoryError(message)


def _smaller_tiles[P: BlockLevelParameters](p: P) -> Iterator[P]:
    """`p`, then fewer columns down to half the rows, then fewer rows, then the fewest columns."""
    while True:
        yield p
        fewest = max(p.tile_m // 2, _FEWEST_COLUMNS) if p.tile_m > MMA_ROWS else _FEWEST_COLUMNS
        if p.tile_n > fewest:
            half = p.tile_n // 2
            p = dataclasses.replace(p, tile_n=half, piece=min(p.piece, half))
        elif p.tile_m > MMA_ROWS:
            p = dataclasses.replace(p, tile_m=MMA_ROWS, consumers=1, warps=WARPGROUP)
        else:
            return


def _leaner_rings[P: BlockLevelParameters](p: P) -> Iterator[P]:
    """`p`, and then the same tile with ever less in its rings."""
    fewest = min(p.stages, FEWEST_STAGES)
    depths = [(stages, p.exchange_stages) for stages in range(p.stages, fewest - 1, -1)]
    if p.exchange_stages > 1:
        depths.append((fewest, 1))
    for stages, exchange_stages in depths:
        # Below half a subtile's width, the epilogue's waits cost more than a stage does.
        widths = [p.piece, max(p.piece // 2, _FEWEST_COLUMNS)]
        if stages == fewest:
            widths.append(_FEWEST_COLUMNS)
        for width in widths:
            yield dataclasses.replace(
                p, stages=stages, exchange_stages=exchange_stages, piece=width
            )
