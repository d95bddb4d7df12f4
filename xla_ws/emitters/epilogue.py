"""The last stage of a kernel: evaluate the results a piece at a time, and store them."""

from xla_ws.emitters import pointwise
from xla_ws.emitters.arguments import block_start
from xla_ws.emitters.evaluator import PIECE, Evaluator, Side
from xla_ws.emitters.placement import Placement
from xla_ws.emitters.program import Block, If, Loop, Put, Store
from xla_ws.emitters.terms import Value
from xla_ws.fusion.work import Result


class Epilogue(Evaluator):
    _stores: Block = ()

    def store(self, result: Result, placed: Placement) -> None:
        value = pointwise.narrowed(self.value(result.step), result.dtype)
        at = block_start(placed, self._outer, self._rows.start, self._column)
        shape = self.fragment.rows, self.fragment.columns
        tensor = self._arguments.output(result, placed)
        self._stores += (Store(tensor, at, value, shape, placed.transposed),)

    def store_rows(self, result: Result) -> None:
        """For a result with one value to a row."""
        value = pointwise.narrowed(self.value(result.step), result.dtype)
        address = self._arguments.output_pointer(result) + self._position(result.index)
        self.preamble.append(put_rows(address, value, self._rows))

    def run(self, pieces: range, each_after: Block = (), when: Value | None = None) -> Block:
        """Evaluates some pieces, each after the given statements. They are stored only `when`."""
        stores = self._stores if when is None else (If(when, self._stores),)
        body = (*each_after, *self.each, *stores)
        loop = Loop(PIECE, pieces.start, pieces.stop, 1, body, unrolled=True)
        return (*self.vectors, loop) if pieces else ()


def put_rows(address: Value, value: Value, rows: Side) -> Put:
    """A lone row has no axis to give its address the shape of a column."""
    return Put(address if rows.axes else address + rows.lanes, value, rows.inside)
