"""Builds small operations at the current insertion point."""

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo.sharding import hints


def like(value: ir.Value, shape: Sequence[int]) -> ir.Type:
    """The type of an array with the elements of `value` and another shape."""
    return ir.RankedTensorType.get(shape, value.type.element_type)


def scalar(number: float, element: ir.Type) -> ir.Value:
    return _splat(number, ir.RankedTensorType.get([], element))


def full(number: float, model: ir.Value, shape: Sequence[int] | None = None) -> ir.Value:
    """A constant with the element type of `model`, and by default its shape."""
    return _splat(number, model.type if shape is None else like(model, shape))


def _splat(number: float, array: ir.Type) -> ir.Value:
    element = array.element_type
    attribute = ir.IntegerAttr if isinstance(element, ir.IntegerType) else ir.FloatAttr
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(array, attribute.get(element, number)))


def compare(x: ir.Value, relation: str, y: ir.Value) -> ir.Value:
    return stablehlo.compare(x, y, stablehlo.ComparisonDirectionAttr.get(relation))


def within(x: ir.Value, start: int, stop: int) -> ir.Value:
    return stablehlo.and_(compare(x, "GE", full(start, x)), compare(x, "LT", full(stop, x)))


def pointwise_like(
    op: ir.Operation, shape: Sequence[int], operands: Sequence[ir.Value]
) -> ir.Value:
    """Applies a pointwise `op` to other operands. The result's sharding follows from theirs."""
    attributes = {name: op.attributes[name] for name in op.attributes if name != hints.RESULTS}
    return ir.Operation.create(op.name, [like(op.result, shape)], operands, attributes).result


def copy(op: ir.Operation, operands: Sequence[ir.Value], result: ir.Type | None = None) -> ir.Value:
    """An operation with one result and no region, on other operands. By default its type stays."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    return ir.Operation.create(op.name, [result or op.result.type], operands, attributes).result


def reduce(reducer: str, value: ir.Value, start: ir.Value, dimensions: Sequence[int]) -> ir.Value:
    kept = [size for d, size in enumerate(value.type.shape) if d not in dimensions]
    op = stablehlo.ReduceOp([like(value, kept)], [value], [start], list(dimensions))
    body = op.body.blocks.append(start.type, start.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([getattr(stablehlo, reducer)(*body.arguments)])
    return op.result


def scatter(
    reducer: str | None,
    whole: ir.Value,
    indices: ir.Value,
    part: ir.Value,
    numbers: ir.Attribute,
    unique_indices: ir.Attribute | None = None,
) -> ir.Value:
    """With no `reducer`, the part's elements replace those of the whole."""
    op = stablehlo.ScatterOp(
        [whole.type], [whole], indices, [part], numbers, unique_indices=unique_indices
    )
    body = op.update_computation.blocks.append(like(whole, []), like(whole, []))
    with ir.InsertionPoint(body):
        old, new = body.arguments
        stablehlo.return_([getattr(stablehlo, reducer)(old, new) if reducer else new])
    return op.result


def in_f32(value: ir.Value) -> ir.Value:
    return stablehlo.convert(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()), value)


def reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    return stablehlo.reshape(like(value, shape), value)


def part(value: ir.Value, dimension: int, start: int, stop: int) -> ir.Value:
    """Slices one dimension."""
    starts, limits = [0] * value.type.rank, list(value.type.shape)
    starts[dimension], limits[dimension] = start, stop
    return stablehlo.slice(value, starts, limits, [1] * len(starts))


def index(value: ir.Value, dimension: int, at: int) -> ir.Value:
    """Indexes one dimension, which the result then lacks."""
    kept = [size for d, size in enumerate(value.type.shape) if d != dimension]
    return reshaped(part(value, dimension, at, at + 1), kept)
