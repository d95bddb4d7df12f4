"""The scales of a backward kernel whose operands are all in scaled f16.

Each operand counts in a unit of its own, `u`. Each tile is multiplied by a power of two for its
head, `b`, before it is rounded:

    S  = (Q @ K.T) * (uQ * uK)             dV = (f16(P * b).T @ dO) / (b / udO)
    dP = (dO @ V.T) / (1 / udO / uV)       dQ = (f16(dS * b) @ K) / (b / uK)

The host puts all of these into one table, which is the kernel's next input.
"""

import dataclasses
import itertools
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Index, extent, row_major
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Instruction, Load


@dataclass(frozen=True)
class Units:
    """The loads from the table, in the order in which it holds them."""

    dots: dict[Id, Load]
    """The unit of S, and the reciprocal of that of dP. `factoring` cancels divisors for free."""
    gradient_scale: Load
    """The `b` of the tiles that follow from dP."""
    divisors: dict[Id, Load]
    """What the result of each chained dot is divided by."""
    after_dp: frozenset[Id]
    inputs: int
    """The number of the kernel's inputs, with the table."""

    PROBABILITY_SCALE = 2.0**14
    """The `b` of any other tile. It leaves room for what dropout multiplies by."""

    @classmethod
    def of(cls, spec: AttentionBackwardSpec) -> "Units":
        expression, table = spec.expression, len(spec.inputs)
        _, *dp = dots = expression.of_type(Dot)
        starts = itertools.count(len(dots), extent(spec.batch))

        def for_each_head() -> Load:
            return Load(table, Index(next(starts)) + row_major(spec.batch), F32)

        return cls(
            {i: Load(table, Index(n), F32) for n, i in enumerate(dots)},
            for_each_head(),
            {i: for_each_head() for i in expression.of_type(ChainedDot)},
            frozenset(expression.downstream(dp)),
            inputs=table + 1,
        )

    def applied(self, expression: Expression) -> Expression:
        """A chained dot gets its divisor as a second argument. The ids are those of the spec's."""

        def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
            if isinstance(x, Dot):
                op = "divide" if i in self.after_dp else "in_units"
                return new.apply(op, new.add(x), new.add(self.dots[i]))
            if not isinstance(x, ChainedDot):
                return None
            if i in self.after_dp:
                scale = new.add(self.gradient_scale)
            else:
                scale = new.constant(self.PROBABILITY_SCALE)
            args = new.apply("multiply", x.args[0], scale), new.add(self.divisors[i])
            return new.add(dataclasses.replace(x, args=args))

        return expression.rewrite(rule).pruned()
