"""Keeps XLA from handing a kernel an array that is not aligned.

XLA passes a contiguous slice to a call in place, wherever it starts, and likewise for a result that
updates a slice. It decides after it has inlined calls, unrolled loops, partitioned the program and
simplified it, so the slice can be far from the call. A barrier gives an array a buffer of its own,
and costs nothing if it had one anyway.

    kernel(x[1:])    ->    kernel(optimization_barrier(x[1:]))
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.boundaries import Boundaries, is_boundary
from xla_ws.pointwise import OPS
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.closure import closure

_UNLIMITED = 2**62
_MAY_CANCEL = {
    *("convert", "bitcast_convert", "reduce_precision"),
    *("negate", "not", "abs", "clamp", "select"),
}
"""The pointwise operations that XLA may drop, given what comes before them."""
_IDENTITIES = 0, 1, -1, math.inf, -math.inf
"""With one of these as its other operand, XLA may drop any pointwise operation."""
_ANNOTATIONS = "Sharding", "LayoutConstraint", "annotate_device_placement"


def protect(
    module: ir.Module, calls: Sequence[ir.Operation], closed: Collection[str], devices: int
) -> None:
    """Puts a barrier on each operand and result of the `calls` that may be an unaligned slice.

    The results of the `closed` functions are new arrays. The program is partitioned over `devices`.
    """
    aliases = _Aliases(Boundaries(module, closed), devices)
    operands = [
        (call, n)
        for call in calls
        for n, operand in enumerate(call.operands)
        if aliases.may_be_read_unaligned(operand)
    ]
    results = [y for call in calls for y in call.results if aliases.may_be_written_unaligned(y)]
    for call, n in operands:
        with call.location, ir.InsertionPoint(call):
            call.operands[n] = stablehlo.OptimizationBarrierOp([call.operands[n]]).results[0]
    for result in results:
        with result.location, ir.InsertionPoint.after(result.owner):
            barrier = stablehlo.OptimizationBarrierOp([result])
        result.replace_all_uses_except(barrier.results[0], barrier.operation)


class _Aliases:
    """Which values XLA may end up keeping in the same memory. It errs on the side of too many."""

    def __init__(self, boundaries: Boundaries, devices: int) -> None:
        self._boundaries, self._devices = boundaries, devices

    def may_be_read_unaligned(self, operand: ir.Value) -> bool:
        def earlier(value: ir.Value) -> Iterator[ir.Value]:
            return (x for x in self._sources(value) if _can_hold(x, operand))

        producers = filter(None, map(walk.owner, closure([operand], earlier, _UNLIMITED)))
        return any(self._is_unaligned(_read_by(op), operand) for op in producers)

    def may_be_written_unaligned(self, result: ir.Value) -> bool:
        def later(value: ir.Value) -> Iterator[ir.Value]:
            return (y for y in self._targets(value) if _can_hold(y, result))

        forms = closure([result], later, _UNLIMITED)
        windows = (_written_by(op, form) for form in forms for op in flow.users(form))
        return any(self._is_unaligned(window, result) for window in windows)

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        op = walk.owner(value)
        return self._boundaries.sources(value) + (self._passed_on(op) if op else [])

    def _targets(self, value: ir.Value) -> list[ir.Value]:
        users = (op for op in flow.users(value) if value in self._passed_on(op))
        return self._boundaries.targets(value) + [y for op in users for y in op.results]

    def _passed_on(self, op: ir.Operation) -> list[ir.Value]:
        """The operands whose elements may be those of the result, once XLA has simplified it."""
        name, operands = op.name.partition(".")[2], list(op.operands)
        if is_boundary(op) or op.name in walk.ALL_DOTS:
            return []
        if name == "custom_call":
            return operands if op.attributes["call_target_name"].value in _ANNOTATIONS else []
        if name == "reduce":
            return operands if decode.size(op.results[0]) == decode.size(operands[0]) else []
        if name == "gather":
            return operands[:1]
        if name in OPS and name not in _MAY_CANCEL:
            if len(operands) != 2:
                return []
            a, b = operands
            return [x for x, other in ((a, b), (b, a)) if self._may_be_an_identity(other)]
        return operands

    def _may_be_an_identity(self, value: ir.Value) -> bool:
        def earlier(x: ir.Value) -> list[ir.Value]:
            op = walk.owner(x)
            if op and decode.name_of(op) in ("broadcast", "reshape", "convert"):
                return list(op.operands)
            return self._boundaries.sources(x)

        return any(decode.splat(x) in _IDENTITIES for x in closure([value], earlier))

    def _is_unaligned(self, window: "_Window | None", array: ir.Value) -> bool:
        bits = dtypes.bits(decode.array_type(array)[1])
        return window is not None and not window.is_aligned(bits, self._devices)


@dataclass(frozen=True)
class _Window:
    """The part of an array that an operation reads or writes."""

    whole: ir.Value
    sizes: Sequence[int]
    starts: Sequence[int | None]
    """A start that is None is not known until run time."""

    def is_aligned(self, bits: int, devices: int) -> bool:
        """Whether it is so under any layout and sharding, and if merged with a slice of its rows.

        Of a bf16 `[4, 100]`, the rows `[2:]` start at byte 400 and are aligned to 16. The rows
        `[1:]` start at byte 200 and are not.
        """
        shape, dtype = decode.array_type(self.whole)
        bits = min(bits, dtypes.bits(dtype))
        cut = [d for d, size in enumerate(shape) if self.sizes[d] != size]
        for d in cut:
            # This is the least stride that can remain, once XLA has cut the other dimensions.
            stride = math.prod(size for e, size in enumerate(shape) if e > d and e not in cut)
            stride //= math.gcd(stride, devices)
            start = self.starts[d]
            offsets = [1 if start is None else start]
            if math.prod(shape[:d]) > 1:
                offsets.append(shape[d])  # The window may lie in any of the outer rows.
            if any(offset * stride * bits % (8 * ALIGNMENT) for offset in offsets):
                return False
        return True


def _read_by(op: ir.Operation) -> _Window | None:
    """None unless `op` reads a part of its first operand."""
    if op.name == "stablehlo.slice":
        return _Window(op.operands[0], op.result.type.shape, list(op.attributes["start_indices"]))
    if op.name == "stablehlo.dynamic_slice":
        whole, *indices = op.operands
        return _Window(whole, op.result.type.shape, list(map(decode.splat, indices)))
    if op.name == "stablehlo.gather":
        sizes = list(op.attributes["slice_sizes"])
        return _Window(op.operands[0], sizes, [None] * len(sizes))
    return None


def _written_by(op: ir.Operation, update: ir.Value) -> _Window | None:
    """None unless `op` writes `update` into another array."""
    if op.name == "stablehlo.dynamic_update_slice" and op.operands[1] == update:
        whole, _, *indices = op.operands
        return _Window(whole, update.type.shape, list(map(decode.splat, indices)))
    if op.name == "stablehlo.scatter" and op.operands[len(op.operands) - 1] == update:
        numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        single = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
        window = (update.type.shape[d] for d in numbers.update_window_dims)
        sizes = [1 if d in single else next(window) for d in range(op.operands[0].type.rank)]
        return _Window(op.operands[0], sizes, [None] * len(sizes))
    return None


def _can_hold(value: ir.Value, array: ir.Value) -> bool:
    """Whether `value` is large enough. A tuple or an unhandled type may hold anything."""
    is_unknown = decode.array_type(value)[1] == decode.UNHANDLED
    return is_unknown or decode.nbytes(value) >= decode.nbytes(array)
