"""Recognizes the reduction of values and positions by which JAX writes `argmax`."""

import math

from jax.extend.mlir import ir

from xla_ws import dtypes
from xla_ws.hlo import decode, frontend, walk

type _Tree = int | tuple[str, *tuple[_Tree, ...]]
"""The number of a reducer's argument, or an operation and its operands."""

_VALUE, _POSITION, _OTHER_VALUE, _OTHER_POSITION = range(4)
_WINS: _Tree = "or", (">", _VALUE, _OTHER_VALUE), ("!=", _VALUE, _VALUE)
_WINS_A_TIE: _Tree = "and", ("==", _VALUE, _OTHER_VALUE), ("<", _POSITION, _OTHER_POSITION)
_REDUCER: list[_Tree] = [
    ("select", _WINS, _VALUE, _OTHER_VALUE),
    ("select", ("or", _WINS, _WINS_A_TIE), _POSITION, _OTHER_POSITION),
]
_OPERATIONS = 10


def dimension(op: ir.Operation) -> int | None:
    """The one along which `op` finds the first greatest float, if only its position is used."""
    if op.name != "stablehlo.reduce" or len(op.results) != 2 or frontend.pin(op):
        return None
    values, positions, least, first = op.operands
    (body,), dimensions = walk.blocks(op), list(op.attributes["dimensions"])
    operations = walk.operations(body)
    is_argmax = (
        decode.array_type(values)[1] in (*dtypes.HALVES, dtypes.F32)
        and decode.array_type(positions)[1] in (dtypes.I32, dtypes.I64)
        and not walk.is_used(op.results[0])
        and (decode.splat(least), decode.splat(first)) == (-math.inf, 0)
        and len(dimensions) == 1
        and decode.meaning_of(walk.owner(positions)) == ("iota", {"dimension": dimensions[0]})
        and len(operations) == _OPERATIONS
        and [_tree(x, body) for x in operations[-1].operands] == _REDUCER
    )
    return dimensions[0] if is_argmax else None


def _tree(value: ir.Value, body: ir.Block) -> _Tree:
    if value in list(body.arguments):
        return list(body.arguments).index(value)
    op = walk.owner(value)
    if op is None or op.block != body:
        return ("captured",)
    name, attributes = decode.meaning_of(op)
    name = attributes["relation"] if name == "compare" else name
    return name, *(_tree(x, body) for x in op.operands)
