"""Joins a forward region and its backward region into one block, for as long as fusion takes.

Joined, they read like unrolled code. The backward operations move to the end of the forward region,
and each read of a residual is replaced by the value itself. Custom calls mark the seams:

    forward region                          backward region
      the forward operations                  results = placeholder(arguments, anchor)
      arguments = boundary(their results)
      the backward operations
      end(their results)

The `anchor` is a dummy result of the forward region, which keeps the two regions in order.

When they are split again, whatever the backward part then needs of the forward part is handed over:
a kernel's row statistics, say, in place of the scores.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, walk
from xla_ws.hlo.regions import edit, remat, reshapes, scores
from xla_ws.hlo.regions.remat import Values
from xla_ws.hlo.sharding import hints
from xla_ws.utils.closure import closure


@dataclass(frozen=True)
class Links:
    """Two regions, and what the backward one reads of the forward one."""

    forward: ir.Block
    backward: ir.Block
    values: dict[ir.Value, ir.Value]
    """Maps each read of a residual in the backward region to its value in the forward region."""
    is_cut_short: bool = False
    """Whether a softmax in the forward region lacks its second dot, as in a checkpoint's second
    run. Its forward kernel wants that dot's other operand all the same."""


type Prepare = Callable[[Links], Links | None]
"""Readies two regions and gives the links to join them by, or changes nothing and gives None."""


def if_worth_joining(links: Links) -> Links | None:
    """Accepts two regions if a residual follows from a dot.

    It declines if `jax.checkpoint` repeats a dot with no barrier, since in one block the two dots
    would be merged.
    """
    residuals = links.values.values()
    if not any(map(_follows_a_dot, residuals)) or _repeats_a_dot(links):
        return None
    return replace(links, is_cut_short=not all(map(scores.second_dots, scores.find(residuals))))


