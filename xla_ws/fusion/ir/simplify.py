"""Algebra on expressions. A rule holds for every value, NaN and the infinities among them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    Constant,
    Instruction,
    Operation,
    Reduction,
)

type Pattern = str | float | tuple[Pattern, ...]

RULES: list[tuple[Pattern, tuple[str, ...]]] = [
    (("divide", 1.0, ("add", 1.0, ("exponential", ("negate", "x")))), ("logistic", "x")),
]
_COMMUTATIVE = {"add", "multiply"}
_FOLDED: dict[str, Callable[..., Any]] = {
    "convert": np.positive,
    "negate": np.negative,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def simplified(expression: Expression) -> Expression:
    steps: list[Instruction] = []
    number: dict[int, int] = {}
    for i, step in enumerate(expression.instructions):
        if isinstance(step, Operation):
            if not isinstance(step, Reduction) and i not in expression.rounded:
                step = _rewritten(expression, i, step)
            step = dataclasses.replace(step, args=tuple(number[arg] for arg in step.args))
            if not isinstance(step, Reduction) and dtypes.is_float(step.dtype):
                step = _with_constants(step, steps, is_exact=i in expression.rounded)
        number[i] = len(steps)
        steps.append(step)
    return Expression(tuple(steps), tuple(number[i] for i in expression.results)).pruned()


def _rewritten(expression: Expression, at: int, step: Operation) -> Operation:
    for pattern, (op, *names) in RULES:
        if (bound := _match(expression, pattern, at, {})) is not None:
            return dataclasses.replace(step, op=op, args=tuple(bound[name] for name in names))
    return step


def _with_constants(step: Operation, steps: list[Instruction], is_exact: bool) -> Instruction:
    """Folds float constants, and multiplies by a constant divisor's reciprocal as XLA does."""
    known = [x.value if isinstance(x := steps[arg], Constant) else None for arg in step.args]
    if None not in known and step.op in _FOLDED:
        with np.errstate(all="ignore"):
            value = np.asarray(_FOLDED[step.op](*np.array(known, np.float64))).astype(step.dtype)
        return Constant(repr(float(value)), step.dtype)
    if step.op == "divide" and not is_exact and known[1] and 1e-30 < abs(known[1]) < 1e30:
        steps.append(Constant(repr(1 / known[1]), dtypes.in_registers(step.dtype)))
        return dataclasses.replace(step, op="multiply", args=(step.args[0], len(steps) - 1))
    return step


def _match(
    expression: Expression, pattern: Pattern, at: int, bound: dict[str, int]
) -> dict[str, int] | None:
    """`bound`, with the steps that the pattern's variables stand for; None if it does not match."""
    step = expression.instructions[at]
    if isinstance(pattern, str):
        return {**bound, pattern: at} if bound.get(pattern, at) == at else None
    if not isinstance(pattern, tuple):
        return bound if isinstance(step, Constant) and step.literal == repr(pattern) else None
    if not isinstance(step, Operation) or isinstance(step, Reduction) or step.op != pattern[0]:
        return None
    for args in (step.args, step.args[::-1]) if step.op in _COMMUTATIVE else (step.args,):
        found: dict[str, int] | None = bound
        for part, arg in zip(pattern[1:], args, strict=True):
            found = None if found is None else _match(expression, part, arg, found)
        if found is not None:
            return found
    return None
