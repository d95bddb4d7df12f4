"""Cuts a long sum into parts, so that thin work has tiles enough to fill the card.

The sum is a matmul's, or attention's over its keys. The kernel gives each part in f32. XLA puts
them together, and does the rest.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from xla_ws.dtypes import F32
from xla_ws.errors import ParameterError
from xla_ws.fusion.attention.forward import Attention
from xla_ws.fusion.ir.expression import (
    Apply,
    Contraction,
    Expression,
    Fold,
    Load,
    Product,
    Stack,
    Steps,
    is_evaluable,
    renumbered,
)
from xla_ws.fusion.ir.indexing import Axis, Index, extent, row_major
from xla_ws.fusion.matmul.matcher import Matmul
from xla_ws.fusion.spec import Array, Fusion, Work
from xla_ws.fusion.wrappers import Finish
from xla_ws.targets.cards import ALIGNMENT

_ALIGNED = ALIGNMENT // 2
"""The 16-bit terms that divide each of TMA's strides."""

type _Split = tuple[Work, Expression, list[int]]
"""The kernel's work, the whole expression, and its step for each of the kernel's results."""


def split(fusion: Fusion, parts: int) -> Fusion:
    if parts == 1:
        return fusion
    if obstacle := _obstacle(work := fusion.work, parts):
        raise ParameterError("split_k", f"its sum cannot be cut in {parts}: {obstacle}")
    kernel, whole, given = (
        _along_keys(work, parts) if isinstance(work, Attention) else _along_depth(work, parts)
    )
    frame = Finish(
        whole,
        work.inputs,
        work.outputs,
        work.output_indices,
        given=tuple(dataclasses.replace(y, step=given[y.output]) for y in kernel.results),
        columns=work.columns,
        across=(),
    )
    return dataclasses.replace(fusion, work=kernel, frame=frame)


def allows(fusion: Fusion, parts: int) -> bool:
    return not _obstacle(fusion.work, parts)


def _obstacle(work: Work, parts: int) -> str | None:
    expression, handed = work.expression, work.expression.of_type(Apply)
    if isinstance(work, Attention):
        if work.saves_mean and work.divisor is not None:
            return "a backward pass reads it"
        after = expression.upstream(expression.results, stop=(folds := expression.of_type(Fold)))
        handed = {i: step for i, step in handed.items() if i in after and i not in folds}
    elif work.kind != Matmul.kind:
        return f"that is for a matmul or for attention, not for {work.kind}"
    elif len({x.over for x in work.products}) > 1:
        return "its dots have sums of their own"
    elif (size := extent(work.contracted)) % (parts * _ALIGNED):
        return f"{size} terms are no multiple of {parts * _ALIGNED}"
    for step in handed.values():
        if isinstance(step, Stack) or not is_evaluable(step):
            return f"its {step.op} cannot be handed back to XLA"
    return None


def _along_keys(work: Attention, parts: int) -> _Split:
    """No index depends on the part: the kernel shares out the keys that its mask leaves."""
    source, part = work.expression, (Axis("part", 1, parts),)
    folds, weights = source.of_type(Fold), source.folds("weight")
    weight = next(iter(weights.values()), None)
    weighted = source.downstream(weights)
    steps, number, given = Steps(), list[int](), dict[int, int]()

    def merged(i: int) -> int:
        if folds[i].op in ("maximum", "any"):
            return steps.add(Fold("maximum", (given[i],), F32, over=part))
        term = given[i]
        if weight and i in weighted:
            top = weight.args[1]
            distance = steps.apply("subtract", given[top], steps.base(number[top]))
            power = steps.apply("multiply", distance, steps.constant(weight.scale))
            term = steps.apply("multiply", term, steps.apply("exponential", power))
        return steps.add(Fold("add", (term,), F32, over=part))

    for i, step in enumerate(source.steps):
        added = steps.add(renumbered(step, number.__getitem__))
        if i in folds and i not in weights:
            given[i] = added
        number.append(merged(i) if i in given else added)

    rows, contractions = part + work.batch + work.rows, source.of_type(Contraction)
    axes = [rows + work.features * (i in contractions) for i in given]
    kernel = dataclasses.replace(
        work,
        expression=source.giving(given),
        outputs=tuple(Array.over(x, F32) for x in axes),
        output_indices=tuple(map(row_major, axes)),
        batch=part + work.batch,
        parts=part,
    )
    return kernel, steps.expression(number[i] for i in source.results), list(given.values())


def _along_depth(work: Work, parts: int) -> _Split:
    outermost_first = work.products[0].lhs.index.nested(work.contracted)
    digits = dict(_digits(outermost_first, parts))
    outer, inner = (
        tuple(x for axis in work.contracted if (x := digits[axis][n]).size > 1) for n in (0, 1)
    )

    def cut(load: Load) -> Load:
        index = Index(load.index.offset, tuple(x for x in load.index.terms if x[0] not in digits))
        for axis in filter(digits.__contains__, load.index.axes):
            both = tuple(x for x in digits[axis] if x.size > 1)
            index += row_major(both) * load.index.stride(axis)
        return dataclasses.replace(load, index=index)

    def part(x: Product) -> Product:
        return Product(cut(x.lhs), cut(x.rhs), F32, inner, x.source)

    steps, number, given = Steps(), list[int](), []
    for i, step in enumerate(work.expression.steps):
        if isinstance(step, Product):
            given.append(steps.add(part(step)))
            total = Fold("add", (given[-1],), F32, over=outer)
            is_rounded = i in work.expression.rounded
            step = Apply("convert", (steps.add(total),), step.dtype) if is_rounded else total
        else:
            step = renumbered(step, number.__getitem__)
        number.append(steps.add(step))

    axes = *outer, *work.batch, *work.rows, *work.columns
    kernel = dataclasses.replace(
        work,
        expression=Expression(tuple(map(steps.__getitem__, given)), tuple(range(len(given)))),
        outputs=(Array.over(axes, F32),) * len(given),
        output_indices=(row_major(axes),) * len(given),
        batch=outer + work.batch,
        contracted=inner,
    )
    return kernel, steps.expression(number[i] for i in work.expression.results), given


def _digits(axes: Iterable[Axis], parts: int) -> Iterator[tuple[Axis, tuple[Axis, Axis]]]:
    """Each axis as the one that tells the parts apart, and the one that is summed in each."""
    for axis in axes:
        taken = math.gcd(parts, axis.size)
        parts //= taken
        left = axis.size // taken
        yield axis, (Axis(axis.range, axis.unit * left, taken), Axis(axis.range, axis.unit, left))
