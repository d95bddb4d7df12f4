"""Merges the results of an online softmax whose row was computed in parts.

A part is a split of the keys, a tile of columns or a device's shard. Each knows only its own
maximum, and measures its scores against that. The row max is the greatest of those maxima. Each
part's sums are first moved to the row max by the functions here, and can then simply be added.

For the scores `[0, 1 | 3]`, the first part has the maximum 1 and the sum `exp(-1) + exp(0)`. The
row max is 3, so that sum is multiplied by `exp(1 - 3)`. This gives `exp(-3) + exp(-2)`, to which
the second part adds its `exp(0)`.

The functions take an `Arithmetic`: a `Builder` to add instructions, or one that computes arrays.
"""

import math

from xla_ws.fusion.ir.arithmetic import Arithmetic


def rescaled[T](
    ops: Arithmetic[T], total: T, part_max: T, row_max: T, scale: float | None = None
) -> T:
    """Moves a part's sum that has a `Probability` of this `scale` as a factor.

    A part whose scores are all minus infinity gives zero, even if the whole row's are.
    """
    exponent = ops.apply("subtract", part_max, ops.base(row_max))
    if scale is not None:
        exponent = ops.apply("multiply", exponent, ops.constant(scale))
    return ops.apply("multiply", total, ops.apply("exponential", exponent))


def rescaled_beside_infinity[T](ops: Arithmetic[T], total: T, part_max: T, row_max: T) -> T:
    """As `rescaled`, but gives one where a score is infinite.

    The row's log-sum-exp is then infinite too, and not NaN.
    """
    has_infinity = ops.compare(row_max, "==", ops.constant(math.inf))
    moved = rescaled(ops, total, part_max, row_max)
    return ops.apply("select", has_infinity, ops.constant(1), moved)


def shifted[T](ops: Arithmetic[T], total: T, coefficients: T, part_max: T, row_max: T) -> T:
    """Moves a part's sum that has a `ShiftedScore` as a factor.

    `coefficients` is the same sum without that factor:

        sum(c * (s - row_max)) = sum(c * (s - part_max)) + sum(c) * (part_max - row_max)
    """
    is_unused = ops.compare(coefficients, "==", ops.constant(0))
    shift = ops.apply("subtract", ops.base(part_max), ops.base(row_max))
    correction = ops.apply("multiply", shift, coefficients)
    moved = ops.apply("add", total, ops.apply("select", is_unused, ops.constant(0), correction))
    # No shifted score is positive, but one of zero would turn an infinite coefficient into NaN.
    is_infinite = ops.is_infinite(coefficients)
    return ops.apply("select", is_infinite, ops.apply("negate", coefficients), moved)
