"""Finds the dots of a block whose results are the logits of a loss."""

from collections.abc import Iterator

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.safeguards.logits import may_be_attention
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure

type Tile = dict[ir.Value, None]
"""The result of a dot, and all that follows from it element for element."""


def find(block: ir.Block) -> list[ir.Operation]:
    """The dots, other than attention's, that lead to a maximum and to an exponential."""
    reductions = walk.named(block, "stablehlo.reduce")
    dots = (flow.dot_before(op.operands[0]) for op in reductions if is_maximum(op))
    return [dot for dot in dict.fromkeys(dots) if dot and dot.block == block and is_a_loss(dot)]


def tile_of(dot: ir.Operation) -> Tile:
    def later(value: ir.Value) -> Iterator[ir.Value]:
        users = (op for op in flow.users(value) if op.block == dot.block)
        return (op.result for op in users if is_elementwise(op))

    return closure([dot.result], later)


def readers(tile: Tile) -> list[ir.Operation]:
    """The operations of its block that read the tile, and are no part of it."""
    block = next(iter(tile)).owner.operation.block
    users = dict.fromkeys(op for value in tile for op in flow.users(value))
    return [op for op in users if op.block == block and not is_elementwise(op)]


def is_maximum(op: ir.Operation) -> bool:
    if op.name != "stablehlo.reduce" or decode.reducer_of(op) != "maximum":
        return False
    return decode.name_of(op) == "reduce"


def is_elementwise(op: ir.Operation) -> bool:
    return op.name in hints.CONSTRAINTS or flow.is_transparent(op)


def is_a_loss(dot: ir.Operation) -> bool:
    attributes = decode.dot_attributes(dot)
    is_a_projection = attributes.contracted[0] and dot.result.type.rank > len(attributes.batch[0])
    if not is_a_projection or may_be_attention(dot):
        return False
    return "exponential" in map(decode.made_by, tile_of(dot))
