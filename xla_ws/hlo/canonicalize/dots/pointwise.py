"""Writes a dot that uses no element of its large operand twice as the arithmetic that it is.

    einsum("tv,tv->t", a, b)    ->    sum(a * b, -1)
    einsum("t,tv->tv", g, a)    ->    g[:, None] * a

Neither is work for the tensor cores. XLA rewrites both in the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, frontend, walk
from xla_ws.hlo.graph import Precision
from xla_ws.hlo.sharding import hints


class _Operand(NamedTuple):
    """One of a dot's two, with the dimensions of each kind in the dot's order."""

    value: ir.Value
    batch: list[int]
    contracted: list[int]
    free: list[int]

    @classmethod
    def of(cls, dot: ir.Operation, side: int) -> "_Operand":
        attributes, value = decode.dot_attributes(dot), dot.operands[side]
        batch, contracted = list(attributes.batch[side]), list(attributes.contracted[side])
        free = [d for d in range(value.type.rank) if d not in batch + contracted]
        return cls(value, batch, contracted, free)

    def untransposed(self) -> "_Operand":
        op = walk.owner(self.value)
        if op is None or op.name != "stablehlo.transpose":
            return self
        permutation = list(op.attributes["permutation"])
        kinds = self.batch, self.contracted, self.free
        return _Operand(op.operands[0], *([permutation[d] for d in kind] for kind in kinds))


def is_pointwise(dot: ir.Operation) -> bool:
    """Whether it is an inner product of rows, or multiplies an array by a smaller one."""
    attributes = decode.dot_attributes(dot)
    types = {decode.array_type(x)[1] for x in (*dot.operands, dot.result)}
    if attributes.pinned_by or attributes.rounds_to or attributes.precision == Precision.OTHER:
        return False
    if not types <= {*dtypes.HALVES, dtypes.F32}:
        return False
    free = [_Operand.of(dot, side).free for side in (0, 1)]
    return not any(free) if attributes.contracted[0] else not all(free)


def expand(dot: ir.Operation, behind_transposes: bool = False) -> ir.Value:
    """Replaces it. The product lies as the operand of higher rank does, or as its source does."""
    operands = [_Operand.of(dot, side) for side in (0, 1)]
    if behind_transposes:
        operands = [x.untransposed() for x in operands]
    large, small = sorted(operands, key=lambda x: -x.value.type.rank)
    with ir.InsertionPoint(dot), dot.location:
        value = _expanded(large, small, dot.result.type.element_type)
    hints.assign(value, hints.of(dot.result))
    frontend.replace(dot, value)
    dot.erase()
    return value


def _expanded(large: _Operand, small: _Operand, result: ir.Type) -> ir.Value:
    pairs = zip(small.batch + small.contracted, large.batch + large.contracted, strict=True)
    dimensions = [d for _, d in sorted(pairs)]
    element = ir.F32Type.get() if large.contracted else result
    value, factor = converted(large.value, element), converted(small.value, element)
    if dimensions != list(range(value.type.rank)):
        factor = stablehlo.broadcast_in_dim(value.type, factor, dimensions)
    value = stablehlo.multiply(value, factor)
    if large.contracted:
        value = build.reduce("add", value, build.scalar(0, element), sorted(large.contracted))
    return converted(_in_order(value, large.batch + large.free), result)


def _in_order(value: ir.Value, wanted: Sequence[int]) -> ir.Value:
    """Transposes a value whose dimensions have the `wanted` numbers, in ascending order."""
    permutation = [sorted(wanted).index(d) for d in wanted]
    return value if permutation == sorted(permutation) else stablehlo.transpose(value, permutation)


def converted(value: ir.Value, element: ir.Type) -> ir.Value:
    """A one-hot is converted straight from its booleans, so that a product with it is a select."""
    if value.type.element_type == element:
        return value
    if decode.made_by(value) == "convert":
        (source,) = value.owner.operands
        value = source if decode.array_type(source)[1] == dtypes.BOOL else value
    return stablehlo.convert(ir.RankedTensorType.get(value.type.shape, element), value)
