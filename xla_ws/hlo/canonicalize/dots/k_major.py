"""Writes out the transpose that a dot in 8 bits needs of an operand which the block quantizes.

The tensor cores read 8 bits only along the sum, so a weight's gradient needs its activations
transposed. As an operation of its own, the transpose can join the kernel that quantizes them.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.dtypes import EIGHT_BITS
from xla_ws.hlo import decode, frontend, walk


def transpose_operands(block: ir.Block) -> None:
    transposes: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    for dot in walk.named(block, "stablehlo.dot_general"):
        if any(decode.array_type(x)[1] not in EIGHT_BITS for x in dot.operands):
            continue
        for side in () if frontend.pin(dot) else (0, 1):
            operand, order = dot.operands[side], _k_major_order(dot, side)
            if not order or order[-1] == len(order) - 1 or not _is_quantized_in(operand, block):
                continue
            if (operand, order) not in transposes:
                with ir.InsertionPoint.after(operand.owner), operand.owner.location:
                    transposes[operand, order] = stablehlo.transpose(operand, order)
            _read_transposed(dot, side, transposes[operand, order], order)


def _k_major_order(dot: ir.Operation, side: int) -> tuple[int, ...]:
    """The operand's dimensions, with those that are summed last."""
    contracted = decode.dot_attributes(dot).contracted[side]
    return tuple(sorted(range(dot.operands[side].type.rank), key=lambda d: d in contracted))


def _is_quantized_in(operand: ir.Value, block: ir.Block) -> bool:
    return (
        decode.made_by(operand) in ("to_fp8", "convert") and operand.owner.operation.block == block
    )


def _read_transposed(dot: ir.Operation, side: int, value: ir.Value, order: tuple[int, ...]) -> None:
    attributes = decode.dot_attributes(dot)
    batch, contracted = list(attributes.batch), list(attributes.contracted)
    for dimensions in (batch, contracted):
        dimensions[side] = tuple(map(order.index, dimensions[side]))
    dot.operands[side] = value
    dot.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*batch, *contracted)
