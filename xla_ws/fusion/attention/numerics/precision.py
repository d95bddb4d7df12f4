"""Keeps the accuracy and the range that the program has, in MMAs of 16 bits.

XLA runs a dot with an f32 operand in TF32, so a kernel must do as well. In bf16 such an operand is
split into a high and a low part, which together have 16 bits of mantissa and the range of f32.
With a third part they have all of its bits. f16 has TF32's mantissa already, and lacks its range.
Gradients are scaled into that range (see `ranges`), and whatever else could leave it is refused.
"""

import dataclasses

from xla_ws.dtypes import BF16, F16, F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.attention.numerics import bounds
from xla_ws.fusion.attention.numerics.arithmetic import Arithmetic, dots_of, has_f16
from xla_ws.fusion.attention.numerics.probabilities import cannot_cancel, fit_f16
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Id,
    Instruction,
    Load,
    Probability,
    Reduction,
)
from xla_ws.fusion.softmax.live_outs import Extracted
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node


class OutOfRange(Refusal):
    """A value could leave the range of f16."""


def with_bounded_tiles(scores: Scores, extracted: Extracted) -> Extracted:
    """For f16: bounds the tile of each backward chained dot that has an operand in f32."""
    wide = [i for i, dot in _backward_dots(scores, extracted) if dot_nodes.is_wide(dot)]
    if not wide:
        return extracted
    return dataclasses.replace(
        extracted, expression=bounds.bounded(extracted.expression, extracted.keys, wide)
    )


def with_wide_operands(
    scores: Scores, extracted: Extracted, arithmetic: Arithmetic, dtype: DType, exact_row_term: bool
) -> Extracted:
    """Marks the operands of which one rounding to `dtype` would lose too much.

    With `exact_row_term` the backward pass sums D itself, and reads no saved output.
    """
    dots = dots_of(scores, extracted)
    if arithmetic is Arithmetic.MIXED and not any(map(dot_nodes.is_wide, dots)):
        return extracted
    if dtype == F16:
        _check_f16_arrays(scores, extracted)
    if dtype == BF16 and any(map(has_f16, dots)):  # Even a tile in f16 has more bits than one part.
        wide_tiles = set(extracted.expression.of_type(ChainedDot))
    else:
        counts_row_term = dtype == BF16 and not exact_row_term
        wide_tiles = _wide_tiles(scores, extracted, counts_row_term)

    def split(load: Load) -> Load:
        is_split = dtype == BF16 and load.dtype != BF16
        return dataclasses.replace(load, parts=arithmetic.parts if is_split else 1)

    def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
        if isinstance(x, Dot):
            return new.add(dataclasses.replace(x, lhs=split(x.lhs), rhs=split(x.rhs)))
        if isinstance(x, ChainedDot):
            marked = dataclasses.replace(x, is_wide=i in wide_tiles, wide_parts=arithmetic.parts)
            return new.add(dataclasses.replace(marked, values=split(x.values)))
        if isinstance(x, Probability) and arithmetic is Arithmetic.THREE_PARTS:
            # The rounded offset of a moderate exponent would cost a row up to 1e-5.
            return new.add(dataclasses.replace(x, is_moderate=False))
        return None

    return dataclasses.replace(extracted, expression=extracted.expression.rewrite(rule))


def _wide_tiles(scores: Scores, extracted: Extracted, counts_row_term: bool) -> set[Id]:
    """The chained dots whose tile must keep more than 8 bits.

    Where the program rounds dP to 16 bits, each element of dS has an error of that size already.
    Only along the keys does it cancel, since the row term is summed from the same dP. So dQ, in
    which all that the keys share must cancel, needs a wide dS, and dK does not. For that dS to sum
    to zero, the saved output that gives its row term needs a wide P as well.
    """
    chained_dots = extracted.expression.of_type(ChainedDot)
    backward = dict(_backward_dots(scores, extracted))
    dp_is_rounded = scores.gradient is not None and scores.gradient.dtype != F32
    wide = set()
    for i, dot in backward.items():
        sums_over_queries = set(extracted.keys).isdisjoint(chained_dots[i].over)
        is_coarse_anyway = dp_is_rounded and sums_over_queries and dot in scores.after_gradient
        if _has_f32_tile(scores, dot) and not is_coarse_anyway:
            wide.add(i)

    has_wide_output = any(_has_f32_tile(scores, dot) for dot in extracted.output_dots)
    has_wide_row_term = counts_row_term and any(
        chained_dots[i].over == extracted.keys for i in wide
    )
    if has_wide_output or has_wide_row_term:
        wide |= chained_dots.keys() - backward.keys()
    return wide


def _check_f16_arrays(scores: Scores, extracted: Extracted) -> None:
    """Only tiles and gradients are scaled into the range of f16. Q, K and V are not."""
    arrays = [(scores.first, x) for x in scores.first.operands]
    arrays += [(dot, dot.operands[1 - scores.chained_dots[dot]]) for dot in extracted.output_dots]
    if any(dot_nodes.is_wide(dot) and dot_nodes.origin(x).dtype == F32 for dot, x in arrays):
        raise OutOfRange(
            "f16-range", "it multiplies in f16, and its f32 queries, keys or values need more range"
        )


def check_f16_forward(spec: AttentionSpec, scores: Scores, last_dot: Node) -> None:
    """Refuses a forward kernel that could leave the range of f16, since it scales nothing."""
    expression, chained_dot = spec.expression, spec.chained_dot
    if not _tile_fits_f16(expression, scores, last_dot):
        raise OutOfRange(
            "f16-range",
            "before they are normalized, its probabilities could leave the range of f16",
        )
    if chained_dot and chained_dot.is_wide and not cannot_cancel(expression, chained_dot.args[0]):
        raise OutOfRange(
            "f16-range", "it multiplies in f16, and its f32 probabilities need more range"
        )
    # With no softmax, any two dots in a row may pass for attention, and any operand be a gradient.
    if not scores.has_softmax and any(x.dtype == F32 for x in expression.operands):
        raise OutOfRange(
            "f16-range", "it has no softmax, and an f32 operand could leave the range of f16"
        )


def _tile_fits_f16(expression: Expression, scores: Scores, last_dot: Node) -> bool:
    """Whether the tile that multiplies V can be rounded to f16."""
    chained_dot = next(iter(expression.of_type(ChainedDot)), None)
    if chained_dot is None:
        return True
    probability = expression.probability
    if probability is not None and probability in expression.upstream([chained_dot]):
        return fit_f16(expression, probability, chained_dot)
    # With no maximum subtracted, the tile must be the very one that the program rounds.
    tile = last_dot.operands[scores.chained_dots.get(last_dot, 0)]
    return len(expression.of_type(Reduction)) == 1 and dot_nodes.origin(tile).dtype == F16


def _backward_dots(scores: Scores, extracted: Extracted) -> list[tuple[Id, Node]]:
    """The results such as dQ, dK and dV, each with the dot that gives it in the program."""
    sources = (x.source for x in extracted.live_outs)
    return [
        (i, dot)
        for i, dot in zip(extracted.expression.results, sources, strict=True)
        if dot in scores.chained_dots and dot not in extracted.output_dots
    ]


def _has_f32_tile(scores: Scores, dot: Node) -> bool:
    tile = dot.operands[scores.chained_dots[dot]]
    return dot_nodes.is_wide(dot) and dot_nodes.origin(tile).dtype == F32
