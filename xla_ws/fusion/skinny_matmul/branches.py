"""Sorts the outputs of some skinny dots into branches, and joins those in one expression."""

from collections.abc import Sequence
from dataclasses import dataclass

from xla_ws import dtypes
from xla_ws.fusion.analysis import lookups
from xla_ws.fusion.analysis.region import Region
from xla_ws.fusion.ir import indexing
from xla_ws.fusion.ir.expression import Builder, Expression, renumbered
from xla_ws.fusion.ir.indexing import Axes, Axis, Index, Inexpressible, Space, extent, row_major
from xla_ws.fusion.ir.instructions import ArgMax, Dot, Id, Instruction, Load, Pick, Pointwise
from xla_ws.fusion.matmul import epilogue
from xla_ws.fusion.matmul.epilogue import ExtractedEpilogue
from xla_ws.fusion.numerics import roundings
from xla_ws.fusion.skinny_matmul import dots
from xla_ws.fusion.skinny_matmul.dots import Products
from xla_ws.fusion.skinny_matmul.spec import Branch, Update
from xla_ws.hlo.graph import Node
from xla_ws.options import Options


@dataclass(frozen=True)
class _Extracted:
    outputs: list[Node]
    epilogue: ExtractedEpilogue


class Branches:
    """The expression of a whole kernel, with the arrays that it reads and writes."""

    def __init__(
        self, grown: Region, outputs: Sequence[Node], products: Products, options: Options
    ) -> None:
        """Raises `Inexpressible` if some output cannot be reached, or needs weights read twice."""
        self._products, self._options, self._builder = products, options, Builder()
        self.inputs = {node: n for n, node in enumerate(products.inputs)}
        self.outputs: list[Node] = []
        self.output_indices: list[Index] = []
        self.branches: list[Branch] = []
        self.updates: list[Update] = []
        self._results: list[Id] = []
        for extracted in _sorted_into_branches(grown, outputs):
            self._add(extracted)
        self._check_reads()

    @property
    def expression(self) -> Expression:
        return self._builder.expression(self._results)

    def write_in_place(self, output: int, whole: Node) -> None:
        """Has an output go straight into the array that it updates, if an index can say where."""
        index = self.output_indices[output]
        try:
            found = Space().refined_for(lambda: lookups.in_whole(whole, index, self._load))
        except Inexpressible:
            return
        self.outputs[output], self.output_indices[output] = whole, found.position
        target = self._load(whole.operands[0], Index()).input
        self.updates.append(Update(output, target, found.lookups, whole.attributes["writes"].skips))

    def _load(self, node: Node, index: Index) -> Load:
        return Load(self.inputs.setdefault(node, len(self.inputs)), index, node.dtype)

    def _add(self, extracted: _Extracted) -> None:
        found, number = extracted.epilogue, len(self.branches)

        def own(axis: Axis) -> Axes:
            return (axis._replace(range=f"{axis.range}{number}"),)

        expression = _with_rounded_logits(found.expression)
        expression = roundings.in_an_epilogue(expression, extracted.outputs, self._options)
        new_ids: list[Id] = []
        for instruction in expression.instructions:
            if isinstance(instruction, Dot):
                node, index = found.elements[instruction]
                row, column = indexing.with_axes(dots.row_and_column(node, index), own)
                dot = self._builder.add(self._products.dots[node])
                copy: Instruction = Pick(args=(dot,), dtype=node.dtype, row=row, column=column)
            else:
                copy = indexing.with_axes(renumbered(instruction, new_ids.__getitem__), own)
                if isinstance(copy, Load):
                    copy = self._load(found.inputs[copy.input], copy.index)
            new_ids.append(self._builder.add(copy))

        numbers = range(len(self.outputs), len(self.outputs) + len(extracted.outputs))
        self.outputs += extracted.outputs
        self.output_indices += indexing.with_axes(found.output_indices, own)
        self._results += (new_ids[i] for i in expression.results)
        picks = tuple(new_ids[i] for i in expression.of_type(Dot))
        self.branches.append(
            self._branch(tuple(numbers), indexing.with_axes(found.axes, own), picks)
        )

    def _branch(self, outputs: tuple[int, ...], axes: Axes, ids: tuple[Id, ...]) -> Branch:
        """Its rows must be all of the dots', in order, and its picks must move together."""
        picks = [pick for i in ids if isinstance(pick := self._builder[i], Pick)]
        if len({(pick.row, pick.column.terms) for pick in picks}) != 1:
            raise Inexpressible
        row, column = picks[0].row, picks[0].column
        rows, columns = row.nesting, column.nesting
        has_all_rows = row == row_major(rows) and extent(rows) == extent(self._products.rows)
        results = (self._builder[self._results[n]] for n in outputs)
        searches_rows = all(set(x.over) == set(columns) for x in results if isinstance(x, ArgMax))
        if not (has_all_rows and searches_rows and columns) or set(axes) != set(rows + columns):
            raise Inexpressible
        return Branch(outputs, rows, columns, ids)

    def _check_reads(self) -> None:
        picks = self.expression.of_type(Pick).values()
        for i, dot in self.expression.of_type(Dot).items():
            read = sum(extent(pick.column.axes) for pick in picks if pick.args == (i,))
            if read > extent(set(dot.rhs.index.axes).difference(dot.over)):
                raise Inexpressible


def _sorted_into_branches(grown: Region, outputs: Sequence[Node]) -> list[_Extracted]:
    """An output joins the first branch that reads the same elements of a dot."""

    def dots_of(output: Node) -> frozenset[Node]:
        return grown[output if output in grown else output.operands[0]]

    branches: list[_Extracted] = []
    for output in sorted(outputs, key=lambda y: (y not in grown, -len(dots_of(y)), -y.size)):
        for n, branch in enumerate(branches):
            if dots_of(output).isdisjoint(branch.epilogue.dots):
                continue
            together = [*branch.outputs, output]
            try:
                branches[n] = _Extracted(together, epilogue.extract(grown, together))
                break
            except Inexpressible:
                continue
        else:
            branches.append(_Extracted([output], epilogue.extract(grown, [output])))
    return sorted(branches, key=lambda x: (x.epilogue.dots[0].position, x.outputs[0].position))


def _with_rounded_logits(expression: Expression) -> Expression:
    """Logits that the program rounds can tie, and then the first of them wins."""

    def rule(new: Builder, _: Id, x: Instruction) -> Id | None:
        if not isinstance(x, ArgMax) or (dtype := new[x.args[0]].dtype) not in dtypes.HALVES:
            return None
        return new.add(
            x.with_args((new.add(Pointwise("as_written", x.args[:1], dtype)), x.args[1]))
        )

    return expression.rewrite(rule)
