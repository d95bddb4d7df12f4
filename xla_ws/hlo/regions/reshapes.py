"""Sees through the packing in which JAX passes residuals."""

from collections.abc import Iterator

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.regions import edit
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure


def operand_of(value: ir.Value) -> ir.Value | None:
    """The value that this one only reshapes or reshards, if there is one."""
    op = walk.owner(value)
    is_same = op and (op.name in hints.CONSTRAINTS or decode.name_of(op) == "reshape")
    return op.operands[0] if op and is_same else None


def origin(value: ir.Value) -> ir.Value:
    """The earliest value with the same elements and the same type."""
    *_, first = (x for x in lineage(value) if x.type == value.type)
    return first


def cancel(block: ir.Block) -> None:
    """Replaces what is unpacked by what was packed. An unrolled scan also concatenates."""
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
    """As `cancel`, in a block that may hold both passes of a fully unrolled scan."""
    slices = [op for op in walk.operations(block) if op.name == "stablehlo.slice"]
    entries = [op for op in slices if op.result.type.shape[:1] == [1]]
    if undone := {op.result: x for op in entries if (x := _concatenated_part(op)) != op.result}:
        for entry, part in undone.items():
            entry.replace_all_uses_with(part)
        edit.prune([op.result for op in slices])


def lineage(value: ir.Value | None) -> Iterator[ir.Value]:
    while value is not None:
        yield value
        value = operand_of(value)


def repackings(value: ir.Value) -> list[ir.Value]:
    """`value`, and all that only reshape or reshard it."""

    def following(x: ir.Value) -> Iterator[ir.Value]:
        return (y for op in flow.users(x) for y in op.results if operand_of(y) is not None)

    return list(closure([value], following))


def _concatenated_part(slice: ir.Operation) -> ir.Value:
    """What went into the concatenations that `slice` undoes; or else its own result."""
    found = value = slice.result
    shape, starts, is_unpacked = value.type.shape, [0] * value.type.rank, False
    while (op := walk.owner(value)) and 0 not in shape:
        if op.name == "stablehlo.slice" and set(op.attributes["strides"]) == {1}:
            starts = [a + b for a, b in zip(starts, op.attributes["start_indices"], strict=True)]
            value = origin(op.operands[0])
        elif op.name == "stablehlo.concatenate":
            along, parts = op.attributes["dimension"].value, iter(op.operands)
            while starts[along] >= (size := (part := next(parts)).type.shape[along]):
                starts[along] -= size
            if starts[along] + shape[along] > size:
                break
            value, is_unpacked = origin(part), True
        else:
            break
        found = value if is_unpacked and value.type == found.type else found
    return found
