"""How fast a score can move with its dot, and so how far an error in the dot can move it.

q @ k.T * 0.125 + bias          has a slope of 0.125, whatever the bias
30 * tanh(q @ k.T / 30)         has a slope of 1
q @ k.T * temperature           has none that is known before the program runs
"""

import math

from xla_ws.dtypes import is_float
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Dot, Id, Pointwise

_NO_STEEPER = {
    "add",
    "subtract",
    "negate",
    "maximum",
    "minimum",
    "abs",
    "tanh",
    "kept",
    "convert",
    "as_written",
}
"""These move by no more than their arguments do together."""


def slope(expression: Expression, score: Id) -> float | None:
    """A bound on the derivative of `score` by the expression's first dot, if one is known."""
    dot = min(expression.of_type(Dot))
    slopes = {dot: 1.0}
    for i in sorted(expression.downstream([dot]) & expression.upstream([score]) - {dot}):
        slopes[i] = _of(expression, i, slopes)
    bound = slopes.get(score, 0.0)
    return bound if math.isfinite(bound) else None


def _of(expression: Expression, i: Id, slopes: dict[Id, float]) -> float:
    """A value that is rounded to 16 bits can jump, but no further than that rounding does."""
    x = expression[i]
    if not isinstance(x, Pointwise):
        return math.inf
    of_args = [slopes.get(arg, 0.0) for arg in x.args]
    match x.op, [expression[arg] for arg in x.args]:
        case "multiply", [Constant(value=factor), _] | [_, Constant(value=factor)]:
            return sum(of_args) * abs(factor)
        case "divide", [_, Constant(value=divisor)] if divisor:
            return of_args[0] / abs(divisor)
        case "select", _ if x.args[0] not in slopes:
            return max(of_args)
        case op, _ if op in _NO_STEEPER and is_float(x.dtype):
            return sum(of_args)
    return math.inf
