"""The pointwise operations that a kernel can evaluate: one row each, under its StableHLO name.

A row holds Gluon templates. `{0}`, `{1}` and `{2}` are the operands, in f32 if they are 16-bit
floats. `{type}`, `{signed}`, `{unsigned}` and `{bits}` describe the first operand's register type,
and any other field is an attribute of the operation. A bare function name is a helper from
`emitters/prelude.py`.

A CHLO operation with no row is expanded into these by StableHLO's own decomposition, as XLA does.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xla_ws import dtypes


@dataclass(frozen=True)
class Op:
    """An operation's template for each kind of operand that it takes, and what is known of it."""

    floats: str | None = None
    integers: str | None = None
    booleans: str | None = None
    cost: int = 1
    """Instruction issue slots for one element. A special-function instruction takes several."""
    bfloat16: tuple[str, int] | None = None
    """A faster template and its cost. Its relative error is lost in a bf16 result's rounding."""
    rounding_sensitive: bool = False
    """Rounding can decide the result, since it jumps or its domain has an edge. So all that leads
    to it is rounded as the program writes."""
    literals: bool = False
    """A float operand may be a Python literal."""
    lax: str | None = None
    """Its name in `jax.lax`. With one it can be handed back to XLA, for a block map or a vector."""

    @property
    def arity(self) -> int:
        template = self.floats or self.integers or ""
        return len(set(re.findall(r"\{\d\}", template)))

    def template(self, dtype: dtypes.DType) -> str | None:
        if dtypes.is_float(dtype):
            return self.floats
        return self.booleans if dtype == dtypes.BOOL else self.integers


def _any(template: str, **fields: Any) -> Op:
    return Op(template, template, template, **fields)


def _libdevice(function: str, cost: int, arity: int = 1, **fields: Any) -> Op:
    operands = ", ".join(f"{{{i}}}" for i in range(arity))
    return Op(f"libdevice.{function}({operands})", cost=cost, **fields)


RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
"""The values that a comparison's attribute `relation` can have."""

_ZERO_EXTENDED = "{0}.to({unsigned}).to(gl.int64)"

OPS: dict[str, Op] = {
    # Arithmetic
    "add": Op("{0} + {1}", "{0} + {1}", "{0} | {1}", literals=True, lax="add"),
    "subtract": Op("{0} - {1}", "{0} - {1}", literals=True, lax="sub"),
    "multiply": Op("{0} * {1}", "{0} * {1}", "{0} & {1}", literals=True, lax="mul"),
    "divide": Op("{0} / {1}", "quotient({0}, {1})", cost=12, literals=True, lax="div"),
    "remainder": Op(
        "libdevice.fmod({0}, {1})",
        "remainder({0}, {1})",
        cost=60,
        rounding_sensitive=True,
        lax="rem",
    ),
    "power": Op(
        "libdevice.pow({0}, {1})",
        "integer_power({0}, {1}, {bits})",
        cost=70,
        rounding_sensitive=True,
        lax="pow",
    ),
    "fma": Op("gl.fma({0}, {1}, {2})", lax="fma"),
    "square": Op("{0} * {0}", "{0} * {0}", lax="square"),
    "negate": Op("-{0}", "0 - {0}", lax="neg"),
    "abs": Op("gl.abs({0})", "gl.abs({0})", lax="abs"),
    "sign": Op("sign({0})", "sign({0})", cost=4, rounding_sensitive=True, lax="sign"),
    "maximum": Op(
        "maximum({0}, {1})", "gl.maximum({0}, {1})", "{0} | {1}", literals=True, lax="max"
    ),
    "minimum": Op(
        "minimum({0}, {1})", "gl.minimum({0}, {1})", "{0} & {1}", literals=True, lax="min"
    ),
    "clamp": Op(
        "minimum(maximum({1}, {0}), {2})",
        "gl.minimum(gl.maximum({1}, {0}), {2})",
        "({1} | {0}) & {2}",
        cost=2,
        lax="clamp",
    ),
    # Elementary and special functions
    "exponential": Op("gl.exp({0})", cost=10, lax="exp"),
    "exp2": _libdevice("exp2", 9, lax="exp2"),
    "logistic": Op(
        "1.0 / (1.0 + gl.exp(-{0}))", bfloat16=("fast_logistic({0})", 12), cost=22, lax="logistic"
    ),
    "tanh": Op("libdevice.tanh({0})", bfloat16=("fast_tanh({0})", 4), cost=20, lax="tanh"),
    "sqrt": _libdevice("sqrt", 14, rounding_sensitive=True, lax="sqrt"),
    "rsqrt": _libdevice("rsqrt", 10, rounding_sensitive=True, lax="rsqrt"),
    "cbrt": _libdevice("cbrt", 30),
    "exponential_minus_one": _libdevice("expm1", 25),
    "log": _libdevice("log", 25, rounding_sensitive=True, lax="log"),
    "log2": _libdevice("log2", 25, rounding_sensitive=True),
    "log_plus_one": _libdevice("log1p", 30, rounding_sensitive=True),
    "sine": _libdevice("sin", 40),
    "cosine": _libdevice("cos", 40),
    "tan": _libdevice("tan", 45),
    "atan2": _libdevice("atan2", 45, arity=2),
    "asin": _libdevice("asin", 25, rounding_sensitive=True),
    "acos": _libdevice("acos", 25, rounding_sensitive=True),
    "atan": _libdevice("atan", 25),
    "sinh": _libdevice("sinh", 30),
    "cosh": _libdevice("cosh", 25),
    "asinh": _libdevice("asinh", 50),
    "acosh": _libdevice("acosh", 50, rounding_sensitive=True),
    "atanh": _libdevice("atanh", 40, rounding_sensitive=True),
    "erf": Op("libdevice.erf({0})", bfloat16=("fast_erf({0})", 8), cost=25),
    "erfc": Op("libdevice.erfc({0})", bfloat16=("fast_erfc({0})", 12), cost=45),
    "erf_inv": _libdevice("erfinv", 30, rounding_sensitive=True),
    "lgamma": _libdevice("lgamma", 100, rounding_sensitive=True),
    # Rounding and conversion. The two conversions depend on a pair of types:
    # `emitters/parts/pointwise` writes them.
    "floor": _libdevice("floor", 8, rounding_sensitive=True, lax="floor"),
    "ceil": _libdevice("ceil", 8, rounding_sensitive=True),
    "round_nearest_even": _libdevice("rint", 8, rounding_sensitive=True),
    "round_nearest_afz": _libdevice("round", 10, rounding_sensitive=True),
    "reduce_precision": Op(
        "reduce_precision({0}, {unsigned}, {exponent_bits}, {mantissa_bits})",
        cost=12,
        rounding_sensitive=True,
    ),
    "convert": _any("{0}"),
    "bitcast_convert": _any("{0}", rounding_sensitive=True),
    # A conversion to fp8, which `hlo/decode` tells apart from the others.
    "to_fp8": Op("to_fp8({0}, {result})", cost=3),
    # Comparison and choice
    "compare": _any("{0} {relation} {1}", rounding_sensitive=True, literals=True),
    "compare_total_order": Op(
        "total_order({0}, {signed}) {relation} total_order({1}, {signed})",
        cost=7,
        rounding_sensitive=True,
    ),
    "is_finite": Op("gl.abs({0}) < float('inf')", rounding_sensitive=True, lax="is_finite"),
    "select": _any("gl.where({0}, {1}, {2})", lax="select"),
    # Bits
    "and": Op(None, "{0} & {1}", "{0} & {1}", lax="bitwise_and"),
    "or": Op(None, "{0} | {1}", "{0} | {1}", lax="bitwise_or"),
    "xor": Op(None, "{0} ^ {1}", "{0} ^ {1}", lax="bitwise_xor"),
    "not": Op(None, "~{0}", "~{0}", lax="bitwise_not"),
    "shift_left": Op(None, "gl.where({1}.to({unsigned}) < {bits}, {0} << {1}, 0)", cost=2),
    "shift_right_logical": Op(
        None,
        "gl.where({1}.to({unsigned}) < {bits}, {0}.to({unsigned}) >> {1}.to({unsigned}), 0)"
        ".to({type})",
        cost=2,
    ),
    "shift_right_arithmetic": Op(
        None,
        "({0}.to({signed}) >> gl.minimum({1}.to({unsigned}), {bits} - 1).to({signed})).to({type})",
        cost=2,
    ),
    "popcnt": Op(None, f"libdevice.popc({_ZERO_EXTENDED}).to({{type}})", cost=8),
    "count_leading_zeros": Op(
        None, f"(libdevice.clz({_ZERO_EXTENDED}) - (64 - {{bits}})).to({{type}})", cost=8
    ),
}

