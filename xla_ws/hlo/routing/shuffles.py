"""Finds integer arrays whose elements are known, although the data decides their order.

Whatever `chosen` is, `argsort(chosen)` has each of 0 to n once. So `argsort(chosen) // 8` has each
token eight times, and none of its elements is negative. That is found by running the program's own
arithmetic on `arange(n)`.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from xla_ws.hlo import decode, walk
from xla_ws.hlo.routing.numbers import broadcast, counts
from xla_ws.pointwise import RELATIONS

_MOST_ELEMENTS = 2**24
_DEEPEST = 100


def _shifted_right(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    return a >> b if min(a.min(), b.min()) >= 0 else None


_POINTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: (a - np.fmod(a, b)) // b if b.all() else None,
    "remainder": lambda a, b: np.fmod(a, b) if b.all() else None,
    "shift_right_arithmetic": _shifted_right,
    "shift_right_logical": _shifted_right,
    "shift_left": lambda a, b: a << b if 0 <= b.min() <= b.max() < 8 * a.itemsize else None,
    "negate": operator.neg,
    "abs": np.abs,
    "xor": operator.xor,
    "sign": np.sign,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": np.where,
    "convert": lambda x: x,
}
"""Each gives None where NumPy's result would not be XLA's."""


@dataclass(frozen=True, eq=False)
class Shuffled:
    """An array that has these `elements`, in an order that `shuffle` names.

    Arrays with the same `shuffle` have the same order. With None, it is that of the `elements`.
    """

    elements: np.ndarray
    """They are flat."""
    shuffle: Hashable = None
    order: ir.Value | None = None
    """If the program has it, the permutation by which the array is `elements[order]`."""
    inverts: "Shuffled | None" = None
    """The permutation of which `shuffle` is the inverse, if one is known."""

    def equals(self, other: "Shuffled") -> bool:
        return self.shuffle == other.shuffle and np.array_equal(self.elements, other.elements)

    def undoes(self, other: "Shuffled") -> bool:
        """Whether the two are permutations, and each is the inverse of the other."""
        pairs = (self, other), (other, self)
        return any(x.inverts and x.inverts.equals(y) and counts(x.elements) for x, y in pairs)

    @property
    def is_uniform(self) -> bool:
        return bool((self.elements == self.elements[0]).all())

    def repeats(self, count: int) -> int | None:
        """How often it has each of 0 to `count`, if it has all equally often and nothing else."""
        times = len(self.elements) // count
        return (
            times
            if np.array_equal(np.sort(self.elements), np.arange(count).repeat(times))
            else None
        )


class Shuffles:
    def __init__(self) -> None:
        self._known: dict[ir.Value, Shuffled | None] = {}

    def of(self, value: ir.Value, depth: int = _DEEPEST) -> Shuffled | None:
        if value not in self._known:
            shape, dtype = decode.array_type(value)
            op = walk.owner(value)
            is_in_reach = depth > 0 and dtype.kind in "iub" and np.prod(shape) <= _MOST_ELEMENTS
            self._known[value] = self._result(op, value, depth - 1) if op and is_in_reach else None
        return self._known[value]

    def counts(self, value: ir.Value, depth: int = _DEEPEST) -> bool:
        """Whether it is `arange(n)`."""
        known = self.of(value, depth)
        return known is not None and known.shuffle is None and counts(known.elements)

    def _result(self, op: ir.Operation, value: ir.Value, depth: int) -> Shuffled | None:
        number = list(op.results).index(value)
        if op.name == "stablehlo.optimization_barrier":
            return self.of(op.operands[number], depth)
        if op.name == "stablehlo.sort":
            return self._sorted(op, number, depth)
        if op.name == "stablehlo.scatter":
            return self._scattered(op, depth)
        operands = []
        for x in op.operands:
            if (known := self.of(x, depth)) is None:
                return None
            operands.append(known)
        return _computed(op, operands)

    def _sorted(self, op: ir.Operation, number: int, depth: int) -> Shuffled | None:
        given = self.of(op.operands[number], depth)
        if given is None:
            return None
        orders = (y for x, y in zip(op.operands, op.results, strict=True) if self.counts(x, depth))
        order = next(orders, None) if given.shuffle is None else None
        return Shuffled(given.elements, (op, given.shuffle), order)

    def _scattered(self, op: ir.Operation, depth: int) -> Shuffled | None:
        """`zeros.at[order].set(x)` is `x` in another order."""
        if decode.row_scatter(op) != "set" or op.result.type.rank != 1:
            return None
        indices, updates = (self.of(x, depth) for x in list(op.operands)[1:])
        if not indices or not updates or indices.repeats(decode.size(op.result)) != 1:
            return None
        return Shuffled(updates.elements, op, inverts=indices if updates.shuffle is None else None)


def _computed(op: ir.Operation, operands: Sequence[Shuffled]) -> Shuffled | None:
    if len(op.results) != 1:
        return None
    (shape, dtype), (name, attributes) = decode.array_type(op.result), decode.meaning_of(op)
    if name == "constant":
        return Shuffled(np.full(shape, np.array(attributes["value"]).astype(dtype)).ravel())
    if name == "iota":
        return Shuffled(np.indices(shape)[attributes["dimension"]].astype(dtype).ravel())
    if read := decode.opaque_attributes(op, dtype).get("elements"):
        return Shuffled(np.frombuffer(read(), dtype))
    if name == "reshape" or _is_all_of_one(op):
        return operands[0]
    if op.name == "stablehlo.reverse":
        return _reversed(op, operands[0])
    if name in ("transpose", "broadcast"):
        return _viewed(op, name, attributes, operands[0])
    if decode.takes_rows(op) and op.operands[0].type.rank == 1:
        return _gathered(op, *operands)
    function = RELATIONS[attributes["relation"]] if name == "compare" else _POINTWISE.get(name)
    varying = [x for x in operands if not x.is_uniform]
    if function is None or len({x.shuffle for x in varying}) > 1:
        return None
    with np.errstate(all="ignore"):
        elements = function(*(x.elements for x in operands))
    if elements is None:
        return None
    return replace(varying[0] if varying else Shuffled(elements), elements=elements.astype(dtype))


def _is_all_of_one(op: ir.Operation) -> bool:
    """`take` checks each index with an `all` over its one coordinate."""
    if op.name != "stablehlo.reduce" or decode.size(op.result) != decode.size(op.operands[0]):
        return False
    return decode.reducer_of(op) == "and" and decode.splat(op.operands[1]) is True


def _viewed(op: ir.Operation, name: str, attributes: Any, x: Shuffled) -> Shuffled | None:
    before, after = op.operands[0].type.shape, op.result.type.shape
    if x.is_uniform:
        return Shuffled(np.full(after, x.elements[0]).ravel())
    if x.shuffle is not None:
        view = name, repr(attributes), tuple(before), tuple(after), x.shuffle
        return Shuffled(x.elements.repeat(decode.size(op.result) // len(x.elements)), view)
    array = x.elements.reshape(before)
    if name == "transpose":
        return Shuffled(array.transpose(attributes["permutation"]).ravel())
    return Shuffled(broadcast(array, attributes["dimensions"], after).ravel())


def _reversed(op: ir.Operation, x: Shuffled) -> Shuffled:
    shape, dimensions = tuple(op.result.type.shape), tuple(op.attributes["dimensions"])
    if x.shuffle is None:
        return Shuffled(np.flip(x.elements.reshape(shape), dimensions).ravel())
    return Shuffled(x.elements, (op.name, shape, dimensions, x.shuffle))


def _gathered(op: ir.Operation, table: Shuffled, indices: Shuffled) -> Shuffled | None:
    count = len(table.elements)
    if table.shuffle is None:
        at = indices.elements.astype(np.int64).clip(0, count - 1)
        return replace(indices, elements=table.elements[at])
    times = indices.repeats(count)
    return Shuffled(table.elements.repeat(times), op) if times else None
