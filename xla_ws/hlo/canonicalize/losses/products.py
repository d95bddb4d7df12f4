"""Expands the dots by which an einsum applies labels to logits, and those of its gradient."""

from collections.abc import Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.canonicalize.dots import pointwise
from xla_ws.hlo.canonicalize.losses import projections
from xla_ws.utils.closure import closure


def expand(projection: ir.Operation) -> None:
    """Each dot that is expanded can bring another next to the logits."""
    while dot := next(filter(pointwise.is_pointwise, _dots_beside(projection)), None):
        pointwise.expand(dot)


def _dots_beside(projection: ir.Operation) -> list[ir.Operation]:
    """The other dots that read its tile, or give an array of that size which joins the tile."""
    tile, size = projections.tile_of(projection), decode.size(projection.result)

    def earlier(value: ir.Value) -> Iterable[ir.Value]:
        op = walk.owner(value)
        return op.operands if op and projections.is_elementwise(op) else ()

    joining = (x for x in closure(tile, earlier) if 4 * decode.size(x) > size)
    beside = (*projections.readers(tile), *filter(None, map(walk.owner, joining)))
    return [op for op in beside if op.name in walk.DOTS and op != projection]
