"""Keeps masks and a softmax's scores from passing through the barrier of `jax.checkpoint`.

A policy such as `dots_saveable` would save the scores, which no kernel ever writes. So the scores
are rematerialized behind the barrier, and only their operands cross it:

    s = q @ k                          s = q @ k
    s2, v2 = barrier(s, v)       ->    v2, q2, k2 = barrier(v, q, k)
    softmax(s2) @ v2                   softmax(q2 @ k2) @ v2
"""

import collections
from collections.abc import Sequence

from jax.extend.mlir import ir

from xla_ws.hlo import annotations, decode, frontend, locations, walk
from xla_ws.hlo.regions import captures, edit, remat, reshapes, scores
from xla_ws.hlo.regions.remat import Values
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure

type _Crossings = Sequence[tuple[ir.Value, ir.Value]]
"""Each operand of a barrier, with the result that it becomes."""

_ROUNDED = "xla_ws.rounded"
"""Marks an operation whose result `drop_roundings` has taken a rounding from."""


def is_a_checkpoint(op: ir.Operation) -> bool:
    """Only its location tells it from the user's own barrier, which may hide a constant.

    JAX 0.12 names both alike. But no line calls for a checkpoint's barrier, and its values go into
    the checkpoint's scope. If what reads them has no lines either, tracebacks are off.
    """
    if op.name != "stablehlo.optimization_barrier" or len(op.operands) < 2 or frontend.pin(op):
        return False
    if not any(x.endswith("optimization_barrier") for x in locations.names(op.location)):
        return True
    if locations.has_its_own_frame(op.location):
        return False
    users, depth = (use.owner for y in op.results for use in y.uses), _checkpoints_around(op)
    inside = (x for x in users if _checkpoints_around(x) > depth)
    return any(locations.user_source(x.location) != locations.UNKNOWN for x in inside)


def _checkpoints_around(op: ir.Operation) -> int:
    return sum(x.split("/").count("checkpoint") for x in locations.names(op.location))


def checkpoints(block: ir.Block) -> list[ir.Operation]:
    return list(filter(is_a_checkpoint, walk.named(block, "stablehlo.optimization_barrier")))


def before(value: ir.Value) -> ir.Value:
    """The origin of `value`, on the other side of a checkpoint's barrier if it came through one."""
    value = reshapes.origin(value)
    op = walk.owner(value)
    if op and is_a_checkpoint(op):
        return reshapes.origin(op.operands[value.result_number])
    return value


def see_through(barrier: ir.Operation) -> None:
    """Replaces a checkpoint's barrier by one that no masks and no scores cross.

    Masks are rematerialized behind it, and so are scores from which a softmax starts there. Other
    values of a softmax go around it, and so stay with the forward kernel.
    """
    crossings = list(zip(barrier.operands, barrier.results, strict=True))
    rematerialized, bypassing = _sort_softmaxes(crossings)
    others = [(x, y) for x, y in crossings if x not in rematerialized and x not in bypassing]
    masks = remat.expansions(x for x, y in others if not captures.is_multiplied(y))
    staying = {x: None for x, _ in others if x not in masks}
    leaving = [x for x, _ in crossings if x not in staying]
    if not leaving:
        return

    operands = _once_each(_with_inputs_for(leaving, staying, rematerialized, masks))
    with barrier.location, ir.InsertionPoint(barrier):
        behind = _barrier_like(barrier, operands)
        for x, y in crossings:
            goes_around = x in bypassing and x not in rematerialized
            y.replace_all_uses_with(x if goes_around else remat.copy(x, behind))
    barrier.erase()
    edit.prune(leaving)


def _sort_softmaxes(crossings: _Crossings) -> tuple[Values, Values]:
    """The values of the crossing softmaxes: those to rematerialize, and those to lead around."""
    rematerialized: Values = {}
    bypassing: Values = {}
    for softmax in scores.find_with_outputs(x for x, _ in crossings):
        own = [(x, y) for x, y in crossings if x in softmax]
        if any(scores.starts_a_softmax(y) for _, y in own):
            rematerialized |= softmax
        else:
            bypassing |= softmax
        if any(scores.is_a_residual(x) for x, _ in own):
            # The backward pass computes none of it again, so its inputs go around as well.
            inputs = (x for value in softmax for x in value.owner.operands)
            bypassing |= {y: None for x in inputs for y in reshapes.lineage(x)}
    return rematerialized, bypassing


def _with_inputs_for(
    leaving: Sequence[ir.Value],
    staying: Values,
    rematerialized: Values,
    masks: dict[ir.Value, Values],
) -> Values:
    """The `staying` operands, and all else that has to cross to rematerialize those `leaving`."""

    def earlier(x: ir.Value) -> Sequence[ir.Value]:
        return x.owner.operands if x in rematerialized else ()

    operands = dict(staying)
    wanted = (x for x in leaving if x in rematerialized or x in masks)
    for x in closure(wanted, earlier, limit=4 * len(rematerialized)):
        if x in masks:
            operands |= masks[x]
        elif x not in rematerialized:
            operands |= remat.cheapest_inputs(x, remat.is_elementwise, operands.__contains__)
    return operands


def _once_each(values: Values) -> Values:
    """Where several values are reshapes of one array, that array takes their place.

    Behind the barrier nothing would show that they are equal, nor that the masks made of them are.
    """

    def unreshaped(value: ir.Value) -> ir.Value:
        return next(x for x in reshapes.lineage(value) if decode.made_by(x) != "reshape")

    origins = {x: unreshaped(x) for x in values}
    counts = collections.Counter(origins.values())
    return dict.fromkeys(origin if counts[origin] > 1 else x for x, origin in origins.items())


def _barrier_like(model: ir.Operation, operands: Values) -> dict[ir.Value, ir.Value]:
    """Inserts a barrier, and maps each of its operands to its result."""
    barrier = ir.Operation.create(model.name, [x.type for x in operands], list(operands))
    frontend.add(barrier, frontend.inheritable([model]))
    hints.write(barrier, hints.RESULTS, [hints.of(x) for x in operands])
    return dict(zip(operands, barrier.results, strict=True))


def drop_unused(barrier: ir.Operation) -> None:
    """Takes out of a barrier the values that nothing reads behind it."""
    edit.prune(x for result in barrier.results for x in reshapes.repackings(result))
    operands, used = list(barrier.operands), [y for y in barrier.results if walk.is_used(y)]
    edit.rebuilt(barrier, [operands[y.result_number] for y in used], used, arguments=())
    edit.prune(operands)


def drop_roundings(block: ir.Block) -> None:
    """Removes the `reduce_precision` that a policy puts on saved scores, which no kernel saves.

    It rounds to the type that they have already. `restore_roundings` gives it back to whatever XLA
    still computes.
    """
    roundings = walk.named(block, "stablehlo.reduce_precision")
    saved = [op.result for op in roundings if edit.rounds_to_its_type(op)]
    in_a_softmax = {x for softmax in scores.find_with_outputs(saved) for x in softmax}
    for value in (x for x in saved if x in in_a_softmax):
        unrounded = value.owner.operands[0]
        if source := walk.owner(unrounded):
            annotations.write(source, _ROUNDED, True)
        value.replace_all_uses_with(unrounded)
        value.owner.erase()


def restore_roundings(module: ir.Module) -> None:
    """Without them, XLA could keep excess precision in one copy of a value and not in another."""
    for op in [op for op in walk.collected(module.operation) if _ROUNDED in op.attributes]:
        annotations.write(op, _ROUNDED, None)
        if len(op.results) == 1 and walk.is_used(op.result):
            edit.round_result(op)
