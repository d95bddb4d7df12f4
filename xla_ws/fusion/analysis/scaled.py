"""Marks the dots that XLA would run in TF32, for a kernel that runs them in scaled f16.

f16 has TF32's ten bits of mantissa, at twice the rate. It lacks the range, so each operand is first
multiplied by a power of two. `launch/scaled/` does that, and falls back where it is not enough.
"""

import dataclasses

from xla_ws.dtypes import BF16, F16, F32, I32, DType, is_float
from xla_ws.errors import Reason, Refusal
from xla_ws.fusion.analysis import dot_nodes, quantized
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Dot, Load
from xla_ws.hlo.graph import DotAttributes, Node, Precision
from xla_ws.options import Options

INTEGER_RESULT = Reason(
    "element-type", "its result is used as an integer, and this kernel sums in f32"
)


def applies(dot: Node, options: Options) -> bool:
    """Whether `dot` needs the accuracy and the range of TF32, and no more."""
    if not dot.is_dot or not dot_nodes.is_wide(dot):
        return False
    precision = dot.attributes["dot"].precision
    if precision == Precision.DEFAULT:
        return not options.narrow_float32
    return bool(precision == Precision.TF32)


def operand_type(dot: Node, options: Options) -> DType:
    """The type in which `dot` multiplies, scaled or not. Raises `Refusal` if there is none."""
    dot_nodes.check(dot)
    if applies(dot, options):
        return F16
    if quantized.is_direct_or_integer(dot):
        return widened_type(dot)
    attributes: DotAttributes = dot.attributes["dot"]
    stored = dot_nodes.stored_types(dot)
    if attributes.rounds_to is not None:
        return attributes.rounds_to
    if F32 not in stored:
        if len(stored) > 1:
            raise Refusal(
                "mixed-halves", "it mixes bf16 and f16: cast one operand to the other's type"
            )
        return stored.pop()
    if attributes.precision == Precision.OTHER:
        raise Refusal("dot-algorithm", "it asks for an algorithm in a type that kernels lack")
    if attributes.precision == Precision.F32:
        raise Refusal(
            "highest-precision",
            "it asks for more precision than TF32, which only attention's kernels give",
        )
    return BF16  # `narrow_float32` allows that.


def widened_type(dot: Node) -> DType:
    """For a dot in 8 bits, in a kernel that has no MMAs for those. bf16 holds them exactly."""
    if dot.dtype == I32 and not _is_only_read_as_floats(dot):
        raise Refusal(*INTEGER_RESULT)
    return BF16


def _is_only_read_as_floats(node: Node) -> bool:
    return all(
        _is_only_read_as_floats(x) if x.is_view else x.op == "convert" and is_float(x.dtype)
        for x in node.users
    )


def with_converted_operands(expression: Expression) -> Expression:
    """`expression`, with the operands of each `Dot` read from converted copies."""

    def converted(load: Load) -> Load:
        return dataclasses.replace(load, is_converted=True)

    dots = {
        i: dataclasses.replace(x, lhs=converted(x.lhs), rhs=converted(x.rhs))
        for i, x in expression.of_type(Dot).items()
    }
    return expression.with_instructions(dots)
