"""Rewrites the combine's gradient, so that it needs no array with a whole token in each row.

With `y = hidden @ w` as a ragged dot, an output that adds up each token's rows of `y * weight`,
and `d = dout[token]`:

    dy      = weight * d               g       = d @ w.T
    dhidden = dy @ w.T          ->     dhidden = weight * g
    dweight = rowsum(y * d)            dweight = rowsum(hidden * g)
    dw      = hidden.T @ dy            dw      = (weight * hidden).T @ d

The backward pass then neither saves `y` nor, under a checkpoint, computes it again. SonicMoE
(arXiv 2512.14080) describes this.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, frontend, walk
from xla_ws.hlo.regions import reshapes
from xla_ws.hlo.routing import factors, rows
from xla_ws.hlo.routing.factors import Factor
from xla_ws.hlo.routing.shuffles import Shuffles, broadcast
from xla_ws.pointwise import OPS


@dataclass(frozen=True)
class _ScaledRows:
    """A ragged dot's operand that is `weight * dout[token]`."""

    matrix: Factor
    scales: list[Factor]


@dataclass(frozen=True)
class _RowProducts:
    """An operation that gives `rowsum(y * dout[token])`, in any order."""

    op: ir.Operation
    y: Factor
    dout: Factor

    @property
    def forward(self) -> ir.Operation:
        return self.y.source.owner.operation


def rewrite(block: ir.Block) -> None:
    shuffles, operations = Shuffles(), walk.operations(block)
    dots = [op for op in operations if _is_plain(op)]
    scaled = {op: x for op in dots if (x := _scaled_rows(op.operands[_sums_rows(op)]))}
    products = [x for op in operations for x in _row_products(op)] if scaled else []
    unscaled: dict[ir.Value, ir.Value] = {}
    """The `g` of each `dy`."""
    for dot, dy in sorted(scaled.items(), key=lambda item: _sums_rows(item[0])):
        if _sums_rows(dot):
            if _width(dot.operands[0]) < dy.matrix.width:
                _scale_the_other_operand(dot, dy, unscaled.get(dot.operands[1]))
            continue
        own = next((x for x in products if _go_together(x, dot, dy.matrix, shuffles)), None)
        if _width(dot.result) < dy.matrix.width or (own and _is_only_for(own)):
            unscaled[dot.operands[0]] = _scale_the_result(dot, dy, own)
            products = [x for x in products if x is not own]


def _is_plain(op: ir.Operation) -> bool:
    """Whether it is `ragged_dot` or one of its gradients."""
    if op.name != walk.RAGGED_DOT or frontend.pin(op):
        return False
    dot, ranks = decode.ragged_dot_attributes(op), [x.type.rank for x in op.operands]
    assert dot.ragged
    if (
        dot.batch[0]
        or dot.ragged.dimension != 0
        or decode.array_type(op.operands[2])[1].kind != "i"
    ):
        return False
    if _sums_rows(op):
        return ranks == [2, 2, 1] and dot.contracted == ((0,), (0,))
    return ranks == [2, 3, 1] and dot.contracted[0] == (1,) and dot.ragged.group_dimension == 0


def _sums_rows(dot: ir.Operation) -> bool:
    return bool(dot.operands[1].type.rank == 2)


def _width(matrix: ir.Value) -> int:
    return int(matrix.type.shape[-1])


def _scaled_rows(value: ir.Value) -> _ScaledRows | None:
    found = factors.factors(value, 1) or []
    matrices, scales = [x for x in found if x.width > 1], [x for x in found if x.width == 1]
    if len(matrices) != 1 or not scales or matrices[0].indices is None:
        return None
    return _ScaledRows(matrices[0], scales)


def _row_products(op: ir.Operation) -> Iterator[_RowProducts]:
    found = _summed_factors(op) or []
    if len(found) != 2 or found[0].width != found[1].width:
        return
    for y, dout in (found, found[::-1]):
        forward = walk.owner(y.source)
        if (
            forward
            and _is_plain(forward)
            and not _sums_rows(forward)
            and _width(y.source) == y.width
        ):
            yield _RowProducts(op, y, dout)


