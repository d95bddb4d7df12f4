"""The two loops of a differentiated scan. One stacks residuals, and the other reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, walk
from xla_ws.hlo.regions import captures, edit, reshapes
from xla_ws.hlo.regions.pairs import Links, Pair, Prepare, precedes
from xla_ws.hlo.sharding import hints, shardy


@dataclass(frozen=True)
class _Counter:
    """A loop body's argument that goes from 0 up to `length`."""

    value: ir.Value
    length: int

    @classmethod
    def of(cls, loop: ir.Operation) -> "_Counter | None":
        condition, body = walk.blocks(loop)
        test = walk.owner(edit.terminator(condition).operands[0])
        if not test or decode.meaning_of(test) != ("compare", {"relation": "<"}):
            return None
        tested, limit = map(reshapes.origin, test.operands)
        length = decode.splat(limit)
        if tested not in (arguments := list(condition.arguments)) or type(length) is not int:
            return None
        i = arguments.index(tested)
        counter, following = cls(body.arguments[i], length), edit.terminator(body).operands[i]
        starts_at_zero = decode.splat(reshapes.origin(loop.operands[i])) == 0
        return (
            counter
            if length > 0 and starts_at_zero and counter._line(following) == (1, 1)
            else None
        )

    def direction(self, stack: ir.Value, part: ir.Value, starts: Sequence[ir.Value]) -> int | None:
        """1 or -1, if `part` is each of the stack's entries in turn, first to last or backwards."""
        shape, _ = decode.array_type(stack)
        if shape[:1] != (self.length,) or decode.array_type(part)[0] != (1, *shape[1:]):
            return None
        return {(1, 0): 1, (-1, self.length - 1): -1}.get(self._line(starts[0]) or (0, 0))

    def reads(self, loop: ir.Operation) -> Iterator[tuple[ir.Value, ir.Value, int]]:
        """Each stack of which a step takes one entry, with that entry and the direction."""
        for op in walk.operations(edit.body(loop)):
            if op.name == "stablehlo.dynamic_slice":
                stack, *starts = op.operands
                if direction := self.direction(stack, op.result, starts):
                    yield reshapes.origin(stack), op.result, direction

    def _line(self, index: ir.Value) -> tuple[int, int] | None:
        """The slope and the intercept of an integer, as a function of the counter."""
        index = reshapes.origin(index)
        if index == self.value:
            return 1, 0
        if (constant := decode.splat(index)) is not None:
            return 0, constant
        op = walk.owner(index)
        sign = op and {"add": 1, "subtract": -1}.get(decode.name_of(op))
        if not op or not sign or not (a := self._line(op.operands[0])):
            return None
        b = self._line(op.operands[1])
        return b and (a[0] + sign * b[0], a[1] + sign * b[1])


def held(loop: ir.Operation) -> dict[ir.Value, ir.Value]:
    return {loop.results[i]: entry for i, (_, entry, *_) in _stacks(loop)}


def join(forward: ir.Operation, backward: ir.Operation, prepare: Prepare) -> Pair | None:
    ours, theirs = _Counter.of(forward), _Counter.of(backward)
    if not ours or not theirs or ours.value.type != theirs.value.type:
        return None
    stacks = {
        forward.results[i]: (entry, direction)
        for i, (stack, entry, *starts) in _stacks(forward)
        if (direction := ours.direction(stack, entry, starts))
    }
    inputs = {stack: (entry, direction) for stack, entry, direction in ours.reads(forward)}
    read_in_step: dict[int, dict[ir.Value, ir.Value]] = {1: {}, -1: {}}
    for stack, part, read in theirs.reads(backward):
        entry, written = stacks.get(stack) or inputs.get(stack) or (None, 0)
        if written and not shardy.may_communicate(part.owner.operation):
            read_in_step[written * read][part] = entry
    mirrored = len(read_in_step[-1]) >= len(read_in_step[1])
    links = Links(edit.body(forward), edit.body(backward), read_in_step[-1 if mirrored else 1])
    if not (chosen := prepare(links)):
        return None
    if chosen.is_cut_short:
        _link_operands(chosen, ours, theirs, mirrored)
    return _Loops(chosen, ours, theirs, mirrored)


