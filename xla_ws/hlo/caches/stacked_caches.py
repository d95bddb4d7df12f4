"""Updates a stack of caches in place, where the program takes it apart and stacks it again.

    a = update(cache[0], x)                     cache = update(cache, x, at 0)
    b = update(cache[1], f(a))         ->       cache = update(cache, f(cache[0]), at 1)
    cache = stack(a, b)

A scan that takes the caches in as `xs` and gives them out as `ys` becomes one that carries them.
A layer that is taken out, updated and written back is updated in the stack likewise.
Attention then reads its layer in the stack, and no layer is copied.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import jax_internals
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.caches import layer_indices
from xla_ws.hlo.graph import Start
from xla_ws.hlo.idioms import indexed
from xla_ws.hlo.regions import counters, edit, reshapes
from xla_ws.utils.closure import closure

type _Place = tuple[int | ir.Value, ...]
"""For each dimension of a stack, the one position that a part has there, or `_ALL`."""

_ALL = -1
_UPDATE, _SCATTER = "stablehlo.dynamic_update_slice", "stablehlo.scatter"


@dataclass(frozen=True)
class _Part:
    """A value that is a part of a `stack` after some `updates`, but for dimensions of size one."""

    stack: ir.Value
    place: _Place
    updates: tuple[tuple[ir.Operation, _Place], ...] = ()

    @property
    def dimensions(self) -> list[int]:
        """Those of the stack that it spans."""
        shape = self.stack.type.shape
        return [d for d, at in enumerate(self.place) if at == _ALL and shape[d] > 1]

    @property
    def outer(self) -> int:
        """How many dimensions there are, up to the last along which it has one position."""
        return max((d + 1 for d, at in enumerate(self.place) if at != _ALL), default=0)

    def at(self, positions: dict[int, int | ir.Value]) -> _Place:
        return tuple(positions.get(d, at) for d, at in enumerate(self.place))


def update_in_place(module: ir.Module) -> None:
    functions = (op for op in walk.functions(module) if not walk.is_private(op))
    for function in functions:
        if not (updates := jax_internals.operations_named(function, _UPDATE, _SCATTER)):
            continue
        for op in updates:
            _write_back(op)
        for loop in walk.collected(function, stablehlo.WhileOp):
            if edit.holds_a_dot(loop) and not frontend.pin(loop):
                _carry(loop)
        replaced = []
        for join in reversed(jax_internals.operations_named(function, "stablehlo.concatenate")):
            part = _traced(join.result) if walk.is_used(join.result) else None
            if part and part.stack.type == join.result.type and _is_private(part, join):
                join.result.replace_all_uses_with(_updated(part.stack, part))
                replaced.append(join.result)
        edit.prune(replaced)


def _write_back(op: ir.Operation) -> None:
    """Rewrites `stack.at[n].set(update(stack[n]))`."""
    stack, part = op.operands[0], _traced(_written(op))
    if not part or part.stack != reshapes.origin(stack) or part.outer != 1:
        return
    layers = _layers_written(op)
    if layers and layers == layer_indices.values_of(part.place[0]) and _is_private(part, op):
        op.result.replace_all_uses_with(_updated(stack, part))
        edit.prune([op.result])


def _layers_written(update: ir.Operation) -> range | None:
    """None unless it replaces a whole layer, which is known to be in range."""
    how = indexed.attributes(update).get("writes")
    if not how or any(x != 0 for x in how.starts[1:]):
        return None
    part = _written(update).type.shape
    sizes = [1 if d is None else part[d] for d in how.along]
    if sizes != [1, *update.result.type.shape[1:]]:
        return None
    start = how.starts[0]
    index = update.operands[start.operand] if isinstance(start, Start) else start
    layers = layer_indices.values_of(index)
    is_in_range = layers and layers.start >= 0 and layers.stop <= update.result.type.shape[0]
    return layers if is_in_range else None


def _carry(loop: ir.Operation) -> None:
    counter, body = counters.Counter.of(loop), edit.body(loop)
    if counter is None:
        return
    for write in list(counters.writes(loop)):
        written, part = counter.access(write.stack, write.entry, write.starts), _traced(write.entry)
        if not written or not part or part.stack.type != body.arguments[write.carry].type:
            continue
        position, *others = part.place
        if not isinstance(position, ir.Value) or any(x != _ALL for x in others):
            continue
        read = counter.access(part.stack, write.entry, [position])
        initial, last = _invariant(part.stack, loop), edit.terminator(body).operands[write.carry]
        is_same = read and read.is_reversed == written.is_reversed and initial is not None
        if is_same and last.type == write.stack.type and _is_private(part, last.owner.operation):
            loop.operands[write.carry] = initial
            last.replace_all_uses_with(_updated(body.arguments[write.carry], part))
            edit.prune([last])


def _invariant(value: ir.Value, loop: ir.Operation) -> ir.Value | None:
    """What a loop's argument is before the loop, if it is carried unchanged."""
    body = edit.body(loop)
    carried = zip(loop.operands, body.arguments, edit.terminator(body).operands, strict=True)
    return next((first for first, old, new in carried if old == new == value), None)


