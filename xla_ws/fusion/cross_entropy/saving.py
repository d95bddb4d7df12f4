"""The two ways in which logits wait in memory for their gradient.

Logits that the program rounds to 16 bits are kept as they are, so XLA can read them too. For those
that it has in f32, bf16 would leave a logit of 100 off by up to a quarter. So a kernel keeps each
as its distance in f16 from the peak of its group. The likely tokens are nearest to that, and lose
the least.
"""

from dataclasses import dataclass

import numpy as np

from xla_ws.dtypes import BF16, F32, F32_MAX, DType
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, row_major
from xla_ws.fusion.ir.instructions import (
    BlockMax,
    Load,
    Operation,
    Pointwise,
    Probability,
)
from xla_ws.fusion.ir.multiples import factor
from xla_ws.fusion.matmul.matcher import groups_of
from xla_ws.fusion.spec import ArrayType
from xla_ws.targets.cards import ALIGNMENT
from xla_ws.utils.integers import round_up

_ALIGNED, _PADDED = ALIGNMENT // 2, 64
"""A vocabulary that is no multiple of the first is padded to one of the second."""
_F16_MAX = float(np.finfo(np.float16).max)
_SCALES = 2**-4, 2**8
"""From what is kept to the scores. Beyond these, f16's range would show."""


def row_pitch(size: int) -> int:
    return round_up(size, _PADDED) if size % _ALIGNED else size


def kept(expression: Expression) -> int:
    """The step that marks what is saved."""
    return next(i for i, step in expression.of_type(Operation).items() if step.op == "kept")


def peaks_with_the_scores(expression: Expression) -> bool:
    weight = next(iter(expression.of_type(Probability).values()))
    scale = factor(expression, weight.args[0], kept(expression))
    return scale is not None and _SCALES[0] <= scale <= _SCALES[1]


@dataclass(frozen=True)
class Saved:
    """`dtype` is the array's. Distances pass for bf16, so that the gradient can overwrite them."""

    tokens: Axes
    vocabulary: Axis
    dtype: DType
    is_relative: bool

    def arrays(self, along: Axis) -> list[tuple[ArrayType, Index]]:
        """The logits, then any peaks. `along` is the vocabulary, padded or not."""
        pitch, groups = row_pitch(self.vocabulary.size), (groups_of((along,)), *self.tokens)
        shape = (*(axis.size for axis in self.tokens), pitch)
        logits = ArrayType(shape, self.dtype), row_major(self.tokens) * pitch + row_major((along,))
        peaks = ArrayType.over(groups, F32), row_major(groups)
        return [logits, peaks] if self.is_relative else [logits]

    def written(self, expression: Expression) -> tuple[Expression, list[int]]:
        """`expression` with further steps, and those that give the `arrays`."""
        logits = kept(expression)
        if not self.is_relative:
            return expression, [logits]
        steps, number = Builder(), list[int]()
        for step in expression.instructions:
            number.append(steps.add(renumbered(step, number.__getitem__)))
        peak = steps.add(BlockMax((number[logits],), F32, over=(self.vocabulary,)))
        distance = steps.apply("subtract", number[logits], _finite(steps, peak))
        if _can_be_masked(expression, logits):
            distance = steps.apply("maximum", distance, steps.constant(-_F16_MAX))
        if self.dtype == BF16:
            distance = steps.add(Pointwise("f16_as_bf16", (distance,), BF16))
        return steps.expression(number[i] for i in expression.results), [distance, peak]

    def read(self, expression: Expression, first_input: int, along: Axis) -> Expression:
        """`expression`, with loads of the `arrays` in place of what was kept."""
        steps, number = Builder(), list[int]()
        logits, *peaks = (
            steps.add(Load(n, index, array.dtype))
            for n, (array, index) in enumerate(self.arrays(along), first_input)
        )
        if peaks:
            distances = steps.apply("bf16_as_f16", logits) if self.dtype == BF16 else logits
            logits = steps.apply("add", distances, _finite(steps, *peaks))
        marked = kept(expression)
        for i, step in enumerate(expression.instructions):
            number.append(
                logits if i == marked else steps.add(renumbered(step, number.__getitem__))
            )
        return steps.expression(number[i] for i in expression.results).pruned()


def _finite(steps: Builder, peak: int) -> int:
    """An infinite peak would make its whole group NaN."""
    return steps.apply("clamp", steps.constant(-F32_MAX), peak, steps.constant(F32_MAX))


def _can_be_masked(expression: Expression, logits: int) -> bool:
    """A finite fill must stay finite: an entropy's gradient multiplies it by zero."""
    steps = (expression.instructions[i] for i in expression.upstream([logits]))
    return any(
        isinstance(step, Operation) and step.op in ("select", "add", "subtract") for step in steps
    )
