"""Rematerializes a value on the far side of a boundary, so that fewer bytes have to cross it.

Here `n` numbers cross in place of `n * n`:

    mask = ids[:, None] == ids          ids2 = cross(ids)
    mask2 = cross(mask)           ->    mask2 = ids2[:, None] == ids2
"""

from collections.abc import Callable, Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.graph import VIEWS
from xla_ws.hlo.regions import edit
from xla_ws.hlo.sharding import hints, shardy
from xla_ws.pointwise import OPS

type Values = dict[ir.Value, None]
"""A set that keeps its order."""

_LONGEST_CHAIN = 24
"""How many operations in a row may be repeated. That covers an activation's derivative, and
is too few for random bits."""
_CHEAP_COST = 7
"""The cost, in issue slots, of the dearest operation that a mask is made with."""


def is_view(op: ir.Operation) -> bool:
    return op.name in hints.CONSTRAINTS or decode.name_of(op) in VIEWS


def is_elementwise(op: ir.Operation) -> bool:
    is_source = op.name == "stablehlo.constant" or decode.name_of(op) == "iota"
    return is_source or is_view(op) or decode.name_of(op) in OPS


def is_cheap(op: ir.Operation) -> bool:
    name = decode.name_of(op)
    return is_elementwise(op) and (name not in OPS or OPS[name].cost <= _CHEAP_COST)


def cheapest_inputs(
    value: ir.Value,
    may_copy: Callable[[ir.Operation], bool],
    is_available: Callable[[ir.Value], bool] = lambda _: False,
) -> Values:
    """What to rematerialize `value` from. That is itself, unless others have fewer bytes.

    A value that `is_available` on the far side costs nothing.
    """
    known: dict[ir.Value, Values] = {}

    def search(x: ir.Value, depth: int) -> Values:
        if x in known:
            return known[x]
        known[x] = {x: None}
        op = walk.owner(x)
        if op is None or depth == 0 or is_available(x) or not edit.is_array(x):
            return known[x]
        if may_copy(op) and not shardy.may_communicate(op):
            inputs = {y: None for operand in op.operands for y in search(operand, depth - 1)}
            price = sum(decode.nbytes(y) for y in inputs if not is_available(y))
            # A view costs nothing to repeat, so on a tie its operand crosses.
            if price < decode.nbytes(x) or (price == decode.nbytes(x) and is_view(op)):
                known[x] = inputs
        return known[x]

    return search(value, _LONGEST_CHAIN)


def expansions(values: Iterable[ir.Value]) -> dict[ir.Value, Values]:
    """The values that are cheaply made from fewer bytes, as a mask is, each with those inputs."""
    found = {}
    for value in filter(edit.is_array, values):
        inputs = cheapest_inputs(value, is_cheap)
        if sum(map(decode.nbytes, inputs)) < decode.nbytes(value):
            found[value] = inputs
    return found


def copy(value: ir.Value, available: dict[ir.Value, ir.Value]) -> ir.Value:
    """Rematerializes `value` at the insertion point.

    `available` maps its inputs to their values there, and takes each copy that is made.
    """
    if value not in available:
        op = value.owner.operation
        operands = [copy(operand, available) for operand in op.operands]
        clone = op.clone(ir.InsertionPoint.current)
        for i, operand in enumerate(operands):
            clone.operands[i] = operand
        available[value] = clone.result
    return available[value]
