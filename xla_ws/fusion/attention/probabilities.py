"""Whether an attention's weights can be rounded to 16 bits before they are normalized.

In f16, `exp(s - top)` can: its greatest element is one, so what underflows does not count. A mask
or a factor that comes after the maximum may take that element away, and leave only ones that
underflow. Then nothing may scale the row up again, as a second normalization does.
"""

from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.attention.masks import choices
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Iota,
    Load,
    Operation,
    Probability,
    Reduction,
    Sum,
)

type Condition = tuple[int, bool]


@dataclass(frozen=True)
class Weighted:
    """A weight, times some steps, and cleared unless some conditions hold."""

    factors: frozenset[int] = frozenset()
    conditions: frozenset[Condition] = frozenset()


def fit_f16(expression: Expression, weight: int, contraction: int) -> bool:
    folds = expression.of_type(Reduction)
    score = folds[weight].args[0]
    masks = {(c, keeps) for c, keeps, _, _ in choices(expression, _unwidened(expression, score))}

    def keeps_the_top(fold: Reduction) -> bool:
        tile = weighted(expression, fold.args[0], weight)
        return not tile.factors and tile.conditions <= masks

    if keeps_the_top(folds[contraction]):
        return True
    factors = weighted(expression, folds[contraction].args[0], weight).factors
    types = {expression.instructions[_unwidened(expression, i)].dtype for i in factors}
    outputs = expression.downstream([contraction]).intersection(expression.results)
    finish = (expression.instructions[i] for i in expression.upstream(outputs, stop=folds))
    return (
        types <= {dtypes.F16, dtypes.BOOL}
        and all(map(keeps_the_top, expression.of_type(Sum).values()))
        and not any(isinstance(x, Load | Iota) and x.dtype != dtypes.BOOL for x in finish)
    )


def cannot_cancel(expression: Expression, tile: int) -> bool:
    """Whether a tile is a softmax's weights, at most masked. A factor may have either sign."""
    return any(not weighted(expression, tile, x).factors for x in expression.of_type(Probability))


def weighted(expression: Expression, number: int, weight: int) -> Weighted:
    step = expression.instructions[number]
    if number == weight:
        return Weighted()
    if weight in expression.upstream([number]):
        for condition, keeps, kept, other in choices(expression, number):
            if other.value == 0:
                inner = weighted(expression, kept, weight)
                return Weighted(inner.factors, inner.conditions | {(condition, keeps)})
        if isinstance(step, Operation) and step.op == "multiply":
            a, b = (weighted(expression, arg, weight) for arg in step.args)
            return Weighted(a.factors | b.factors, a.conditions | b.conditions)
    return Weighted(frozenset({number}))


def _unwidened(expression: Expression, number: int) -> int:
    while isinstance(step := expression.instructions[number], Operation) and step.op == "convert":
        if step.dtype != dtypes.F32:
            break
        number = step.args[0]
    return number
