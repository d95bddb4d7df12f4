"""Reads what a `RangeCheck` has recorded of an accumulator.

Where terms of both signs cancel, an element can be small by chance, and TF32 has no more digits of
it than we do. Any other small element may have lost its terms to the range of f16.
"""

from collections.abc import Sequence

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
from xla_ws.launch.scaled.guard import Flags, reduced_together


def may_have_lost_terms(records: Records, p: MatmulParameters) -> Flags:
    """Flags the tiles with small elements that chance does not explain."""
    matrices, warps, words = records[RECORD].shape
    blocks = records[RECORD].reshape(matrices, warps, words // p.piece, p.piece)
    by_tile = blocks[..., 0].reshape(matrices, -1, p.tile_m // WARP_ROWS, words // p.piece)
    (rows,) = _merged(2, by_tile)

    # Half of the blocks of 16 rows have a small element if about one element in 25 is small.
    small, nonzero = _flagged(blocks, SMALL), _flagged(blocks, SMALL, POSITIVE, NEGATIVE)
    columns, majority = _merged(1, blocks, 2 * _count(small) - _count(nonzero))

    # Probabilities do not cancel, and a logarithm shows the least as well as the greatest.
    has_both_signs = _flagged(columns, POSITIVE) & _flagged(columns, NEGATIVE)
    small_columns = _flagged(columns, SMALL) & ~has_both_signs
    small_columns, columns, majority = _merged(2, small_columns, columns, majority)
    any_small_column, whole, majority = _merged(1, small_columns, columns, majority)

    has_many = majority > 0
    has_small_line = (whole & SMALL_ROW | any_small_column) != 0
    tiles = ((rows & SMALL_ROW | small_columns[:, None]) != 0) | has_many[:, None, None]
    return Flags((has_small_line | has_many).any(), tiles.ravel())


def _merged(dimension: int, *arrays: Array) -> Sequence[Array]:
    """Joins flags with `or` and adds up counts."""
    return reduced_together(lambda x, y: x + y if x.dtype == I32 else x | y, dimension, arrays)


def _flagged(words: Array, *flags: int) -> Array:
    """Sets the last bit of each column that has any of these flags, and no other bit."""
    last = np.array(last_bits(words.dtype), words.dtype)
    kept = words & last * words.dtype.type(sum(flags))
    return (kept | kept >> 1 | kept >> 2) & last


def _count(words: Array) -> Array:
    return lax.population_count(words).astype(I32)
