"""Split-K: the parts of a dot's sum become a batch of shorter dots, which XLA adds up.

In 4 parts, `y[m, n] = tanh(sum(x[m, k] * w[k, n] for k in range(1024)))` becomes

    kernel:  z[p, m, n] = sum(x[m, 256 * p + k] * w[256 * p + k, n] for k in range(256))
    XLA:     y[m, n] = tanh(sum(z[p, m, n] for p in range(4)))
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from xla_ws.dtypes import F32
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, extent, row_major
from xla_ws.fusion.ir.instructions import Dot, Id, Instruction, Load, Operation, Pointwise, Sum
from xla_ws.fusion.matmul.spec import MatmulSpec
from xla_ws.fusion.spec import ArrayType, Split, Splitter
from xla_ws.fusion.split import obstacle_on_the_host
from xla_ws.targets.limits import ALIGNED_HALVES


@dataclass(frozen=True)
class ContractionSplitter(Splitter):
    spec: MatmulSpec

    def obstacle(self, parts: int) -> str | None:
        if len({dot.over for dot in self.spec.dots}) > 1:
            return "its dots have sums of their own"
        terms = extent(self.spec.contracted)
        if terms % (parts * ALIGNED_HALVES):
            return f"{terms} terms are no multiple of {parts * ALIGNED_HALVES}"
        return obstacle_on_the_host(self.spec.expression.of_type(Operation).values())

    def split(self, parts: int) -> Split:
        spec = self.spec
        cuts = _cut_axes(spec.dots[0].lhs.index.nested(spec.contracted), parts)
        across_parts = _without_trivial(cuts[axis][0] for axis in spec.contracted)
        within_part = _without_trivial(cuts[axis][1] for axis in spec.contracted)

        def part_of(dot: Dot) -> Dot:
            lhs, rhs = _cut_load(dot.lhs, cuts), _cut_load(dot.rhs, cuts)
            return Dot(lhs, rhs, F32, within_part, dot.source)

        return added_up(dataclasses.replace(spec, contracted=within_part), across_parts, part_of)


def added_up(spec: MatmulSpec, across_parts: Axes, part_of: Callable[[Dot], Dot]) -> Split:
    """The kernel that gives the parts of each dot, and the epilogue that first adds them up."""
    partial_dots: list[Id] = []

    def add_up_parts(new: Rewriter, i: Id, dot: Instruction) -> Id | None:
        if not isinstance(dot, Dot):
            return None
        partial = new.add(part_of(dot))
        partial_dots.append(partial)
        total = new.add(Sum((partial,), F32, over=across_parts))
        if i in spec.expression.rounded:
            return new.add(Pointwise("convert", (total,), dot.dtype))
        return total

    whole = spec.expression.rewrite(add_up_parts)
    dots = tuple(whole[i] for i in partial_dots)
    axes = *across_parts, *spec.batch, *spec.rows, *spec.columns
    kernel = dataclasses.replace(
        spec,
        expression=Expression(dots, tuple(map(Id, range(len(dots))))),
        outputs=(ArrayType.over(axes, F32),) * len(dots),
        output_indices=(row_major(axes),) * len(dots),
        batch=across_parts + spec.batch,
    )
    return Split(kernel, whole, partial_dots)


def _cut_axes(outermost_first: Axes, parts: int) -> dict[Axis, tuple[Axis, Axis]]:
    """Cuts each axis into one that tells the parts apart, and one that is summed in each part.

    Axes of sizes 2 and 512 in 8 parts become (2, 1) and (4, 128).
    """
    cuts = {}
    for axis in outermost_first:
        outer = math.gcd(parts, axis.size)
        inner = axis.size // outer
        cuts[axis] = Axis(axis.range, axis.unit * inner, outer), Axis(axis.range, axis.unit, inner)
        parts //= outer
    return cuts


def _cut_load(load: Load, cuts: Mapping[Axis, Axes]) -> Load:
    uncut = tuple((axis, stride) for axis, stride in load.index.terms if axis not in cuts)
    index = Index(load.index.offset, uncut)
    for axis, stride in load.index.terms:
        if axis in cuts:
            index += row_major(_without_trivial(cuts[axis])) * stride
    return dataclasses.replace(load, index=index)


def _without_trivial(axes: Iterable[Axis]) -> Axes:
    return tuple(axis for axis in axes if axis.size > 1)
