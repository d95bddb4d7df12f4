"""Cuts a long sum into parts, so that thin work has tiles enough to fill the card.

The sum is a matmul's, or attention's over its keys. The kernel gives each part in f32. XLA puts
them together, and does the rest.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from xla_ws.dtypes import F32
from xla_ws.errors import ParameterError
from xla_ws.fusion.attention.forward import AttentionSpec
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axis, Index, extent, row_major
from xla_ws.fusion.ir.instructions import (
    ChainedDot,
    Dot,
    Load,
    Max,
    Operation,
    Pointwise,
    Probability,
    Reduction,
    Stack,
    Sum,
    is_evaluable,
)
from xla_ws.fusion.matmul.matcher import MatmulSpec
from xla_ws.fusion.spec import ArrayType, Fusion, KernelSpec
from xla_ws.fusion.wrappers import HostEpilogue
from xla_ws.targets.cards import ALIGNMENT

_ALIGNED = ALIGNMENT // 2
"""The 16-bit terms that divide each of TMA's strides."""

type _Split = tuple[KernelSpec, Expression, list[int]]
"""The kernel's work, the whole expression, and its step for each of the kernel's results."""


def split(fusion: Fusion, parts: int) -> Fusion:
    if parts == 1:
        return fusion
    if obstacle := _obstacle(spec := fusion.spec, parts):
        raise ParameterError("split_k", f"its sum cannot be cut in {parts}: {obstacle}")
    kernel, whole, given = (
        _along_keys(spec, parts) if isinstance(spec, AttentionSpec) else _along_depth(spec, parts)
    )
    wrapper = HostEpilogue(
        whole,
        spec.inputs,
        spec.outputs,
        spec.output_indices,
        given=tuple(dataclasses.replace(y, id=given[y.output]) for y in kernel.results),
        columns=spec.columns,
        across=(),
    )
    return dataclasses.replace(fusion, spec=kernel, wrapper=wrapper)


def allows(fusion: Fusion, parts: int) -> bool:
    return not _obstacle(fusion.spec, parts)


def _obstacle(spec: KernelSpec, parts: int) -> str | None:
    expression, handed = spec.expression, spec.expression.of_type(Operation)
    if isinstance(spec, AttentionSpec):
        if spec.saves_mean and spec.divisor is not None:
            return "a backward pass reads it"
        after = expression.upstream(
            expression.results, stop=(folds := expression.of_type(Reduction))
        )
        handed = {i: step for i, step in handed.items() if i in after and i not in folds}
    elif spec.kind != MatmulSpec.kind:
        return f"that is for a matmul or for attention, not for {spec.kind}"
    elif len({x.over for x in spec.dots}) > 1:
        return "its dots have sums of their own"
    elif (size := extent(spec.contracted)) % (parts * _ALIGNED):
        return f"{size} terms are no multiple of {parts * _ALIGNED}"
    for step in handed.values():
        if isinstance(step, Stack) or not is_evaluable(step):
            return f"its {step.op} cannot be handed back to XLA"
    return None


def _along_keys(spec: AttentionSpec, parts: int) -> _Split:
    """No index depends on the part: the kernel shares out the keys that its mask leaves."""
    source, part = spec.expression, (Axis("part", 1, parts),)
    folds, weights = source.of_type(Reduction), source.of_type(Probability)
    weight = next(iter(weights.values()), None)
    weighted = source.downstream(weights)
    steps, number, given = Builder(), list[int](), dict[int, int]()

    def merged(i: int) -> int:
        if folds[i].op in ("maximum", "any"):
            return steps.add(Max((given[i],), F32, over=part))
        term = given[i]
        if weight and i in weighted:
            top = weight.args[1]
            distance = steps.apply("subtract", given[top], steps.base(number[top]))
            power = steps.apply("multiply", distance, steps.constant(weight.scale))
            term = steps.apply("multiply", term, steps.apply("exponential", power))
        return steps.add(Sum((term,), F32, over=part))

    for i, step in enumerate(source.instructions):
        added = steps.add(renumbered(step, number.__getitem__))
        if i in folds and i not in weights:
            given[i] = added
        number.append(merged(i) if i in given else added)

    rows, contractions = part + spec.batch + spec.rows, source.of_type(ChainedDot)
    axes = [rows + spec.features * (i in contractions) for i in given]
    kernel = dataclasses.replace(
        spec,
        expression=source.giving(given),
        outputs=tuple(ArrayType.over(x, F32) for x in axes),
        output_indices=tuple(map(row_major, axes)),
        batch=part + spec.batch,
        parts=part,
    )
    return kernel, steps.expression(number[i] for i in source.results), list(given.values())


def _along_depth(spec: KernelSpec, parts: int) -> _Split:
    outermost_first = spec.dots[0].lhs.index.nested(spec.contracted)
    digits = dict(_digits(outermost_first, parts))
    outer, inner = (
        tuple(x for axis in spec.contracted if (x := digits[axis][n]).size > 1) for n in (0, 1)
    )

    def cut(load: Load) -> Load:
        index = Index(load.index.offset, tuple(x for x in load.index.terms if x[0] not in digits))
        for axis in filter(digits.__contains__, load.index.axes):
            both = tuple(x for x in digits[axis] if x.size > 1)
            index += row_major(both) * load.index.stride(axis)
        return dataclasses.replace(load, index=index)

    def part(x: Dot) -> Dot:
        return Dot(cut(x.lhs), cut(x.rhs), F32, inner, x.source)

    steps, number, given = Builder(), list[int](), []
    for i, step in enumerate(spec.expression.instructions):
        if isinstance(step, Dot):
            given.append(steps.add(part(step)))
            total = Sum((given[-1],), F32, over=outer)
            is_rounded = i in spec.expression.rounded
            step = Pointwise("convert", (steps.add(total),), step.dtype) if is_rounded else total
        else:
            step = renumbered(step, number.__getitem__)
        number.append(steps.add(step))

    axes = *outer, *spec.batch, *spec.rows, *spec.columns
    kernel = dataclasses.replace(
        spec,
        expression=Expression(tuple(map(steps.__getitem__, given)), tuple(range(len(given)))),
        outputs=(ArrayType.over(axes, F32),) * len(given),
        output_indices=(row_major(axes),) * len(given),
        batch=outer + spec.batch,
        contracted=inner,
    )
    return kernel, steps.expression(number[i] for i in spec.expression.results), given


def _digits(axes: Iterable[Axis], parts: int) -> Iterator[tuple[Axis, tuple[Axis, Axis]]]:
    """Each axis as the one that tells the parts apart, and the one that is summed in each."""
    for axis in axes:
        taken = math.gcd(parts, axis.size)
        parts //= taken
        left = axis.size // taken
        yield axis, (Axis(axis.range, axis.unit * left, taken), Axis(axis.range, axis.unit, left))
