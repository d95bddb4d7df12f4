"""The last stage of a kernel: evaluate the results a piece at a time, and store them."""

from xla_ws.dtypes import DType
from xla_ws.emitters import pointwise
from xla_ws.emitters.arguments import block_start
from xla_ws.emitters.evaluator import PIECE, Evaluator
from xla_ws.emitters.placement import Placement
from xla_ws.emitters.program import Block, If, Loop, Put, Store
from xla_ws.emitters.terms import Value, call
from xla_ws.fusion.indexing import Index


class Epilogue(Evaluator):
    _stores: Block = ()

    def store(self, step: int, dtype: DType, index: Index, placed: Placement) -> None:
        value = pointwise.narrowed(self.value(step), dtype)
        tensor = self._arguments.output(index, dtype, placed)
        at = block_start(placed, self._outer, self._rows.start, self._column)
        self._stores += (Store(tensor, at, value, (self.fragment.rows, self.fragment.columns)),)

    def store_rows(self, step: int, dtype: DType, index: Index) -> None:
        """For a result with one value to a row."""
        value = pointwise.narrowed(self.value(step), dtype)
        address = self._arguments.output_pointer(index, dtype) + self._position(index)
        if not self._rows.indexes(index):
            address = call("{0} + {1}", address, self._rows.lanes)
        self.preamble.append(Put(address, value, self._rows.inside))

    def run(self, pieces: range, each_after: Block = (), when: Value | None = None) -> Block:
        """Evaluates some pieces, each after the given statements. They are stored only `when`."""
        stores = self._stores if when is None else (If(when, self._stores),)
        body = (*each_after, *self.each, *stores)
        loop = Loop(PIECE, pieces.start, pieces.stop, 1, body, unrolled=True)
        return (*self.vectors, loop) if pieces else ()
