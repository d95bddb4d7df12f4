"""Learns the sharding that XLA would give each value, and later holds XLA to it.

A kernel hides the operations through which shardings would have spread. So without constraints
the rest of the program could be sharded differently, and communicate more.
"""

import collections
import functools
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.canonicalize import normalize
from xla_ws.hlo.sharding import hints, shardy
from xla_ws.hlo.sharding.hints import Hint
from xla_ws.hlo.sharding.mesh import Mesh, Sharding

_PIPELINE = "func.func(chlo-legalize-to-stablehlo),sdy-propagation-pipeline"
"""Shardy has no rules for CHLO, which XLA expands first."""
_NUMBER = "xla_ws.number"
"""Tells which of the `_operations` an operation of the propagated copy came from."""

type _Shardings = tuple[tuple[Hint, ...], tuple[Hint, ...]]
"""Those of an operation's results, and those of its regions' arguments."""


def propagate(module: ir.Module, meshes: shardy.Meshes, outermost: Mesh) -> None:
    """Writes `hints`, and takes out the constraints that say no more than those.

    Those would hide one operation from the next, and with explicit axes nearly every value has one.
    """
    propagated = _propagated(normalize.copy(module), meshes, outermost)

    @functools.cache
    def replicated(rank: int, mesh: Mesh) -> Hint:
        return shardy.written(Sharding.replicated(rank), mesh) if rank else None

    for number, (op, mesh) in enumerate(list(_operations(module, meshes, outermost))):
        # Shardy copies a constant for each use, and the copies can differ. Then none counts.
        is_unanimous = len(propagated[number]) == 1
        if op.name in hints.CONSTRAINTS:
            _turn_into_hint(op, mesh)
        elif mesh.free and is_unanimous:
            ((results, arguments),) = propagated[number]
            ranks = (len(decode.array_type(result)[0]) for result in op.results)
            hints.write(op, hints.RESULTS, results or [replicated(rank, mesh) for rank in ranks])
            hints.write(op, hints.ARGUMENTS, arguments)


def _turn_into_hint(constraint: ir.Operation, mesh: Mesh) -> None:
    """Removes a constraint if the hint of its operand can stand for it."""
    wanted = constraint.attributes["sharding"]
    if shardy.is_unreduced(wanted):
        hints.assign(constraint.operands[0], wanted)  # Any other hint would end up reducing it.
    elif not mesh.free or _absorb(constraint):
        _remove(constraint)


def constrain(module: ir.Module) -> None:
    """Turns the hints into constraints, except where an operation has a sharding of its own."""
    for op in walk.collected(module.operation):
        if hints.RESULTS in op.attributes and shardy.SHARDING not in op.attributes:
            _constrain_results(op)
        hints.erase(op)


def _constrain_results(op: ir.Operation) -> None:
    for result in op.results:
        hint = hints.of(result)
        if hint is not None and shardy.suits(hint, result):
            with ir.InsertionPoint.after(op), op.location:
                constraint = sdy.ShardingConstraintOp(result, hint)
            result.replace_all_uses_except(constraint.result, constraint.operation)


def remove_constraints(module: ir.Module) -> None:
    """Removes all constraints, which mean nothing on one device."""
    for op in jax_internals.operations_named(module, "sdy.sharding_constraint", "sdy.reshard"):
        _remove(op)


def _propagated(copy: ir.Module, meshes: shardy.Meshes, mesh: Mesh) -> dict[int, set[_Shardings]]:
    """Runs Shardy on `copy`. Returns the shardings of each of the `_operations`, by number."""
    i64 = ir.IntegerType.get_signless(64)
    for number, (op, _) in enumerate(_operations(copy, meshes, mesh)):
        op.attributes[_NUMBER] = ir.IntegerAttr.get(i64, number)
    for op in walk.collected(copy.operation, stablehlo.BroadcastInDimOp):
        _as_in_hlo(op)
    for function in walk.operations(copy.body):
        _order_as_in_hlo(function)
    normalize.run_passes(copy, _PIPELINE)
    found: dict[int, set[_Shardings]] = collections.defaultdict(set)
    for op in walk.collected(copy.operation):
        if _NUMBER in op.attributes:
            found[op.attributes[_NUMBER].value].add((shardy.results(op), shardy.arguments(op)))
    return found