def _traced(value: ir.Value) -> _Part | None:
    """What an array is of another that it is taken from. With no update on the way, it is None."""
    part = _part(value)
    return part if part.updates and edit.is_array(value) else None


def _part(value: ir.Value, depth: int = 16) -> _Part:
    itself, op = _Part(value, (_ALL,) * value.type.rank), walk.owner(value)
    if op is None or depth == 0 or frontend.pin(op):
        return itself
    if op.name == "stablehlo.concatenate":
        return _joined(op, [_part(x, depth - 1) for x in op.operands]) or itself
    is_view = decode.name_of(op) == "reshape" and _spanned(value) == _spanned(op.operands[0])
    is_slice = op.name in ("stablehlo.slice", "stablehlo.dynamic_slice")
    if not (is_view or is_slice or op.name in (_UPDATE, _SCATTER)):
        return itself
    part = _part(op.operands[0], depth - 1)
    if op.name in (_UPDATE, _SCATTER):
        return replace(part, updates=((op, part.place),)) if _can_move(op, part) else itself
    if part.updates:
        return part if is_view else itself
    place = part.place if is_view else _sliced(op, part)
    return itself if place is None else replace(part, place=place)


def _can_move(update: ir.Operation, part: _Part) -> bool:
    """Whether an update of a part can be made in the stack. Its indices must count the layers."""
    if part.updates or not part.outer or "writes" not in indexed.attributes(update):
        return False
    is_contiguous = all(d >= part.outer for d in part.dimensions)
    return _index(update).type.element_type.width >= 32 and (
        update.name == _UPDATE or is_contiguous
    )


def _written(update: ir.Operation) -> ir.Value:
    return update.operands[2 if update.name == _SCATTER else 1]


def _index(update: ir.Operation) -> ir.Value:
    return update.operands[1 if update.name == _SCATTER else 2]


def _sliced(op: ir.Operation, part: _Part) -> _Place | None:
    """None unless it takes one position or all of them along each dimension."""
    before, after = op.operands[0].type.shape, op.result.type.shape
    name, attributes = decode.meaning_of(op)
    starts = attributes["starts"] if name == "slice" else list(op.operands)[1:]
    in_stack = dict(zip(_dimensions(op.operands[0]), part.dimensions, strict=True))
    cut = [d for d in in_stack if after[d] != before[d]]
    return (
        None if any(after[d] > 1 for d in cut) else part.at({in_stack[d]: starts[d] for d in cut})
    )


def _joined(join: ir.Operation, parts: Sequence[_Part]) -> _Part | None:
    """None unless they are all the entries of one stack along one dimension, in order."""
    first, along = parts[0], join.attributes["dimension"].value
    if any(x.stack != first.stack for x in parts):
        return None
    d = next((d for d, at in enumerate(first.place) if at != parts[-1].place[d]), None)
    if d is None or not len(parts) == first.stack.type.shape[d] == join.result.type.shape[along]:
        return None
    if any(x.place != first.at({d: n}) for n, x in enumerate(parts)):
        return None
    updates = tuple(update for x in parts for update in x.updates)
    whole = _Part(first.stack, first.at({d: _ALL}), updates)
    is_in_order = whole.dimensions.index(d) == _dimensions(join.result).index(along)
    return whole if is_in_order else None


