"""Dots with a pointwise epilogue, whose values leave the tile space by being stored."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xla_ws.dtypes import DType
from xla_ws.errors import Refusal
from xla_ws.fusion import dots, region
from xla_ws.fusion.dependence import Dependence
from xla_ws.fusion.expression import Expression, Product
from xla_ws.fusion.extract import Extractor
from xla_ws.fusion.indexing import Axes, Axis, Index, Inexpressible, Space, extent
from xla_ws.fusion.simplify import simplified
from xla_ws.fusion.unfused import unfused
from xla_ws.fusion.work import Array, Fusion, Work
from xla_ws.hlo.graph import Node

MAX_PRODUCTS = 4

_VIEWS_BY_AMBITION = (("reshape", "transpose", "slice"), ("reshape", "transpose"), ("reshape",), ())


@dataclass(frozen=True)
class Matmul(Work):
    kind: ClassVar[str] = "matmul"


def candidates(
    dot: Node, dependence: Dependence, operand_type: Callable[[Node], DType]
) -> Iterator[Fusion]:
    """The legal fusions around `dot`, largest first. The last has no views, and always exists."""
    dtype = operand_type(dot)
    siblings = _siblings(dot, dependence, operand_type)
    tried = []
    for group, views in itertools.product((siblings, [dot]), _VIEWS_BY_AMBITION):
        if len(group) > 1:
            group = region.meeting(dot, region.grow(group, views, dependence.available_to(group)))
        grown = region.grow(group, views, dependence.available_to(group))
        if grown in tried:
            continue
        tried.append(grown)
        try:
            fusion = _fusion(grown, dtype)
        except Inexpressible:
            continue
        if dot in fusion.dots:
            yield fusion


def _siblings(
    dot: Node, dependence: Dependence, operand_type: Callable[[Node], DType]
) -> list[Node]:
    """`dot`, and the next few dots that read one of its operands and can run beside it."""
    others = {d for x in dot.operands for d in dots.readers(dots.origin(x)) if d is not dot}
    later = sorted((d for d in others if d.position > dot.position), key=lambda d: d.position)
    group = [dot]
    for other in later[: 4 * MAX_PRODUCTS]:
        try:
            if operand_type(other) != operand_type(dot) or dots.sizes(other).k != dots.sizes(dot).k:
                continue
        except Refusal:
            continue
        available = dependence.available_to([*group, other])
        if all(available(operand) for member in (*group, other) for operand in member.operands):
            group.append(other)
    return group


def _fusion(grown: region.Region, dtype: DType) -> Fusion:
    outputs = sorted(region.outputs(grown), key=lambda node: (-node.bytes, -node.position))
    if not outputs:
        raise Refusal("nothing uses its result")
    space = Space(result=outputs[0].shape)
    found, expression, indices = space.refined_for(lambda: _extract(grown, outputs, space))
    if len(expression.of_type(Product)) > MAX_PRODUCTS:
        raise Inexpressible

    axes = space.axes("result")
    expression = _oriented(simplified(expression), axes)
    products = list(expression.of_type(Product).values())
    rows, columns = _free_axes(products, axes)
    work = Matmul(
        batch=tuple(axis for axis in axes if axis not in rows + columns),
        rows=rows,
        columns=columns,
        contracted=products[0].over,
        operand_type=dtype,
        expression=expression,
        inputs=Array.each(found.inputs),
        outputs=Array.each(outputs),
        output_indices=indices,
    )
    fused = tuple(sorted(found.dots, key=lambda node: node.position))
    inputs = tuple(found.inputs)
    baseline = unfused(expression, grown, fused, inputs, outputs)
    return Fusion(work, fused, inputs, tuple(outputs), baseline)


def _extract(
    grown: region.Region, outputs: Sequence[Node], space: Space
) -> tuple[Extractor, Expression, tuple[Index, ...]]:
    """The first output sets the space. Each other must be reached from a node that one shares."""
    found = Extractor(grown, space, outputs[0].size)
    indices = {outputs[0]: space.index("result")}
    results: dict[Node, int] = {}
    while ready := [node for node in outputs if node in indices and node not in results]:
        results |= {node: found.evaluate(node, indices[node]) for node in ready}
        indices = found.full_indices() | indices
    if len(results) < len(outputs):
        raise Inexpressible
    return (
        found,
        found.steps.expression(map(results.__getitem__, outputs)),
        tuple(indices[y] for y in outputs),
    )


def _free_axes(products: Sequence[Product], axes: Axes) -> tuple[Axes, Axes]:
    left = {axis for product in products for axis in product.lhs.index.axes}
    right = {axis for product in products for axis in product.rhs.index.axes}

    def only(side: set[Axis], other: set[Axis]) -> Axes:
        return tuple(axis for axis in axes if axis in side - other)

    return only(left, right), only(right, left)


def _oriented(expression: Expression, axes: Axes) -> Expression:
    """Swaps operands, so that the products agree on the rows and the output runs along columns."""
    products = expression.of_type(Product)

    def merit(choice: Sequence[Product]) -> tuple[int, Sequence[bool]]:
        rows, columns = _free_axes(choice, axes)
        return extent(rows + columns), [axis in columns for axis in reversed(axes)]

    ways = ((p, p.swapped) for p in products.values())
    chosen = dict(zip(products, max(itertools.product(*ways), key=merit), strict=True))
    steps = tuple(chosen.get(i, step) for i, step in enumerate(expression.steps))
    return Expression(steps, expression.results)
