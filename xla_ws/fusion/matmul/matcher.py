"""Dots with a pointwise epilogue, whose values leave the tile space by being stored or summed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xla_ws.dtypes import BF16, F32, DType
from xla_ws.errors import Refusal
from xla_ws.fusion.analysis import dot_nodes, region
from xla_ws.fusion.analysis.dependence import Dependence
from xla_ws.fusion.analysis.extract import Extractor
from xla_ws.fusion.analysis.xla_baseline import baseline_of
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, extent, row_major
from xla_ws.fusion.ir.instructions import (
    Dot,
    Load,
    Operation,
    Reduction,
    Stack,
    Sum,
)
from xla_ws.fusion.ir.simplify import simplified
from xla_ws.fusion.matcher import Context, Matcher, Miss
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.softmax import shards
from xla_ws.fusion.softmax.scores import Scores
from xla_ws.fusion.spec import ArrayType, Fusion, KernelSpec, Result
from xla_ws.hlo.graph import JOINS, Node
from xla_ws.options import Options
from xla_ws.utils.closure import closure
from xla_ws.utils.integers import ceil_div

MAX_DOTS = 4
GROUP = 256

_VIEWS_BY_AMBITION = (
    ("reshape", "transpose", "slice", *JOINS),
    ("reshape", "transpose", "slice"),
    ("reshape", "transpose"),
    ("reshape",),
    (),
)


@dataclass(frozen=True)
class MatmulSpec(KernelSpec):
    """A result is a tile, a `Stack` of tiles, or a fold over all the columns and perhaps more."""

    kind: ClassVar[str] = "matmul"

    overwrites: Load | None = None
    """An input that lies as the first output does, and gives it its memory."""
    grouped: Axis | None = None
    """A row or a column axis. An index may also run along `groups_of` it."""

    @functools.cached_property
    def phases(self) -> list[dict[int, Dot]]:
        """The products of each main loop. Those that are only added take turns at one sum."""
        products = self.expression.of_type(Dot)
        takes_turns = not products or _is_sum(self.expression)
        return [{i: x} for i, x in products.items()] if takes_turns else [products]

    @property
    def stored(self) -> list[Result]:
        return [
            y for y in self.results if not isinstance(self.expression.instructions[y.id], Reduction)
        ]

    @property
    def reduced(self) -> list[Result]:
        return [y for y in self.results if y not in self.stored]

    @property
    def sizes(self) -> dict[str, int]:
        depths = (extent(x.over) for phase in self.phases for x in list(phase.values())[:1])
        return {**super().sizes, "k": sum(depths)}


def groups_of(axes: Axes, size: int = GROUP) -> Axis:
    """Counts off positions by `size`. The last group may be short."""
    return Axis("group", 1, ceil_div(extent(axes), size))


class MatmulMatcher(Matcher):
    name = "matmul"
    anchors = frozenset({"dot"})
    is_fallback = True

    def match(self, anchor: Node, context: Context) -> Iterator[Sequence[Fusion]]:
        narrowed = BF16 if context.options.narrow_float32 else None
        operand_type = functools.partial(dot_nodes.operand_type, narrowed=narrowed)
        has_matched = False
        for fusion in candidates(anchor, context.dependence, operand_type, context.options):
            has_matched = True
            yield [fusion]
        if not has_matched:
            raise Refusal("nothing uses its result")

    def explain(self, anchor: Node, context: Context, reason: str, was_legal: bool) -> Miss:
        """If communication has cut the epilogue short, that is why the fusion does not pay."""
        if was_legal and anchor.sharding and (interruption := shards.interruption(Scores(anchor))):
            reason = f"{interruption}, and {reason}"
        return Miss([anchor], reason)


def candidates(
    dot: Node,
    dependence: Dependence,
    operand_type: Callable[[Node], DType],
    options: Options,
) -> Iterator[Fusion]:
    """The legal fusions around `dot`, largest first. The last has no views, and always exists."""
    dtype = operand_type(dot)
    readers = dot_nodes.sharing_an_operand(dot)
    siblings = (
        d for d in readers if dot_nodes.contracted_size(d) == dot_nodes.contracted_size(dot)
    )
    addends = _beside(dot, region.addends(dot), dependence, operand_type)[:MAX_DOTS]
    groups = [addends] * (len(addends) > 1) + [_beside(dot, siblings, dependence, operand_type)]
    tried = []
    for group, views in itertools.product((*groups, [dot]), _VIEWS_BY_AMBITION):
        if len(group) > 1:
            group = region.meeting(dot, region.grow(group, views, dependence.available_to(group)))
        grown = region.grow(group, views, dependence.available_to(group))
        if grown in tried:
            continue
        tried.append(grown)
        for summed in dict.fromkeys((tuple(region.sums(grown)), ())):
            try:
                fusion = _fusion(grown, summed, dtype, options)
            except Inexpressible:
                continue
            if dot in fusion.dots:
                yield fusion


def _beside(
    dot: Node, others: Iterable[Node], dependence: Dependence, operand_type: Callable[[Node], DType]
) -> list[Node]:
    """`dot`, and the next few of the `others` that can run in one kernel with it."""
    later = sorted((d for d in others if d.position > dot.position), key=lambda d: d.position)
    group = [dot]
    for other in later[: 4 * MAX_DOTS]:
        try:
            if operand_type(other) != operand_type(dot):
                continue
        except Refusal:
            continue
        available = dependence.available_to([*group, other])
        if all(available(operand) for member in (*group, other) for operand in member.operands):
            group.append(other)
    return group


def _fusion(grown: region.Region, summed: Sequence[Node], dtype: DType, options: Options) -> Fusion:
    stored = sorted(region.outputs(grown, summed), key=lambda node: (-node.bytes, -node.position))
    if not (outputs := [*stored, *summed]):
        raise Refusal("nothing uses its result")
    needed = closure(outputs, lambda n: (x for x in n.operands if x in grown), len(grown))
    join = next((node for node in grown if node.op in JOINS and node in needed), None)
    first = join.operands[0] if join else _tile_of(outputs[0])
    space = Space(result=first.shape)
    found, expression, indices = space.refined_for(
        lambda: _extract(grown, outputs, space, first, join)
    )
    if len(expression.of_type(Dot)) > MAX_DOTS:
        raise Inexpressible

    rounded = roundings.in_a_matmul(expression, outputs, options)
    spec = MatmulSpec(
        **tile_space(rounded, space.axes("result")),
        operand_type=dtype,
        inputs=ArrayType.each(found.inputs),
        outputs=ArrayType.each(outputs),
        output_indices=indices,
    )
    if len(spec.phases) == 1 and len({x.over for x in spec.dots}) > 1:
        raise Inexpressible
    fused = tuple(sorted(found.dots, key=lambda node: node.position))
    inputs = tuple(found.inputs)
    baseline = baseline_of(simplified(expression), grown, fused, inputs, outputs)
    return Fusion(spec, fused, inputs, tuple(outputs), baseline)


def _tile_of(output: Node) -> Node:
    return output.operands[0] if output.op == "reduce" else output


def _extract(
    grown: region.Region, outputs: Sequence[Node], space: Space, first: Node, join: Node | None
) -> tuple[Extractor, Expression, tuple[Index, ...]]:
    """`first` sets the space. Each output must be reached from a node that an earlier one shares.

    What follows `join` is several times as large as the space, and is evaluated in parts.
    """
    tiles = list(dict.fromkeys(map(_tile_of, outputs)))
    found = Extractor(grown, space, first.size)
    indices = {first: space.index("result")}
    results: dict[Node, int] = {}
    for node, at in _parts(grown, join, indices[first]).items() if join else ():
        if node in outputs:
            axis, args = Axis("part", 1, len(at)), tuple(found.evaluate(node, x) for x in at)
            stride, so_far = at[1].offset - at[0].offset, found.builder.expression()
            is_even = at == [at[0] + Index(n * stride) for n in range(len(at))]
            if not is_even or not so_far.downstream(so_far.of_type(Dot)).issuperset(args):
                raise Inexpressible
            results[node] = found.builder.add(Stack(args, node.dtype, along=axis))
            indices[node] = at[0] + row_major((axis,)) * stride
    indices = found.full_indices() | indices
    while ready := [node for node in tiles if node in indices and node not in results]:
        results |= {node: found.evaluate(node, indices[node]) for node in ready}
        indices = found.full_indices() | indices
    if len(results) < len(tiles):
        raise Inexpressible
    for total in (node for node in outputs if node not in results):
        if (tile := _tile_of(total)).size != first.size:
            raise Inexpressible
        indices[total], over = indexing.reduced(total, indices[tile])
        results[total] = found.builder.add(Sum((results[tile],), F32, over=over))
    return (
        found,
        found.builder.expression(map(results.__getitem__, outputs)),
        tuple(indices[y] for y in outputs),
    )


def _parts(grown: region.Region, join: Node, index: Index) -> dict[Node, list[Index]]:
    """Where the nodes of a join's size keep each of its parts."""
    at = {join: [indexing.joined(join, index, n) for n in range(indexing.parts(join))]}
    for node in grown:
        known = [at[x] for x in node.operands if x in at]
        if known and node.size == join.size:
            at[node] = [indexing.after(node, x) for x in known[0]]
    return at


