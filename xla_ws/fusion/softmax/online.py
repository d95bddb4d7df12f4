"""Derives the online softmax: rewrites the sums along a row so that one KV loop gives them all.

A softmax needs its row's maximum and sum before it can give any element. But each element is a
product of two parts,

    exp(s - r) * g = (exp(s - row_max) * g) * exp(row_max - r)

where `r` is any value of the row, and `g` any of the tile. The first part can be summed as the
blocks go by, rescaled whenever the row max grows. The second is the same along the row, so it
multiplies the finished sum. `terms` finds the two parts, and this module takes the sums:

    m = max(s)                          m = max(s)
    e = exp(s - m)          becomes     p = Probability(s, m)
    o = (e / sum(e)) @ v                o = (p @ v) * exp(m - m) / (sum(p) * exp(m - m))

The backward pass's row sum has the factor `dP = dO @ v.T`, and needs no loop of its own. It is
FlashAttention's `rowsum(dO * O)`:

    sum(dP * p) = sum(dO * (p @ v))

A sum that fits neither form stays as it is written.
"""

import dataclasses

from xla_ws import dtypes
from xla_ws.dtypes import BOOL, EIGHT_BITS, F32, FP8, HALVES
from xla_ws.fusion.ir.expression import Expression, Rewriter, remembered
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Id,
    Instruction,
    Max,
    Pointwise,
    Probability,
    Reduction,
    ShiftedScore,
    Sum,
)
from xla_ws.fusion.ir.selects import Predicate
from xla_ws.fusion.ir.widening import unwidened
from xla_ws.fusion.softmax.terms import Expansion, Shifted, Term, Terms


@remembered
def online(
    expression: Expression,
    keys: Axes,
    has_output: bool = False,
    exact: bool = False,
    linear: bool = False,
) -> Expression:
    """`has_output` says that the first result is the forward pass's chained dot.

    `rowsum(dO * O)` sees the probabilities rounded to 16 bits. `exact` does without it.

    `linear` also writes `s - r` as `(s - row_max) + (row_max - r)`, as a loss needs.
    """
    new = Rewriter(expression)
    output = expression.results[0] if has_output else None
    return new.run(_Online(new, keys, output, exact, linear).rule).pruned()


