"""Moves a slice of the logits past their softmax, as `logits[:, :-1]` shifts a language model's.

The softmax then follows the dot element for element, so tiles can compute it.

    sum(f(s[a:b]))    ->    sum(f(s))[a:b], with a mask if the slice cuts the axis that is summed
    pad(g(s[a:b]))    ->    where(a <= iota < b, g(s), 0)
"""

import functools
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.pointwise import OPS

_MAX_DEPTH = 60
"""How far back a value is computed again at the wide shape, before it is padded instead."""


def widen_softmaxes(block: ir.Block) -> bool:
    """Says whether it has widened any."""
    refused: set[ir.Operation] = set()
    changed = False
    while _widen_one(block, refused):
        flow.erase_unused(block)
        changed = True
    return changed


def _widen_one(block: ir.Block, refused: set[ir.Operation]) -> bool:
    """Tries the last slice first, since it may be a slice of an earlier one."""
    for op in reversed(walk.named(block, "stablehlo.slice")):
        if op not in refused:
            if _trims_a_projection(op) and _Widener(op).widen():
                return True
            refused.add(op)
    return False


def _trims_a_projection(slice: ir.Operation) -> bool:
    """Whether it keeps over a quarter of a value that follows from a dot with no batch."""
    if not decode.name_of(slice) or set(slice.attributes["strides"]) != {1}:
        return False
    if 4 * decode.size(slice.result) <= decode.size(slice.operands[0]):
        return False
    dot = flow.dot_before(slice.operands[0])
    return dot is not None and not decode.dot_attributes(dot).batch[0]