def _summed_factors(op: ir.Operation) -> list[Factor] | None:
    """Those of the terms of a sum along one dimension, which may be spelled as a dot."""
    name, attributes = decode.meaning_of(op)
    if name == "reduce" and attributes["reducer"] == "add" and len(attributes["dimensions"]) == 1:
        (along,), terms = attributes["dimensions"], op.operands[0]
        while decode.made_by(terms) == "convert":
            terms = terms.owner.operands[0]
        if decode.made_by(terms) != "multiply":
            return None
        lhs, rhs = (
            factors.factors(x, along) or factors.whole(x, along) for x in terms.owner.operands
        )
        return lhs and rhs and lhs + rhs
    if name == "dot" and len(attributes["dot"].contracted[0]) == 1 and not frontend.pin(op):
        lhs, rhs = map(
            functools.partial(_as_in_result, op), op.operands, factors.dimensions_in_result(op)
        )
        return lhs and rhs and lhs + rhs
    return None


def _as_in_result(
    dot: ir.Operation, x: ir.Value, dimensions: tuple[int, ...]
) -> list[Factor] | None:
    """An operand's factors, with a row for each element of the dot's result."""
    shape = dot.result.type.shape
    along = dimensions.index(len(shape))
    found = factors.factors(x, along) or factors.whole(x, along)
    kept = [d for d in dimensions if d < len(shape)]
    return found and [replace(x, positions=broadcast(x.positions, kept, shape)) for x in found]


def _go_together(
    products: _RowProducts, dot: ir.Operation, dout: Factor, shuffles: Shuffles
) -> bool:
    """Whether `dot` transposes the forward one, and multiplies each row by the same of `dout`."""
    forward, y, other = products.forward, products.y, products.dout
    pairs = zip(list(forward.operands)[1:], list(dot.operands)[1:], strict=True)
    contracted = (decode.ragged_dot_attributes(x).contracted[1] for x in (forward, dot))
    is_transpose = all(_are_one(a, b) for a, b in pairs) and len(set(contracted)) == 2
    if (
        not is_transpose
        or other.source != dout.source
        or forward.result.type != dot.operands[0].type
    ):
        return False
    assert dout.indices is not None and dout.numbers is not None
    if not np.array_equal(dout.positions, np.arange(len(dout.positions))):
        return False
    if y.indices is None:  # The products are in the order of the groups.
        return (
            other.indices is not None
            and other.numbers is not None
            and _are_equal(other.indices, dout.indices, shuffles)
            and np.array_equal(other.numbers, dout.numbers)
            and np.array_equal(other.positions, y.positions)
        )
    there, back = shuffles.of(dout.indices), shuffles.of(y.indices)
    if other.indices is not None or not there or not back or not there.undoes(back):
        return False
    is_whole = y.numbers is not None and np.array_equal(y.numbers, np.arange(len(back.elements)))
    return is_whole and np.array_equal(dout.numbers[y.positions], other.positions)


def _are_one(a: ir.Value, b: ir.Value) -> bool:
    return bool(a.type == b.type and reshapes.origin(a) == reshapes.origin(b))


def _are_equal(a: ir.Value, b: ir.Value, shuffles: Shuffles) -> bool:
    x, y = shuffles.of(a), shuffles.of(b)
    return _are_one(a, b) or bool(x and y and x.equals(y))


def _is_only_for(products: _RowProducts) -> bool:
    """Whether nothing else needs `y`, as when a checkpoint computes it again."""
    forms = flow.after(products.y.source, lambda op: op != products.op and _passes(op))
    return all(op == products.op or _passes(op) for x in forms for op in flow.users(x))


def _passes(op: ir.Operation) -> bool:
    return flow.is_transparent(op) or decode.takes_rows(op)


