"""Looks through the conversions to f32 that mixed-precision programs are full of."""

from collections.abc import Container

from xla_ws.dtypes import F32, DType
from xla_ws.fusion.ir.expression import Builder, Expression
from xla_ws.fusion.ir.instructions import Id, Instruction, Pointwise


def is_widening(instruction: Instruction) -> bool:
    """Whether it converts to f32, from whatever type."""
    is_convert = isinstance(instruction, Pointwise) and instruction.op == "convert"
    return is_convert and instruction.dtype == F32


def unwidened(expression: Expression | Builder, i: Id, only: Container[DType] | None = None) -> Id:
    """The value before any conversions to f32: `x` for `f32(x)`, and for `x` itself.

    With `only`, it looks through conversions from those types alone.
    """
    instruction = expression[i]
    if isinstance(instruction, Pointwise) and is_widening(instruction):
        (narrow,) = instruction.args
        if only is None or expression[narrow].dtype in only:
            return unwidened(expression, narrow, only)
    return i
