"""Writes the dots by which an einsum applies labels to logits as the arithmetic that they are.

    einsum("tv,tv->t", labels, s)    ->    sum(labels * s, -1)
    einsum("t,tv->tv", g, labels)    ->    g[:, None] * labels

The second is the gradient of the first. Neither uses an element of the large operand twice, so
neither is work for the tensor cores. XLA rewrites both in the same way.
"""

from collections.abc import Iterable, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, frontend, walk
from xla_ws.hlo.canonicalize.losses import projections
from xla_ws.hlo.graph import DotAttributes, Precision
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure


def expand(projection: ir.Operation) -> None:
    """Each dot that is expanded can bring another next to the logits."""
    while dot := next(filter(_is_pointwise, _dots_beside(projection)), None):
        with ir.InsertionPoint(dot), dot.location:
            value = _expanded(dot)
        hints.assign(value, hints.of(dot.result))
        frontend.replace(dot, value)
        dot.erase()


def _dots_beside(projection: ir.Operation) -> list[ir.Operation]:
    """The other dots that read its tile, or give an array of that size which joins the tile."""
    tile, size = projections.tile_of(projection), decode.size(projection.result)

    def earlier(value: ir.Value) -> Iterable[ir.Value]:
        op = walk.owner(value)
        return op.operands if op and projections.is_elementwise(op) else ()

    joining = (x for x in closure(tile, earlier) if 4 * decode.size(x) > size)
    beside = (*projections.readers(tile), *filter(None, map(walk.owner, joining)))
    return [op for op in beside if op.name in walk.DOTS and op != projection]


def _is_pointwise(dot: ir.Operation) -> bool:
    """Whether it is an inner product of rows, or multiplies an array by a smaller one."""
    attributes = decode.dot_attributes(dot)
    types = {decode.array_type(x)[1] for x in (*dot.operands, dot.result)}
    if attributes.pinned_by or attributes.rounds_to or attributes.precision == Precision.OTHER:
        return False
    if not types <= {*dtypes.HALVES, dtypes.F32}:
        return False
    free = [_free_dimensions(dot, attributes, side) for side in (0, 1)]
    return not any(free) if attributes.contracted[0] else not all(free)


def _free_dimensions(dot: ir.Operation, attributes: DotAttributes, side: int) -> list[int]:
    shared = attributes.batch[side] + attributes.contracted[side]
    return [d for d in range(dot.operands[side].type.rank) if d not in shared]


def _expanded(dot: ir.Operation) -> ir.Value:
    """The product lies as the operand of higher rank does, and is then summed and transposed."""
    attributes = decode.dot_attributes(dot)
    side = int(dot.operands[1].type.rank > dot.operands[0].type.rank)
    large, small = dot.operands[side], dot.operands[1 - side]
    shared = [attributes.batch[n] + attributes.contracted[n] for n in (side, 1 - side)]
    dimensions = [d for _, d in sorted(zip(shared[1], shared[0], strict=True))]
    summed = sorted(attributes.contracted[side])

    element = ir.F32Type.get() if summed else dot.result.type.element_type
    large, small = converted(large, element), converted(small, element)
    if dimensions != list(range(large.type.rank)):
        small = stablehlo.broadcast_in_dim(large.type, small, dimensions)
    value = stablehlo.multiply(large, small)
    if summed:
        value = build.reduce("add", value, build.scalar(0, element), summed)

    wanted = [*attributes.batch[side], *_free_dimensions(dot, attributes, side)]
    return converted(_in_order(value, wanted), dot.result.type.element_type)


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
