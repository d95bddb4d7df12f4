"""Sees through the packing in which JAX passes residuals.

reshape(reshape(x, [1, n]), [n])    ->    x
concatenate([a, b])[1:2]            ->    b
"""

from collections.abc import Iterator

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.regions import edit
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure


def operand_of(value: ir.Value) -> ir.Value | None:
    """The value that this one only reshapes or reshards, if there is one."""
    op = walk.owner(value)
    if op and (op.name in hints.CONSTRAINTS or decode.name_of(op) == "reshape"):
        return op.operands[0]
    return None


def origin(value: ir.Value) -> ir.Value:
    """The earliest value with the same elements and the same type."""
    *_, first = (x for x in lineage(value) if x.type == value.type)
    return first


def cancel(block: ir.Block) -> None:
    """Replaces each value that is unpacked by the one that was packed.

    An unrolled scan packs by concatenating as well as by reshaping.
    """
    replaced = []
    for op in walk.operations(block):
        if op.name == "stablehlo.slice":
            earlier = _concatenated_part(op)
        elif decode.name_of(op) == "reshape":
            earlier = origin(op.result)
        else:
            continue
        if earlier != op.result:
            op.result.replace_all_uses_with(earlier)
            replaced.append(op.result)
    edit.prune(replaced)


def unstack(block: ir.Block) -> None:
    """Cancels only the slices of one entry, in a block that may hold a fully unrolled scan."""
    slices = walk.named(block, "stablehlo.slice")
    parts = {op.result: _concatenated_part(op) for op in slices if op.result.type.shape[:1] == [1]}
    undone = {entry: part for entry, part in parts.items() if part != entry}
    for entry, part in undone.items():
        entry.replace_all_uses_with(part)
    if undone:
        edit.prune([op.result for op in slices])


def lineage(value: ir.Value | None) -> Iterator[ir.Value]:
    """`value`, and then each earlier value that it only reshapes or reshards."""
    while value is not None:
        yield value
        value = operand_of(value)


def repackings(value: ir.Value) -> list[ir.Value]:
    """`value`, and all that only reshape or reshard it."""

    def following(x: ir.Value) -> Iterator[ir.Value]:
        return (y for op in flow.users(x) for y in op.results if operand_of(y) is not None)

    return list(closure([value], following))


def _concatenated_part(slice: ir.Operation) -> ir.Value:
    """What went into the concatenations that `slice` undoes, or else its own result."""
    found = value = slice.result
    shape = value.type.shape
    if 0 in shape:
        return found
    starts = [0] * len(shape)  # Where the slice lies in `value`.
    has_passed_a_concatenation = False
    while op := walk.owner(value):
        if op.name == "stablehlo.slice" and set(op.attributes["strides"]) == {1}:
            starts = [a + b for a, b in zip(starts, op.attributes["start_indices"], strict=True)]
            value = origin(op.operands[0])
        elif op.name == "stablehlo.concatenate":
            d = op.attributes["dimension"].value
            part, starts[d] = _part_at(op, d, starts[d])
            if starts[d] + shape[d] > part.type.shape[d]:
                break
            value, has_passed_a_concatenation = origin(part), True
        else:
            break
        if has_passed_a_concatenation and value.type == found.type:
            found = value
    return found


def _part_at(concatenation: ir.Operation, dimension: int, position: int) -> tuple[ir.Value, int]:
    """The operand that holds a position of the result, and the position within that operand."""
    for part in concatenation.operands:
        if position < part.type.shape[dimension]:
            return part, position
        position -= part.type.shape[dimension]
    raise IndexError(position)
