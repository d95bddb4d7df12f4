"""Algebra on expressions. A rule holds for every value, NaN and the infinities among them."""

import dataclasses

from xla_ws import dtypes
from xla_ws.fusion.expression import Apply, Constant, Expression

type Pattern = str | float | tuple[Pattern, ...]

RULES: list[tuple[Pattern, tuple[str, ...]]] = [
    (("divide", 1.0, ("add", 1.0, ("exponential", ("negate", "x")))), ("logistic", "x")),
]
_COMMUTATIVE = {"add", "multiply"}


def simplified(expression: Expression) -> Expression:
    steps = list(expression.steps)
    for i, step in expression.of_type(Apply).items():
        if i in expression.rounded or not dtypes.is_float(step.dtype):
            continue
        for pattern, (op, *names) in RULES:
            if (bound := _match(expression, pattern, i, {})) is not None:
                steps[i] = dataclasses.replace(step, op=op, args=tuple(bound[n] for n in names))
    return Expression(tuple(steps), expression.results).pruned()


def _match(
    expression: Expression, pattern: Pattern, at: int, bound: dict[str, int]
) -> dict[str, int] | None:
    """`bound`, with the steps that the pattern's variables stand for; None if it does not match."""
    step = expression.steps[at]
    if isinstance(pattern, str):
        return {**bound, pattern: at} if bound.get(pattern, at) == at else None
    if not isinstance(pattern, tuple):
        return bound if isinstance(step, Constant) and step.literal == repr(pattern) else None
    if not isinstance(step, Apply) or step.op != pattern[0]:
        return None
    for args in (step.args, step.args[::-1]) if step.op in _COMMUTATIVE else (step.args,):
        found: dict[str, int] | None = bound
        for part, arg in zip(pattern[1:], args, strict=True):
            found = None if found is None else _match(expression, part, arg, found)
        if found is not None:
            return found
    return None
