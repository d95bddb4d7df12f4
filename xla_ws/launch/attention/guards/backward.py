"""A backward kernel in scaled f16 is right if no line of an operand or of a result is tiny.

The rows of the results show what the rounding of P and dS has lost. A key to which every query
gives a probability of 1e-12 has a gradient all the same, and TF32 gets it right.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F32
from xla_ws.emitters.attention import backward
from xla_ws.fusion.attention.numerics.units import Units
from xla_ws.fusion.attention.spec import AttentionBackwardSpec
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import ChainedDot, Dot, Id, Load, Pointwise
from xla_ws.fusion.spec import Result
from xla_ws.launch.attention.guards.common import (
    LEAST_COHERENT,
    LEAST_RANDOM,
    ROW_TOLERANCE,
    AttentionGuard,
    reaches,
)
from xla_ws.launch.attention.guards.lines import Lines
from xla_ws.launch.host import packing
from xla_ws.launch.host.code import Records
from xla_ws.launch.scaled.guard import Operands, is_normal, unit_of

_TOP = 2.0**15
"""The bound on a head's dS comes to between this and twice as much."""
_CANCELLED = 2.0**-22
"""What f32 leaves of terms that cancel, as all those of a row with one key do."""
_TINY_ROW_TERM = 2.0**-16
"""A row of dQ that f16 has spoiled has a smaller share of its head's greatest row term."""


