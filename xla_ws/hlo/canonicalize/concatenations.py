"""Takes a few appended columns out of a softmax, which is how sink logits are written.

Tiles can then follow the long part, and XLA handles the short one.

    sum(f(concatenate([s, sink])))    ->    sum(f(s)) + sum(f(sink))
    f(concatenate([s, sink]))[:n]     ->    f(s)
"""

import functools
import itertools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.pointwise import OPS

_LOPSIDED = 16
"""How many times as long as the others one part must be."""
_MAX_OPERATIONS = 100

type _Span = tuple[int, int]
"""Where one of the parts starts and stops."""


def split_softmaxes(block: ir.Block) -> None:
    changed = False
    for op in walk.named(block, "stablehlo.concatenate"):
        if decode.array_type(op.result)[0]:
            dimension = op.attributes["dimension"].value
            *others, longest = sorted(x.type.shape[dimension] for x in op.operands)
            if 0 < sum(others) * _LOPSIDED <= longest:
                changed |= _Splitter(op, dimension).split()
    if changed:
        flow.erase_unused(block)


class _Splitter:
    """Computes what follows from one concatenation on each of its parts."""

    def __init__(self, concatenation: ir.Operation, dimension: int) -> None:
        self._concatenation, self._dimension = concatenation, dimension
        ends = itertools.accumulate(x.type.shape[dimension] for x in concatenation.operands)
        self._spans = list(itertools.pairwise([0, *ends]))
        self._parts: dict[tuple[ir.Value, _Span], ir.Value] = {}

    def split(self) -> bool:
        """Returns whether the concatenation leads to a softmax."""
        pointwise, live_outs = self._following()
        if not any(op.name == "stablehlo.exponential" for op in pointwise):
            return False
        for op in live_outs:
            with ir.InsertionPoint(op), op.location:
                value = self._reduced(op) if decode.name_of(op) == "reduce" else self._sliced(op)
            if value is not None:
                frontend.replace(op, value)
        return True

    def _following(self) -> tuple[list[ir.Operation], list[ir.Operation]]:
        """The pointwise operations on the concatenation, and the reductions and slices of those."""
        pointwise, block = [self._concatenation], self._concatenation.block
        live_outs: dict[ir.Operation, None] = {}
        for op in itertools.islice(pointwise, _MAX_OPERATIONS):  # The list grows meanwhile.
            for user in (x for x in flow.users(op.result) if x.block == block):
                if decode.name_of(user) in OPS and user not in pointwise:
                    pointwise.append(user)
                elif decode.name_of(user) in ("reduce", "slice"):
                    live_outs[user] = None
        return pointwise, list(live_outs)

    def _reduced(self, op: ir.Operation) -> ir.Value | None:
        """Reduces each part, and combines the results."""
        if self._dimension not in list(op.attributes["dimensions"]):
            return None
        parts = [self._part(op.operands[0], span) for span in self._spans]
        results = []
        for part in parts:
            clone = op.clone(ir.InsertionPoint(op))
            clone.operands[0] = part
            results.append(clone.result)
        reducer = walk.operations(walk.blocks(op)[0])[0].name
        return functools.reduce(
            lambda x, y: ir.Operation.create(reducer, [x.type], [x, y]).result, results
        )

    def _sliced(self, op: ir.Operation) -> ir.Value | None:
        """Only a slice that is exactly one of the parts is replaced."""
        if op.name != "stablehlo.slice" or set(op.attributes["strides"]) != {1}:
            return None
        start = list(op.attributes["start_indices"])[self._dimension]
        span = start, start + op.result.type.shape[self._dimension]
        is_whole = span in self._spans and op.result.type == self._type(op.operands[0], span)
        return self._part(op.operands[0], span) if is_whole else None

    def _part(self, value: ir.Value, span: _Span) -> ir.Value:
        """One part of `value`. It is computed right after `value`, so it serves every later use."""
        if not value.type.shape:
            return value
        if (value, span) not in self._parts:
            op = walk.owner(value)
            part = self._recomputed(op, span) if op and len(op.results) == 1 else None
            if part is None:
                return build.part(value, self._dimension, *span)
            self._parts[value, span] = part
        return self._parts[value, span]

    def _recomputed(self, op: ir.Operation, span: _Span) -> ir.Value | None:
        """Repeats `op` on parts of its operands. With None, its result has to be sliced."""
        part_type, d = self._type(op.result, span), self._dimension
        if op == self._concatenation:
            return op.operands[self._spans.index(span)]
        if len(self._parts) > 4 * _MAX_OPERATIONS:
            return None
        with ir.InsertionPoint.after(op), op.location:
            if decode.name_of(op) in OPS:
                operands = [self._part(x, span) for x in op.operands]
                return build.pointwise_like(op, part_type.shape, operands)
            if op.name == "stablehlo.broadcast_in_dim":
                dimensions, shape = op.attributes["broadcast_dimensions"], op.operands[0].type.shape
                if dict(zip(dimensions, shape, strict=True)).get(d, 1) == 1:
                    return stablehlo.broadcast_in_dim(part_type, op.operands[0], dimensions)
            if op.name == "stablehlo.pad" and not any(op.attributes["interior_padding"]):
                return self._part_of_pad(op, span)
        return None

    def _part_of_pad(self, pad: ir.Operation, span: _Span) -> ir.Value | None:
        """The gradient of a slice is a pad, of which a part is the operand or only padding."""
        inner, fill = pad.operands
        part_type, low = self._type(pad.result, span), list(pad.attributes["edge_padding_low"])
        start = low.pop(self._dimension)
        stop = start + inner.type.shape[self._dimension]
        if not any(low) and (start, stop) == span and inner.type == part_type:
            return inner
        if span[1] <= start or stop <= span[0]:
            return stablehlo.broadcast_in_dim(part_type, fill, [])
        return None

    def _type(self, value: ir.Value, span: _Span) -> ir.Type:
        shape = list(value.type.shape)
        shape[self._dimension] = span[1] - span[0]
        return build.like(value, shape)