def _dimensions(value: ir.Value) -> list[int]:
    return [d for d, size in enumerate(value.type.shape) if size > 1]


def _spanned(value: ir.Value) -> list[int]:
    return [size for size in value.type.shape if size > 1]


def _is_private(part: _Part, root: ir.Operation) -> bool:
    """Whether nothing else reads the caches from before their updates, or in another block."""
    updates = [op for op, _ in part.updates]
    has_effects = any(map(walk.has_effect, walk.operations(root.block)))
    if has_effects or any(op.block != root.block for op in updates):
        return False
    before = (x for op in updates for x in reshapes.lineage(op.operands[0]))
    return all(len(flow.users(x)) == 1 for x in before if x != part.stack)


def _updated(stack: ir.Value, part: _Part) -> ir.Value:
    """Makes the updates in `stack`, and has their readers read it. Returns its last version."""
    for together in _rounds(part.updates):
        for (earlier, _), (op, _) in itertools.pairwise(together):
            op.move_after(earlier)
            edit.hoist_inputs(op)
        last, _ = together[-1]
        with last.location, ir.InsertionPoint.after(last):
            for op, place in together:
                stack = _update(stack, op, replace(part, place=place))
            entries = [_entry(stack, op, place) for op, place in together]
        for (op, _), entry in zip(together, entries, strict=True):
            frontend.replace(op, entry)
            edit.prune([op.result])
    return stack


def _rounds(
    updates: Sequence[tuple[ir.Operation, _Place]],
) -> Iterator[list[tuple[ir.Operation, _Place]]]:
    """Runs of updates none of which needs another's result, such as a layer's keys and values.

    Their readers all get the stack as the last of them leaves it, or XLA would keep a copy of it.
    """
    order = {op: n for n, op in enumerate(walk.operations(updates[0][0].block))}
    pending = sorted(updates, key=lambda update: order[update[0]])

    def readers(op: ir.Operation) -> Iterator[ir.Operation]:
        for user in (user for y in op.results for user in flow.users(y)):
            while user.block != op.block:
                user = user.parent.operation
            yield user

    while pending:
        together: list[tuple[ir.Operation, _Place]] = []
        later: set[ir.Operation] = set()
        while pending and pending[0][0] not in later:
            together.append(pending.pop(0))
            later.update(closure([together[-1][0]], readers, len(order)))
        yield together


def _update(stack: ir.Value, op: ir.Operation, part: _Part) -> ir.Value:
    if op.name == _SCATTER:
        return layer_indices.scattered_into(stack, _starts(part.place[: part.outer], op), op)
    old, new, *starts = op.operands
    own = dict(zip(part.dimensions, _dimensions(old), strict=True))
    shape = [new.type.shape[own[d]] if d in own else 1 for d in range(len(part.place))]
    at = part.at({d: starts[n] for d, n in own.items()})
    return stablehlo.dynamic_update_slice(stack, build.reshaped(new, shape), _starts(at, op))


def _entry(stack: ir.Value, op: ir.Operation, place: _Place) -> ir.Value:
    sizes = [size if at == _ALL else 1 for size, at in zip(stack.type.shape, place, strict=True)]
    entry = stablehlo.dynamic_slice(stack, _starts(place, op), sizes)
    return build.reshaped(entry, op.result.type.shape)


def _starts(place: _Place, update: ir.Operation) -> list[ir.Value]:
    """They have the type of the update's own."""
    scalar = build.like(_index(update), ())

    def start(at: int | ir.Value) -> ir.Value:
        if not isinstance(at, ir.Value):
            return build.full(max(at, 0), _index(update), ())
        return at if at.type == scalar else stablehlo.convert(scalar, at)

    return list(map(start, place))
