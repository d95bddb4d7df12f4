"""How far the dot can move a score from the value that it has with the dot set to zero.

A finite penalty such as -1e9 hides a key only if no score can outweigh it. That holds for every
input if the penalty is beyond the reach of any product. Otherwise it is checked at run time.
"""

import math
from collections.abc import Callable
from typing import Any

from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Operation,
)

LARGEST_PRODUCT = 1e37
"""Beyond this, a softmax's own differences are about to overflow f32."""

type Number = Any
"""A float, or a JAX scalar."""


def of_any_product(expression: Expression, score: int) -> float:
    def magnitude(number: int) -> float:
        step = expression.instructions[number]
        return abs(step.value) if isinstance(step, Constant) else math.inf

    bound = reach(expression, score, LARGEST_PRODUCT, magnitude)
    return math.inf if math.isnan(bound) else bound


def reach(
    expression: Expression, score: int, product: Number, magnitude: Callable[[int], Number]
) -> Number:
    """`product` bounds the dot. `magnitude` bounds a step with the dot set to zero.

    The score may use the dot only in the operations that `masks` follows.
    """
    moving = expression.downstream(expression.of_type(Dot)) & expression.upstream([score])
    bounds: dict[int, Number] = {}
    for i in sorted(moving):
        step = expression.instructions[i]
        if not isinstance(step, Operation):
            bounds[i] = product
        elif step.op == "tanh":
            bounds[i] = 2.0
        elif step.op == "multiply":
            a, b = step.args
            terms = [bounds[x] * magnitude(y) for x, y in ((a, b), (b, a)) if x in moving]
            both = bounds[a] * bounds[b] if {a, b} <= moving else 0.0
            bounds[i] = sum(terms) + both
        else:
            bounds[i] = sum(bounds[arg] for arg in step.args if arg in moving)
    return bounds.get(score, 0.0)
