"""Small questions about MLIR operations."""

from collections.abc import Iterator

from jax.extend.mlir import ir

from xla_ws import jax_internals

DOTS = "stablehlo.dot_general", "stablehlo.dot"
CHLO_RAGGED_DOT = "chlo.ragged_dot"
CONVOLUTIONS = "stablehlo.convolution", "stablehlo.dynamic_conv"
ALL_DOTS = *DOTS, CHLO_RAGGED_DOT, *CONVOLUTIONS
_EFFECTS = {"func.call", *(f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv"))}
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def dots(module: ir.Module) -> list[ir.Operation]:
    return jax_internals.operations_named(module, *DOTS)


def all_dots(module: ir.Module) -> list[ir.Operation]:
    """The dense ones, the ragged ones and the convolutions."""
    return jax_internals.operations_named(module, *ALL_DOTS)


def operations(block: ir.Block) -> list[ir.Operation]:
    """A snapshot, so that the block can be edited while it is walked."""
    return [view.operation for view in block.operations]


def named(block: ir.Block, *names: str) -> list[ir.Operation]:
    """Those of its `operations` that have one of these names. The others cost next to nothing."""
    return [op for op in jax_internals.operations_named(block.owner, *names) if op.block == block]


def around(block: ir.Block, *names: str) -> list[ir.Operation]:
    """Those of its `operations` whose regions hold one with these names, at any depth."""
    owner, found = block.owner.operation, []
    for inner in jax_internals.operations_named(owner, *names):
        outer = inner
        while owner not in (outer, outer.parent):
            outer = outer.parent
        if outer != inner and outer.block == block:
            found.append(outer)
    return list(dict.fromkeys(found))


def module_name(module: ir.Module) -> str:
    """JAX names a module after its function, as in `jit_train_step`."""
    attributes = module.operation.attributes
    return ir.StringAttr(attributes["sym_name"]).value if "sym_name" in attributes else "module"


def functions(module: ir.Module) -> list[ir.Operation]:
    return [op for op in operations(module.body) if op.name == "func.func"]


def blocks(op: ir.Operation) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def nested(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op` and all that its regions hold."""
    yield op
    for block in blocks(op):
        for child in operations(block):
            yield from nested(child)


def collected(op: ir.Operation, kind: type | None = None) -> list[ir.Operation]:
    """As `nested`, but faster, and only those of one `kind` if that is given."""
    found = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    op.walk(visit, ir.WalkOrder.PRE_ORDER, op_class=kind)
    return found


def inputs(op: ir.Operation) -> list[ir.Value]:
    """The operands of `op`, then the values that its regions capture."""
    if not len(op.regions):
        return list(op.operands)
    defined: set[ir.Value] = set()
    used = []
    for inner in nested(op):
        used += [value for value in inner.operands if value not in defined]
        defined.update(inner.results)
        for block in blocks(inner):
            defined.update(block.arguments)
    return used


def owner(value: ir.Value) -> ir.Operation | None:
    """The operation that gives `value`, or None if it is a block's argument."""
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def is_used(value: ir.Value) -> bool:
    return next(value.uses, None) is not None


def callee(op: ir.Operation) -> str | None:
    """The function that a call or a composite stands for."""
    key = _CALLEES.get(op.name)
    return key and op.attributes[key].value


def has_effect(op: ir.Operation) -> bool:
    return any(
        inner.name in _EFFECTS
        or ("has_side_effect" in inner.attributes and inner.attributes["has_side_effect"].value)
        for inner in nested(op)
    )


def partitions(module: ir.Module) -> int:
    attributes = module.operation.attributes
    return attributes["mhlo.num_partitions"].value if "mhlo.num_partitions" in attributes else 1


def is_partitioned(module: ir.Module) -> bool:
    return partitions(module) > 1


def is_private(function: ir.Operation) -> bool:
    attributes = function.attributes
    return "sym_visibility" in attributes and attributes["sym_visibility"].value == "private"
