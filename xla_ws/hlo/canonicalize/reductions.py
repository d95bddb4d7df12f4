"""Rewrites the reductions around softmaxes, so that each reads one softmax's tile by its rows.

The gradient of a bias that layers share is summed in each layer, and a greatest score in each row:

    sum(dS1 + dS2, batch)        ->    sum(dS1, batch) + sum(dS2, batch)
    max(s, (queries, keys))      ->    max(max(s, keys), queries)
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, frontend
from xla_ws.hlo.canonicalize import tiles


def split_sums_of_layers(softmaxes: Sequence[tiles.Softmax]) -> bool:
    """Says whether it has split any. It leaves the old operations unused."""
    layers = _Layers(softmaxes)
    sums = [op for op in layers.reductions if layers.is_a_sum(op.operands[0])]
    for op in sums:
        with ir.InsertionPoint(op), op.location:
            total, *others = (_reduced_like(op, x) for x in layers.terms(op.operands[0]))
            for other in others:
                total = stablehlo.add(total, other)
        frontend.replace(op, total)
    return bool(sums)


def reduce_keys_first(softmax: tiles.Softmax) -> None:
    for value in softmax.forward:
        if keys := _keys_of(value, softmax):
            for op in dict.fromkeys(flow.users(value)):
                _by_rows(_as_maximum(op) if _is_a_minimum(op) else op, keys)


class _Layers:
    """Knows the softmaxes from which each value follows, element for element."""

    def __init__(self, softmaxes: Sequence[tiles.Softmax]) -> None:
        self._softmaxes: dict[ir.Value, set[ir.Value]] = collections.defaultdict(set)
        for softmax in softmaxes:
            for value in tiles.after(softmax.exponential):
                self._softmaxes[value].add(softmax.exponential)

    @property
    def reductions(self) -> list[ir.Operation]:
        """The sums of what follows from several."""
        mixed = (x for x, softmaxes in self._softmaxes.items() if len(softmaxes) > 1)
        users = dict.fromkeys(op for x in mixed for op in flow.users(x))
        return [op for op in users if decode.meaning_of(op)[1].get("reducer") == "add"]

    def is_a_sum(self, value: ir.Value) -> bool:
        """Whether it is linear in a sum whose terms follow from different softmaxes."""
        return self._joins(value) or self._linear_operand(value) is not None

    def terms(self, value: ir.Value) -> Iterator[ir.Value]:
        """Builds the values that add up to it."""
        if self._joins(value):
            for operand in value.owner.operands:
                yield from self.terms(operand)
        elif (n := self._linear_operand(value)) is not None:
            op = value.owner.operation
            operands = list(op.operands)
            for term in self.terms(operands[n]):
                yield build.copy(op, [*operands[:n], term, *operands[n + 1 :]])
        else:
            yield value

    def _joins(self, value: ir.Value) -> bool:
        if decode.made_by(value) != "add":
            return False
        a, b = (self._softmaxes[x] for x in value.owner.operands)
        return bool(a and b) and a.isdisjoint(b)

    def _linear_operand(self, value: ir.Value) -> int | None:
        """The one operand that follows from softmaxes, if it is such a sum."""
        if len(self._softmaxes[value]) < 2:
            return None
        op = value.owner.operation
        varying = [n for n, x in enumerate(op.operands) if self._softmaxes[x]]
        if len(varying) != 1 or not flow.is_linear(op, *varying):
            return None
        return varying[0] if self.is_a_sum(op.operands[varying[0]]) else None


def _is_a_minimum(op: ir.Operation) -> bool:
    if op.name != "stablehlo.reduce" or len(op.results) != 1 or frontend.pin(op):
        return False
    return decode.reducer_of(op) == "minimum" and decode.splat(op.operands[1]) == math.inf


def _as_maximum(op: ir.Operation) -> ir.Operation:
    """Replaces `min(s)` by `-max(-s)`, and returns that maximum."""
    value, start = op.operands
    with ir.InsertionPoint(op), op.location:
        dimensions = list(op.attributes["dimensions"])
        least = build.full(-math.inf, start)
        greatest = build.reduce("maximum", stablehlo.negate(value), least, dimensions)
        frontend.replace(op, stablehlo.negate(greatest))
    op.erase()
    return greatest.owner.operation


class _Keys(NamedTuple):
    """Where the keys lie in a value, once it has that `shape`."""

    shape: list[int]
    dimensions: tuple[int, ...]


def _keys_of(value: ir.Value, softmax: tiles.Softmax) -> _Keys | None:
    """A reshape may have merged them with the dimensions before, which adds one to the shape."""
    shape, own = value.type.shape, softmax.exponential.type.shape
    if shape == own:
        return _Keys(shape, softmax.keys)
    if softmax.keys != (len(own) - 1,) or shape[-1] % own[-1]:
        return None
    merged = [] if shape[-1] == own[-1] else [shape[-1] // own[-1]]
    shape = [*shape[:-1], *merged, own[-1]]
    return _Keys(shape, (len(shape) - 1,))


def _by_rows(op: ir.Operation, keys: _Keys) -> None:
    """Splits a sum or a maximum that runs over the keys and more."""
    name, attributes = decode.meaning_of(op)
    if name != "reduce":
        return
    (value, start), reducer = op.operands, attributes["reducer"]
    last = value.type.rank - 1
    reduced = [d for d in range(len(keys.shape)) if min(d, last) in attributes["dimensions"]]
    if not set(keys.dimensions) < set(reduced):
        return
    kept = [d for d in range(len(keys.shape)) if d not in keys.dimensions]
    others = [n for n, d in enumerate(kept) if d in reduced]
    with ir.InsertionPoint(op), op.location:
        rows = build.reduce(reducer, build.reshaped(value, keys.shape), start, keys.dimensions)
        frontend.replace(op, build.reduce(reducer, rows, start, others))
    op.erase()


def _reduced_like(op: ir.Operation, value: ir.Value) -> ir.Value:
    return build.reduce("add", value, op.operands[1], list(op.attributes["dimensions"]))
