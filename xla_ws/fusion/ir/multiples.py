"""Finds the values that another is a positive constant multiple of.

`f32(x * 2) * 0.25` is one times itself, 0.25 times `f32(x * 2)` and `x * 2`, and 0.5 times `x`.
"""

from collections.abc import Iterator

from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Id, Pointwise
from xla_ws.fusion.ir.widening import is_widening


def factor(expression: Expression, i: Id, of: Id) -> float | None:
    """The positive constant by which one value is a multiple of another, if there is one."""
    return dict(multiples(expression, i)).get(of)


def multiples(expression: Expression, i: Id) -> Iterator[tuple[Id, float]]:
    """The value itself, then each earlier one that it is a multiple of, with the factor."""
    scale = 1.0
    yield i, scale
    while (scaling := _as_scaling(expression, i)) is not None:
        i, by = scaling
        scale *= by
        yield i, scale


def _as_scaling(expression: Expression, i: Id) -> tuple[Id, float] | None:
    """The argument that an instruction merely scales, and the factor. Rounding is no scaling."""
    instruction = expression[i]
    if not isinstance(instruction, Pointwise) or i in expression.rounded:
        return None
    args = [(arg, expression[arg]) for arg in instruction.args]
    variables = [arg for arg, x in args if not isinstance(x, Constant)]
    constants = [x.value for _, x in args if isinstance(x, Constant)]
    match instruction.op, variables, constants:
        case "multiply", [value], [constant] if constant > 0:
            return value, constant
        case "add", [value], [0]:
            return value, 1
        case op, [value], [] if op == "kept" or is_widening(instruction):
            return value, 1
    return None
