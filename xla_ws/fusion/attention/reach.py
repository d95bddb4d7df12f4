"""How far the dot can move a score from the value that it has with the dot set to zero.

A finite penalty such as -1e9 hides a key only if no score can outweigh it. That holds for every
input if the penalty is beyond the reach of any dot. Otherwise it is checked at run time.

If `|q @ k.T|` is at most 1000, then

    q @ k.T * 0.125 + bias          moves by at most 125, whatever the bias
    30 * tanh(q @ k.T)              moves by at most 60, whatever the dot
"""

import math
from collections.abc import Callable
from typing import Any

from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import Constant, Dot, Id, Operation, Pointwise

_PASS_IT_ON = "add", "subtract", "maximum", "minimum", "select", "convert", "as_written"
"""These move by no more than their arguments do together."""
OPS = frozenset({"multiply", "tanh", *_PASS_IT_ON})
"""The operations through which the dot can be followed."""

_LARGEST_DOT = 1e37
"""Beyond this, a softmax's own differences are about to overflow f32."""

type Number = Any
"""A float, or a JAX scalar."""


def of_any_dot(expression: Expression, score: Id) -> float:
    """The reach when nothing is known of the inputs. It may be infinite."""

    def magnitude(i: Id) -> float:
        x = expression[i]
        return abs(x.value) if isinstance(x, Constant) else math.inf

    bound = reach(expression, score, _LARGEST_DOT, magnitude)
    return math.inf if math.isnan(bound) else bound


def reach(
    expression: Expression, score: Id, largest_dot: Number, magnitude: Callable[[Id], Number]
) -> Number:
    """`magnitude` bounds an instruction's absolute value with the dot set to zero.

    Only `OPS` may lie between the dot and the score, and no select's condition may depend on it.
    """
    from_dot = expression.downstream(expression.of_type(Dot)) & expression.upstream([score])
    moves: dict[Id, Number] = {}
    for i in sorted(from_dot):
        match expression[i]:
            case Dot():
                moves[i] = largest_dot
            case Pointwise(op="tanh"):
                moves[i] = 2.0
            case Pointwise(op="multiply", args=(a, b)):
                # (a + da) * (b + db) - a * b  =  da * b + db * a + da * db
                linear = [moves[x] * magnitude(y) for x, y in ((a, b), (b, a)) if x in from_dot]
                quadratic = moves[a] * moves[b] if a in from_dot and b in from_dot else 0.0
                moves[i] = sum(linear) + quadratic
            case Operation(args=args):
                moves[i] = sum(moves[arg] for arg in args if arg in from_dot)
    return moves.get(score, 0.0)
