"""Reads what a `RangeCheck` has recorded of an accumulator."""

import numpy as np
from jax import Array, lax

from xla_ws.emitters.scaled.range_check import RECORD, SMALL_ROW, last_bits
from xla_ws.launch.host.code import Records


def has_small_line(records: Records) -> Array:
    """Whether some line of the accumulator is under its limit, and not all zeros."""
    dtype = records[RECORD].dtype
    words = lax.reduce(records[RECORD], np.zeros((), dtype), lax.bitwise_or, (1,))
    small_columns = (words | words >> 1) & ~words >> 2 & np.array(last_bits(dtype), dtype)
    return ((small_columns | words & SMALL_ROW) != 0).any()
