"""Turns the ways of moving rows between tokens and experts into plain gathers.

    take(x, order)                        ->    x[order], since no index is out of range
    repeat(x, top)[order]                 ->    x[order // top]
    x[order // top].astype(bf16)          ->    x.astype(bf16)[order // top]
    argsort(order)                        ->    the inverse of a permutation, with no sort
    zeros.at[order].set(y)                ->    y[inverse]
    zeros.at[order // top].add(y)         ->    y[inverse].reshape(tokens, top, -1).sum(1)

The last is also the gradient of `x[order // top]`. As a scatter it takes atomic additions, which
in 16 bits are slow, round every partial sum, and differ from run to run.
"""

from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.routing import rows
from xla_ws.hlo.routing.numbers import counts
from xla_ws.hlo.routing.shuffles import Shuffled, Shuffles


def rewrite(block: ir.Block) -> None:
    for name, rule in _RULES:
        shuffles, replaced = Shuffles(), []
        for op in walk.operations(block):
            if op.name == name and not frontend.pin(op):
                with ir.InsertionPoint(op), op.location:
                    replaced.append((op.results[-1], rule(op, shuffles)))
        # Until here the block has only grown, so all that `shuffles` remembers has held.
        for old, new in replaced:
            if new is not None:
                old.replace_all_uses_with(new)
        flow.erase_unused(block)


def _without_empty_pad(pad: ir.Operation, _: Shuffles) -> ir.Value | None:
    edges = (
        pad.attributes[x] for x in ("edge_padding_low", "edge_padding_high", "interior_padding")
    )
    return None if any(n for edge in edges for n in edge) else pad.operands[0]


def _without_widening(dot: ir.Operation, _: Shuffles) -> ir.Value | None:
    """JAX widens both operands of the gradients of a ragged dot that gives f32."""
    *factors, sizes = dot.operands
    lhs, rhs = map(_before_widening, factors)
    are_halves = _type_of(lhs) == _type_of(rhs) and _type_of(lhs) in dtypes.HALVES
    return build.copy(dot, [lhs, rhs, sizes]) if are_halves and [lhs, rhs] != factors else None


def _before_widening(value: ir.Value) -> ir.Value:
    while decode.made_by(value) == "convert" and _type_of(value) == dtypes.F32:
        value = value.owner.operands[0]
    return value


def _before_gather(convert: ir.Operation, _: Shuffles) -> ir.Value | None:
    """Only for a narrowing of repeated rows, which then has fewer to convert."""
    gather = walk.owner(convert.operands[0])
    if not gather or not decode.takes_rows(gather) or _type_of(convert.result) not in dtypes.HALVES:
        return None
    source, indices = gather.operands
    if len(flow.users(gather.result)) > 1 or decode.size(source) > decode.size(gather.result):
        return None
    narrow = stablehlo.convert(build.like(convert.result, source.type.shape), source)
    return build.reshaped(rows.taken(narrow, rows.flat(indices)), convert.result.type.shape)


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
    known = shuffles.of(indices) if row and dtype != dtypes.BOOL else None
    times = known.repeats(count) if known else None
    if not known or not times or (combiner == "set" and times > 1):
        return None
    updates = build.reshaped(updates, [count * times, *row])
    gathered = rows.taken(updates, _sources(indices, known, times))
    if combiner == "set":
        return gathered
    total = gathered if times == 1 else _summed(build.reshaped(gathered, [count, times, *row]))
    if flow.is_zero(start):
        return stablehlo.convert(start.type, total)
    return stablehlo.convert(start.type, stablehlo.add(stablehlo.convert(total.type, start), total))


def _sources(indices: ir.Value, known: Shuffled, times: int) -> ir.Value:
    """The positions of the updates, in the order of the rows that they go to."""
    if known.order is None:
        return rows.inverse(indices) if times == 1 else rows.argsorted(indices)
    positions, by_row = rows.inverse(known.order), np.argsort(known.elements, kind="stable")
    return positions if counts(by_row) else rows.taken(positions, rows.constant(by_row))


def _summed(terms: ir.Value) -> ir.Value:
    if decode.array_type(terms)[1] in dtypes.HALVES:
        terms = build.in_f32(terms)
    return build.reduce("add", terms, build.scalar(0, terms.type.element_type), [1])


def _type_of(value: ir.Value) -> dtypes.DType:
    return decode.array_type(value)[1]


_RULES: tuple[tuple[str, Callable[[ir.Operation, Shuffles], ir.Value | None]], ...] = (
    ("stablehlo.pad", _without_empty_pad),
    (walk.CHLO_RAGGED_DOT, _without_widening),
    ("stablehlo.select", _without_fill),
    ("stablehlo.scatter", _without_scatter),
    ("stablehlo.gather", _without_repeat),
    ("stablehlo.convert", _before_gather),
    ("stablehlo.sort", _without_sort),
)
"""Each lays bare the gathers that the later ones look for."""
