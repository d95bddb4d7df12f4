"""Finds the steps that a score is a constant multiple of."""

from collections.abc import Iterator

from xla_ws import dtypes
from xla_ws.fusion.expression import Apply, Constant, Expression, Product

_WIDENING: tuple[object, ...] = "convert", dtypes.F32, []


def unscaled(expression: Expression, number: int) -> tuple[int, float] | None:
    """The product or the tanh that a step is a multiple of, and the positive factor.

    Such a score is moderate: it holds no fill, so one FMA can scale it and subtract its maximum.
    """
    for at, scale in _multiples(expression, number):
        step = expression.steps[at]
        is_rounded = isinstance(step, Apply) and step.op == "as_written"
        inner = expression.steps[step.args[0]] if isinstance(step, Apply) and is_rounded else step
        if isinstance(inner, Product) or (isinstance(step, Apply) and step.op == "tanh"):
            return (at, scale) if 1e-10 < scale < 1e4 else None
    return None


def factor(expression: Expression, number: int, of: int) -> float | None:
    """The positive constant by which a step is a multiple of another."""
    return dict(_multiples(expression, number)).get(of)


def _multiples(expression: Expression, number: int) -> Iterator[tuple[int, float]]:
    """The step itself, then each earlier one that it is a positive multiple of."""
    scale = 1.0
    while True:
        yield number, scale
        if not isinstance(step := expression.steps[number], Apply) or number in expression.rounded:
            return
        constants = [x for arg in step.args if isinstance(x := expression.steps[arg], Constant)]
        values = [constant.value for constant in constants]
        is_same = step.op == "kept" or (step.op, values) == ("add", [0])
        if step.op == "multiply" and len(values) == 1 and values[0] > 0:
            scale *= values[0]
        elif not is_same and (step.op, step.dtype, values) != _WIDENING:
            return
        (number,) = (arg for arg in step.args if expression.steps[arg] not in constants)
