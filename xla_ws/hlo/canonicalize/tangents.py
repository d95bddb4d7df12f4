"""Gives the backward pass its own copy of a softmax that is differentiated in both modes.

MeanFlow and consistency models take a `jvp`, and then the gradient of a loss that holds the tangent
fixed. A group of kernels has only one dot beside the scores, so the backward pass computes the
softmax again, as under `jax.checkpoint`.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import flow, walk
from xla_ws.hlo.canonicalize import tiles
from xla_ws.hlo.regions import remat, scores
from xla_ws.hlo.sharding import hints


def separate(softmax: tiles.Softmax) -> None:
    if len(softmax.joining) != 2:
        return
    tangent, gradient = (x.owner.operation for x in softmax.joining)
    if tangent.block != gradient.block:
        return
    if gradient.is_before_in_block(tangent):
        tangent, gradient = gradient, tangent
    start = _latest_operand(gradient)
    if start is None or not tangent.is_before_in_block(start):
        return

    def is_late(op: ir.Operation) -> bool:
        return op.block == start.block and start.is_before_in_block(op)

    if is_late(softmax.scores.owner.operation):
        return  # The backward pass computes the scores already.
    forward = [x for x in scores.following(softmax.scores) if not is_late(x.owner.operation)]
    readers = [op for x in forward for op in flow.users(x) if is_late(op)]
    read = dict.fromkeys(x for op in readers for x in op.operands if x in forward)
    if not read.keys().isdisjoint(scores.following(tangent.result)):
        return  # The tangent is differentiated too.
    with ir.InsertionPoint.after(start), gradient.location:
        copies = _copies(softmax.scores, forward, list(read))
    for op in readers:
        for n, x in enumerate(op.operands):
            op.operands[n] = copies.get(x, x)


def _latest_operand(op: ir.Operation) -> ir.Operation | None:
    """For dP that is the output's gradient, after which the softmax's backward pass starts."""
    owners = [x for x in map(walk.owner, op.operands) if x and x.block == op.block]
    return next((x for x in owners if not any(map(x.is_before_in_block, owners))), None)


def _copies(
    dot: ir.Value, forward: list[ir.Value], wanted: list[ir.Value]
) -> dict[ir.Value, ir.Value]:
    """A barrier keeps the copy of the dot from being merged with the dot."""
    available = {y: y for x in forward for y in x.owner.operands if y not in forward}
    queries = dot.owner.operands[0]
    (apart,) = stablehlo.OptimizationBarrierOp([queries]).results
    hints.assign(apart, hints.of(queries))
    copy = dot.owner.operation.clone(ir.InsertionPoint.current)
    copy.operands[0] = apart
    available[dot] = copy.result
    return {x: remat.copy(x, available) for x in wanted}
