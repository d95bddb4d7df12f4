"""Edits that MLIR has no single call for."""

from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import decode, walk
from xla_ws.hlo.sharding import hints

_MOVES = (
    *hints.CONSTRAINTS,
    *(f"stablehlo.{x}" for x in ("constant", "concatenate", "slice", "dynamic_slice")),
    "stablehlo.dynamic_update_slice",
)


def body(op: ir.Operation) -> ir.Block:
    return walk.blocks(op)[-1]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def at_start(block: ir.Block) -> ir.InsertionPoint:
    return ir.InsertionPoint(block.operations[0])


def is_array(value: ir.Value) -> bool:
    return decode.array_type(value)[1] != decode.UNHANDLED


def holds_a_dot(op: ir.Operation) -> bool:
    return any(inner.name == "stablehlo.dot_general" for inner in walk.nested(op))


def substitute(place: ir.Block | ir.Operation, values: Mapping[ir.Value, ir.Value]) -> None:
    """Replaces uses within `place` alone."""
    outermost = walk.operations(place) if isinstance(place, ir.Block) else [place]
    for op in (op for outer in outermost for op in walk.nested(outer)):
        for i, operand in enumerate(op.operands):
            if operand in values:
                op.operands[i] = values[operand]


def prune(values: Iterable[ir.Value]) -> None:
    """Erases those that nothing uses, and all that only they needed."""
    pending = dict.fromkeys(values)
    while pending:
        value, _ = pending.popitem()
        op = walk.owner(value)
        if op and not walk.is_used(value) and (op.name in _MOVES or decode.name_of(op)):
            pending |= dict.fromkeys(op.operands)
            op.erase()


def returning(block: ir.Block, values: Sequence[ir.Value]) -> None:
    old = terminator(block)
    ir.Operation.create(old.name, [], list(values), loc=old.location, ip=ir.InsertionPoint(old))
    old.erase()


def rebuilt(
    op: ir.Operation,
    operands: Sequence[ir.Value],
    kept: Sequence[ir.Value],
    added: Sequence[ir.Type] = (),
    arguments: Sequence[hints.Hint] | None = None,
) -> ir.Operation:
    """Takes the place and the regions of `op`. Its results are those `kept`, then those `added`.

    `arguments` are the hints of its regions' arguments, if they are not those of its results.
    """
    results = [hints.of(value) for value in kept]
    hints.erase(op)
    new = ir.Operation.create(
        op.name,
        [*(value.type for value in kept), *added],
        list(operands),
        {name: op.attributes[name] for name in op.attributes},
        regions=len(op.regions),
        loc=op.location,
        ip=ir.InsertionPoint(op),
    ).operation
    hints.write(new, hints.RESULTS, results)
    hints.write(new, hints.ARGUMENTS, results if arguments is None else arguments)
    for block, region in zip(walk.blocks(op), new.regions, strict=True):
        block.append_to(region)
    for value, result in zip(kept, new.results, strict=False):
        value.replace_all_uses_with(result)
    op.erase()
    return new


def round_result(op: ir.Operation, exponent_bits: int | None = None) -> None:
    """Puts a `reduce_precision` after `op`, to its type's mantissa, and by default its range."""
    kind = jnp.finfo(decode.array_type(op.result)[1])
    with op.location, ir.InsertionPoint.after(op):
        rounded = stablehlo.reduce_precision(op.result, exponent_bits or kind.nexp, kind.nmant)
    op.result.replace_all_uses_except(rounded, walk.owner(rounded))
