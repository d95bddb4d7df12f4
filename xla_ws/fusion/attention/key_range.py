"""Masks that keep one range of keys, whose ends a kernel can work out with no block map.

`(key <= position) & (position - key < 1024)` keeps the keys from `position - 1023` to `position`.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from xla_ws.dtypes import BOOL, I32, I64
from xla_ws.fusion.attention.masks import Mask
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, extent, row_major
from xla_ws.fusion.ir.instructions import Constant, Id, Iota, Pointwise, Probability
from xla_ws.fusion.ir.multiples import multiples
from xla_ws.fusion.ir.selects import Predicate, as_masked

LARGEST_TERM = 2**28
"""While the terms of a limit are smaller, neither the program's arithmetic nor ours overflows."""
_MOST_TERMS = 4
_SURELY_ZERO = -1e4
"""An exponent."""
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclass(frozen=True)
class Affine:
    """`slope * key + offset`, plus some instructions that do not vary in a tile, with signs."""

    slope: int = 0
    offset: int = 0
    terms: tuple[tuple[Id, int], ...] = ()

    def __add__(self, other: "Affine") -> "Affine":
        return Affine(
            self.slope + other.slope, self.offset + other.offset, self.terms + other.terms
        )

    def __neg__(self) -> "Affine":
        return Affine(-self.slope, -self.offset, tuple((i, -sign) for i, sign in self.terms))


@dataclass(frozen=True)
class KeyRange:
    """A key is kept if it is at least all `starts`, is under all `stops`, and the `others` hold."""

    starts: tuple[Affine, ...]
    stops: tuple[Affine, ...]
    others: tuple[Predicate, ...]
    doubt: float | None
    """Under this row max the hidden keys may count. With None they never do."""


class _NoRange(Exception):
    pass


def find(spec: AttentionSpec, mask: Mask) -> KeyRange | None:
    if not spec.is_decoding or mask.score is None or not mask.axes.isdisjoint(spec.rows):
        return None
    expression = spec.expression
    hidden = dict(_hidden_scores(expression, mask.score))
    scale = min(x.scale for x in expression.of_type(Probability).values())
    if not hidden or hidden.keys() != set(mask.conditions) or extent(spec.columns) >= LARGEST_TERM:
        return None
    greatest = max(hidden.values())
    if not greatest * scale < 2 * _SURELY_ZERO:
        return None
    is_safe = greatest == -math.inf or (mask.only_replaces and mask.margin == mask.safe_margin)
    try:
        parts = [x for kept in hidden for x in _conjuncts(expression, kept, spec.columns)]
    except _NoRange:
        return None
    limits = [x for x in parts if isinstance(x, Affine)]
    # `key + rest >= 0` is `key >= -rest`, and `-key + rest >= 0` is `key < rest + 1`.
    return KeyRange(
        starts=tuple(dataclasses.replace(-x, slope=0) for x in limits if x.slope > 0),
        stops=tuple(x + Affine(1, 1) for x in limits if x.slope < 0),
        others=tuple(x for x in parts if isinstance(x, Predicate)),
        doubt=None if is_safe else greatest / 2,
    )


def _hidden_scores(expression: Expression, score: Id) -> Iterator[tuple[Predicate, float]]:
    """The last selects on the way to the score, each with the score that it gives a hidden key."""
    *_, (unscaled, factor) = multiples(expression, score)
    instruction = expression[unscaled]
    if isinstance(instruction, Pointwise) and instruction.op in ("convert", "as_written"):
        earlier = _hidden_scores(expression, instruction.args[0])
    elif choice := next(as_masked(expression, unscaled), None):
        yield choice.predicate, choice.fill.value * factor
        earlier = _hidden_scores(expression, choice.kept)
    else:
        return
    yield from ((predicate, value * factor) for predicate, value in earlier)


def _conjuncts(expression: Expression, kept: Predicate, keys: Axes) -> Iterator[Predicate | Affine]:
    """Conditions that do not depend on the key, and functions of it that must not be negative."""
    x = expression[kept.condition]
    if expression.axes[kept.condition].isdisjoint(keys):
        yield kept
    elif not isinstance(x, Pointwise):
        raise _NoRange
    elif x.op == "not":
        yield from _conjuncts(expression, Predicate(x.args[0], not kept.keeps), keys)
    elif x.op == ("and" if kept.keeps else "or"):
        for arg in x.args:
            yield from _conjuncts(expression, Predicate(arg, kept.keeps), keys)
    elif (flag := _flag(expression, x)) is not None:
        yield from _conjuncts(expression, Predicate(flag, kept.keeps), keys)
    elif x.op == "compare" and (relation := dict(x.attributes)["relation"]) in _NEGATED:
        relation = relation if kept.keeps else _NEGATED[relation]
        a, b = (_affine(expression, arg, keys) for arg in x.args)
        excess = a + -b if relation.startswith(">") else b + -a
        if abs(excess.slope) != 1 or len(excess.terms) > _MOST_TERMS:
            raise _NoRange
        yield excess if relation.endswith("=") else excess + Affine(offset=-1)
    else:
        raise _NoRange


def _flag(expression: Expression, test: Pointwise) -> Id | None:
    """The boolean in `convert(boolean) != 0`. Flax keeps its masks as floats."""
    if test.op == "compare":
        zero = expression[test.args[1]]
        is_zero = isinstance(zero, Constant) and zero.value == 0
        if not is_zero or dict(test.attributes)["relation"] not in ("!=", ">"):
            return None
    elif test.op != "convert":
        return None
    i = test.args[0]
    while (x := expression[i]).dtype != BOOL:
        if not isinstance(x, Pointwise) or x.op not in ("convert", "as_written"):
            return None
        i = x.args[0]
    return i


def _affine(expression: Expression, i: Id, keys: Axes) -> Affine:
    x = expression[i]
    if x.dtype not in (I32, I64):
        raise _NoRange
    if expression.axes[i].isdisjoint(keys):
        return Affine(terms=((i, 1),))
    if (
        isinstance(x, Iota)
        and x.index.terms == row_major(keys).terms
        and x.index.offset < LARGEST_TERM
    ):
        return Affine(1, x.index.offset)
    if not isinstance(x, Pointwise) or x.op not in ("add", "subtract", "convert"):
        raise _NoRange
    first, *second = (_affine(expression, arg, keys) for arg in x.args)
    return sum((y if x.op == "add" else -y for y in second), first)
