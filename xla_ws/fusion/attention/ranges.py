"""Keeps the backward pass's operands within the range of f16, where the program has them in f32.

Gradients are often so small that f16 would flush them. So each such operand is multiplied by a
power of two before it is rounded, and divided out again. XLA finds the powers at run time: for dO
one to a query, from its elements, and for a tile one to a head, from a bound on each row.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Container
from dataclasses import dataclass

from xla_ws.dtypes import F16, F32
from xla_ws.fusion.attention.backward import AttentionBackwardSpec
from xla_ws.fusion.attention.masks import choices
from xla_ws.fusion.attention.probabilities import Condition, weighted
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, row_major
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Dot,
    Load,
    Max,
    Operation,
    Pointwise,
    Reduction,
    Sum,
    is_evaluable,
)


def bounded(expression: Expression, keys: Axes, contractions: Collection[int]) -> Expression:
    """Gives each of `contractions` a second argument: a bound on each row's finite elements."""
    steps = Builder()
    number: list[int] = []
    bounds = _Bounds(expression, keys, steps, number)
    for i, step in enumerate(expression.instructions):
        copy = renumbered(step, number.__getitem__)
        if isinstance(step, ChainedDot) and i in contractions:
            args = number[step.args[0]], bounds.of_tile(step.args[0])
            copy = dataclasses.replace(step, args=args)
        number.append(steps.add(copy))
    return steps.expression(number[i] for i in expression.results).pruned()


class _Bounds:
    """A loose bound wastes range, so only a softmax's own arithmetic is reasoned about.

    Any other tile is measured, which takes a kernel.
    """

    def __init__(self, source: Expression, keys: Axes, steps: Builder, number: list[int]) -> None:
        self._source, self._keys, self._steps, self._number = source, keys, steps, number
        self._gradient = list(source.of_type(Dot))[1:]
        self._sums = {i for i, fold in source.of_type(Reduction).items() if fold.over == keys}

    def of_tile(self, tile: int) -> int:
        reasoned = None if self._source.probability is None else self._reasoned(tile)
        if reasoned is not None:
            return reasoned
        sizes = self._steps.apply("finite_abs", self._number[tile])
        return self._steps.add(Sum((sizes,), F32, over=self._keys))

    def _reasoned(self, tile: int) -> int | None:
        source, apply = self._source, self._steps.apply

        @functools.cache
        def bound(i: int, holding: frozenset[Condition]) -> int | None:
            """Of the elements where those conditions hold."""
            step = source.instructions[i]
            if source.axes[i].isdisjoint(self._keys):
                return apply("abs", self._widened(self._number[i])) if self._is_known(i) else None
            if isinstance(step, Dot):
                return self._of_gradient(step) if i in self._gradient and step.over else None
            if not isinstance(step, Operation):
                return None
            if step.op == "weight":
                return self._of_weight(i, tile, holding)
            if step.op == "tanh":
                return self._steps.constant(1)
            for condition, keeps, kept, other in choices(source, i):
                if other.value == 0:
                    inner = bound(kept, holding | {(condition, keeps)})
                    return None if inner is None else self._cleared(inner, kept, condition, keeps)
            args = [x for arg in step.args if (x := bound(arg, holding)) is not None]
            if len(args) < len(step.args):
                return None
            if step.op in ("negate", "convert"):
                return args[0]
            if step.op in ("add", "subtract"):
                return apply("add", *args)
            by_a_row = step.op == "divide" and source.axes[step.args[1]].isdisjoint(self._keys)
            return apply(step.op, *args) if step.op == "multiply" or by_a_row else None

        return bound(tile, frozenset())

    def _cleared(self, bound: int, kept: int, condition: int, keeps: bool) -> int | None:
        """A row that is cleared after the softmax has no output, and so may get a huge dO."""
        source, steps = self._source, self._steps

        def where(value: int) -> int:
            branches = value, steps.constant(0)
            return steps.apply("select", self._number[condition], *branches[:: 1 if keeps else -1])

        if source.axes[condition].isdisjoint(self._keys):
            return where(bound) if self._is_known(condition) else None
        inside = source.upstream([kept], stop=self._sums)
        if source.probability in inside and not inside.isdisjoint(self._gradient):
            return bound  # It masks the scores.
        has_any = steps.add(AnyTrue((where(steps.constant(1)),), F32, over=self._keys))
        return steps.apply("multiply", bound, has_any)

    def _is_known(self, row: int) -> bool:
        """Whether XLA can compute it from what kernels save."""
        needed = self._source.upstream([row], stop=self._sums).difference(self._sums)
        return all(is_evaluable(self._source.instructions[i]) for i in needed)

    def _of_weight(self, weight: int, tile: int, holding: frozenset[Condition]) -> int | None:
        """A sum that divides the tile may be tiny, as an empty row's is. Then so is each term."""
        source, result = self._source, self._steps.constant(1)
        forward = source.upstream([tile]) - source.downstream(self._gradient)
        for i, fold in source.of_type(Sum).items():
            if i in forward and fold.over == self._keys:
                terms = weighted(source, fold.args[0], weight)
                if terms.factors or not terms.conditions <= holding:
                    return None
                result = self._steps.apply("minimum", result, self._number[i])
        return result

    def _of_gradient(self, gradient: Dot) -> int:
        """`sum(|dO|) * max(|v|)`."""
        steps = self._steps
        lhs, rhs = (steps.apply("finite_abs", steps.add(x)) for x in (gradient.lhs, gradient.rhs))
        total = steps.add(Sum((lhs,), F32, over=gradient.over))
        top = steps.add(Max((rhs,), F32, over=self._keys + gradient.over))
        return steps.apply("multiply", total, top)

    def _widened(self, number: int) -> int:
        return number if self._steps[number].dtype == F32 else self._steps.apply("convert", number)


