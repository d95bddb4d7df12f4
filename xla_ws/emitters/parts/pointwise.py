"""Gluon for the pointwise instructions of an expression. Registers hold 16-bit floats as f32."""

import math
import re

import numpy as np

from xla_ws import dtypes
from xla_ws.dtypes import DType, gluon_name
from xla_ws.emitters.ir.terms import Call, Value, call
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Dot, Id, Instruction, Load, Pointwise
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


def narrowed_in_pairs(value: Value, dtype: DType) -> Value:
    """Narrows a whole tile to 16 bits, with one instruction for each two values."""
    return call(f"to_{dtypes.short_name(dtype)}x2({{0}})", value)


def rounded(value: Value, dtype: DType) -> Value:
    if dtype == dtypes.BF16:
        return call("rounded_bf16({0})", value)
    return widened(narrowed(value, dtype), dtype) if dtype == dtypes.F16 else value


def rounded_dot(value: Value, dtype: DType) -> Value:
    """ptxas can move a plain conversion to f16 above the MMA's wait, if it pairs it up itself."""
    if dtype == dtypes.F16:
        return widened(narrowed_in_pairs(value, dtype), dtype)
    return rounded(value, dtype)


def constant(instruction: Constant) -> Value:
    literal, dtype = instruction.literal, instruction.dtype
    if dtypes.is_float(dtype) and not math.isfinite(float(literal)):
        literal = f"float({literal!r})"
    elif dtype.kind == "u":
        literal = str(int(literal) % 2 ** (8 * dtype.itemsize))
    return call(f"gl.full([], {literal}, {gluon_name(dtypes.in_registers(dtype))})")


def applied(expression: Expression, i: Id, args: list[Value]) -> Value:
    """The value of a `Pointwise` instruction, given those of its arguments."""
    instruction = expression[i]
    assert isinstance(instruction, Pointwise)
    op, dtype = instruction.op, instruction.dtype
    operands = [expression[arg] for arg in instruction.args]
    source = operands[0].dtype
    if op == "convert" and dtype == dtypes.F16 and isinstance(operands[0], Dot):
        return rounded_dot(args[0], dtype)
    if (op, source, dtype) == ("convert", dtypes.F32, dtypes.BF16) and _is_lone(expression, i):
        return rounded(args[0], dtype)  # A lone value's plain conversion has a quarter of the rate.
    if op == "convert":
        return converted(args[0], source, dtype)
    if op == "bitcast_convert":
        bits = narrowed(args[0], source)
        return widened(call(f"{{0}}.to({gluon_name(dtype)}, bitcast=True)", bits), dtype)
    if _shifts_a_scaled_exponent(expression, i):
        return call("difference({0}, {1})", *args)

    if ALL_OPS[op].literals:
        args = _with_literals(operands, args)
    template, _ = expression.template_and_cost(i)
    value = Call(_with_named_fields(template, instruction, source), tuple(args))
    is_rounded = i in expression.rounded and op not in _COPIES
    return rounded(value, dtype) if is_rounded else value


def _is_lone(expression: Expression, i: Id) -> bool:
    """Whether no store or MMA pairs this conversion with its neighbour's.

    That is so for a loaded value, and for a scaled sum in 8 bits that goes on into an epilogue.
    """
    instruction = expression[i]
    assert isinstance(instruction, Pointwise)
    if isinstance(expression[instruction.args[0]], Load):
        return True
    is_8_bit = any(x.lhs.dtype in dtypes.EIGHT_BITS for x in expression.of_type(Dot).values())
    return is_8_bit and i not in expression.results


def _with_literals(operands: list[Instruction], args: list[Value]) -> list[Value]:
    """Writes constants as bare numbers, unless no tensor would be left among the arguments."""
    if all(isinstance(operand, Constant) for operand in operands):
        return args
    return [
        call(operand.literal) if isinstance(operand, Constant) and _is_plain(operand) else arg
        for operand, arg in zip(operands, args, strict=True)
    ]


def _with_named_fields(template: str, instruction: Pointwise, source: DType) -> str:
    """Fills in a template's named fields, such as `{type}`, and leaves the numbered ones."""
    in_registers = dtypes.in_registers(source)
    bits = 8 * in_registers.itemsize
    fields = {
        "type": gluon_name(in_registers),
        "signed": f"gl.int{bits}",
        "unsigned": f"gl.uint{bits}",
        "bits": bits,
        "result": gluon_name(instruction.dtype),
        **dict(instruction.attributes),
    }
    return re.sub(r"\{(\D\w*)\}", lambda match: str(fields[match[1]]), template)


def _shifts_a_scaled_exponent(expression: Expression, i: Id) -> bool:
    """Whether it is the subtraction in `exp(logits * scale - maximum)`, which must be no FMA.

    The maximum is of the rounded products. From 1e9 on, their rounding overflows the exponential.
    """
    pointwise = expression.of_type(Pointwise)
    instruction = pointwise[i]
    if (instruction.op, instruction.dtype) != ("subtract", dtypes.F32):
        return False
    if not any(arg in pointwise and pointwise[arg].op == "multiply" for arg in instruction.args):
        return False
    if any(isinstance(expression[arg], Constant) for arg in instruction.args):
        return False
    return i in expression.upstream(j for j, x in pointwise.items() if x.op in EXPONENTIALS)


def converted(value: Value, source: DType, target: DType) -> Value:
    """A conversion that the program writes out, which always rounds."""
    if target == dtypes.BOOL:
        return call("{0} != 0", value)
    if dtypes.is_float(source) and not dtypes.is_float(target):
        limits = np.iinfo(target)
        return call(f"saturate({{0}}, {gluon_name(target)}, {limits.min}, {limits.max})", value)
    if source in (dtypes.I8, dtypes.U8) and dtypes.in_registers(target) == dtypes.F32:
        return call(f"bit_field_as_float({{0}}, 0, 8, {source == dtypes.I8})", value)
    if dtypes.in_registers(source) == target:
        return value
    return widened(_to(value, target), target)


def _to(value: Value, dtype: DType) -> Value:
    return call(f"{{0}}.to({gluon_name(dtype)})", value)


def _is_plain(instruction: Constant) -> bool:
    """Whether Triton reads the literal as this very f32."""
    if dtypes.in_registers(instruction.dtype) != dtypes.F32:
        return False
    limits, magnitude = np.finfo(np.float32), abs(float(instruction.literal))
    return instruction.literal == "0.0" or float(limits.tiny) <= magnitude <= float(limits.max)
