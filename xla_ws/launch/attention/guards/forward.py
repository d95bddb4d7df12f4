"""A forward kernel in scaled f16 is right if its scores are moderate, and its output not tiny."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xla_ws.emitters.attention import forward
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.launch.attention.guards.common import LEAST_COHERENT, AttentionGuard, reaches
from xla_ws.launch.host.code import Records
from xla_ws.launch.scaled.guard import Operands, unit_of


class ForwardGuard(AttentionGuard):
    def scales(self, operands: Operands) -> Array:
        """The units of the scores and of the values."""
        spec = self.bound.spec
        assert isinstance(spec, AttentionSpec)
        values = [operands[spec.chained_dot.values.input].unit] if spec.chained_dot else []
        return jnp.stack([unit_of(spec.dots[0], operands), *values])

    def is_in_range(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Array:
        spec = self.bound.spec
        assert isinstance(spec, AttentionSpec)
        has_right_scores = self.has_usable_units(operands) & self.has_moderate_scores(operands)
        if spec.chained_dot is None:
            return has_right_scores
        values = self.lines(operands, spec.chained_dot.values)
        norms, terms = self.rows_of(forward.ACC, records)
        # Each term may have lost a tiny probability, or the tiny elements of a row of values.
        lost_values = 2 * forward.F16_SCALE * values.width**0.5 * (values.mean_row_squares > 0)
        least = LEAST_COHERENT * terms * (jnp.sqrt(values.mean_row_squares) + lost_values)
        has_right_values = values.has_channels_in_range() & values.has_both_signs()
        return has_right_scores & has_right_values & reaches(norms, least)
