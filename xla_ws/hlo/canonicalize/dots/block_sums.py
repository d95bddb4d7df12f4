"""Makes one dot of a dot in 8 bits for each block of a sum, as qwix writes scales by blocks.

    (einsum("mbk,bkn->bmn", x8, w8) * x_scale * w_scale).sum(0)
    ->    einsum("mbk,bkn->mn", x8 * x_scale, w8 * w_scale)

The new operands are in bf16, so this is only for a sum that the program rounds to bf16.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.graph import VIEWS


class _Scale(NamedTuple):
    source: ir.Value
    dimensions: tuple[int, ...]
    """For each of its dimensions that is longer than one, that of the dot's result."""


def join(block: ir.Block) -> None:
    has_changed = False
    for dot in walk.named(block, "stablehlo.dot_general"):
        if all(decode.array_type(x)[1] in dtypes.EIGHT_BITS for x in dot.operands):
            has_changed |= _join(dot)
    if has_changed:
        flow.erase_unused(block)


def _join(dot: ir.Operation) -> bool:
    attributes, chain = decode.dot_attributes(dot), list(_scalings(dot))
    if not attributes.batch[0] or attributes.pinned_by or not _is_a_sum_in_bf16(chain[-1]):
        return False
    total = chain.pop()
    summed = list(total.attributes["dimensions"])
    products = (op for op in chain if op.name == "stablehlo.multiply")
    factors = [x for op in products for x in op.operands if walk.owner(x) not in (dot, *chain)]
    scales = [_scale(x) for x in factors]
    if max(summed, default=0) >= len(attributes.batch[0]) or not scales or None in scales:
        return False

    places = [_operand_dimensions(dot, side) for side in (0, 1)]
    lhs_scales = [x for x in scales if x and places[0].keys() >= set(x.dimensions)]
    rhs_scales = [x for x in scales if x and x not in lhs_scales]
    if not all(places[1].keys() >= set(x.dimensions) for x in rhs_scales):
        return False

    for side in (0, 1):
        _keep_rounding(dot.operands[side])
    batch = [[d for n, d in enumerate(x) if n not in summed] for x in attributes.batch]
    pairs = zip(attributes.batch, attributes.contracted, strict=True)
    contracted = [[*(x[n] for n in summed), *within] for x, within in pairs]
    with ir.InsertionPoint(total), dot.location:
        lhs, rhs = map(_dequantized, dot.operands, (lhs_scales, rhs_scales), places)
        numbers = stablehlo.DotDimensionNumbers.get(*batch, *contracted)
        joined = stablehlo.dot_general(build.like(lhs, total.result.type.shape), lhs, rhs, numbers)
        joined.owner.attributes[decode.PARTIAL_BYTES] = _size_in_bytes(dot.result)
        frontend.add(joined.owner.operation, frontend.inheritable([dot]))
        total.result.replace_all_uses_with(stablehlo.convert(total.result.type, joined))
    return True


def _keep_rounding(operand: ir.Value) -> None:
    """If no kernel takes the new dot, XLA would drop a conversion to fp8 with its widening."""
    while decode.made_by(operand) in VIEWS:
        operand = operand.owner.operands[0]
    if decode.made_by(operand) == "to_fp8":
        with ir.InsertionPoint.after(operand.owner), operand.owner.location:
            barrier = stablehlo.OptimizationBarrierOp([operand])
        operand.replace_all_uses_except(barrier.results[0], barrier.operation)


def _size_in_bytes(value: ir.Value) -> ir.Attribute:
    shape, dtype = decode.array_type(value)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), math.prod(shape) * dtype.itemsize)


def _scalings(op: ir.Operation) -> Iterator[ir.Operation]:
    """The products and conversions that are each the only use of the last, and what ends them."""
    while len(uses := list(op.result.uses)) == 1:
        op = uses[0].owner.operation
        yield op
        is_scaling = op.name in ("stablehlo.multiply", "stablehlo.convert")
        if not is_scaling or decode.array_type(op.result)[1] not in (dtypes.BF16, dtypes.F32):
            return
    yield op


def _is_a_sum_in_bf16(op: ir.Operation) -> bool:
    name, attributes = decode.meaning_of(op)
    if name != "reduce" or attributes["reducer"] != "add":
        return False
    users = [use.owner for use in op.result.uses]
    is_narrowed = all(x.name == "stablehlo.convert" and _is_bf16(x.result) for x in users)
    return is_narrowed or _is_bf16(op.result)


def _is_bf16(value: ir.Value) -> bool:
    return bool(decode.array_type(value)[1] == dtypes.BF16)


def _scale(factor: ir.Value) -> _Scale | None:
    broadcast = walk.owner(factor)
    if broadcast is None or broadcast.name != "stablehlo.broadcast_in_dim":
        return None
    source = broadcast.operands[0]
    places = zip(broadcast.attributes["broadcast_dimensions"], source.type.shape, strict=True)
    return _Scale(source, tuple(d for d, size in places if size > 1))


def _operand_dimensions(dot: ir.Operation, side: int) -> dict[int, int]:
    """For each dimension of the result that an operand has, its number there."""
    attributes = decode.dot_attributes(dot)
    batch, contracted = attributes.batch[side], attributes.contracted[side]
    free = [d for d in range(dot.operands[side].type.rank) if d not in (*batch, *contracted)]
    first = dot.result.type.rank - len(free) if side else len(batch)
    return dict(enumerate(batch)) | dict(enumerate(free, first))


def _dequantized(elements: ir.Value, scales: Sequence[_Scale], places: dict[int, int]) -> ir.Value:
    value = build.in_f32(elements)
    for source, dimensions in scales:
        own = [places[d] for d in dimensions]
        scale = build.reshaped(build.in_f32(source), [n for n in source.type.shape if n > 1])
        scale = stablehlo.transpose(scale, sorted(range(len(own)), key=own.__getitem__))
        scale = stablehlo.broadcast_in_dim(value.type, scale, sorted(own))
        value = stablehlo.multiply(value, scale)
    return stablehlo.convert(ir.RankedTensorType.get(value.type.shape, ir.BF16Type.get()), value)
