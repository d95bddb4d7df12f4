"""Takes a few appended columns out of a softmax, as attention's sink logits are written.

sum(f(concatenate([s, sink])))  ->  sum(f(s)) + sum(f(sink))
f(concatenate([s, sink]))[:n]   ->  f(s)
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


def split_softmaxes(block: ir.Block) -> None:
    changed = False
    for op in walk.operations(block):
        if op.name == "stablehlo.concatenate" and decode.array_type(op.result)[0]:
            dimension = op.attributes["dimension"].value
            *others, longest = sorted(x.type.shape[dimension] for x in op.operands)
            if 0 < sum(others) * _LOPSIDED <= longest:
                changed |= _Splitter(op, dimension).split()
    if changed:
        flow.erase_unused(block)


class _Splitter:
    def __init__(self, concatenation: ir.Operation, dimension: int) -> None:
        self._concatenation, self._dimension = concatenation, dimension
        ends = itertools.accumulate(x.type.shape[dimension] for x in concatenation.operands)
        self._spans = list(itertools.pairwise([0, *ends]))
        self._parts: dict[tuple[ir.Value, tuple[int, int]], ir.Value] = {}

    def split(self) -> bool:
        wide, block = [self._concatenation], self._concatenation.block
        exits: dict[ir.Operation, None] = {}
        for op in itertools.islice(wide, _MAX_OPERATIONS):
            for user in flow.users(op.result):
                if user.block == block and decode.name_of(user) in OPS and user not in wide:
                    wide.append(user)
                elif user.block == block and decode.name_of(user) in ("reduce", "slice"):
                    exits[user] = None
        if not any(op.name == "stablehlo.exponential" for op in wide):
            return False
        for op in exits:
            with ir.InsertionPoint(op), op.location:
                value = self._reduced(op) if decode.name_of(op) == "reduce" else self._sliced(op)
            if value is not None:
                frontend.replace(op, value)
        return True

    def _reduced(self, op: ir.Operation) -> ir.Value | None:
        if self._dimension not in list(op.attributes["dimensions"]):
            return None
        results = []
        for part in [self._part(op.operands[0], span) for span in self._spans]:
            results.append(clone := op.clone(ir.InsertionPoint(op)))
            clone.operands[0] = part
        name = walk.operations(walk.blocks(op)[0])[0].name
        return functools.reduce(
            lambda x, y: ir.Operation.create(name, [x.type], [x, y]).result,
            (clone.result for clone in results),
        )

    def _sliced(self, op: ir.Operation) -> ir.Value | None:
        if op.name != "stablehlo.slice" or set(op.attributes["strides"]) != {1}:
            return None
        start = list(op.attributes["start_indices"])[self._dimension]
        span = start, start + op.result.type.shape[self._dimension]
        is_whole = span in self._spans and op.result.type == self._type(op.operands[0], span)
        return self._part(op.operands[0], span) if is_whole else None

    def _part(self, value: ir.Value, span: tuple[int, int]) -> ir.Value:
        """Made right after `value`, so that it can serve every later use."""
        if not value.type.shape:
            return value
        if (value, span) not in self._parts:
            op = walk.owner(value)
            part = self._recomputed(op, span) if op and len(op.results) == 1 else None
            if part is None:
                return build.part(value, self._dimension, *span)
            self._parts[value, span] = part
        return self._parts[value, span]

    def _recomputed(self, op: ir.Operation, span: tuple[int, int]) -> ir.Value | None:
        kind, d = self._type(op.result, span), self._dimension
        if op == self._concatenation:
            return op.operands[self._spans.index(span)]
        if len(self._parts) > 4 * _MAX_OPERATIONS:
            return None
        with ir.InsertionPoint.after(op), op.location:
            if decode.name_of(op) in OPS:
                operands = [self._part(x, span) for x in op.operands]
                return build.again(op, kind.shape, operands)
            if op.name == "stablehlo.broadcast_in_dim":
                dimensions, shape = op.attributes["broadcast_dimensions"], op.operands[0].type.shape
                if dict(zip(dimensions, shape, strict=True)).get(d, 1) == 1:
                    return stablehlo.broadcast_in_dim(kind, op.operands[0], dimensions)
            if op.name == "stablehlo.pad" and not any(op.attributes["interior_padding"]):
                inner, low = op.operands[0], list(op.attributes["edge_padding_low"])
                start, end = low[d], low.pop(d) + inner.type.shape[d]
                if not any(low) and (start, end) == span and inner.type == kind:
                    return inner
                if span[1] <= start or end <= span[0]:
                    return stablehlo.broadcast_in_dim(kind, op.operands[1], [])
        return None

    def _type(self, value: ir.Value, span: tuple[int, int]) -> ir.Type:
        shape = list(value.type.shape)
        shape[self._dimension] = span[1] - span[0]
        return build.like(value, shape)
