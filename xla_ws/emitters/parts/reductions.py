"""Statements that keep a running maximum or sum for each row, as subtiles of columns go by."""

from xla_ws.emitters.ir.program import Block, Let
from xla_ws.emitters.ir.register_tiles import column_of, row_maximum, row_sum
from xla_ws.emitters.ir.terms import Arange, Value, Var, call
from xla_ws.emitters.parts.evaluator import Evaluator
from xla_ws.fusion.ir import one_hots
from xla_ws.fusion.ir.instructions import AnyTrue, BlockMax, Id, Max, Reduction, Sum

MINUS_INFINITY = "float('-inf')"

_NAMES: dict[type[Reduction], str] = {Max: "row_max", Sum: "row_sum", AnyTrue: "row_any"}
_IDENTITIES: dict[type[Reduction], str] = {Max: MINUS_INFINITY, Sum: "0.0", AnyTrue: "0.0"}


class RowReductions:
    """The reductions of an evaluator's expression that give one value to a row.

    `in_bounds` tells a subtile's real columns from those past the edge, if there can be any.
    The reduction `omitted` is left to the emitter.
    """

    def __init__(
        self, evaluator: Evaluator, in_bounds: Value | None, omitted: Id | None = None
    ) -> None:
        self._evaluator, self._in_bounds = evaluator, in_bounds
        self._reductions = evaluator.expression.of_type(Reduction)
        self.running = {
            i: Var(f"{_NAMES[type(reduction)]}{i}")
            for i, reduction in self._reductions.items()
            if type(reduction) in _NAMES and i != omitted
        }
        """The variable that holds each one so far."""

    def reset(self) -> Block:
        fragment = self._evaluator.fragment
        return tuple(
            Let(running, column_of(_IDENTITIES[type(self._reductions[i])], fragment))
            for i, running in self.running.items()
        )

    def update(self, i: Id, correction: Value = 1) -> None:
        """Has each subtile join a reduction. A sum so far is first multiplied by `correction`."""
        evaluator, term = self._evaluator, self._reductions[i].args[0]
        one_hot = one_hots.find(evaluator.expression, term, evaluator.tile.columns.axes)
        # Beside a block max, the whole tile waits in f32, and a branch would spill.
        has_room = not evaluator.expression.of_type(BlockMax)
        if one_hot and isinstance(self._reductions[i], Sum) and correction == 1 and has_room:
            with evaluator.branch(self._has_a_label(one_hot), term):
                self._update(i, correction)
        else:
            self._update(i, correction)

    def _has_a_label(self, one_hot: one_hots.OneHot) -> Value:
        """Whether any row of this warp has its label in the subtile, which is rare."""
        evaluator, fragment = self._evaluator, self._evaluator.fragment
        column = evaluator.value(one_hot.label) - evaluator.in_first_column(one_hot.position)
        return call("any_within({0}, {1}, {2})", column, fragment.columns, Arange(fragment, 0))

    def _update(self, i: Id, correction: Value) -> None:
        reduction, running = self._reductions[i], self.running[i]
        terms = self.terms(reduction.args[0], type(reduction))
        if isinstance(reduction, Sum):
            updated = running * correction + row_sum(terms)
        else:
            updated = call("maximum({0}, {1})", running, row_maximum(terms))
        self._evaluator.per_subtile.append(Let(running, updated))

    def terms(self, i: Id, kind: type[Reduction]) -> Value:
        """An instruction's values, with those past the edge made the identity of a reduction."""
        in_bounds = None if self._is_masked_already(i, kind) else self._in_bounds
        return self._evaluator.masked(i, in_bounds, _IDENTITIES[kind])

    def _is_masked_already(self, i: Id, kind: type[Reduction]) -> bool:
        """Past the edge, a probability is zero and a block max's argument is minus infinity."""
        expression = self._evaluator.expression
        if i == expression.probability:
            return True
        return kind is Max and any(x.args[0] == i for x in expression.of_type(BlockMax).values())
