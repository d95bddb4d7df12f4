"""Edits that MLIR has no single call for."""

from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import decode, walk
from xla_ws.hlo.sharding import hints

_ALSO_PURE = (
    *hints.CONSTRAINTS,
    *(f"stablehlo.{x}" for x in ("constant", "concatenate", "slice", "dynamic_slice")),
    "stablehlo.dynamic_update_slice",
    "stablehlo.scatter",
)
"""These can be erased even in the forms that `decode` does not know."""


def body(op: ir.Operation) -> ir.Block:
    """The last block of `op`, which for a loop is the one after its condition."""
    return walk.blocks(op)[-1]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def at_start(block: ir.Block) -> ir.InsertionPoint:
    return ir.InsertionPoint(block.operations[0])


def is_array(value: ir.Value) -> bool:
    """Whether it is an array of a type that kernels handle."""
    return decode.array_type(value)[1] != decode.UNHANDLED


def holds_a_dot(op: ir.Operation) -> bool:
    return op.name in walk.ALL_DOTS or bool(jax_internals.operations_named(op, *walk.ALL_DOTS))


def substitute(place: ir.Block | ir.Operation, values: Mapping[ir.Value, ir.Value]) -> None:
    """Replaces uses within `place` alone."""
    outermost = walk.operations(place) if isinstance(place, ir.Block) else [place]
    for op in (op for outer in outermost for op in walk.nested(outer)):
        for i, operand in enumerate(op.operands):
            if operand in values:
                op.operands[i] = values[operand]


def prune(values: Iterable[ir.Value]) -> None:
    """Erases the operations of the `values` that nothing uses, and all that only they needed."""
    pending = dict.fromkeys(values)
    while pending:
        value, _ = pending.popitem()
        op = walk.owner(value)
        if op and not walk.is_used(value) and (op.name in _ALSO_PURE or decode.name_of(op)):
            pending |= dict.fromkeys(op.operands)
            op.erase()


def returning(block: ir.Block, values: Sequence[ir.Value]) -> None:
    """Makes `block` return `values` in place of what it did."""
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
    """Replaces `op` by a like operation with its regions, since MLIR cannot change results.

    The new results are those `kept`, and then those `added`. `arguments` are the sharding hints of
    the regions' arguments, if they are not those of the results.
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
    limits = jnp.finfo(decode.array_type(op.result)[1])
    with op.location, ir.InsertionPoint.after(op):
        rounded = stablehlo.reduce_precision(op.result, exponent_bits or limits.nexp, limits.nmant)
    op.result.replace_all_uses_except(rounded, walk.owner(rounded))


def rounds_to_its_type(op: ir.Operation) -> bool:
    """Whether it is a `reduce_precision` to the type that its operand has already."""
    if op.name != "stablehlo.reduce_precision" or not decode.name_of(op):
        return False
    _, bits = decode.meaning_of(op)
    limits = jnp.finfo(decode.array_type(op.result)[1])
    return (bits["exponent_bits"], bits["mantissa_bits"]) == (limits.nexp, limits.nmant)


def hoist_inputs(user: ir.Operation) -> None:
    """Moves above `user` all that it needs from further down its block, depth first."""

    def is_late(op: ir.Operation) -> bool:
        return op.block == user.block and user.is_before_in_block(op)

    path = [user]
    while path:
        producers = filter(None, map(walk.owner, walk.inputs(path[-1])))
        late = next(filter(is_late, producers), None)
        if late is not None:
            path.append(late)
            continue
        op = path.pop()
        if op is not user:
            op.move_before(user)
