"""Flash decoding: several CTAs share out a row's keys, and their online softmaxes are merged.

No index depends on the part, because the kernel shares out the keys that its mask leaves at run
time. `softmax/merge.py` has the formulas. XLA applies them, unless there is so little to merge that
the last CTA can.
"""

import dataclasses
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.fusion.attention.spec import AttentionSpec
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, extent, row_major
from xla_ws.fusion.ir.instructions import (
    AnyTrue,
    ChainedDot,
    Id,
    Instruction,
    Load,
    Max,
    Operation,
    Probability,
    Reduction,
    Sum,
)
from xla_ws.fusion.ir.unroll import unrolled
from xla_ws.fusion.softmax import merge
from xla_ws.fusion.spec import ArrayType, Computation, Split, Splitter
from xla_ws.fusion.split import obstacle_on_the_host

_MOST_MERGED = 32768
"""The values that one CTA loads in less time than a launch takes."""
_MOST_PARTS = 32
"""The merge is unrolled."""


@dataclass(frozen=True)
class KeySplitter(Splitter):
    spec: AttentionSpec

    def obstacle(self, parts: int) -> str | None:
        if self.spec.saves_mean and self.spec.divisor is not None:
            return "a backward pass reads it"
        expression = self.spec.expression
        reductions = expression.of_type(Reduction)
        epilogue = expression.upstream(expression.results, stop=reductions).difference(reductions)
        operations = expression.of_type(Operation)
        return obstacle_on_the_host(x for i, x in operations.items() if i in epilogue)

    def split(self, parts: int) -> Split:
        spec, part = self.spec, (Axis("part", 1, parts),)
        whole, partial_results = _with_merges(spec.expression, part)
        rows = part + spec.batch + spec.rows
        chained_dots = spec.expression.of_type(ChainedDot)
        output_axes = [rows + spec.features if i in chained_dots else rows for i in partial_results]
        kernel = dataclasses.replace(
            spec,
            expression=spec.expression.giving(partial_results),
            outputs=tuple(ArrayType.over(axes, F32) for axes in output_axes),
            output_indices=tuple(map(row_major, output_axes)),
            batch=part + spec.batch,
            parts=part,
        )
        merged = parts * extent(spec.rows + spec.features)
        if not spec.is_decoding or merged > _MOST_MERGED or parts > _MOST_PARTS:
            return Split(kernel, whole, list(partial_results.values()))
        loads = {
            i: Load(len(spec.inputs) + y.output, y.index, F32)
            for i, y in zip(partial_results.values(), kernel.results, strict=True)
        }
        expression = unrolled(whole.with_instructions(loads), *part)
        inputs = spec.inputs + kernel.outputs
        in_kernel = Computation(expression, inputs, spec.outputs, spec.output_indices)
        return Split(dataclasses.replace(kernel, merge=in_kernel))


def _with_merges(source: Expression, part: Axes) -> tuple[Expression, dict[Id, Id]]:
    """Follows each reduction over the keys with one over the parts.

    It also returns the new id of each reduction over the keys, by its old one.
    """
    probabilities = source.of_type(Probability)
    probability = next(iter(probabilities.values()), None)
    after_probability = source.downstream(probabilities)
    partial_results: dict[Id, Id] = {}

    def merge_parts(new: Rewriter, i: Id, instruction: Instruction) -> Id | None:
        if not isinstance(instruction, Reduction) or isinstance(instruction, Probability):
            return None
        partial = partial_results[i] = new.add(instruction)
        if isinstance(instruction, Max | AnyTrue):
            return new.add(Max((partial,), F32, over=part))
        if probability and i in after_probability:
            maximum = probability.args[1]
            part_max, row_max = partial_results[maximum], new.new_ids[maximum]
            partial = merge.rescaled(new, partial, part_max, row_max, probability.scale)
        return new.add(Sum((partial,), F32, over=part))

    return source.rewrite(merge_parts), partial_results
