"""Statements that fold one more tile into a row's running maxima and sums."""

from xla_ws.emitters.hopper.register_tiles import column_of, converted, row_maximum, row_sum
from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.terms import Fragment, Value, Var, call
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.fusion.attention.recompute import LOG2_E
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    BlockMax,
    ChainedDot,
    Reduction,
    ShiftedScore,
)
from xla_ws.fusion.softmax import softmax_scale

_TOP, _BASE, _SHRINK = map(Var, ("top", "base", "shrink"))
_SLOPE, _OFFSET, _LAST_OFFSET = map(Var, ("slope", "offset", "last_offset"))
_LARGEST_OFFSET = 2.0**26
"""Up to here, its rounding moves a weight by a factor of four at most."""
_NOTHING = {"maximum": "float('-inf')", "add": "0.0", "any": "0.0"}


class Softmax:
    """`inside` tells the tile's real columns from those past the edge, if there can be any.

    The evaluator has its products bound. The sum `elsewhere` is left to the emitter.
    """

    def __init__(
        self,
        expression: Expression,
        evaluator: Evaluator,
        inside: Value | None,
        elsewhere: int | None = None,
    ) -> None:
        self._expression, self._evaluator, self._inside = expression, evaluator, inside
        folds = expression.of_type(Reduction)
        self.running = {
            i: Var(f"row_{f.op}{i}")
            for i, f in folds.items()
            if f.op in _NOTHING and i != elsewhere
        }
        self.chained_dot = next(iter(expression.of_type(ChainedDot)), None)
        self._weight = expression.probability

        self._is_one_fma = self._weight is not None and folds[self._weight].is_moderate
        top = None
        if self._weight is not None:
            score, top = folds[self._weight].args
            weigh = self._weigh_by_fma if self._is_one_fma else self._weigh
            weigh(self._weight, score, top)
        for i in self.running:
            if i != top:
                self._fold(i, folds[i])
        if self.chained_dot is not None:
            self.weights = self._tile(folds[self.chained_dot].args[0], "add")
        self.step: Block = (*evaluator.vectors, *evaluator.each)

        reset = (
            Let(running, column_of(_NOTHING[folds[i].op], evaluator.fragment))
            for i, running in self.running.items()
        )
        self.start: Block = (*evaluator.preamble, *reset)
        if self._is_one_fma:
            self.start += (Let(_OFFSET, column_of(_NOTHING["maximum"], evaluator.fragment)),)

    def rescale(self, acc: Var, fragment: Fragment) -> Block:
        if self.chained_dot is None or not self._is_weighted(self.chained_dot):
            return ()
        return (Let(acc, acc * converted(_SHRINK, fragment)),)

    def greatest_weight(self, number: int) -> Value | None:
        """What a finished sum must be divided by, if the weight of a row's maximum was not one."""
        if self._weight is None or not self._is_one_fma or not self._is_weighted(number):
            return None
        weight = self._expression.of_type(Reduction)[self._weight]
        base, slope = _line(self.running[weight.args[1]], weight.scale)
        return call("fast_exp2(gl.fma({0}, {1}, -product({0}, {1})))", base, slope)

    def _weigh_by_fma(self, weight: int, score: int, top: int) -> None:
        """`exp2(score * slope - offset)`. A row's weights all share the rounding of its offset."""
        running, tile = self.running[top], self._tile(score, "maximum")
        base, slope = _line(running, self._expression.of_type(Reduction)[weight].scale)
        self._evaluator.each += [
            Let(running, call("maximum({0}, {1})", running, row_maximum(tile))),
            Let(_SLOPE, slope),
            Let(_LAST_OFFSET, _OFFSET),
            Let(_OFFSET, call("product({0}, {1})", base, _SLOPE)),
            Let(_SHRINK, call("fast_exp2({0} - {1})", _LAST_OFFSET, _OFFSET)),
        ]
        power = call("gl.fma({0}, {1}, -{2})", tile, _SLOPE, _OFFSET)
        self._evaluator.bind(weight, call("fast_exp2({0})", power))

    def _weigh(self, weight: int, score: int, top: int) -> None:
        """`exp((score - top) * scale)`, with `top` the greatest score so far."""
        folds, running = self._expression.of_type(Reduction), self.running[top]
        tile, scale = self._tile(score, "maximum"), folds[weight].scale
        slope = repr(scale * LOG2_E)
        power = call(f"difference({{0}}, {{1}}) * {slope}", tile, _BASE)
        base = "gl.where({0} == float('-inf'), 0.0, {0})"
        moved = "gl.where({1} == 0.0, 0.0, {0} * {1})"  # A sum of nothing stays zero beside a NaN.
        shift = call(base, running) - _BASE
        corrections = (
            Let(total, total + call(moved, shift, self.running[folds[i].args[1]]))
            for i, total in self.running.items()
            if len(folds[i].args) > 1
        )
        self._evaluator.each += [
            Let(_TOP, call("maximum({0}, {1})", running, row_maximum(tile))),
            Let(_BASE, call(base, _TOP)),
            *corrections,
            Let(_SHRINK, call(f"fast_exp2(({{0}} - {{1}}) * {slope})", running, _BASE)),
            Let(running, _TOP),
        ]
        self._evaluator.bind(weight, call("fast_exp2({0})", power))
        for i in self._expression.of_type(ShiftedScore):
            self._evaluator.bind(
                i, call("difference({0}, {1})", self._evaluator.value(score), _BASE)
            )

    def _fold(self, number: int, fold: Reduction) -> None:
        running, tile = self.running[number], self._tile(fold.args[0], fold.op)
        if fold.op == "add":
            before = running * _SHRINK if self._is_weighted(number) else running
            total = before + row_sum(tile)
        else:
            total = call("maximum({0}, row_maximum({1}))", running, tile)
        self._evaluator.each.append(Let(running, total))

    def _tile(self, number: int, op: str) -> Value:
        """A step's values, with those past the edge made nothing to `op`."""
        peaks = (x.args[0] for x in self._expression.of_type(BlockMax).values())
        is_masked = number == self._weight or (op == "maximum" and number in peaks)
        inside = None if is_masked else self._inside
        return self._evaluator.tile(number, inside, _NOTHING[op])

    def _is_weighted(self, number: int) -> bool:
        return self._weight in self._expression.upstream([number])


def _line(top: Value, scale: float) -> tuple[Value, Value]:
    """A finite base for a row whose greatest score is `top`, and the slope of its exponent.

    A large base takes a power of two for its slope, since the rounding of their product could
    overflow the exponential. Scores of that size lie too far apart for the slope to matter.
    """
    slope, steep = scale * LOG2_E, softmax_scale.steep_slope(scale)
    base = call(f"maximum({{0}}, {-softmax_scale.largest_score(scale)!r})", top)
    choice = f"gl.where(gl.abs({{0}}) < {_LARGEST_OFFSET / slope:.5e}, {slope!r}, {steep!r})"
    return base, call(choice, top)
