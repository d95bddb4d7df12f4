"""A scan's counter, and the stacks of which it reads or writes each entry in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.regions import edit, reshapes


class _Line(NamedTuple):
    """An integer that is `slope * counter + intercept`."""

    slope: int
    intercept: int


class Access(NamedTuple):
    """A read or a write of each entry of a stack in turn."""

    stack: ir.Value
    entry: ir.Value
    is_reversed: bool


class Write(NamedTuple):
    """The `dynamic_update_slice` of a carry that a loop only writes parts of."""

    carry: int
    stack: ir.Value
    entry: ir.Value
    starts: list[ir.Value]


@dataclass(frozen=True)
class Counter:
    """A loop body's argument that goes from 0 up to `length`."""

    value: ir.Value
    length: int

    @classmethod
    def of(cls, loop: ir.Operation) -> "Counter | None":
        condition, body = walk.blocks(loop)
        test = walk.owner(edit.terminator(condition).operands[0])
        if not test or decode.meaning_of(test) != ("compare", {"relation": "<"}):
            return None
        tested, limit = map(reshapes.origin, test.operands)
        arguments, length = list(condition.arguments), decode.splat(limit)
        if tested not in arguments or type(length) is not int or length <= 0:
            return None
        i = arguments.index(tested)
        counter = cls(body.arguments[i], length)
        starts_at_zero = decode.splat(reshapes.origin(loop.operands[i])) == 0
        counts_by_one = counter._line(edit.terminator(body).operands[i]) == _Line(1, 1)
        return counter if starts_at_zero and counts_by_one else None

    def access(self, stack: ir.Value, entry: ir.Value, starts: Sequence[ir.Value]) -> Access | None:
        """None unless `entry` is each of the stack's entries in turn, forwards or backwards."""
        shape, _ = decode.array_type(stack)
        if shape[:1] != (self.length,) or decode.array_type(entry)[0] != (1, *shape[1:]):
            return None
        line = self._line(starts[0])
        if line not in (_Line(1, 0), _Line(-1, self.length - 1)):
            return None
        return Access(reshapes.origin(stack), entry, is_reversed=line != _Line(1, 0))

    def reads(self, loop: ir.Operation) -> Iterator[Access]:
        for op in walk.operations(edit.body(loop)):
            if op.name == "stablehlo.dynamic_slice":
                stack, *starts = op.operands
                if access := self.access(stack, op.result, starts):
                    yield access

    def _line(self, index: ir.Value) -> _Line | None:
        index = reshapes.origin(index)
        if index == self.value:
            return _Line(1, 0)
        if (constant := decode.splat(index)) is not None:
            return _Line(0, constant)
        name = decode.made_by(index)
        if name not in ("add", "subtract"):
            return None
        a = self._line(index.owner.operands[0])
        b = None if a is None else self._line(index.owner.operands[1])
        if a is None or b is None:
            return None
        sign = 1 if name == "add" else -1
        return _Line(a.slope + sign * b.slope, a.intercept + sign * b.intercept)


def writes(loop: ir.Operation) -> Iterator[Write]:
    condition, body = walk.blocks(loop)
    for i, following in enumerate(edit.terminator(body).operands):
        carry, update = body.arguments[i], walk.owner(reshapes.origin(following))
        if not update or update.name != "stablehlo.dynamic_update_slice":
            continue
        stack, entry, *starts = update.operands
        if not edit.is_array(carry) or reshapes.origin(stack) != carry:
            continue
        forms = *reshapes.lineage(following), *reshapes.lineage(stack)
        is_read = walk.is_used(condition.arguments[i]) or any(len(flow.users(x)) > 1 for x in forms)
        if not is_read:
            yield Write(i, stack, entry, starts)
