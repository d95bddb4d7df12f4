"""Lets a loop or a branch see how its masks are made.

Under `grad`, JAX makes a scan's mask before the loop, and carries it through at its full size. The
carry becomes a captured value, and the mask is then rematerialized inside:

    mask = rows >= columns
    while (x, mask):                 ->    while (x):
        x = f(x, mask)                         x = f(x, rows >= columns)
"""

from jax.extend.mlir import ir

from xla_ws.hlo import flow, walk
from xla_ws.hlo.regions import edit, remat
from xla_ws.utils.closure import closure


def capture_invariants(loop: ir.Operation) -> ir.Operation:
    """Makes a loop capture the values that it carries unchanged. Returns the new loop."""
    body = edit.body(loop)
    carried = zip(body.arguments, edit.terminator(body).operands, strict=True)
    invariant = [i for i, (old, new) in enumerate(carried) if old == new and edit.is_array(old)]
    for i in invariant:
        for value in (loop.results[i], *(block.arguments[i] for block in walk.blocks(loop))):
            value.replace_all_uses_with(loop.operands[i])
    return drop_carries(loop, invariant)


def drop_carries(loop: ir.Operation, dropped: list[int]) -> ir.Operation:
    """Removes carries that only their own next values need. Returns the new loop."""
    if not dropped:
        return loop
    body, kept = edit.body(loop), [i for i in range(len(loop.operands)) if i not in dropped]
    initial, following = list(loop.operands), list(edit.terminator(body).operands)
    edit.returning(body, [following[i] for i in kept])
    edit.prune(following[i] for i in dropped)
    for block in walk.blocks(loop):
        for i in reversed(dropped):
            block.erase_argument(i)
    loop = edit.rebuilt(loop, [initial[i] for i in kept], [loop.results[i] for i in kept])
    edit.prune(initial[i] for i in dropped)
    return loop


def sink_expansions(op: ir.Operation) -> None:
    """Rematerializes in each region of `op` the captured values that come from fewer bytes."""
    captured = dict.fromkeys(walk.inputs(op)[len(op.operands) :])
    expansions = remat.expansions(value for value in captured if not is_multiplied(value))
    for block in walk.blocks(op):
        available = {x: x for inputs in expansions.values() for x in inputs}
        used = dict.fromkeys(x for inner in walk.operations(block) for x in walk.inputs(inner))
        with edit.at_start(block):
            copies = {value: remat.copy(value, available) for value in expansions if value in used}
        edit.substitute(block, copies)
    edit.prune(expansions)


def is_multiplied(value: ir.Value) -> bool:
    """Whether a dot reads it from memory, so that it is best made once."""
    forms = closure([value], lambda x: (op.result for op in flow.users(x) if remat.is_view(op)))
    return any(op.name in walk.ALL_DOTS for form in forms for op in flow.users(form))
