"""An expression without its roundings, its identities and the order of its steps.

Keys are read from this form, so that they hold when a fusion's expression is spelled otherwise.
"""

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from xla_ws import dtypes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Index
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Constant,
    Dot,
    Iota,
    Load,
    Probability,
    Reduction,
    ShiftedScore,
)
from xla_ws.utils.closure import closure

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
REDUCTIONS = "sum", "amax", "any", "peak", "contraction"

_ROUNDINGS = "convert", "as_written", "kept", "reduce_precision", "f16_as_bf16", "bf16_as_f16"
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
}
_NEUTRAL = {"add": 0, "multiply": 1, "or": 0, "and": 1, "maximum": -math.inf, "minimum": math.inf}


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is a pointwise operation, a relation, a reduction, `dot`, `load`, `iota` or `constant`.

    A `dot` multiplies two loads. A `contraction` multiplies a tile with a load.
    """

    op: str
    args: tuple["Term", ...] = ()
    value: float | None = None
    """Of a constant."""
    dtype: str = ""
    """Of a load."""
    layout: str = ""
    """Of a load or an iota, if it is known."""
    is_tile: bool = False
    """It follows from a dot, element for element."""


def upstream(roots: Iterable[Term]) -> list[Term]:
    return list(closure(roots, lambda term: term.args, sys.maxsize))


class Terms:
    """Makes terms in their simplest form. Equal terms are one object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def leaf(self, identity: Hashable, term: Term) -> Term:
        return self._made.setdefault((term.op, identity), term)

    def constant(self, value: float) -> Term:
        return self.leaf(value, Term("constant", value=float(value)))

    def apply(self, op: str, *args: Term) -> Term:
        if simpler := self._simpler(op, args):
            return simpler
        is_tile = op == "dot" or (op not in REDUCTIONS and any(arg.is_tile for arg in args))
        return self._made.setdefault((op, args), Term(op, args, is_tile=is_tile))

    def _simpler(self, op: str, args: tuple[Term, ...]) -> Term | None:
        values = [arg.value for arg in args]
        if op in _ROUNDINGS:
            return args[0]
        if None not in values and op not in REDUCTIONS:
            return self.constant(_ARITHMETIC[op](*values) if op in _ARITHMETIC else math.nan)
        if op in _NEUTRAL and _NEUTRAL[op] in values:
            return args[1 - values.index(_NEUTRAL[op])]
        match op, args:
            case "subtract", (x, Term(value=0)):
                return x
            case "select", (condition, Term(value=1), Term(value=0)):
                return condition
            case "select", (Term("constant", value=holds), first, second):
                return first if holds else second
            case "square", (x,):
                return self.apply("multiply", x, x)
            case "clamp", (low, x, high):
                return self.apply("minimum", self.apply("maximum", x, low), high)
            case "divide", (numerator, denominator):
                return self._logistic(numerator, denominator)
            case _, (Term("select", (condition, first, second)), bound) if op in RELATIONS:
                return self._comparison_of_fills(op, condition, first, second, bound)
        return None

    def _logistic(self, numerator: Term, denominator: Term) -> Term | None:
        """JAX lowers it as `1 / (1 + exp(-x))`, or in a form with `exp(-abs(x))`."""
        match denominator.op, denominator.args:
            case "add", (Term(value=1), power) | (power, Term(value=1)):
                pass
            case _:
                return None
        match numerator, power:
            case Term(value=1), Term("exponential", (Term("negate", (x,)),)):
                return self.apply("logistic", x)
            case Term("select"), Term("exponential", (Term("negate", (Term("abs", (x,)),)),)):
                return self.apply("logistic", x) if power in numerator.args else None
        return None

    def _comparison_of_fills(self, relation: str, condition: Term, *constants: Term) -> Term | None:
        """A mask can be made into a penalty, and by a comparison into a mask again."""
        first, second, bound = (term.value for term in constants)
        if None in (first, second, bound):
            return None
        holds = RELATIONS[relation](first, bound)
        if holds == RELATIONS[relation](second, bound):
            return None
        return condition if holds else self.apply("not", condition)


def of_steps(expression: Expression, layout: Callable[[Index], str]) -> list[Term]:
    """The term of each step."""
    made, terms = Terms(), list[Term]()

    def load(step: Load) -> Term:
        term = Term("load", dtype=dtypes.short_name(step.dtype), layout=layout(step.index))
        return made.leaf((step.input, step.index), term)

    for step in expression.instructions:
        match step:
            case Load():
                term = load(step)
            case Iota():
                term = made.leaf(step.index, Term("iota", layout=layout(step.index)))
            case Constant():
                term = made.constant(step.value)
            case Dot():
                term = made.apply("dot", load(step.lhs), load(step.rhs))
            case ChainedDot():
                term = made.apply("contraction", terms[step.args[0]], load(step.values))
            case Probability() | ShiftedScore():
                term = made.apply("subtract", terms[step.args[0]], terms[step.args[1]])
                term = made.apply("exponential", term) if step.op == "weight" else term
            case Reduction():
                op = {"add": "sum", "maximum": "amax"}.get(step.op, step.op)
                term = made.apply(op, terms[step.args[0]])
            case _:
                op = dict(getattr(step, "attributes", ())).get("relation", step.op)
                term = made.apply(op, *(terms[arg] for arg in step.args))
        terms.append(term)
    return terms
