"""Converts an operand to f16, under the power of two that takes it to the top of that range.

XLA computes this, in the same loop as the operand itself. Each kernel that reads an array asks for
it in the same words, so XLA converts it once for all of them.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xla_ws.dtypes import F16, F32, U32

SMALLEST = float(jnp.finfo(F16).smallest_subnormal)
"""Also the most by which the lack of range can move a scaled element."""
_LARGEST = float(jnp.finfo(F16).max)
_TOP_EXPONENT = 15
_MANTISSA_BITS, _BIAS = 23, 127

_TOLERANCE = 2.0**-11
"""TF32's own rounding."""


@dataclass(frozen=True)
class Scaled:
    """An array as `elements * unit`. `greatest` and `total` are of the elements' magnitudes."""

    elements: Array
    unit: Array
    greatest: Array
    total: Array

    @classmethod
    def of(cls, x: Array) -> "Scaled":
        """Only zero becomes zero, so that a result which is zero is so in the program too."""
        x = _widened(x)
        greatest, total = abs(x).max(), abs(x).sum()
        biased = lax.bitcast_convert_type(greatest, U32) >> _MANTISSA_BITS
        unit_exponent = jnp.maximum(biased, _TOP_EXPONENT + 1) - _TOP_EXPONENT
        unit_exponent = jnp.where(greatest == 0, _BIAS, unit_exponent)
        unit, scale = _power_of_two(unit_exponent), _power_of_two(2 * _BIAS - unit_exponent)
        elements = jnp.sign(x) * jnp.clip(abs(x) * scale, SMALLEST, _LARGEST)
        return cls(elements.astype(F16), unit, greatest * scale, total * scale)

    def least_product(self, terms: int, elements: int) -> Array:
        """How large a dot with this must be to outweigh what its other operand lacks in range.

        The dot has so many `terms`, and one matrix of it reads so many `elements` of this array.
        Errors of either sign add up as a root. Those of one sign, as in a constant row, add up.
        """
        mean = jnp.minimum(self.total / elements, self.greatest)
        return SMALLEST / _TOLERANCE * (math.sqrt(terms) * self.greatest / 2 + terms * mean)


def is_normal(x: Array) -> Array:
    """Whether a positive f32 has neither overflowed nor underflowed."""
    return (x >= jnp.finfo(F32).tiny) & jnp.isfinite(x)


def _widened(x: Array) -> Array:
    """XLA may compute a 16-bit array afresh in f32, so that is rounded as the program writes."""
    if x.dtype == F32:
        return x
    limits = jnp.finfo(x.dtype)
    return lax.reduce_precision(x.astype(F32), jnp.finfo(F32).nexp, limits.nmant)


def _power_of_two(biased_exponent: Array) -> Array:
    return lax.bitcast_convert_type(biased_exponent.astype(U32) << _MANTISSA_BITS, F32)
