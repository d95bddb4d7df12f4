"""A loss in scaled f16 is right if the lack of range moves no score by a noticeable amount.

That follows from the magnitudes of the whole operands, so both passes come to the same verdict.
They must: `exp(logit - logsumexp)` is right only for the very logits that gave the logsumexp.
"""

from collections.abc import Sequence

from jax import Array

from xla_ws.emitters.kernel import BoundKernel
from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.launch.host.code import Records
from xla_ws.launch.matmul.guard import MatmulGuard
from xla_ws.launch.scaled.guard import Flags, Operands, is_normal, range_error, unit_of

_NEGLIGIBLE = 2.0**-16
"""An error in a score is a relative error in its probability, which TF32 rounds by 2**-11."""


class CrossEntropyGuard(MatmulGuard):
    def flags(self, operands: Operands, records: Records, inputs: Sequence[Array]) -> Flags:
        """A NaN or an infinity fails the comparison."""
        spec = self.bound.spec
        assert isinstance(spec, CrossEntropySpec)
        assert spec.scaled_logits
        (dot,) = spec.dots
        lhs, rhs = operands[dot.lhs.input], operands[dot.rhs.input]
        unit = unit_of(dot, operands)
        error = range_error(lhs, rhs, spec.sizes["k"]) * spec.scaled_logits.slope * unit
        is_right = is_normal(unit) & (error <= _NEGLIGIBLE)
        if spec.checks_lines:
            is_right &= ~super().flags(operands, records, inputs).anywhere
        return Flags(~is_right, ~is_right)

    def flag_count(self, fallback: BoundKernel) -> int:
        return 0
