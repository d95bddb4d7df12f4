"""Questions about where a value comes from and where it goes, for the rewrites before reading."""

from collections.abc import Callable, Iterable

import numpy as np
from jax.extend.mlir import ir

from xla_ws import dtypes
from xla_ws.hlo import decode, walk
from xla_ws.pointwise import OPS
from xla_ws.utils.closure import closure

_NEARBY = 100
"""How many values a search looks at."""
_MOVES = "concatenate", "pad", "gather", "scatter", "sort"
NON_REPEATING_VIEWS = "reshape", "transpose", "slice"
"""The views other than a broadcast."""
_TRANSPARENT = {*OPS, *NON_REPEATING_VIEWS}
_NEVER_TRANSPARENT = {*walk.ALL_DOTS, "stablehlo.reduce", "stablehlo.constant"}
"""These are common, and the slowest to decode."""


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def after(value: ir.Value, passes: Callable[[ir.Operation], bool]) -> list[ir.Value]:
    """`value`, and the nearest values that follow from it through operations that pass."""
    return list(closure([value], lambda x: (op.result for op in users(x) if passes(op)), _NEARBY))


def between(
    inputs: Iterable[ir.Value],
    outputs: Iterable[ir.Value],
    made_by: Callable[[ir.Value], str] = decode.made_by,
) -> list[ir.Operation]:
    """The operations on the paths from `inputs` to `outputs` that pass through nothing opaque."""
    given = set(inputs)

    def is_made(x: ir.Value) -> bool:
        return x not in given and bool(made_by(x))

    needed = closure(filter(is_made, outputs), lambda x: filter(is_made, x.owner.operands))
    reached = closure(given, lambda x: (y for op in users(x) for y in op.results if y in needed))
    return [x.owner.operation for x in needed if x in reached]


def dot_before(value: ir.Value) -> ir.Operation | None:
    """The nearest dot that only pointwise operations and views separate from `value`."""

    def operands(x: ir.Value) -> Iterable[ir.Value]:
        op = walk.owner(x)
        return op.operands if op and is_transparent(op) else ()

    owners = filter(None, map(walk.owner, closure([value], operands, _NEARBY)))
    return next((op for op in owners if decode.name_of(op) == "dot"), None)


def feeds_a_dot(value: ir.Value) -> bool:
    def passes(op: ir.Operation) -> bool:
        return is_transparent(op) or op.name in ("stablehlo.pad", "stablehlo.convert")

    return any(decode.name_of(op) == "dot" for x in after(value, passes) for op in users(x))


def before_broadcasts(value: ir.Value, dimension: int) -> tuple[ir.Value, int] | None:
    """A value and one of its dimensions before any broadcast. None if one adds that dimension."""
    while (op := walk.owner(value)) and op.name == "stablehlo.broadcast_in_dim":
        value, dimensions = op.operands[0], list(op.attributes["broadcast_dimensions"])
        if dimension not in dimensions or value.type.shape[dimensions.index(dimension)] == 1:
            return None
        dimension = dimensions.index(dimension)
    return value, dimension


def counts_along(value: ir.Value, dimension: int) -> bool:
    """Whether each element is its own position along `dimension`, with no overflow."""
    origin, along = before_broadcasts(value, dimension) or (value, None)
    is_iota = decode.meaning_of(walk.owner(origin)) == ("iota", {"dimension": along})
    dtype = decode.array_type(origin)[1]
    return is_iota and dtype.kind in "iu" and dtype.itemsize >= 4


def is_zero(value: ir.Value) -> bool:
    """Whether it is a constant zero, which may be broadcast."""
    op = walk.owner(value)
    if op and op.name == "stablehlo.broadcast_in_dim":
        return is_zero(op.operands[0])
    return decode.splat(value) == 0


def is_linear(op: ir.Operation, operand: int) -> bool:
    """Whether it gives each element of one operand times a factor, which may be zero."""
    match decode.name_of(op):
        case "select":
            return operand > 0 and is_zero(op.operands[3 - operand])
        case "divide":
            return operand == 0
        case "convert" | "negate" | "reshape" | "transpose" | "multiply":
            return dtypes.is_float(decode.array_type(op.result)[1])
    return False


def number(value: ir.Value) -> float | None:
    """The value of every element, if it is a constant that is at most broadcast and converted."""
    op = walk.owner(value)
    if op is None or op.name not in ("stablehlo.broadcast_in_dim", "stablehlo.convert"):
        return decode.splat(value)
    inner, dtype = number(op.operands[0]), decode.array_type(value)[1]
    if inner is None or dtype == decode.UNHANDLED:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(inner).astype(dtype).item()


def erase_unused(block: ir.Block) -> None:
    for op in reversed(walk.operations(block)):
        if any(map(walk.is_used, op.results)):
            continue
        if op.name.removeprefix("stablehlo.") in _MOVES or decode.name_of(op):
            op.erase()


def erase_if_unused(op: ir.Operation) -> None:
    """And likewise all that only it needed. It leaves any operation that is opaque."""
    if decode.name_of(op) and not walk.is_used(op.result):
        producers = dict.fromkeys(filter(None, map(walk.owner, op.operands)))
        op.erase()
        for producer in [x for x in producers if not any(map(walk.is_used, x.results))]:
            erase_if_unused(producer)


def is_transparent(op: ir.Operation) -> bool:
    """Whether each element of its result follows from one element of each operand."""
    return op.name not in _NEVER_TRANSPARENT and decode.name_of(op) in _TRANSPARENT
