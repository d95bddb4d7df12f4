"""Statements that fold one more tile into a row's running maxima and sums."""

import math

from xla_ws.dtypes import F32
from xla_ws.emitters import pointwise
from xla_ws.emitters.evaluator import Evaluator
from xla_ws.emitters.program import Block, Let
from xla_ws.emitters.registers import column_of, converted, row_maximum, row_sum
from xla_ws.emitters.terms import Fragment, Value, Var, call
from xla_ws.fusion import masks
from xla_ws.fusion.expression import Constant, Contraction, Expression, Fold
from xla_ws.fusion.multiples import factor, unscaled
from xla_ws.fusion.recompute import LOG2_E

_TOP, _BASE, _SHRINK = map(Var, ("top", "base", "shrink"))
_STAND_IN = -(2.0**100)
_NOTHING = {"maximum": "float('-inf')", "add": "0.0", "any": "0.0"}


class Softmax:
    """`inside` tells the tile's real columns from those past the edge, if there can be any.

    The evaluator has its products bound. The sum `elsewhere` is left to the emitter. If the
    expression has a peak, `peak` is the greatest of its argument.
    """

    def __init__(
        self,
        expression: Expression,
        evaluator: Evaluator,
        inside: Value | None,
        elsewhere: int | None = None,
        peak: Value | None = None,
    ) -> None:
        self._expression, self._evaluator, self._inside = expression, evaluator, inside
        folds = expression.of_type(Fold)
        self.running = {
            i: Var(f"row_{f.op}{i}")
            for i, f in folds.items()
            if f.op in _NOTHING and i != elsewhere
        }
        self.contraction = next(iter(expression.of_type(Contraction)), None)
        self._weight, self._peak = expression.weight, peak

        top = None if self._weight is None else self._weigh(self._weight, *folds[self._weight].args)
        for i in self.running:
            if i != top:
                self._fold(i, folds[i])
        if self.contraction is not None:
            self.weights = self._tile(folds[self.contraction].args[0], "add")
        self.step: Block = (*evaluator.vectors, *evaluator.each)

        reset = (
            Let(running, column_of(_NOTHING[folds[i].op], evaluator.fragment))
            for i, running in self.running.items()
        )
        self.start: Block = (*evaluator.preamble, *reset)

    def rescale(self, acc: Var, fragment: Fragment) -> Block:
        if self.contraction is None or not self._is_weighted(self.contraction):
            return ()
        return (Let(acc, acc * converted(_SHRINK, fragment)),)

    def _weigh(self, weight: int, score: int, top: int) -> int:
        """`exp(score - top)`, as one FMA and one exp2 where the scores are known to be moderate."""
        folds, running = self._expression.of_type(Fold), self.running[top]
        peak = next(iter(self._expression.folds("peak")), None)
        moderate = unscaled(self._expression, score)
        greatest: Value
        if peak is not None:
            assert self._peak is not None
            (kept,) = folds[peak].args
            scale = factor(self._expression, score, kept) or 1.0
            greatest = call(f"{{0}} * {scale!r}", self._peak)
            _, power = self._moderate(kept, scale) if moderate else self._general(score)
        elif filled := masks.filled(self._expression, score):
            greatest, power = self._filled(filled)
        else:
            greatest, power = self._moderate(*moderate) if moderate else self._general(score)
        base = "gl.where({0} == float('-inf'), 0.0, {0})"
        moved = "gl.where({1} == 0.0, 0.0, {0} * {1})"  # A sum of nothing stays zero beside a NaN.
        shift = call(base, running) - _BASE
        corrections = (
            Let(total, total + call(moved, shift, self.running[folds[i].args[1]]))
            for i, total in self.running.items()
            if len(folds[i].args) > 1
        )
        self._evaluator.each += [
            Let(_TOP, call("maximum({0}, {1})", running, greatest)),
            Let(_BASE, call(base, _TOP)),
            *corrections,
            Let(_SHRINK, call(f"fast_exp2(({{0}} - {{1}}) * {LOG2_E!r})", running, _BASE)),
            Let(running, _TOP),
        ]
        self._evaluator.bind(weight, call("fast_exp2({0})", power))
        for i in self._expression.folds("distance"):
            self._evaluator.bind(
                i, call("difference({0}, {1})", self._evaluator.value(score), _BASE)
            )
        return top

    def _general(self, score: int) -> tuple[Value, Value]:
        """The rows' maxima, and the power of two that the weight is."""
        tile = self._tile(score, "maximum")
        power = call(f"difference({{0}}, {{1}}) * {LOG2_E!r}", tile, _BASE)
        return row_maximum(tile), power

    def _moderate(self, step: int, scale: float) -> tuple[Value, Value]:
        tile = self._tile(step, "maximum")
        power = call(f"{{0}} * {scale * LOG2_E!r} - {{1}} * {LOG2_E!r}", tile, _BASE)
        return call(f"row_maximum({{0}}) * {scale!r}", tile), power

    def _filled(self, x: masks.Filled) -> tuple[Value, Value]:
        """For moderate scores beside a fill.

        The tile holds a stand-in for the fill, which the FMA takes far down. In a row that has only
        fills so far, it takes the stand-in to exactly zero.
        """
        evaluator, tile, peak = self._evaluator, Var("masked"), Var("peak")
        fill = pointwise.constant(Constant(repr(x.fill), F32))
        stand_in = call(repr(_STAND_IN)) if math.isfinite(x.fill) else fill
        branches = (evaluator.value(x.moderate), stand_in)[:: 1 if x.keeps else -1]
        value = call("gl.where({0}, {1}, {2})", evaluator.value(x.condition), *branches)
        if self._inside is not None:
            value = call("gl.where({0}, {1}, float('-inf'))", self._inside, value)
        evaluator.each += [Let(tile, value), Let(peak, row_maximum(tile))]
        greatest = call(
            f"gl.where({{0}} == {{1}}, {{2}}, {{0}} * {x.scale!r})", peak, stand_in, fill
        )
        slope = call(f"gl.where({{0}} == {{1}}, 1.0, {x.scale * LOG2_E!r})", _BASE, fill)
        shift = call(f"gl.where({{0}} == {{1}}, {_STAND_IN!r}, {{0}} * {LOG2_E!r})", _BASE, fill)
        return greatest, tile * slope - shift

    def _fold(self, number: int, fold: Fold) -> None:
        running, tile = self.running[number], self._tile(fold.args[0], fold.op)
        if fold.op == "add":
            before = running * _SHRINK if self._is_weighted(number) else running
            total = before + row_sum(tile)
        else:
            total = call("maximum({0}, row_maximum({1}))", running, tile)
        self._evaluator.each.append(Let(running, total))

    def _tile(self, number: int, op: str) -> Value:
        """A step's values, with those past the edge made nothing to `op`."""
        peaks = (x.args[0] for x in self._expression.folds("peak").values())
        is_masked = number == self._weight or (op == "maximum" and number in peaks)
        inside = None if is_masked else self._inside
        return self._evaluator.tile(number, inside, _NOTHING[op])

    def _is_weighted(self, number: int) -> bool:
        return self._weight in self._expression.upstream([number])
