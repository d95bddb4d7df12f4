"""Gluon for the arithmetic steps of an expression."""

import math
import re

import numpy as np

from xla_ws import dtypes
from xla_ws.dtypes import DType, gluon_name
from xla_ws.emitters.ir.terms import Call, Value, call
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Operation,
)
from xla_ws.pointwise import ALL_OPS, EXPONENTIALS

_COPIES = "as_written", "kept", "select"
"""Operations that give one of their operands, which is rounded already."""


def widened(value: Value, dtype: DType) -> Value:
    """From the type in memory to the type in registers."""
    if dtype == dtypes.BOOL:
        return call("{0} != 0", value)
    return _to(value, dtypes.F32) if dtype in dtypes.HALVES else value


def narrowed(value: Value, dtype: DType) -> Value:
    """From the type in registers to the type in memory."""
    unchanged = dtypes.in_registers(dtype) == dtypes.in_memory(dtype)
    return value if unchanged else _to(value, dtypes.in_memory(dtype))


def packed(value: Value, dtype: DType) -> Value:
    """Narrows a whole tile to 16 bits, in pairs."""
    return call(f"packed_{dtypes.short_name(dtype)}({{0}})", value)


def rounded(value: Value, dtype: DType) -> Value:
    if dtype == dtypes.BF16:
        return call("rounded_bf16({0})", value)
    return widened(narrowed(value, dtype), dtype) if dtype == dtypes.F16 else value


def rounded_product(value: Value, dtype: DType) -> Value:
    """ptxas can move a plain conversion to f16 above the MMA's wait, if it pairs it up itself."""
    return widened(packed(value, dtype), dtype) if dtype == dtypes.F16 else rounded(value, dtype)


def constant(step: Constant) -> Value:
    literal = step.literal
    if dtypes.is_float(step.dtype) and not math.isfinite(float(literal)):
        literal = f"float({literal!r})"
    elif step.dtype.kind == "u":
        literal = str(int(literal) % 2 ** (8 * step.dtype.itemsize))
    return call(f"gl.full([], {literal}, {gluon_name(dtypes.in_registers(step.dtype))})")


def applied(expression: Expression, number: int, args: list[Value]) -> Value:
    """The value of an `Operation` step, given those of its arguments."""
    step = expression.instructions[number]
    assert isinstance(step, Operation)
    operands = [expression.instructions[arg] for arg in step.args]
    source = operands[0].dtype
    if step.op == "convert" and step.dtype == dtypes.F16 and isinstance(operands[0], Dot):
        return rounded_product(args[0], step.dtype)
    if step.op == "convert":
        return converted(args[0], source, step.dtype)
    if step.op == "bitcast_convert":
        cast = call(f"{{0}}.to({gluon_name(step.dtype)}, bitcast=True)", narrowed(args[0], source))
        return widened(cast, step.dtype)
    if _shifts_a_scaled_exponent(expression, number):
        return call("difference({0}, {1})", *args)

    if ALL_OPS[step.op].literals and not all(isinstance(operand, Constant) for operand in operands):
        args = [
            call(x.literal) if isinstance(x, Constant) and _is_plain(x) else arg
            for x, arg in zip(operands, args, strict=True)
        ]
    bits = 8 * dtypes.in_registers(source).itemsize
    fields = {
        "type": gluon_name(dtypes.in_registers(source)),
        "signed": f"gl.int{bits}",
        "unsigned": f"gl.uint{bits}",
        "bits": bits,
        **dict(step.attributes),
    }
    template = expression.form(number)[0]
    value: Value = Call(re.sub(r"\{(\D\w*)\}", lambda m: str(fields[m[1]]), template), tuple(args))
    is_rounded = number in expression.rounded and step.op not in _COPIES
    return rounded(value, step.dtype) if is_rounded else value


def _shifts_a_scaled_exponent(expression: Expression, number: int) -> bool:
    """Whether it is the subtraction in `exp(logits * scale - maximum)`, which must be no FMA.

    The maximum is of the rounded products. From 1e9 on, their rounding overflows the exponential.
    """
    applied = expression.of_type(Operation)
    step = applied[number]
    if (step.op, step.dtype) != ("subtract", dtypes.F32):
        return False
    if not any(arg in applied and applied[arg].op == "multiply" for arg in step.args):
        return False
    if any(isinstance(expression.instructions[arg], Constant) for arg in step.args):
        return False
    return number in expression.upstream(i for i, x in applied.items() if x.op in EXPONENTIALS)


def converted(value: Value, source: DType, target: DType) -> Value:
    """A conversion that the program writes out always rounds."""
    if target == dtypes.BOOL:
        return call("{0} != 0", value)
    if dtypes.is_float(source) and not dtypes.is_float(target):
        limits = np.iinfo(target)
        return call(f"saturate({{0}}, {gluon_name(target)}, {limits.min}, {limits.max})", value)
    if dtypes.in_registers(source) == target:
        return value
    return widened(_to(value, target), target)


def _to(value: Value, dtype: DType) -> Value:
    return call(f"{{0}}.to({gluon_name(dtype)})", value)


def _is_plain(step: Constant) -> bool:
    """Whether Triton reads the literal as this very f32."""
    if dtypes.in_registers(step.dtype) != dtypes.F32:
        return False
    limits = np.finfo(np.float32)
    return step.literal == "0.0" or float(limits.tiny) <= abs(float(step.literal)) <= float(
        limits.max
    )