def _scale_the_result(
    dot: ir.Operation, dy: _ScaledRows, products: _RowProducts | None
) -> ir.Value:
    """Returns `g`."""
    _, weights, sizes = dot.operands
    if products and products.op.block == dot.block and products.op.is_before_in_block(dot):
        first, (_, weights, sizes) = products.op, products.forward.operands
    else:
        first = dot
    with ir.InsertionPoint(first), dot.location:
        dout = dy.matrix
        if products and first != dot:  # Those indices may come later, and these are the same.
            indices = (
                products.dout.indices
                if products.y.indices is None
                else rows.inverse(products.y.indices)
            )
            dout = replace(dout, indices=indices)
        operands = _gathered(dout, like=dot.operands[0]), weights, sizes
        attributes = {name: dot.attributes[name] for name in dot.attributes}
        unscaled = ir.Operation.create(dot.name, [dot.result.type], operands, attributes).result
    with ir.InsertionPoint(dot), dot.location:
        dot.result.replace_all_uses_with(_scaled(unscaled, dy, dot.operands[2]))
    if products:
        with ir.InsertionPoint(products.op), products.op.location:
            products.op.result.replace_all_uses_with(_summed(products, unscaled))
    return unscaled


def _summed(products: _RowProducts, unscaled: ir.Value) -> ir.Value:
    hidden, _, sizes = products.forward.operands
    terms = stablehlo.multiply(build.in_f32(_made_again(hidden, unscaled)), build.in_f32(unscaled))
    sums = build.reduce("add", terms, build.scalar(0, ir.F32Type.get()), [1])
    ordered = replace(products.y, source=_zero_past_the_groups(sums, sizes), width=1).scales()
    result = products.op.result.type
    return stablehlo.convert(result, build.reshaped(ordered, result.shape))


def _scale_the_other_operand(dot: ir.Operation, dy: _ScaledRows, unscaled: ir.Value | None) -> None:
    hidden, like, sizes = dot.operands
    if decode.array_type(hidden)[1] != decode.array_type(like)[1]:
        return
    with ir.InsertionPoint(dot), dot.location:
        if unscaled is not None and unscaled.owner.operation.is_before_in_block(dot):
            hidden = _made_again(hidden, unscaled)
        dot.operands[0], dot.operands[1] = _scaled(hidden, dy, sizes), _gathered(dy.matrix, like)


def _made_again(hidden: ir.Value, unscaled: ir.Value) -> ir.Value:
    """`hidden`, as a part of the epilogue of `g`, which has its operands in registers in any case.

    A select that never takes `g` puts it there. So the forward pass need not save it.
    """
    op = walk.owner(hidden)
    if not op or decode.name_of(op) not in OPS or hidden.type.shape != unscaled.type.shape:
        return hidden
    *others, last = op.operands
    if last.type.shape != hidden.type.shape or not dtypes.is_float(decode.array_type(last)[1]):
        return hidden
    always = build.scalar(1, ir.IntegerType.get_signless(1))
    tied = stablehlo.select(always, last, stablehlo.convert(last.type, unscaled))
    return build.pointwise_like(op, hidden.type.shape, [*others, tied])


def _gathered(dout: Factor, like: ir.Value) -> ir.Value:
    matrix = build.reshaped(dout.source, [decode.size(dout.source) // dout.width, dout.width])
    return rows.taken(
        stablehlo.convert(build.like(like, matrix.type.shape), matrix), dout.entries()
    )


def _scaled(matrix: ir.Value, dy: _ScaledRows, sizes: ir.Value) -> ir.Value:
    weights = functools.reduce(stablehlo.multiply, (build.in_f32(x.scales()) for x in dy.scales))
    wide = build.in_f32(matrix)
    spread = stablehlo.broadcast_in_dim(wide.type, _zero_past_the_groups(weights, sizes), [0])
    return stablehlo.convert(matrix.type, stablehlo.multiply(wide, spread))


def _zero_past_the_groups(vector: ir.Value, sizes: ir.Value) -> ir.Value:
    """A ragged dot gives zero there, whatever those rows hold."""
    integer = ir.IntegerType.get_signless(64)
    sizes = stablehlo.convert(ir.RankedTensorType.get(sizes.type.shape, integer), sizes)
    positions = stablehlo.iota(ir.RankedTensorType.get(vector.type.shape, integer), 0)
    total = build.reduce("add", sizes, build.scalar(0, integer), [0])
    is_in_a_group = build.compare(
        positions, "LT", stablehlo.broadcast_in_dim(positions.type, total, [])
    )
    return stablehlo.select(is_in_a_group, vector, build.full(0, vector))
