"""Turns the ways of moving rows between tokens and experts into plain gathers.

    take(x, order)                        ->    x[order], since no index is out of range
    repeat(x, top)[order]                 ->    x[order // top]
    argsort(order)                        ->    the inverse of a permutation, with no sort
    zeros.at[order].set(y)                ->    y[inverse]
    zeros.at[order // top].add(y)         ->    y[inverse].reshape(tokens, top, -1).sum(1)

The last is also the gradient of the second. As a scatter it takes atomic additions, which in 16
bits are slow, round every partial sum, and differ from run to run.
"""

from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, frontend, walk
from xla_ws.hlo.routing import combine, rows
from xla_ws.hlo.routing.shuffles import Shuffled, Shuffles


def rewrite(block: ir.Block) -> None:
    for rules in _ROUNDS:
        shuffles, replaced = Shuffles(), []
        for op in walk.operations(block):
            if (rule := rules.get(op.name)) and not frontend.pin(op):
                with ir.InsertionPoint(op), op.location:
                    replaced.append((op.results[-1], rule(op, shuffles)))
        # Until here the block has only grown, so all that `shuffles` remembers has held.
        for old, new in replaced:
            if new is not None:
                old.replace_all_uses_with(new)
        erase_unused(block)
    combine.rewrite(block)
    erase_unused(block)


def erase_unused(block: ir.Block) -> None:
    for op in reversed(walk.operations(block)):
        is_pure = op.name in _MOVES or decode.name_of(op)
        if is_pure and not any(map(walk.is_used, op.results)):
            op.erase()


def _without_fill(select: ir.Operation, shuffles: Shuffles) -> ir.Value | None:
    condition, gathered, _ = select.operands
    if not (gather := walk.owner(gathered)) or not decode.takes_rows(gather):
        return None
    while decode.made_by(condition) in ("broadcast", "reshape"):
        condition = condition.owner.operands[0]
    known = shuffles.of(condition)
    return gathered if known and known.elements.all() else None


def _without_repeat(gather: ir.Operation, _: Shuffles) -> ir.Value | None:
    if not decode.takes_rows(gather):
        return None
    repeated, indices = gather.operands
    count, *row = repeated.type.shape
    if not row or not (source := _with_rows_repeated(repeated)):
        return None
    source = build.reshaped(source, [count * decode.size(source) // decode.size(repeated), *row])
    if np.iinfo(decode.array_type(indices)[1]).max < count:
        return None
    last, times = build.full(count - 1, indices), count // source.type.shape[0]
    inside = stablehlo.clamp(build.full(0, indices), indices, last)
    numbers = stablehlo.divide(inside, build.full(times, indices))
    return build.reshaped(rows.taken(source, rows.flat(numbers)), gather.result.type.shape)


def _with_rows_repeated(value: ir.Value) -> ir.Value | None:
    """The `x` of `repeat(x, times, axis=0)`: a broadcast that adds one dimension before a row."""
    width = decode.size(value) // value.type.shape[0]
    while decode.made_by(value) == "reshape":
        value = value.owner.operands[0]
    name, attributes = decode.meaning_of(walk.owner(value))
    if name != "broadcast" or list(attributes["dimensions"]) != sorted(attributes["dimensions"]):
        return None
    source, shape = value.owner.operands[0], value.type.shape
    kept = dict(zip(attributes["dimensions"], source.type.shape, strict=True))
    added = [d for d, size in enumerate(shape) if kept.get(d, 1) != size]
    return source if len(added) == 1 and np.prod(shape[added[0] + 1 :]) == width else None


def _without_sort(sort: ir.Operation, shuffles: Shuffles) -> ir.Value | None:
    if len(sort.operands) != 2 or walk.is_used(sort.results[0]) or not _is_ascending(sort):
        return None
    keys, positions = sort.operands
    known = shuffles.of(keys)
    if keys.type.rank != 1 or not known or known.repeats(decode.size(keys)) != 1:
        return None
    if not shuffles.counts(positions):
        return None
    return stablehlo.convert(positions.type, rows.inverse(keys))


def _is_ascending(sort: ir.Operation) -> bool:
    (body,) = walk.blocks(sort)
    comparison = walk.owner(walk.operations(body)[-1].operands[0])
    is_less = decode.meaning_of(comparison) == ("compare", {"relation": "<"})
    return bool(comparison and is_less and list(comparison.operands) == list(body.arguments)[:2])


def _without_scatter(scatter: ir.Operation, shuffles: Shuffles) -> ir.Value | None:
    if not (combiner := decode.row_scatter(scatter)):
        return None
    start, indices, updates = scatter.operands
    (count, *row), dtype = decode.array_type(start)
    known = shuffles.of(indices) if row and dtypes.is_float(dtype) else None
    times = known.repeats(count) if known else None
    if not known or not times or (combiner == "set" and times > 1):
        return None
    updates = build.reshaped(updates, [count * times, *row])
    gathered = rows.taken(updates, _sources(indices, known, times))
    if combiner == "set":
        return gathered
    total = gathered if times == 1 else _summed(build.reshaped(gathered, [count, times, *row]))
    if _is_zero(start):
        return stablehlo.convert(start.type, total)
    return stablehlo.convert(start.type, stablehlo.add(stablehlo.convert(total.type, start), total))


def _sources(indices: ir.Value, known: Shuffled, times: int) -> ir.Value:
    """The positions of the updates, in the order of the rows that they go to."""
    if known.order is None:
        return rows.inverse(indices) if times == 1 else rows.argsorted(indices)
    positions, by_row = rows.inverse(known.order), np.argsort(known.elements, kind="stable")
    is_in_order = np.array_equal(by_row, np.arange(len(by_row)))
    return positions if is_in_order else rows.taken(positions, rows.constant(by_row))


def _summed(terms: ir.Value) -> ir.Value:
    if decode.array_type(terms)[1] in dtypes.HALVES:
        terms = build.in_f32(terms)
    return build.reduce("add", terms, build.scalar(0, terms.type.element_type), [1])


def _is_zero(value: ir.Value) -> bool:
    while decode.made_by(value) == "broadcast":
        value = value.owner.operands[0]
    return bool(decode.splat(value) == 0)


_MOVES = "stablehlo.gather", "stablehlo.scatter", "stablehlo.sort"
_ROUNDS: tuple[dict[str, Callable[[ir.Operation, Shuffles], ir.Value | None]], ...] = (
    {"stablehlo.select": _without_fill},
    {"stablehlo.scatter": _without_scatter},
    {"stablehlo.gather": _without_repeat},
    {"stablehlo.sort": _without_sort},
)
