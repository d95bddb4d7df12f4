"""Rewrites the sums along a row, so that the forward pass's one sweep of the keys gives them all.

A softmax needs its row's maximum and sum before it can give any element. But each element is a
product of two parts,

    exp(s - r) * g = (exp(s - top) * g) * exp(top - r)

where `top` is the row's greatest `s`, `r` is any value of the row, and `g` any of the tile. The
first part can be summed as the tiles go by, rescaled whenever `top` grows. The second is the same
along the row, so it multiplies the finished sum.

The backward pass's sum has the factor `dP = dO @ v.T`, and needs no sweep at all:

    sum(dP * w) = sum(dO * (w @ v))

A sum that fits neither form stays as it is written.
"""

import dataclasses
import functools
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Constant,
    Dot,
    Operation,
    Pointwise,
    Probability,
    Reduction,
    ShiftedScore,
    Sum,
)

type _Guard = tuple[int, bool]
"""A condition, and the value under which it keeps an element. Otherwise the element is zero."""


@dataclass(frozen=True)
class _Shifted:
    """`score`, less each shift in turn. Their sum would lose `log(l)` beside a maximum of -1e9."""

    score: int
    shifts: tuple[int, ...]


@dataclass(frozen=True)
class _Term:
    """A product of tile values, and then operations with values of the row."""

    factors: tuple[int, ...] = ()
    guards: frozenset[_Guard] = frozenset()
    finish: tuple[tuple[str, int], ...] = ()
    """`multiply`, `divide`, or `keep` and `clear` by a condition."""
    assumes: frozenset[_Guard] = frozenset()
    """It is right only where these hold."""

    def __mul__(self, other: "_Term") -> "_Term":
        factors, guards = tuple(sorted(self.factors + other.factors)), self.guards | other.guards
        assumes = (self.assumes | other.assumes) - guards
        return _Term(factors, guards, self.finish + other.finish, assumes)


type _Sum = tuple[_Term, ...]
"""Empty if the value is no such sum."""

_MOST_TERMS = 8


def online(
    expression: Expression,
    keys: Axes,
    has_output: bool = False,
    exact: bool = False,
    linear: bool = False,
) -> Expression:
    """`has_output` says that the first result is the forward pass's contraction.

    The second identity sees the weights rounded to 16 bits. `exact` does without it.

    `linear` also writes `s - r` as `(s - top) + (top - r)`, as a loss needs.
    """
    output = expression.results[0] if has_output else None
    return _Rewrite(expression, keys, output, exact, linear).result


