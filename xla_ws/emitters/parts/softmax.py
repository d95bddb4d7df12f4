"""The online softmax, which takes a row's scores one block of columns at a time.

Probabilities are measured from the row max so far. When a block raises that, every sum of them is
multiplied by a correction. For the blocks [1, 2] and [4]:

    row_max = 2    row_sum = exp(1 - 2) + exp(2 - 2)
    row_max = 4    row_sum = row_sum * exp(2 - 4) + exp(4 - 4)
"""

import math
from dataclasses import dataclass

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.register_tiles import column_of, converted, row_maximum
from xla_ws.emitters.ir.terms import Fragment, Value, Var, call
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.emitters.parts.reductions import MINUS_INFINITY, RowReductions
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Id,
    Max,
    Probability,
    Reduction,
    ShiftedScore,
    Sum,
)
from xla_ws.fusion.softmax import softmax_scale
from xla_ws.fusion.softmax.softmax_scale import LOG2_E

_NEW_MAX, _BASE, _CORRECTION = Var("new_max"), Var("base"), Var("correction")
_SLOPE, _OFFSET, _PREVIOUS_OFFSET = Var("slope"), Var("offset"), Var("previous_offset")

_LARGEST_OFFSET = 2.0**26
"""Up to here, an offset's rounding moves a probability by a factor of four at most."""


@dataclass(frozen=True)
class ScaledScores:
    """What a moderate softmax in scaled f16 takes into its exponent's FMA, at no cost."""

    dot: Id
    product: Value
    unit: Value
    """The dot is `product` times this power of two."""
    lift: float
    """The power of two that all probabilities are multiplied by."""


