"""Puts a teacher's projection before its student's, since dots are planned in program order.

The student's kernels can then start from the logits that the teacher's kernel has stored.
"""

import itertools
import sys
from collections.abc import Collection, Iterable, Sequence

from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.canonicalize.losses import projections
from xla_ws.hlo.regions import edit
from xla_ws.utils.closure import closure

_COPIES = "convert", "reshape", "transpose", "broadcast_in_dim", "concatenate"
_MAX_LOSSES = 16
"""With more in a block, comparing them all would take too long."""


def teachers_first(losses: Sequence[ir.Operation]) -> None:
    if not 1 < len(losses) <= _MAX_LOSSES:
        return
    tiles = {dot: projections.tile_of(dot) for dot in losses}
    gradients = {dot: _gradient_count(dot, tile) for dot, tile in tiles.items()}

    def rank(dot: ir.Operation, other: ir.Operation) -> tuple[int, bool]:
        """If gradients do not tell, the teacher is the one whose probabilities XLA must read."""
        own = (x for x in tiles[dot] if x not in tiles[other])
        return gradients[dot], "log" not in map(decode.made_by, own)

    for student, teacher in itertools.permutations(losses, 2):
        do_meet = not tiles[student].keys().isdisjoint(tiles[teacher])
        goes_first = do_meet and rank(teacher, student) < rank(student, teacher)
        if goes_first and _can_pass(teacher, student):
            teacher.move_before(student)
            edit.hoist_inputs(teacher)


def _gradient_count(projection: ir.Operation, tile: projections.Tile) -> int:
    """How many of its operands some dot multiplies by the tile."""
    dots = (op for op in projections.readers(tile) if op.name in walk.DOTS)
    multiplied = {y for dot in dots for x in dot.operands if x not in tile for y in _sources(x)}
    return sum(not multiplied.isdisjoint(_sources(x)) for x in projection.operands)


def _sources(value: ir.Value) -> Collection[ir.Value]:
    """`value`, and the arrays that it is a copy of."""

    def earlier(x: ir.Value) -> Iterable[ir.Value]:
        op = walk.owner(x)
        return op.operands if op and op.name.removeprefix("stablehlo.") in _COPIES else ()

    return closure([value], earlier)


def _can_pass(late: ir.Operation, early: ir.Operation) -> bool:
    """Whether `late` comes after `early`, and can move before it with all that it needs."""

    def needed_after_early(op: ir.Operation) -> list[ir.Operation]:
        sources = filter(None, map(walk.owner, walk.inputs(op)))
        return [x for x in sources if x.block == early.block and not x.is_before_in_block(early)]

    if late.is_before_in_block(early):
        return False
    moved = closure([late], needed_after_early, sys.maxsize)
    return early not in moved and not any(map(walk.has_effect, moved))
