"""The two ways in which logits wait in memory for their gradient.

As written, they are what XLA would store, so it can read them too. But bf16 leaves a logit of 100
off by up to a quarter. If only a kernel reads them, each is kept as its distance in f16 from the
peak of its group. The likely tokens are nearest to that, and so lose the least.
"""

from dataclasses import dataclass

from xla_ws.dtypes import BF16, F32, DType
from xla_ws.fusion.expression import Apply, Expression, Fold, Load, Product, Steps, renumbered
from xla_ws.fusion.indexing import Axes, Axis, Index, row_major
from xla_ws.fusion.matmul import groups_of
from xla_ws.fusion.work import Array

_ALIGNED, _PADDED = 8, 64
"""A vocabulary that is no multiple of the first is padded to one of the second."""


def padded(size: int) -> int:
    return size + (-size % _PADDED if size % _ALIGNED else 0)


@dataclass(frozen=True)
class Saved:
    """`dtype` is the array's. Distances pass for bf16, so that the gradient can overwrite them."""

    tokens: Axes
    vocabulary: Axis
    dtype: DType
    is_relative: bool

    def arrays(self, along: Axis) -> list[tuple[Array, Index]]:
        """The logits, then any peaks. `along` is the vocabulary, padded or not."""
        pitch, peaks = padded(self.vocabulary.size), (groups_of((along,)), *self.tokens)
        logits = Array((*(axis.size for axis in self.tokens), pitch), self.dtype)
        index = row_major(self.tokens) * pitch + row_major((along,))
        return [(logits, index), (Array.over(peaks, F32), row_major(peaks))][: 1 + self.is_relative]

    def written(self, expression: Expression) -> tuple[Expression, list[int]]:
        """`expression` with further steps, and those that give the `arrays`."""
        (product,), steps = expression.of_type(Product), list(expression.steps)
        if not self.is_relative:
            return expression, [product]
        peak = len(steps)
        steps += (
            Fold("peak", (product,), F32, over=(self.vocabulary,)),
            Apply("subtract", (product, peak), F32),
        )
        steps += [Apply("f16_as_bf16", (peak + 1,), BF16)] * (self.dtype == BF16)
        return Expression(tuple(steps), expression.results), [len(steps) - 1, peak]

    def read(self, expression: Expression, first_input: int, along: Axis) -> Expression:
        """`expression`, with loads of the `arrays` in its product's place."""
        steps, number = Steps(), list[int]()
        logits, *peaks = (
            steps.add(Load(n, index, array.dtype))
            for n, (array, index) in enumerate(self.arrays(along), first_input)
        )
        if peaks:
            distances = steps.apply("bf16_as_f16", logits) if self.dtype == BF16 else logits
            logits = steps.apply("add", distances, *peaks)
        for step in expression.steps:
            is_read = isinstance(step, Product)
            number.append(logits if is_read else steps.add(renumbered(step, number.__getitem__)))
        return steps.expression(number[i] for i in expression.results).pruned()
