"""Reads what a `RangeCheck` has recorded of an accumulator.

Where terms of both signs cancel, an element can be small by chance, and TF32 has no more digits of
it than we do. Any other small element may have lost its terms to the range of f16.
"""

import numpy as np
from jax import Array, lax

from xla_ws.dtypes import I32
from xla_ws.emitters.matmul.parameters import MatmulParameters
from xla_ws.emitters.scaled.range_check import (
    NEGATIVE,
    POSITIVE,
    RECORD,
    SMALL,
    SMALL_ROW,
    WARP_ROWS,
    last_bits,
)
from xla_ws.launch.host.code import Records


def may_have_lost_terms(records: Records, p: MatmulParameters) -> Array:
    """Whether a tile has small elements that chance does not explain, by matrix, row and column."""
    blocks = records[RECORD]
    matrices, warps, words = blocks.shape
    blocks = blocks.reshape(matrices, warps, words // p.piece, p.piece)
    columns = _merged(blocks, 1)

    small_columns = _flagged(columns, SMALL) & ~_flagged(columns, POSITIVE, NEGATIVE)
    has_small_column = _merged(small_columns, 2) != 0
    by_tile = blocks[..., 0].reshape(matrices, -1, p.tile_m // WARP_ROWS, words // p.piece)
    has_small_row = _merged(by_tile, 2) & SMALL_ROW != 0

    is_suspect = _has_small_sums_of_one_sign(columns) | _has_many_small(blocks)
    return has_small_row | has_small_column[:, None] | is_suspect[:, None, None]


def _has_small_sums_of_one_sign(columns: Array) -> Array:
    """Probabilities do not cancel, and a logarithm shows the least as well as the greatest."""
    has_small, has_positive, has_negative = (
        _flagged(_merged(_merged(columns, 2), 1), flag) != 0 for flag in (SMALL, POSITIVE, NEGATIVE)
    )
    return has_small & ~(has_positive & has_negative)


def _has_many_small(blocks: Array) -> Array:
    """Half of the blocks of 16 rows have a small element if about one element in 25 is small."""
    small, nonzero = _flagged(blocks, SMALL), _flagged(blocks, SMALL, POSITIVE, NEGATIVE)
    return (2 * _count(small) - _count(nonzero)).sum(1).sum(2).sum(1) > 0


def _merged(words: Array, dimension: int) -> Array:
    return lax.reduce(words, np.zeros((), words.dtype), lax.bitwise_or, (dimension,))


def _flagged(words: Array, *flags: int) -> Array:
    """Sets the last bit of each column that has any of these flags, and no other bit."""
    last = np.array(last_bits(words.dtype), words.dtype)
    kept = words & last * words.dtype.type(sum(flags))
    return (kept | kept >> 1 | kept >> 2) & last


def _count(words: Array) -> Array:
    return lax.population_count(words).astype(I32)
