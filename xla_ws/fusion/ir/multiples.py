"""Finds the steps that a score is a constant multiple of."""

from collections.abc import Iterator

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Constant,
    Operation,
)

_WIDENING: tuple[object, ...] = "convert", dtypes.F32, []


def factor(expression: Expression, number: int, of: int) -> float | None:
    """The positive constant by which a step is a multiple of another."""
    return dict(multiples(expression, number)).get(of)


def multiples(expression: Expression, number: int) -> Iterator[tuple[int, float]]:
    """The step itself, then each earlier one that it is a positive multiple of."""
    scale = 1.0
    while True:
        yield number, scale
        if (
            not isinstance(step := expression.instructions[number], Operation)
            or number in expression.rounded
        ):
            return
        constants = [
            x for arg in step.args if isinstance(x := expression.instructions[arg], Constant)
        ]
        values = [constant.value for constant in constants]
        is_same = step.op == "kept" or (step.op, values) == ("add", [0])
        if step.op == "multiply" and len(values) == 1 and values[0] > 0:
            scale *= values[0]
        elif not is_same and (step.op, step.dtype, values) != _WIDENING:
            return
        (number,) = (arg for arg in step.args if expression.instructions[arg] not in constants)