EXPONENTIALS = "exponential", "exp2"
ALL_OPS: dict[str, Op] = {
    **OPS,
    # Only the rewrites of an expression bring these in.
    "fast_exp2": Op("fast_exp2({0})", cost=4),
    # The identity. It marks the logits that are saved for a loss's gradient.
    "kept": _any("{0}", cost=0),
    # The identity. It has all that leads to it rounded as the program writes.
    "as_written": Op("{0}", cost=2, rounding_sensitive=True),
    # These two keep an f16's bits in an array of bf16.
    "f16_as_bf16": Op("{0}.to(gl.float16).to(gl.bfloat16, bitcast=True)", cost=0),
    "bf16_as_f16": Op("{0}.to(gl.bfloat16).to(gl.float16, bitcast=True).to(gl.float32)"),
    # A conversion to fp8 of a value that is clipped to its range.
    "saturate_to_fp8": Op("{0}.to({result})"),
    # Zero in the rows that are past the last group of a ragged dot, and elsewhere the identity.
    "in_group": Op("{0}"),
    # What a value loses when it is stored in 16 bits.
    "rounding_error": Op("difference({0}, {0}.to({stored}).to(gl.float32))", cost=3),
    # A dot of scaled operands times its unit. That is a power of two, so it can join any factor.
    "in_units": Op("{0} * {1}", lax="mul"),
    # A subtraction that is never made part of an FMA.
    "difference": Op("difference({0}, {1})"),
    # Some bits of a word, from the second operand's position up, as a number.
    "bit_field": Op(None, "bit_field({0}, {1}, {width}, {is_signed}).to({result})", cost=2),
    "bit_field_as_float": Op(None, "bit_field_as_float({0}, {1}, {width}, {is_signed})", cost=2),
    "from_fp8": Op(None, "{0}.to({format}, bitcast=True).to(gl.float16).to(gl.float32)", cost=2),
    "finite_abs": Op("gl.where(gl.abs({0}) < float('inf'), gl.abs({0}), 0.0)", cost=2),
}


def is_rounding_sensitive(op: str, result: dtypes.DType) -> bool:
    """A conversion is so if its result is an integer or a boolean."""
    return ALL_OPS[op].rounding_sensitive or (op == "convert" and not dtypes.is_float(result))
