"""Keeps TF32's accuracy and range in the dots of an attention that have an operand in f32.

In bf16 such an operand is split into a high and a low part, which take an MMA each. Together they
have 16 bits of mantissa and the range of f32. f16 has TF32's mantissa already, and lacks its range:
see `ranges`.
"""

import dataclasses

from xla_ws.dtypes import BF16, F16, F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Instruction,
    Load,
)
from xla_ws.fusion.softmax.live_outs import Whole
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.hlo.graph import Node


def with_wide_operands(scores: Scores, whole: Whole, dtype: DType, exact: bool) -> Expression:
    """Marks the operands that need more than one rounding to `dtype` leaves of them.

    `exact` says that the backward pass sums its row term itself, and reads no saved output.
    """
    expression = whole.expression
    leading = [scores.first, *filter(None, [scores.gradient])]
    contractions = [exit.source for exit in whole.exits if exit.source in scores.chained_dots]
    if not any(map(dot_nodes.is_wide, (*leading, *contractions))):
        return expression
    if dtype == F16:
        _check_range(scores, contractions[: whole.has_output])

    wide = _wide_tiles(scores, whole, counts_row_term=dtype == BF16 and not exact)

    def marked(number: int, step: Instruction) -> Instruction:
        if isinstance(step, Dot):
            return dataclasses.replace(step, lhs=split(step.lhs), rhs=split(step.rhs))
        if isinstance(step, ChainedDot):
            return dataclasses.replace(step, values=split(step.values), is_wide=number in wide)
        return step

    def split(load: Load) -> Load:
        return dataclasses.replace(load, is_split=(load.dtype, dtype) == (F32, BF16))

    return expression.with_instructions(
        {i: marked(i, step) for i, step in enumerate(expression.instructions)}
    )


def _wide_tiles(scores: Scores, whole: Whole, counts_row_term: bool) -> set[int]:
    """The contractions whose tile must keep more than 8 bits.

    Where the program rounds dP to 16 bits, each element of dS has an error of that size already.
    Only along the keys does it cancel, since the row term is summed from the same dP. So dQ, in
    which all that the keys share must cancel, needs a wide dS, and dK does not. For that dS to sum
    to zero, the saved output that gives its row term needs wide probabilities as well.
    """
    expression = whole.expression
    contractions = expression.of_type(ChainedDot)
    has_coarse_gradient = scores.gradient is not None and scores.gradient.dtype != F32
    backward = {
        step: exit.source
        for step, exit in list(zip(expression.results, whole.exits, strict=True))[
            whole.has_output :
        ]
        if exit.source in scores.chained_dots
    }
    wide = set()
    for step, dot in backward.items():
        sums_queries = set(whole.keys).isdisjoint(contractions[step].over)
        is_coarse = has_coarse_gradient and sums_queries and dot in scores.after_gradient
        if _has_f32_tile(scores, dot) and not is_coarse:
            wide.add(step)

    has_wide_output = whole.has_output and _has_f32_tile(scores, whole.exits[0].source)
    has_wide_row_term = counts_row_term and any(contractions[i].over == whole.keys for i in wide)
    if has_wide_output or has_wide_row_term:
        wide |= contractions.keys() - backward.keys()
    return wide


def _has_f32_tile(scores: Scores, dot: Node) -> bool:
    tile = dot.operands[scores.chained_dots[dot]]
    return dot_nodes.is_wide(dot) and dot_nodes.origin(tile).dtype == F32


def _check_range(scores: Scores, forward: list[Node]) -> None:
    """Only tiles and gradients are scaled into the range of f16."""
    arrays = [(scores.first, x) for x in scores.first.operands]
    arrays += [(dot, dot.operands[1 - scores.chained_dots[dot]]) for dot in forward]
    if any(dot_nodes.is_wide(dot) and dot_nodes.origin(x).dtype == F32 for dot, x in arrays):
        raise Refusal("it multiplies in f16, and its f32 queries, keys or values need more range")
