"""XLA hands a call a contiguous slice in place, wherever it starts. A kernel needs it aligned."""

import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.cards import ALIGNMENT
from xla_ws.closure import closure
from xla_ws.hlo import decode, flow, hints, walk

_IN_PLACE = "reshape", "transpose"


def operand(value: ir.Value) -> ir.Value:
    """Behind a barrier, which gives it a buffer of its own, if it may be an unaligned slice."""
    op = walk.owner(value)
    while op and _moves_nothing(op):
        op = walk.owner(op.operands[0])
    if op and op.name == "stablehlo.slice":
        return _apart(value, op.operands[0], op.result, list(op.attributes["start_indices"]))
    if op and op.name == "stablehlo.dynamic_slice":
        return _apart(value, op.operands[0], op.result, list(map(decode.splat, op.operands[1:])))
    return value


def result(value: ir.Value, replaced: ir.Value) -> ir.Value:
    """Likewise, if the value that it replaces may be written to an unaligned part of an array."""
    forms = closure([replaced], lambda x: (y.result for y in flow.users(x) if _moves_nothing(y)))
    for op in (op for form in forms for op in flow.users(form)):
        if op.name == "stablehlo.dynamic_update_slice" and op.operands[1] in forms:
            whole, part, *starts = op.operands
            return _apart(value, whole, part, list(map(decode.splat, starts)))
    return value


def _moves_nothing(op: ir.Operation) -> bool:
    return op.name in hints.CONSTRAINTS or decode.name_of(op) in _IN_PLACE


def _apart(
    value: ir.Value, whole: ir.Value, part: ir.Value, starts: Sequence[int | None]
) -> ir.Value:
    """A start that is None can be any."""
    (shape, dtype), (kept, _) = decode.array_type(whole), decode.array_type(part)
    offsets = (
        (1 if starts[d] is None else starts[d] or 0) * math.prod(shape[d + 1 :]) * dtype.itemsize
        for d in range(len(shape))
        if shape[d] != kept[d]
    )
    if not any(offset % ALIGNMENT for offset in offsets):
        return value
    with ir.InsertionPoint.after(value.owner):
        return stablehlo.OptimizationBarrierOp([value]).results[0]
