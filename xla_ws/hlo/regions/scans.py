"""Pairs the two loops of a differentiated scan. One stacks residuals, and the other reads them.

    for i in range(n):                      for i in range(n):
        stack[i] = s = f(x)                     s = f(x)
    for j in range(n):              ->          g(s)
        g(stack[n - 1 - j])

Two loops are a pair only if their counters show that each entry of a stack is written once and read
once. A value is handed over as a new stack, with an entry for each iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, walk
from xla_ws.hlo.regions import captures, edit, reshapes
from xla_ws.hlo.regions.counters import Access, Counter, writes
from xla_ws.hlo.regions.pairs import Links, Pair, Prepare, precedes
from xla_ws.hlo.sharding import hints, shardy


@dataclass(frozen=True)
class _Iterations:
    """Which iteration of the backward loop goes with which of the forward loop."""

    forward: Counter
    backward: Counter
    is_mirrored: bool
    """Whether the backward loop's first goes with the forward loop's last."""


def inner_values(loop: ir.Operation) -> dict[ir.Value, ir.Value]:
    return {loop.results[write.carry]: write.entry for write in writes(loop)}


def join(forward: ir.Operation, backward: ir.Operation, prepare: Prepare) -> Pair | None:
    first, second = Counter.of(forward), Counter.of(backward)
    if not first or not second or first.value.type != second.value.type:
        return None
    known = _known_stacks(forward, first)
    in_step: dict[ir.Value, ir.Value] = {}
    mirrored: dict[ir.Value, ir.Value] = {}
    for read in second.reads(backward):
        source = known.get(read.stack)
        if source and not shardy.may_communicate(read.entry.owner.operation):
            reads = in_step if read.is_reversed == source.is_reversed else mirrored
            reads[read.entry] = source.entry

    # Only one order can be joined. The reads in the other stay as they are.
    iterations = _Iterations(first, second, is_mirrored=len(mirrored) >= len(in_step))
    residuals = mirrored if iterations.is_mirrored else in_step
    links = prepare(Links(edit.body(forward), edit.body(backward), residuals))
    if links is None:
        return None
    if links.is_cut_short:
        _link_operands(links, iterations)
    return _Loops(links, iterations)


def _known_stacks(loop: ir.Operation, counter: Counter) -> dict[ir.Value, Access]:
    """The arrays of which each iteration has one entry, since it reads or writes it."""
    known = {read.stack: read for read in counter.reads(loop)}
    for write in writes(loop):
        if access := counter.access(write.stack, write.entry, write.starts):
            known[loop.results[write.carry]] = access
    return known


def _link_operands(links: Links, iterations: _Iterations) -> None:
    """Has the forward loop also read the entries that only the backward loop's dots do."""
    forward, backward = links.forward.owner.operation, links.backward.owner.operation
    counter = iterations.forward
    for stack, entry, is_reversed in list(iterations.backward.reads(backward)):
        is_wanted = entry not in links.values and captures.is_multiplied(entry)
        is_local = not shardy.may_communicate(entry.owner.operation)
        if is_wanted and is_local and precedes(stack, forward, links.backward):
            with entry.location, edit.at_start(links.forward):
                position = counter.value
                if is_reversed != iterations.is_mirrored:
                    position = _mirror(position, counter.length)
                links.values[entry] = _entry(stack, position)
            hints.assign(links.values[entry], hints.of(entry))


class _Loops(Pair):
    def __init__(self, links: Links, iterations: _Iterations) -> None:
        self._length, self._is_mirrored = iterations.forward.length, iterations.is_mirrored
        super().__init__(links, [iterations.forward.value], [iterations.backward.value])

    def _is_free(self, value: ir.Value) -> bool:
        """Only the counter is free, since the backward loop can work it out from its own."""
        return value == self._forward_pin.operands[0]

    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        stacks = iter(self._stack([x for x in values if not self._is_free(x)]))
        received = []
        with ir.InsertionPoint(to):
            position = self._backward_pin.operands[0]
            if self._is_mirrored:
                position = _mirror(position, self._length)
            for value in values:
                if self._is_free(value):
                    received.append(position)
                else:
                    received.append(
                        build.reshaped(_entry(next(stacks), position), value.type.shape)
                    )
        return received

    def _stack(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Gives the forward loop a new result for each value, with an entry for each iteration."""
        loop, counter = self._forward, self._forward_pin.operands[0]
        terminator = edit.terminator(self._forward_block)
        with ir.InsertionPoint(loop):
            empty = [build.full(0, x, [self._length, *x.type.shape]) for x in values]
        filled = []
        for value, initial in zip(values, empty, strict=True):
            condition, body = walk.blocks(loop)
            condition.add_argument(initial.type, loop.location)
            stack = body.add_argument(initial.type, loop.location)
            with ir.InsertionPoint(terminator):
                entry = build.reshaped(value, [1, *value.type.shape])
                filled.append(stablehlo.dynamic_update_slice(stack, entry, _starts(counter, stack)))
        edit.returning(self._forward_block, [*terminator.operands, *filled])
        kept = list(loop.results)
        loop = edit.rebuilt(loop, [*loop.operands, *empty], kept, [x.type for x in empty])
        return list(loop.results)[len(kept) :]

    def _drop_unused(self) -> None:
        loop = self._forward
        edit.prune(x for result in loop.results for x in reshapes.repackings(result))
        unread = [x.carry for x in writes(loop) if not walk.is_used(loop.results[x.carry])]
        captures.drop_carries(loop, unread)


def _mirror(position: ir.Value, length: int) -> ir.Value:
    return stablehlo.subtract(build.full(length - 1, position), position)


def _entry(stack: ir.Value, position: ir.Value) -> ir.Value:
    return stablehlo.dynamic_slice(stack, _starts(position, stack), [1, *stack.type.shape[1:]])


def _starts(position: ir.Value, stack: ir.Value) -> list[ir.Value]:
    zero = build.full(0, position)
    return [position, *[zero] * (stack.type.rank - 1)]
