"""Marks the dots that XLA would run in TF32, for a kernel that runs them in scaled f16.

f16 has TF32's ten bits of mantissa, at twice the rate. It lacks the range, so each operand is first
multiplied by a power of two. `launch/scaled/` does that, and falls back where it is not enough.
"""

import dataclasses
from collections.abc import Container, Iterable

from xla_ws.dtypes import BF16, F16, F32, DType, is_float
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Dot, Load
from xla_ws.fusion.spec import Fusion
from xla_ws.hlo.graph import JOINS, TRANSFERS, DotAttributes, Node, Precision
from xla_ws.options import Options
from xla_ws.pointwise import EXPONENTIALS
from xla_ws.utils.closure import closure

_LOGARITHMS = "log", "log2"
_AWAY_FROM_ZERO = *EXPONENTIALS, "add", "subtract", "logistic", "cosine", "cosh", "erfc"
"""The operations whose result is not small just because an operand is."""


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


def check_uses(fusion: Fusion) -> None:
    """Raises `Refusal` if it is in scaled f16, and the program magnifies its least elements.

    Its dots must be those of the original graph, in which no other fusion hides their users.
    """
    for dot in fusion.dots if fusion.spec.is_scaled else ():
        if use := _magnifying_use(dot):
            raise Refusal(
                "magnified-result",
                f"the program {use} its f32 result, whose least elements f16 may lose",
            )


def _magnifying_use(dot: Node) -> str | None:
    """What the program does that shows all the digits of an element near zero.

    Only a logarithm counts after a sum. A divisor such as `sqrt(v) + eps` or `1 + abs(y)` is kept
    away from zero by it.
    """
    if any(x.op in _LOGARITHMS for x in _elementwise_after(dot, stop=EXPONENTIALS)):
        return "takes the logarithm of"
    for value in _elementwise_after(dot, stop=_AWAY_FROM_ZERO):
        for user in value.users:
            if user.op == "divide" and user.operands[1] is value:
                return "divides by"
            if user.op == "rsqrt" or _is_steep_power(user, value):
                return "takes a negative or fractional power of"
    return None


def _elementwise_after(dot: Node, stop: Container[str]) -> Iterable[Node]:
    """`dot`, and the floats that follow from its single elements by no operation in `stop`."""

    def passes(x: Node) -> bool:
        only_moves = x.is_view or x.op in JOINS or x.op in TRANSFERS or x.reduces_nothing
        return (only_moves or x.is_pointwise) and is_float(x.dtype) and x.op not in stop

    return closure([dot], lambda node: filter(passes, node.users))


def _is_steep_power(node: Node, base: Node) -> bool:
    """Whether it raises `base` to an exponent that may be under one, and so is steep at zero."""
    if node.op != "power" or node.operands[0] is not base:
        return False
    exponent = _constant(node.operands[1])
    return exponent is None or exponent < 1


def _constant(node: Node) -> float | None:
    """The value of all its elements, if that is known. A power's gradient subtracts one from it."""
    if node.is_view or node.op == "convert":
        return _constant(node.operands[0])
    if node.op == "subtract":
        x, y = map(_constant, node.operands)
        return None if x is None or y is None else x - y
    return float(node.attributes["value"]) if node.op == "constant" else None


def with_converted_operands(expression: Expression) -> Expression:
    """`expression`, with the operands of each `Dot` read from converted copies."""

    def converted(load: Load) -> Load:
        return dataclasses.replace(load, is_converted=True)

    dots = {
        i: dataclasses.replace(x, lhs=converted(x.lhs), rhs=converted(x.rhs))
        for i, x in expression.of_type(Dot).items()
    }
    return expression.with_instructions(dots)