def _link_operands(links: Links, ours: _Counter, theirs: _Counter, mirrored: bool) -> None:
    """Has the forward loop also read the entries that only the backward loop's dots do."""
    forward, backward = links.forward.owner.operation, links.backward.owner.operation
    for stack, part, read in list(theirs.reads(backward)):
        is_wanted = part not in links.values and captures.is_multiplied(part)
        is_local = not shardy.may_communicate(part.owner.operation)
        if is_wanted and is_local and precedes(stack, forward, links.backward):
            from_the_end = (read < 0) != mirrored
            with part.location, edit.at_start(links.forward):
                step = _mirror(ours.value, ours.length) if from_the_end else ours.value
                links.values[part] = _entry(stack, step)
            hints.assign(links.values[part], hints.of(part))


class _Loops(Pair):
    def __init__(self, links: Links, ours: _Counter, theirs: _Counter, mirrored: bool) -> None:
        """If `mirrored`, the backward loop's first step goes with the forward loop's last."""
        self._length, self._mirrored = ours.length, mirrored
        super().__init__(links, pinned=([ours.value], [theirs.value]))

    def _is_free(self, value: ir.Value) -> bool:
        return value == self._pins[0].operands[0]

    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        stacks = iter(self._stack([x for x in values if not self._is_free(x)]))

        def entry(value: ir.Value) -> ir.Value:
            return build.reshaped(_entry(next(stacks), step), value.type.shape)

        with ir.InsertionPoint(to):
            step = self._pins[1].operands[0]
            if self._mirrored:
                step = _mirror(step, self._length)
            return [step if self._is_free(x) else entry(x) for x in values]

    def _stack(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """New results of the forward loop, with an entry for each step."""
        loop, exit, step = self._forward, edit.terminator(self._ours), self._pins[0].operands[0]
        with ir.InsertionPoint(loop):
            empty = [build.full(0, x, [self._length, *x.type.shape]) for x in values]
        filled = []
        for value, start in zip(values, empty, strict=True):
            *_, stack = (x.add_argument(start.type, loop.location) for x in walk.blocks(loop))
            with ir.InsertionPoint(exit):
                entry = build.reshaped(value, [1, *value.type.shape])
                filled.append(stablehlo.dynamic_update_slice(stack, entry, _starts(step, stack)))
        edit.returning(self._ours, [*exit.operands, *filled])
        kept, added = list(loop.results), [x.type for x in empty]
        return list(edit.rebuilt(loop, [*loop.operands, *empty], kept, added).results)[len(kept) :]

    def _drop_unused(self) -> None:
        loop = self._forward
        edit.prune(x for result in loop.results for x in reshapes.repackings(result))
        unread = [i for i, _ in _stacks(loop) if not walk.is_used(loop.results[i])]
        captures.drop_carries(loop, unread)


def _stacks(loop: ir.Operation) -> Iterator[tuple[int, list[ir.Value]]]:
    """The carries that a loop only writes parts of, and the operands of each write."""
    condition, body = walk.blocks(loop)
    for i, following in enumerate(edit.terminator(body).operands):
        write, stack = walk.owner(reshapes.origin(following)), body.arguments[i]
        if write and write.name == "stablehlo.dynamic_update_slice" and edit.is_array(stack):
            is_read = walk.is_used(condition.arguments[i]) or any(
                len(flow.users(x)) > 1
                for x in (*reshapes.lineage(following), *reshapes.lineage(write.operands[0]))
            )
            if reshapes.origin(write.operands[0]) == stack and not is_read:
                yield i, list(write.operands)


def _mirror(step: ir.Value, length: int) -> ir.Value:
    return stablehlo.subtract(build.full(length - 1, step), step)


def _entry(stack: ir.Value, step: ir.Value) -> ir.Value:
    return stablehlo.dynamic_slice(stack, _starts(step, stack), [1, *stack.type.shape[1:]])


def _starts(step: ir.Value, stack: ir.Value) -> list[ir.Value]:
    return [step, *[build.full(0, step)] * (stack.type.rank - 1)]
