"""The last stage of a kernel: evaluate the results a piece at a time, and store them."""

from xla_ws import dtypes
from xla_ws.emitters.ir.program import Block, If, Loop, Put, Store
from xla_ws.emitters.ir.terms import Value
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.arguments import block_start, evaluate
from xla_ws.emitters.parts.evaluator import PIECE, Evaluator, Side
from xla_ws.emitters.parts.placement import Placement, of_row_parts
from xla_ws.fusion.ir.indexing import Axes, row_major
from xla_ws.fusion.ir.instructions import (
    Load,
    Operation,
    Stack,
)
from xla_ws.fusion.matmul.matcher import groups_of
from xla_ws.fusion.spec import Result


class Epilogue(Evaluator):
    _stores: Block = ()

    def store(self, result: Result, placed: Placement, overwrites: Load | None = None) -> None:
        tensor = self._arguments.output(result, placed, overwrites=overwrites)
        shape = self.fragment.rows, self.fragment.columns
        stack = self._expression.of_type(Stack).get(result.id)
        for n, step in enumerate(stack.args if stack else [result.id]):
            is_choice = (x := self._expression.of_type(Operation).get(step)) and x.op == "select"
            in_pairs = is_choice and result.dtype in dtypes.HALVES
            narrowed = pointwise.packed if in_pairs else pointwise.narrowed
            value, outer = narrowed(self.value(step), result.dtype), dict(self._outer)
            if stack:
                outer[stack.along,] = n
            at = block_start(placed, outer, self._rows.start, self._column)
            self._stores += (Store(tensor, at, value, shape, placed.transposed),)

    def store_rows(self, result: Result) -> None:
        """For a result with one value to a row."""
        value = pointwise.narrowed(self.value(result.id), result.dtype)
        address = self._arguments.output_pointer(result) + self._position(result.index)
        self.preamble.append(put_rows(address, value, self._rows))

    def store_part(self, result: Result, value: Value, outer: Axes) -> Put:
        """This tile's part of a fold along the columns. XLA puts the parts together."""
        rows, columns = self._rows, self._columns
        parts = (groups_of(columns.axes, columns.size), *outer)
        pointer = self._arguments.output_pointer(result, of_row_parts(parts, rows.axes))
        at = {**self._outer, parts[:1]: columns.start // columns.size, rows.axes: rows.lanes}
        return put_rows(pointer + evaluate(row_major(parts + rows.axes), at), value, rows)

    def run(self, pieces: range, each_after: Block = (), when: Value | None = None) -> Block:
        """Evaluates some pieces, each after the given statements. They are stored only `when`."""
        stores = self._stores if when is None else (If(when, self._stores),)
        body = (*each_after, *self.each, *stores)
        loop = Loop(PIECE, pieces.start, pieces.stop, 1, body, unrolled=True)
        return (*self.vectors, loop) if pieces else ()


def put_rows(address: Value, value: Value, rows: Side) -> Put:
    """A lone row has no axis to give its address the shape of a column."""
    return Put(address if rows.axes else address + rows.lanes, value, rows.inside)
