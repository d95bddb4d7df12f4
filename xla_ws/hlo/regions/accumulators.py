"""Moves a sum into the loop that accumulates its terms.

JAX accumulates a shared bias's gradient at the bias's size, which with padding is the scores':

    while: total += dS                  while: total += sum(dS, batch)
    sum(total, batch)           ->
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, walk
from xla_ws.hlo.regions import captures, edit


def sum_inside(loop: ir.Operation) -> ir.Operation:
    """Returns the new loop."""
    for carry in reversed(range(len(loop.results))):
        reduction, term = _only_sum(loop.results[carry]), _term(loop, carry)
        if reduction and term is not None and flow.feeds_a_dot(term):
            loop = captures.drop_carries(_with_sum(loop, reduction, term), [carry])
    return loop


def _only_sum(value: ir.Value) -> ir.Operation | None:
    users = flow.users(value)
    is_a_sum = len(users) == 1 and decode.meaning_of(users[0])[1].get("reducer") == "add"
    return users[0] if is_a_sum else None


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


def _with_sum(loop: ir.Operation, reduction: ir.Operation, term: ir.Value) -> ir.Operation:
    """Gives the loop a further carry, which takes the reduction's place."""
    total, dimensions = reduction.result, list(reduction.attributes["dimensions"])
    condition, body = walk.blocks(loop)
    condition.add_argument(total.type, loop.location)
    so_far, terminator = body.add_argument(total.type, loop.location), edit.terminator(body)
    with reduction.location, ir.InsertionPoint(terminator):
        part = build.reduce("add", term, build.full(0, term, []), dimensions)
        following = stablehlo.add(so_far, part)
    edit.returning(body, [*terminator.operands, following])
    with reduction.location, ir.InsertionPoint(loop):
        zeros = build.full(0, total)
    loop = edit.rebuilt(loop, [*loop.operands, zeros], list(loop.results), [total.type])
    total.replace_all_uses_with(list(loop.results)[-1])
    reduction.erase()
    return loop