class BackwardGuard(AttentionGuard):
    @property
    def _spec(self) -> AttentionBackwardSpec:
        assert isinstance(self.bound.spec, AttentionBackwardSpec)
        return self.bound.spec

    @functools.cached_property
    def _units(self) -> Units:
        return Units.of(self._spec)

    def scales(self, operands: Operands) -> Array:
        """The table that `Units` describes."""
        spec = self._spec
        of_scores, *of_dp = (unit_of(dot, operands) for dot in spec.dots)
        of_dots = jnp.stack([of_scores, *(1 / unit for unit in of_dp)])
        divisors = (self._divisor(i, operands) for i in self._units.divisors)
        for_each_head = (x.ravel() for x in (self._gradient_scale(operands), *divisors))
        return jnp.concatenate([of_dots, *for_each_head])

    def is_in_range(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Array:
        spec = self._spec
        chained_dots = spec.expression.of_type(ChainedDot)
        checks = [
            self.has_usable_units(operands),
            self.has_moderate_scores(operands),
            is_normal(1 / self.scales(operands)).all(),
            *(self.lines(operands, x).is_in_range() for x in spec.expression.operands),
        ]
        if len(spec.dots) > 1:
            _, values = self._sides_of_dp(operands)
            checks.append(values.has_both_signs())
        for y in spec.results:
            if y.id in chained_dots and chained_dots[y.id].over == spec.keys:
                checks.append(self._has_large_query_rows(y, operands, records, inputs))
            elif y.id in chained_dots:
                checks.append(self._has_large_key_rows(y, operands, records))
        return functools.reduce(jnp.logical_and, checks)

    def _has_large_key_rows(self, y: Result, operands: Operands, records: Records) -> Array:
        """For dK and dV. The elements of dS have either sign, but those of P do not."""
        values = self._values(y.id, operands)
        norms, terms = self.rows_of(backward.accumulator_of(y), records)
        least = LEAST_RANDOM * jnp.sqrt(terms * values.mean_row_squares)
        if y.id not in self._units.after_dp:
            least += LEAST_COHERENT * terms * values.mean_row_norm
        return reaches(norms, least)

    def _has_large_query_rows(
        self, y: Result, operands: Operands, records: Records, inputs: Sequence[Array]
    ) -> Array:
        """For dQ, which is whole only in memory. A row may also be small because it cancels."""
        spec, keys = self._spec, self._values(y.id, operands)
        binding = next(b for b in self.bound.outputs if b.array == y.output)
        dq = packing.unpack(records[binding.name], binding, spec.outputs[y.output].shape)
        norms = jnp.sqrt(Lines(spec, dq, y.index).row_squares(self._divisor(y.id, operands)))
        least = LEAST_RANDOM * jnp.sqrt(extent(spec.keys) * keys.mean_row_squares)
        if y.id in self._units.after_dp:
            do, v = self._sides_of_dp(operands)
            dp = jnp.sqrt(do.row_squares() * v.capped_row_squares / v.width)
            ds = dp * (self.slope * self._scale_in_units(operands))
            noise = _CANCELLED * ds * jnp.sqrt(keys.capped_row_squares)
            may_cancel = noise >= ROW_TOLERANCE * least
            if row_term := self._row_term_beside_dropout:
                may_cancel &= ~self._is_tiny(row_term, inputs[row_term.input], do)
            least = jnp.where((ds == 0) | may_cancel, 0, least)
        return reaches(norms, least)

    @functools.cached_property
    def _row_term_beside_dropout(self) -> Load | None:
        """The vector D in `where(keep, dP, 0) - D`, or in `dP * keep - D`."""
        expression = backward.arithmetic(self._spec).expression
        _, *dp = expression.of_type(Dot)
        loads, pointwise = expression.of_type(Load), expression.of_type(Pointwise).values()
        of_keys = {i for i, _ in expression.items() if expression.axes[i] & set(self._spec.keys)}
        after_dp = expression.downstream(dp)
        dropped = after_dp & expression.downstream(of_keys - after_dp)
        sums = (x for x in pointwise if x.op == "add" and not dropped.isdisjoint(x.args))
        return next((loads[i] for x in sums for i in x.args if i in loads.keys() - of_keys), None)

    def _is_tiny(self, row_term: Load, array: Array, do: Lines) -> Array:
        """So is D in a row whose likely keys are all dropped. It has no large terms to cancel."""
        axes, norms = self._spec.batch + self._spec.queries, jnp.sqrt(do.row_squares())
        terms = packing.strided(array, row_term.index, axes).astype(F32).reshape(norms.shape)
        shares = jnp.where(norms > 0, abs(terms) / norms, 0)
        return (shares > 0) & (shares < _TINY_ROW_TERM * shares.max(1, keepdims=True))

    def _values(self, i: Id, operands: Operands) -> Lines:
        return self.lines(operands, self._spec.expression.of_type(ChainedDot)[i].values)

    def _sides_of_dp(self, operands: Operands) -> tuple[Lines, Lines]:
        """dO, and then V."""
        spec = self._spec
        dp = spec.dots[1].swapped if spec.keys_are_stationary else spec.dots[1]
        return self.lines(operands, dp.lhs, spec.queries), self.lines(operands, dp.rhs, spec.keys)

    def _scale_in_units(self, operands: Operands) -> Array:
        """For each head, a power of two by which dS fits f16, if dP is in its operands' units.

        `|P * (dP - D)|` is at most `P * (1 - P) * 2 * max(|dP|)`, and `|dP|` at most `|dO| * |V|`.
        """
        do, v = (x.row_squares().max(1, keepdims=True) for x in self._sides_of_dp(operands))
        bound = jnp.sqrt(do * v) * self.slope / 2
        power = lax.bitcast_convert_type(bound, jnp.uint32) >> 23 << 23
        return _TOP / jnp.where(bound == 0, _TOP, lax.bitcast_convert_type(power, F32))

    def _gradient_scale(self, operands: Operands) -> Array:
        spec = self._spec
        if len(spec.dots) == 1:
            return jnp.ones((extent(spec.batch), 1), F32)
        return self._scale_in_units(operands) / unit_of(spec.dots[1], operands)

    def _divisor(self, i: Id, operands: Operands) -> Array:
        scale = self._gradient_scale(operands)
        if i not in self._units.after_dp:
            scale = jnp.full_like(scale, Units.PROBABILITY_SCALE)
        return scale / operands[self._spec.expression.of_type(ChainedDot)[i].values.input].unit