def tile_space(expression: Expression, axes: Axes) -> dict[str, Any]:
    """The fields of a `KernelSpec` that say which of `axes` are its rows and which its columns.

    Operands are swapped so that the products agree on that. The columns are the side that is
    folded, since a thread holds many of one row; or else the side along which the output runs.
    """
    products = expression.of_type(Dot)
    folds = [set(fold.over) for fold in expression.of_type(Reduction).values() if fold.over]
    folded = set(axes).intersection(*folds)

    def sides(choice: Sequence[Dot]) -> tuple[Axes, Axes]:
        left = {axis for product in choice for axis in product.lhs.index.axes}
        right = {axis for product in choice for axis in product.rhs.index.axes}
        rows, columns = left - right, (right - left) & folded
        return tuple(a for a in axes if a in rows), tuple(a for a in axes if a in columns)

    def merit(choice: Sequence[Dot]) -> tuple[int, Sequence[bool]]:
        rows, columns = sides(choice)
        return extent(rows + columns), [axis in columns for axis in reversed(axes)]

    best = max(itertools.product(*((p, p.swapped) for p in products.values())), key=merit)
    rows, columns = sides(best)
    if folds and not columns:
        raise Inexpressible
    return {
        "batch": tuple(axis for axis in axes if axis not in rows + columns),
        "rows": rows,
        "columns": columns,
        "contracted": best[0].over,
        "expression": expression.with_instructions(dict(zip(products, best, strict=True))),
    }


def _is_sum(expression: Expression) -> bool:
    """Whether nothing sees a product before all are added, and their operands lie alike.

    Then they can share an accumulator, and a ring of buffers.
    """
    products, applied = expression.of_type(Dot), expression.of_type(Operation)
    uses = expression.uses()
    partial = dict.fromkeys(products, 1)
    for i, step in applied.items():
        is_linear = step.op == "add" or (step.op, step.dtype) == ("convert", F32)
        terms = [arg for arg in step.args if arg in partial]
        is_private = all(uses[arg] == 1 and arg not in expression.rounded for arg in terms)
        if terms and is_linear and is_private and not isinstance(step, Reduction):
            partial[i] = sum(partial[arg] for arg in terms)
    layouts = {
        tuple(any(x.index.stride(axis) == 1 for axis in p.over) for x in (p.lhs, p.rhs))
        for p in products.values()
    }
    return len(products) in partial.values() and len(layouts) == 1