class _Rewrite:
    """A step is *late* if it follows from a fold or from the gradient. Late steps are all f32."""

    def __init__(
        self, source: Expression, keys: Axes, output: int | None, exact: bool, linear: bool
    ) -> None:
        self._linear = linear
        self._source, self._keys, self._output, self._exact = source, keys, output, exact
        self._steps = Builder()
        self._plain: list[int] = []
        self._forms: dict[int, _Shifted | _Sum] = {}
        self._sums: dict[int, _Term] = {}
        self._contraction: int | None = None
        self._gradient: int | None = None
        first, *gradient = source.of_type(Dot)
        self._late = source.downstream([*source.of_type(Reduction), *gradient])
        moving = source.downstream([first])

        for i, step in enumerate(source.instructions):
            if isinstance(step, Reduction):
                number = self._fold(i, step)
            elif i in gradient:
                number = self._gradient = self._steps.add(step)
                self._forms[i] = (_Term((number,)),)
            elif isinstance(step, Operation) and i in self._late:
                number = self._late_step(i, step)
            else:
                number = self._steps.add(renumbered(step, self._plain.__getitem__))
                # Every kernel must round a score alike, whichever of them has the reason to.
                if gradient and i in moving & source.rounded and step.dtype in dtypes.HALVES:
                    number = self._steps.add(Pointwise("convert", (number,), step.dtype))
            self._plain.append(number)
        self.result = self._steps.expression(self._plain[i] for i in source.results).pruned()

    def _late_step(self, i: int, step: Operation) -> int:
        args = tuple(map(self._operand, step.args))
        if step.op == "convert" and all(
            map(dtypes.is_float, (step.dtype, self._steps[args[0]].dtype))
        ):
            self._forms[i] = self._forms.get(step.args[0], ())
            return args[0]
        form = self._forms[i] = () if self._is_row(i) else self._form(step)
        if step.op == "exponential" and isinstance(form, tuple) and form and not form[0].assumes:
            return self._finished(form[0].factors[0], form[0])
        dtype = F32 if dtypes.is_float(step.dtype) else step.dtype
        return self._steps.add(dataclasses.replace(step, args=args, dtype=dtype))

    def _operand(self, i: int) -> int:
        """A step as a late one reads it: not in f64."""
        if self._steps[number := self._plain[i]].dtype != dtypes.F64:
            return number
        return self._steps.apply("convert", number)

    def _form(self, step: Operation) -> _Shifted | _Sum:
        first = self._forms.get(step.args[0])
        if step.op == "subtract" and self._is_row(step.args[1]):
            shift = self._plain[step.args[1]]
            if step.args[0] not in self._late:
                return _Shifted(self._plain[step.args[0]], (shift,))
            if isinstance(first, _Shifted):
                return _Shifted(first.score, (*first.shifts, shift))
        if step.op == "exponential" and isinstance(first, _Shifted):
            return self._against_the_top(first, "weight")
        terms = [self._terms(arg) for arg in step.args]
        if step.op in ("negate", "subtract"):
            terms[-1] = self._negated(terms[-1])
        if step.op in ("add", "negate", "subtract") and all(terms):
            return sum(terms, ()) if sum(map(len, terms)) <= _MOST_TERMS else ()
        if step.op == "multiply":
            return self._product(*terms)
        if step.op == "divide":
            return self._product(terms[0], self._reciprocal(step.args[1]))
        if step.op == "select" and (step.args[0] not in self._late or self._is_row(step.args[0])):
            for kept, cleared in ((1, 2), (2, 1)):
                if self._source.instructions[step.args[cleared]] == Constant("0.0", step.dtype):
                    return tuple(self._guarded(x, step.args[0], kept == 1) for x in terms[kept])
        return ()

    def _against_the_top(self, shifted: _Shifted, op: str) -> _Sum:
        """The exponential by a `weight`, or the value itself by a `distance`.

        The shifts must hold a maximum of this score, or of this score under a mask.
        """
        score, steps = self._narrowest(shifted.score), self._steps
        for top in sorted(steps.expression().upstream(shifted.shifts)):
            if not isinstance(fold := steps[top], Reduction) or fold.op != "maximum":
                continue
            ways: dict[int, frozenset[_Guard]] = {fold.args[0]: frozenset()}
            if isinstance(masked := steps[fold.args[0]], Operation) and masked.op == "select":
                for branch, value in ((1, True), (2, False)):
                    ways[self._narrowest(masked.args[branch])] = frozenset(
                        {(masked.args[0], value)}
                    )
            if score in ways:
                tile = _Term(
                    (
                        steps.add(
                            {"weight": Probability, "distance": ShiftedScore}[op](
                                (fold.args[0], top), F32
                            )
                        ),
                    ),
                    assumes=ways[score],
                )
                rest = self._less(top, shifted.shifts)
                if op == "distance":
                    return tile, _Term(finish=(("multiply", rest),))
                return (tile * _Term(finish=(("multiply", steps.apply("exponential", rest)),)),)
        return ()

    def _terms(self, i: int) -> _Sum:
        if self._is_row(i):
            return (_Term(finish=(("multiply", self._operand(i)),)),)
        if i not in self._late:
            return (_Term((self._operand(i),)),)
        if isinstance(form := self._forms.get(i), _Shifted) and self._linear:
            return self._against_the_top(form, "distance")
        return form if isinstance(form, tuple) else ()

    def _negated(self, terms: _Sum) -> _Sum:
        return self._product(terms, (_Term(finish=(("multiply", self._steps.constant(-1)),)),))

    def _reciprocal(self, i: int) -> _Sum:
        if self._is_row(i):
            return (_Term(finish=(("divide", self._operand(i)),)),)
        if i in self._late:
            return ()
        return (_Term((self._steps.apply("divide", self._steps.constant(1), self._operand(i)),)),)

    def _product(self, left: _Sum, right: _Sum) -> _Sum:
        terms = tuple(a * b for a in left for b in right)
        counts = (len(self._factors(x, op)) for x in terms for op in ("weight", "distance"))
        return terms if len(terms) <= _MOST_TERMS and max(counts, default=0) < 2 else ()

    def _factors(self, term: _Term, op: str) -> list[int]:
        return [
            i for i in term.factors if isinstance(x := self._steps[i], Reduction) and x.op == op
        ]

    def _guarded(self, term: _Term, condition: int, value: bool) -> _Term:
        """A row with no element kept sums to zero, even if what multiplies it is NaN."""
        guard = self._plain[condition], value
        if self._is_row(condition):
            finish = ("keep" if value else "clear", guard[0])
            return _Term(term.factors, term.guards, (*term.finish, finish), term.assumes - {guard})
        guards = term.guards | {guard}
        if all(isinstance(self._steps[row], Constant) for _, row in term.finish):
            return _Term(term.factors, guards, term.finish, term.assumes - guards)
        kept = self._cleared(self._steps.constant(1), guards)
        count = self._steps.add((Sum if self._linear else AnyTrue)((kept,), F32, over=self._keys))
        finish = ("keep", self._steps.compare(count, ">", self._steps.constant(0)))
        return _Term(term.factors, guards, (*term.finish, finish), term.assumes - guards)

    def _fold(self, i: int, step: Reduction) -> int:
        (arg,) = step.args
        step = dataclasses.replace(step, dtype=F32)
        if step.op == "maximum" and isinstance(shifted := self._forms.get(arg), _Shifted):
            top = self._steps.add(dataclasses.replace(step, args=(self._narrowest(shifted.score),)))
            return self._less(top, shifted.shifts)
        terms = self._terms(arg) if step.over == self._keys else ()
        if step.op == "add" or (i == self._output and len(terms) == 1):
            totals = [total for term in terms if (total := self._total(step, term)) is not None]
            if terms and len(totals) == len(terms):
                if i == self._output:
                    self._contraction = totals[0]
                    return self._normalized(totals[0], terms[0])
                self._sums.update(zip(totals, terms, strict=True))
                finished = map(self._finished, totals, terms)
                return functools.reduce(functools.partial(self._steps.apply, "add"), finished)
        tile = self._narrowest(self._plain[arg]) if step.op == "maximum" else self._operand(arg)
        return self._steps.add(dataclasses.replace(step, args=(tile,)))

    def _normalized(self, total: int, weights: _Term) -> int:
        """The finished contraction, with NaN where a mask clears a row's sum and not its weights.

        The program's weights are then infinite, and with values of either sign add up to NaN.
        Dividing last would give an infinity, so a zero that is divided alike is added.
        """
        output = self._finished(total, weights)
        scales = (row for op, row in weights.finish if op in ("multiply", "divide"))
        if not any(self._has_its_own_mask(row, weights) for row in scales):
            return output
        return self._steps.apply("add", output, self._finished(self._steps.constant(0), weights))

    def _has_its_own_mask(self, row: int, weights: _Term) -> bool:
        """Whether a sum may be masked where the weights are not: in its terms, or once summed."""
        expression = self._steps.expression()
        folds = expression.of_type(Reduction)
        made_of = expression.upstream([row], stop=folds)
        outside = made_of - expression.downstream(folds)
        has_a_mask = any(self._steps[i].dtype == dtypes.BOOL for i in outside)
        sums = (self._sums[i] for i in made_of if i in self._sums)
        return any(has_a_mask or self._parts(x) - self._parts(weights) for x in sums)

    def _parts(self, term: _Term) -> set[int | _Guard]:
        return {*map(self._narrowest, term.factors), *term.guards}

    def _total(self, fold: Reduction, term: _Term) -> int | None:
        if not term.factors and self._linear:
            term = dataclasses.replace(term, factors=(self._steps.constant(1),))
        if not term.factors or term.assumes:
            return None
        if self._gradient not in term.factors:
            args = [self._tile(term)]
            for distance in self._factors(term, "distance"):
                others = tuple(i for i in term.factors if i != distance)
                total = self._total(fold, dataclasses.replace(term, factors=others))
                if total is not None:
                    args.append(total)
            return self._steps.add(dataclasses.replace(fold, args=tuple(args)))
        return None if self._exact else self._by_identity(term)

    def _by_identity(self, term: _Term) -> int | None:
        """The forward kernel has room for one contraction."""
        others = tuple(factor for factor in term.factors if factor != self._gradient)
        if not others or len(others) != len(term.factors) - 1:
            return None
        assert self._gradient is not None
        gradient = self._steps[self._gradient]
        assert isinstance(gradient, Dot)
        weights = self._tile(dataclasses.replace(term, factors=others))
        head = (weights,), F32, self._keys, gradient.source
        output = self._steps.add(ChainedDot(*head, values=gradient.rhs, along=gradient.over))
        if self._contraction not in (None, output):
            return None
        self._contraction = output
        terms = self._steps.apply("multiply", output, self._steps.add(gradient.lhs))
        return self._steps.add(Sum((terms,), F32, over=gradient.over))

    def _tile(self, term: _Term) -> int:
        product = functools.reduce(functools.partial(self._steps.apply, "multiply"), term.factors)
        return self._cleared(product, term.guards)

    def _cleared(self, value: int, guards: frozenset[_Guard]) -> int:
        for condition, keeps in sorted(guards):
            branches = value, self._steps.constant(0)
            value = self._steps.apply("select", condition, *branches[:: 1 if keeps else -1])
        return value

    def _finished(self, total: int, term: _Term) -> int:
        for op, row in term.finish:
            if op in ("keep", "clear"):
                total = self._cleared(total, frozenset({(row, op == "keep")}))
            else:
                total = self._steps.apply(op, total, row)
        return total

    def _less(self, value: int, shifts: tuple[int, ...]) -> int:
        return functools.reduce(functools.partial(self._steps.apply, "subtract"), shifts, value)

    def _narrowest(self, number: int) -> int:
        """The value before any widening, so that equal maxima are found equal."""
        while isinstance(step := self._steps[number], Operation) and step.op == "convert":
            if step.dtype != F32 or self._steps[step.args[0]].dtype not in dtypes.HALVES:
                break
            number = step.args[0]
        return number

    def _is_row(self, i: int) -> bool:
        return self._source.axes[i].isdisjoint(self._keys)
