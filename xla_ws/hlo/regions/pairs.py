"""A forward region and its backward region, as one block for as long as fusion takes.

Joined, they read like unrolled code. When they are split again, whatever the backward part then
needs of the forward part is handed over: a kernel's row statistics in place of the scores.

    forward region                          backward region
      the forward operations                  results = husk(arguments, a result of the forward)
      arguments = boundary(their results)
      the backward operations
      end(their results)
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.regions import edit, remat, reshapes, tiles
from xla_ws.hlo.regions.remat import Values
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure


@dataclass(frozen=True)
class Links:
    """Two regions, and for each residual in the backward one the forward value that it is."""

    forward: ir.Block
    backward: ir.Block
    values: dict[ir.Value, ir.Value]
    is_cut_short: bool = False
    """An attention stops before its second dot, as in a checkpoint's second run. Its forward kernel
    wants that dot's other operand all the same."""


type Prepare = Callable[[Links], Links | None]
"""Readies two regions, and gives the links to join them by. With None it has changed nothing."""


def if_worth_joining(links: Links) -> Links | None:
    """Not if `jax.checkpoint` repeats a dot with no barrier: the two would be merged."""
    if not any(map(_follows_a_dot, residuals := links.values.values())) or _repeats_a_dot(links):
        return None
    return replace(links, is_cut_short=not all(map(tiles.second_dots, tiles.of(residuals))))


