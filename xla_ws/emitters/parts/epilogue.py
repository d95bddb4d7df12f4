"""The last stage of a kernel, which evaluates the results a subtile at a time and stores them."""

from xla_ws import dtypes
from xla_ws.dtypes import DType
from xla_ws.emitters.ir.program import Block, If, Loop, Put, Store
from xla_ws.emitters.ir.terms import Pointer, Tensor, Value, all_of, call
from xla_ws.emitters.parts import pointwise
from xla_ws.emitters.parts.addressing import Positions, linearize, tma_coordinates
from xla_ws.emitters.parts.evaluator import SUBTILE, Evaluator
from xla_ws.emitters.parts.placement import Placement
from xla_ws.emitters.parts.tile import Side
from xla_ws.fusion.ir.indexing import extent
from xla_ws.fusion.ir.instructions import Id, Load, Pointwise, Stack
from xla_ws.fusion.spec import Result


class Epilogue(Evaluator):
    """An evaluator that also stores. Name every result first, and then call `run`."""

    _stores: Block = ()

    def store(self, result: Result, placed: Placement, overwrites: Load | None = None) -> None:
        """Stores a result that is a tile, or a `Stack` of tiles."""
        tensor = self._arguments.output(result, placed, overwrites=overwrites)
        instruction = self.expression[result.id]
        if isinstance(instruction, Stack):
            for n, arg in enumerate(instruction.args):
                outer = {**self.tile.outer, (instruction.along,): n}
                self._store(tensor, placed, outer, self._narrowed(arg, result.dtype))
        else:
            self._store(tensor, placed, self.tile.outer, self._narrowed(result.id, result.dtype))

    def store_value(self, result: Result, placed: Placement, value: Value) -> None:
        """Stores a value that the emitter has made for a result, in the result's type."""
        self._store(self._arguments.output(result, placed), placed, self.tile.outer, value)

    def store_rows(self, result: Result) -> None:
        """Stores a result that has one value to a row."""
        value = pointwise.narrowed(self.value(result.id), result.dtype)
        address = self._arguments.output_pointer(result) + self._offset(result.index)
        self.preamble.append(put_rows(address, value, self.tile.rows))

    def store_for_subtile(self, result: Result) -> None:
        """Stores a result that has one value for each row of a subtile."""
        rows, columns = self.tile.rows, self.tile.columns
        at = {**self.tile.positions, columns.axes: self.first_column}
        address = self._arguments.output_pointer(result) + linearize(result.index, at)
        value = pointwise.narrowed(self.value(result.id), result.dtype)
        is_inside = call("{0} < {1}", self.first_column, extent(columns.axes))
        put: Block = (put_rows(address, value, rows),)
        self._stores += put if columns.in_bounds is None else (If(is_inside, put),)

    def put(self, result: Result, pointer: Pointer, is_matrix: bool) -> None:
        """Has each thread store its own values of a result in f32, to a workspace."""
        rows, columns = self.tile.rows, self.tile.columns
        address, value = pointer + self._offset(result.index), self.value(result.id)
        if not is_matrix:
            self.preamble.append(put_rows(address, value, rows))
            return
        lone_row = 0 if rows.axes else rows.indices
        self._stores += (Put(address + lone_row, value, all_of(rows.in_bounds, columns.in_bounds)),)

    def run(
        self,
        subtiles: range,
        before_each: Block = (),
        store_if: Value | None = None,
        note: str = "The epilogue.",
    ) -> Block:
        """The statements that evaluate and store some of the subtiles."""
        if not subtiles:
            return ()
        body = (*before_each, *self.one_subtile(store_if))
        loop = Loop(SUBTILE, subtiles.start, subtiles.stop, 1, body, unrolled=True, note=note)
        return (*self.vector_copies, loop)

    def one_subtile(self, store_if: Value | None) -> Block:
        stores = self._stores if store_if is None else (If(store_if, self._stores),)
        return (*self.per_subtile, *stores)

    def _narrowed(self, i: Id, dtype: DType) -> Value:
        instruction = self.expression[i]
        value = self.value(i) if self._has_whole_shape(i) else self.masked(i, None)
        is_select = isinstance(instruction, Pointwise) and instruction.op == "select"
        if is_select and dtype in dtypes.HALVES:
            # LLVM would move the select past a plain conversion, and unpack each pair for it.
            return pointwise.narrowed_in_pairs(value, dtype)
        return pointwise.narrowed(value, dtype)

    def _has_whole_shape(self, i: Id) -> bool:
        """A pass over a vector loads one row, where a dot would give all the rows of a tile."""
        sides = self.tile.rows, self.tile.columns
        return not any(self.expression.axes[i].isdisjoint(side.axes) for side in sides)

    def _store(self, tensor: Tensor, placed: Placement, outer: Positions, value: Value) -> None:
        rows = self.tile.rows
        start = tma_coordinates(placed, outer, rows.start, self.first_column, rows.end)
        shape = self.fragment.rows, self.fragment.columns
        self._stores += (Store(tensor, start, value, shape, placed.transposed),)


def put_rows(address: Value, value: Value, rows: Side) -> Put:
    """Stores one value for each row that is in bounds."""
    if not rows.axes:
        # A lone row has no axis to give its address the shape of a column.
        address = address + rows.indices
    return Put(address, value, rows.in_bounds)