def _as_in_hlo(broadcast: ir.Operation) -> None:
    """Spells a broadcast as HLO does, where dimensions of one come and go by reshapes.

    XLA propagates over HLO. Shardy follows a reshape before a broadcast, so the spelling decides
    which of two shardings wins.
    """
    (x,), y = broadcast.operands, broadcast.result
    name, attributes = decode.meaning_of(broadcast)
    with ir.InsertionPoint(broadcast), broadcast.location:
        if name == "reshape":
            reshape = stablehlo.ReshapeOp(y.type, x)
            if _NUMBER in broadcast.attributes:
                reshape.attributes[_NUMBER] = broadcast.attributes[_NUMBER]
            y.replace_all_uses_with(reshape.result)
            broadcast.erase()
        elif name and 1 in x.type.shape:
            sizes = zip(attributes["dimensions"], x.type.shape, strict=True)
            kept = {d: size for d, size in sizes if size != 1}
            broadcast.operands[0] = build.reshaped(x, list(kept.values()))
            broadcast.attributes["broadcast_dimensions"] = ir.DenseI64ArrayAttr.get(list(kept))


def _order_as_in_hlo(parent: ir.Operation) -> None:
    """Puts operations in HLO's order, since of two shardings that conflict the earlier one wins."""
    for block in walk.blocks(parent):
        *operations, terminator = walk.operations(block)
        needed = _post_order(terminator, operations)
        for op in dict.fromkeys((*needed, *operations)):
            op.move_before(terminator)
        for op in operations:
            if len(op.regions):
                _order_as_in_hlo(op)


def _post_order(root: ir.Operation, operations: list[ir.Operation]) -> list[ir.Operation]:
    """Those of the `operations` that `root` needs, depth first, each after its inputs."""
    unvisited, order = set(operations), []
    path = [(root, iter(walk.inputs(root)))]
    while path:
        op, inputs = path[-1]
        source = next((x for x in map(walk.owner, inputs) if x in unvisited), None)
        if source is None:
            path.pop()
            order.append(op)
        else:
            unvisited.remove(source)
            path.append((source, iter(walk.inputs(source))))
    return order[:-1]


def _operations(
    module: ir.Module, meshes: shardy.Meshes, outermost: Mesh
) -> Iterator[tuple[ir.Operation, Mesh]]:
    """The operations of the functions that may be rewritten, each with its block's mesh."""

    def within(op: ir.Operation, mesh: Mesh) -> Iterator[tuple[ir.Operation, Mesh]]:
        yield op, mesh
        if not len(op.regions):
            return
        for block in walk.blocks(op):
            inside = meshes.inside(op, mesh)
            for child in walk.operations(block):
                yield from within(child, inside)

    for function in walk.operations(module.body):
        if not walk.is_private(function):
            yield from within(function, outermost)


def _absorb(constraint: ir.Operation) -> bool:
    """Whether the hint of its operand can stand for a constraint. It gets one if it has none."""
    value, wanted = constraint.operands[0], constraint.attributes["sharding"]
    op, given = walk.owner(value), hints.of(value)
    if shardy.is_unreduced(given):
        return False
    if shardy.says_nothing(wanted):
        return True
    is_returned = any(use.owner.operation.name == "func.return" for use in constraint.result.uses)
    if op is None or is_returned or shardy.SHARDING in op.attributes:
        return False
    if given is not None:
        return shardy.satisfies(given, wanted)
    if len(list(value.uses)) > 1:
        return False
    hints.assign(value, wanted)
    return True


def _remove(constraint: ir.Operation) -> None:
    constraint.result.replace_all_uses_with(constraint.operands[0])
    constraint.erase()
