"""Moves a sum into the loop that accumulates its terms.

JAX accumulates a shared bias's gradient at the bias's size, which with padding is the scores':

    while: total += dS                  while: total += sum(dS, batch)
    sum(total, batch)           ->

What is linear on the way to the sum moves too, such as the `where` that masks the gradient.
"""

import sys
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, walk
from xla_ws.hlo.regions import captures, edit
from xla_ws.utils.closure import closure

type _Path = list[tuple[ir.Operation, int]]
"""Operations that end with a sum, each with the number of the operand that leads there."""


def sum_inside(loop: ir.Operation) -> ir.Operation:
    """Returns the new loop."""
    for carry in reversed(range(len(loop.results))):
        term = _term(loop, carry)
        if term is None or not _is_a_gradient_of_scores(term):
            continue
        paths = _paths_to_sums(loop.results[carry])
        if paths and _can_precede(loop, paths):
            for path in paths:
                loop = _with_sum(loop, path, term)
            edit.prune([path[-1][0].result for path in paths])
            loop = captures.drop_carries(loop, [carry])
    return loop


def _is_a_gradient_of_scores(term: ir.Value) -> bool:
    """Whether a dot reads it too, or reads what it is a cast or a multiple of."""

    def earlier(x: ir.Value) -> list[ir.Value]:
        op = walk.owner(x)
        return [y for n, y in enumerate(op.operands) if flow.is_linear(op, n)] if op else []

    return any(map(flow.feeds_a_dot, closure([term], earlier)))


def _paths_to_sums(value: ir.Value) -> list[_Path] | None:
    """One for each sum that is linear in `value`. None if anything else needs it."""
    paths: list[_Path] = []
    for use in value.uses:
        op, operand = use.owner.operation, use.operand_number
        if op.block != value.owner.operation.block:
            return None
        if operand == 0 and decode.meaning_of(op)[1].get("reducer") == "add":
            paths.append([(op, operand)])
        elif flow.is_linear(op, operand) and (rests := _paths_to_sums(op.result)):
            paths += [[(op, operand), *rest] for rest in rests]
        else:
            return None
    return paths


def _can_precede(loop: ir.Operation, paths: list[_Path]) -> bool:
    """Whether the other operands on the paths can be computed before the loop."""

    def late(values: Iterable[ir.Value]) -> list[ir.Operation]:
        owners = filter(None, map(walk.owner, values))
        return [op for op in owners if op.block == loop.block and not op.is_before_in_block(loop)]

    steps = (step for path in paths for step in path)
    others = (x for op, operand in steps for n, x in enumerate(op.operands) if n != operand)
    moved = closure(late(others), lambda op: late(walk.inputs(op)), sys.maxsize)
    return loop not in moved and not any(map(walk.has_effect, moved))


def _term(loop: ir.Operation, carry: int) -> ir.Value | None:
    """What each iteration adds to a carry, if that starts from zero and has no other use."""
    condition, body = walk.blocks(loop)
    old, new = body.arguments[carry], edit.terminator(body).operands[carry]
    if not flow.is_zero(loop.operands[carry]) or walk.is_used(condition.arguments[carry]):
        return None
    if decode.made_by(new) != "add" or flow.users(old) != [new.owner.operation]:
        return None
    (term,) = (x for x in new.owner.operands if x != old)
    return term if len(flow.users(new)) == 1 else None


def _with_sum(loop: ir.Operation, path: _Path, term: ir.Value) -> ir.Operation:
    """Gives the loop a further carry, which takes the place of the sum at the end of `path`."""
    *steps, (reduction, _) = path
    total, dimensions = reduction.result, list(reduction.attributes["dimensions"])
    widest = max(total, term, key=lambda x: decode.array_type(x)[1].itemsize)
    carried = build.like(widest, total.type.shape)
    condition, body = walk.blocks(loop)
    condition.add_argument(carried, loop.location)
    so_far, terminator = body.add_argument(carried, loop.location), edit.terminator(body)
    with reduction.location, ir.InsertionPoint(terminator):
        for op, n in steps:
            operands = list(op.operands)
            term = build.copy(op, [*operands[:n], term, *operands[n + 1 :]])
        part = build.reduce("add", term, build.full(0, term, []), dimensions)
        following = stablehlo.add(so_far, _converted(part, carried))
    edit.returning(body, [*terminator.operands, following])
    with reduction.location, ir.InsertionPoint(loop):
        zeros = build.full(0, following)
    loop = edit.rebuilt(loop, [*loop.operands, zeros], list(loop.results), [carried])
    edit.hoist_inputs(loop)
    with reduction.location, ir.InsertionPoint(reduction):
        total.replace_all_uses_with(_converted(list(loop.results)[-1], total.type))
    return loop


def _converted(value: ir.Value, array: ir.Type) -> ir.Value:
    return value if value.type == array else stablehlo.convert(array, value)
