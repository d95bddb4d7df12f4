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
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from xla_ws import dtypes
from xla_ws.hlo import build, decode, flow, walk
from xla_ws.hlo.routing import dots, factors, row_products, rows
from xla_ws.hlo.routing.factors import Factor
from xla_ws.hlo.routing.row_products import RowProducts
from xla_ws.hlo.routing.shuffles import Shuffles
from xla_ws.pointwise import OPS


@dataclass(frozen=True)
class _ScaledRows:
    """A ragged dot's operand that is `weight * dout[token]`."""

    matrix: Factor
    scales: list[Factor]

    @classmethod
    def of(cls, value: ir.Value) -> "_ScaledRows | None":
        found = factors.factors(value, along=1) or []
        matrices, scales = [x for x in found if x.width > 1], [x for x in found if x.width == 1]
        if len(matrices) != 1 or not scales or matrices[0].indices is None:
            return None
        return cls(matrices[0], scales)

    def is_wider_than(self, matrix: ir.Value) -> bool:
        return bool(self.matrix.width > matrix.type.shape[1])


def rewrite(block: ir.Block) -> None:
    operations = walk.operations(block)
    weight_gradients = [
        (op, _ScaledRows.of(op.operands[1])) for op in filter(dots.sums_rows, operations)
    ]
    unscaled = _rewrite_ragged_rows(operations)
    for dot, dy in weight_gradients:
        if dy and dy.is_wider_than(dot.operands[0]):
            _scale_the_other_operand(dot, dy, unscaled.get(dot.operands[1]))
    flow.erase_unused(block)


def _rewrite_ragged_rows(operations: list[ir.Operation]) -> dict[ir.Value, ir.Value]:
    """Returns the `g` of each `dy`."""
    found = (
        (op, _ScaledRows.of(op.operands[0])) for op in filter(dots.has_ragged_rows, operations)
    )
    scaled = [(op, dy) for op, dy in found if dy and factors.has_the_range_of_f32(op.result)]
    products = [x for op in operations for x in row_products.find(op)] if scaled else []
    shuffles, unscaled = Shuffles(), {}
    for dot, dy in scaled:
        transposed = (x for x in products if dots.transposes(dot, x.forward))
        own = next((x for x in transposed if x.pairs_rows_like(dy.matrix, shuffles)), None)
        if dy.is_wider_than(dot.result) or (own and own.is_only_use):
            unscaled[dot.operands[0]] = g = _unscaled(dot, dy.matrix, own)
            with ir.InsertionPoint(dot), dot.location:
                dot.result.replace_all_uses_with(_scaled(g, dy, dot.operands[2]))
            if own:
                products.remove(own)
                with ir.InsertionPoint(own.op), own.op.location:
                    own.op.result.replace_all_uses_with(_summed(own, g))
    return unscaled


def _unscaled(dot: ir.Operation, dout: Factor, products: RowProducts | None) -> ir.Value:
    """Builds `g` before its first use, from the values that are there already."""
    is_early = products is not None and products.op.is_before_in_block(dot)
    with ir.InsertionPoint(products.op if products and is_early else dot), dot.location:
        like, weights, sizes = dot.operands
        if products and is_early:
            _, weights, sizes = products.forward.operands
            dout = replace(dout, indices=products.indices_of_dout())
        return build.copy(dot, [_gathered(dout, like), weights, sizes])


def _summed(products: RowProducts, unscaled: ir.Value) -> ir.Value:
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
    """A weight of zero hides even an infinity, as it did while it was applied first."""
    weights = functools.reduce(stablehlo.multiply, (build.in_f32(x.scales()) for x in dy.scales))
    wide = build.in_f32(matrix)
    spread = stablehlo.broadcast_in_dim(wide.type, _zero_past_the_groups(weights, sizes), [0])
    is_hidden = build.compare(spread, "EQ", build.full(0, spread))
    product = stablehlo.select(is_hidden, spread, stablehlo.multiply(wide, spread))
    return stablehlo.convert(matrix.type, product)


def _zero_past_the_groups(vector: ir.Value, sizes: ir.Value) -> ir.Value:
    """A ragged dot gives zero there, whatever those rows hold."""
    integer = ir.IntegerType.get_signless(64)
    sizes = stablehlo.convert(ir.RankedTensorType.get(sizes.type.shape, integer), sizes)
    sizes = stablehlo.clamp(build.full(0, sizes), sizes, build.full(decode.size(vector), sizes))
    positions = stablehlo.iota(build.like(sizes, vector.type.shape), 0)
    total = build.reduce("add", sizes, build.scalar(0, integer), [0])
    end = stablehlo.broadcast_in_dim(positions.type, total, [])
    return stablehlo.select(build.compare(positions, "LT", end), vector, build.full(0, vector))
