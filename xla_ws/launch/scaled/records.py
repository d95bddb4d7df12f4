"""Reads what a `RangeCheck` has recorded of an accumulator."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_ws.emitters.scaled import range_check
from xla_ws.launch.host.code import Records


def has_small_line(records: Records, subject: str) -> Array:
    """Whether some row or column of an accumulator is under its limit, and not all zeros."""
    of_rows, of_columns = range_check.names(subject)
    large, small = _classes(records[of_rows])
    has_small_row = ((small != 0) & (large == 0)).any()
    # A row's word has bits for the subtiles of that row, and a column's for one column of each.
    large, small = _classes(records[of_columns])
    return has_small_row | ((small & ~large) != 0).any()


def _classes(words: Array) -> tuple[Array, Array]:
    """For each subtile, a bit that is set if an element is large, and one if any other is not 0."""
    zero = np.zeros((), words.dtype)
    merged = lax.reduce(words, zero, lax.bitwise_or, (1,))
    last_bits = jnp.asarray(np.iinfo(words.dtype).max // (2**range_check.BITS - 1), words.dtype)
    return merged >> 2 & last_bits, (merged >> 1 | merged) & last_bits
