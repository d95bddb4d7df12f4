"""Expands the values of a softmax into sums of terms, each a tile's part times a row's part.

The tile's part is known block by block, as the KV loop goes by. The row's part is the same for all
keys, and may be known only when the loop has ended. With `m = max(s)` and `l = sum(exp(s - m))`,

    where(mask, exp(s - m) / l * g, 0)

is one `Term`. Its factors are `Probability(s, m)` and `g`, its predicate is `mask`, and it is
finished by dividing by `l`. So its sum can be taken in the same loop as `m` and `l`.
"""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from xla_ws.dtypes import F32, F64, HALVES
from xla_ws.fusion.ir.expression import Builder, Rewriter
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    Constant,
    Dot,
    Id,
    Max,
    Pointwise,
    Probability,
    Reduction,
    ShiftedScore,
    Sum,
)
from xla_ws.fusion.ir.selects import Predicate
from xla_ws.fusion.ir.widening import unwidened

_MAX_TERMS = 8


class RowOp(NamedTuple):
    """An operation with a value of the row. For `keep` and `clear` that value is a condition."""

    op: Literal["multiply", "divide", "keep", "clear"]
    value: Id


@dataclass(frozen=True)
class Term:
    """The product of `factors` under the `predicates`, and then each step of `finish` in turn."""

    factors: tuple[Id, ...] = ()
    predicates: frozenset[Predicate] = frozenset()
    """The product is zero unless all of them hold."""
    finish: tuple[RowOp, ...] = ()
    assumes: frozenset[Predicate] = frozenset()
    """The term is right only where these hold. Each is dropped once it joins `predicates`."""

    @classmethod
    def of_row(cls, value: Id) -> "Term":
        return cls(finish=(RowOp("multiply", value),))

    def __mul__(self, other: "Term") -> "Term":
        factors = tuple(sorted(self.factors + other.factors))
        predicates = self.predicates | other.predicates
        assumes = (self.assumes | other.assumes) - predicates
        return Term(factors, predicates, self.finish + other.finish, assumes)

    def without(self, factor: Id) -> "Term":
        return dataclasses.replace(self, factors=tuple(i for i in self.factors if i != factor))

    def factors_of_type(self, new: Builder, kind: type[Reduction]) -> list[Id]:
        return [i for i in self.factors if isinstance(new[i], kind)]

    def tile(self, new: Builder) -> Id:
        """Adds the tile's part to `new`."""
        product = functools.reduce(functools.partial(new.apply, "multiply"), self.factors)
        return _cleared(new, product, self.predicates)

    def finished(self, new: Builder, value: Id) -> Id:
        """Applies the row's part to `value`, which is the tile's part or a sum of it."""
        for op, row in self.finish:
            if op in ("keep", "clear"):
                value = _cleared(new, value, [Predicate(row, keeps=op == "keep")])
            else:
                value = new.apply(op, value, row)
        return value


type Terms = tuple[Term, ...]
"""A sum of one term or more."""


@dataclass(frozen=True)
class Shifted:
    """`score`, less each of some values of its row in turn, as in `s - m - log(l)`.

    The shifts are kept apart, since their sum would lose `log(l)` beside a maximum of -1e9.
    """

    score: Id
    shifts: tuple[Id, ...]

    def applied_to(self, new: Builder, value: Id) -> Id:
        """`value`, less the same shifts."""
        return functools.reduce(functools.partial(new.apply, "subtract"), self.shifts, value)


type Form = Shifted | Terms


