"""Keeps masks and attention's scores from passing through the barrier of `jax.checkpoint`.

A policy such as `dots_saveable` would save the scores, which no kernel ever writes.
"""

import collections
import math
from collections.abc import Iterable

import jax.numpy as jnp
from jax.extend.mlir import ir

from xla_ws.closure import closure
from xla_ws.hlo import decode, flow, hints, locations, walk
from xla_ws.hlo.regions import captures, edit, recipes, reshapes
from xla_ws.hlo.regions.recipes import Values

_DEEPEST = 256
"""A longer sum is not attention's, and is dearer to compute again than to read."""


def is_a_checkpoint(op: ir.Operation) -> bool:
    """Only its name tells it from the user's own barrier, which may be there to hide a constant."""
    if op.name != "stablehlo.optimization_barrier" or len(op.operands) < 2:
        return False
    return not any(x.endswith("optimization_barrier") for x in locations.names(op.location))


def drop_roundings(block: ir.Block) -> None:
    """A policy rounds what it saves to the type that it has already. Scores are not saved."""
    saved = [op.result for op in walk.operations(block) if _rounds_to_its_type(op)]
    scores = {x for attention in _attentions(saved) for x in attention}
    for value in (x for x in saved if x in scores):
        value.replace_all_uses_with(value.owner.operands[0])
        value.owner.erase()


def see_through(barrier: ir.Operation) -> None:
    """Makes masks again behind `barrier`, and scores if a softmax starts from them there.

    What is saved of a softmax's results goes around it, and so stays with the forward kernel.
    If that is the exponential itself, nothing is computed again, and its inputs go around too.
    """
    crossing = list(zip(barrier.operands, barrier.results, strict=True))
    scores: Values = {}
    around: Values = {}
    for attention in _attentions(barrier.operands):
        behind = (z for x, y in crossing if x in attention for z in _following(y))
        (scores if "exponential" in map(_name, behind) else around).update(attention)
        if any(x in attention and _name(x) == "exponential" for x, _ in crossing):
            inputs = (x for value in attention for x in value.owner.operands)
            around |= {y: None for x in inputs for y in reshapes.lineage(x)}
    others = [(x, y) for x, y in crossing if x not in scores and x not in around]
    masks = recipes.expansions(x for x, y in others if not captures.is_multiplied(y))
    operands = {x: None for x, _ in others if x not in masks}
    if not (leaving := [x for x, _ in crossing if x not in operands]):
        return

    remade = (x for x in leaving if x in scores or x in masks)
    for x in closure(remade, lambda x: x.owner.operands if x in scores else (), 4 * len(scores)):
        if x in masks:
            operands |= masks[x]
        elif x not in scores:
            operands |= recipes.ingredients(x, recipes.is_elementwise, operands.__contains__)
    operands = _once_each(operands)
    with barrier.location, ir.InsertionPoint(barrier):
        narrower = ir.Operation.create(barrier.name, [x.type for x in operands], list(operands))
        hints.write(narrower, hints.RESULTS, [hints.of(x) for x in operands])
        there = dict(zip(operands, narrower.results, strict=True))
        for x, y in crossing:
            is_bypassed = x in around and x not in scores
            y.replace_all_uses_with(x if is_bypassed else recipes.copy(x, there))
    barrier.erase()
    edit.prune(leaving)


def _once_each(values: Values) -> Values:
    """Two shapes of one array would come out as strangers, and so would the masks made of them."""
    origins = {x: next(y for y in reshapes.lineage(x) if _name(y) != "reshape") for x in values}
    counts = collections.Counter(origins.values())
    return dict.fromkeys(origin if counts[origin] > 1 else x for x, origin in origins.items())


def _attentions(values: Iterable[ir.Value]) -> list[Values]:
    """The values of each attention that is under way at one of these, up to its second dot."""
    products = dict.fromkeys(dot.result for dot in map(flow.dot_before, values) if dot)
    attentions = []
    for product in filter(_is_scores, products):
        tile = _following(product)
        second = (op.result for x in tile for op in flow.users(x) if decode.name_of(op) == "dot")
        outputs = (y for x in second for y in flow.after(x, _changes_no_value))
        attentions.append(tile | dict.fromkeys(outputs))
    return attentions


def _is_scores(product: ir.Value) -> bool:
    op = product.owner.operation
    dot, (shape, _) = decode.meaning_of(op)[1]["dot"], decode.array_type(op.operands[0])
    if not shape or math.prod(shape[d] for d in dot.contracted[0]) > _DEEPEST:
        return False
    has_softmax = {"exponential", "reduce"} <= set(map(_name, _following(product)))
    has_heads = bool(dot.batch[0]) and decode.size(product) > max(map(decode.size, op.operands))
    return has_softmax or (has_heads and flow.feeds_a_dot(product))


def _following(start: ir.Value) -> Values:
    """Element for element, through reductions, and back to the size of `start`."""

    def results(x: ir.Value) -> Iterable[ir.Value]:
        for op in flow.users(x):
            fits = recipes.is_elementwise(op) and decode.size(op.result) in (
                decode.size(x),
                decode.size(start),
            )
            if fits or decode.name_of(op) == "reduce":
                yield op.result

    return closure([start], results)


def _rounds_to_its_type(op: ir.Operation) -> bool:
    if op.name != "stablehlo.reduce_precision" or not (bits := decode.meaning_of(op)[1]):
        return False
    kind = jnp.finfo(decode.array_type(op.result)[1])
    return (bits["exponent_bits"], bits["mantissa_bits"]) == (kind.nexp, kind.nmant)


def _changes_no_value(op: ir.Operation) -> bool:
    return recipes.is_view(op) or _rounds_to_its_type(op)


def _name(value: ir.Value) -> str:
    return decode.meaning_of(walk.owner(value))[0]
