"""Spares the pass over memory in which the gradient of a variance sums a centered array.

    sum(c * (x - mean))    ->    c * (sum(x) - n * mean)

Here `c` and `mean` are the same for all the `n` terms, and `sum(x)` is known from the mean. Both
sides are zero but for rounding. The left one also cancels the mean's own rounding, which shows
beside an `x` in f32, so `x` must have been widened from 16 bits. A sum along short rows stays,
since a kernel has those at hand.
"""

import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.graph import is_along_short_rows


def close(block: ir.Block) -> None:
    for op in walk.named(block, "stablehlo.reduce"):
        dimensions = _summed(op)
        if dimensions and not is_along_short_rows(op.operands[0].type.shape, dimensions):
            _close(op, dimensions)


def _summed(op: ir.Operation) -> tuple[int, ...]:
    """The dimensions of a sum in f32. Anything else has none."""
    name, attributes = decode.meaning_of(op)
    is_a_sum = name == "reduce" and attributes["reducer"] == "add"
    return attributes["dimensions"] if is_a_sum and _is_f32(op.result) else ()


def _is_f32(value: ir.Value) -> bool:
    return decode.array_type(value)[1] == dtypes.F32


def _close(op: ir.Operation, dimensions: Sequence[int]) -> None:
    value, is_negated, factors = op.operands[0], False, list[ir.Value]()
    while (name := decode.made_by(value)) in ("negate", "multiply"):
        operands = list(value.owner.operands)
        shared = [x for x in operands if _is_shared(x, dimensions)]
        if len(operands) - len(shared) != 1:
            return
        (value,) = (x for x in operands if x not in shared)
        is_negated, factors = is_negated != (name == "negate"), factors + shared
    if name != "subtract" or not factors or not _is_shared(value.owner.operands[1], dimensions):
        return
    x, mean = value.owner.operands
    total = _sum_behind(mean, dimensions)
    if total is None or total.operands[0] != x or not _is_widened(x):
        return
    count = math.prod(x.type.shape[d] for d in dimensions)
    with ir.InsertionPoint(op), op.location:
        result = stablehlo.subtract(
            total.result, stablehlo.multiply(_once(mean, op), build.full(count, total.result))
        )
        for factor in factors:
            result = stablehlo.multiply(result, _once(factor, op))
        frontend.replace(op, stablehlo.negate(result) if is_negated else result)
    flow.erase_if_unused(op)


def _is_shared(value: ir.Value, dimensions: Sequence[int]) -> bool:
    """Whether it is a broadcast along all of some dimensions."""
    shape = value.type.shape
    return all(shape[d] == 1 or flow.before_broadcasts(value, d) is None for d in dimensions)


def _sum_behind(mean: ir.Value, dimensions: Sequence[int]) -> ir.Operation | None:
    while decode.made_by(mean) in ("broadcast", "reshape", "divide", "multiply"):
        mean = mean.owner.operands[0]
    op = walk.owner(mean)
    return op if op and _summed(op) == dimensions else None


def _is_widened(x: ir.Value) -> bool:
    while decode.made_by(x) in ("reshape", "convert") and _is_f32(x):
        x = x.owner.operands[0]
    return decode.array_type(x)[1] in dtypes.HALVES


def _once(shared: ir.Value, total: ir.Operation) -> ir.Value:
    """A value that all the terms of a sum share, in the shape of that sum."""
    shape, dimensions = shared.type.shape, _summed(total)
    thin = [1 if d in dimensions else size for d, size in enumerate(shape)]
    op = walk.owner(shared)
    if op and op.name == "stablehlo.broadcast_in_dim":
        source, along = op.operands[0], list(op.attributes["broadcast_dimensions"])
        limits = [min(size, thin[d]) for size, d in zip(source.type.shape, along, strict=True)]
        source = stablehlo.slice(source, [0] * len(limits), limits, [1] * len(limits))
        shared = stablehlo.broadcast_in_dim(build.like(shared, thin), source, along)
    return build.reshaped(shared, total.result.type.shape)