class OnlineSoftmax:
    """Adds the probabilities and every row reduction to an evaluator whose dots are bound.

    An expression with no `Probability` gets only its reductions. `in_bounds` and `omitted` are
    as for `RowReductions`.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        in_bounds: Value | None,
        omitted: Id | None = None,
        scaled: ScaledScores | None = None,
    ) -> None:
        self._scaled, self._in_bounds = scaled, in_bounds
        self._evaluator, self._expression = evaluator, evaluator.expression
        self._reductions = RowReductions(evaluator, in_bounds, omitted)
        self.running = self._reductions.running
        self._probability = next(iter(self._expression.of_type(Probability).values()), None)

        # A loss may take several softmaxes of its logits, as at two temperatures.
        probabilities = self._expression.of_type(Probability)
        row_maxima = [x.args[1] for x in probabilities.values()]
        pending = [i for i in self.running if i not in row_maxima]
        for i, probability in probabilities.items():
            self._bind_probability(i, probability)
            if i != max(probabilities):
                own = self._measured_from(probability.args[1])
                self._update([j for j in pending if j in own])
                pending = [j for j in pending if j not in own]
        self._update(pending)  # Each shift of a sum has now read the old sum of its coefficients.
        self.chained_tile: Value | None = None
        """What a chained dot multiplies: the probabilities, with any dropout or other factor."""
        dot = next(iter(self._expression.of_type(ChainedDot).values()), None)
        if dot is not None:
            self.chained_tile = self._reductions.terms(dot.args[0], Sum)

        self.start: Block = (*evaluator.preamble, *self._reductions.reset())
        """The statements that come before a row's first block."""
        if self._probability is not None and self._probability.is_moderate:
            self.start += (Let(_OFFSET, column_of(MINUS_INFINITY, evaluator.fragment)),)
        self.step: Block = (*evaluator.vector_copies, *evaluator.per_subtile)
        """The statements that take in one more block."""

    def rescale(self, acc: Var, fragment: Fragment) -> Block:
        """Applies the latest correction to an accumulator of the chained dot."""
        if not any(map(self._has_probabilities, self._expression.of_type(ChainedDot))):
            return ()
        return (Let(acc, acc * converted(_CORRECTION, fragment)),)

    def probability_of_max(self, total: Id) -> Value | None:
        """What a finished sum must be divided by, if the row max's own probability was not one."""
        probability = self._probability
        if probability is None or not probability.is_moderate or not self._has_probabilities(total):
            return None
        base, slope = _base_and_slope(self.running[probability.args[1]], probability.scale)
        return call("fast_exp2(gl.fma({0}, {1}, -{2}))", base, slope, self._offset(base, slope))

    def _offset(self, base: Value, slope: Value) -> Value:
        offset = call("product({0}, {1})", base, slope)
        if self._scaled is None:
            return offset
        return call(f"{{0}} - {math.log2(self._scaled.lift)}", offset)

    def _update(self, reductions: list[Id]) -> None:
        for i in reductions:
            self._reductions.update(i, _CORRECTION if self._has_probabilities(i) else 1)

    def _measured_from(self, row_max: Id) -> set[Id]:
        return self._expression.downstream([row_max])

    def _bind_probability(self, i: Id, probability: Probability) -> None:
        if probability.is_moderate:
            exponent = self._exponent_by_fma(probability)
        else:
            exponent = self._exponent_by_subtraction(probability)
        self._evaluator.bind(i, call("fast_exp2({0})", exponent))
        if not probability.is_moderate:
            for j, shifted in self._expression.of_type(ShiftedScore).items():
                if shifted.args[1] == probability.args[1]:
                    scores = self._evaluator.value(probability.args[0])
                    self._evaluator.bind(j, call("difference({0}, {1})", scores, _BASE))

    def _exponent_by_fma(self, probability: Probability) -> Value:
        """`score * slope - offset`. A row's probabilities all share the rounding of its offset."""
        score, row_max = probability.args
        running, scores = self.running[row_max], self._reductions.terms(score, Max)
        block_max = row_maximum(scores)
        factor: Value = _SLOPE
        if self._scaled and self._scaled.dot == score and self._in_bounds is None:
            scores, unit = self._scaled.product, self._scaled.unit
            block_max, factor = row_maximum(scores) * unit, _SLOPE * unit
        base, slope = _base_and_slope(running, probability.scale)
        self._evaluator.per_subtile += [
            Let(running, call("maximum({0}, {1})", running, block_max)),
            Let(_SLOPE, slope),
            Let(_PREVIOUS_OFFSET, _OFFSET),
            Let(_OFFSET, self._offset(base, _SLOPE)),
            Let(_CORRECTION, call("fast_exp2({0} - {1})", _PREVIOUS_OFFSET, _OFFSET)),
        ]
        return call("gl.fma({0}, {1}, -{2})", scores, factor, _OFFSET)

    def _exponent_by_subtraction(self, probability: Probability) -> Value:
        """`(score - base) * slope`, which takes one more instruction and suits any scores."""
        score, row_max = probability.args
        running, scores = self.running[row_max], self._reductions.terms(score, Max)
        slope = repr(probability.scale * LOG2_E)
        self._evaluator.per_subtile += [
            Let(_NEW_MAX, call("maximum({0}, {1})", running, row_maximum(scores))),
            Let(_BASE, _zero_if_empty(_NEW_MAX)),
            *self._shift_sums(row_max, _zero_if_empty(running) - _BASE),
            Let(_CORRECTION, call(f"fast_exp2(({{0}} - {{1}}) * {slope})", running, _BASE)),
            Let(running, _NEW_MAX),
        ]
        return call(f"difference({{0}}, {{1}}) * {slope}", scores, _BASE)

    def _shift_sums(self, row_max: Id, shift: Value) -> list[Let]:
        """Moves each sum that has a `ShiftedScore` as a factor to the new base.

        That is `sum(p * (s - new)) = sum(p * (s - old)) + (old - new) * sum(p)`.
        """
        reductions, statements = self._expression.of_type(Reduction), []
        for i, total in self.running.items():
            if len(reductions[i].args) > 1 and i in self._measured_from(row_max):
                plain_sum = self.running[reductions[i].args[1]]
                # A sum of nothing stays zero, even if the shift is NaN.
                change = call("gl.where({1} == 0.0, 0.0, {0} * {1})", shift, plain_sum)
                statements.append(Let(total, total + change))
        return statements

    def _has_probabilities(self, i: Id) -> bool:
        return not self._expression.upstream([i]).isdisjoint(self._expression.of_type(Probability))


def _zero_if_empty(row_max: Value) -> Value:
    """A row with no score yet has a max of minus infinity, which cannot be subtracted."""
    return call("gl.where({0} == float('-inf'), 0.0, {0})", row_max)


def _base_and_slope(row_max: Value, scale: float) -> tuple[Value, Value]:
    """A finite stand-in for the row max, and what the exponent multiplies the scores by.

    A large base takes a power of two for its slope, since the rounding of their product could
    overflow the exponential. Scores of that size lie too far apart for the slope to matter.
    """
    slope, steep = scale * LOG2_E, softmax_scale.steep_slope(scale)
    base = call(f"maximum({{0}}, {-softmax_scale.largest_score(scale)!r})", row_max)
    choice = f"gl.where(gl.abs({{0}}) < {_LARGEST_OFFSET / slope:.5e}, {slope!r}, {steep!r})"
    return base, call(choice, row_max)
