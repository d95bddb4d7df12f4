"""Moves a slice of the logits past their softmax, as `logits[:, :-1]` shifts a language model's.

sum(f(s[a:b]))  ->  sum(f(s))[a:b], with a mask if the slice cuts the axis that is summed
pad(g(s[a:b]))  ->  where(a <= iota < b, g(s), 0)
"""

import functools
import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, walk
from xla_ws.pointwise import OPS

_MAX_DEPTH = 60


def widen_softmaxes(block: ir.Block) -> None:
    slices = (op for op in walk.operations(block) if op.name == "stablehlo.slice")
    changed = [_Widener(op).widen() for op in list(filter(_trims_a_projection, slices))]
    if any(changed):
        flow.erase_unused(block)


def _trims_a_projection(op: ir.Operation) -> bool:
    if not decode.meaning_of(op) or set(op.attributes["strides"]) != {1}:
        return False
    is_most = 2 * _size(op.result) > _size(op.operands[0])
    dot = flow.dot_before(op.operands[0]) if is_most else None
    return dot is not None and not (decode.meaning_of(dot) or ("", {}))[1]["dot"].batch[0]


class _Widener:
    """A value has as many elements as the slice, a *tile*, or one for each of its rows."""

    def __init__(self, cut: ir.Operation) -> None:
        self._cut, self._starts = cut, list(cut.attributes["start_indices"])
        self._narrow, self._wide = (list(x.type.shape) for x in (cut.result, cut.operands[0]))
        self._values: dict[ir.Value, ir.Value] = {cut.result: cut.operands[0]}

    def widen(self) -> bool:
        tiles = flow.after(self._cut.result, self._keeps_rows)
        users = dict.fromkeys(user for value in tiles for user in flow.users(value))
        exits = [op for op in users if op.block == self._cut.block and not self._keeps_rows(op)]
        sums = [op for op in exits if self._sums_rows(op)]
        pads = [op for op in exits if self._restores(op)]
        folds = {decode.fold_of(op) for op in sums}
        if min(self._narrow[-1], _size(self._cut.result) // self._narrow[-1]) < 2:
            return False
        if folds != {"add", "maximum"} or len(sums) + len(pads) < len(exits):
            return False
        for op, value in [(op, self._replacement(op)) for op in exits]:
            op.result.replace_all_uses_with(value)
        return True

    def _keeps_rows(self, op: ir.Operation) -> bool:
        is_local = op.block == self._cut.block
        return is_local and decode.name_of(op) in (*OPS, "reshape") and self._is_tile(op.result)

    def _is_tile(self, value: ir.Value) -> bool:
        is_as_long = value.type.shape[-1:] == self._narrow[-1:]
        return is_as_long and _size(value) == _size(self._cut.result)

    def _sums_rows(self, op: ir.Operation) -> bool:
        """Each row, or all of them together."""
        if decode.name_of(op) != "reduce":
            return False
        dimensions, rank = list(op.attributes["dimensions"]), op.operands[0].type.rank
        return self._is_tile(op.operands[0]) and (
            dimensions == [rank - 1] or len(dimensions) == rank
        )

    def _restores(self, op: ir.Operation) -> bool:
        if op.name != "stablehlo.pad" or any(op.attributes["interior_padding"]):
            return False
        shapes = [op.operands[0].type.shape, op.result.type.shape]
        is_aligned = list(op.attributes["edge_padding_low"]) == self._starts
        return is_aligned and shapes == [self._narrow, self._wide]

    def _replacement(self, op: ir.Operation) -> ir.Value:
        with ir.InsertionPoint(op), op.location:
            if self._restores(op) or not op.result.type.rank:
                tile = self._masked(self._widened(op.operands[0]), op.operands[1])
                return tile if self._restores(op) else _reduced(op, tile, range(len(self._wide)))
            value = self._widened(op.result)
            for d, (start, size) in enumerate(zip(self._starts, self._narrow[:-1], strict=False)):
                value = build.part(value, d, start, start + size)
            return stablehlo.reshape(op.result.type, value)

    def _widened(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """Made beside `value`, so that it can serve every later use."""
        if not value.type.rank:
            return value
        if value not in self._values:
            if not (op := walk.owner(value)) or op.block != self._cut.block:
                return self._padded(value)
            with ir.InsertionPoint(op), op.location:
                is_near = depth < _MAX_DEPTH or self._sums_rows(op)
                wide = self._recomputed(op, depth + 1) if is_near else None
            with ir.InsertionPoint.after(op), op.location:
                self._values[value] = self._padded(value) if wide is None else wide
        return self._values[value]

    def _recomputed(self, op: ir.Operation, depth: int) -> ir.Value | None:
        name, given = decode.meaning_of(op) or ("", {})
        is_tile = bool(name) and self._is_tile(op.result)
        shape, last = self._wide if is_tile else self._wide[:-1], len(self._wide) - 1
        if name in OPS:
            return build.again(op, shape, [self._widened(x, depth) for x in op.operands])
        if name == "reshape" and is_tile == self._is_tile(op.operands[0]):
            return self._widened(op.operands[0], depth)
        if self._sums_rows(op):
            return _reduced(
                op, self._masked(self._widened(op.operands[0], depth), op.operands[1], last), [last]
            )
        if name not in ("broadcast", "iota"):
            return None
        kind = build.like(op.result, shape)
        if is_tile and flow.counts_along(op.result, op.result.type.rank - 1):
            iota = stablehlo.iota(kind, last)
            return stablehlo.subtract(iota, build.full(self._starts[-1], iota))
        if name == "iota" or not (x := op.operands[0]).type.rank:
            return None if name == "iota" else stablehlo.broadcast_in_dim(kind, x, [])
        is_level = is_tile and flow.source(op.result, op.result.type.rank - 1) is None
        is_ordered = list(given["dimensions"]) == sorted(given["dimensions"])
        if is_level and is_ordered and _size(x) * self._narrow[-1] == _size(op.result):
            return stablehlo.broadcast_in_dim(kind, self._widened(x, depth), list(range(last)))
        return None

    def _padded(self, value: ir.Value) -> ir.Value:
        rank = len(self._wide) - (not self._is_tile(value))
        narrow, low = self._narrow[:rank], self._starts[:rank]
        high = [w - n - s for w, n, s in zip(self._wide, narrow, low, strict=False)]
        value = stablehlo.reshape(build.like(value, narrow), value)
        return stablehlo.pad(value, build.full(0, value, ()), low, high, [0] * rank)

    def _masked(self, tile: ir.Value, fill: ir.Value, first: int = 0) -> ir.Value:
        """With `fill` outside the slice, along the dimensions from `first` on."""
        tests = []
        for d in (d for d in range(first, len(self._wide)) if self._narrow[d] < self._wide[d]):
            at = stablehlo.iota(
                ir.RankedTensorType.get(self._wide, ir.IntegerType.get_signless(32)), d
            )
            bounds = ("GE", self._starts[d]), ("LT", self._starts[d] + self._narrow[d])
            tests += [build.compare(at, relation, build.full(x, at)) for relation, x in bounds]
        if not tests:
            return tile
        outside = stablehlo.broadcast_in_dim(tile.type, fill, [])
        return stablehlo.select(functools.reduce(stablehlo.and_, tests), tile, outside)


def _reduced(model: ir.Operation, tile: ir.Value, dimensions: Sequence[int]) -> ir.Value:
    return build.reduce(decode.fold_of(model) or "", tile, model.operands[1], dimensions)


def _size(value: ir.Value) -> int:
    return math.prod(decode.array_type(value)[0])
