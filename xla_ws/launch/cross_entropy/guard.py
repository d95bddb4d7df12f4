"""A loss in scaled f16 is right if the lack of range moves no score by a noticeable amount.

That follows from the magnitudes of the whole operands, so both passes come to the same verdict.
They must: `exp(logit - logsumexp)` is right only for the very logits that gave the logsumexp.
"""

import math

import jax.numpy as jnp
from jax import Array

from xla_ws.fusion.cross_entropy.spec import CrossEntropySpec
from xla_ws.launch.host.code import Records
from xla_ws.launch.matmul.guard import MatmulGuard
from xla_ws.launch.scaled.guard import SMALLEST, Operands, Scaled, is_normal

_NEGLIGIBLE = 2.0**-16
"""An error in a score is a relative error in its probability, which TF32 rounds by 2**-11."""


class CrossEntropyGuard(MatmulGuard):
    def is_in_range(self, operands: Operands, records: Records) -> Array:
        """A NaN or an infinity fails the comparison."""
        spec = self.bound.spec
        assert isinstance(spec, CrossEntropySpec)
        assert spec.scaled_logits
        (dot,), logits, terms = spec.dots, spec.scaled_logits, spec.sizes["k"]
        dot = dot.swapped if spec.is_transposed else dot
        hidden, head = operands[dot.lhs.input], operands[dot.rhs.input]
        weight = jnp.maximum(
            _weight(hidden, logits.tokens, terms), _weight(head, logits.words, terms)
        )
        unit = hidden.unit * head.unit
        error = weight * (2 * SMALLEST * logits.slope) * unit
        is_right = is_normal(unit) & (error <= _NEGLIGIBLE)
        return is_right & super().is_in_range(operands, records) if spec.checks_lines else is_right


def _weight(operand: Scaled, lines: int, terms: int) -> Array:
    """What a dot with one of its lines multiplies the errors of the other operand by.

    It is the greater part of `Scaled.least_product`. XLA could round their sum differently in the
    two passes, by contracting it to an FMA in only one.
    """
    of_one_sign = jnp.minimum(operand.total / lines, terms * operand.greatest)
    return jnp.maximum(math.sqrt(terms) / 2 * operand.greatest, of_one_sign)
