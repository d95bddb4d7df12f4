"""Prepares the decomposition of `jax.lax.scaled_dot`, which multiplies each operand by its scales.

It repeats a scale over its block, and only then converts it. No kernel reads the e8m0 that scales
are usually stored in, so the conversion moves to where there is still one for each block.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import flow, walk

COMPOSITE = "xla.scaled_dot"


def convert_scales_first(function: ir.Operation) -> None:
    (block,) = walk.blocks(function)
    for conversion in walk.named(block, "stablehlo.convert"):
        with ir.InsertionPoint(conversion), conversion.location:
            early = _converted(conversion.operands[0], conversion.result.type.element_type)
        conversion.result.replace_all_uses_with(early)
    flow.erase_unused(block)


def _converted(value: ir.Value, element: ir.Type) -> ir.Value:
    wanted = ir.RankedTensorType.get(value.type.shape, element)
    view = walk.owner(value)
    if view is None or view.name not in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
        return stablehlo.convert(wanted, value)
    attributes = {name: view.attributes[name] for name in view.attributes}
    operand = _converted(view.operands[0], element)
    return ir.Operation.create(view.name, [wanted], [operand], attributes).result
