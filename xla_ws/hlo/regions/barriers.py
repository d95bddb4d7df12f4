"""Keeps masks and attention's scores from passing through the barrier of `jax.checkpoint`.

A policy such as `dots_saveable` would save the scores, which no kernel ever writes.
"""

import collections

from jax.extend.mlir import ir

from xla_ws.hlo import annotations, frontend, locations, walk
from xla_ws.hlo.regions import captures, edit, remat, reshapes, tiles
from xla_ws.hlo.regions.remat import Values
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure

_ROUNDED = "xla_ws.rounded"


def is_a_checkpoint(op: ir.Operation) -> bool:
    """Only its name tells it from the user's own barrier, which may be there to hide a constant."""
    if op.name != "stablehlo.optimization_barrier" or len(op.operands) < 2 or frontend.pin(op):
        return False
    return not any(x.endswith("optimization_barrier") for x in locations.names(op.location))


def before(value: ir.Value) -> ir.Value:
    """The origin of `value`, on the other side of a checkpoint's barrier if it came through one."""
    op = walk.owner(value := reshapes.origin(value))
    is_behind = op and is_a_checkpoint(op)
    return reshapes.origin(op.operands[value.result_number]) if op and is_behind else value


def drop_unused(barrier: ir.Operation) -> None:
    edit.prune(x for result in barrier.results for x in reshapes.repackings(result))
    operands, used = list(barrier.operands), [y for y in barrier.results if walk.is_used(y)]
    edit.rebuilt(barrier, [operands[y.result_number] for y in used], used, arguments=())
    edit.prune(operands)


def drop_roundings(block: ir.Block) -> None:
    """A policy rounds what it saves to the type that it has already. Scores are not saved.

    `restore_roundings` gives them back to whatever XLA still computes.
    """
    saved = [op.result for op in walk.operations(block) if tiles.rounds_to_its_type(op)]
    scores = {x for attention in tiles.attentions(saved) for x in attention}
    for value in (x for x in saved if x in scores):
        if source := walk.owner(value.owner.operands[0]):
            annotations.write(source, _ROUNDED, True)
        value.replace_all_uses_with(value.owner.operands[0])
        value.owner.erase()


def restore_roundings(module: ir.Module) -> None:
    """Or XLA could keep excess precision in one copy of a value and not in another."""
    for op in [op for op in walk.collected(module.operation) if _ROUNDED in op.attributes]:
        annotations.write(op, _ROUNDED, None)
        if len(op.results) == 1 and walk.is_used(op.result):
            edit.round_result(op)


def see_through(barrier: ir.Operation) -> None:
    """Makes masks again behind `barrier`, and scores if a softmax starts from them there.

    What is saved of a softmax's results goes around it, and so stays with the forward kernel.
    If that is its own residual, nothing is computed again, and its inputs go around too.
    """
    crossing = list(zip(barrier.operands, barrier.results, strict=True))
    scores: Values = {}
    around: Values = {}
    for attention in tiles.attentions(barrier.operands):
        is_redone = any(x in attention and tiles.starts_a_softmax(y) for x, y in crossing)
        (scores if is_redone else around).update(attention)
        if any(x in attention and tiles.is_a_residual(x) for x, _ in crossing):
            inputs = (x for value in attention for x in value.owner.operands)
            around |= {y: None for x in inputs for y in reshapes.lineage(x)}
    others = [(x, y) for x, y in crossing if x not in scores and x not in around]
    masks = remat.expansions(x for x, y in others if not captures.is_multiplied(y))
    operands = {x: None for x, _ in others if x not in masks}
    if not (leaving := [x for x, _ in crossing if x not in operands]):
        return

    remade = (x for x in leaving if x in scores or x in masks)
    for x in closure(remade, lambda x: x.owner.operands if x in scores else (), 4 * len(scores)):
        if x in masks:
            operands |= masks[x]
        elif x not in scores:
            operands |= remat.ingredients(x, remat.is_elementwise, operands.__contains__)
    operands = _once_each(operands)
    with barrier.location, ir.InsertionPoint(barrier):
        narrower = ir.Operation.create(barrier.name, [x.type for x in operands], list(operands))
        frontend.add(narrower, frontend.inheritable([barrier]))
        hints.write(narrower, hints.RESULTS, [hints.of(x) for x in operands])
        there = dict(zip(operands, narrower.results, strict=True))
        for x, y in crossing:
            is_bypassed = x in around and x not in scores
            y.replace_all_uses_with(x if is_bypassed else remat.copy(x, there))
    barrier.erase()
    edit.prune(leaving)


def _once_each(values: Values) -> Values:
    """Two shapes of one array would come out as strangers, and so would the masks made of them."""
    origins = {
        x: next(y for y in reshapes.lineage(x) if tiles.name(y) != "reshape") for x in values
    }
    counts = collections.Counter(origins.values())
    return dict.fromkeys(origin if counts[origin] > 1 else x for x, origin in origins.items())
