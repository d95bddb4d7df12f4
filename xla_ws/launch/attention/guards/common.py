"""What the guards of both passes check."""

import abc
import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.attention import row_records
from xla_ws.emitters.attention.parameters import AttentionParameters
from xla_ws.emitters.ir.terms import Var
from xla_ws.emitters.kernel import BoundKernel
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.fusion.ir.indexing import Axes, extent
from xla_ws.fusion.ir.instructions import Load, Probability
from xla_ws.fusion.softmax.slope import slope
from xla_ws.launch.attention.guards.lines import Lines
from xla_ws.launch.host.code import Records
from xla_ws.launch.scaled.guard import (
    SMALLEST,
    Flags,
    Operands,
    RangeGuard,
    Search,
    is_normal,
    unit_of,
)

_LARGEST_TERM = 2.0**10
"""The most that one channel may add to a score.

The lack of range then moves no score by more than 2**-25. Nor do the scores of the kernel and of
its fallback differ by more than a probability's rounding, so each pass can choose for itself.
"""
ROW_TOLERANCE = 2.0**-10
"""The share of a row by which the lack of range may move it. TF32 moves it by half of that."""
LEAST_RANDOM = SMALLEST / 12**0.5 / ROW_TOLERANCE
"""How large a sum must be, for each root of its terms, to outweigh the rounding of tiny ones."""
LEAST_COHERENT = SMALLEST / 2 / ROW_TOLERANCE
"""The same for each of its terms, if their roundings may all go the same way."""


class AttentionGuard(RangeGuard, abc.ABC):
    @property
    def slope(self) -> float:
        """How fast the exponent moves with `Q @ K.T`."""
        expression = self.bound.spec.expression
        (probability,) = expression.of_type(Probability).values()
        of_score = slope(expression, probability.args[0])
        assert of_score is not None
        return of_score * probability.scale

    def fallback_parameters(self, search: Search) -> BlockLevelParameters:
        """A persistent kernel has few CTAs, and so returns soonest if nothing is flagged."""
        best = search()
        assert isinstance(best, AttentionParameters)
        return dataclasses.replace(best, persistent=True)

    @abc.abstractmethod
    def is_in_range(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Array:
        """Whether the kernel's results are as good as TF32's: for all, or for each head."""

    def flags(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Flags:
        heads = ~self.is_in_range(operands, records, inputs)
        return Flags(heads.any(), heads)

    def flag_count(self, fallback: BoundKernel) -> int:
        return extent(fallback.spec.batch)

    def lines(self, operands: Operands, load: Load, side: Axes = ()) -> Lines:
        return Lines(self.bound.spec, operands[load.input].elements, load.index, side)

    def has_moderate_scores(self, operands: Operands) -> Array:
        dot = self.bound.spec.dots[0]
        queries, keys = operands[dot.lhs.input], operands[dot.rhs.input]
        largest = queries.greatest * keys.greatest * unit_of(dot, operands) * self.slope
        return largest <= _LARGEST_TERM

    def has_usable_units(self, operands: Operands) -> Array:
        """A NaN or an infinity is left to the fallback, where it spoils no scale."""
        are_finite = (jnp.isfinite(x.greatest) for x in operands.values())
        are_normal = (is_normal(unit_of(dot, operands)) for dot in self.bound.spec.dots)
        return jnp.stack([*are_finite, *are_normal]).all()

    def rows_of(self, accumulator: Var, records: Records) -> tuple[Array, Array]:
        """The norm of each of its rows and the number of their terms, by head."""
        heads = extent(self.bound.spec.batch)
        squares, terms = (records[x].reshape(heads, -1) for x in row_records.names(accumulator))
        return jnp.sqrt(squares), terms


def reaches(norms: Array, least: Array) -> Array:
    """Whether each row of a head is that large. One that is not finite may have overflowed f16."""
    return ((norms >= least) & jnp.isfinite(norms)).all(1)