class Expansion:
    """The forms of an expression's values, worked out in order while `new` rewrites it.

    A value is *late* if it follows from a reduction, or from a dot after the first: that is the
    gradient of the probabilities. Only late values need a form, as any other is a factor as it is.
    The methods take ids of the source. A form holds ids of the new expression.
    """

    def __init__(self, new: Rewriter, keys: Axes, linear: bool) -> None:
        self._new, self._source, self._keys, self._linear = new, new.source, keys, linear
        _, *gradients = self._source.of_type(Dot)
        self.late = self._source.downstream([*self._source.of_type(Reduction), *gradients])
        self.forms: dict[Id, Form | None] = {}
        """A late value that has no form here is no sum of terms."""

    def operand(self, i: Id) -> Id:
        """The new id of a value as a late instruction reads it, which is never in f64."""
        value = self._new.new_ids[i]
        return self._new.apply("convert", value) if self._new[value].dtype == F64 else value

    def is_row(self, i: Id) -> bool:
        """Whether a value is the same for all keys."""
        return self._source.axes[i].isdisjoint(self._keys)

    def terms(self, i: Id) -> Terms | None:
        if self.is_row(i):
            return (Term.of_row(self.operand(i)),)
        if i not in self.late:
            return (Term(factors=(self.operand(i),)),)
        form = self.forms.get(i)
        if isinstance(form, Shifted):
            return self._difference(form) if self._linear else None
        return form

    def form(self, instruction: Pointwise) -> Form | None:
        """The form of a late instruction of the source, from those of its arguments."""
        if shifted := self._shifted(instruction):
            return shifted
        first = self.forms.get(instruction.args[0])
        if instruction.op == "exponential" and isinstance(first, Shifted):
            return self._exponential(first)

        match instruction.op, [self.terms(arg) for arg in instruction.args]:
            case "negate", [a]:
                return self._negated(a)
            case "add", [a, b]:
                return _added(a, b)
            case "subtract", [a, b]:
                return _added(a, self._negated(b))
            case "multiply", [a, b]:
                return self._product(a, b)
            case "divide", [a, _]:
                return self._product(a, self._reciprocal(instruction.args[1]))
            case "select", [_, if_true, if_false]:
                return self._selected(instruction, if_true, if_false)
        return None

    def _shifted(self, instruction: Pointwise) -> Shifted | None:
        """The form of `s - r`, if `r` is a value of the row and `s` is a score, shifted or not."""
        if instruction.op != "subtract" or not self.is_row(instruction.args[1]):
            return None
        value, shift = instruction.args
        new_ids = self._new.new_ids
        if value not in self.late:
            return Shifted(new_ids[value], (new_ids[shift],))
        if isinstance(form := self.forms.get(value), Shifted):
            return Shifted(form.score, (*form.shifts, new_ids[shift]))
        return None

    def _exponential(self, shifted: Shifted) -> Terms | None:
        """`exp(s - r) = exp(s - row_max) * exp(row_max - r)`"""
        if (parts := self._split_at_the_max(shifted, Probability)) is None:
            return None
        probability, rest = parts
        return (probability * Term.of_row(self._new.apply("exponential", rest)),)

    def _difference(self, shifted: Shifted) -> Terms | None:
        """`s - r = (s - row_max) + (row_max - r)`"""
        if (parts := self._split_at_the_max(shifted, ShiftedScore)) is None:
            return None
        shifted_score, rest = parts
        return shifted_score, Term.of_row(rest)

    def _split_at_the_max(
        self, shifted: Shifted, kind: type[Probability | ShiftedScore]
    ) -> tuple[Term, Id] | None:
        """A term that measures the score against its row max, and that maximum less the shifts.

        The shifts must follow from a maximum of this score, or of this score under a mask. They
        may not scale it: the row's part could then overflow a sum that the program divides first.
        """
        new = self._new
        score = unwidened(new, shifted.score, only=HALVES)
        for i in sorted(new.expression().upstream(shifted.shifts)):
            if not isinstance(row_max := new[i], Max) or self._is_scaled_in(i, shifted.shifts):
                continue
            (tile,) = row_max.args
            if (assumes := self._where_equal(tile, score)) is not None:
                measured = new.add(kind((tile, i), F32))
                return Term(factors=(measured,), assumes=assumes), shifted.applied_to(new, i)
        return None

    def _is_scaled_in(self, row_max: Id, shifts: Iterable[Id]) -> bool:
        expression = self._new.expression()
        pointwise = expression.of_type(Pointwise)
        powers = (i for i, x in pointwise.items() if x.op == "exponential")
        stop = {*expression.of_type(Reduction), *powers} - {row_max}
        on_the_way = expression.downstream([row_max], stop) & expression.upstream(shifts, stop)
        return any(pointwise[i].op in ("multiply", "divide") for i in on_the_way & pointwise.keys())

    def _where_equal(self, tile: Id, score: Id) -> frozenset[Predicate] | None:
        """The predicates under which `tile` is `score`: `mask`, for `where(mask, score, x)`."""
        if tile == score:
            return frozenset()
        select = self._new[tile]
        if isinstance(select, Pointwise) and select.op == "select":
            condition, if_true, if_false = select.args
            for branch, keeps in ((if_false, False), (if_true, True)):
                if unwidened(self._new, branch, only=HALVES) == score:
                    return frozenset({Predicate(condition, keeps)})
        return None

    def _negated(self, terms: Terms | None) -> Terms | None:
        return self._product(terms, (Term.of_row(self._new.constant(-1)),))

    def _reciprocal(self, i: Id) -> Terms | None:
        if self.is_row(i):
            return (Term(finish=(RowOp("divide", self.operand(i)),)),)
        if i in self.late:
            return None
        reciprocal = self._new.apply("divide", self._new.constant(1), self.operand(i))
        return (Term(factors=(reciprocal,)),)

    def _product(self, left: Terms | None, right: Terms | None) -> Terms | None:
        """When a row max grows, a sum is corrected for one factor of each type, but not two.

        Nor can it follow the maxima of two softmaxes.
        """
        if left is None or right is None or len(left) * len(right) > _MAX_TERMS:
            return None
        terms = tuple(a * b for a in left for b in right)
        for kind in (Probability, ShiftedScore):
            if any(len(term.factors_of_type(self._new, kind)) > 1 for term in terms):
                return None
        return None if any(len(self._row_maxima(term)) > 1 for term in terms) else terms

    def _row_maxima(self, term: Term) -> set[Id]:
        factors = (self._new[i] for i in term.factors)
        return {x.args[1] for x in factors if isinstance(x, Probability | ShiftedScore)}

    def _selected(
        self, select: Pointwise, if_true: Terms | None, if_false: Terms | None
    ) -> Terms | None:
        """A select between some terms and zero gives each term a predicate."""
        condition, first, second = select.args
        zero = Constant("0.0", select.dtype)
        if self._source[second] == zero:
            terms, keeps = if_true, True
        elif self._source[first] == zero:
            terms, keeps = if_false, False
        else:
            return None
        if terms is None:
            return None
        predicate = Predicate(self._new.new_ids[condition], keeps)
        if self.is_row(condition):
            return tuple(_predicated_by_row(term, predicate) for term in terms)
        if condition in self.late:  # The mask itself is not known until the loop has ended.
            return None
        return tuple(self._predicated(term, predicate) for term in terms)

    def _predicated(self, term: Term, predicate: Predicate) -> Term:
        """A row with no element kept sums to zero, even if the row's part is NaN.

        In `where(mask, p / l, 0)`, such a row has `l = 0`, and dividing last would give `0 / 0`.
        """
        new, predicates, finish = self._new, term.predicates | {predicate}, term.finish
        if not all(isinstance(new[row], Constant) for _, row in finish):
            kept = _cleared(new, new.constant(1), predicates)
            reduction = Sum if self._linear else AnyTrue  # A loss's kernel has no `AnyTrue`.
            count = new.add(reduction((kept,), F32, over=self._keys))
            finish = (*finish, RowOp("keep", new.compare(count, ">", new.constant(0))))
        return Term(term.factors, predicates, finish, term.assumes - predicates)


def _added(left: Terms | None, right: Terms | None) -> Terms | None:
    if left is None or right is None or len(left) + len(right) > _MAX_TERMS:
        return None
    return left + right


def _predicated_by_row(term: Term, predicate: Predicate) -> Term:
    last = RowOp("keep" if predicate.keeps else "clear", predicate.condition)
    return Term(term.factors, term.predicates, (*term.finish, last), term.assumes - {predicate})


def _cleared(new: Builder, value: Id, predicates: Iterable[Predicate]) -> Id:
    for condition, keeps in sorted(predicates):
        value = new.masked(value, condition, keeps, fill=new.constant(0))
    return value
