"""Makes the backward pass's arithmetic on a tile as short as a hand-written kernel's.

The kernel computes P again from S. With the row values m, l and t, JAX's gradient comes to

    dS = (dP / l - t) * exp((S - m) * scale) * scale

Here the exponential becomes an `exp2`, and `factoring` cancels the `l`s. What is left is

    dS = (dP * a + b) * exp2(S * c + d)

which is two FMAs, an `exp2` and a product. `vectors` then leaves the row values b and d to XLA.
"""

import functools
import math
from collections.abc import Sequence

from xla_ws import dtypes
from xla_ws.dtypes import F32
from xla_ws.fusion.attention.factoring import Factored, Factoring, Monomial
from xla_ws.fusion.ir.expression import Builder, Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes
from xla_ws.fusion.ir.instructions import (
    Constant,
    Dot,
    Id,
    Instruction,
    Max,
    Pointwise,
    Probability,
)
from xla_ws.fusion.softmax import softmax_scale
from xla_ws.fusion.softmax.softmax_scale import LOG2_E

_LARGEST_OFFSET = 256.0
"""The most that an FMA may subtract in a softmax's exponent. Its rounding then moves P by 1e-5."""
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-10, 1e10
"""Only constants between these are multiplied together, so that the product stays within f32."""


def shortened(
    masked: Expression, unmasked: Expression, keys: Axes, queries: Axes, lift: float = 1
) -> Expression:
    """One expression with the results of `masked`, and then those of `unmasked`.

    The masked variant subtracts the row max before it scales, and is right for scores of any size.
    The other saves that subtraction if it can. Then one more result follows: whether a head has a
    row max that is too large for it, and so must take the masked variant in every block.

    The exponential gives P times `lift`, a power of two. A tile that needs it gets that for free.
    """
    first = Rewriter(masked)
    careful = first.run(_Shortening(first, keys, lift, subtracts_first=True).rule)

    second = Rewriter(unmasked)
    for instruction in careful.instructions:  # They keep their ids, and the variants share them.
        second.add(instruction)
    fast = second.run(_Shortening(second, keys, lift, subtracts_first=False).rule)

    results = [*careful.results, *fast.results]
    fills_of_all_blocks = _fills(unmasked)
    for probability in masked.of_type(Probability).values():
        if probability.is_moderate:
            row_max = first.new_ids[probability.args[1]]
            harmless = [fill for fill in _fills(masked) if fill not in fills_of_all_blocks]
            results.append(
                _has_large_row_max(second, row_max, probability.scale, harmless, queries)
            )
    return second.expression(results).pruned()


def _fills(expression: Expression) -> list[float]:
    scores = (x.args[0] for x in expression.of_type(Probability).values())
    return [fill for score in scores for fill in softmax_scale.fills(expression, score)]


def _has_large_row_max(
    builder: Builder, row_max: Id, scale: float, harmless: Sequence[float], queries: Axes
) -> Id:
    """One or zero for each head.

    A row whose maximum is one of the `harmless` fills does not count. It is masked whole, and so
    lies in no unmasked block.
    """
    for fill in (-math.inf, *harmless):
        is_filled = builder.compare(row_max, "==", builder.constant(fill))
        row_max = builder.apply("select", is_filled, builder.constant(0), row_max)
    limit = builder.constant(_LARGEST_OFFSET / (scale * LOG2_E))
    is_large = builder.compare(builder.apply("abs", row_max), ">", limit)
    flags = builder.apply("select", is_large, builder.constant(1), builder.constant(0))
    return builder.add(Max((flags,), F32, over=queries))


class _Shortening:
    """Factors the row values, and all that follows from P or dP.

    The scores are copied as they are, so that they are the forward pass's to the bit.
    """

    def __init__(self, new: Rewriter, keys: Axes, lift: float, subtracts_first: bool) -> None:
        self._keys, self._lift, self._subtracts_first = keys, lift, subtracts_first
        self._factoring = Factoring(new)
        self._factored: dict[Id, Factored] = {}
        """Each instruction of the source so far, as a tile and a monomial."""
        _, *dp = new.source.of_type(Dot)
        self._after_scores = new.source.downstream([*new.source.of_type(Probability), *dp])

    def rule(self, new: Rewriter, i: Id, x: Instruction) -> Id:
        copy = new.add(x)
        is_row = new.source.axes[i].isdisjoint(self._keys)
        factored = None
        if isinstance(x, Constant) and _is_moderate_factor(x):
            factored = Factored(None, Monomial(x.value))
        elif isinstance(x, Probability):
            factored = Factored(
                _as_exp2(new, x, self._lift, self._subtracts_first), Monomial(1 / self._lift)
            )
        elif isinstance(x, Pointwise) and x.dtype == F32 and (is_row or i in self._after_scores):
            factored = self._factor(new, i, x)

        self._factored[i] = factored or (Factored.row(copy) if is_row else Factored(copy))
        return copy if is_row else self._factoring.value(self._factored[i])

    def _factor(self, new: Rewriter, i: Id, x: Pointwise) -> Factored | None:
        source, factoring = new.source[i], self._factoring
        assert isinstance(source, Pointwise)
        match x.op, [self._factored[arg] for arg in source.args]:
            case "negate", [a]:
                return -a
            case "multiply", [a, b]:
                return factoring.multiply(a, b)
            case "divide", [a, b]:
                return factoring.divide(a, b)
            case "add", [a, b]:
                return factoring.add(a, b)
            case "subtract", [a, b]:
                return factoring.add(a, -b)
            case "select", [_, a, _] if _is_zero(new[x.args[2]]):
                return factoring.clear(a, x.args[0], keeps=True, zero=x.args[2])
            case "select", [_, _, b] if _is_zero(new[x.args[1]]):
                return factoring.clear(b, x.args[0], keeps=False, zero=x.args[1])
        return None


def _as_exp2(builder: Builder, probability: Probability, lift: float, subtracts_first: bool) -> Id:
    """`lift * exp((S - m) * scale) / l`, with `c = scale * log2(e)`, as one of

        exp2(S * c + (-log2(l) - m * c))        one FMA, whose offset is rounded
        exp2((S - m) * c - log2(l))             a subtraction more, for scores that may be large

    Without the third argument there is no `l`. The logarithm of `lift` joins the offset.
    """
    apply, constant = builder.apply, builder.constant
    score, row_max, *row_sum = probability.args
    base, slope = builder.base(row_max), probability.scale * LOG2_E
    offsets = [apply("multiply", apply("log", x), constant(-LOG2_E)) for x in row_sum]
    if lift != 1:
        offsets.append(constant(math.log2(lift)))
    if subtracts_first or not probability.is_moderate:
        score = apply("difference", score, base)
    else:
        offsets.append(apply("multiply", base, constant(-slope)))
    factor = constant(slope)
    if isinstance(x := builder[score], Pointwise) and x.op == "in_units":
        score, factor = x.args[0], apply("multiply", x.args[1], factor)
    exponent = apply("multiply", score, factor)
    if offsets:
        offset = functools.reduce(lambda a, b: apply("add", a, b), offsets)
        exponent = apply("add", exponent, offset)
    return apply("fast_exp2", exponent)


def _is_moderate_factor(x: Constant) -> bool:
    return dtypes.is_float(x.dtype) and _SMALLEST_FACTOR < abs(x.value) < _LARGEST_FACTOR


def _is_zero(x: Instruction) -> bool:
    return isinstance(x, Constant) and x.value == 0