@dataclass(frozen=True)
class Scaled:
    """Two further inputs of a kernel: a copy of dO, and what each row was multiplied by."""

    copy: Load
    scales: Load


@dataclass(frozen=True)
class Scaling:
    """No scale spans heads, so that no example of a batch changes another's bits."""

    operands: dict[Load, Scaled]
    tiles: dict[int, Load]
    """The scale of each bounded contraction's tile. That tile also undoes the scales of dO."""
    inputs: int
    """The work's, and all of these."""

    @classmethod
    def of(cls, spec: AttentionBackwardSpec) -> "Scaling":
        """The operands that the forward pass has too stay as they were there."""
        expression, numbers = spec.expression, itertools.count(len(spec.inputs))

        def new(axes: Container[Axis], among: Axes) -> Load:
            return Load(next(numbers), row_major(tuple(x for x in among if x in axes)), F32)

        @functools.cache
        def of_tile(bound: int, undone: Axes) -> Load:
            return new(expression.axes[bound].union(undone), spec.batch)

        first, outer = spec.dots[0], spec.batch + spec.queries
        operands = {
            x: Scaled(new(x.index.axes, x.index.nesting), new(x.index.axes, outer))
            for x in expression.operands
            if (x.dtype, spec.operand_type) == (F32, F16)
            and x.input not in (first.lhs.input, first.rhs.input)
            and set(spec.keys).isdisjoint(x.index.axes)
        }
        tiles = {
            i: of_tile(x.args[1], x.values.index.axes if x.values in operands else ())
            for i, x in expression.of_type(ChainedDot).items()
            if x.args[1:]
        }
        return cls(operands, tiles, next(numbers))

    def applied(self, expression: Expression) -> Expression:
        """A contraction's second argument becomes the scale by which to divide its result."""
        steps = Builder()
        number: list[int] = []
        for i, step in enumerate(expression.instructions):
            if isinstance(step, Dot):
                number.append(self._product(steps, step, i in expression.rounded))
            elif isinstance(step, ChainedDot) and i in self.tiles:
                number.append(self._contraction(steps, step, number[step.args[0]], self.tiles[i]))
            else:
                number.append(steps.add(renumbered(step, number.__getitem__)))
        return steps.expression(number[i] for i in expression.results).pruned()

    def _product(self, steps: Builder, product: Dot, is_rounded: bool) -> int:
        sides = product.lhs, product.rhs
        if not (scaled := next(filter(None, map(self.operands.get, sides)), None)):
            return steps.add(product)
        lhs, rhs = (scaled.copy if x in self.operands else x for x in sides)
        value = steps.add(dataclasses.replace(product, lhs=lhs, rhs=rhs, dtype=F32))
        value = steps.apply("divide", value, steps.add(scaled.scales))
        return steps.add(Pointwise("convert", (value,), product.dtype)) if is_rounded else value

    def _contraction(self, steps: Builder, contraction: ChainedDot, tile: int, scale: Load) -> int:
        values, factor = contraction.values, steps.add(scale)
        if scaled := self.operands.get(values):
            values, factor = scaled.copy, steps.apply("divide", factor, steps.add(scaled.scales))
        args = steps.apply("multiply", tile, factor), steps.add(scale)
        return steps.add(dataclasses.replace(contraction, args=args, values=values))
