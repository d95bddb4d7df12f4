"""Stages stores through shared memory, from where TMA writes them."""

import dataclasses
import math

from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import (
    Block,
    Fence,
    Let,
    Statement,
    Store,
    Write,
    expand,
    find,
)
from xla_ws.emitters.ir.synchronized import (
    CONSUMER_INDEX,
    CopyOut,
    CopyOutWait,
    Partition,
)
from xla_ws.emitters.ir.terms import Buffer, Var, Window

STAGING_SLOTS = 2
"""Each consumer has this many slots for the subtiles on their way out."""

_STATE = Var("staging_state")


def stage_stores(partition: Partition) -> Partition:
    """A stored tile is live only until TMA has read it, so all stores reuse one small ring."""
    stores = find(Store, partition.body)
    if not stores:
        return partition
    largest = max(stores, key=lambda s: math.prod(s.shape) * s.tensor.dtype.itemsize)
    ring = Buffer("staging", *_as_stored(largest), STAGING_SLOTS * partition.copies)
    slot = _STATE % STAGING_SLOTS
    if partition.copies > 1:
        slot = slot + CONSUMER_INDEX * STAGING_SLOTS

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
            Let(_STATE, _STATE + 1),
        )

    body = (Let(_STATE, 0), *expand(partition.body, stage), CopyOutWait(0))
    return dataclasses.replace(partition, body=body)


def _as_stored(store: Store) -> tuple[DType, tuple[int, int]]:
    rows, columns = store.shape
    return store.tensor.dtype, (columns, rows) if store.transposed else (rows, columns)
