"""Takes the 16-bit rounding out of a module, to have a reference for its results."""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo, stablehlo

from xla_ws.dtypes import FP8
from xla_ws.hlo import build, decode, walk

_AS_WRITTEN = "stablehlo.constant", "stablehlo.bitcast_convert", "stablehlo.custom_call"
"""These operations keep their types. A bitcast, for one, makes floats of random bits."""


def widen(module: ir.Module) -> None:
    operations = walk.collected(module.operation)
    written = {op: [x.type for x in op.operands] for op in operations if op.name in _AS_WRITTEN}
    for op in operations:
        for value in (x for block in walk.blocks(op) for x in block.arguments):
            value.set_type(_wide(value.type))
        if op in written:
            _convert_around(op, written[op])
            continue
        for value in op.results:
            value.set_type(_wide(value.type))
        if op.name == "func.func":
            old = op.attributes["function_type"].value
            new = ir.FunctionType.get(*(list(map(_wide, x)) for x in (old.inputs, old.results)))
            op.attributes["function_type"] = ir.TypeAttr.get(new)
        elif op.name == "stablehlo.reduce_precision":
            op.result.replace_all_uses_with(op.operands[0])
        elif op.name in walk.ALL_DOTS:
            dialect = chlo if op.name == walk.CHLO_RAGGED_DOT else stablehlo
            highest = dialect.PrecisionAttr.get("HIGHEST")
            op.attributes["precision_config"] = ir.ArrayAttr.get([highest, highest])
            if "algorithm" in op.attributes:
                del op.attributes["algorithm"]
    for dot in (op for op in operations if op.name in walk.ALL_DOTS):
        _hide_fp8(dot)
    module.operation.verify()


def _hide_fp8(dot: ir.Operation) -> None:
    """XLA would multiply operands in fp8 as they are, and add them up in only 14 bits."""
    with ir.InsertionPoint(dot):
        for n, operand in enumerate(list(dot.operands)[:2]):
            if decode.array_type(operand)[1] in FP8:
                dot.operands[n] = stablehlo.optimization_barrier([build.in_f32(operand)])


def _convert_around(op: ir.Operation, operand_types: list[ir.Type]) -> None:
    for n, kind in enumerate(operand_types):
        if _wide(kind) != kind:
            op.operands[n] = stablehlo.convert(kind, op.operands[n], ip=ir.InsertionPoint(op))
    for value in (y for y in op.results if _wide(y.type) != y.type):
        wide = stablehlo.convert(_wide(value.type), value, ip=ir.InsertionPoint.after(op))
        value.replace_all_uses_except(wide, wide.owner.operation)


def _wide(kind: ir.Type) -> ir.Type:
    if isinstance(kind, ir.TupleType):
        return ir.TupleType.get_tuple([_wide(kind.get_type(n)) for n in range(kind.num_types)])
    is_array = isinstance(kind, ir.RankedTensorType)
    is_half = is_array and isinstance(kind.element_type, ir.BF16Type | ir.F16Type)
    return ir.RankedTensorType.get(kind.shape, ir.F32Type.get()) if is_half else kind
