"""Algebra on expressions. A rule holds for every value, NaN and the infinities among them.

For example, `1 / (1 + exp(-x)) / sqrt(64)` becomes `logistic(x) * 0.125`. What must be rounded as
the program writes it keeps its operations, and only has its constants folded.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Builder, Expression, Rewriter, remembered
from xla_ws.fusion.ir.instructions import Constant, Id, Instruction, Pointwise

type Pattern = str | float | tuple[Pattern, ...]
"""A variable, a constant, or an operation's name followed by a pattern for each argument."""

type _Bindings = dict[str, Id]

RULES: list[tuple[Pattern, tuple[str, ...]]] = [
    (("divide", 1.0, ("add", 1.0, ("exponential", ("negate", "x")))), ("logistic", "x")),
]
"""Each pattern, with the operation on its variables that replaces it."""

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


@remembered
def simplified(expression: Expression) -> Expression:
    return expression.rewrite(_simplify).pruned()


def _simplify(new: Rewriter, i: Id, instruction: Instruction) -> Id | None:
    if not isinstance(instruction, Pointwise) or not dtypes.is_float(instruction.dtype):
        return None
    if constant := _folded(new, instruction):
        return new.add(constant)
    if saturating := _as_saturating(new, instruction):
        return new.add(saturating)
    if i in new.source.rounded:
        return None
    replacement = _by_a_rule(new, i, instruction) or _by_the_reciprocal(new, instruction)
    return None if replacement is None else new.add(replacement)


def _folded(new: Builder, instruction: Pointwise) -> Constant | None:
    values = [x.value for arg in instruction.args if isinstance(x := new[arg], Constant)]
    if instruction.op not in _FOLDED or len(values) < len(instruction.args):
        return None
    with np.errstate(all="ignore"):
        exact = _FOLDED[instruction.op](*np.array(values, np.float64))
        rounded = np.asarray(exact).astype(instruction.dtype)
    return Constant(repr(float(rounded)), instruction.dtype)


def _as_saturating(new: Builder, conversion: Pointwise) -> Pointwise | None:
    """A clip to the range of fp8 is what the conversion's instruction does anyway."""
    if conversion.op != "to_fp8":
        return None
    largest = float(jnp.finfo(conversion.dtype).max)
    (value,), missing = conversion.args, {("minimum", largest), ("maximum", -largest)}
    while missing and isinstance(clip := new[value], Pointwise):
        bounds = {(clip.op, x.value): a for a in clip.args if isinstance(x := new[a], Constant)}
        if len(bounds) != 1 or not bounds.keys() <= missing:
            return None
        missing -= bounds.keys()
        (value,) = set(clip.args).difference(bounds.values())
    return None if missing else dataclasses.replace(conversion, op="saturate_to_fp8", args=(value,))


def _by_the_reciprocal(new: Builder, instruction: Pointwise) -> Pointwise | None:
    """Multiplies by a constant divisor's reciprocal, as XLA does."""
    if instruction.op != "divide":
        return None
    dividend, divisor = instruction.args[0], new[instruction.args[1]]
    if not isinstance(divisor, Constant) or not 1e-30 < abs(divisor.value) < 1e30:
        return None
    reciprocal = Constant(repr(1 / divisor.value), dtypes.in_registers(instruction.dtype))
    return dataclasses.replace(instruction, op="multiply", args=(dividend, new.add(reciprocal)))


def _by_a_rule(new: Rewriter, i: Id, instruction: Pointwise) -> Pointwise | None:
    for pattern, (op, *variables) in RULES:
        if (bound := _match(new.source, pattern, i, {})) is not None:
            args = tuple(new.new_ids[bound[name]] for name in variables)
            return dataclasses.replace(instruction, op=op, args=args)
    return None


def _match(expression: Expression, pattern: Pattern, i: Id, bound: _Bindings) -> _Bindings | None:
    """`bound`, with what the pattern's variables stand for, if the pattern matches."""
    match pattern, expression[i]:
        case str(variable), _ if bound.get(variable, i) == i:
            return {**bound, variable: i}
        case float(value), Constant(literal=literal) if literal == repr(value):
            return bound
        case (name, *parts), Pointwise(op=op, args=args) if name == op:
            found = _match_each(expression, parts, args, bound)
            if found is None and op in _COMMUTATIVE:
                return _match_each(expression, parts, args[::-1], bound)
            return found
    return None


def _match_each(
    expression: Expression, patterns: list[Pattern], args: tuple[Id, ...], bound: _Bindings
) -> _Bindings | None:
    for pattern, arg in zip(patterns, args, strict=True):
        if (found := _match(expression, pattern, arg, bound)) is None:
            return None
        bound = found
    return bound
