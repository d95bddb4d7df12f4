"""Values that are the same all along a row, and so can be computed once for it."""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, flow


def is_uniform(value: ir.Value, dimension: int) -> bool:
    return not value.type.rank or flow.before_broadcasts(value, dimension) is None


def without(value: ir.Value, dimension: int) -> ir.Value:
    """Rebuilds a broadcast without `dimension`, along which it only repeats its operand."""
    shape = value.type.shape
    if not shape:
        return value
    if shape.pop(dimension) == 1:
        return build.reshaped(value, shape)
    op = value.owner.operation
    inner, dimensions = op.operands[0], list(op.attributes["broadcast_dimensions"])
    if dimension in dimensions:
        inner = without(inner, dimensions.index(dimension))
    kept = [d - 1 if d > dimension else d for d in dimensions if d != dimension]
    return stablehlo.broadcast_in_dim(build.like(value, shape), inner, kept)
