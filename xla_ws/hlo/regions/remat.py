"""Making a value again on the far side of a boundary, so that fewer bytes have to cross it."""

from collections.abc import Callable, Iterable

from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.graph import VIEWS
from xla_ws.hlo.regions import edit
from xla_ws.hlo.sharding import hints, shardy
from xla_ws.pointwise import OPS

type Values = dict[ir.Value, None]

_LONGEST = 24
"""Operations in a row. An activation's derivative takes fewer, and random bits take more."""
_CHEAP = 7
"""Issue slots of the dearest operation that a mask is made with."""


def is_view(op: ir.Operation) -> bool:
    return op.name in hints.CONSTRAINTS or decode.name_of(op) in VIEWS


def is_elementwise(op: ir.Operation) -> bool:
    is_source = op.name == "stablehlo.constant" or decode.name_of(op) == "iota"
    return is_source or is_view(op) or decode.name_of(op) in OPS


def is_cheap(op: ir.Operation) -> bool:
    name = decode.name_of(op)
    return is_elementwise(op) and (name not in OPS or OPS[name].cost <= _CHEAP)


def ingredients(
    value: ir.Value,
    may_copy: Callable[[ir.Operation], bool],
    is_there: Callable[[ir.Value], bool] = lambda _: False,
) -> Values:
    """What to make `value` from. That is itself, unless others have fewer bytes to bring over."""
    known: dict[ir.Value, Values] = {}

    def search(x: ir.Value, depth: int) -> Values:
        if x not in known:
            known[x], op = {x: None}, walk.owner(x)
            is_open = depth and not is_there(x) and edit.is_array(x)
            if is_open and op and may_copy(op) and not shardy.may_communicate(op):
                parts = {p: None for operand in op.operands for p in search(operand, depth - 1)}
                price = sum(decode.nbytes(part) for part in parts if not is_there(part))
                if price < decode.nbytes(x) + is_view(op):
                    known[x] = parts
        return known[x]

    return search(value, _LONGEST)


def expansions(values: Iterable[ir.Value]) -> dict[ir.Value, Values]:
    """Those that are cheaply made from fewer bytes, as a mask is, and their ingredients."""
    found = {value: ingredients(value, is_cheap) for value in values if edit.is_array(value)}
    return {
        x: parts for x, parts in found.items() if sum(map(decode.nbytes, parts)) < decode.nbytes(x)
    }


def copy(value: ir.Value, there: dict[ir.Value, ir.Value]) -> ir.Value:
    """Makes `value` at the insertion point. `there` has its ingredients, and takes the copies."""
    if value not in there:
        op = value.owner.operation
        operands = [copy(operand, there) for operand in op.operands]
        clone = op.clone(ir.InsertionPoint.current)
        for i, operand in enumerate(operands):
            clone.operands[i] = operand
        there[value] = clone.result
    return there[value]
