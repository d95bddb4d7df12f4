"""Moves a scalar factor of the logits' gradient past a dot, so that all its dots read one array.

A head with a low-rank term, `x @ w + (x @ a) @ b * scale`, has both `g` and `g * scale` multiplied.

    (g * scale) @ b.T    ->    (g @ b.T) * scale

The new dot gives f32, so the result is rounded once, as before.
"""

import itertools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.canonicalize.losses import projections
from xla_ws.hlo.regions import edit
from xla_ws.hlo.sharding import hints


def move_past_dots(projection: ir.Operation) -> None:
    tile = projections.tile_of(projection)
    for dot in projections.readers(tile):
        if dot.name != "stablehlo.dot_general" or not _is_plain(dot):
            continue
        side = int(dot.operands[1] in tile)
        if (parts := _scaled(dot.operands[side])) and _is_multiplied(parts[0]):
            _move(dot, side, *parts)


def _is_plain(dot: ir.Operation) -> bool:
    types = {decode.array_type(x)[1] for x in (*dot.operands, dot.result)}
    is_free = not frontend.pin(dot) and "algorithm" not in dot.attributes
    return is_free and types <= {*dtypes.HALVES, dtypes.F32}


def _scaled(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The array and the scalar that `value` is the product of."""
    if decode.made_by(value) != "multiply":
        return None
    for array, factor in itertools.permutations(value.owner.operands):
        if decode.made_by(factor) == "broadcast" and not factor.owner.operands[0].type.rank:
            return array, factor.owner.operands[0]
    return None


def _is_multiplied(value: ir.Value) -> bool:
    """Whether some dot reads it as it is, or reads what it was converted from."""
    forms = [value, *value.owner.operands] if decode.made_by(value) == "convert" else [value]
    return any(op.name in walk.DOTS for x in forms for op in flow.users(x))


def _move(dot: ir.Operation, side: int, array: ir.Value, scalar: ir.Value) -> None:
    operands, product = list(dot.operands), dot.operands[side]
    operands[side] = array
    wide = ir.RankedTensorType.get(dot.result.type.shape, ir.F32Type.get())
    attributes = {name: dot.attributes[name] for name in dot.attributes}
    with ir.InsertionPoint(dot), dot.location:
        unscaled = ir.Operation.create(dot.name, [wide], operands, attributes).result
        factor = stablehlo.broadcast_in_dim(wide, build.in_f32(scalar), [])
        value = stablehlo.convert(dot.result.type, stablehlo.multiply(unscaled, factor))
    hints.assign(value, hints.of(dot.result))
    frontend.replace(dot, value)
    dot.erase()
    edit.prune([product])
