"""Decides whether a head's two terms, as in `x @ w + (x @ a) @ b`, become one dot.

One dot takes a copy of the weights. Two take an array of the logits' size, which XLA writes and the
loss's kernel reads.
"""

from jax.extend.mlir import ir

from xla_ws.hlo import walk
from xla_ws.hlo.canonicalize.losses import projections
from xla_ws.hlo.safeguards.logits import LogitCopies
from xla_ws.hlo.safeguards.recomputed import RecomputedScores

_LARGEST_COPY = 2 / 3
"""The elements of the joined operands over those of the logits."""


def is_a_head(dot: ir.Operation) -> bool:
    tile = projections.tile_of(dot)
    has_a_maximum = any(map(projections.is_maximum, projections.readers(tile)))
    return has_a_maximum and projections.is_a_loss(dot)


def may_join(module: ir.Module, dots: tuple[ir.Operation, ...], copied: int, logits: int) -> bool:
    """One dot skips the roundings of the terms, so no other copy of the logits may meet its own."""
    if copied > _LARGEST_COPY * logits or walk.is_partitioned(module):
        return False
    copies, recomputed = LogitCopies(module), RecomputedScores(module)
    return not any(x in recomputed or copies.may_differ_from_another_program(x) for x in dots)
