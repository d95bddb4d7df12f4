"""Spreads a scatter that adds many updates into a small table over copies of that table.

The gradient of T5's position bias adds a number for each score into 32 rows. XLA does that with
atomic additions, which then wait for each other, and in 16 bits also lose most of their terms.

    table.at[rows].add(x)    ->    table + zeros_in_f32.at[position % copies, rows].add(x).sum(0)
"""

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, frontend, walk
from xla_ws.hlo.sharding import hints

_CROWDED = 256
"""The updates to each element of a table, on average, from which copies pay."""
_TO_EACH_COPY = 32


def spread_scatters(block: ir.Block) -> None:
    for op in walk.named(block, "stablehlo.scatter"):
        if _is_crowded(op):
            with ir.InsertionPoint(op), op.location:
                frontend.replace(op, _spread(op))
            op.erase()


def _is_crowded(op: ir.Operation) -> bool:
    if len(op.results) != 1 or frontend.pin(op) or decode.reducer_of(op) != "add":
        return False
    table, indices, updates = op.operands
    numbers = _numbers(op)
    return (
        decode.array_type(table)[1] in (*dtypes.HALVES, dtypes.F32)
        and decode.array_type(updates)[1] == decode.array_type(table)[1]
        and decode.array_type(indices)[1] == dtypes.I32
        and numbers.index_vector_dim == indices.type.rank - 1
        and not numbers.input_batching_dims
        and 0 < _CROWDED * decode.size(table) <= decode.size(updates)
        and decode.size(indices) < 2**31
        and not _is_summed_across_devices(op)
    )


def _is_summed_across_devices(op: ir.Operation) -> bool:
    """XLA would then all-reduce every copy."""
    _, indices, updates = op.operands
    listed = set(range(updates.type.rank)).difference(_numbers(op).update_window_dims)
    return bool(_sharded_dimensions(indices) or _sharded_dimensions(updates) & listed)


def _sharded_dimensions(value: ir.Value) -> set[int]:
    if (hint := hints.of(value)) is None:
        return set()
    dimensions = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(hint).dimension_shardings)
    return {d for d, x in enumerate(dimensions) if x.axes}


def _spread(op: ir.Operation) -> ir.Value:
    table, indices, updates = op.operands
    copies = decode.size(updates) // (decode.size(table) * _TO_EACH_COPY)
    *listed, _ = indices.type.shape
    positions = stablehlo.iota(build.like(indices, [math.prod(listed)]), 0)
    copy = stablehlo.remainder(positions, build.full(copies, positions))
    indices = stablehlo.concatenate([build.reshaped(copy, [*listed, 1]), indices], len(listed))

    old = _numbers(op)
    numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=old.update_window_dims,
        inserted_window_dims=[0, *(d + 1 for d in old.inserted_window_dims)],
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=[0, *(d + 1 for d in old.scattered_dims_to_operand_dims)],
        index_vector_dim=old.index_vector_dim,
    )
    wide = build.in_f32(updates)
    zeros = build.full(0, wide, [copies, *table.type.shape])
    parts = build.scatter("add", zeros, indices, wide, numbers)
    total = build.reduce("add", parts, build.scalar(0, ir.F32Type.get()), [0])
    return stablehlo.convert(table.type, stablehlo.add(build.in_f32(table), total))


def _numbers(op: ir.Operation) -> stablehlo.ScatterDimensionNumbers:
    return stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