class Pair(ABC):
    """Two regions, which are joined from construction until `split`."""

    def __init__(
        self,
        links: Links,
        forward_pinned: Sequence[ir.Value] = (),
        backward_pinned: Sequence[ir.Value] = (),
    ) -> None:
        # An operation is built again whenever its results change, which spoils all handles to its
        # blocks and their arguments. Handles to the operations inside it last. So each region gets
        # a pin, from which its block, its operation and the pinned values can be found again.
        self._forward_pin = _pin(links.forward, forward_pinned)
        self._backward_pin = _pin(links.backward, backward_pinned)
        for read, value in links.values.items():
            read.replace_all_uses_with(value)
        edit.prune(links.values)
        self._drop_unused()
        self._join()

    @property
    def _forward(self) -> ir.Operation:
        return self._forward_pin.parent

    @property
    def _backward(self) -> ir.Operation:
        return self._backward_pin.parent

    @property
    def _forward_block(self) -> ir.Block:
        return self._forward_pin.block

    @property
    def _backward_block(self) -> ir.Block:
        return self._backward_pin.block

    @property
    def seams(self) -> list[tuple[Sequence[ir.Value], Sequence[ir.Value]]]:
        """What enters the backward part and what leaves it, each with its stand-ins."""
        return [
            (self._placeholder.operands, self._boundary.results),
            (self._end.operands, self._placeholder.results),
        ]

    @abstractmethod
    def _hand_over(self, values: Sequence[ir.Value], to: ir.Operation) -> list[ir.Value]:
        """Makes values of the forward region available just before `to`, in the backward one."""

    @abstractmethod
    def _drop_unused(self) -> None:
        """Stops handing over what nothing reads."""

    @abstractmethod
    def _is_free(self, value: ir.Value) -> bool:
        """Whether handing over a value of the forward region takes no memory."""

    def _join(self) -> None:
        *moved, last = (
            op for op in walk.operations(self._backward_block) if op != self._backward_pin
        )
        has_effect = walk.has_effect(self._backward)
        with self._backward.location:
            with edit.at_start(self._forward_block):
                dummy = build.scalar(0, ir.IntegerType.get_signless(32))
            (anchor,) = self._hand_over([dummy], last)
            arguments = self._inputs_from_backward([*moved, last])
            with ir.InsertionPoint(last):
                self._placeholder = _marker(
                    "placeholder", [*arguments, anchor], last.operands, has_effect
                )
            terminator = edit.terminator(self._forward_block)
            with ir.InsertionPoint(terminator):
                self._boundary = _marker(
                    "boundary", terminator.operands, arguments, has_effect=True
                )
                self._end = _marker("end", last.operands, [], has_effect=False)
        edit.returning(self._backward_block, self._placeholder.results)
        for op in moved:
            op.move_before(self._end)
        edit.substitute(
            self._forward_block, dict(zip(arguments, self._boundary.results, strict=True))
        )
        reshapes.cancel(self._forward_block)
        _merge_constants(self._forward_block)

    def _inputs_from_backward(self, operations: Sequence[ir.Operation]) -> list[ir.Value]:
        """The values that these operations read, and would not find in the forward region."""
        inputs = dict.fromkeys(x for op in operations for x in walk.inputs(op))
        found = {*_defined(self._forward_block), *(x for op in operations for x in op.results)}
        return [x for x in inputs if x not in found and not self._can_capture(x)]

    def split(self) -> None:
        """Makes two regions of them again, with whatever fusion has made of their operations."""
        self._move_back()
        self._hand_over_residuals()
        self._drop_unused()
        self._forward_pin.erase()
        self._backward_pin.erase()

    def _move_back(self) -> None:
        operations = walk.operations(self._forward_block)
        *arguments, anchor = self._placeholder.operands
        for op in operations[operations.index(self._boundary) + 1 : -1]:
            op.move_before(self._placeholder)
        for stand_in, value in zip(self._boundary.results, arguments, strict=True):
            stand_in.replace_all_uses_with(value)
        for stand_in, value in zip(self._placeholder.results, self._end.operands, strict=True):
            stand_in.replace_all_uses_with(value)
        for marker in (self._placeholder, self._end, self._boundary):
            marker.erase()
        edit.prune([anchor])

    def _hand_over_residuals(self) -> None:
        """Gives the backward region its own copy of each forward value that it still reads."""
        used = {x for op in walk.operations(self._backward_block) for x in walk.inputs(op)}
        residuals = [x for x in _defined(self._forward_block) if x in used]
        computed = [x for x in residuals if isinstance(x, ir.OpResult)]
        sent, captured = self._cheapest_inputs(residuals)
        with self._backward.location:
            first = self._backward_block.operations[0].operation
            available = dict(zip(sent, self._hand_over(sent, first), strict=True))
            available |= {x: x for x in captured}
            with ir.InsertionPoint(first):
                copies = {x: remat.copy(x, available) for x in residuals}
        edit.substitute(self._backward_block, copies)
        edit.prune(computed)

    def _cheapest_inputs(self, wanted: Sequence[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
        """What to rematerialize them from: the forward region's values, and its captures."""
        own: set[ir.Value] = set(_defined(self._forward_block))
        chosen: Values = {}

        def is_available(x: ir.Value) -> bool:
            return x in chosen or x not in own or self._is_free(x)

        def may_copy(op: ir.Operation) -> bool:
            return op.name == "stablehlo.dynamic_slice" or remat.is_elementwise(op)

        for value in wanted:
            chosen |= remat.cheapest_inputs(value, may_copy, is_available)
        return [x for x in chosen if x in own], [x for x in chosen if x not in own]

    def _can_capture(self, value: ir.Value) -> bool:
        """Whether the forward region could capture it too."""
        return precedes(value, self._forward, self._backward_block)


def precedes(value: ir.Value, forward: ir.Operation, backward: ir.Block) -> bool:
    """Whether `forward` could read a value that `backward` or its operation does."""
    op = walk.owner(value)
    if op is None:
        return value.owner != backward
    if op.block == backward:
        return False
    return op.block != forward.block or op.is_before_in_block(forward)


def is_joined(op: ir.Operation) -> bool:
    inner = (x for block in walk.blocks(op) for x in walk.operations(block))
    calls = (x for x in inner if x.name == "stablehlo.custom_call")
    return any(x.attributes["call_target_name"].value == "xla_ws.pin" for x in calls)


def _repeats_a_dot(links: Links) -> bool:
    """Whether both regions compute the same dot, as value numbering shows."""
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
        return {number(op.result) for op in operations if op.name in walk.ALL_DOTS}

    return not dots(links.forward).isdisjoint(dots(links.backward))


def _merge_constants(block: ir.Block) -> None:
    """Merges equal dense constants, since each region had its own copy of a constant mask."""
    first: dict[ir.Attribute, ir.Value] = {}
    for op in walk.operations(block):
        is_array = op.name == "stablehlo.constant" and edit.is_array(op.result)
        if is_array and decode.splat(op.result) is None:
            earlier = first.setdefault(op.attributes["value"], op.result)
            if earlier != op.result:
                op.result.replace_all_uses_with(earlier)
                op.erase()


def _defined(block: ir.Block) -> list[ir.Value]:
    return [*block.arguments, *(x for op in walk.operations(block) for x in op.results)]


def _follows_a_dot(value: ir.Value) -> bool:
    """Whether it follows, element for element, from a dot or from an inner region with one."""

    def earlier(op: ir.Operation) -> list[ir.Operation]:
        if remat.is_elementwise(op) or op.name == "stablehlo.concatenate":
            return [x for x in map(walk.owner, op.operands) if x]
        return []

    op = walk.owner(value)
    return op is not None and any(map(edit.holds_a_dot, closure([op], earlier)))


def _pin(block: ir.Block, values: Sequence[ir.Value]) -> ir.Operation:
    with edit.at_start(block):
        return _marker("pin", values, [], has_effect=False)


def _marker(
    name: str, operands: Sequence[ir.Value], result_models: Sequence[ir.Value], has_effect: bool
) -> ir.Operation:
    """An operation that fusion can neither see through nor erase."""
    effect = ir.BoolAttr.get(has_effect)
    types, target = [x.type for x in result_models], f"xla_ws.{name}"
    op = stablehlo.CustomCallOp(types, list(operands), target, has_side_effect=effect).operation
    hints.write(op, hints.RESULTS, [hints.of(x) for x in result_models])
    return op
