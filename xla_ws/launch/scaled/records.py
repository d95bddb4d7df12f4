"""Reads what a `RangeCheck` has recorded of an accumulator.

Where terms of both signs cancel, an element can be small by chance, and TF32 has no more digits of
it than we do. Any other small element may have lost its terms to the range of f16.
"""

import numpy as np
from jax import Array, lax

from xla_ws.dtypes import I32
from xla_ws.emitters.scaled.range_check import (
    NEGATIVE,
    POSITIVE,
    RECORD,
    SMALL,
    SMALL_ROW,
    last_bits,
)
from xla_ws.launch.host.code import Records


def may_have_lost_terms(records: Records) -> Array:
    """Whether some matrix has small elements that chance does not explain."""
    blocks = records[RECORD]
    columns = _merged(blocks)
    small_columns = _flagged(columns, SMALL) & ~_flagged(columns, POSITIVE, NEGATIVE)
    has_small_line = _merged(small_columns | columns & SMALL_ROW) != 0

    # Probabilities do not cancel, and a logarithm shows the least of them as well as the greatest.
    has_small, has_positive, has_negative = (
        _flagged(_merged(columns), flag) != 0 for flag in (SMALL, POSITIVE, NEGATIVE)
    )
    nothing_cancels = ~(has_positive & has_negative)

    # Half of the blocks of 16 rows have a small element if about one element in 25 is small.
    small, nonzero = _flagged(blocks, SMALL), _flagged(blocks, SMALL, POSITIVE, NEGATIVE)
    has_many_small = (2 * _count(small) - _count(nonzero)).sum(1).sum(1) > 0
    return (has_small_line | has_small & nothing_cancels | has_many_small).any()


def _merged(words: Array) -> Array:
    return lax.reduce(words, np.zeros((), words.dtype), lax.bitwise_or, (1,))


def _flagged(words: Array, *flags: int) -> Array:
    """Sets the last bit of each column that has any of these flags, and no other bit."""
    last = np.array(last_bits(words.dtype), words.dtype)
    kept = words & last * words.dtype.type(sum(flags))
    return (kept | kept >> 1 | kept >> 2) & last


def _count(words: Array) -> Array:
    return lax.population_count(words).astype(I32)
