"""The two forms in which logits wait in memory for their gradient.

Logits that the program rounds to 16 bits are saved as they are, so XLA can read them too. For those
that it has in f32, bf16 would leave a logit of 100 off by up to a quarter. So a kernel saves each
as its distance in f16 from the block max, which it saves in f32. The likely tokens are nearest to
the maximum, and lose the least: `[100.3, 99.1, 20.0]` is saved as 100.3 and `[0, -1.2, -80.3]`.
"""

from dataclasses import dataclass

import numpy as np

from xla_ws.dtypes import BF16, F32, F32_MAX, DType
from xla_ws.fusion.ir.expression import Builder, Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, row_major
from xla_ws.fusion.ir.instructions import BlockMax, Id, Load, Pointwise, Probability
from xla_ws.fusion.ir.multiples import factor
from xla_ws.fusion.matmul.spec import groups_of
from xla_ws.fusion.spec import ArrayType
from xla_ws.targets.limits import ALIGNED_HALVES, CACHE_LINE_HALVES
from xla_ws.utils.integers import round_up

MAX_LOGITS = 2**30
"""The most logits that are saved for a gradient. They take 2 GiB."""
_F16_MAX = float(np.finfo(np.float16).max)
_MIN_SCALE, _MAX_SCALE = 2**-4, 2**8
"""The factors from the saved value to the scores, beyond which f16's range would show."""


def can_be_relative(expression: Expression) -> bool:
    """Whether the scores are a moderate positive multiple of the marked value.

    Only then are the values nearest to the block max those with the highest probabilities.
    """
    scores = (x.args[0] for x in expression.of_type(Probability).values())
    scales = (factor(expression, score, _marked(expression)) for score in scores)
    return all(scale is not None and _MIN_SCALE <= scale <= _MAX_SCALE for scale in scales)


@dataclass(frozen=True)
class SavedLogits:
    tokens: Axes
    vocabulary: Axis
    dtype: DType
    """The array's type. Distances in f16 may pass for bf16, so that the gradient can reuse it."""
    is_relative: bool
    """Whether the array holds distances from the block max."""

    @property
    def row_pitch(self) -> int:
        size = self.vocabulary.size
        return round_up(size, CACHE_LINE_HALVES) if size % ALIGNED_HALVES else size

    def arrays(self, along: Axis) -> list[tuple[ArrayType, Index]]:
        """The logits, then any block maxima. `along` is the vocabulary, padded or not."""
        shape = (*(axis.size for axis in self.tokens), self.row_pitch)
        index = row_major(self.tokens) * self.row_pitch + row_major((along,))
        arrays = [(ArrayType(shape, self.dtype), index)]
        if self.is_relative:
            blocks = (groups_of((along,)), *self.tokens)
            arrays.append((ArrayType.over(blocks, F32), row_major(blocks)))
        return arrays

    def written(self, expression: Expression) -> tuple[Expression, list[Id]]:
        """`expression` with further instructions at its end, and those that give the `arrays`."""
        if not self.is_relative:
            return expression, [_marked(expression)]
        new = Rewriter(expression)
        results = new.run(lambda *_: None).results
        logits = new.new_ids[_marked(expression)]
        block_max = new.add(BlockMax((logits,), F32, over=(self.vocabulary,)))
        distance = new.apply("subtract", logits, _finite(new, block_max))
        if _can_be_masked(expression):
            # A finite fill must stay finite: an entropy's gradient multiplies it by zero.
            distance = new.apply("maximum", distance, new.constant(-_F16_MAX))
        if self.dtype == BF16:
            distance = new.add(Pointwise("f16_as_bf16", (distance,), BF16))
        return new.expression(results), [distance, block_max]

    def read(self, expression: Expression, first_input: int, along: Axis) -> Expression:
        """`expression`, with loads of the `arrays` in place of the marked value."""
        new = Rewriter(expression)
        loads = [
            new.add(Load(n, index, array.dtype))
            for n, (array, index) in enumerate(self.arrays(along), first_input)
        ]
        logits = self._from_distances(new, *loads) if self.is_relative else loads[0]
        marked = _marked(expression)
        return new.run(lambda _new, i, _instruction: logits if i == marked else None).pruned()

    def _from_distances(self, builder: Builder, distance: Id, block_max: Id) -> Id:
        if self.dtype == BF16:
            distance = builder.apply("bf16_as_f16", distance)
        return builder.apply("add", distance, _finite(builder, block_max))


def _marked(expression: Expression) -> Id:
    """The instruction with which the `Extractor` has marked the value to save."""
    return next(i for i, x in expression.of_type(Pointwise).items() if x.op == "kept")


def _finite(builder: Builder, block_max: Id) -> Id:
    """An infinite maximum would make its whole block NaN."""
    return builder.apply("clamp", builder.constant(-F32_MAX), block_max, builder.constant(F32_MAX))


def _can_be_masked(expression: Expression) -> bool:
    before = expression.upstream([_marked(expression)])
    ops = (x.op for i, x in expression.of_type(Pointwise).items() if i in before)
    return any(op in ("select", "add", "subtract") for op in ops)