class _Online:
    """The rule, and what it remembers. It computes each late float (see `Expansion`) in f32."""

    def __init__(
        self, new: Rewriter, keys: Axes, output: Id | None, exact: bool, linear: bool
    ) -> None:
        self._new, self._source, self._keys = new, new.source, keys
        self._output, self._exact, self._linear = output, exact, linear
        self._expansion = Expansion(new, keys, linear)
        self._scores, *self._gradients = self._source.of_type(Dot)
        self._after_scores = self._source.downstream([self._scores])
        quantizes = any(self._source[i].dtype in EIGHT_BITS for i in self._expansion.late)
        self._has_several_kernels = quantizes or bool(self._gradients)
        # The rest are ids of the new expression.
        self._gradient: Id | None = None
        self._chained_dot: Id | None = None
        self._summed_terms: dict[Id, Term] = {}

    def rule(self, new: Rewriter, i: Id, copy: Instruction) -> Id | None:
        instruction = self._source[i]
        if isinstance(instruction, Reduction):
            return self._reduction(i, dataclasses.replace(instruction, dtype=F32))
        if i in self._gradients:
            self._gradient = new.add(copy)
            self._expansion.forms[i] = (Term(factors=(self._gradient,)),)
            return self._gradient
        if isinstance(instruction, Pointwise) and i in self._expansion.late:
            return self._late_pointwise(i, instruction)
        if self._has_several_kernels and self._is_a_rounded_score(i):
            # Every kernel must round a score alike, whichever of them has the reason to.
            return new.add(Pointwise("convert", (new.add(copy),), copy.dtype))
        return None

    def _is_a_rounded_score(self, i: Id) -> bool:
        """A conversion has rounded it already, and a select makes no new value."""
        x = self._source[i]
        if isinstance(x, Pointwise) and x.op in ("convert", "select"):
            return False
        return i in self._source.rounded and x.dtype in HALVES and i in self._after_scores

    def _late_pointwise(self, i: Id, instruction: Pointwise) -> Id:
        new, expansion = self._new, self._expansion
        args = tuple(map(expansion.operand, instruction.args))
        is_float = dtypes.is_float(instruction.dtype)
        if instruction.dtype in FP8:
            return new.add(instruction.with_args(args))
        source = new[args[0]].dtype
        if (
            instruction.op == "convert"
            and is_float
            and dtypes.is_float(source)
            and source not in FP8
        ):
            expansion.forms[i] = expansion.forms.get(instruction.args[0])
            return args[0]

        form = None if expansion.is_row(i) else expansion.form(instruction)
        expansion.forms[i] = form
        if instruction.op == "exponential" and isinstance(form, tuple):
            # What is computed from it shares the `Probability` with the sums.
            (term,) = form
            if not term.assumes:
                return term.finished(new, term.tile(new))
        dtype = F32 if is_float else instruction.dtype
        return new.add(dataclasses.replace(instruction, args=args, dtype=dtype))

    def _reduction(self, i: Id, reduction: Reduction) -> Id:
        new, expansion = self._new, self._expansion
        (arg,) = reduction.args
        form = expansion.forms.get(arg)
        if isinstance(reduction, Max) and isinstance(form, Shifted):
            # max(s - r) = max(s) - r
            return form.applied_to(new, self._maximum(reduction, form.score))

        if isinstance(reduction, Max) and (term := self._scaled_probability(reduction)):
            # max(abs(p * r)) = abs(r), since the greatest p is one.
            return new.apply("abs", term.finished(new, new.constant(1)))

        terms = expansion.terms(arg) if reduction.over == self._keys else None
        rewritten = None
        if terms is not None and i == self._output:
            rewritten = self._output_of(reduction, terms)
        elif terms is not None and isinstance(reduction, Sum):
            rewritten = self._sum_of(reduction, terms)
        if rewritten is not None:
            return rewritten

        if isinstance(reduction, Max):
            return self._maximum(reduction, new.new_ids[arg])
        return new.add(reduction.with_args([expansion.operand(arg)]))

    def _scaled_probability(self, amax: Max) -> Term | None:
        """The term `p * r`, if the reduction is its greatest magnitude along the row."""
        magnitude = self._source[unwidened(self._source, amax.args[0], only=HALVES)]
        if amax.over != self._keys or not isinstance(magnitude, Pointwise) or magnitude.op != "abs":
            return None
        match self._expansion.forms.get(magnitude.args[0]):
            case (Term(factors=(p,)) as term,) if isinstance(self._new[p], Probability):
                return None if term.predicates or term.assumes else term
        return None

    def _maximum(self, reduction: Max, tile: Id) -> Id:
        """It reads the value before any widening, so that equal maxima are found equal."""
        return self._new.add(reduction.with_args([self._unwidened(tile)]))

    def _sum_of(self, reduction: Sum, terms: Terms) -> Id | None:
        """`sum(a * r + b * t) = sum(a) * r + sum(b) * t`, for values `r` and `t` of the row."""
        attempts = [(self._total(reduction, term), term) for term in terms]
        totals = [(total, term) for total, term in attempts if total is not None]
        if len(totals) < len(terms):
            return None
        self._summed_terms.update(totals)
        (total, term), *others = totals
        result = term.finished(self._new, total)
        for total, term in others:
            result = self._new.apply("add", result, term.finished(self._new, total))
        return result

    def _output_of(self, chained_dot: Reduction, terms: Terms) -> Id | None:
        """`(a * r) @ v = (a @ v) * r`. The forward kernel has room for one chained dot."""
        if len(terms) > 1:
            return None
        (term,) = terms
        if (total := self._total(chained_dot, term)) is None:
            return None
        self._chained_dot = total
        output = term.finished(self._new, total)

        scales = (row for op, row in term.finish if op in ("multiply", "divide"))
        if any(self._has_its_own_mask(row, term) for row in scales):
            # Where a mask clears a row's sum and not its probabilities, the program's are
            # infinite, and with values of either sign add up to NaN. Dividing last would give an
            # infinity, so a zero that is divided alike is added.
            zero_or_nan = term.finished(self._new, self._new.constant(0))
            return self._new.apply("add", output, zero_or_nan)
        return output

    def _has_its_own_mask(self, row: Id, probabilities: Term) -> bool:
        """Whether a sum in `row` may be masked where the probabilities are not.

        The mask can be in the sum's terms, or be applied to the finished sum.
        """
        expression = self._new.expression()
        reductions = expression.of_type(Reduction)
        made_of = expression.upstream([row], stop=reductions)
        beside_the_sums = made_of - expression.downstream(reductions)
        is_masked_later = any(expression[i].dtype == BOOL for i in beside_the_sums)
        summed = (self._summed_terms[i] for i in made_of if i in self._summed_terms)
        shared = self._factors_and_predicates(probabilities)
        return any(is_masked_later or self._factors_and_predicates(x) - shared for x in summed)

    def _factors_and_predicates(self, term: Term) -> set[Id | Predicate]:
        return {*map(self._unwidened, term.factors), *term.predicates}

    def _total(self, reduction: Reduction, term: Term) -> Id | None:
        """The reduction of the tile's part of a term, if the KV loop can take it."""
        new = self._new
        if not term.factors and self._linear:
            term = dataclasses.replace(term, factors=(new.constant(1),))
        if not term.factors or term.assumes:
            return None
        if self._gradient is not None and self._gradient in term.factors:
            return None if self._exact else self._sum_over_features(term, self._gradient)

        args = [term.tile(new)]
        for shifted_score in term.factors_of_type(new, ShiftedScore):
            correction = self._total(reduction, term.without(shifted_score))
            if correction is not None:
                args.append(correction)
        return new.add(reduction.with_args(args))

    def _sum_over_features(self, term: Term, gradient: Id) -> Id | None:
        """`sum(dP * p) = sum(dO * (p @ v))`, if `p @ v` can be the forward kernel's chained dot."""
        new, dot = self._new, self._new[gradient]
        assert isinstance(dot, Dot)
        probabilities = term.without(gradient)
        if not probabilities.factors or term.factors.count(gradient) > 1:
            return None
        tile = probabilities.tile(new)
        output = new.add(
            ChainedDot((tile,), F32, self._keys, dot.source, values=dot.rhs, along=dot.over)
        )
        if self._chained_dot not in (None, output):
            return None
        self._chained_dot = output
        products = new.apply("multiply", output, new.add(dot.lhs))
        return new.add(Sum((products,), F32, over=dot.over))

    def _unwidened(self, value: Id) -> Id:
        return unwidened(self._new, value, only=HALVES)
