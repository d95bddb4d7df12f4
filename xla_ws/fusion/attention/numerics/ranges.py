"""Keeps the backward pass's operands within the range of f16, where the program has them in f32.

Gradients are often so small that f16 would flush them. So each such operand is multiplied by a
power of two before it is rounded, and the result is divided by it again. XLA finds the powers at
run time. dO gets one for each query, `a`, from its elements. A tile gets one for each head, `b`,
from the bound on each row that `bounds` gives:

    dP = (f16(dO * a) @ V.T) / a
    dQ = (f16(dS * b) @ K) / b
    dV = (f16(P * (b / a)).T @ f16(dO * a)) / b

dV sums over the queries, so there `a` cannot wait for the result, and the tile undoes it.
"""

import dataclasses
import itertools
from collections.abc import Container
from dataclasses import dataclass

from xla_ws.dtypes import F16, F32
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Instruction, Load, Pointwise


@dataclass(frozen=True)
class ScaledOperand:
    """Two further inputs of a kernel: a copy of dO, and what each row was multiplied by."""

    copy: Load
    scales: Load


@dataclass(frozen=True)
class Scaling:
    """The scales that one kernel reads.

    No scale spans heads, so that no example of a batch changes another's bits.
    """

    operands: dict[Load, ScaledOperand]
    tiles: dict[Id, Load]
    """The scale of the tile of each chained dot that has a bound."""
    inputs: int
    """The number of the kernel's inputs, with all of these."""

    @classmethod
    def of(cls, spec: AttentionBackwardSpec) -> "Scaling":
        expression, numbers = spec.expression, itertools.count(len(spec.inputs))

        def new_input(axes: Axes, among: Container[Axis]) -> Load:
            return Load(next(numbers), row_major(tuple(x for x in axes if x in among)), F32)

        operands = {
            x: ScaledOperand(
                copy=new_input(x.index.nesting, among=x.index.axes),
                scales=new_input(spec.batch + spec.queries, among=x.index.axes),
            )
            for x in expression.operands
            if _needs_scaling(spec, x)
        }

        # dQ and dK multiply the same tile, and share its scale.
        shared: dict[tuple[Id, Axes], Load] = {}
        tiles = {}
        for i, x in expression.of_type(ChainedDot).items():
            if len(x.args) > 1:
                bound, undone = x.args[1], x.values.index.axes if x.values in operands else ()
                if (bound, undone) not in shared:
                    axes = expression.axes[bound].union(undone)
                    shared[bound, undone] = new_input(spec.batch, among=axes)
                tiles[i] = shared[bound, undone]
        return cls(operands, tiles, inputs=next(numbers))

    def applied(self, expression: Expression) -> Expression:
        """A chained dot's second argument, its bound, becomes the scale to divide its result by."""

        def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
            if isinstance(x, Dot) and (x.lhs in self.operands or x.rhs in self.operands):
                value = self._scaled_dot(new, x)
                must_round = i in expression.rounded
                return new.add(Pointwise("convert", (value,), x.dtype)) if must_round else value
            if isinstance(x, ChainedDot) and i in self.tiles:
                return self._scaled_chained_dot(new, x, self.tiles[i])
            return None

        return expression.rewrite(rule).pruned()

    def _scaled_dot(self, new: Rewriter, dot: Dot) -> Id:
        if dot.lhs in self.operands:
            scaled = self.operands[dot.lhs]
            dot = dataclasses.replace(dot, lhs=scaled.copy, dtype=F32)
        else:
            scaled = self.operands[dot.rhs]
            dot = dataclasses.replace(dot, rhs=scaled.copy, dtype=F32)
        return new.apply("divide", new.add(dot), new.add(scaled.scales))

    def _scaled_chained_dot(self, new: Rewriter, dot: ChainedDot, tile_scale: Load) -> Id:
        scale = new.add(tile_scale)
        factor, values = scale, dot.values
        if values in self.operands:
            scaled = self.operands[values]
            factor, values = new.apply("divide", scale, new.add(scaled.scales)), scaled.copy
        tile = new.apply("multiply", dot.args[0], factor)
        return new.add(dataclasses.replace(dot, args=(tile, scale), values=values))


def _needs_scaling(spec: AttentionBackwardSpec, operand: Load) -> bool:
    """Whether it is a dO in f32. Q, K and V stay as the forward pass had them."""
    s = spec.dots[0]
    return (
        operand.dtype == F32
        and spec.operand_type == F16
        and operand.input not in (s.lhs.input, s.rhs.input)
        and set(spec.keys).isdisjoint(operand.index.axes)
    )
