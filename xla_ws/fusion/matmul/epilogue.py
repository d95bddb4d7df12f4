"""Extracts a region's outputs as the results of one expression, over one tile space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32, I32
from xla_ws.fusion.analysis import variances
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.analysis.region import Region, block_values, is_a_statistic
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression, Rewriter
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, row_major
from xla_ws.fusion.ir.instructions import (
    ArgMax,
    Dot,
    Id,
    Instruction,
    Iota,
    LocalMax,
    Max,
    Pointwise,
    SquaredDeviations,
    Stack,
    Sum,
)
from xla_ws.hlo.graph import JOINS, Node
from xla_ws.utils.closure import closure

_REDUCTIONS = "reduce", "argmax"


@dataclass(frozen=True)
class ExtractedEpilogue:
    """The expression has a result for each output, which is stored at its index."""

    axes: Axes
    expression: Expression
    output_indices: tuple[Index, ...]
    inputs: tuple[Node, ...]
    dots: tuple[Node, ...]
    elements: Mapping[Dot, Element]


def extract(
    region: Region, outputs: Sequence[Node], extractor: type[Extractor] = Extractor
) -> ExtractedEpilogue:
    """Raises `Inexpressible` if affine indices into one tile space cannot reach every output.

    The tile space has the shape of the first output. But if the region joins several parts, as
    the gradient of a gate does with `concatenate`, it has the shape of one part.
    """
    needed = closure(outputs, lambda n: (x for x in n.operands if x in region), len(region))
    join = next((node for node in region if node.op in JOINS and node in needed), None)
    first = join.operands[0] if join else _tile_of(outputs[0])
    space = Space(result=first.shape)
    return space.refined_for(
        lambda: _Extraction(region, outputs, space, first, extractor).run(join)
    )


class _Extraction:
    """One attempt, with the space's axes as they are cut so far. `first` has the space's shape."""

    def __init__(
        self,
        region: Region,
        outputs: Sequence[Node],
        space: Space,
        first: Node,
        extractor_type: type[Extractor],
    ) -> None:
        self._region, self._outputs, self._space, self._first = region, outputs, space, first
        self._of_blocks = block_values(region)
        maxima = (node for node in self._of_blocks if node.op == "reduce")
        self._in_blocks = {node.operands[0]: space.index("result") for node in maxima}
        """Where the operands of block maxima must keep a point of the space."""
        self._extractor = extractor_type(
            region,
            space,
            first.size,
            self._in_blocks,
            rounded=self._of_blocks,
            is_for_a_norm=any(map(is_a_statistic, outputs)),
        )
        self._builder = self._extractor.builder
        self._indices = {first: space.index("result")}
        """Where each node keeps a point of the space, as far as that is known yet."""
        self._results: dict[Node, Id] = {}

    def run(self, join: Node | None) -> ExtractedEpilogue:
        if join:
            self._stack_parts(join)
        self._evaluate_tiles()
        self._evaluate_blocks()
        self._reduce_tiles()
        expression = self._builder.expression(self._results[y] for y in self._outputs)
        return ExtractedEpilogue(
            self._space.axes("result"),
            self._with_local_maxima(expression) if self._of_blocks else expression,
            tuple(self._indices[y] for y in self._outputs),
            tuple(self._extractor.inputs),
            tuple(sorted(self._extractor.dots, key=lambda node: node.position)),
            self._extractor.elements,
        )

    def _with_local_maxima(self, expression: Expression) -> Expression:
        """Each is rounded to its type, as is the scale that follows from it."""
        totals = {self._results[y] for y in self._outputs if y not in self._of_blocks}

        def rule(new: Rewriter, i: Id, x: Instruction) -> Id | None:
            if not isinstance(x, Max) or i in totals:
                return None
            local = new.add(LocalMax(x.args, F32, x.over))
            return local if x.dtype == F32 else new.add(Pointwise("convert", (local,), x.dtype))

        return expression.rewrite(rule)

    def _stack_parts(self, join: Node) -> None:
        """An output of the join's size is evaluated once for each part, and stored as a `Stack`."""
        for node, parts in self._part_indices(join).items():
            if node not in self._outputs:
                continue
            tiles = tuple(self._extractor.evaluate(node, index) for index in parts)
            stride = parts[1].offset - parts[0].offset
            are_evenly_spaced = parts == [parts[0] + Index(n * stride) for n in range(len(parts))]
            if not are_evenly_spaced or not self._follow_from_dots(tiles):
                raise Inexpressible
            axis = Axis("part", 1, len(parts))
            self._results[node] = self._builder.add(Stack(tiles, node.dtype, along=axis))
            self._indices[node] = parts[0] + row_major((axis,)) * stride

    def _part_indices(self, join: Node) -> dict[Node, list[Index]]:
        """Where the nodes of the join's size keep each of its parts."""
        index = self._indices[self._first]
        parts = {join: [indexing.joined(join, index, n) for n in range(indexing.parts(join))]}
        for node in self._region:
            known = [parts[x] for x in node.operands if x in parts]
            if known and node.size == join.size:
                parts[node] = [indexing.after(node, part) for part in known[0]]
        return parts

    def _follow_from_dots(self, tiles: Sequence[Id]) -> bool:
        so_far = self._builder.expression()
        return so_far.downstream(so_far.of_type(Dot)).issuperset(tiles)

    def _evaluate_tiles(self) -> None:
        """Evaluating a tile places the nodes behind it, and so any other tile that shares one."""
        tiles = dict.fromkeys(_tile_of(y) for y in self._outputs if y not in self._of_blocks)
        while True:
            self._indices = self._extractor.full_indices() | self._indices
            unevaluated = [node for node in tiles if node not in self._results]
            if not unevaluated:
                return
            placed = [node for node in unevaluated if node in self._indices]
            if not placed:
                raise Inexpressible
            for node in placed:
                self._results[node] = self._extractor.evaluate(node, self._indices[node])

    def _evaluate_blocks(self) -> None:
        if not self._of_blocks:
            return
        if any(self._indices.get(tile) != index for tile, index in self._in_blocks.items()):
            raise Inexpressible
        for node in (x for x in self._region if x in self._of_blocks):
            operand = next(x for x in node.operands if x in self._indices and x in self._region)
            if node.op == "reduce":
                self._indices[node], _ = indexing.reduced(node, self._indices[operand])
            elif node.size == operand.size:
                self._indices[node] = indexing.after(node, self._indices[operand])
            else:
                raise Inexpressible
            if node in self._outputs:
                self._results[node] = self._extractor.evaluate(node, self._indices[node])

    def _reduce_tiles(self) -> None:
        for total in self._outputs:
            if total.op not in _REDUCTIONS or total in self._of_blocks:
                continue
            if mean := variances.sum_behind(total):
                args = self._results[_tile_of(mean)], self._results[mean]
                self._indices[total], over = indexing.reduced(mean, self._indices[_tile_of(mean)])
                self._results[total] = self._builder.add(SquaredDeviations(args, F32, over=over))
                continue
            tile = _tile_of(total)
            if tile.size != self._first.size:
                raise Inexpressible
            self._indices[total], over = indexing.reduced(total, self._indices[tile])
            terms = self._results[tile]
            if total.op == "reduce":
                reduction = Sum if total.attributes["reducer"] == "add" else Max
                self._results[total] = self._builder.add(reduction((terms,), F32, over=over))
                continue
            (d,) = total.attributes["dimensions"]
            position = Iota(indexing.unravel(self._indices[tile], tile.shape)[d], I32)
            args = terms, self._builder.add(position)
            self._results[total] = self._builder.add(ArgMax(args, total.dtype, over=over))


def _tile_of(output: Node) -> Node:
    """The value that an output stores or reduces."""
    output = variances.sum_behind(output) or output
    return output.operands[0] if output.op in _REDUCTIONS else output
