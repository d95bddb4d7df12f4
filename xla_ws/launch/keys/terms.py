"""An expression without its roundings, its identities and the order of its instructions.

Keys are read from this form, so that they hold when a fusion's expression is spelled otherwise.
"""

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.describe import OPERATION_NAMES
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Index
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    BlockMax,
    ChainedDot,
    Constant,
    Dot,
    Id,
    Instruction,
    Iota,
    Load,
    Max,
    Pick,
    Pointwise,
    Probability,
    ShiftedScore,
    Stack,
    Sum,
)
from xla_ws.pointwise import RELATIONS
from xla_ws.utils.closure import closure

DOTS = "dot", "chained_dot"
REDUCTIONS = *(OPERATION_NAMES[x] for x in (Sum, Max, AnyTrue, BlockMax)), "chained_dot"

_ROUNDINGS = "convert", "as_written", "kept", "reduce_precision", "f16_as_bf16", "bf16_as_f16"
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
}
_NEUTRAL = {"add": 0, "multiply": 1, "or": 0, "and": 1, "maximum": -math.inf, "minimum": math.inf}


@dataclass(frozen=True, eq=False)
class KeyTerm:
    """`op` is a pointwise operation, a relation, a reduction, `dot`, `load`, `iota` or `constant`.

    A `dot` multiplies two loads. A `chained_dot` multiplies a computed tile with a load.
    """

    op: str
    args: tuple["KeyTerm", ...] = ()
    value: float | None = None
    """The value of a constant."""
    dtype: str = ""
    """The type of a load."""
    layout: str = ""
    """The layout of a load or an iota, if it is known."""
    is_tile: bool = False
    """Whether it follows from a dot, element for element."""


def upstream(roots: Iterable[KeyTerm]) -> list[KeyTerm]:
    return list(closure(roots, lambda term: term.args, sys.maxsize))


class Terms:
    """Makes terms in their simplest form. Equal terms are one object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, KeyTerm] = {}

    def leaf(self, identity: Hashable, term: KeyTerm) -> KeyTerm:
        return self._made.setdefault((term.op, identity), term)

    def constant(self, value: float) -> KeyTerm:
        return self.leaf(value, KeyTerm("constant", value=float(value)))

    def apply(self, op: str, *args: KeyTerm) -> KeyTerm:
        if simpler := self._simpler(op, args):
            return simpler
        is_tile = op == "dot" or (op not in REDUCTIONS and any(arg.is_tile for arg in args))
        return self._made.setdefault((op, args), KeyTerm(op, args, is_tile=is_tile))

    def _simpler(self, op: str, args: tuple[KeyTerm, ...]) -> KeyTerm | None:
        values = [arg.value for arg in args]
        if op in _ROUNDINGS:
            return args[0]
        if None not in values and op not in REDUCTIONS:
            return self.constant(_ARITHMETIC[op](*values) if op in _ARITHMETIC else math.nan)
        if op in _NEUTRAL and _NEUTRAL[op] in values:
            return args[1 - values.index(_NEUTRAL[op])]
        match op, args:
            case "saturate_to_fp8", (x,):
                return self.apply("to_fp8", x)
            case "subtract", (x, KeyTerm(value=0)):
                return x
            case "select", (condition, KeyTerm(value=1), KeyTerm(value=0)):
                return condition
            case "select", (KeyTerm("constant", value=holds), first, second):
                return first if holds else second
            case "square", (x,):
                return self.apply("multiply", x, x)
            case "clamp", (low, x, high):
                return self.apply("minimum", self.apply("maximum", x, low), high)
            case "divide", (numerator, denominator):
                return self._logistic(numerator, denominator)
            case _, (KeyTerm("select", (condition, first, second)), bound) if op in RELATIONS:
                return self._comparison_of_fills(op, condition, first, second, bound)
        return None

    def _logistic(self, numerator: KeyTerm, denominator: KeyTerm) -> KeyTerm | None:
        """Recognizes JAX's spellings: `1 / (1 + exp(-x))`, and one with `exp(-abs(x))`."""
        match denominator.op, denominator.args:
            case "add", (KeyTerm(value=1), power) | (power, KeyTerm(value=1)):
                pass
            case _:
                return None
        match numerator, power:
            case KeyTerm(value=1), KeyTerm("exponential", (KeyTerm("negate", (x,)),)):
                return self.apply("logistic", x)
            case KeyTerm("select"), KeyTerm(
                "exponential", (KeyTerm("negate", (KeyTerm("abs", (x,)),)),)
            ):
                return self.apply("logistic", x) if power in numerator.args else None
        return None

    def _comparison_of_fills(
        self, relation: str, condition: KeyTerm, *constants: KeyTerm
    ) -> KeyTerm | None:
        """Recovers a mask that was made into a penalty and then compared with a constant.

        For example, `where(mask, 0, -1e30) > -1` is `mask`.
        """
        first, second, bound = (term.value for term in constants)
        if None in (first, second, bound):
            return None
        holds = RELATIONS[relation](first, bound)
        if holds == RELATIONS[relation](second, bound):
            return None
        return condition if holds else self.apply("not", condition)


def of_instructions(expression: Expression, layout: Callable[[Index], str]) -> dict[Id, KeyTerm]:
    made = Terms()
    terms: dict[Id, KeyTerm] = {}

    def load(x: Load) -> KeyTerm:
        term = KeyTerm("load", dtype=dtypes.short_name(x.dtype), layout=layout(x.index))
        return made.leaf((x.input, x.index), term)

    def term_of(x: Instruction) -> KeyTerm:
        match x:
            case Load():
                return load(x)
            case Iota():
                return made.leaf(x.index, KeyTerm("iota", layout=layout(x.index)))
            case Constant():
                return made.constant(x.value)
            case Dot():
                return made.apply("dot", load(x.lhs), load(x.rhs))
        args = [terms[arg] for arg in x.args]
        match x:
            case Pointwise():
                return made.apply(dict(x.attributes).get("relation", x.op), *args)
            case Pick():
                return args[0]
            case Stack():
                return made.apply(OPERATION_NAMES[Stack], *args)
            case ChainedDot():
                return made.apply("chained_dot", args[0], load(x.values))
            case ShiftedScore():
                return made.apply("subtract", args[0], args[1])
            case Probability():
                return made.apply("exponential", made.apply("subtract", args[0], args[1]))
        return made.apply(OPERATION_NAMES[type(x)], args[0])

    for i, instruction in expression.items():
        terms[i] = term_of(instruction)
    return terms
