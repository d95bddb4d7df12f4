"""Bounds each row of a backward tile ahead of its kernel, so that `ranges` can scale it into f16.

The bound is made of row values, which XLA computes from dO, V and what the forward kernel saved.
For `dS = P / l * (dP - D)`:

    P     <=  min(1, l)
    |dP|  <=  sum(|dO|) * max(|V|)
    |dS|  <=  min(1, l) / l * (sum(|dO|) * max(|V|) + |D|)

A loose bound wastes range, so only a softmax's own arithmetic is reasoned about. Any other tile is
measured, as `rowsum(|tile|)`, which takes one more kernel.
"""

from collections.abc import Collection

from xla_ws.dtypes import F32
from xla_ws.fusion.attention.numerics.probabilities import factors
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Dot,
    Id,
    Instruction,
    Max,
    Pointwise,
    Probability,
    Reduction,
    Sum,
    is_evaluable,
)
from xla_ws.fusion.ir.selects import MaskedValue, Predicate, as_masked

type _Given = frozenset[Predicate]
"""A bound need only hold for the elements that these conditions keep."""


def bounded(expression: Expression, keys: Axes, chained_dots: Collection[Id]) -> Expression:
    """Gives each of `chained_dots` a second argument: a bound on each row's finite elements."""
    tiles = {i: x.args[0] for i, x in expression.of_type(ChainedDot).items() if i in chained_dots}

    def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
        if not isinstance(x, ChainedDot) or i not in tiles:
            return None
        tile = x.args[0]
        bound = _Reasoning(new, keys, tiles[i]).bound()
        if bound is None:
            bound = new.add(Sum((new.apply("finite_abs", tile),), F32, over=keys))
        return new.add(x.with_args((tile, bound)))

    return expression.rewrite(rule).pruned()


class _Reasoning:
    """Bounds one tile. Methods take ids of the source, and give a new id, or None for no bound."""

    def __init__(self, new: Rewriter, keys: Axes, tile: Id) -> None:
        self._new, self._source, self._keys, self._tile = new, new.source, keys, tile
        _, *self._dp = new.source.of_type(Dot)
        reductions = new.source.of_type(Reduction)
        self._row_reductions = {i for i, x in reductions.items() if x.over == keys}
        self._found: dict[tuple[Id, _Given], Id | None] = {}

    def bound(self) -> Id | None:
        if self._source.probability is None:
            return None
        return self._of(self._tile, frozenset())

    def _of(self, i: Id, given: _Given) -> Id | None:
        if (i, given) not in self._found:
            self._found[i, given] = self._of_row(i) if self._is_row(i) else self._of_tile(i, given)
        return self._found[i, given]

    def _of_row(self, i: Id) -> Id | None:
        if not self._xla_can_compute(i):
            return None
        value = self._new.new_ids[i]
        if self._new[value].dtype != F32:
            value = self._new.apply("convert", value)
        return self._new.apply("abs", value)

    def _of_tile(self, i: Id, given: _Given) -> Id | None:
        for choice in as_masked(self._source, i):
            if choice.fill.value == 0:
                return self._of_cleared(choice, given)
        match x := self._source[i]:
            case Dot() if i in self._dp and x.over:
                return self._of_dp(x)
            case Probability():
                return self._of_probability(i, given)
            case Pointwise(op="tanh"):
                return self._new.constant(1)
            case Pointwise():
                return self._of_arithmetic(x, given)
        return None

    def _of_arithmetic(self, x: Pointwise, given: _Given) -> Id | None:
        found = [self._of(arg, given) for arg in x.args]
        bounds = [bound for bound in found if bound is not None]
        if len(bounds) < len(found):
            return None
        match x.op:
            case "negate" | "convert":
                return bounds[0]
            case "add" | "subtract":
                return self._new.apply("add", *bounds)
            case "multiply":
                return self._new.apply("multiply", *bounds)
            case "divide" if self._is_row(x.args[1]):  # A row value's bound is its very size.
                return self._new.apply("divide", *bounds)
        return None

    def _of_dp(self, dp: Dot) -> Id:
        """`sum(|dO|) * max(|V|)`."""
        new = self._new
        do = new.apply("finite_abs", new.add(dp.lhs))
        v = new.apply("finite_abs", new.add(dp.rhs))
        sum_of_do = new.add(Sum((do,), F32, over=dp.over))
        max_of_v = new.add(Max((v,), F32, over=self._keys + dp.over))
        return new.apply("multiply", sum_of_do, max_of_v)

    def _of_probability(self, probability: Id, given: _Given) -> Id | None:
        """`min(1, l)`, for each row sum l in the tile.

        A sum that divides the tile may be tiny, as an empty row's is. Then so is each of its terms,
        but that says nothing of an element that the sum has scaled or left out.
        """
        source = self._source
        in_forward_pass = source.upstream([self._tile]) - source.downstream(self._dp)
        bound = self._new.constant(1)
        for i, row_sum in source.of_type(Sum).items():
            if i in in_forward_pass and row_sum.over == self._keys:
                besides = factors(source, row_sum.args[0], probability)
                if besides.values or not besides.conditions <= given:
                    return None
                bound = self._new.apply("minimum", bound, self._new.new_ids[i])
        return bound

    def _of_cleared(self, choice: MaskedValue, given: _Given) -> Id | None:
        """The bound of `where(condition, kept, 0)`, which is zero in a row that is cleared whole.

        Such a row has no output, so a norm after it may give it a huge dO. That must not cost the
        other rows their range.
        """
        new = self._new
        condition, keeps, kept, _ = choice
        bound = self._of(kept, given | {choice.predicate})
        if bound is None:
            return None

        def cleared(value: Id) -> Id:
            return new.masked(value, new.new_ids[condition], keeps, new.constant(0))

        if self._is_row(condition):
            return cleared(bound) if self._xla_can_compute(condition) else None
        if self._is_ds(kept):
            return bound  # This is the gradient of a mask on the scores, which clears no output.
        keeps_any = new.add(AnyTrue((cleared(new.constant(1)),), F32, over=self._keys))
        return new.apply("multiply", bound, keeps_any)

    def _is_ds(self, tile: Id) -> bool:
        """Whether it is made of both P and dP."""
        parts = self._source.upstream([tile], stop=self._row_reductions)
        return self._source.probability in parts and not parts.isdisjoint(self._dp)

    def _xla_can_compute(self, row: Id) -> bool:
        """Whether XLA can compute a row value from the reductions, which kernels save."""
        saved = self._row_reductions
        needed = self._source.upstream([row], stop=saved) - saved
        return all(is_evaluable(self._source[i]) for i in needed)

    def _is_row(self, i: Id) -> bool:
        return self._source.axes[i].isdisjoint(self._keys)
