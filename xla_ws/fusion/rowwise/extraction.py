"""Copies a cluster into one expression, over its rows and its columns.

A rotary embedding computes each half of a head in its own way. The axis that tells the halves apart
is then unrolled: the expression has instructions for each half, and its columns are those of one.
"""

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from xla_ws.dtypes import F32, HALVES
from xla_ws.fusion.analysis.extract import Element, Extractor
from xla_ws.fusion.analysis.region import must_be_stored
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Expression
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, extent, row_major
from xla_ws.fusion.ir.instructions import Gather, Id, Instruction, Load, Pointwise, Stack, Sum
from xla_ws.fusion.rowwise.rows import MAX_PARTS, Cluster, Rows
from xla_ws.fusion.rowwise.spec import fixed
from xla_ws.hlo.graph import JOINS, Node

_TILE, _PART = "tile", "part"


@dataclass(frozen=True)
class ExtractedRows:
    expression: Expression
    output_indices: tuple[Index, ...]
    inputs: tuple[Node, ...]
    batch: Axes
    rows: Axes
    columns: Axes


class _Unroll(Exception):
    """The expression differs from one position along these axes to the next."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes


def extract(cluster: Cluster, kept_in_f32: Container[Node]) -> ExtractedRows:
    """It loads the inputs `kept_in_f32` in that type. It may raise `Inexpressible`."""
    space = Space(**{_TILE: cluster.row_sums[0].operands[0].shape})
    unrolled: set[Axis] = set()
    while True:
        try:
            return space.refined_for(lambda: _Rows(cluster, space, unrolled, kept_in_f32).run())
        except _Unroll as needed:
            unrolled.update(needed.axes)
            if extent(unrolled) > MAX_PARTS or any(x.unit >= cluster.rows.width for x in unrolled):
                raise Inexpressible from None


class _Rows(Extractor):
    """One attempt, with the axes as they are cut and unrolled so far."""

    def __init__(
        self, cluster: Cluster, space: Space, unrolled: set[Axis], kept_in_f32: Container[Node]
    ) -> None:
        super().__init__(set(cluster.nodes), space, cluster.rows.size, recomputes=False)
        self._cluster, self._kept_in_f32 = cluster, kept_in_f32
        axes, width = space.axes(_TILE), cluster.rows.width
        self._unrolled = {piece for axis in unrolled for piece in space.pieces(axis)}
        self._row_axes = tuple(axis for axis in axes if axis.unit >= width)
        self._within_row = tuple(axis for axis in axes if axis.unit < width)
        self._columns = tuple(axis for axis in self._within_row if axis not in self._unrolled)
        self._batch: set[Axis] = set()

    def run(self) -> ExtractedRows:
        indices = tuple(map(self._place, self._cluster.outputs))
        results = list(map(self._stacked, self._cluster.outputs, indices))
        rows = tuple(axis for axis in self._row_axes if axis not in self._batch)
        expression = self.builder.expression(results)
        sums = {i: x for i, x in expression.of_type(Sum).items() if x.over != self._columns}
        are_over_all_rows = all(set(rows) <= set(x.over) for x in sums.values())
        if not (rows and self._columns and are_over_all_rows):
            raise Inexpressible
        readers = *expression.of_type(Pointwise).values(), *expression.of_type(Sum).values()
        assert sums.keys().isdisjoint(arg for x in readers for arg in x.args)
        batch = tuple(axis for axis in self._row_axes if axis in self._batch)
        return ExtractedRows(expression, indices, tuple(self.inputs), batch, rows, self._columns)

    def _place(self, node: Node) -> Index:
        """Where each point of the space goes in an output. Any order would give the same values."""
        shape, whole = self._cluster.rows, self._space.index(_TILE)
        if Rows.summed_by(node) == shape:
            return row_major(self._row_axes)
        if node.op == "reduce":
            index, _ = indexing.reduced(node, whole)
            self._batch.update(set(index.axes).intersection(self._row_axes))
            return index
        if node.size == shape.size:
            return whole
        if node.size == extent(self._row_axes + self._columns):
            return row_major(self._row_axes + self._columns)
        if node.op in JOINS and node.size > shape.size:
            part = self._place(node.operands[0])
            first, second = (indexing.joined(node, part, n) for n in range(2))
            along = Axis(_PART, node.operands[0].size, indexing.parts(node))
            return first + row_major((along,)) * (second.offset - first.offset)
        for operand in node.operands if node.is_pointwise or node.op == "reshape" else ():
            if operand in self._region and operand.op != "broadcast":
                return self._place(operand)
        raise Inexpressible

    def _stacked(self, output: Node, index: Index) -> Id:
        along = next((x for x in index.axes if x in self._unrolled or x.range == _PART), None)
        if along is None:
            return self.evaluate(output, index)
        parts = (self._stacked(output, fixed(index, along, n)) for n in range(along.size))
        return self.builder.add(Stack(tuple(parts), output.dtype, along=along))

    def _operands(self, node: Node, index: Index) -> list[Element]:
        if node not in self._region:
            return super()._operands(node, index)
        if node.op in JOINS and (parts := indexing.in_parts(node, index)[0].axes):
            raise _Unroll(parts)
        if node.op != "reduce" or node.reduces_nothing:
            return super()._operands(node, index)
        return [(node.operands[0], term) for term in self._terms(node, index)]

    def _terms(self, total: Node, index: Index) -> Iterator[Index]:
        """A row sum has a term for each unrolled part of the row."""
        if Rows.summed_by(total) != self._cluster.rows:
            yield indexing.unreduced(total, index, self._space.index(_TILE))
            return
        if not set(index.axes).isdisjoint(self._within_row):
            raise Inexpressible
        row = index * self._cluster.rows.width + row_major(self._within_row)
        unrolled = sorted(self._unrolled)
        for positions in itertools.product(*(range(axis.size) for axis in unrolled)):
            yield _fixed_along(row, unrolled, positions)

    def _reduction(self, node: Node, args: tuple[Id, ...]) -> Instruction:
        over = self._columns
        if Rows.summed_by(node) != self._cluster.rows:
            _, over = indexing.reduced(node, self._space.index(_TILE))
        terms = functools.reduce(functools.partial(self.builder.apply, "add"), args)
        total = Sum((terms,), F32, over=over, source=node.locate())
        if over == self._columns and node.dtype in HALVES:
            return Pointwise("convert", (self.builder.add(total),), node.dtype)
        return total

    def _load(self, node: Node, index: Index) -> Load:
        is_gathered = node.op == "stablehlo.gather" and self._cluster.rows.is_large(node)
        if is_gathered and not must_be_stored(node, ()):
            return self._gathered(node, index)
        load = super()._load(node, index)
        return Load(load.input, index, F32) if node in self._kept_in_f32 else load

    def _gathered(self, node: Node, index: Index) -> Load:
        """XLA never writes an embedding that only its own kernels read, so neither may we."""
        table, indices = node.operands
        is_in_memory = not (table.is_pointwise or table.is_view) or must_be_stored(table, ())
        is_in_reach = is_in_memory and table.size < 2**31 and not node.sharding
        if not node.attributes.get("takes_rows") or not is_in_reach:
            raise Inexpressible
        width = table.size // table.shape[0]
        row, _ = indexing.unravel(index, (indices.size, width))
        if row.offset or not set(row.axes).isdisjoint(self._within_row):
            raise Inexpressible
        gather = Gather(super()._load(indices, row), table.shape[0], width)
        return dataclasses.replace(super()._load(table, index), gather=gather)


def _fixed_along(index: Index, axes: Sequence[Axis], positions: Sequence[int]) -> Index:
    for axis, position in zip(axes, positions, strict=True):
        index = fixed(index, axis, position)
    return index
