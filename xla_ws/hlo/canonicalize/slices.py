"""Moves a slice of the logits past their softmax, as `logits[:, :-1]` shifts a language model's.

sum(f(s[a:b]))  ->  sum(f(s))[a:b], with a mask if the slice cuts the axis that is summed
pad(g(s[a:b]))  ->  where(a <= iota < b, g(s), 0)
"""

import functools
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.pointwise import OPS

_MAX_DEPTH = 60


def widen_softmaxes(block: ir.Block) -> None:
    """The last slice first, since it may be of an earlier one."""
    refused: set[ir.Operation] = set()
    while True:
        slices = (op for op in reversed(walk.operations(block)) if op.name == "stablehlo.slice")
        for op in (op for op in slices if op not in refused):
            if _trims_a_projection(op) and _Widener(op).widen():
                flow.erase_unused(block)
                break
            refused.add(op)
        else:
            return


def _trims_a_projection(op: ir.Operation) -> bool:
    if not decode.name_of(op) or set(op.attributes["strides"]) != {1}:
        return False
    is_much = 4 * decode.size(op.result) > decode.size(op.operands[0])
    dot = flow.dot_before(op.operands[0]) if is_much else None
    return dot is not None and not decode.meaning_of(dot)[1]["dot"].batch[0]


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
        sums = [op for op in exits if self._sums_rows(op) or self._sums_tokens(op)]
        if not sums or min(self._narrow[-1], decode.size(self._cut.result) // self._narrow[-1]) < 2:
            return False
        pads = list(filter(self._restores, walk.operations(self._cut.block)))
        if not {*sums, *pads}.issuperset(exits):
            return False
        for op, value in [(op, self._replacement(op)) for op in (*sums, *pads)]:
            frontend.replace(op, value)
        return True

    def _keeps_rows(self, op: ir.Operation) -> bool:
        is_local = op.block == self._cut.block
        return is_local and decode.name_of(op) in (*OPS, "reshape") and self._is_tile(op.result)

    def _is_tile(self, value: ir.Value) -> bool:
        is_as_long = value.type.shape[-1:] == self._narrow[-1:]
        return is_as_long and decode.size(value) == decode.size(self._cut.result)

    def _sums_rows(self, op: ir.Operation) -> bool:
        """Each row, or all of them together."""
        if decode.name_of(op) != "reduce":
            return False
        dimensions, rank = list(op.attributes["dimensions"]), op.operands[0].type.rank
        return self._is_tile(op.operands[0]) and (
            dimensions == [rank - 1] or len(dimensions) == rank
        )

    def _sums_tokens(self, op: ir.Operation) -> bool:
        if decode.name_of(op) != "reduce" or not self._is_tile(op.operands[0]):
            return False
        return list(op.attributes["dimensions"]) == list(range(op.operands[0].type.rank - 1))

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
            if self._sums_tokens(op):
                tile, start = (
                    self._masked(self._widened(op.operands[0]), op.operands[1]),
                    self._starts[-1],
                )
                total = _reduced(op, tile, range(len(self._wide) - 1))
                return build.part(total, 0, start, start + self._narrow[-1])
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
        name, given = decode.meaning_of(op)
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
        kind, columns = build.like(op.result, shape), op.result.type.rank - 1
        if is_tile and flow.counts_along(op.result, columns):
            iota, start = stablehlo.iota(kind, last), build.full(self._starts[-1], op.result, ())
            shift = stablehlo.broadcast_in_dim(kind, start, [])
            return stablehlo.subtract(iota, shift) if self._starts[-1] else iota
        if name == "iota":
            return None
        x, dimensions = op.operands[0], list(given["dimensions"])
        is_level = is_tile and flow.source(op.result, columns) is None
        if (
            is_level
            and dimensions == sorted(dimensions)
            and decode.size(x) * self._narrow[-1] == decode.size(op.result)
        ):
            return stablehlo.broadcast_in_dim(kind, self._widened(x, depth), list(range(last)))
        if x.type.rank and op.result.type.shape != self._narrow[: len(shape)]:
            return None
        cut = [d if size > 1 else None for d, size in zip(dimensions, x.type.shape, strict=True)]
        return stablehlo.broadcast_in_dim(kind, self._pad(x, cut), dimensions)

    def _padded(self, value: ir.Value) -> ir.Value:
        narrow = self._narrow if self._is_tile(value) else self._narrow[:-1]
        return self._pad(build.reshaped(value, narrow), range(len(narrow)))

    def _pad(self, value: ir.Value, dimensions: Sequence[int | None]) -> ir.Value:
        """`dimensions` are the slice's, for each of the value's that runs along one."""
        low = [0 if d is None else self._starts[d] for d in dimensions]
        gaps = [0 if d is None else self._wide[d] - self._narrow[d] for d in dimensions]
        high = [gap - start for gap, start in zip(gaps, low, strict=True)]
        zero = build.full(0, value, ())
        return stablehlo.pad(value, zero, low, high, [0] * len(low)) if any(gaps) else value

    def _masked(self, tile: ir.Value, fill: ir.Value, first: int = 0) -> ir.Value:
        """With `fill` outside the slice, along the dimensions from `first` on."""
        tests, i32 = [], ir.IntegerType.get_signless(32)
        for d in (d for d in range(first, len(self._wide)) if self._narrow[d] < self._wide[d]):
            at = stablehlo.iota(ir.RankedTensorType.get([self._wide[d]], i32), 0)
            inside = build.within(at, self._starts[d], self._starts[d] + self._narrow[d])
            tests.append(stablehlo.broadcast_in_dim(build.like(inside, self._wide), inside, [d]))
        if not tests:
            return tile
        outside = stablehlo.broadcast_in_dim(tile.type, fill, [])
        return stablehlo.select(functools.reduce(stablehlo.and_, tests), tile, outside)


def _reduced(model: ir.Operation, tile: ir.Value, dimensions: Sequence[int]) -> ir.Value:
    return build.reduce(decode.fold_of(model) or "", tile, model.operands[1], dimensions)