class Pair(ABC):
    """Joins the regions at once. `pinned` are values of each, which a subclass needs again."""

    def __init__(self, links: Links, pinned: Sequence[Sequence[ir.Value]] = ((), ())) -> None:
        # An operation is built again whenever its results change, which spoils all handles to its
        # blocks and their arguments. Those to the operations inside it last.
        self._pins = []
        for block, values in zip((links.forward, links.backward), pinned, strict=True):
            with edit.at_start(block):
                self._pins.append(_marker("pin", values, [], has_effect=False))
        for read, value in links.values.items():
            read.replace_all_uses_with(value)
        edit.prune(links.values)
        self._drop_unused()
        self._join()

    @property
    def _forward(self) -> ir.Operation:
        return self._pins[0].parent

    @property
    def _backward(self) -> ir.Operation:
        return self._pins[1].parent

    @property
    def _ours(self) -> ir.Block:
        return self._pins[0].block

    @property
    def _theirs(self) -> ir.Block:
        return self._pins[1].block

    @abstractmethod
    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        """Those values of the forward region, just before an operation of the backward region."""

    @abstractmethod
    def _drop_unused(self) -> None:
        """Stops handing over what nothing reads."""

    @abstractmethod
    def _is_free(self, value: ir.Value) -> bool:
        """Whether handing over a value of the forward region takes no memory."""

    def _join(self) -> None:
        *moved, last = (op for op in walk.operations(self._theirs) if op != self._pins[1])
        has_effect = walk.has_effect(self._backward)
        with self._backward.location:
            with edit.at_start(self._ours):
                nothing = build.scalar(0, ir.IntegerType.get_signless(32))
            anchor = self._hand_over([nothing], last)
            inputs = dict.fromkeys(x for op in (*moved, last) for x in walk.inputs(op))
            own = {*_defined(self._ours), *(x for op in moved for x in op.results)}
            arguments = [x for x in inputs if x not in own and not self._precedes(x)]
            with ir.InsertionPoint(last):
                self._husk = _marker("husk", [*arguments, *anchor], last.operands, has_effect)
            with ir.InsertionPoint(exit := edit.terminator(self._ours)):
                self._boundary = _marker("boundary", exit.operands, arguments, has_effect=True)
                self._end = _marker("end", last.operands, [], has_effect=False)
        edit.returning(self._theirs, self._husk.results)
        for op in moved:
            op.move_before(self._end)
        edit.substitute(self._ours, dict(zip(arguments, self._boundary.results, strict=True)))
        reshapes.cancel(self._ours)
        _merge_constants(self._ours)

    def split(self) -> None:
        operations = walk.operations(self._ours)
        *arguments, anchor = self._husk.operands
        for op in operations[operations.index(self._boundary) + 1 : -1]:
            op.move_before(self._husk)
        for stand_in, value in zip(self._boundary.results, arguments, strict=True):
            stand_in.replace_all_uses_with(value)
        for stand_in, value in zip(self._husk.results, self._end.operands, strict=True):
            stand_in.replace_all_uses_with(value)
        for marker in (self._husk, self._end, self._boundary):
            marker.erase()
        edit.prune([anchor])

        used = {x for op in walk.operations(self._theirs) for x in walk.inputs(op)}
        crossing = [x for x in _defined(self._ours) if x in used]
        made = [x for x in crossing if isinstance(x, ir.OpResult)]
        sent, captured = self._least_for(crossing)
        with self._backward.location:
            first = self._theirs.operations[0].operation
            there = dict(zip(sent, self._hand_over(sent, first), strict=True))
            there |= {x: x for x in captured}
            with ir.InsertionPoint(first):
                copies = {x: remat.copy(x, there) for x in crossing}
        edit.substitute(self._theirs, copies)
        edit.prune(made)
        self._drop_unused()
        for pin in self._pins:
            pin.erase()

    def _least_for(self, wanted: Sequence[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
        """What to make them from: values of the forward region, and values that it captures."""
        own: set[ir.Value] = set(_defined(self._ours))
        chosen: Values = {}

        def is_there(x: ir.Value) -> bool:
            return x in chosen or x not in own or self._is_free(x)

        def may_copy(op: ir.Operation) -> bool:
            return op.name == "stablehlo.dynamic_slice" or remat.is_elementwise(op)

        for value in wanted:
            chosen |= remat.ingredients(value, may_copy, is_there)
        return [x for x in chosen if x in own], [x for x in chosen if x not in own]

    def _precedes(self, value: ir.Value) -> bool:
        """Whether the forward region could capture it too."""
        return precedes(value, self._forward, self._theirs)


def precedes(value: ir.Value, forward: ir.Operation, backward: ir.Block) -> bool:
    """Whether `forward` could read a value that `backward` or its operation does."""
    if (op := walk.owner(value)) is None:
        return value.owner != backward
    return op.block != backward and (op.block != forward.block or op.is_before_in_block(forward))


def is_joined(op: ir.Operation) -> bool:
    calls = (x for x in walk.operations(edit.body(op)) if x.name == "stablehlo.custom_call")
    return any(x.attributes["call_target_name"].value == "xla_ws.pin" for x in calls)


def _repeats_a_dot(links: Links) -> bool:
    numbers: dict[Hashable, int] = {}

    def number(x: Hashable) -> int:
        return numbers.setdefault(x, len(numbers))

    def dots(block: ir.Block) -> set[int]:
        """Gives equal values equal numbers, whatever their shapes."""
        operations = [op for op in walk.operations(block) if len(op.results) == 1]
        for op in operations:
            if (same := reshapes.operand_of(op.result)) is not None:
                numbers[op.result] = number(links.values.get(same, same))
            elif decode.name_of(op):
                operands = (number(links.values.get(x, x)) for x in op.operands)
                numbers[op.result] = number((repr(decode.meaning_of(op)), *operands))
        return {number(op.result) for op in operations if decode.name_of(op) == "dot"}

    return not dots(links.forward).isdisjoint(dots(links.backward))


def _merge_constants(block: ir.Block) -> None:
    """Each region had its own copy of a constant mask."""
    first: dict[ir.Attribute, ir.Value] = {}
    constants = [op for op in walk.operations(block) if op.name == "stablehlo.constant"]
    for op in (x for x in constants if edit.is_array(x.result) and decode.splat(x.result) is None):
        if (earlier := first.setdefault(op.attributes["value"], op.result)) != op.result:
            op.result.replace_all_uses_with(earlier)
            op.erase()


def _defined(block: ir.Block) -> list[ir.Value]:
    return [*block.arguments, *(x for op in walk.operations(block) for x in op.results)]


def _follows_a_dot(value: ir.Value) -> bool:
    """Element for element, or as a result of an inner region with one."""

    def operands(op: ir.Operation) -> list[ir.Operation]:
        passes = remat.is_elementwise(op) or op.name == "stablehlo.concatenate"
        return [x for x in map(walk.owner, op.operands) if x] if passes else []

    return any(map(edit.holds_a_dot, closure(filter(None, [walk.owner(value)]), operands)))


def _marker(
    name: str, operands: Sequence[ir.Value], like: Sequence[ir.Value], has_effect: bool
) -> ir.Operation:
    """An operation that fusion can neither see through nor erase."""
    effect = ir.BoolAttr.get(has_effect)
    types, target = [x.type for x in like], f"xla_ws.{name}"
    op = stablehlo.CustomCallOp(types, list(operands), target, has_side_effect=effect).operation
    hints.write(op, hints.RESULTS, [hints.of(x) for x in like])
    return op