class _Widener:
    """Computes what follows from one slice at the wide shape, which is that of its operand.

    Each such value is a *tile*, with as many elements as the slice, or has one for each row.
    """

    def __init__(self, slice: ir.Operation) -> None:
        self._slice, self._starts = slice, list(slice.attributes["start_indices"])
        self._narrow = list(slice.result.type.shape)
        self._wide = list(slice.operands[0].type.shape)
        self._last = len(self._wide) - 1
        self._wide_values: dict[ir.Value, ir.Value] = {slice.result: slice.operands[0]}

    def widen(self) -> bool:
        """Changes nothing and returns False, unless the tiles end only in reductions and pads."""
        block = self._slice.block
        tiles = flow.after(self._slice.result, self._keeps_rows)
        users = dict.fromkeys(user for value in tiles for user in flow.users(value))
        live_outs = [op for op in users if op.block == block and not self._keeps_rows(op)]
        reductions = [op for op in live_outs if self._reduces_rows(op) or self._reduces_tokens(op)]
        if not reductions or not self._is_a_matrix():
            return False
        pads = [op for op in walk.operations(block) if self._undoes_the_slice(op)]
        if not {*reductions, *pads}.issuperset(live_outs):
            return False
        replacements = [(op, self._replacement(op)) for op in (*reductions, *pads)]
        for op, value in replacements:
            frontend.replace(op, value)
        return True

    def _is_a_matrix(self) -> bool:
        columns = self._narrow[-1]
        return columns > 1 and decode.size(self._slice.result) // columns > 1

    def _is_tile(self, value: ir.Value) -> bool:
        is_as_long = value.type.shape[-1:] == self._narrow[-1:]
        return is_as_long and decode.size(value) == decode.size(self._slice.result)

    def _keeps_rows(self, op: ir.Operation) -> bool:
        is_local = op.block == self._slice.block
        return is_local and decode.name_of(op) in (*OPS, "reshape") and self._is_tile(op.result)

    def _reduces_a_tile(self, op: ir.Operation) -> bool:
        return decode.name_of(op) == "reduce" and self._is_tile(op.operands[0])

    def _reduces_rows(self, op: ir.Operation) -> bool:
        """Whether it reduces each row of a tile, or all of them together."""
        if not self._reduces_a_tile(op):
            return False
        dimensions, rank = list(op.attributes["dimensions"]), op.operands[0].type.rank
        return dimensions == [rank - 1] or len(dimensions) == rank

    def _reduces_tokens(self, op: ir.Operation) -> bool:
        """Whether it reduces all but the last dimension of a tile, as a bias's gradient does."""
        if not self._reduces_a_tile(op):
            return False
        return list(op.attributes["dimensions"]) == list(range(op.operands[0].type.rank - 1))

    def _undoes_the_slice(self, op: ir.Operation) -> bool:
        if op.name != "stablehlo.pad" or any(op.attributes["interior_padding"]):
            return False
        shapes = [op.operands[0].type.shape, op.result.type.shape]
        is_aligned = list(op.attributes["edge_padding_low"]) == self._starts
        return is_aligned and shapes == [self._narrow, self._wide]

    def _replacement(self, op: ir.Operation) -> ir.Value:
        """The result of a reduction or a pad, computed from wide values."""
        with ir.InsertionPoint(op), op.location:
            if self._undoes_the_slice(op):
                return self._masked_operand(op)
            if not op.result.type.rank:
                return _reduced(op, self._masked_operand(op), range(len(self._wide)))
            if self._reduces_tokens(op):
                total = _reduced(op, self._masked_operand(op), range(self._last))
                return build.part(total, 0, self._starts[-1], self._starts[-1] + self._narrow[-1])
            rows = self._widened(op.result)
            for d in range(self._last):
                rows = build.part(rows, d, self._starts[d], self._starts[d] + self._narrow[d])
            return stablehlo.reshape(op.result.type, rows)

    def _masked_operand(self, op: ir.Operation) -> ir.Value:
        """The second operand of a reduction or a pad is the value that changes nothing."""
        return self._masked(self._widened(op.operands[0]), op.operands[1])

    def _widened(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """`value` at the wide shape. It is built beside `value`, so it serves every later use."""
        if not value.type.rank:
            return value
        if value not in self._wide_values:
            op = walk.owner(value)
            if not op or op.block != self._slice.block:
                return self._padded(value)
            wide = None
            if depth < _MAX_DEPTH or self._reduces_rows(op):
                with ir.InsertionPoint(op), op.location:
                    wide = self._recomputed(op, depth + 1)
            if wide is None:
                with ir.InsertionPoint.after(op), op.location:
                    wide = self._padded(value)
            self._wide_values[value] = wide
        return self._wide_values[value]

    def _recomputed(self, op: ir.Operation, depth: int) -> ir.Value | None:
        """Repeats `op` on wide operands. With None, its result has to be padded."""
        name = decode.name_of(op)
        if name in OPS:
            operands = [self._widened(x, depth) for x in op.operands]
            return build.pointwise_like(op, self._wide_shape(op.result), operands)
        if name == "reshape" and self._is_tile(op.result) == self._is_tile(op.operands[0]):
            return self._widened(op.operands[0], depth)
        if self._reduces_rows(op):
            tile = self._masked(self._widened(op.operands[0], depth), op.operands[1], self._last)
            return _reduced(op, tile, [self._last])
        if name in ("broadcast", "iota") and self._counts_columns(op.result):
            return self._column_numbers(op.result)
        return self._wide_broadcast(op, depth) if name == "broadcast" else None

    def _wide_shape(self, value: ir.Value) -> list[int]:
        return self._wide if self._is_tile(value) else self._wide[:-1]

    def _counts_columns(self, value: ir.Value) -> bool:
        return self._is_tile(value) and flow.counts_along(value, value.type.rank - 1)

    def _column_numbers(self, narrow: ir.Value) -> ir.Value:
        """A wide iota that is zero at the slice's first column."""
        wide_type, start = build.like(narrow, self._wide), self._starts[-1]
        iota = stablehlo.iota(wide_type, self._last)
        shift = stablehlo.broadcast_in_dim(wide_type, build.full(start, narrow, ()), [])
        return stablehlo.subtract(iota, shift) if start else iota

    def _wide_broadcast(self, op: ir.Operation, depth: int) -> ir.Value | None:
        x, shape = op.operands[0], self._wide_shape(op.result)
        wide_type = build.like(op.result, shape)
        dimensions = list(decode.meaning_of(op)[1]["dimensions"])
        if self._repeats_along_rows(op, dimensions):
            return stablehlo.broadcast_in_dim(
                wide_type, self._widened(x, depth), list(range(self._last))
            )
        if x.type.rank and op.result.type.shape != self._narrow[: len(shape)]:
            return None
        along = [d if size > 1 else None for d, size in zip(dimensions, x.type.shape, strict=True)]
        return stablehlo.broadcast_in_dim(wide_type, self._pad(x, along), dimensions)

    def _repeats_along_rows(self, broadcast: ir.Operation, dimensions: list[int]) -> bool:
        """Whether it makes a tile of one value for each row."""
        tile = broadcast.result
        return (
            self._is_tile(tile)
            and flow.before_broadcasts(tile, tile.type.rank - 1) is None
            and dimensions == sorted(dimensions)
            and decode.size(broadcast.operands[0]) * self._narrow[-1] == decode.size(tile)
        )

    def _padded(self, value: ir.Value) -> ir.Value:
        narrow = self._narrow if self._is_tile(value) else self._narrow[:-1]
        return self._pad(build.reshaped(value, narrow), range(len(narrow)))

    def _pad(self, value: ir.Value, dimensions: Sequence[int | None]) -> ir.Value:
        """Pads with zeros. `dimensions` names the slice's for each of the value's, or has None."""
        low = [0 if d is None else self._starts[d] for d in dimensions]
        gaps = [0 if d is None else self._wide[d] - self._narrow[d] for d in dimensions]
        high = [gap - start for gap, start in zip(gaps, low, strict=True)]
        zero = build.full(0, value, ())
        return stablehlo.pad(value, zero, low, high, [0] * len(low)) if any(gaps) else value

    def _masked(self, tile: ir.Value, fill: ir.Value, first: int = 0) -> ir.Value:
        """Puts `fill` outside the slice, along the dimensions from `first` on."""
        cut = [d for d in range(first, len(self._wide)) if self._narrow[d] < self._wide[d]]
        if not cut:
            return tile
        tests = [self._is_inside(d) for d in cut]
        outside = stablehlo.broadcast_in_dim(tile.type, fill, [])
        return stablehlo.select(functools.reduce(stablehlo.and_, tests), tile, outside)

    def _is_inside(self, d: int) -> ir.Value:
        i32 = ir.IntegerType.get_signless(32)
        positions = stablehlo.iota(ir.RankedTensorType.get([self._wide[d]], i32), 0)
        inside = build.within(positions, self._starts[d], self._starts[d] + self._narrow[d])
        return stablehlo.broadcast_in_dim(build.like(inside, self._wide), inside, [d])


def _reduced(model: ir.Operation, tile: ir.Value, dimensions: Sequence[int]) -> ir.Value:
    reducer = decode.meaning_of(model)[1]["reducer"]
    return build.reduce(reducer, tile, model.operands[1], dimensions)
