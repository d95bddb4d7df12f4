"""Tells the values of an attention from others, before any block is read."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
from jax.extend.mlir import ir

from xla_ws.hlo import decode, flow, walk
from xla_ws.hlo.regions import remat
from xla_ws.hlo.regions.remat import Values
from xla_ws.utils.closure import closure

_DEEPEST = 256
"""A longer sum is not attention's, and is dearer to compute again than to read."""


def attentions(values: Iterable[ir.Value]) -> list[Values]:
    """The values of each attention that is under way at one of these, up to its output."""
    return [tile | _outputs(tile) for tile in of(values)]


def of(values: Iterable[ir.Value]) -> list[Values]:
    """As `attentions`, short of the second dot."""
    products = dict.fromkeys(dot.result for dot in map(flow.dot_before, values) if dot)
    short = filter(_is_short, products)
    return [tile for product in short if _is_scores(product, tile := _following(product))]


def second_dots(tile: Iterable[ir.Value]) -> list[ir.Value]:
    return [op.result for x in tile for op in flow.users(x) if decode.name_of(op) == "dot"]


def starts_a_softmax(value: ir.Value) -> bool:
    return "exponential" in map(name, _following(value))


def is_a_residual(value: ir.Value) -> bool:
    """Whether it is what JAX keeps of a softmax if it computes nothing again.

    That is the exponential, or since JAX 0.12 its quotient by the row's sum.
    """
    if name(value) == "divide":
        value = value.owner.operands[0]
    return name(value) == "exponential"


def rounds_to_its_type(op: ir.Operation) -> bool:
    if op.name != "stablehlo.reduce_precision" or not (bits := decode.meaning_of(op)[1]):
        return False
    kind = jnp.finfo(decode.array_type(op.result)[1])
    return (bits["exponent_bits"], bits["mantissa_bits"]) == (kind.nexp, kind.nmant)


def name(value: ir.Value) -> str:
    return decode.meaning_of(walk.owner(value))[0]


def _outputs(tile: Values) -> Values:
    """The results of the second dots, and their quotients if the row's sum divides them late."""
    products = _forms(second_dots(tile))
    sums = _forms(tile)
    users = (op for x in products for op in flow.users(x) if decode.name_of(op) == "divide")
    divisions = [op for op in users if op.operands[1] in sums]
    divisors = closure(
        (op.operands[1] for op in divisions), lambda x: () if x in tile else x.owner.operands
    )
    return products | divisors | _forms(op.result for op in divisions)


def _forms(values: Iterable[ir.Value]) -> Values:
    return {y: None for x in values for y in flow.after(x, _changes_no_value)}


def _is_short(product: ir.Value) -> bool:
    op = product.owner.operation
    dot, (shape, _) = decode.meaning_of(op)[1]["dot"], decode.array_type(op.operands[0])
    return bool(shape) and math.prod(shape[d] for d in dot.contracted[0]) <= _DEEPEST


def _is_scores(product: ir.Value, tile: Values) -> bool:
    op = product.owner.operation
    dot = decode.meaning_of(op)[1]["dot"]
    behind = (z for x in tile for y in _past_barriers(x) for z in _following(y))
    has_softmax = {"exponential", "reduce"} <= set(map(name, (*tile, *behind)))
    has_heads = bool(dot.batch[0]) and decode.size(product) > max(map(decode.size, op.operands))
    return has_softmax or (has_heads and flow.feeds_a_dot(product))


def _following(start: ir.Value) -> Values:
    """Element for element, through reductions, and back to the size of `start`."""

    def results(x: ir.Value) -> Iterable[ir.Value]:
        for op in flow.users(x):
            fits = remat.is_elementwise(op) and decode.size(op.result) in (
                decode.size(x),
                decode.size(start),
            )
            if fits or decode.name_of(op) == "reduce":
                yield op.result

    return closure([start], results)


def _past_barriers(value: ir.Value) -> list[ir.Value]:
    """A forward pass whose output nothing needs has its only softmax there."""
    uses = (use for use in value.uses if use.owner.name == "stablehlo.optimization_barrier")
    return [use.owner.results[use.operand_number] for use in uses]


def _changes_no_value(op: ir.Operation) -> bool:
    return remat.is_view(op) or rounds_to_its_type(op)
