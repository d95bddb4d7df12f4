"""Saves the output for the backward pass without a copy in f32.

The row term needs more bits of `P @ V` than an output in 16 bits has. But the program keeps that
output in any case, for its projection's gradient. So the forward kernel adds only what the rounding
took away, in bf16, and the backward pass puts the two together:

    O = (P @ V) / l
    error = O - bf16(O)
    sum((P @ V) * dO) = sum((bf16(O) + error) * dO) * l
"""

import collections
import dataclasses
import math

from xla_ws.dtypes import BF16, F16, HALVES, gluon_name
from xla_ws.fusion.attention.numerics.probabilities import cannot_cancel
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Constant,
    Dot,
    Id,
    Instruction,
    Load,
    Pointwise,
    Sum,
)
from xla_ws.fusion.ir.selects import MaskedValue, as_masked
from xla_ws.fusion.softmax.live_outs import Extracted
from xla_ws.hlo.graph import Node

_ROUNDING_ERROR = "rounding_error"


def with_rounding_error(extracted: Extracted) -> Extracted:
    """Has the row term read the output and its rounding error, if those give `P @ V` back."""
    source, stored = extracted.expression, extracted.live_outs[0]
    _, *dp = source.of_type(Dot).values()
    if not extracted.has_output or not dp or stored.node.dtype not in HALVES:
        return extracted
    if _is_only_sliced(stored.node):
        return extracted
    output, do = source.results[0], dp[0].lhs
    # The row term reads them side by side.
    if stored.index.nesting != do.index.nesting or (normalization := _as_a_mean(source)) is None:
        return extracted
    accumulator, row_sum, scale = normalization
    if stored.node.dtype == F16 and not _stays_within_f16(source, accumulator, scale):
        return extracted

    def rule(new: Rewriter, i: Id, _: Instruction) -> Id | None:
        if not _is_the_row_term(source, i, accumulator, do) or i < output:
            return None
        attributes = (("stored", gluon_name(stored.node.dtype)),)
        error = new.add(Pointwise(_ROUNDING_ERROR, (new.new_ids[output],), BF16, attributes))
        products = new.apply("multiply", new.apply("add", new.new_ids[output], error), new.add(do))
        total = new.add(dataclasses.replace(source.of_type(Sum)[i], args=(products,)))
        if scale != 1:
            total = new.apply("multiply", total, new.constant(1 / scale))
        return new.apply("multiply", total, new.new_ids[row_sum])

    return dataclasses.replace(extracted, expression=source.rewrite(rule).pruned())


def rounding_error(expression: Expression) -> Id | None:
    pointwise = expression.of_type(Pointwise)
    return next((i for i, x in pointwise.items() if x.op == _ROUNDING_ERROR), None)


def _is_only_sliced(output: Node) -> bool:
    """As that of joint attention is. The program then keeps copies of its parts, and not itself."""
    return bool(output.users) and all(
        x.op == "slice" or (x.is_view and _is_only_sliced(x)) for x in output.users
    )


def _stays_within_f16(expression: Expression, accumulator: Id, scale: float) -> bool:
    """An output that overflows has lost `P @ V`. One that dropout scales up may do so."""
    dot = expression.of_type(ChainedDot)[accumulator]
    return scale <= 1 and dot.values.dtype == F16 and cannot_cancel(expression, dot.args[0])


def _is_the_row_term(expression: Expression, i: Id, accumulator: Id, do: Load) -> bool:
    """Whether it is `sum((P @ V) * dO)`."""
    total = expression[i]
    products = expression[total.args[0]] if isinstance(total, Sum) else None
    if not isinstance(products, Pointwise) or products.op != "multiply":
        return False
    return products.args[0] == accumulator and expression[products.args[1]] == do


def _as_a_mean(expression: Expression) -> tuple[Id, Id, float] | None:
    """`P @ V`, `l` and `c`, if the output is `(P @ V) / l * c` for the row sum and a constant."""
    factors = _factors(expression, expression.results[0])
    constants = {i: x.value for i, x in expression.of_type(Constant).items() if x.value > 0}
    scale = math.prod(constants[i] ** power for i, power in factors.items() if i in constants)
    variables = sorted((power, i) for i, power in factors.items() if power and i not in constants)
    match [(power, i, expression[i]) for power, i in variables]:
        case [(-1, row_sum, Sum()), (1, accumulator, ChainedDot())]:
            return accumulator, row_sum, scale
    return None


def _factors(expression: Expression, i: Id) -> collections.Counter[Id]:
    """The factors of a product or a quotient, with their powers."""
    x = expression[i]
    for choice in as_masked(expression, i):
        if _clears_empty_rows(expression, choice):
            return _factors(expression, choice.kept)
    if not isinstance(x, Pointwise) or x.op not in ("multiply", "divide"):
        return collections.Counter([i])
    factors, others = (_factors(expression, arg) for arg in x.args)
    if x.op == "multiply":
        factors.update(others)
    else:
        factors.subtract(others)
    return factors


def _clears_empty_rows(expression: Expression, choice: MaskedValue) -> bool:
    """Whether it gives zero where a mask leaves a row no terms. `P @ V` is zero there too."""
    test = expression[choice.condition]
    has_terms = isinstance(test, Pointwise) and isinstance(expression[test.args[0]], AnyTrue)
    return has_terms and choice.keeps and choice.fill.value == 0
